"""The vendors' compilers and checkers. Where one is missing a test skips, except in CI."""

import functools
import importlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import pytest

from tensorweld.errors import UnsupportedError
from tensorweld.runtime.gpu.abi import DeviceProperties, Dialect
from tensorweld.runtime.gpu.device import DEVICE_VARIABLE
from tensorweld.runtime.gpu.devices import open_device

_TESTS = Path(__file__).parents[1]
_PATHS = os.pathsep.join([str(_TESTS.parent / "src"), str(_TESTS)])

CUDA_DEVICES = tuple(
    DeviceProperties(Dialect.CUDA, architecture=name, wave_size=32) for name in ("sm_80", "sm_90")
)
HIP_DEVICES = tuple(
    DeviceProperties(Dialect.HIP, architecture=name, wave_size=wave, local_bytes=64 << 10)
    for name, wave in (("gfx90a", 64), ("gfx1030", 32))
)


def missing(what):
    """`.ci/run` runs the skipped tests again, with everything installed and the variable set."""
    if os.environ.get("TENSORWELD_REQUIRE_TOOLCHAINS"):
        pytest.fail(f"needs {what}", pytrace=False)
    pytest.skip(f"needs {what}")


def need_program(name, package):
    return shutil.which(name) or missing(f"{name}, from Debian's {package}")


def need_module(name, extra):
    try:
        return importlib.import_module(name)
    except ImportError as error:
        missing(f"pip install '.[{extra}]': {error}")


def need_opencl():
    """The device that the target "opencl" uses."""
    try:
        return open_device(Dialect.OPENCL)
    except UnsupportedError as error:
        missing(f"an OpenCL device: {error}")


@functools.lru_cache(16)
def _with_nvrtc(source, architecture, flushes_subnormals):
    """The runtime's binary, and what ptxas says of each function."""
    runtime, logs = need_module("tensorweld.runtime.gpu.cuda", "cuda"), []
    api = runtime.nvrtc
    compile_program = api.nvrtcCompileProgram

    def verbosely(program, count, options):
        status = compile_program(program, count + 1, [*options, b"--ptxas-options=-v"])
        logs.append(bytearray(api.nvrtcGetProgramLogSize(program)[1]))
        api.nvrtcGetProgramLog(program, logs[0])
        return status

    with (
        mock.patch.object(api, "nvrtcCompileProgram", verbosely),
        mock.patch.object(runtime, "_FIRST_WITH_SOUND_CLAMPS", []),  # PTX would have no such log.
    ):
        return _real_nvrtc()(source, architecture, flushes_subnormals), logs[0].decode()


@functools.cache
def _real_nvrtc():
    return need_module("tensorweld.runtime.gpu.cuda", "cuda").compile_source


def nvrtc():
    """The CUDA runtime's compiler, which takes each source only once."""
    _real_nvrtc()  # before the stand-in takes its place
    return lambda *arguments: _with_nvrtc(*arguments)[0]


def spills(device, source, binary):
    """Whether each function spills registers to memory, by its name."""
    if device.dialect is Dialect.CUDA:
        log = _with_nvrtc(source, device.architecture, True)[1]
        found = re.findall(r"properties for (\w+)\n.*?(\d+) bytes spill stores", log)
        return {name: count != "0" for name, count in found}
    # The code object's metadata is MessagePack, with sorted keys.
    found = re.findall(rb"(?s)\.symbol.(\w+)\.kd.*?\.vgpr_spill_count(.)", binary)
    return {name.decode(): count != b"\0" for name, count in found}


def compile_for(device, source):
    """Machine code for one of `CUDA_DEVICES` or `HIP_DEVICES`, with the runtime's own options."""
    if device.dialect is Dialect.CUDA:
        return nvrtc()(source, device.architecture, True)
    runtime = need_module("tensorweld.runtime.gpu.hip", "hip")
    options = runtime.compiler_options(device.architecture, True)
    command = [
        need_program("hipcc", "hipcc"),
        "--genco",
        "-std=c++17",
        *options,
        "k.hip",
        "-o",
        "k",
    ]
    # hipRTC declares what hip_runtime.h does, with no include in the source.
    wave = f'static_assert(__AMDGCN_WAVEFRONT_SIZE == {device.wave_size}, "wave size");'
    environment = os.environ | {"HIP_PLATFORM": "amd"}  # or it would use nvcc, if that is there
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "k.hip").write_text(f"#include <hip/hip_runtime.h>\n{wave}\n{source}")
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[:4000]
        return Path(folder, "k").read_bytes()


_WITH_HIPRTC = """
import sys
from tensorweld.runtime.gpu.hip import compile_source
sys.stdout.buffer.write(compile_source(sys.stdin.read(), sys.argv[1], True))
"""


def compile_with_hiprtc(device, source):
    """What the HIP runtime itself makes of it, in a process that has not loaded the stand-in."""
    need_module("hip", "hip")
    need_program("hipcc", "hipcc")
    # Debian's ROCm 5.2 has hipRTC inside the runtime's library.
    found = [*Path("/usr/lib").glob("*/libhiprtc.so"), *Path("/usr/lib").glob("*/libamdhip64.so")]
    with tempfile.TemporaryDirectory() as root:
        Path(root, "lib").mkdir()
        Path(root, "lib", "libhiprtc.so").symlink_to(
            found[0] if found else missing("Debian's hipcc")
        )
        command = [sys.executable, "-c", _WITH_HIPRTC, device.architecture]
        environment = os.environ | {"PYTHONPATH": _PATHS, "ROCM_PATH": root}
        done = subprocess.run(command, input=source.encode(), env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()[-4000:]
    return done.stdout


def oclgrind(*arguments, timeout=600):
    """Run Python with these arguments on Oclgrind's device; gives its output and what was found."""
    need_module("pyopencl", "opencl")
    checks = ["--data-races", "--num-threads", "1"]
    command = [need_program("oclgrind", "oclgrind"), *checks, sys.executable, *map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": _PATHS, DEVICE_VARIABLE: "oclgrind"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=timeout)
    assert done.returncode == 0, done.stdout + done.stderr[-4000:]
    return done.stdout, done.stderr


def run_under_oclgrind(*arguments, timeout=600):
    """Its output. Fails on a data race, a stray access or a divergent barrier."""
    output, findings = oclgrind(*arguments, timeout=timeout)
    assert not findings.strip(), findings[:4000]
    return output
