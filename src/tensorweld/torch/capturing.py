"""Has Dynamo capture recurrent layers, as loops, in functions that are compiled for this back end.

Functions that are compiled for any other are traced as they would be without it.
"""

from __future__ import annotations

import contextvars
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo.repro.after_dynamo import WrapBackendDebug

from tensorweld.cached import cached_property
from tensorweld.frontends.torch.recurrence import DECOMPOSITIONS

_is_ours = contextvars.ContextVar("is_ours", default=False)
_allow_rnn = torch._dynamo.config._make_closure_patcher(allow_rnn=True)


class _Capturing:
    """Dynamo enters one around each call of a compiled function."""

    def __enter__(self) -> None:
        self._token, self._revert = _is_ours.set(True), _allow_rnn()

    def __exit__(self, *_: object) -> None:
        self._revert()
        _is_ours.reset(self._token)


def _either(ours: Callable[..., Any], theirs: Callable[..., Any], *arguments: Any) -> Any:
    return (ours if _is_ours.get() else theirs)(*arguments)


def install(backend: Any) -> None:
    def context_of(wrapper: Any) -> type[_Capturing]:
        """`torch.compile` wraps a back end without its `backend_ctx_ctor`."""
        if getattr(wrapper._torchdynamo_orig_backend, "compiler_fn", None) is not backend:
            raise AttributeError("backend_ctx_ctor")
        return _Capturing

    backend.backend_ctx_ctor = _Capturing
    WrapBackendDebug.backend_ctx_ctor = forwarded = cached_property(context_of)
    forwarded.__set_name__(WrapBackendDebug, "backend_ctx_ctor")
    for target, rule in DECOMPOSITIONS.items():  # Only tracing runs these kernels.
        for key, kernel in target.py_kernels.items():
            target.py_kernels[key] = functools.partial(_either, rule, kernel)
        target._dispatch_cache.clear()
