"""The kernels of sampling. `survey` reads the logits once, and the others then read as few of them as they can.

Tokens are in order of their logits, and then of their indices. One is kept if fewer than `top_k` tokens are ahead of
it, and if those have less than `top_p` of the mass that `top_k` keeps.
"""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

import cutile as ct
from cutile.ops._seeds import value_at
from cutile.ops._sums import Sum
from cutile.ops._views import numbered_axes

V, G, PIECES, INSIDE, BEST, CANDIDATES, STEPS = ct.axes("V G PIECES INSIDE BEST CANDIDATES STEPS")

Option = ct.Operand | ct.Tile

_LARGEST = ct.float32.limits[1]
_SUBGROUP = 8
_MOST_ATTEMPTS = 96  # a row of 2²⁴ equal logits needs more with a chance of 10⁻³⁹
_SURVEYED, _LANES = 8192, 4096  # the logits in a block of `survey`, and in a step of a pass over a row


class Form(NamedTuple):
    rank: int  # the dimensions of rows
    group: int  # the consecutive logits that `survey` sums up as one
    groups: int  # at least as many as a row has
    alone: bool  # whether a row's draws ignore its place in the batch
    add: Sum


def _rows(form: Form) -> dict[ct.Axis, int]:
    return dict.fromkeys(numbered_axes("B", form.rank), 1)


def _wide(logits: ct.Tile) -> ct.Tile:
    """+inf becomes finite, so that it can be taken from itself."""
    return ct.minimum(logits.astype(ct.float32), _LARGEST)


def _gathered(logits: ct.Operand, block: ct.Region, tokens: ct.Tile) -> ct.Tile:
    return ct.where(tokens < ct.extent(V), _wide(logits[block.at({V: tokens})]), -math.inf)


def _sharpness(temperature: Option, block: ct.Region) -> ct.Tile:
    """What logits are multiplied by, for `exp2`. At a temperature of 0, only the greatest keep any weight."""
    return math.log2(math.e) / ct.maximum(value_at(temperature, block).astype(ct.float32), 1e-37)


def survey(logits: ct.Operand, temperature: Option, tops: ct.Operand, masses: ct.Operand, *, form: Form) -> None:
    """Each group's greatest logit, and its mass in units of that one's."""
    for block in ct.blocks({**_rows(form), G: max(_SURVEYED // form.group, 1)}):
        x = _gathered(logits, block, block.index(G) * form.group + ct.arange(INSIDE, form.group))
        tops[block] = top = x.max(INSIDE)
        masses[block] = form.add(ct.exp2((x - ct.maximum(top, -_LARGEST)) * _sharpness(temperature, block)), INSIDE)


class Row:
    """One row's distribution, and its stream of random numbers."""

    def __init__(self, block: ct.Region, tops: ct.Tile, temperature: Option, seed: Option, form: Form) -> None:
        self.top, self.sharpness, self.seed = tops.max(G), _sharpness(temperature, block), value_at(seed, block)
        self.is_valid, self.is_greedy = self.top > -math.inf, value_at(temperature, block) <= 0
        number = ct.full({}, 0, ct.int64)
        for axis in () if form.alone else _rows(form):
            number = number * ct.extent(axis) + block.start(axis)
        self.stream = number * 2**32

    def weight(self, logits: ct.Tile) -> ct.Tile:
        return ct.exp2((logits - self.top) * self.sharpness)

    def pick(self, weights: ct.Tile, axis: ct.Axis, turn: ct.Tile | int) -> ct.Tile:
        """A place in the tile, in proportion to its weight. Integers add up exactly, so a weight of 0 is never hit."""
        weights = weights.pad(0)
        shares = (weights / weights.max(axis) * 2.0**40).astype(ct.int64)
        uniform = ct.where(self.is_greedy, 0, ct.random_bits(self.seed, self.stream + turn)).astype(ct.float64) / 2**32
        return (shares.cumsum(axis) <= (uniform * shares.sum(axis)).astype(ct.int64)).sum(axis)


def draw_among_best(
    logits: ct.Operand,
    tops: ct.Operand,
    masses: ct.Operand,
    temperature: Option,
    top_k: ct.Tile,
    top_p: Option | None,
    seed: Option,
    out: ct.Operand,
    *,
    form: Form,
    most: int,
) -> None:
    """For a `top_k` of at most `most`. So many best tokens lie within as many best groups, and best pieces of those."""
    for block in ct.blocks(_rows(form)):
        row = Row(block, tops[block], temperature, seed, form)
        _, chosen = tops[block].topk(min(most, form.groups), G, into=BEST)
        for wider, size in itertools.pairwise([form.group, _SUBGROUP, 1]):
            pieces = chosen * (wider // size) + ct.arange(PIECES, wider // size)
            x = _gathered(logits, block, pieces * size + ct.arange(INSIDE, size)).max(INSIDE)
            x, pieces = (tile.flatten((BEST, PIECES), CANDIDATES) for tile in (x, pieces))
            best, chosen = x.topk(most, CANDIDATES, into=BEST, indices=pieces)
        rank = ct.arange(BEST, most)
        weights = ct.where(rank < top_k, row.weight(best), 0)
        if top_p is not None:
            shares = (weights * 2.0**40).astype(ct.int64)
            is_kept = shares.cumsum(BEST) - shares < value_at(top_p, block).astype(ct.float64) * shares.sum(BEST)
            weights = ct.where(is_kept | (rank == 0), weights, 0)
        token = ct.where(rank == row.pick(weights, BEST, 0), chosen, -1).max(BEST)
        out[block] = ct.where(row.is_valid, token, -1)


def _is_ahead(x: ct.Tile, tokens: ct.Tile, logit: ct.Tile, token: ct.Tile) -> ct.Tile:
    return (x > logit) | ((x == logit) & (tokens < token))


def _ahead(logits: ct.Operand, block: ct.Region, row: Row, logit: ct.Tile, token: ct.Tile) -> tuple[ct.Tile, ct.Tile]:
    """Of the tokens ahead of one: their count, and their mass in each lane, which is an index modulo a step."""
    counts, masses = ct.zeros({V: _LANES}, ct.int32), ct.zeros({V: _LANES})
    for step in block.walk({V: _LANES}):
        x = _wide(logits[step])
        is_ahead = _is_ahead(x, step.index(V), logit, token)
        counts, masses = counts + is_ahead, masses + ct.where(is_ahead, row.weight(x), 0)
    return counts.sum(V), masses


def _from_order(key: ct.Tile, dtype: ct.DType) -> ct.Tile:
    """The float that has this place among all the bit patterns of its type, from the least up."""
    sign = 2 ** (8 * dtype.size - 1)
    bits = ct.where(key >= sign, key - sign, 2 * sign - 1 - key)
    return bits.astype(ct.uint16 if dtype.size == 2 else ct.uint32).bitcast(dtype).astype(ct.float32)


def _mass_of_best(logits: ct.Operand, block: ct.Region, row: Row, count: ct.Tile, add: Sum) -> ct.Tile:
    """Of so many best tokens. The last one's logit is found a bit at a time, with a pass over the row for each."""
    dtype, key = logits.dtype if logits.dtype.size == 2 else ct.float32, ct.full({}, 0, ct.int64)
    for bit in block.walk({G: 1}, stop=8 * dtype.size, reverse=True):
        trial = key + (ct.full({}, 1, ct.int64) << bit.start(G))
        below = ct.zeros({V: _LANES}, ct.int32)
        for step in block.walk({V: _LANES}):
            below += _wide(logits[step]) < _from_order(trial, dtype)
        key = ct.where(ct.extent(V) - below.sum(V) >= count, trial, key)
    above, masses = _ahead(logits, block, row, last := _from_order(key, dtype), ct.full({}, 0))
    return add(masses, V) + (count - above) * row.weight(last)


def _redrawn(
    logits: ct.Operand, block: ct.Region, row: Row, token: ct.Tile, most: ct.Tile, limit: ct.Tile, form: Form
) -> ct.Tile:
    """A token with fewer than `most` ahead of it, whose mass is below `limit`.

    If one is not kept, all that are lie ahead of it. So the next is drawn from those, which about halves them.
    """
    is_kept = ~row.is_valid

    def redraw(turn: ct.Tile) -> None:
        nonlocal is_kept, token
        logit = _gathered(logits, block, token)
        count, masses = _ahead(logits, block, row, logit, token)
        is_kept = (count == 0) | ((count < most) & (form.add(masses, V) < limit))
        lane = row.pick(masses, V, turn)
        tokens = lane + _LANES * ct.arange(STEPS, math.ceil(form.group * form.groups / _LANES))
        x = _gathered(logits, block, tokens)
        step = row.pick(ct.where(_is_ahead(x, tokens, logit, token), row.weight(x), 0), STEPS, turn + 1)
        token = ct.where(is_kept, token, lane + _LANES * step)

    for attempt in block.walk({V: 1}, stop=_MOST_ATTEMPTS):
        ct.when(~is_kept)(lambda: redraw(2 * attempt.start(V) + 2))  # noqa: B023
    return token


def draw(
    logits: ct.Operand,
    tops: ct.Operand,
    masses: ct.Operand,
    temperature: Option,
    top_k: Option | None,
    top_p: Option | None,
    seed: Option,
    out: ct.Operand,
    *,
    form: Form,
) -> None:
    """A group by its mass, and then a token within it. One that a filter refuses is drawn again."""
    for block in ct.blocks(_rows(form)):
        row = Row(block, tops[block], temperature, seed, form)
        weights = masses[block] * row.weight(tops[block])
        first = form.group * row.pick(weights, G, 0)
        token = first + row.pick(row.weight(_gathered(logits, block, first + ct.arange(INSIDE, form.group))), INSIDE, 1)
        count = 0 if top_k is None else value_at(top_k, block)
        most = ct.where((count > 0) & (count < ct.extent(V)), count, ct.extent(V))
        share, mass = (
            ct.full({}, math.inf if top_p is None else value_at(top_p, block), ct.float32),
            form.add(weights, G),
        )
        if top_k is not None and top_p is not None:

            @ct.when((most < ct.extent(V)) & (share < 1))
            def _() -> None:
                nonlocal mass
                mass = _mass_of_best(logits, block, row, most, form.add)  # noqa: B023

        if top_k is not None or top_p is not None:
            token = _redrawn(logits, block, row, token, most, ct.where(share < 1, share * mass, math.inf), form)
        out[block] = ct.where(row.is_valid, token, -1)
