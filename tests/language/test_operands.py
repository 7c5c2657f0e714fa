"""Operand specs: boundaries, fields, scales, stored tiles, pages and procedural tiles."""

import math

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import cutile as ct

B, C, D, E, J, K, M, N, R, S = ct.axes("B C D E J K M N R S")

FIELDS = {
    **{f"i{bits}": np.arange(-(2 ** (bits - 1)), 2 ** (bits - 1)) for bits in (8, 4, 2)},
    **{f"u{bits}": np.arange(2**bits) for bits in (8, 4, 2)},
    "e2m1": np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn),
    "e4m3": np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn),
    "e5m2": np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e5m2),
    "ue8m0": np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e8m0fnu),
}


def whole(*shape, least=-8, most=8):
    return np.random.default_rng(math.prod(shape)).integers(least, most, shape, dtype=np.int32)


def blank(*shape, dtype=np.float32):
    return np.full(shape, 99, dtype)


def run(backend, kernel, *arrays, **keywords):
    """Gives back the last array."""
    placed = [backend.array(x) if isinstance(x, np.ndarray) else x for x in arrays]
    kernel(*placed, **keywords)
    return backend.numpy(placed[-1])


def simulated(kernel, *arrays, **keywords):
    """The last array, once the kernel has run and its text has given the same."""
    module = kernel.trace(*arrays, **keywords)
    again = [x.copy() if isinstance(x, np.ndarray) else x for x in arrays]
    kernel(*arrays, **keywords)
    assert str(ct.parse(str(module))) == str(module)
    ct.parse(str(module))(*again, **{name: n for name, n in keywords.items() if name.isupper()})
    assert_array_equal(again[-1], arrays[-1])
    return arrays[-1]


def copy(spec, tiles, start=None, **others):
    """A kernel that copies x[K, N] to out. Up to three `others` are named a, b and c; the rest are scalars."""

    @ct.kernel(x=spec, **others, out=ct.write(K, N))
    def kernel(x, a, b, c, out):
        for block in ct.blocks({N: tiles[1]}):
            for step in block.walk({K: tiles[0]}, start=start):
                out[step] = x[step]

    return kernel


def is_boxed(kernel, *arguments):
    return "tile.unpack" in str(kernel.trace(*arguments))


@pytest.mark.parametrize("size", [64, 48], ids=["words", "elements"])
def test_every_field_decodes_bit_for_bit(backend, size):
    specs = {name: ct.read(K, field=name) for name in FIELDS}

    @ct.kernel(**specs, out=ct.write(J, K))
    def kernel(i8, i4, i2, u8, u4, u2, e2m1, e4m3, e5m2, ue8m0, out):
        for block in ct.blocks({K: size}):
            out[block] = ct.stack([x[block] for x in (i8, i4, i2, u8, u4, u2, e2m1, e4m3, e5m2, ue8m0)], J)

    values = {name: np.resize(every, 259) for name, every in FIELDS.items()}
    found = run(backend, kernel, *(ct.repack(x, specs[name]) for name, x in values.items()), blank(10, 259))
    expected = np.stack([x.astype(np.float32) for x in values.values()])
    assert_array_equal(found, expected)
    assert_array_equal(np.signbit(found)[~np.isnan(found)], np.signbit(expected)[~np.isnan(found)])


def test_fields_lie_lowest_bits_first_and_shapes_count_values():
    words = ct.repack(np.array([1, 2, 3, 4, 5, 6, 7, -8, -1]), ct.read(K, field="i4"))
    assert words.view(np.uint32).tolist() == [0x87654321, 0xF]

    @ct.kernel(x=ct.read(K, field="i4"), out=ct.write(J))
    def kernel(x, out):
        for block in ct.blocks({}):
            out[block] = ct.stack([x[block].sum(K), ct.extent(K)], J)

    assert simulated(kernel, words, blank(2)).tolist() == [19, 16]
    assert simulated(kernel, words | np.int32([0, 0x70]), blank(2), K=9).tolist() == [19, 9]


@pytest.mark.parametrize("staged", [False, True])
def test_each_four_bit_value_takes_its_blocks_scale(backend, staged):
    spec = ct.read(K, N, field="i4", scales="a", dtype=ct.bfloat16, staged=staged)
    codes, scales = np.resize(np.arange(-8, 8), (4, 32)), (np.arange(16, dtype=np.float32).reshape(4, 4) + 1) / 2
    kernel = copy(spec, (4, 32), a=ct.read(K, N // 8))
    arguments = ct.repack(codes, spec), scales, 0, 0, blank(4, 32)
    assert_array_equal(run(backend, kernel, *arguments), codes * scales.repeat(8, 1))
    assert ("tile.staged" in str(kernel.trace(*arguments))) == staged


@pytest.mark.parametrize(("size", "start"), [(256, None), (32, None), (16, None), (24, None), (64, 64), (64, 3)])
def test_zero_points_and_a_chain_of_scales_some_packed(size, start):
    spec = ct.read(K, N, field="u4", along=K, zero="a", scales=("b", "c"))
    others = {"a": ct.read(K // 64, N, field="u4"), "b": ct.read(K // 32, N, field="ue8m0", along=K), "c": ct.read()}
    codes, zeros, powers = whole(300, 21, least=0), whole(5, 21, least=0), whole(10, 21, least=120, most=130)
    packed = [ct.repack(*pair) for pair in [(codes, spec), (zeros, others["a"]), (powers, others["b"])]]
    kernel, arguments = copy(spec, (size, 16), start, **others), [*packed, np.array(3, np.float32), blank(300, 21)]
    expected = (codes - zeros.repeat(64, 0)[:300]) * 2.0 ** (powers - 127).repeat(32, 0)[:300] * 3
    assert_array_equal(simulated(kernel, *arguments)[start:], expected[start:])
    assert ("field: u4, axis: x_field" in str(kernel.trace(*arguments))) == (size != 24 and start != 3)


def test_a_codebook_then_a_zero_then_a_scale_each_round_once(backend):
    spec = ct.read(K, N, field="u4", codebook="a", zero=0.3, scales="b", dtype=ct.bfloat16)
    table, scales = np.linspace(-1, 1, 16, dtype=np.float32) ** 3, np.linspace(1, 2, 9, dtype=np.float32)
    codes, narrow = whole(9, 70, least=0, most=16), ml_dtypes.bfloat16
    kernel = copy(spec, (8, 64), a=ct.read(C), b=ct.read(K))
    expected = (table.astype(narrow)[codes] - narrow(0.3)) * scales.astype(narrow)[:, None]
    found = run(backend, kernel, ct.repack(codes, spec), table, scales, 0, blank(9, 70))
    assert_array_equal(found, expected.astype(np.float32))


def test_plain_arrays_take_scales_too():
    kernel = copy(ct.read(K, N, zero=2, scales="a"), (8, 8), a=ct.read(N))
    x, scales = whole(9, 11).astype(np.int8), np.arange(11, dtype=np.float16)
    assert_array_equal(simulated(kernel, x, scales, 0, 0, blank(9, 11)), (x - 2) * scales)


def test_a_gather_outside_a_decoded_operand_gives_zero():
    spec = ct.read(K, N, field="u4", zero=8)

    @ct.kernel(x=spec, rows=ct.read(M), columns=ct.read(M), out=ct.write(M))
    def kernel(x, rows, columns, out):
        for block in ct.blocks({M: 8}):
            out[block] = x[block.at({K: rows[block], N: columns[block]})]

    words = ct.repack(np.full((3, 16), 9), spec)
    rows, columns = np.int32([0, -1, 3, 2, 2, 2]), np.int32([0, 0, 0, -1, 9, 10])
    assert simulated(kernel, words, rows, columns, blank(6), N=10).tolist() == [1, 0, 0, 0, 1, 0]


PIECES = [(K, 2), (N, 2), (K, 2), (N, 4), (K, 4), (N, 2)]


@pytest.mark.parametrize(
    ("tiles", "boxed"), [((16, 16), True), ((64, 32), True), ((16, 8), True), ((4, 2), True), ((8, 16), False)]
)
def test_stored_tiles_are_read_as_runs_where_they_are_runs(tiles, boxed):
    spec, codes = ct.read(K, N, field="i4", storage=PIECES), whole(70, 37)
    kernel, arguments = copy(spec, tiles), [ct.repack(codes, spec), 0, 0, 0, blank(70, 37)]
    assert arguments[0].shape == (5, 3, 32)
    assert_array_equal(simulated(kernel, *arguments), codes)
    assert is_boxed(kernel, *arguments) == boxed


@pytest.mark.parametrize("pieces", [[(N, 2, 8), (K, 4), (N, 8, 1)], [(N, 3), (K, 5), (N, 2)]])
def test_tiled_storage_is_written_and_read_back(backend, pieces):
    @ct.kernel(x=ct.read(K, N), out=ct.write(K, N, storage=pieces))
    def store(x, out):
        for block in ct.blocks({K: 16, N: 32}):
            out[block] = x[block] + 1

    spec, x = ct.read(K, N, storage=pieces), whole(21, 37)
    stored = run(backend, store, x, np.zeros_like(ct.repack(x, spec)))
    assert_array_equal(stored, ct.repack(x + 1, spec))
    assert_array_equal(run(backend, copy(spec, (16, 16)), stored, 0, 0, 0, blank(21, 37)), x + 1)


def test_pieces_are_listed_finest_first():
    stored = ct.repack(np.arange(8).reshape(2, 4), ct.read(K, N, storage=[(N, 2), (K, 2), (N, 2)]))
    assert stored.tolist() == [[[0, 1, 4, 5, 2, 3, 6, 7]]]
    assert ct.repack(np.arange(6), ct.read(N, storage=[(N, 2, 3), (N, 3, 1)])).tolist() == [[0, 3, 1, 4, 2, 5]]


def test_boundaries_by_dimension(backend):
    @ct.kernel(x=ct.read(K + R - 1, N - 2, boundary={K: "clamp", N: -5}), out=ct.write(R, K, N))
    def kernel(x, out):
        for block in ct.blocks({K: 4, N: 8}):
            out[block] = x[block]

    x = whole(6, 7)
    padded = np.pad(np.pad(x, [(1, 1), (0, 0)], "edge"), [(0, 0), (2, 2)], constant_values=-5)
    assert_array_equal(run(backend, kernel, x, blank(3, 6, 11)), [padded[r : r + 6] for r in range(3)])


def test_a_fill_is_data_and_overhang_is_not():
    @ct.kernel(x=ct.read(N + R - 1, boundary=100), y=ct.read(N, boundary=100), out=ct.write(J))
    def kernel(x, y, out):
        for block in ct.blocks({}):
            sums = [0.0, 0.0]
            for step in block.walk({N: 4}):
                sums = [sums[0] + x[step].sum((N, R)), sums[1] + y[step].sum(N)]
            out[block] = ct.stack(sums, J)

    ones = np.ones(6, np.float32)
    assert simulated(kernel, ones, ones, blank(2), R=3).tolist() == [216, 6]


def test_clamping_an_axis_leaves_its_other_dimensions_alone():
    @ct.kernel(x=ct.read(N, N - 1, boundary="clamp"), ids=ct.read(M), out=ct.write(M))
    def kernel(x, ids, out):
        for block in ct.blocks({M: 4}):
            out[block] = x[block.at({N: ids[block]})]

    assert simulated(kernel, np.arange(15.0).reshape(3, 5), np.int32([-4, 2, 4]), blank(3)).tolist() == [0, 11, 13]


@pytest.mark.parametrize(("checks", "tests"), [("any", 1), ("every", 2)])
def test_the_default_policy_checks_only_where_a_tile_can_overhang(checks, tests):
    @ct.kernel(x=ct.read(K, N, boundary=7, checks=checks), out=ct.write(K, N))
    def kernel(x, out):
        for block in ct.blocks({K: 4}):
            out[block] = x[block]

    assert str(kernel.trace(blank(5, 3), blank(5, 3))).count("math.where") == tests


def test_an_unchecked_operand_says_so_in_its_type(backend):
    kernel, x = copy(ct.read(K, N, checks="unchecked"), (4, 8)), whole(8, 16)
    assert "checked: false" in str(kernel.trace(x, 0, 0, 0, x))
    assert_array_equal(run(backend, kernel, x, 0, 0, 0, blank(8, 16)), x)


def test_a_route_past_the_experts_takes_the_last(backend):
    @ct.kernel(x=ct.read(E, N, boundary={E: "clamp"}), routes=ct.read(M), out=ct.write(M, N))
    def kernel(x, routes, out):
        for block in ct.blocks({M: 1}):
            out[block] = x[block.at({E: routes[block]})]

    x = whole(3, 8)
    assert_array_equal(run(backend, kernel, x, np.int32([99, 0, 2, 1]), blank(4, 8)), x[[2, 0, 2, 1]])


@ct.kernel(x=ct.read(S, paged={S: "table"}), table=ct.read(B, J), lengths=ct.read(B), out=ct.write(B))
def paged_sums(x, table, lengths, out):
    for block in ct.blocks({B: 1}):
        total = 0.0
        for step in block.walk({S: 4}, stop=lengths[block]):
            total += x[step].sum(S)
        out[block] = total


def test_sums_over_pages_with_nan_in_those_unused(backend):
    pool = (100 * np.arange(7)[:, None] + 10 * np.arange(2)).astype(np.float32)
    table, lengths = np.int32([[5, 0, 3], [1, 6, 2], [4, 4, 0]]), np.int32([5, 6, 1])
    assert run(backend, paged_sums, pool, table, lengths, blank(3)).tolist() == [1320, 1830, 400]
    pool[3, 1] = pool[4, 1] = np.nan
    assert run(backend, paged_sums, pool, table, lengths, blank(3)).tolist() == [1320, 1830, 400]


def test_an_entry_past_the_pool_and_positions_past_the_table(backend):
    pool, table = np.float32([[1, 2], [10, 20]]), np.int32([[0, 99], [-1, 0]])
    assert run(backend, paged_sums, pool, table, np.int32([9, 9]), blank(2), S=9).tolist() == [33, 3]


def test_a_packed_cache_with_paged_scales_is_appended_to_and_read():
    spec = ct.read(K, N, paged={K: "a"}, field="u4", zero=8, scales="b")
    others = {"a": ct.read(J), "b": ct.read(K, paged={K: "a"})}

    @ct.kernel(new=ct.read(K), table=ct.read(J), pool=ct.write(K, paged={K: "table"}))
    def append(new, table, pool):
        for block in ct.blocks({K: 4}):
            pool[block] = new[block]

    table, codes = np.int32([2, -1, 0]), whole(4, 3, 20, least=0, most=16)
    scales = simulated(append, np.arange(1, 9, dtype=np.float32), table, np.zeros((4, 3), np.float32))
    assert scales.tolist() == [[7, 8, 0], [0, 0, 0], [1, 2, 3], [0, 0, 0]]
    found = simulated(copy(spec, (4, 32), **others), ct.repack(codes, spec), table, scales, 0, blank(8, 20))
    assert_array_equal(found, ((codes - 8) * scales[..., None])[[2, 1, 0]].reshape(9, 20)[:8])


@pytest.mark.parametrize("staged", [False, True])
def test_a_procedural_operand_floors_its_negatives(backend, staged):
    def sawtooth(row, quarters, *, shift, gain):
        return (row - (quarters / 4 - ct.floor(quarters / 4)) + shift) * gain

    spec = ct.procedural(sawtooth, K, 2 * N - 3, dtype=ct.float16, staged=staged)

    @ct.kernel(eye=ct.read(M, K), x=spec, out=ct.write(M, N))
    def kernel(eye, x, shift, out, *, gain=1):
        for block in ct.blocks({M: 64, N: 8}):
            acc = ct.zeros(block.shape(M, N))
            for step in block.walk({K: 16}):
                acc += ct.dot(eye[step], x[step], over=K)
            out[block] = acc

    expected = np.arange(4)[:, None] - (2 * np.arange(6) - 3) / 4 % 1
    assert_array_equal(run(backend, kernel, np.eye(4, dtype=np.float16), 0, blank(4, 6)), expected)
    assert_array_equal(simulated(kernel, np.eye(4, dtype=np.float16), 1, blank(4, 6), gain=2), 2 * expected + 2)


def test_a_procedural_operand_follows_its_closure():
    offset = 1

    @ct.kernel(x=ct.procedural(lambda n: n + offset, N), out=ct.write(N))
    def kernel(x, out):
        for block in ct.blocks({N: 2}):
            out[block] = x[block]

    assert simulated(kernel, blank(3)).tolist() == [1, 2, 3]
    offset = 5
    assert simulated(kernel, blank(3)).tolist() == [5, 6, 7]


def test_top_three_pads_and_merges(backend):
    @ct.kernel(x=ct.read(N), values=ct.write(J), places=ct.write(J))
    def kernel(x, values, places):
        for block in ct.blocks({}):
            best, at = ct.full({J: 3}, -np.inf), ct.full({J: 3}, -1)
            for step in block.walk({N: 5}):
                new, new_at = x[step].topk(3, N, into=J)
                best, at = ct.concat([best, new], J).topk(3, J, into=J, indices=ct.concat([at, new_at], J))
            values[block], places[block] = best, at

    for x, best, at in [
        ([1, 4], [4, 1, -np.inf], [1, 0, -1]),
        ([7, np.nan, 2, 7, 0, 7, np.nan, 1, 3], [np.nan, np.nan, 7], [1, 6, 0]),
    ]:
        values = backend.array(blank(3))
        assert run(backend, lambda x, at, v=values: kernel(x, v, at), np.float32(x), blank(3)).tolist() == at
        assert_array_equal(backend.numpy(values), best)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ct.read(K, feild="i4"), "did you mean field"),
        (lambda: ct.read(K, field="i3"), "no field 'i3'"),
        (lambda: ct.write(K, field="i4"), "says how values are read"),
        (lambda: ct.read(field="i4"), "needs a dimension"),
        (lambda: ct.read(K, along=K), "needs field="),
        (lambda: ct.read(K, field="i4", along=N), "which the operand lacks"),
        (lambda: ct.read(K, K // 2, storage=[(K, 2)]), "several dimensions"),
        (lambda: ct.read(K, storage=[K, 2]), "finest first"),
        (lambda: ct.read(K, field="i4", storage=[(K, 4)]), "multiple of the 8"),
        (lambda: ct.read(K, storage=[(K, 2, 4), (K, 2, 1)]), "skip or repeat"),
        (lambda: ct.read(K, boundary="wrap"), "no boundary 'wrap'"),
        (lambda: ct.read(K + R, boundary={K: 1, R: 2}), "two boundaries"),
        (lambda: ct.read(K, boundary=1, checks="unchecked"), "cannot have a boundary"),
        (lambda: ct.read(K, field="i4", paged={K: "table"}), "lie in two pages"),
        (lambda: ct.read(K, paged="table"), "map one axis"),
        (lambda: ct.read(K, field="e2m1", codebook="table"), "use field u8"),
        (lambda: ct.read(K, scales=ct.read(K)), "as a string"),
        (lambda: ct.write(2 * K, storage=[(K, 2)]), "through a projection"),
        (lambda: ct.procedural(lambda k: k, K, N), "not a function of 2"),
        (lambda: ct.repack(np.array([8]), ct.read(K, field="i4")), "from -8 to 7"),
        (lambda: ct.repack(np.array([8]), ct.read(K, N)), "has 2 dimensions"),
    ],
)
def test_impossible_specs_are_refused_at_their_line(make, message):
    with pytest.raises(ct.TileError, match=message) as caught:
        make()
    assert (caught.value.location.file, caught.value.location.line) == (__file__, make.__code__.co_firstlineno)


@pytest.mark.parametrize(
    ("options", "x", "other", "a", "message"),
    [
        ({"field": "i4"}, blank(8, 2), None, 0, "pass int32 or uint32 words"),
        ({"field": "i4"}, whole(8, 3), None, 0, "with 3 where axis N needs 2"),
        ({"storage": [(N, 4)]}, whole(8, 16), None, 0, "stores it in 3 dimensions"),
        ({"storage": [(N, 4)]}, whole(8, 4, 2), None, 0, "one stored tile of it is 4"),
        ({"scales": "a"}, whole(8, 16), None, 0, "not a read operand"),
        ({"scales": "x"}, whole(8, 16), None, 0, "leads back to x"),
        ({"scales": "a"}, whole(8, 16), ct.read(M), blank(3), "has the axis M"),
        ({"scales": "a"}, whole(8, 16), ct.read(N // 4), blank(3), "with 3 where axis N needs 4"),
        ({"scales": "a", "dtype": ct.int32}, whole(8, 16), ct.read(N), blank(16), "a holds floats"),
        ({"boundary": -np.inf}, whole(8, 16), None, 0, "cannot hold -inf"),
        ({"field": "u4", "codebook": "a"}, whole(8, 2), ct.read(C), blank(15), "each of the 16 codes"),
        ({"paged": {K: "a"}}, whole(2, 4, 16), ct.read(J), blank(2), "not a page table"),
    ],
)
def test_arrays_that_do_not_fit_their_specs_are_refused(options, x, other, a, message):
    kernel = copy(ct.read(K, N, **options), (8, 16), **({"a": other} if other else {}))
    with pytest.raises(ct.TileError, match=message) as caught:
        kernel(x, a, 0, 0, blank(8, 16))
    assert caught.value.location.file == __file__


def test_a_tiled_store_that_races_is_refused():
    @ct.kernel(x=ct.read(K, N), out=ct.write(K, storage=[(K, 4)]))
    def kernel(x, out):
        for block in ct.blocks({K: 4, N: 4}):
            out[block] = x[block].sum(N)

    with pytest.raises(ct.TileError, match="out lacks N"):
        kernel(blank(8, 8), blank(2, 4))
