"""Runs CUDA and HIP source on the CPU, so that shuffles are tested where there is no GPU.

g++ compiles it against waves.h, with checks for undefined behaviour that report on standard error.
"""

import contextlib
import ctypes
import functools
import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from support.toolchains import need_program
from tensorweld.runtime.gpu.device import Device, Launcher

_INLINE_PTX = re.compile(r'asm\("([\w.]+) [^"]*" : "=\w"\((\w+)\) : (.*)\);')
_KERNEL = re.compile(r"__launch_bounds__\(\d+\) (\w+)\((.*)\) \{")
_OPTIONS = "-std=c++20 -shared -fPIC -w -ffp-contract=off -U_FORTIFY_SOURCE -fcf-protection=none"
_CHECKS = "-fsanitize=signed-integer-overflow,shift,integer-divide-by-zero,alignment,bounds"


def _as_call(ptx):
    operands = ", ".join(re.findall(r"\((\w+)\)", ptx[3]))
    return f"{ptx[2]} = {ptx[1].replace('.', '_')}({operands});"


def _entry(name, params):
    arguments = ", ".join(f"Argument{{xs[{n}]}}" for n in range(params.count(",") + 1))
    return f'extern "C" void enter_{name}(void **xs) {{ {name}({arguments}); }}'


@functools.lru_cache(maxsize=2)
def _library(source, wave_size):
    header = Path(__file__).with_suffix(".h").read_text()
    entries = [_entry(*kernel) for kernel in _KERNEL.findall(source)]
    text = "\n".join([header, _INLINE_PTX.sub(_as_call, source), *entries])
    options = [*_OPTIONS.split(), _CHECKS, f"-DWAVE={wave_size}"]
    with tempfile.TemporaryDirectory() as folder:
        command = [need_program("g++", "g++"), *options, "-xc++", "-", "-o", f"{folder}/k.so"]
        done = subprocess.run(command, input=text, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[:4000]
        return ctypes.CDLL(f"{folder}/k.so")


class EmulatedDevice(Device):
    """A pointer is an array of bytes."""

    def _entered(self):
        return contextlib.nullcontext()

    def allocate(self, nbytes):
        memory = np.full(nbytes + self.properties.alignment, 0xFF, np.uint8)
        return self.part(memory, -memory.ctypes.data % self.properties.alignment, nbytes)

    def part(self, pointer, offset, nbytes):
        return pointer[offset : offset + nbytes]

    def copy(self, destination, source, nbytes):
        destination[:nbytes] = source[:nbytes]

    def upload(self, destination, source):
        self.copy(destination, source, source.size)

    def download(self, destination, source):
        self.copy(destination, source, destination.size)

    def free(self, *nothing):
        """Python frees memory and code, and every command is finished when it returns."""

    synchronize = unload = load = free

    def build(self, source, flushes_subnormals):
        return _library(source, self.properties.wave_size), None

    def launcher(self, module, places):
        return _Launcher(module, self.properties)


class _Launcher(Launcher):
    def __init__(self, module, limits):
        self._module, self._limits, self._memory = module, limits, {}

    def point(self, place, pointer):
        self._memory[place] = pointer

    def bind(self, launch):
        assert launch.workgroup[0] <= self._limits.max_workgroup

        def run():
            given = [self._memory[place].ctypes.data for place in launch.places]
            given = np.array([*given, *launch.integers], np.uint64)
            entry, sizes = self._module[f"enter_{launch.kernel}"], (launch.groups, launch.workgroup)
            kept_together = self._module.launch(entry, given.ctypes, *(size[0] for size in sizes))
            assert kept_together, f"the threads of {launch.kernel} parted at a shuffle or barrier"

        return run
