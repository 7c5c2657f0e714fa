"""The gradients of custom ops, as two more custom ops, so that a graph holds a backward pass as one node.

`saving` makes a call, and fills a buffer with what its gradient saves. `backward` gives the gradients. The graph is
traced before the call's kernel is known for certain, so the buffer's size, and which outputs are kept, are guesses. If
they fall short, `backward` makes the call again.
"""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from cutile.runtime.pytorch.autograd import as_list, before_writes
from cutile.runtime.pytorch.rules import (
    OP_GRADIENTS,
    Derived,
    Launch,
    OpGradient,
    Written,
    after_write,
    launch_of_op,
)

LIBRARY = torch.library.Library("cutile", "FRAGMENT")

_TENSOR, _NUMBER = "t", "n"


class Guess(NamedTuple):
    """The bytes that a call will save, and the places of the written arguments and results that it needs kept.

    Those that are `updated` are kept as they were before it.
    """

    room: Any
    kept: Sequence[int]
    updated: Sequence[int] = ()


class Differentiable(NamedTuple):
    """A custom op's ways to be differentiated. Each function takes its arguments by name, first."""

    plan: Callable[[dict[str, Any], Sequence[Any], Sequence[bool]], Launch]  # and then flat, with which need a gradient
    guess: Callable[[dict[str, Any], Sequence[bool]], Guess]
    gradient: Callable[[], OpGradient] = OpGradient
    find: Callable[..., Any] | None = None  # for `Derived.prepare`, given those, whether it runs forward, the buffer


DIFFERENTIABLE: dict[str, Differentiable] = {}


def of_library(name: str, run: Callable[..., Any]) -> Differentiable:
    def gradient() -> OpGradient:
        return OP_GRADIENTS.get(name, OpGradient())

    def plan(named: dict[str, Any], arguments: Sequence[Any], needs: Sequence[bool]) -> Launch:
        return launch_of_op(lambda own: run(**shaped(named, own)), arguments, needs)

    def guess(named: dict[str, Any], needs: Sequence[bool]) -> Guess:
        return Guess(gradient().room(**named), [0] * gradient().reads_result)

    return Differentiable(plan, guess, gradient)


def flat(named: dict[str, Any]) -> list[Any]:
    return [x for value in named.values() for x in (value if isinstance(value, list) else [value])]


def shaped(like: dict[str, Any], values: Sequence[Any]) -> dict[str, Any]:
    """The opposite of `flat`."""
    rest = iter(values)
    return {name: [next(rest) for _ in x] if isinstance(x, list) else next(rest) for name, x in like.items()}


def _encoded(name: str, named: dict[str, Any]) -> tuple[str, list[Any]]:
    """A call as text, which means the same in any process, and the numbers that are left out of it."""

    def mark(x: Any) -> Any:
        if isinstance(x, torch.Tensor | torch.dtype):
            return (_TENSOR if torch.is_tensor(x) else str(x).removeprefix("torch."),)
        return x if x is None or isinstance(x, str) else (_NUMBER,)

    marks = [*map(mark, flat(named))]
    return repr((name, shaped(named, marks))), [
        x for x, own in zip(flat(named), marks, strict=True) if own == (_NUMBER,)
    ]


@functools.lru_cache(maxsize=4096)
def _parsed(call: str) -> Any:
    return ast.literal_eval(call)


def _decoded(call: str, tensors: Iterator[Any], numbers: Sequence[Any]) -> tuple[Differentiable, dict[str, Any]]:
    (name, marks), sources = _parsed(call), {_TENSOR: tensors, _NUMBER: iter(numbers)}
    values = [
        x if type(x) is not tuple else next(sources[x[0]]) if x[0] in sources else getattr(torch, x[0])
        for x in flat(marks)
    ]
    return DIFFERENTIABLE[name], shaped(marks, values)


def _prepared(
    op: Differentiable, named: dict[str, Any], needs: Sequence[bool], is_forward: bool, buffer: Any
) -> tuple[Derived, Launch]:
    rule = Derived(functools.partial(op.plan, named))
    return rule, rule.prepare(flat(named), needs, op.find and functools.partial(op.find, named, is_forward, buffer))


def _use_results(launch: Launch, results: Sequence[Any]) -> None:
    for place, result in zip(launch.outputs[::-1], results[::-1], strict=False):
        if result is not None:
            launch.args[place] = result.contiguous().as_strided(launch.args[place].shape, launch.args[place].stride())


def _saving(call: str, reads: list[Any], writes: list[Any], numbers: list[Any], needs: list[bool]) -> None:
    """The tensors that a call writes are its last. They are followed by its results, and by the buffer."""
    op, named = _decoded(call, rest := iter([*reads, *writes]), numbers)
    *results, buffer = rest
    rule, launch = _prepared(op, named, needs, True, buffer)
    _use_results(launch, results)
    rule.run(launch, rule.saved(buffer, buffer))


def _gradients(
    call: str,
    tensors: list[Any],
    numbers: list[Any],
    needs: list[bool],
    results: list[Any],
    held: list[bool],
    given: list[Any],
    buffer: Any,
) -> list[Any]:
    """`held` says, of each written argument and each result, whether it has been kept, and is not only a shape."""
    op, named = _decoded(call, iter(tensors), numbers)
    if op.gradient().backward:
        arguments = [*named.values()]
        places = [i for i, x in enumerate(arguments) for _ in (x if isinstance(x, list) else [x])]
        wanted = [any(needed for own, needed in zip(places, needs, strict=True) if own == i) for i in range(len(named))]
        kept = [x for x in results if x is not None]
        found = Written(op.gradient(), [*named], lambda _: None).differentiate(arguments, wanted, kept, given)
    else:
        rule, launch = _prepared(op, named, needs, False, buffer)
        _use_results(launch, results)
        found = rule.differentiate(_values(rule, launch, held, buffer) if rule.gradient else {}, given)
    sources = [x for x, needed in zip(flat(named), needs, strict=True) if needed]
    return [_like(x, found[place], given) for x, place in zip(sources, sorted(found), strict=True)]


def _values(rule: Derived, launch: Launch, held: Sequence[bool], buffer: Any) -> dict[str, Any]:
    names, saved = launch.launcher.parameters, rule.saved(buffer, buffer)
    values = dict(zip(names, launch.args, strict=True))
    if saved is None or any(name in rule.gradient.reads and not x for name, x in zip(rule.outputs, held, strict=True)):
        fresh = {i: launch.args[i].clone() for i in launch.outputs if launch.args[i] is not None}
        launch.args = [fresh.get(i, x) for i, x in enumerate(launch.args)]
        rule.run(launch, saved := rule.saved(buffer) or {})
        values |= {names[i]: x for i, x in fresh.items() if names[i] not in rule.gradient.updated}
    return values | saved


def _like(source: Any, gradient: Any, given: Sequence[Any]) -> Any:
    """A gradient as the graph expects it: new, and with the strides of `empty_like`."""
    strides = torch.empty_like(source, device="meta").stride()
    is_alike = all(n < 2 or x == y for n, x, y in zip(source.shape, strides, gradient.stride(), strict=True))
    if (
        is_alike
        and not gradient.storage_offset()
        and not any(x is not None and torch._C._is_alias_of(x, gradient) for x in given)
    ):
        return gradient.as_strided(source.shape, strides)
    return torch.empty_like(source).copy_(gradient)


def _fake_gradients(call: str, tensors: list[Any], numbers: list[Any], needs: list[bool], *others: Any) -> list[Any]:
    arguments = flat(_decoded(call, iter(tensors), numbers)[1])
    return [torch.empty_like(x) for x, needed in zip(arguments, needs, strict=True) if needed]


def _register(schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> None:
    LIBRARY.define(schema, tags=[torch.Tag.pt2_compliant_tag])
    LIBRARY.impl(
        name := schema.partition("(")[0], torch.compiler.disable(torch.no_grad()(run)), "CompositeExplicitAutograd"
    )
    torch.library.register_fake(f"cutile::{name}", fake, lib=LIBRARY)


def _overwritten(name: str, given: list[Any]) -> Any:
    raise RuntimeError(f"a tensor that the gradient of {name} needs has been modified by an inplace operation")


_register("overwritten(str name, Tensor[] given) -> Tensor", _overwritten, lambda name, given: given[0].new_empty(()))
_register(
    "saving(str call, Tensor[] reads, Tensor(a!)[] writes, Scalar[] numbers, bool[] needs) -> ()",
    _saving,
    lambda *args: None,
)
_register(
    "backward(str call, Tensor[] tensors, Scalar[] numbers, bool[] needs, Tensor?[] results, bool[] held, "
    "Tensor?[] given, Tensor buffer) -> Tensor[]",
    _gradients,
    _fake_gradients,
)


@dataclass
class Traced:
    """The rule for a custom op. `run` makes the call as it is, and `result` makes its results empty."""

    name: str
    named: dict[str, Any]
    written: Sequence[int]
    run: Callable[[], Any]
    result: Callable[[], Any]

    def forward(self, arguments: Sequence[Any], needs: Sequence[bool]) -> tuple[Any, list[Any]]:
        guess, (self.call, self.numbers) = (
            DIFFERENTIABLE[self.name].guess(self.named, needs),
            _encoded(self.name, self.named),
        )
        writes = [arguments[place] for place in self.written]
        reads = [x for place, x in enumerate(arguments) if torch.is_tensor(x) and place not in self.written]
        kept = [before_writes(x, writes) for x in reads]
        before = {place: writes[place].clone() for place in guess.updated}
        buffer = (reads + writes)[0].new_empty(guess.room, dtype=torch.uint8)
        if writes or type(guess.room) is not int or guess.room:
            result = self.result()
            torch._C._increment_version(writes)
            with torch.enable_grad(), torch._C._AutoDispatchBelowAutograd():  # as for any other write: see `define`
                torch.ops.cutile.saving(self.call, reads, [*writes, *as_list(result), buffer], self.numbers, needs)
        else:
            result = self.run()
        outputs = [*writes, *as_list(result)]
        after = [
            before[i] if i in before else after_write(x) if i in guess.kept else None for i, x in enumerate(outputs)
        ]
        self.needs, self.reads, self.forms = list(needs), len(reads), [(x.shape, x.dtype) for x in writes]
        del self.named, self.run, self.result
        return result, [buffer, *kept, *after]

    def backward(self, kept: Sequence[Any], given: Sequence[Any]) -> dict[int, Any]:
        buffer, reads, outputs = kept[0], kept[1 : 1 + self.reads], kept[1 + self.reads :]
        forms = zip(outputs, self.forms, strict=False)
        tensors = [*reads, *(buffer.new_empty(shape, dtype=dtype) if x is None else x for x, (shape, dtype) in forms)]
        results, held = list(outputs[len(self.forms) :]), [x is not None for x in outputs]
        found = torch.ops.cutile.backward(
            self.call, tensors, self.numbers, self.needs, results, held, list(given), buffer
        )
        return dict(zip([place for place, needed in enumerate(self.needs) if needed], found, strict=True))
