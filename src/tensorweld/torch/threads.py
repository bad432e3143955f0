"""Runs kernels on PyTorch's OpenMP threads. Two pools would each spin while the other works."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tensorweld.runtime.process import runtime


def _address(name: str) -> int | None:
    """In whichever OpenMP runtime PyTorch is linked to."""
    function = getattr(ctypes.CDLL(torch._C.__file__), name, None)
    return function and ctypes.cast(function, ctypes.c_void_p).value


_PARALLEL, _THREAD_NUMBER = _address("GOMP_parallel"), _address("omp_get_thread_num")


def on_openmp_team(function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    pool = runtime().shared.pool
    pool.gomp_parallel, pool.omp_get_thread_num = _PARALLEL, _THREAD_NUMBER
    pool.team_owner = threading.get_ident() if _PARALLEL else 0
    try:
        return function(*arguments)
    finally:
        pool.team_owner = 0
