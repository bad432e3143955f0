"""`load_executable`. It calls the library as a C program would, and needs only NumPy."""

from __future__ import annotations

import ctypes
import math
import os
import struct
import sys
import threading
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from tensorweld.compiler.saved import manifest
from tensorweld.errors import ArgumentError, LimitError, ParseError, UnsupportedError
from tensorweld.frontends.arguments import as_array
from tensorweld.frontends.declared import DYNAMIC
from tensorweld.ir.types import DTYPES, Array, TensorType
from tensorweld.runtime import cancellation
from tensorweld.runtime.abi import Stats
from tensorweld.runtime.host import thread_count
from tensorweld.runtime.native import c_api
from tensorweld.runtime.native.c_api import Status, Tensor
from tensorweld.runtime.recycling import aligned_empty

_ERRORS = {
    c_api.BAD_ARGUMENT: ArgumentError,
    c_api.BAD_FILE: ParseError,
    c_api.BAD_PROCESSOR: UnsupportedError,
    c_api.NO_MEMORY: LimitError,
}
_TENSOR_BYTES = ctypes.sizeof(Tensor)
_HEADS = [struct.Struct(f"{3 + rank}q") for rank in range(c_api.MAX_RANK + 1)]
_libraries: dict[bytes, ctypes.CDLL] = {}
"""By their contents. None is ever unloaded, as its threads may be running."""


class SavedExecutable:
    """Call it with one array for each parameter, from any number of threads."""

    def __init__(self, folder: Path, threads: int) -> None:
        self.folder, self._threads = folder, threads
        self.manifest = fields = manifest.read(folder)
        if (here := f"{sys.platform}-{os.uname().machine}") != fields["platform"]:
            raise UnsupportedError(f"{folder} was saved for {fields['platform']}, not for {here}")
        code, _, _ = (manifest.verified(folder, fields, name) for name in manifest.FILES[1:])
        self._inputs, self._outputs = (
            [_type_of(port, folder) for port in fields[kind]] for kind in ("inputs", "outputs")
        )
        self._overwritten = [port["overwrites"] for port in fields["outputs"]]
        self._library = library = _library(code, fields, folder)
        self._weights = str((folder / manifest.WEIGHTS).absolute())
        self._mapped_as = os.stat(self._weights)
        self._model, status = ctypes.c_void_p(), Status()
        if failure := library.tw_open(
            os.fsencode(folder), threads, ctypes.byref(self._model), status
        ):
            raise _ERRORS[failure](f"{folder}: {status.message.decode(errors='replace')}")
        weakref.finalize(self, library.tw_close, self._model).atexit = False
        self._variant = 0 if len(fields["variants"]) == 1 else None

    def __repr__(self) -> str:
        return f"<tensorweld.SavedExecutable @{self.manifest['name']} in {self.folder}>"

    def __call__(self, *arguments: Any) -> tuple[Array, ...]:
        arrays = self._bind(arguments)
        self._check_unchanged()
        results = [self._destination(at, arrays) for at in range(len(self._outputs))]
        tensors = (Tensor * (len(arrays) + len(results)))()
        for at, x in enumerate([*arrays, *results]):
            if x is not None:
                head = x.ctypes.data, x.nbytes, x.ndim, *x.shape
                _HEADS[x.ndim].pack_into(tensors, at * _TENSOR_BYTES, *head)
        is_main = threading.current_thread() is threading.main_thread()
        watch = _SIGNALS.cancellation if cancellation.watched_runs else None
        status, inputs = Status(_SIGNALS.address if is_main else watch), ctypes.addressof(tensors)
        outputs = inputs + len(arrays) * _TENSOR_BYTES
        if failure := self._library.tw_run(self._model, inputs, outputs, status):
            if failure == c_api.STOPPED:
                raise _SIGNALS.raised.pop() if is_main else cancellation.error()
            raise _ERRORS[failure](status.message.decode(errors="replace"))
        self._variant = status.variant
        made = zip(results, tensors[len(arrays) :], self._outputs)
        return tuple([self._adopt(tensor, type_) if x is None else x for x, tensor, type_ in made])

    @property
    def stats(self) -> Stats:
        """Kernels, allocations, copies and scratch bytes, of the latest call's code."""
        if self._variant is None:
            raise ArgumentError("the program has dynamic tensors, so it has no stats until called")
        x = self.manifest["variants"][self._variant]
        temp_bytes = x["temp_bytes"] + self._threads * x["thread_bytes"]
        return Stats(x["kernels"], x["allocs"], x["copies"], temp_bytes)

    def save(self, folder: object, cpu: object = None, shapes: object = None) -> NoReturn:
        raise UnsupportedError(
            f"{self.folder} is saved already: copy it, or save its program again"
        )

    def _bind(self, arguments: Sequence[Any]) -> list[Array]:
        if len(arguments) != (count := len(self._inputs)):
            wanted = f"takes {count} argument{'s' * (count != 1)}, not {len(arguments)}"
            raise ArgumentError(f"@{self.manifest['name']} {wanted}")
        arrays = list(arguments)
        for at, (x, type_) in enumerate(zip(arguments, self._inputs)):
            is_typed = type(x) is np.ndarray and x.dtype is type_.dtype.numpy
            if not (is_typed and x.ndim == type_.rank and x.flags.c_contiguous and x.flags.aligned):
                arrays[at] = as_array(x, type_, f"input {self.manifest['inputs'][at]['name']!r}")
        return arrays

    def _check_unchanged(self) -> None:
        """A mapping shows what is written to its file. One that is replaced lives on in it."""
        try:
            now, then = os.stat(self._weights), self._mapped_as
        except OSError:
            return
        if now.st_mtime_ns != then.st_mtime_ns and os.path.samestat(now, then):
            raise ArgumentError(f"{self._weights} has been overwritten: load the executable again")

    def _destination(self, at: int, arrays: Sequence[Array]) -> Array | None:
        """None if the result's shape depends on the call, and so the library allocates it."""
        shape, dtype, _ = type_ = self._outputs[at]
        if DYNAMIC in shape:
            return None
        if (donated := self._overwritten[at]) is not None:
            x, others = arrays[donated], (*arrays[:donated], *arrays[donated + 1 :])
            is_free = x.flags.writeable and not any(np.may_share_memory(x, y) for y in others)
            if is_free and x.nbytes == type_.nbytes:
                return np.ndarray(shape, dtype.numpy, x.reshape(-1))
        try:
            return aligned_empty(shape, dtype.numpy)
        except MemoryError:
            raise LimitError(f"out of memory for the result {type_}") from None

    def _adopt(self, tensor: Tensor, type_: TensorType) -> Array:
        shape, dtype = tensor.shape[: tensor.rank], type_.dtype.numpy
        memory = np.asarray(
            _Allocation(tensor.data, math.prod(shape) * dtype.itemsize, self._library)
        )
        return np.ndarray(shape, dtype, memory)


class _Allocation:
    """Memory from the library, which lives as long as any view of it."""

    def __init__(self, address: int, size: int, library: ctypes.CDLL) -> None:
        self._address, self._free = address, library.tw_free
        self.__array_interface__ = {"data": (address, False), "shape": (size,), "typestr": "|u1"}

    def __del__(self) -> None:
        self._free(self._address)


class _Signals:
    """A `should_stop` that lets Python run its signal handlers, and keeps what they raise.

    It resumes a generator inside a `try`. A function could be interrupted before its first line.
    """

    def __init__(self) -> None:
        self.raised: list[BaseException] = []
        next(answers := self._answers())
        self._callback = ctypes.CFUNCTYPE(ctypes.c_int64)(answers.__next__)
        self.address = ctypes.cast(self._callback, ctypes.c_void_p).value
        self._is_cancelled = ctypes.CFUNCTYPE(ctypes.c_int64)(cancellation.is_requested)
        self.cancellation = ctypes.cast(self._is_cancelled, ctypes.c_void_p).value
        """The `should_stop` of other threads, which have no handlers to run."""

    def _answers(self) -> Iterator[int]:
        answer = 0
        while True:
            try:
                while True:
                    yield answer
                    answer = 0
                    ctypes.pythonapi.PyErr_CheckSignals()
                    cancellation.check()
            except GeneratorExit:
                raise
            except BaseException as error:
                self.raised[:], answer = [error], 1


_SIGNALS = _Signals()


def _type_of(port: dict[str, Any], folder: Path) -> TensorType:
    dtype = DTYPES[port["dtype"]]
    try:
        _ = dtype.numpy
    except ImportError:
        problem = f"{port['name']!r} has the element type {dtype}, which NumPy alone has not"
        raise UnsupportedError(f"{folder}: {problem}: pip install ml_dtypes") from None
    return TensorType(tuple(n if isinstance(n, int) else DYNAMIC for n in port["shape"]), dtype)


def _library(code: bytes, fields: manifest.Manifest, folder: Path) -> ctypes.CDLL:
    """Loaded from the bytes that were verified. By its path, the dynamic linker would give back an
    earlier library that had that path, and a write to the file would crash the process."""
    if (key := fields["files"][manifest.LIBRARY]["sha256"]) not in _libraries:
        try:
            libc = ctypes.CDLL(None, use_errno=True)
            if (descriptor := libc.memfd_create(manifest.LIBRARY.encode(), 1)) < 0:  # MFD_CLOEXEC
                raise OSError(os.strerror(ctypes.get_errno()))
            with open(descriptor, "wb", closefd=False) as file:  # Its number is the library's name.
                file.write(code)
            library = ctypes.CDLL(f"/proc/self/fd/{descriptor}", os.RTLD_NOW)
        except OSError as error:
            raise UnsupportedError(f"cannot load {folder / manifest.LIBRARY}: {error}") from None
        pointer, word, status = ctypes.c_void_p, ctypes.c_int64, ctypes.POINTER(Status)
        library.tw_open.argtypes = ctypes.c_char_p, word, pointer, status
        library.tw_run.argtypes = pointer, pointer, pointer, status
        library.tw_close.argtypes = library.tw_free.argtypes = (pointer,)
        _libraries[key] = library
    return _libraries[key]


def load_executable(folder: str | os.PathLike[str], threads: int | None = None) -> SavedExecutable:
    """Open a folder that `save` or `tensorweld compile` wrote.

    This runs the folder's machine code, so load only what you would trust as a program.
    """
    if not isinstance(folder, str | os.PathLike) or "\0" in os.fsdecode(folder):
        raise ArgumentError(f"load_executable takes a folder's path, not {folder!r:.80}")
    return SavedExecutable(Path(os.fsdecode(folder)), thread_count(threads))
