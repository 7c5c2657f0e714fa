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
_SUBGROUP = 16
_SURVEYED = 4096  # the logits in a block
_LANES, _LOADS = 1024, 8  # a step of a pass over a row has so many loads of so many logits in flight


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


def survey(logits: ct.Operand, temperature: Option, tops: ct.Operand, masses: ct.Operand | None, *, form: Form) -> None:
    """Each group's greatest logit, and its mass in units of that one's."""
    count = _SURVEYED // form.group
    for block in ct.blocks({**_rows(form), V: _SURVEYED}):
        x = logits[block].pad(-math.inf).unflatten(V, {G: count, INSIDE: form.group})
        groups = block.at({G: block.start(V) // form.group + ct.arange(G, count)})
        tops[groups] = top = _wide(x.max(INSIDE))
        if masses:
            weights = ct.exp2((_wide(x) - ct.maximum(top, -_LARGEST)) * _sharpness(temperature, block))
            masses[groups] = form.add(weights, INSIDE)


class Row:
    """One row's distribution, and its stream of random numbers."""

    def __init__(
        self,
        block: ct.Region,
        logits: ct.Operand,
        tops: ct.Operand,
        masses: ct.Operand | None,
        temperature: Option,
        seed: Option,
        form: Form,
    ) -> None:
        self.block, self.logits, self.form, groups = block, logits, form, ct.arange(G, form.groups)
        self.tops = ct.where(groups < ct.extent(G), tops[block.at({G: groups})], -math.inf)
        self.top, self.sharpness, self.seed = self.tops.max(G), _sharpness(temperature, block), value_at(seed, block)
        self.is_valid, self.is_greedy = self.top > -math.inf, value_at(temperature, block) <= 0
        if masses:
            self.masses = masses[block.at({G: groups})] * self.weight(self.tops)
        number = ct.full({}, 0, ct.int64)
        for axis in () if form.alone else _rows(form):
            number = number * ct.extent(axis) + block.start(axis)
        self.stream = number * 2**32

    def at(self, tokens: ct.Tile) -> ct.Tile:
        return _gathered(self.logits, self.block, tokens)

    def weight(self, logits: ct.Tile) -> ct.Tile:
        return ct.exp2((logits - self.top) * self.sharpness)

    def pick(self, weights: ct.Tile, axis: ct.Axis, turn: ct.Tile | int) -> ct.Tile:
        """A place in the tile, in proportion to its weight. Integers add up exactly, so a weight of 0 is never hit."""
        weights = weights.pad(0)
        shares = (weights / weights.max(axis) * 2.0**40).astype(ct.int64)
        uniform = ct.where(self.is_greedy, 0, ct.random_bits(self.seed, self.stream + turn)).astype(ct.float64) / 2**32
        return (shares.cumsum(axis) <= (uniform * shares.sum(axis)).astype(ct.int64)).sum(axis)


def _among_best(row: Row, count: ct.Tile, share: ct.Tile | None, most: int) -> ct.Tile:
    """For a count of at most `most`. So many best tokens lie within as many best groups, and best pieces of those."""
    _, chosen = row.tops.topk(min(most, row.form.groups), G, into=BEST)
    for wider, size in itertools.pairwise([row.form.group, _SUBGROUP, 1]):
        pieces = chosen * (wider // size) + ct.arange(PIECES, wider // size)
        x = row.at(pieces * size + ct.arange(INSIDE, size)).max(INSIDE)
        x, pieces = (tile.flatten((BEST, PIECES), CANDIDATES) for tile in (x, pieces))
        best, chosen = x.topk(most, CANDIDATES, into=BEST, indices=pieces)
    rank = ct.arange(BEST, most)
    weights = ct.where(rank < count, row.weight(best), 0)
    if share is not None:
        shares = (weights * 2.0**40).astype(ct.int64)
        is_kept = shares.cumsum(BEST) - shares < share.astype(ct.float64) * shares.sum(BEST)
        weights = ct.where(is_kept | (rank == 0), weights, 0)
    return ct.where(rank == row.pick(weights, BEST, 0), chosen, -1).max(BEST)


def _is_ahead(x: ct.Tile, tokens: ct.Tile, logit: ct.Tile, token: ct.Tile) -> ct.Tile:
    return (x > logit) | ((x == logit) & (tokens < token))


def _ahead(row: Row, logit: ct.Tile, token: ct.Tile) -> tuple[ct.Tile, ct.Tile]:
    """Of the tokens ahead of one: their count, and their mass in each lane, which is an index modulo a step."""
    counts, masses = ct.zeros({V: _LANES}, ct.int32), ct.zeros({V: _LANES})
    for step in row.block.walk({V: _LANES * _LOADS}):
        loaded = row.logits[step].pad(-math.inf)
        for first in range(0, _LANES * _LOADS, _LANES):
            x = _wide(loaded.slice(V, first, first + _LANES))
            is_ahead = _is_ahead(x, ct.arange(V, _LANES), logit, token - step.start(V) - first)
            counts, masses = counts + is_ahead, masses + ct.where(is_ahead, row.weight(x), 0)
    return counts.sum(V), masses


def _from_order(key: ct.Tile, dtype: ct.DType) -> ct.Tile:
    """The float that has this place among all the bit patterns of its type, from the least up."""
    sign = 2 ** (8 * dtype.size - 1)
    bits = ct.where(key >= sign, key - sign, 2 * sign - 1 - key)
    return bits.astype(ct.uint16 if dtype.size == 2 else ct.uint32).bitcast(dtype).astype(ct.float32)


def _mass_of_best(row: Row, count: ct.Tile) -> ct.Tile:
    """Of so many best tokens. The last one's logit is found a bit at a time, with a pass over the row for each."""
    dtype, key = row.logits.dtype if row.logits.dtype.size == 2 else ct.float32, ct.full({}, 0, ct.int64)
    for place in ct.range(8 * dtype.size):
        trial = key + (ct.full({}, 1, ct.int64) << (8 * dtype.size - 1 - place))
        below = ct.full({}, 0)
        for step in row.block.walk({V: _LANES * _LOADS}):
            below += (_wide(row.logits[step]) < _from_order(trial, dtype)).sum(V)
        key = ct.where(ct.extent(V) - below >= count, trial, key)
    above, masses = _ahead(row, last := _from_order(key, dtype), ct.full({}, 0))
    return row.form.add(masses, V) + (count - above) * row.weight(last)


def _redrawn(row: Row, token: ct.Tile, count: ct.Tile, limit: ct.Tile) -> ct.Tile:
    """A token with fewer than `count` ahead of it, whose mass is below `limit`.

    If one is not kept, all that are lie ahead of it. So the next is drawn from those, which about halves them.
    """
    form = row.form

    def is_surely_kept(token: ct.Tile) -> ct.Tile:
        """The groups that reach its logit hold all that is ahead of it. This usually saves a pass over the row."""
        reach = row.tops >= row.at(token)
        is_few = (count == ct.extent(V)) | (reach.sum(G) * form.group <= count)
        return is_few & (form.add(ct.where(reach, row.masses, 0), G) < limit)

    is_kept = ~row.is_valid | row.is_greedy | is_surely_kept(token)
    for attempt in ct.range(ct.extent(V), until=lambda: is_kept):  # noqa: B023
        turn = 2 * attempt + 2
        ahead, masses = _ahead(row, logit := row.at(token), token)
        is_kept = (ahead == 0) | ((ahead < count) & (form.add(masses, V) < limit))
        tokens = row.pick(masses, V, turn) + _LANES * ct.arange(STEPS, math.ceil(form.group * form.groups / _LANES))
        x = row.at(tokens)
        step = row.pick(ct.where(_is_ahead(x, tokens, logit, token), row.weight(x), 0), STEPS, turn + 1)
        token = ct.where(is_kept, token, tokens.min(STEPS) + _LANES * step)
        is_kept |= is_surely_kept(token)
    return token


def _among_all(row: Row, count: ct.Tile | None, share: ct.Tile | None) -> ct.Tile:
    """A group by its mass, and then a token within it. One that a filter refuses is drawn again."""
    first = row.form.group * row.pick(row.masses, G, 0)
    token = first + row.pick(row.weight(row.at(first + ct.arange(INSIDE, row.form.group))), INSIDE, 1)
    if share is None:
        return token if count is None else _redrawn(row, token, count, ct.full({}, math.inf))
    mass = row.form.add(row.masses, G)
    if count is not None:

        @ct.when((count < ct.extent(V)) & (share < 1) & ~row.is_greedy)
        def _() -> None:
            nonlocal mass
            mass = _mass_of_best(row, count)

    limit = ct.where(share < 1, share.astype(ct.float32) * mass, math.inf)
    return _redrawn(row, token, ct.extent(V) if count is None else count, limit)


def _by_count(row: Row, count: ct.Tile, share: ct.Tile | None, most: int) -> ct.Tile:
    """For a count that is known only on the device."""
    token = ct.full({}, 0)

    @ct.when(count <= most)
    def _() -> None:
        nonlocal token
        token = _among_best(row, count, share, most)

    @ct.when(count > most)
    def _() -> None:
        nonlocal token
        token = _among_all(row, count, share)

    return token


def draw(
    logits: ct.Operand,
    tops: ct.Operand,
    masses: ct.Operand | None,
    temperature: Option,
    top_k: Option | None,
    top_p: Option | None,
    seed: Option,
    out: ct.Operand,
    *,
    form: Form,
    most: int,
) -> None:
    """A `top_k` of up to `most` is served by sorting. Unless that is 0, one that is a number is no greater."""
    for block in ct.blocks(_rows(form)):
        row = Row(block, logits, tops, masses, temperature, seed, form)
        count, share = (None if option is None else value_at(option, block) for option in (top_k, top_p))
        if count is not None:
            count = ct.where((count > 0) & (count < ct.extent(V)), count, ct.extent(V))
        if count is None or not most:
            token = _among_all(row, count, share)
        else:
            token = (_by_count if isinstance(top_k, ct.Operand) else _among_best)(row, count, share, most)
        out[block] = ct.where(row.is_valid, token, -1)
