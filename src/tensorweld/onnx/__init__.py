"""ONNX models: `InferenceSession` as in ONNX Runtime, and `backend` for the tools of onnx."""

import importlib
from typing import TYPE_CHECKING

from tensorweld.onnx.binding import IOBinding, OrtValue
from tensorweld.onnx.options import (
    ExecutionMode,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
    get_available_providers,
)
from tensorweld.onnx.session import InferenceSession

if TYPE_CHECKING:
    from tensorweld.onnx import backend

__all__ = [
    "ExecutionMode",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "backend",
    "get_available_providers",
]


def __getattr__(name: str) -> object:
    if name != "backend":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.backend")
