"""Sampling a token from each row of logits: its checks, and its choice of kernels."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

import cutile as ct
from cutile.ops._checks import FLOATS, INDICES, require_count, require_dtype, require_number, require_probability
from cutile.ops._library import library_op
from cutile.ops._plans import Plan, Planner, made, new_array, specialise
from cutile.ops._sample_kernels import Form, G, V, draw, survey
from cutile.ops._seeds import check_seeds, seed_forms
from cutile.ops._sums import chosen_sum
from cutile.ops._views import numbered_axes
from cutile.runtime.arrays import is_array
from cutile.runtime.arrays.memory import ArrayInfo

_MOST_TOKENS = 2**24
_GROUP, _LEAST_GROUPS, _MOST_GROUPS = 128, 32, 4096
_MOST_CANDIDATES, _USUAL_TOP_K = 2**14, 64
_OPTIONS = {"temperature": FLOATS, "top_k": INDICES, "top_p": FLOATS}


def _power_of_two(least: float) -> int:
    return 1 << max(math.ceil(least) - 1, 0).bit_length()


def _check(logits: ArrayInfo, arrays: dict[str, ArrayInfo | None]) -> None:
    require_dtype("logits", logits, FLOATS)
    if not logits.shape or not 1 <= logits.shape[-1] <= _MOST_TOKENS:
        raise ct.TileError(f"logits has shape {logits.shape}", f"pass [..., tokens], with 1 to {_MOST_TOKENS} tokens")
    for name, dtypes in _OPTIONS.items():
        if info := arrays[name]:
            require_dtype(name, info, dtypes)
            if info.shape not in ((), logits.shape[:-1]):
                message = f"{name} has shape {info.shape} and logits has {logits.shape}"
                raise ct.TileError(message, f"pass a number, or one for each row, of shape {logits.shape[:-1]}")


def _plan(logits: ArrayInfo, *rest: Any) -> list[Plan]:
    """Each option comes as an array or None, and then, unless it is an array, as whether it filters."""
    *given, filters_count, filters_mass, best = rest
    arrays = dict(zip([*_OPTIONS, "seed"], given, strict=True))
    _check(logits, arrays)
    *lead, width = logits.shape
    group = max(_power_of_two(width / _MOST_GROUPS), _GROUP)
    step = max(_power_of_two(width / group) // 8, _LEAST_GROUPS)  # so that similar widths share their kernels
    groups, rows = math.ceil(width / group / step) * step, numbered_axes("B", len(lead))
    form = Form(len(lead), group, groups, check_seeds(arrays["seed"], tuple(lead)), chosen_sum())
    specs: dict[str, ct.TileSpec | None] = {"logits": ct.read(*rows, V)}
    specs |= {name: ct.read(*rows[: len(info.shape)]) for name, info in arrays.items() if info}
    specs |= {name: None for name, filters in [("top_k", filters_count), ("top_p", filters_mass)] if not filters}
    most = _USUAL_TOP_K if arrays["top_k"] else best
    most = most if most * group <= _MOST_CANDIDATES else 0
    tops, out = (
        new_array(logits, (*lead, math.ceil(width / group)), ct.float32),
        new_array(logits, tuple(lead), ct.int32),
    )
    masses = None if most and best else tops
    own = {name: spec for name, spec in specs.items() if name in ("logits", "temperature")}
    surveying = specialise(
        survey, own | {"tops": ct.write(*rows, G), "masses": masses and ct.write(*rows, G)}, form=form
    )
    specs |= {"tops": ct.read(*rows, G), "masses": masses and ct.read(*rows, G), "out": ct.write(*rows)}
    schedule = ct.Schedule(warpgroups=1)  # a second would only repeat the short sorts
    surveyed = [logits, arrays["temperature"], tops, masses]
    drawn = [logits, made(tops), masses and made(masses), *arrays.values(), out]
    return [
        Plan(surveying, surveyed, surveyed),
        Plan(specialise(draw, specs, schedule, form=form, most=most), drawn, drawn),
    ]


_SAMPLES = Planner(_plan, ["logits", *_OPTIONS, "seed"], optional=[*_OPTIONS, "seed"])


def _numbers(temperature: Any, top_k: Any, top_p: Any) -> tuple[Any, Any, Any]:
    """Those that are not arrays, as a launch takes them. A filter that changes nothing becomes None."""
    if not is_array(temperature):
        rule = "a finite number, 0 or more"
        temperature = np.float32(require_number("temperature", temperature, rule, lambda value: 0 <= value < 1e38))
    if top_k is not None and not is_array(top_k):
        top_k = np.int32(min(require_count("top_k", top_k), _MOST_TOKENS))
    if top_p is not None and not is_array(top_p):
        top_p = np.float32(top_p) if require_probability("top_p", top_p) < 1 else None
    return temperature, top_k, top_p


@library_op
def sample(logits: Any, *, temperature: Any = 1.0, top_k: Any = None, top_p: Any = None, seed: Any) -> Any:
    """A token for each row of `[..., tokens]`, as int32, drawn from `softmax(logits / temperature)`.

    `top_k` keeps only so many of the best tokens, and `top_p` then the fewest of those that have that share of their
    mass. A temperature of 0 gives the first of the best. Each option may be an array with a value for each row.
    A row with a NaN, or with nothing but -inf, gives -1.
    """
    options, (seeds, seed) = _numbers(temperature, top_k, top_p), seed_forms(seed)
    arrays = [None if isinstance(option, np.generic) else option for option in options]
    best = max(_power_of_two(options[1].item()), 8) if isinstance(options[1], np.generic) else 0
    surveying, drawing = _SAMPLES.find((logits, *arrays, seeds), top_k is not None, options[2] is not None, best)
    *_, tops, masses = surveying.run(logits, options[0], None, None)
    return drawing.run(logits, tops, masses, *options, seed, None)[-1]
