"""cuSOLVER's dense routines and cuBLAS's solves, as their Python bindings spell them.

SciPy does the arithmetic. As on a real GPU, spectral routines and `orgqr` cannot be recorded.
"""

import ctypes
from functools import partial
from types import SimpleNamespace

import numpy as np
from scipy import linalg

from support.stand_in.machine import Work

_TYPES = {"s": np.float32, "d": np.float64, "c": np.complex64, "z": np.complex128}
_DATA_TYPES = {0: "s", 1: "d", 4: "c", 5: "z"}
_LENGTH = 1000


class LibraryError(Exception):
    pass


def _array(address, dtype, *shape):
    nbytes = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.ndarray(shape, dtype, (ctypes.c_char * nbytes).from_address(address), order="F")


def _put(address, values, dtype=None):
    values = np.asarray(values, dtype)
    _array(address, values.dtype, *values.shape)[...] = values


def _matrix(t, address, rows, columns, leading):
    assert leading == rows
    return _array(address, t, rows, columns)


def _potrf(t, upper, n, a, leading, workspace, length, info):
    x = _matrix(t, a, n, n, leading)
    x[...], status = linalg.get_lapack_funcs("potrf", [x])(x, lower=not upper, clean=False)
    _put(info, status, np.int32)


def _getrf(t, m, n, a, leading, workspace, pivots, info):
    x = _matrix(t, a, m, n, leading)
    x[...], rows, status = linalg.get_lapack_funcs("getrf", [x])(x)
    _put(pivots, rows + 1, np.int32), _put(info, status, np.int32)


def _geqrf(t, m, n, a, leading, taus, workspace, length, info):
    x = _matrix(t, a, m, n, leading)
    x[...], factors, *_ = linalg.get_lapack_funcs("geqrf", [x])(x)
    _put(taus, factors), _put(info, 0, np.int32)


def _orgqr(t, m, n, k, a, leading, taus, workspace, length, info):
    x = _matrix(t, a, m, n, leading)
    x[...] = linalg.get_lapack_funcs("orgqr", [x])(x, _array(taus, t, k))[0]
    _put(info, 0, np.int32)


def _trsm(t, right, upper, turn, unit, m, n, alpha, a, order, b, leading):
    x, triangle = _matrix(t, b, m, n, leading), _matrix(t, a, *[n if right else m] * 2, order)
    solve = linalg.get_blas_funcs("trsm", [x])
    x[...] = solve(_array(alpha, t, 1)[0], triangle, x, right, not upper, turn, unit)


def _gesvdj(t, vectors, thin, m, n, a, leading, s, u, ldu, v, ldv, workspace, length, info, _):
    left, values, adjoint = np.linalg.svd(_matrix(t, a, m, n, leading), full_matrices=not thin)
    assert (ldu, ldv) == (m, n)
    sign = -1 if vectors else np.nan  # The real one writes there even then.
    _put(u, sign * left), _put(v, sign * adjoint.conj().T)
    _put(s, values), _put(info, 0, np.int32)


def _xsyev_batched(_, vectors, upper, n, kind, a, leading, real, w, compute, *rest):
    t, (info, batch) = _TYPES[_DATA_TYPES[kind]], rest[-2:]
    assert leading == n and compute == kind and _TYPES[_DATA_TYPES[real]] == t().real.dtype
    x = _array(a, t, n, n, batch).transpose(2, 0, 1)
    values, x[...] = np.linalg.eigh(x, "U" if upper else "L")
    x *= -1 if vectors else np.nan
    _put(w, values.T), _put(info, [0] * batch, np.int32)


def _each(table, batch):
    return enumerate(map(int, _array(table, np.uint64, batch)))


def _potrf_batched(t, upper, n, table, leading, info, batch):
    for at, a in _each(table, batch):
        _potrf(t, upper, n, a, leading, 0, 0, info + 4 * at)


def _getrf_batched(t, n, table, leading, pivots, info, batch):
    for at, a in _each(table, batch):
        _getrf(t, n, n, a, leading, 0, pivots + 4 * n * at, info + 4 * at)


def _trsm_batched(t, *arguments):
    *how, triangles, order, sides, leading, batch = arguments
    for (_, a), (_, b) in zip(_each(triangles, batch), _each(sides, batch)):
        _trsm(t, *how, a, order, b, leading)


class _Library:
    def __init__(self, api, *routines):
        self._api, self._routines = api, {x.__name__[1:]: x for x in routines}

    def create(self):
        return SimpleNamespace(stream=0)

    create_params = create_gesvdj_info = create

    def set_stream(self, handle, stream):
        handle.stream = stream

    def set_workspace(self, handle, address, nbytes):
        self._api.machine._memory_at(self._api.current_gpu(), address, nbytes)

    def set_deterministic_mode(self, handle, mode):
        assert mode == 1

    def xsyev_batched_buffer_size(self, *_):
        return _LENGTH, 0

    def __getattr__(self, name):
        if name.endswith("_buffer_size"):
            return lambda *_: _LENGTH
        if name in self._routines:
            return partial(self._submit, name, self._routines[name])
        stem = name[1:].replace("un", "or") if name[0] in "cz" else name[1:]
        return partial(self._submit, stem, partial(self._routines[stem], _TYPES[name[0]]))

    def _submit(self, name, routine, handle, *arguments):
        machine, gpu = self._api.machine, self._api.healthy_gpu()
        if name in ("gesvdj", "xsyev_batched"):
            machine.idle_stream(gpu, handle.stream)
        if name == "orgqr" and machine.stream(gpu, handle.stream).capture:
            raise LibraryError("it allocates")
        machine.calls[name] += 1
        addresses = (x for x in arguments if isinstance(x, int))
        used = [(x, 1) for x in addresses if any(x in y for y in _ranges(machine))]
        machine.submit(gpu, handle.stream, Work(partial(routine, *arguments), used))


def _ranges(machine):
    return (range(x.address, x.address + x.nbytes) for x in machine.memories.values())


def solver_bindings(api):
    dense = _potrf, _getrf, _geqrf, _orgqr, _gesvdj, _xsyev_batched, _potrf_batched
    blas = _trsm, _trsm_batched, _getrf_batched
    return _Library(api, *dense), _Library(api, *blas), (LibraryError,)
