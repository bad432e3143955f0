"""Puts the stand-in behind the vendors' own Python bindings, as the libraries that they load.

So a test covers the runtime's use of the bindings too. CUDA source goes through the real NVRTC.
"""

import contextlib
import ctypes
import functools
import gc
import inspect
import itertools
import tempfile
import traceback
from pathlib import Path

import pytest

from support.stand_in.apis import Cuda, Hip
from support.stand_in.graphs import Graph, Instance
from support.stand_in.kernels import compile_kernels, shared_library
from support.stand_in.machine import Event, Machine, Memory, Module, Refusal, Status
from support.stand_in.solver import solver_bindings
from support.toolchains import need_module, nvrtc
from tensorweld.ir.gc import gc_paused
from tensorweld.runtime.gpu import devices, solver

_APIS = {"cuda": Cuda, "hip": Hip}
_OWNED = Memory | Module | Event | Graph | Instance
_present = {dialect: kind(Machine([])) for dialect, kind in _APIS.items()}
"""A library cannot be unloaded, so between tests it is that of a machine with no GPU."""

_FORWARD = """
extern "C" {
typedef long W;
int (*target_%(name)s)(W, W, W, W, W, W, W, W, W, W, W, W, W, W, W, W);
int %(name)s(W a, W b, W c, W d, W e, W f, W g, W h, W i, W j, W k, W l, W m, W n, W o, W p) {
  return target_%(name)s(a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p);
}}"""
_FIND = """
extern "C" int cuGetProcAddress_v2(const char *name, void **found, int, long, int *) {
  *found = !__builtin_strcmp(name, "cuGetProcAddress") ? (void *)cuGetProcAddress_v2 : %s nullptr;
  return 0;
}"""


def _callback(dialect, method, name):
    def call(*arguments):
        api = _present[dialect]
        with api.machine.lock, gc_paused():  # No finalizer runs inside a real driver.
            api.machine.calls[name] += 1
            try:
                failure = api.machine.failures.pop(method, None)
                if not failure or method == "synchronize":  # which reports on work that is over
                    getattr(api, method)(*arguments)
                if failure:
                    raise Refusal(failure)
            except Refusal as refusal:
                return refusal.status
            except Exception:
                api.machine.violations.append(traceback.format_exc())
                return Status.INVALID_VALUE
        return 0

    types = inspect.get_annotations(getattr(_APIS[dialect], method)).values()
    return ctypes.CFUNCTYPE(ctypes.c_int, *types)(call)


@functools.cache
def _install(dialect):
    """Gives what must stay alive."""
    names = _APIS[dialect].NAMES
    text = "".join(_FORWARD % {"name": name} for name in names.values())
    if dialect == "cuda":
        tests = (f'!__builtin_strcmp(name, "{x}") ? (void *){x} :' for x in names.values())
        text += _FIND % " ".join(tests)
    callbacks = {name: _callback(dialect, method, name) for method, name in names.items()}
    with tempfile.TemporaryDirectory() as root, pytest.MonkeyPatch.context() as patch:
        # The CUDA bindings take a library that is loaded already, and HIP's look in ROCM_PATH.
        path = Path(root, "lib", "libcuda.so.1" if dialect == "cuda" else "libamdhip64.so")
        path.parent.mkdir()
        library = shared_library(text, path=path)
        libraries = [library]
        if dialect == "cuda":
            libraries.append(shared_library(text, path=path.with_name("libcublasLt.so.13")))
        for (name, callback), each in itertools.product(callbacks.items(), libraries):
            address = ctypes.cast(callback, ctypes.c_void_p).value
            ctypes.c_void_p.in_dll(each, f"target_{name}").value = address
        if dialect == "cuda":
            need_module("cuda.bindings.driver", "cuda").cuDriverGetVersion()
        else:
            path.with_name("libhiprtc.so").symlink_to(path)
            path.with_name("libhipblaslt.so").symlink_to(path)
            patch.setenv("ROCM_PATH", root)
            need_module("rocm.bindings.hipblaslt", "hip").hipblasLtCreate()
            need_module("hip", "hip").hiprtc.hiprtcVersion()
            need_module("hip", "hip").hip.hipRuntimeGetVersion()
    return callbacks, _present[dialect].machine.calls[names["version"]] > 0


@contextlib.contextmanager
def stand_in(dialect):
    """While it lasts, the target of this name runs on a new `Machine`, whose API it gives.

    At the end nothing may have been violated, and what was dropped must have been released.
    """
    runtime = need_module(f"tensorweld.runtime.gpu.{dialect}", dialect)
    if not _install(dialect)[1]:
        pytest.skip(f"this process has loaded the real {dialect} library already")
    api = _APIS[dialect](Machine(_APIS[dialect].gpus()))
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(_present, dialect, api)
        patch.setattr(devices, "_opened", {})
        patch.setattr(runtime, "_device", functools.cache(runtime._device.__wrapped__))
        if dialect == "cuda":
            patch.setattr(runtime, "compile_source", _registering(api))
            patch.setattr(solver, "bindings", functools.partial(solver_bindings, api))
        yield api
        if api.machine.living(_OWNED):
            gc.collect()
        assert not api.machine.violations, api.machine.violations
        assert api.is_left_as_found, "the thread's device or context has changed"
        leaked = [x for x in api.machine.living(_OWNED) if not x.gpu.fault]
        assert not leaked, f"{leaked} was never released"


def _registering(api):
    compile_source = nvrtc()

    def compile_for_both(source, architecture, flushes_subnormals):
        binary = compile_source(source, architecture, flushes_subnormals)
        api.machine.calls["nvrtcCompileProgram"] += 1
        is_ptx = not binary.startswith(b"\x7fELF")
        kernels = compile_kernels(source, "cuda", 32)
        api.machine.images[binary] = None if is_ptx else architecture, kernels
        return binary

    return compile_for_both
