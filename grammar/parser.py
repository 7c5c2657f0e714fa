"""Parses the IR's text into a verified kernel, inferring what a person may leave out."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from cutile.grammar import verifier
from cutile.grammar.errors import Location, TileError, counted
from cutile.grammar.migration import from_format_1
from cutile.grammar.nodes import Block, Op, Value, axes_of
from cutile.grammar.reader import Reader
from cutile.grammar.syntax import Node, Source, Token, parts_of
from cutile.grammar.types import Axis, RegionType, TensorType, Type
from cutile.grammar.validity import check_value


def parse(text: str, file: str = "<string>") -> Op:
    """The kernel in `text`, at any level. A `TileError` points into the text, under the name `file`."""
    source = Source(text, file)
    _, root, *tables = source.tree()
    parser = _Parser(Reader(source, tables))
    kernel = parser.op(root, 0)
    if kernel.attributes.pop("format", 1) == 1 and "phase" not in kernel.attributes:
        from_format_1(kernel)
    verifier.check_whole(kernel)
    for op, location in parser.origins.items():
        op.location = location
    return kernel


def _children(node: Node | None) -> Node:
    return () if node is None else node[1:]


class _Parser:
    """Checks each op as it is built, since later ops infer their types from it. Until all is checked, an op's
    location is its place in the text; `origins` holds the location that its `!n` names.
    """

    def __init__(self, reader: Reader) -> None:
        self.reader, self.source = reader, reader.source
        self.axes: dict[str, Axis] = {}
        self.scope: dict[str, Value] = {}
        self.origins: dict[Op, Location | None] = {}

    def op(self, node: bytes, depth: int) -> Op:
        results, name, symbol, operands, attributes, types, bodies, place = parts_of(node)
        op = Op(self.source.words[name], location=self.source.at(name))
        try:
            labels = verifier.declaration_of(op.name).bodies
            op.symbol = self.reader.name(*_children(symbol)) if symbol else None
            op.operands = [self.use(token) for token in _children(operands)]
            op.attributes = self.reader.mapping(_children(attributes))
            if op.name == "tile.kernel":
                op.attributes.setdefault("axes", {})
            verifier.check_head(op, depth)
            written = [_children(body) for body in _children(bodies)]
            omitted = [(None, None)] * (len(labels) - len(written)) if written else []
            verifier.check_body_count(op, len(written + omitted))
            for label, (head, ops) in zip(labels, written + omitted, strict=True):
                self.body(op, label, _children(head), _children(ops), depth)
            self.results(op, _children(results), _children(types))
        except TileError as error:
            raise error.at(op.location) from None
        if place is not None:
            self.origins[op] = self.reader.entry(place)
        return op

    def use(self, token: Token) -> Value:
        name = self.reader.name(token)
        if name not in self.scope:
            fix = verifier.suggestion(name, self.scope, "define it earlier, in this body or one that encloses it")
            raise self.source.error(token, f"{self.reader.shown(token)} is not defined here", fix)
        return self.scope[name]

    def define(self, tokens: Sequence[Token], values: Sequence[Value]) -> None:
        for token, value in zip(tokens, values, strict=True):
            value.name = self.reader.name(token)
            if self.scope.setdefault(value.name, value) is not value:
                message = f"{self.reader.shown(token)} is already defined"
                raise self.source.error(token, message, "give each value its own name")

    def body(self, op: Op, label: str, head: Node, ops: Node, depth: int) -> None:
        block, outer = Block(), len(self.scope)
        op.bodies = [*op.bodies, block]
        if head and self.source.words[head[0]] != f"^{label}":
            message = f"this body of {op.name} is not {self.reader.shown(head[0])}"
            raise self.source.error(head[0], message, f"label it ^{label}")
        block.arguments = self.arguments(op, [_children(argument) for argument in head[1:]])
        if depth == 0:
            self.complete_axes(op)
        verifier.check_arguments(op, block, self.axes)
        block.ops = [self.op(inner, depth + 1) for inner in ops]
        while len(self.scope) > outer:
            self.scope.popitem()

    def arguments(self, op: Op, nodes: list[Node]) -> list[Value]:
        implied: Sequence[Type | None] = [None] * len(nodes)
        if op.name != "tile.kernel":
            implied = types = verifier.declaration_of(op.name).arguments(op, self.axes)
            verifier.require_count(len(nodes), types, f"the body of {op.name} takes")
        values = []
        for (name, *stated), fallback in zip(nodes, implied, strict=True):
            type = self.type(stated[0], fallback) if stated else fallback
            if type is None:
                shown = self.reader.shown(name)
                raise self.source.error(name, f"{shown} has no type", f"write {shown}: its type")
            values.append(Value(type))
        self.define([name for name, *_ in nodes], values)
        return values

    def type(self, node: Any, implied: Type | None) -> Type:
        if stated := self.reader.type(node):
            return stated
        check_value(region := implied if isinstance(implied, RegionType) else RegionType())
        return region

    def complete_axes(self, kernel: Op) -> None:
        self.axes = axes_of(kernel)
        for argument in kernel.body.arguments:
            for axis in argument.type.axes if isinstance(argument.type, TensorType) else ():
                self.axes.setdefault(axis, Axis())

    def results(self, op: Op, names: Sequence[Token], nodes: Node) -> None:
        declaration = verifier.declaration_of(op.name)
        if nodes and len(nodes) != len(names):
            raise TileError(
                f"{op.name} has {counted(len(names), 'result')} and {counted(len(nodes), 'type')}",
                "give one type for each result",
            )
        if declaration.typed:
            types = [self.type(node, None) for node in nodes]
        else:
            types = list(declaration.rule(op, self.axes))
            verifier.require_count(len(names), types, f"{op.name} gives")
            types = [self.type(*pair) for pair in zip(nodes, types, strict=True)] if nodes else types
        for name, type in zip(names, types, strict=False):
            op.add_result(type, self.reader.name(name))
        if not nodes:  # the reader has checked those that are stated
            verifier.check_types(op.results)
        verifier.check_results(op, self.axes)
        self.define(names, op.results)
