"""A program linked into this process, ready to be called."""

from __future__ import annotations

import ctypes
import dataclasses
import itertools
import weakref
from collections.abc import Callable, Container, Sequence
from functools import partial

import numpy as np

from tensorweld.errors import ArgumentError, LimitError
from tensorweld.ir.external import ForeignFunction
from tensorweld.ir.types import Array, TensorType
from tensorweld.runtime.abi import ENTRY, NativeProgram
from tensorweld.runtime.host import host_machine, thread_count
from tensorweld.runtime.host_calls import call_host_function, take_failure
from tensorweld.runtime.linking import linked_arrays
from tensorweld.runtime.llvm import Library, compile_objects
from tensorweld.runtime.native.entry import ExecutionContext
from tensorweld.runtime.native.primitives import float_mode_for
from tensorweld.runtime.process import runtime
from tensorweld.runtime.recycling import (
    ALIGNED_FROM_BYTES,
    RECYCLED_FROM_BYTES,
    aligned_empty,
    recycled_empty,
)

_FEW_ALIASES = 4
"""Up to this many, testing all pairs costs less than sorting the addresses."""
_FREED_FROM_BYTES = 1 << 20
"""A program whose arena is at least this large gives the memory back when it is dropped."""


class LoadedProgram:
    """Takes one C-contiguous array for each parameter and returns one for each result.

    An argument may have any type with the parameter's bytes. Any number of threads may call at
    once. Native code can call `record.run(address, buffers)` for as long as this object lives.
    """

    def __init__(
        self, native_program: NativeProgram, threads: int | None = None, padded: Container[int] = ()
    ) -> None:
        """`padded` has the positions of the results that are written only in part."""
        program = native_program
        self.threads = thread_count(threads)
        self.param_types = program.param_types
        self.result_types = program.result_types
        scratch_bytes = self.threads * program.scratch_bytes
        self.stats = dataclasses.replace(
            program.stats, temp_bytes=program.stats.temp_bytes + scratch_bytes
        )
        self._aliases = program.aliases
        self._param_bytes = [type_.nbytes for type_ in program.param_types]
        donated = dict(program.aliases)
        self._allocators = [
            _allocator(type_, at in padded)
            for at, type_ in enumerate(self.result_types)
            if at not in donated
        ]
        fresh_bytes = [0] * len(self.param_types) + [
            0 if at in donated else type_.nbytes for at, type_ in enumerate(self.result_types)
        ]

        # The record holds only addresses, so what they point to is kept here.
        self._library = Library(program.objects or compile_objects(program), [ENTRY])
        self._host_functions = program.host_functions
        arrays = linked_arrays(
            program, lambda initializer: LoadedProgram(initializer, self.threads).run_on
        )
        self._linked = [arrays[x] if isinstance(x, int) else x for x in program.linked]
        self._addresses = _words([_address(item) for item in self._linked])
        process = runtime()
        self._run = process.run_on_arrays
        self.record = ExecutionContext(
            **process.services,
            linked=ctypes.addressof(self._addresses),
            main=self._library.address(ENTRY),
            shared=ctypes.pointer(process.shared),
            threads=self.threads,
            arena_bytes=program.arena_bytes + scratch_bytes,
            float_mode=float_mode_for(host_machine(), program.flushes_subnormals),
            buffer_count=len(fresh_bytes),
            fresh_bytes=_words(fresh_bytes),
            call_host_function=call_host_function,
            host_functions=id(self._host_functions),
        )
        self.address = ctypes.addressof(self.record)
        if self.record.arena_bytes >= _FREED_FROM_BYTES:
            weakref.finalize(self, process.free_idle_arenas)

    def __call__(self, *arguments: Array) -> tuple[Array, ...]:
        if len(arguments) != len(self._param_bytes):
            raise ArgumentError(f"expected {len(self.param_types)} arguments, not {len(arguments)}")
        for argument, size in zip(arguments, self._param_bytes):
            if not (
                isinstance(argument, np.ndarray)
                and argument.nbytes == size
                and (flags := argument.flags).c_contiguous
                and flags.aligned
            ):
                raise self._misfit(arguments, argument, size)
        try:
            results = [allocate() for allocate in self._allocators]
        except MemoryError:
            largest = max(self.result_types, key=lambda type_: type_.nbytes)
            raise LimitError(f"out of memory for the results; the largest is {largest}") from None
        if self._aliases:
            arguments = self._donate(list(arguments), results)
        status = self._run(self.address, (*arguments, *results))
        if status:
            raise take_failure(status)
        return tuple(results)

    def run_on(self, buffers: Sequence[Array]) -> None:
        """Run on a buffer for each parameter and then for each result, which are not checked."""
        if status := self._run(self.address, tuple(buffers)):
            raise take_failure(status)

    def _misfit(self, arguments: Sequence[Array], argument: object, size: int) -> ArgumentError:
        at = next(
            at for at, x in enumerate(arguments) if x is argument and self._param_bytes[at] == size
        )
        return ArgumentError(
            f"argument {at} must be an aligned, C-contiguous array of {self.param_types[at]}"
        )

    def _donate(self, arguments: list[Array], results: list[Array]) -> tuple[Array, ...]:
        """Put donated arguments among the results, or copies where writing would do harm."""
        is_apart = len(self._aliases) > _FEW_ALIASES and _are_disjoint(arguments)
        for result, param in sorted(self._aliases):
            array = arguments[param]
            others = () if is_apart else arguments[:param] + arguments[param + 1 :]
            if not array.flags.writeable or any(np.may_share_memory(array, x) for x in others):
                array = arguments[param] = array.copy()
            type_ = self.result_types[result]
            results.insert(result, np.ndarray(type_.shape, type_.dtype.numpy, array.reshape(-1)))
        return tuple(arguments)


def _are_disjoint(arrays: Sequence[Array]) -> bool:
    spans = sorted((x.ctypes.data, x.nbytes) for x in arrays if x.size)
    return all(start + size <= later for (start, size), (later, _) in itertools.pairwise(spans))


def _allocator(type_: TensorType, is_padded: bool) -> Callable[[], Array]:
    if type_.nbytes >= RECYCLED_FROM_BYTES:
        return partial(recycled_empty, type_.shape, type_.dtype.numpy, is_padded)
    allocate = np.empty if type_.nbytes < ALIGNED_FROM_BYTES else aligned_empty
    return partial(allocate, type_.shape, type_.dtype.numpy)


def aligned_copy(array: Array) -> Array:
    """Placed as JAX would place it."""
    copy = aligned_empty(array.shape, array.dtype)
    copy[...] = array
    return copy


def _address(item: Array | ForeignFunction) -> int:
    return item.address if isinstance(item, ForeignFunction) else item.ctypes.data


def _words(values: Sequence[int]) -> ctypes.Array[ctypes.c_int64]:
    return (ctypes.c_int64 * len(values))(*values)
