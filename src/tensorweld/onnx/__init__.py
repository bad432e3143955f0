"""ONNX models: `InferenceSession` as in ONNX Runtime, and `backend` for the tools of onnx."""

import importlib
from typing import TYPE_CHECKING

from tensorweld.onnx.session import InferenceSession

if TYPE_CHECKING:
    from tensorweld.onnx import backend

__all__ = ["InferenceSession", "backend"]


def __getattr__(name: str) -> object:
    if name != "backend":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.backend")
