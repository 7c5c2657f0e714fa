"""Random graphs of products in a loop give exactly what NumPy gives, have no race, and are not serialised by ptxas."""

import random

import numpy as np
import pytest

import cutile as ct
from tests.test_random_kernels import seeds

AXES = dict(zip("abcd", ct.axes("A B C D"), strict=True))  # blocks take tiles of A, and walk along B
INPUTS, CARRIED, ADDED = ["ac", "ad", "bc", "bd", "ab", "cd"], ["ac", "ad"], ["bc", "bd"]
SCHEDULES = [{}, {}, {}, {"producer": False}, {"depth": 1}, {"blocks": 1}, {"warpgroups": 1}]


def random_graph(rng):
    """Each product as its operands' numbers, its depth and its result's axes. Sums over A or B go to an output."""
    tiles, products = list(INPUTS), []
    while len(products) < 2 or sum(over in "ab" for *_, over, _ in products) < rng.choice([1, 2, 3]):
        x, y = rng.choices(range(len(tiles)), [1 + 3 * (i >= len(INPUTS)) for i in range(len(tiles))], k=2)
        over, axes = "".join(set(tiles[x]) & set(tiles[y])), "".join(sorted(set(tiles[x]) ^ set(tiles[y])))
        if len(over) == 1 and axes != "cd" and (over in "ab" or len(tiles) < 9):
            products.append((x, y, over, axes))
            tiles += [axes] * (over not in "ab")
    return products


def kernel_for(products, sizes, schedule):
    specs = {name: ct.read(*map(AXES.get, name)) for name in INPUTS}
    specs |= {f"{name}_sum": ct.write(*map(AXES.get, name)) for name in CARRIED}
    specs |= {f"{name}_sum": ct.accumulate(*map(AXES.get, name)) for name in ADDED}

    def graph(ac, ad, bc, bd, ab, cd, ac_sum, ad_sum, bc_sum, bd_sum, stop):
        a, b, c, d = AXES.values()
        for block in ct.blocks({a: sizes["a"]}):
            sums = {"ac": ct.zeros(block.shape(a, c)), "ad": ct.zeros(block.shape(a, d))}
            for step in block.walk({b: sizes["b"]}, stop=stop):
                tiles = [x[step] for x in (ac, ad, bc, bd, ab, cd)]
                for x, y, over, axes in products:
                    product = ct.dot(tiles[x], tiles[y], over=AXES[over])
                    if over == "a":
                        (bc_sum if axes == "bc" else bd_sum)[step] += product
                    elif over == "b":
                        sums[axes] += product
                    else:
                        tiles.append(ct.minimum(ct.maximum(product + 1, -2.0), 2.0).astype(ct.float16))
            ac_sum[block], ad_sum[block] = sums["ac"], sums["ad"]

    return ct.kernel(**specs)(graph).with_schedule(ct.Schedule(**schedule))


def random_case(seed):
    """The kernel, its arguments, and its four results. Past the walk's stop the inputs are NaN."""
    rng, numbers = random.Random(seed), np.random.default_rng(seed)
    products, sizes = random_graph(rng), {"a": rng.choice([64, 128, 128]), "b": rng.choice([32, 64, 64, 80])}
    extents, stop = (
        {"a": 152, "b": 200, "c": rng.choice([64, 128]), "d": rng.choice([32, 64])},
        rng.choice([0, 50, 187]),
    )
    print(products, sizes, extents, stop, schedule := rng.choice(SCHEDULES))
    inputs = [numbers.integers(-1, 2, [*map(extents.get, name)]).astype(np.float16) for name in INPUTS]
    sums = {name: np.zeros([*map(extents.get, name)], np.float32) for name in CARRIED + ADDED}
    arguments, tiles = [*inputs, *(x.copy() for x in sums.values()), stop], []
    for name, x in zip(INPUTS, inputs, strict=True):
        tiles.append((name, x[tuple(slice(stop if axis == "b" else None) for axis in name)].astype(np.float32)))
        if "b" in name:
            np.moveaxis(x, name.index("b"), 0)[stop:] = np.nan
    for x, y, over, axes in products:
        product = np.einsum(f"{tiles[x][0]},{tiles[y][0]}->{axes}", tiles[x][1], tiles[y][1])
        if over in "ab":
            sums[axes][: len(product)] += product
        else:
            tiles.append((axes, np.clip(product + 1, -2, 2)))
    return kernel_for(products, sizes, schedule), arguments, list(sums.values())


@pytest.mark.parametrize("seed", seeds(25, 150))
def test_simulated_and_checked(seed):
    kernel, arguments, wanted = random_case(seed)
    assert not any(kernel.check(*arguments).errors.values())
    kernel(*arguments)
    for got, expected in zip(arguments[6:10], wanted, strict=True):
        np.testing.assert_array_equal(got, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", seeds(6, 40))
def test_compiled(seed):
    kernel, arguments, wanted = random_case(seed)
    kernel(*(arguments := [*map(ct.to_device, arguments[:-1]), arguments[-1]]))
    for got, expected in zip(arguments[6:10], wanted, strict=True):
        np.testing.assert_array_equal(got.numpy(), expected)
    used = kernel.trace(*arguments).compile().resources
    assert used.spills or not used.serialised_wgmma, used
