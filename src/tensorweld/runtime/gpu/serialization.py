"""A device program as bytes: a line of JSON, then its constants. Weights go by name."""

from __future__ import annotations

import dataclasses
import io
import json
from collections.abc import Callable
from typing import Any, get_args

import numpy as np

from tensorweld.ir.types import Array
from tensorweld.runtime.abi import Stats
from tensorweld.runtime.gpu import abi
from tensorweld.runtime.gpu.arrays import bytes_of
from tensorweld.runtime.serialization import decode_types, encode_types

_RECORDS = {kind.__name__: kind for kind in (*get_args(abi.Command), abi.Initializer, Stats)}
_PLAIN_FIELDS = (
    *("source", "commands", "arena_bytes", "initializers"),
    *("aliases", "flushes_subnormals", "stats"),
)


def to_bytes(program: abi.DeviceProgram, limit: int) -> bytes | None:
    """None if its constants pass the limit, or it calls Python."""
    arrays = [constant.array for constant in program.constants if constant.name is None]
    if program.host_functions or sum(array.nbytes for array in arrays) > limit:
        return None
    header = {
        "fields": {name: _encoded(getattr(program, name)) for name in _PLAIN_FIELDS},
        "types": [encode_types(program.param_types), encode_types(program.result_types)],
        "views": [dataclasses.astuple(view) for view in program.views],
        "constants": [x.array.nbytes if x.name is None else x.name for x in program.constants],
    }
    blobs = (bytes_of(array).tobytes() for array in arrays)
    return b"".join([json.dumps(header, default=int).encode(), b"\n", *blobs])


def _encoded(thing: Any) -> Any:
    """A launch loses its label: programs from different files may have one entry."""
    if dataclasses.is_dataclass(thing):
        fields = (getattr(thing, x.name) for x in dataclasses.fields(thing) if x.compare)
        return {type(thing).__name__: [*map(_encoded, fields)]}
    return [*map(_encoded, thing)] if isinstance(thing, tuple) else thing


def _decoded(thing: Any) -> Any:
    if isinstance(thing, dict):
        ((kind, fields),) = thing.items()
        return _RECORDS[kind](*_decoded(fields))
    return tuple(map(_decoded, thing)) if isinstance(thing, list) else thing


def from_bytes(
    data: bytes, callbacks: object, weights: Callable[[str], Array] | None
) -> abi.DeviceProgram:
    """It takes what a native program does, though none with callbacks is stored."""
    stream = io.BytesIO(data)
    header = json.loads(stream.readline())

    def constant(encoded: str | int) -> abi.Constant:
        if isinstance(encoded, int):
            return abi.Constant(np.frombuffer(stream.read(encoded), np.uint8))
        assert weights, "the program's source has weights"
        return abi.Constant(weights(encoded), encoded)

    params, results = map(decode_types, header["types"])
    return abi.DeviceProgram(
        param_types=params,
        result_types=results,
        views=tuple(abi.BufferView(abi.Storage(kind), *rest) for kind, *rest in header["views"]),
        constants=tuple(map(constant, header["constants"])),
        **{name: _decoded(value) for name, value in header["fields"].items()},
    )
