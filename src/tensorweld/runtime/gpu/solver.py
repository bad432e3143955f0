"""Factorizations by cuSOLVER, and triangular solves and batched LU by cuBLAS."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from tensorweld.cached import cached_property
from tensorweld.errors import DeviceError
from tensorweld.runtime.gpu.abi import Solve
from tensorweld.runtime.gpu.device import Allocation, Handle
from tensorweld.runtime.gpu.graphs import can_record
from tensorweld.runtime.gpu.streams import SUPPORT_THREADS, StreamDevice

_ELEMENT_BYTES = {"s": 4, "d": 8, "c": 8, "z": 16}
_DATA_TYPES = {"s": (0, 0), "d": (1, 1), "c": (4, 0), "z": (5, 1)}
"""As `cudaDataType`: that of an element, and that of its real part."""
_ONES: dict[str, Any] = dict.fromkeys("sc", (ctypes.c_float * 2)(1, 0))
_ONES |= dict.fromkeys("dz", (ctypes.c_double * 2)(1, 0))
_LOWER, _DETERMINISTIC = 0, 1
_BLAS_WORKSPACE_BYTES = 32 << 20
_BATCHED_ORDER = 128
"""A batched routine is quicker than a call for each matrix, up to this order for each of them."""
_WAITS = "syev", "gesvdj"
"""These may read their progress from the host, which would spoil a recording."""
_POINTERS = """
extern "C" __global__ void pointers(char **table, char *first, long long stride, long long count) {
  const long long at = (long long)blockIdx.x * blockDim.x + threadIdx.x;
  if (at < count) table[at] = first + at * stride;
}
"""


class Plan(NamedTuple):
    enqueue: Callable[[Sequence[int], Handle], None]
    """Takes the addresses of a `Solve`'s views, and a stream."""
    can_record: bool


class _Routine(NamedTuple):
    workspace_bytes: int
    call: Callable[..., object]
    """Takes the workspace, and then the views: of the whole batch, or else of one matrix."""
    takes_batch: bool = False
    tables: int = 0
    """So many of the first views are passed as tables of pointers to their matrices."""


def bindings() -> tuple[Any, Any, tuple[type[Exception], ...]]:
    from nvmath.bindings import cublas, cusolver, cusolverDn

    cusolver.get_version()  # which fails if the library is not installed
    return cusolverDn, cublas, (cusolver.cuSOLVERError, cublas.cuBLASError)


class Cusolver:
    name = "cuSOLVER"

    def __init__(self) -> None:
        self._dense, self._blas, self._errors = bindings()
        self._lock = threading.RLock()
        """A handle has one stream at a time."""

    @cached_property
    def _handles(self) -> tuple[Handle, Handle, Handle, Handle]:
        """They take a tenth of a second to make, which most programs can save."""
        dense = self._dense
        dense.set_deterministic_mode(handle := dense.create(), _DETERMINISTIC)
        return handle, self._blas.create(), dense.create_params(), dense.create_gesvdj_info()

    def _checked(self, solve: Solve, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            with self._lock:
                return function(*arguments)
        except self._errors as error:
            name = solve.prefix + solve.routine
            raise DeviceError(f"{self.name}'s {name} failed with {error}") from None

    def plan(self, device: StreamDevice, solve: Solve, nbytes: Sequence[int]) -> Plan:
        """`nbytes` has the size of each view."""
        routine, batch = self._checked(solve, self._routine, solve), solve.sizes[0]
        strides, start = [n // batch for n in nbytes], routine.workspace_bytes
        memory = _workspace(device, start + 8 * batch * routine.tables)
        code = device.support_code(_POINTERS) if routine.tables else None

        def enqueue(addresses: Sequence[int], stream: Handle) -> None:
            given, (dense, blas, *_) = list(addresses), self._handles
            self._dense.set_stream(dense, int(stream))
            self._blas.set_stream(blas, int(stream))
            if solve.routine == "trsm" or routine.tables:
                self._blas.set_workspace(blas, memory.pointer, _BLAS_WORKSPACE_BYTES)
            for at in range(routine.tables):
                assert code
                given[at] = memory.pointer + start + 8 * batch * at
                words = given[at], addresses[at], strides[at], batch
                device.launch(
                    code,
                    "pointers",
                    (-(-batch // SUPPORT_THREADS), SUPPORT_THREADS),
                    stream,
                    *words,
                )
            for item in range(1 if routine.takes_batch else batch):
                routine.call(memory.pointer, *(x + item * n for x, n in zip(given, strides)))

        checked = partial(self._checked, solve, enqueue)
        # At some sizes a routine allocates, which the body of a conditional node may not.
        trial = partial(checked, [memory.pointer] * len(nbytes))
        return Plan(checked, solve.routine not in _WAITS and can_record(device, trial))

    def _routine(self, solve: Solve) -> _Routine:
        (batch, m, n, k), prefix, flags = solve.sizes, solve.prefix, solve.flags
        handle, blas_handle, params, jacobi = self._handles
        name = "ungqr" if solve.routine == "orgqr" and prefix in "cz" else solve.routine
        is_batched = batch > 1 and max(m, n) <= _BATCHED_ORDER * batch

        def dense(suffix: str = "") -> Callable[..., Any]:
            return partial(getattr(self._dense, prefix + name + suffix), handle)

        def blas(suffix: str = "") -> Callable[..., Any]:
            return partial(getattr(self._blas, prefix + name + suffix), blas_handle)

        def batched(call: Callable[..., object], tables: int = 1) -> _Routine:
            return _Routine(_BLAS_WORKSPACE_BYTES, call, True, tables)

        def looped(call: Callable[..., object], *question: object) -> _Routine:
            length = dense("_buffer_size")(*question)
            return _Routine(length * _ELEMENT_BYTES[prefix], partial(call, dense(), length))

        match solve.routine:
            case "potrf" if is_batched:
                return batched(lambda _, a, info: dense("_batched")(_LOWER, n, a, n, info, batch))
            case "potrf":
                return looped(
                    lambda f, size, w, a, info: f(_LOWER, n, a, n, w, size, info), _LOWER, n, 0, n
                )
            case "getrf" if is_batched and m == n:
                return batched(lambda _, a, *rest: blas("_batched")(n, a, n, *rest, batch))
            case "getrf":
                return looped(lambda f, _, w, a, *rest: f(m, n, a, m, w, *rest), m, n, 0, m)
            case "geqrf":
                return looped(
                    lambda f, size, w, a, taus, info: f(m, n, a, m, taus, w, size, info), m, n, 0, m
                )
            case "orgqr":
                return looped(
                    lambda f, size, w, a, taus, info: f(m, n, k, a, m, taus, w, size, info),
                    *(m, n, k, 0, m, 0),
                )
            case "trsm":
                is_left, is_lower, turns, is_unit = flags
                how = *map(int, (not is_left, not is_lower, turns, is_unit)), m, n
                one, order = ctypes.addressof(_ONES[prefix]), m if is_left else n
                if is_batched:
                    f = blas("_batched")
                    return batched(lambda _, b, a: f(*how, one, a, order, b, m, batch), 2)
                return _Routine(
                    _BLAS_WORKSPACE_BYTES, lambda _, b, a: blas()(*how, one, a, order, b, m)
                )
            case "syev":
                return self._syev(solve, params)
        how = int(k > 0), int(k <= n), m, n
        return looped(
            lambda f, size, w, a, s, u, v, info: f(
                *how, a, m, s, u, m, v, n, w, size, info, jacobi
            ),
            *(*how, 0, m, 0, 0, m, 0, n, jacobi),
        )

    def _syev(self, solve: Solve, params: Handle) -> _Routine:
        (batch, n, *_), (element, real) = solve.sizes, _DATA_TYPES[solve.prefix]

        def problem(a: int, values: int) -> tuple[object, ...]:
            how = self._handles[0], params, int(solve.flags[0]), _LOWER, n
            return *how, element, a, n, real, values, element

        on_device, on_host = self._dense.xsyev_batched_buffer_size(*problem(0, 0), batch)
        host = (ctypes.c_char * on_host)()

        def call(workspace: int, a: int, values: int, info: int) -> None:
            spaces = workspace, on_device, ctypes.addressof(host), on_host
            self._dense.xsyev_batched(*problem(a, values), *spaces, info, batch)

        return _Routine(on_device, call, True)


def _workspace(device: StreamDevice, nbytes: int) -> Allocation:
    """One queue runs everything, so all calls that need about so much share it."""
    key = "a solver's workspace", max(nbytes - 1, 1 << 20).bit_length()
    with device.loading:
        memory: Allocation = device.shared.get(key) or Allocation(device, 1 << key[1], key[0])
        device.shared[key] = memory
    return memory
