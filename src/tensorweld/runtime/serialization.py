"""A compiled program as bytes: a line of JSON, then its objects, constants and initializers.

Nothing in it is particular to a process. Weights and LAPACK's routines go by name, and callbacks
by number.
"""

from __future__ import annotations

import dataclasses
import io
import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from tensorweld.ir.external import ForeignFunction, HostFunction, checked_function, lapack_routine
from tensorweld.ir.types import DTYPES, ORDER, TOKEN, Array, TensorType
from tensorweld.runtime.abi import ALIGNMENT, Literal, NativeProgram, Prepacked, Stats

_DTYPES = DTYPES | {token.dtype.name: token.dtype for token in (ORDER, TOKEN)}
_PLAIN_FIELDS = "arena_bytes", "scratch_bytes", "flushes_subnormals"


def encode_types(types: Iterable[TensorType]) -> list[Any]:
    return [[[*map(int, type_.shape)], type_.dtype.name] for type_ in types]


def decode_types(encoded: Iterable[Any]) -> tuple[TensorType, ...]:
    return tuple(TensorType(tuple(shape), _DTYPES[name]) for shape, name in encoded)


def to_bytes(program: NativeProgram, limit: int) -> bytes | None:
    """None if its constants pass the limit, or it calls code that cannot be found again."""
    arrays = [x.array for x in program.data if isinstance(x, Literal) and x.name is None]
    if sum(array.nbytes for array in arrays) > limit:
        return None
    if any(function.callback is None for function in program.host_functions):
        return None
    header = {
        "fields": {name: getattr(program, name) for name in _PLAIN_FIELDS},
        "types": _encode_signature(program.param_types, program.result_types),
        "aliases": program.aliases,
        "stats": dataclasses.astuple(program.stats),
        "objects": [len(code) for code in program.objects],
        "linked": [x.name if isinstance(x, ForeignFunction) else x for x in program.linked],
        "data": list(map(_encode_item, program.data)),
        "initializers": len(program.initializers),
        "callbacks": [
            [f.name, f.callback, _encode_signature(f.operand_types, f.result_types)]
            for f in program.host_functions
        ],
    }
    blobs = [*program.objects, *(array.tobytes() for array in arrays)]
    blobs += [to_bytes(initializer, limit) or b"" for initializer in program.initializers]
    return b"".join([json.dumps(header, default=int).encode(), b"\n", *blobs])


def _encode_item(item: Literal | Prepacked) -> Prepacked | str | int:
    if isinstance(item, Prepacked):
        return item
    return item.array.nbytes if item.name is None else item.name


def _encode_signature(*lists: Sequence[TensorType]) -> list[Any]:
    return list(map(encode_types, lists))


def from_bytes(
    data: bytes, callbacks: Sequence[Callable[..., Any]], weights: Callable[[str], Array] | None
) -> NativeProgram:
    return _read(io.BytesIO(data), callbacks, weights)


def _read(
    stream: io.BytesIO,
    callbacks: Sequence[Callable[..., Any]],
    weights: Callable[[str], Array] | None,
) -> NativeProgram:
    header = json.loads(stream.readline())

    def item(encoded: Any) -> Literal | Prepacked:
        if isinstance(encoded, list):
            return Prepacked(encoded[0], tuple(encoded[1]))
        if isinstance(encoded, str):
            assert weights, "the program's source has weights"
            return Literal(weights(encoded), encoded)
        memory = np.empty(encoded + ALIGNMENT, np.uint8)
        aligned = memory[-memory.ctypes.data % ALIGNMENT :][:encoded]
        stream.readinto(aligned.data)
        return Literal(aligned)

    def callback(name: str, number: int, types: Any) -> HostFunction:
        operands, results = map(decode_types, types)
        return checked_function(name, callbacks[number], operands, results, number)

    params, results = map(decode_types, header["types"])
    return NativeProgram(
        "",
        params,
        results,
        objects=tuple(map(stream.read, header["objects"])),
        linked=tuple(lapack_routine(x) if isinstance(x, str) else x for x in header["linked"]),
        data=tuple(map(item, header["data"])),
        initializers=tuple(_read(stream, (), None) for _ in range(header["initializers"])),
        host_functions=tuple(callback(*entry) for entry in header["callbacks"]),
        aliases=tuple(map(tuple, header["aliases"])),
        stats=Stats(*header["stats"]),
        **header["fields"],
    )
