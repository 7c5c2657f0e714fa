"""Compiles emitted CuTe DSL into a shared library. This is the only place that imports `cutlass`."""

from __future__ import annotations

import importlib.util
import inspect
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from cutile.common.shelter import sheltered
from cutile.grammar.errors import TileError
from cutile.runtime.cache.binary import Binary

_OPTIONS = "--gpu-arch sm_90a --enable-tvm-ffi --generate-line-info"
_PORTABLE_CPU = "x86-64" if platform.machine() == "x86_64" else "generic"

# All that decides a binary besides its source. It must be known where the DSL is not installed, so it names the minor
# version that pyproject.toml pins.
TARGET = f"nvidia-cutlass-dsl 4.9 {_OPTIONS} {platform.machine()} {_PORTABLE_CPU}"

_IGNORE_ALL = ("ignore", re.compile(".*?"), Warning, None, 0)  # a filter of warnings, unlike any of the program's own


def require_tools(name: str) -> str:
    """Checks that a kernel can be compiled here, and returns the linker."""
    if importlib.util.find_spec("cutlass") is None:
        raise TileError(
            f"{name} is not in the cache for these arguments, and the CuTe DSL is not installed to compile it",
            "pip install nvidia-cutlass-dsl, or make this call where it is installed and bring the cache from there "
            "with `cutile cache export`",
        )
    candidates = [os.environ["CC"]] if os.environ.get("CC") else ["cc", "gcc", "clang"]
    for command in candidates:
        if shutil.which(shlex.split(command)[0]):
            return command
    raise TileError(
        f"there is no C linker to link {name} with (tried {', '.join(candidates)})", "install gcc, or set CC to one"
    )


def compile_file(path: Path, linker: str) -> Binary:
    """Compiles the `launch` function of an emitted module. The binary's line info points to `path`."""
    return sheltered(lambda: _compile(path, linker))


def _compile(path: Path, linker: str) -> Binary:
    folder = tempfile.mkdtemp(prefix="cutile-")  # a TemporaryDirectory would go at exit, before the compile has ended
    try:
        remarks, unlinked, library = (os.path.join(folder, name) for name in ("ptxas.yaml", "kernel.o", "kernel.so"))
        with _undisturbed():
            _export(path, unlinked, f"{_OPTIONS} --remark-filter ptxas.* --remark-output {shlex.quote(remarks)}")
        command = [*shlex.split(linker), "-shared", "-o", library, unlinked]
        linked = subprocess.run(command, capture_output=True, text=True, start_new_session=True)  # deaf to Ctrl-C
        if linked.returncode:
            raise TileError(f"{linker} could not link a kernel: {linked.stderr.strip()}", "set CC to a working gcc")
        return Binary(Path(library).read_bytes(), _ptxas_log(Path(remarks).read_text()))
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _undisturbed() -> Iterator[None]:
    """Keeps the DSL from warning, from parsing the program's arguments, and from replacing its exception hook."""
    hook, argv, sys.argv = sys.excepthook, sys.argv, sys.argv[:1]
    filters: Any = warnings.filters  # `catch_warnings` would undo what the program's threads do to them meanwhile
    filters.insert(0, _IGNORE_ALL)
    try:
        yield
    finally:
        sys.excepthook, sys.argv = hook, argv
        with suppress(ValueError):
            filters.remove(_IGNORE_ALL)


def _export(path: Path, unlinked: str, options: str) -> None:
    import cutlass.cute as cute

    module = type(sys)(f"cutile_emitted_{path.stem.replace('-', '_')}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # the DSL finds a function's source through its module
    try:
        exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
        compiled = cute.compile(module.launch, *module.arguments(), options=options)
        name = "launch_split" if "workspace" in inspect.signature(module.launch).parameters else "launch"
        compiled.export_to_c(unlinked, name, export_only_tvm_ffi_symbols=True, host_cpu=_PORTABLE_CPU)
    except Exception as error:
        complaints = dict.fromkeys(re.findall(r"line \d+; (?:error|fatal) *: (.*)", str(error)))
        if not complaints or "users_ptx" not in vars(module):
            raise
        message = f"ptxas rejects a kernel that has the PTX of a ct.pointwise: {'; '.join(complaints)}"
        raise TileError(message, "correct that PTX, or the types of its inputs and outputs") from None
    finally:
        del sys.modules[module.__name__]


def _ptxas_log(remarks: str) -> str:
    """The DSL reports the log, more than once, as a single-quoted YAML string."""
    logs = re.findall(r"'ptxas output: ((?:[^']+|'')*)'", remarks)
    return "".join(dict.fromkeys(logs)).replace("''", "'")
