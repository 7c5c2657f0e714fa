"""Translates `hopper` IR, op for op, into a CuTe DSL module that imports nothing of ours."""

from cutile.lowering.emit.module import emit

__all__ = ["emit"]
