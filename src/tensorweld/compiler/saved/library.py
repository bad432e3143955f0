"""A saved executable's shared library, which the system's linker makes, and its weights."""

from __future__ import annotations

import ctypes
import hashlib
import mmap
import re
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np

from tensorweld.compiler.saved import manifest
from tensorweld.errors import UnsupportedError
from tensorweld.ir.external import ForeignFunction
from tensorweld.ir.machine import Machine
from tensorweld.runtime.abi import ALIGNMENT, ENTRY, NativeProgram
from tensorweld.runtime.host import host_machine
from tensorweld.runtime.linking import Run, linked_arrays
from tensorweld.runtime.llvm import compile_object, compile_objects
from tensorweld.runtime.native import saved_call, saved_model
from tensorweld.runtime.native.translate import translate
from tensorweld.runtime.process import link
from tensorweld.runtime.processors import architecture, baseline
from tensorweld.runtime.program import LoadedProgram

_EXPORTS = saved_model.tw_open, saved_call.tw_run, saved_call.tw_free, saved_model.tw_close
_checksum_library = link(saved_model.checksum_of)


class LibraryBuilder:
    """Takes programs one by one. Their weights go to a file at once, prepacked and each once."""

    def __init__(self, machine: Machine, weights: BinaryIO) -> None:
        self._machine, self._weights = machine, weights
        self._linker = _linker_for(machine)
        self._objects: list[bytes] = []
        self._entries: dict[NativeProgram, tuple[str, int]] = {}
        self._prefixes: dict[str, str] = {}
        self._offsets: dict[bytes, int] = {}
        self.links: list[int] = []

    def add(self, program: NativeProgram) -> tuple[str, int]:
        """Its entry point, and where its part of `links` starts."""
        if program not in self._entries:
            check_self_contained(program)
            if program.llvm not in self._prefixes:  # Guards may differ where the code does not.
                self._prefixes[program.llvm] = prefix = f"p{len(self._prefixes)}."
                self._objects += compile_objects(program, self._machine, prefix)
            self._entries[program] = self._prefixes[program.llvm] + ENTRY, len(self.links)
            arrays = linked_arrays(program, self._loaded)
            self.links += [
                self._offset_of(arrays[at]) for at in program.linked if isinstance(at, int)
            ]
        return self._entries[program]

    def _loaded(self, initializer: NativeProgram) -> Run:
        """It runs here, whichever processor it was written for: its LLVM means the same on all."""
        special = re.search(r"@llvm\.(x86|aarch64)\.[\w.]+", initializer.llvm)
        if special and not self._machine.features <= host_machine().features:
            raise UnsupportedError(
                f"work on this program's weights needs {special[0][1:]}, which this processor may "
                "lack: save it on one like that which it is for"
            )
        return LoadedProgram(initializer).run_on

    def _offset_of(self, array: np.ndarray) -> int:
        data = array.reshape(-1).view(np.uint8).data
        if (key := hashlib.sha256(data).digest()) not in self._offsets:
            self._offsets[key] = self._weights.tell()
            self._weights.write(data)
            self._weights.write(bytes(-len(data) % ALIGNMENT))
        return self._offsets[key]

    def finish_weights(self) -> tuple[int, int]:
        """Their size and their checksum."""
        self._weights.write(bytes(ALIGNMENT))  # An empty file cannot be mapped.
        self._weights.flush()
        mapped = np.frombuffer(
            mmap.mmap(self._weights.fileno(), 0, access=mmap.ACCESS_READ), np.uint8
        )
        signature = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 5)
        checksum_of = signature(_checksum_library().address(saved_model.checksum_of.__name__))
        return mapped.size, checksum_of(mapped.ctypes.data, mapped.size, 0, 1)

    def write(self, plan: str, path: Path) -> None:
        """The runtime uses no optional instruction, so that it can say which are missing."""
        cpu = baseline(self._machine)
        runtime = compile_object(f"{translate(_EXPORTS, cpu)}\n{plan}\n", cpu=cpu)
        _run_linker(self._linker, [runtime, *self._objects], path)


def check_self_contained(program: NativeProgram) -> None:
    for function in program.host_functions:
        raise UnsupportedError(f"the program cannot be saved: it calls {function.name} in Python")
    for item in program.linked:
        if isinstance(item, ForeignFunction):
            raise UnsupportedError(
                f"the program cannot be saved: it calls {item.name}, which is in SciPy's LAPACK"
            )


def _linker_for(machine: Machine) -> str:
    wanted = architecture(machine)
    names = ["ld"] * (wanted == architecture(host_machine())) + [f"{wanted}-linux-gnu-ld", "ld.lld"]
    for name in names:
        if found := shutil.which(name):
            return found
    raise UnsupportedError(
        f"saving needs a linker for {wanted}, and none of {', '.join(names)} is on the PATH: "
        "install binutils or lld"
    )


def _run_linker(linker: str, objects: Sequence[bytes], path: Path) -> None:
    """The C library's functions stay unversioned, so that any release of it will do."""
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        names = [f"{at}.o" for at in range(len(objects))]
        for name, code in zip(names, objects):
            Path(scratch, name).write_bytes(code)
        exports = "".join(f"{function.__name__}; " for function in _EXPORTS)
        Path(scratch, "exports").write_text(f"{{ global: {exports}local: *; }};")
        Path(scratch, "objects").write_text("\n".join(names))
        options = f"-shared -s -soname {manifest.LIBRARY} --version-script exports --eh-frame-hdr"
        options += " -z noexecstack -z nodelete -z relro -z now @objects"
        command = [linker, *options.split(), "-o", str(path.absolute())]
        done = subprocess.run(command, cwd=scratch, capture_output=True, errors="replace")
    if done.returncode:
        raise UnsupportedError(f"{linker} failed: {done.stderr.strip()[:2000]}")
