"""A tensor compiler for JAX and StableHLO programs.

Importing it is quick: JAX, MLIR and LLVM load when a name that needs them is first used.
"""

import importlib
from typing import TYPE_CHECKING

from tensorweld.errors import (
    ArgumentError,
    CancelledError,
    CheckError,
    DeviceError,
    Error,
    HostCallError,
    LimitError,
    ParseError,
    ShapeError,
    UnsupportedError,
)
from tensorweld.ir.gc import gc_paused
from tensorweld.version import __version__

if TYPE_CHECKING:
    from tensorweld import llm as llm
    from tensorweld import onnx as onnx
    from tensorweld.compiler.device_arrays import device_put
    from tensorweld.compiler.executable import Executable, compile
    from tensorweld.compiler.module import Module, load, parse
    from tensorweld.compiler.optimize import optimize
    from tensorweld.compiler.saved.loading import SavedExecutable, load_executable
    from tensorweld.diagnose.api import explain
    from tensorweld.diagnose.explanation import Explanation
    from tensorweld.diagnose.faults.api import verify
    from tensorweld.diagnose.faults.verification import Verification
    from tensorweld.jax.api import jit
    from tensorweld.jax.enabling import disable, enable
    from tensorweld.rewrites.report import Report, RewriteWarning
    from tensorweld.rewrites.rule import rule
    from tensorweld.runtime.gpu.arrays import DeviceArray

__all__ = [
    "ArgumentError",
    "CancelledError",
    "CheckError",
    "DeviceArray",
    "DeviceError",
    "Error",
    "Executable",
    "Explanation",
    "HostCallError",
    "LimitError",
    "Module",
    "ParseError",
    "Report",
    "RewriteWarning",
    "SavedExecutable",
    "ShapeError",
    "UnsupportedError",
    "Verification",
    "__version__",
    "compile",
    "device_put",
    "disable",
    "enable",
    "explain",
    "jit",
    "load",
    "load_executable",
    "optimize",
    "parse",
    "rule",
    "verify",
]

_DEFINED_IN = {
    "DeviceArray": "runtime.gpu.arrays",
    "Executable": "compiler.executable",
    "Explanation": "diagnose.explanation",
    "Module": "compiler.module",
    "Report": "rewrites.report",
    "RewriteWarning": "rewrites.report",
    "SavedExecutable": "compiler.saved.loading",
    "Verification": "diagnose.faults.verification",
    "compile": "compiler.executable",
    "device_put": "compiler.device_arrays",
    "disable": "jax.enabling",
    "enable": "jax.enabling",
    "explain": "diagnose.api",
    "jit": "jax.api",
    "load": "compiler.module",
    "load_executable": "compiler.saved.loading",
    "optimize": "compiler.optimize",
    "parse": "compiler.module",
    "rule": "rewrites.rule",
    "verify": "diagnose.faults.api",
}


_SUBPACKAGES = ("llm", "onnx")
"""They need an extra, so `import *` leaves them out."""


def __getattr__(name: str) -> object:
    if name in _SUBPACKAGES:
        return importlib.import_module(f"{__name__}.{name}")
    if name not in _DEFINED_IN:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with gc_paused():
        found = getattr(importlib.import_module(f"{__name__}.{_DEFINED_IN[name]}"), name)
    globals()[name] = found
    return found


def __dir__() -> list[str]:
    return __all__
