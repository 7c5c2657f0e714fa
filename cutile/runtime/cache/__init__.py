"""Compiled kernels on disk, keyed by their emitted source.

An entry is `NAME-KEY.so`, with the source that its line info names beside it. It appears by a rename and carries a
checksum, so a reader sees a whole entry or none. Locks only keep processes from compiling the same kernel twice.
"""

from __future__ import annotations

import atexit
import fcntl
import functools
import hashlib
import importlib.util
import logging
import os
import re
import shutil
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from cutile.grammar.errors import TileError
from cutile.runtime import driver
from cutile.runtime.cache import compiler
from cutile.runtime.cache.binary import Binary

log = logging.getLogger("cutile")

RUNTIME_LIBRARY = "libcute_dsl_runtime.so"
TUNINGS = "tunings-v1.json"  # a new format takes a new name, so that two versions can share a cache
DEFAULT_MEGABYTES = 1024
_OURS = re.compile(r"(\w*-[0-9a-f]{32})\.(?:so|py|\w+\.partial)", re.ASCII)

_thread_locks: dict[Path, threading.RLock] = {}
os.register_at_fork(after_in_child=_thread_locks.clear)


class Entry(NamedTuple):
    """The files of one kernel. An entry whose writer was killed may lack its library."""

    name: str
    files: tuple[Path, ...]
    size: int
    used: float


def directory() -> Path:
    if chosen := os.environ.get("CUTILE_CACHE_DIR"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "cutile")


def most_bytes() -> int:
    megabytes = os.environ.get("CUTILE_CACHE_MB", str(DEFAULT_MEGABYTES))
    if not megabytes.isdecimal():
        raise TileError(f"CUTILE_CACHE_MB is {megabytes!r}", "set it to a whole number of megabytes")
    return int(megabytes) << 20


def path_of(name: str, source: str) -> Path:
    """Lines that are only a comment count as blank, so a kernel that has moved, or is on another machine, is found."""
    code = re.sub("(?m)^ *#.*", "", source)
    key = hashlib.sha256(f"{compiler.TARGET}\n{code}".encode()).hexdigest()[:32]
    return directory() / f"{re.sub('[^A-Za-z0-9]', '_', name)[:48]}-{key}.so"


def read(path: Path) -> Binary | None:
    try:
        data = path.read_bytes()
    except OSError:
        return None
    binary = Binary.unpack(data)
    if binary is None:
        log.warning("ignoring %s, which is damaged", path)
    return binary


def write(path: Path, data: bytes) -> None:
    """Writes a file so that it appears whole."""
    partial = path.with_suffix(f".{os.urandom(6).hex()}.partial")
    try:
        partial.write_bytes(data)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def fetch(name: str, source: str) -> tuple[Path, Binary]:
    """The compiled form of emitted source and the file that holds it, compiling only if the cache lacks it."""
    path = path_of(name, source)
    with suppress(OSError):
        os.utime(path)  # the least recently used entries go first
    if binary := read(path):
        log.debug("%s: found %s", name, path)
        return path, binary
    linker, most = compiler.require_tools(name), most_bytes()
    try:
        return path, _fill(path, source, linker, most)
    except OSError as error:
        log.warning("cannot write to the cache (%s), so %s is kept only until this process ends", error, name)
        path = _stand_in() / path.name
        return path, _fill(path, source, linker, most)


def _fill(path: Path, source: str, linker: str, most: int) -> Binary:
    with _locked(path):
        if path.exists() and (binary := Binary.unpack(path.read_bytes())):
            return binary
        log.info("compiling %s: the cache has no entry for this source", path)
        write(path.with_suffix(".py"), source.encode())
        binary = compiler.compile_file(path.with_suffix(".py"), linker)
        write(path, binary.pack())
    _trim(path, most)
    return binary


@functools.cache
def _stand_in() -> Path:
    folder, owner = tempfile.mkdtemp(prefix="cutile-"), os.getpid()
    atexit.register(lambda: shutil.rmtree(folder, ignore_errors=True) if os.getpid() == owner else None)
    return Path(folder)


def _locked(path: Path) -> AbstractContextManager[None]:
    """Entries share 256 locks."""
    return locked(path.parent, path.stem[-2:])


@contextmanager
def locked(folder: Path, name: str) -> Iterator[None]:
    """Holds a lock, which the system releases if the process is killed, and which a forked child does not inherit.

    Such a lock belongs to the whole process, so its threads take turns first.
    """
    folder.mkdir(0o700, parents=True, exist_ok=True)  # entries are code that will run
    (folder / "locks").mkdir(exist_ok=True)
    path = folder / "locks" / name
    with _thread_locks.setdefault(path, threading.RLock()), open(path, "ab") as file:
        with suppress(OSError):  # some network file systems have no locks
            fcntl.lockf(file, fcntl.LOCK_EX)
        yield


def entries(folder: Path | None = None) -> list[Entry]:
    """The cache's entries, most recently used first. Files of any other name are not ours, and are never touched."""
    found: dict[str, Entry] = {}
    for file in (folder or directory()).glob("*-*"):
        if match := _OURS.fullmatch(file.name):
            with suppress(FileNotFoundError):
                status, (name, files, size, used) = file.stat(), found.get(match[1], (match[1], (), 0, 0.0))
                found[name] = Entry(name, (*files, file), size + status.st_size, max(used, status.st_mtime))
    return sorted(found.values(), key=lambda entry: entry.used, reverse=True)


def _remove(entry: Entry) -> None:
    for file in entry.files:
        file.unlink(missing_ok=True)


def _trim(newest: Path, most: int) -> None:
    """Drops the least recently used entries beyond the limit, sparing any that may be being compiled."""
    total, an_hour_ago = 0, time.time() - 3600
    for entry in entries(newest.parent):
        total += entry.size
        is_finished = newest.with_stem(entry.name) in entry.files or entry.used < an_hour_ago
        if total > most and is_finished and entry.name != newest.stem:
            with suppress(OSError):
                _remove(entry)


def clear() -> int:
    """Removes every entry and tuning, and returns how many entries there were."""
    (directory() / TUNINGS).unlink(missing_ok=True)
    found = entries()
    for entry in found:
        with _locked(entry.files[0].with_name(f"{entry.name}.so")):
            _remove(entry)
    return len(found)


def runtime_library(beside: Path) -> Path:
    """The DSL's runtime, which every compiled kernel calls: the installed one, or else a copy in a folder."""
    package = importlib.util.find_spec("nvidia_cutlass_dsl")
    folders = [Path(folder) for folder in package.submodule_search_locations or ()] if package else []
    installed = sorted(path for folder in folders for path in folder.glob(f"cu*/lib/{RUNTIME_LIBRARY}"))
    if len(installed) > 1 and not driver.why_no_gpu():  # the DSL compiles for the newest CUDA that the driver has
        newest = driver.call("cuDriverGetVersion") // 1000
        installed = [path for path in installed if int(path.parts[-3].removeprefix("cu")) <= newest]
    for path in (*reversed(installed), beside / RUNTIME_LIBRARY):
        if path.exists():
            return path
    raise TileError(
        f"{beside} has no {RUNTIME_LIBRARY}, and the CuTe DSL is not installed",
        "copy the whole folder that `cutile build` or `cutile cache export` wrote",
    )


def add_runtime_library(target: Path) -> None:
    write(target / RUNTIME_LIBRARY, runtime_library(directory()).read_bytes())


def export(target: Path, chosen: Sequence[Entry]) -> int:
    """Copies entries to a folder that serves as the cache where the DSL is not installed, and counts them."""
    target.mkdir(parents=True, exist_ok=True)
    whole = {
        file: binary for entry in chosen for file in entry.files if file.suffix == ".so" and (binary := read(file))
    }
    for file, binary in whole.items():
        write(target / file.name, binary.pack())
    with suppress(FileNotFoundError):
        write(target / TUNINGS, (directory() / TUNINGS).read_bytes())
    add_runtime_library(target)
    return len(whole)
