"""A compiled kernel, and what can be read from it without a GPU."""

from __future__ import annotations

import hashlib
import re
import struct
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from cutile.grammar.errors import TileError

_LOG_LENGTH = struct.Struct("<Q")
_DIGEST_BYTES = 32
_FATBIN_MAGIC, _ELF_MAGIC = b"\x50\xed\x55\xba", b"\x7fELF"
_ELF_HEADER = struct.Struct("<32xQQ6xHHHHH")  # the offsets, entry sizes and counts of its two tables; the names
_ELF_SECTION = struct.Struct("<I20xQQ")  # name, offset, size


@dataclass(frozen=True)
class Resources:
    """What ptxas says of a kernel. Registers are a thread's at launch, before any `setmaxnreg`."""

    registers: int
    stack_bytes: int
    spill_store_bytes: int
    spill_load_bytes: int
    serialised_wgmma: bool
    ignored_setmaxnreg: bool
    remarks: tuple[str, ...]  # every numbered remark, such as a wait that ptxas had to inject

    @property
    def spills(self) -> bool:
        return bool(self.spill_store_bytes or self.spill_load_bytes)


@dataclass(frozen=True, repr=False)
class Binary:
    """A shared library that exports the TVM FFI function `launch`, and ptxas's log from compiling it."""

    library: bytes
    log: str

    def pack(self) -> bytes:
        """The library followed by the log and a checksum. The loader ignores both, so this is still a library."""
        log = self.log.encode()
        body = self.library + log + _LOG_LENGTH.pack(len(log))
        return body + hashlib.sha256(body).digest()

    @staticmethod
    def unpack(data: bytes) -> Binary | None:
        """The inverse of `pack`, or None if the data is damaged."""
        body = data[:-_DIGEST_BYTES]
        if len(body) < _LOG_LENGTH.size or hashlib.sha256(body).digest() != data[-_DIGEST_BYTES:]:
            return None
        end = len(body) - _LOG_LENGTH.size
        start = end - _LOG_LENGTH.unpack_from(body, end)[0]
        return Binary(body[:start], body[start:end].decode())

    @property
    def cubin(self) -> bytes:
        start = self.library.index(_ELF_MAGIC, self.library.index(_FATBIN_MAGIC))
        programs, sections, program_size, program_count, size, count, _ = _ELF_HEADER.unpack_from(self.library, start)
        return self.library[start : start + max(programs + program_size * program_count, sections + size * count)]

    @property
    def ptx(self) -> str:
        """The PTX that a cubin with line info carries, a line to each string."""
        lines = _section(self.cubin, b".nv_debug_ptx_txt").decode().split("\0")
        return "".join(f"{line}\n" for line in lines if line)

    @property
    def sass(self) -> str:
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            Path(file.name).write_bytes(self.cubin)
            return subprocess.run([_nvdisasm(), "-c", file.name], capture_output=True, text=True, check=True).stdout

    @property
    def resources(self) -> Resources:
        def greatest(pattern: str) -> int:
            return max(map(int, re.findall(pattern, self.log)))

        return Resources(
            greatest(r"Used (\d+) registers"),
            greatest(r"(\d+) bytes stack frame"),
            greatest(r"(\d+) bytes spill stores"),
            greatest(r"(\d+) bytes spill loads"),
            "instructions are serialized" in self.log,
            "'setmaxnreg' ignored" in self.log,
            tuple(re.findall(r"\(C\d+\) (.*?)(?: in (?:the )?function '.*)?$", self.log, re.MULTILINE)),
        )


def _section(elf: bytes, wanted: bytes) -> bytes:
    _, table, _, _, size, count, names = _ELF_HEADER.unpack_from(elf)
    sections = [_ELF_SECTION.unpack_from(elf, table + index * size) for index in range(count)]
    strings = sections[names][1]
    return next(elf[at : at + length] for name, at, length in sections if elf.startswith(wanted, strings + name))


def _nvdisasm() -> Path:
    for folder in sys.path:
        for program in Path(folder).glob("nvidia/cu*/bin/nvdisasm"):
            return program
    raise TileError("SASS needs nvdisasm, which is not installed", 'install the extra: pip install ".[sass]"')
