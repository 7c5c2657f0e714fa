"""Notices when anything that a trace read has changed, by one compiled expression of identity tests."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from cutile.common.constants import MISSING, same
from cutile.language.python_state.accesses import Accesses, Identity
from cutile.language.python_state.places import Place


class Guard:
    """It `holds()` while each outside place holds what the kernel first found there, and never for a doubtful trace."""

    def __init__(self, accesses: Accesses, base: Guard | None = None) -> None:
        self.unsure: str | None = accesses.unsure or (base.unsure if base else None)
        self._tests: dict[str, str] = dict(base._tests) if base else {}  # each test's source, and what it watches
        self._scope: dict[str, Any] = dict(base._scope) if base else {"same": same}
        self.reads: dict[Identity, str] = dict(base.reads) if base else {}  # each place's label
        for place, value, _ in accesses.first.values():
            if accesses.is_outside(place.owner):
                self.reads[place.identity] = place.label
                if not self.unsure:
                    self._tests.setdefault(self._test(place, value), place.label)
        self.holds = self._compile("False" if self.unsure else " and ".join(self._tests) or "True")

    def reason(self) -> str:
        """Why the guard does not hold."""
        changed = (f"{label} changed" for test, label in self._tests.items() if not self._compile(test)())
        return self.unsure or next(changed, "something that it reads changed")

    def _test(self, place: Place, value: object) -> str:
        if value is MISSING and type(place.owner) is dict and place.quick:
            return f"{self._name(place.key)} not in {self._name(place.owner)}"
        template, *objects = place.quick if place.quick and value is not MISSING else ("{}()", place.get)
        source, before = template.format(*map(self._name, objects)), self._name(value)
        if place.quick:
            return f"({source} is {before} or same({source}, {before}))"
        return f"((found := {source}) is {before} or same(found, {before}))"

    def _compile(self, test: str) -> Callable[[], bool]:
        """Tests name objects through the scope. The only text in them that is not ours is checked identifiers."""
        made: dict[str, Callable[[], bool]] = {}
        exec(f"def holds():\n try: return {test}\n except Exception: return False", self._scope, made)
        return made["holds"]

    def _name(self, value: object) -> str:
        name = f"v{id(value)}"
        self._scope[name] = value
        return name
