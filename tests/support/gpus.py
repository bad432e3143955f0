"""Runs GPU programs on whatever stands in for a GPU: OpenCL, Oclgrind, or the stand-in.

As a script, it runs the pickled programs in a file and leaves their results there.
"""

import contextlib
import pickle
import re
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np

from support import toolchains
from tensorweld.backends.gpu import (
    accumulators,
    attention_matching,
    launch_fusion,
    scatters,
    schedules,
    sorting,
)
from tensorweld.backends.gpu.dialects import syntax_of
from tensorweld.compiler import gpu_pipeline
from tensorweld.compiler.options import Options
from tensorweld.ir.numerics import Numerics
from tensorweld.runtime.gpu import abi
from tensorweld.runtime.gpu.program import LoadedDeviceProgram

_DEFINED_NAME = re.compile(r"\b[a-z_]+_\d+\b")
_SIZES_FOR_SMALL_PROGRAMS = [
    (launch_fusion, {"_SMALL_POINTS": 4, "_SMALL_SCATTER": 1}),
    (launch_fusion, {"_SMALL_LOOP_SCATTER": 1, "_SMALL_LOOP_POINTS": 4}),
    (attention_matching, {"_LEAST_SCORES": 1, "_LEAST_ROWS": 2}),
    (scatters, {"_FEW_UPDATES": 2, "_MOST_MATCHED": 4, "_LONG_RUN": 2}),
    (schedules, {"_FEW_SUMMANDS": 1, "_LEAST_IN_A_PART": 1, "_LEAST_PRODUCT": 4}),
    (schedules, {"_THREADS_FOR_A_UNIT": 16, "_BROADCAST_TILE": 3, "_LEAST_DEPTH_OF_A_PART": 16}),
    (sorting, {"_LARGEST_TILE": 4}),
    (accumulators, {"_SUMMANDS_IN_A_BLOCK": 2}),
]


def small_gpu(properties):
    """These limits, with the schedules of a GPU that small programs can fill."""
    limits = {"max_workgroup": 256, "local_bytes": 32 << 10}
    return replace(properties, is_cpu=False, compute_units=4, **limits)


OPENCL_GPU = small_gpu(abi.DeviceProperties(abi.Dialect.OPENCL))


@contextlib.contextmanager
def as_if_large():
    """Makes small programs take the paths of large ones."""
    with contextlib.ExitStack() as stack:
        for module, sizes in _SIZES_FOR_SMALL_PROGRAMS:
            stack.enter_context(mock.patch.multiple(module, **sizes))
        yield


@contextlib.contextmanager
def opencl_as_gpu():
    """The target "opencl" gets a GPU's schedules, even if its device is a CPU."""
    device = toolchains.need_opencl()
    with mock.patch.object(device, "properties", small_gpu(device.properties)):
        yield


def lower(graph, device=OPENCL_GPU, numerics="default", donate=(), rewrites=True):
    options = Options(Numerics(numerics), tuple(donate), None if rewrites else ())
    return gpu_pipeline.lower(graph, options, device)


def launches(commands):
    return [x for x in abi.all_commands(commands) if isinstance(x, abi.Launch)]


def algorithms(program):
    return [launch.kernel.rpartition("_")[0] for launch in launches(program.commands)]


def run(device, program, inputs):
    return LoadedDeviceProgram(device, program)(*[np.array(x, order="C") for x in inputs])


def in_one_source(programs, device):
    """The programs, sharing a source that has the kernels of all: compilers are slow to start."""
    prelude = syntax_of(device).prelude
    parts = (program.source.removeprefix(prelude) for program in programs)
    source = prelude + "".join(_DEFINED_NAME.sub(rf"\g<0>_{n}", x) for n, x in enumerate(parts))

    def renamed(x, n):
        if isinstance(x, abi.Launch):
            return replace(x, kernel=f"{x.kernel}_{n}")
        if isinstance(x, abi.While | abi.For | abi.Switch | abi.Initializer):
            return replace(x, **{name: renamed(field, n) for name, field in vars(x).items()})
        return tuple(renamed(item, n) for item in x) if isinstance(x, tuple) else x

    return [
        replace(
            x,
            source=source,
            commands=renamed(x.commands, n),
            initializers=renamed(x.initializers, n),
        )
        for n, x in enumerate(programs)
    ]


def on_oclgrind(calls):
    """The results of each pair of a program and its inputs, and all that Oclgrind found."""
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "calls")).write_bytes(pickle.dumps(calls))
        _, findings = toolchains.oclgrind("-m", __name__, path)
        return pickle.loads(path.read_bytes()), findings.strip()


if __name__ == "__main__":
    path, device = Path(sys.argv[1]), toolchains.need_opencl()
    path.write_bytes(pickle.dumps([run(device, *x) for x in pickle.loads(path.read_bytes())]))
