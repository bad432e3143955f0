"""Binds a program's constants, and runs the initializers of those that are not prepacked yet."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import itertools
import mmap
import os
import weakref
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from tensorweld.errors import LimitError
from tensorweld.ir.types import Array
from tensorweld.runtime.abi import ALIGNMENT, Literal, NativeProgram, Prepacked

Run: TypeAlias = Callable[[Sequence[Array]], None]
"""Runs a program on the buffers of its parameters and its result."""

_HUGE_PAGE = 2 << 20
_KNOWN_BY_CONTENT = 1 << 16

_PREPACKED: weakref.WeakValueDictionary[bytes, Array] = weakref.WeakValueDictionary()
"""Programs for other shapes of one model repack its weights alike, and share the outcome."""


def linked_arrays(program: NativeProgram, load: Callable[[NativeProgram], Run]) -> dict[int, Array]:
    """Those of the program's data that it reads itself. Others live only until they are used."""
    data, keys, loaded = program.data, _keys(program), functools.cache(load)
    wanted = [at for at in program.linked if isinstance(at, int)]
    arrays = {at: array for at in wanted if (array := _PREPACKED.get(keys[at])) is not None}
    needed, last_use = set(wanted).difference(arrays), dict.fromkeys(wanted, len(data))
    sizes = {}
    for at, item in reversed(list(enumerate(data))):
        if at in needed and isinstance(item, Prepacked):
            needed.update(x for x in item.arguments if x not in arrays)
            sizes[at] = program.initializers[item.initializer].result_types[0].nbytes
            for argument in item.arguments:
                last_use.setdefault(argument, at)
    # One block, in the order of use, is streamed through huge pages without a break.
    kept = [at for at in wanted if at in sizes]
    memories = dict(zip(kept, _allocate([sizes[at] for at in kept])))
    for at in sorted(needed):
        item = data[at]
        if isinstance(item, Literal):
            arrays[at] = np.require(item.array, requirements=("C", "A"))
            continue
        arrays[at] = memory = memories[at] if at in memories else _allocate([sizes[at]])[0]
        loaded(program.initializers[item.initializer])(
            [*(arrays[x] for x in item.arguments), memory]
        )
        for argument in set(item.arguments):
            release_pages(arrays[argument])
            if last_use[argument] == at:
                del arrays[argument]
        if at in memories:
            _PREPACKED[keys[at]] = memory
            # The key stands for addresses, so what lies at them must outlive it.
            weakref.finalize(memory, id, data).atexit = False
    return arrays


def _key_of_initializer(initializer: NativeProgram) -> bytes:
    code = b"".join(initializer.objects) or initializer.llvm.encode()
    return hashlib.sha256(bytes([initializer.flushes_subnormals]) + code).digest()


def _keys(program: NativeProgram) -> list[bytes]:
    initializers = list(map(_key_of_initializer, program.initializers))
    keys: list[bytes] = []
    for item in program.data:
        if isinstance(item, Prepacked):
            parts = [initializers[item.initializer], *(keys[at] for at in item.arguments)]
        elif item.array.nbytes <= _KNOWN_BY_CONTENT:
            parts = [item.array.tobytes()]
        elif item.name is None:
            parts = [os.urandom(16)]  # it may be the caller's own array, which can change
        else:
            parts = [f"{item.array.ctypes.data}+{item.array.nbytes}".encode()]
        keys.append(hashlib.sha256(b"".join(parts)).digest() if initializers else b"")
    return keys


def _allocate(sizes: Sequence[int]) -> list[Array]:
    starts = [0, *itertools.accumulate(size + -size % ALIGNMENT for size in sizes)]
    if not sizes:
        return []
    slack = _HUGE_PAGE * (starts[-1] >= _HUGE_PAGE)
    try:
        region = mmap.mmap(-1, starts[-1] + slack, flags=mmap.MAP_PRIVATE)
    except OSError:
        needed = f"{starts[-1] / 2**30:.1f} GiB"
        raise LimitError(f"there is no memory for the {needed} of repacked weights") from None
    memory = np.frombuffer(region, np.uint8)
    if slack:
        memory = memory[-memory.ctypes.data % _HUGE_PAGE :]
        with contextlib.suppress(AttributeError, OSError):  # only Linux has them, and not always
            region.madvise(mmap.MADV_HUGEPAGE)
    return [memory[start : start + size] for start, size in zip(starts, sizes)]


def release_pages(array: Array) -> None:
    """Give back the memory of a file that is mapped read-only. A later read fetches it again."""
    owner: object = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    if (
        isinstance(owner, mmap.mmap)
        and not (whole := np.frombuffer(owner, np.uint8)).flags.writeable
    ):
        start = array.ctypes.data - whole.ctypes.data
        before = start % mmap.PAGESIZE
        with contextlib.suppress(OSError):
            owner.madvise(mmap.MADV_DONTNEED, start - before, array.nbytes + before)
