"""CUDA and HIP source compiled for the host, so that the stand-in really runs it."""

import ctypes
import functools
import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from support.toolchains import need_program

_KERNEL = re.compile(r'extern "C" __global__ void (?:__launch_bounds__\((\d+)\))?\s*(\w+)\(')
_PTX = re.compile(r'asm\("([\w.]+) [^"]*" : "=\w"\((\w+)\) : ([^;]*)\);')
_CHECKS = "-fsanitize=signed-integer-overflow,shift,integer-divide-by-zero,alignment,bounds"


class CompileError(Exception):
    pass


@dataclass(frozen=True)
class Kernel:
    name: str
    max_threads: int
    parameter_sizes: bytes
    """In bytes, or "p" for a pointer."""
    run: object
    """Takes six extents and the parameters' addresses, and returns the cause of a fault or None."""


def shared_library(text, *options, path=None):
    with tempfile.TemporaryDirectory() as folder:
        source, output = Path(folder, "source.cpp"), path or Path(folder, "library.so")
        source.write_text(text)
        compiler = [need_program("g++", "g++"), "-shared", "-fPIC", "-w", "-std=c++17", *options]
        objects = Path(folder, "source.o")
        done = subprocess.run([*compiler, "-c", source, "-o", objects], capture_output=True)
        if done.returncode:
            raise CompileError(done.stderr.decode())
        name = f"-Wl,-Bsymbolic,-soname,{output.name if path else Path(folder).name}"
        subprocess.run([compiler[0], "-shared", name, objects, "-o", output], check=True)
        return ctypes.CDLL(str(output))


@functools.lru_cache(64)
def compile_kernels(source, dialect, wave_size):
    """The source's kernels by name."""

    def as_call(match):
        operands = ", ".join(re.findall(r"\((\w+)\)", match[3]))
        return f"{match[2]} = ptx_{match[1].replace('.', '_')}({operands});"

    bounds = {name: int(threads or 1024) for threads, name in _KERNEL.findall(source)}
    exports = "".join(f"\nEXPORT({name})" for name in bounds)
    text = f'#include "{Path(__file__).with_name("host.h")}"\n{_PTX.sub(as_call, source)}{exports}'
    exact = "-ffp-contract=off", "-fno-strict-aliasing", "-U_FORTIFY_SOURCE"
    library = shared_library(text, f"-DWAVE={wave_size}", f"-D{dialect.upper()}", *exact, _CHECKS)

    def kernel(name):
        sizes, run = library[f"sizes_of_{name}"], library[f"launch_{name}"]
        sizes.restype = run.restype = ctypes.c_char_p
        return Kernel(name, bounds[name], sizes(), run)

    return {name: kernel(name) for name in bounds}
