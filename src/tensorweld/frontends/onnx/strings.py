"""Strings, which a graph holds as numbers: their positions in the model's list of strings."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from onnx import AttributeProto, TensorProto

from tensorweld.errors import ArgumentError
from tensorweld.frontends.onnx.syntax import Body
from tensorweld.ir.types import Array

MOVING_OPS = frozenset(
    """ArrayFeatureExtractor Compress Concat Expand Flatten Gather GatherElements GatherND Reshape
    Slice Split Squeeze Tile Transpose Unsqueeze Where""".split()  # noqa: SIM905
)
"""They are imported as for numbers, and give strings."""
COMPARING_OPS = frozenset({"Equal", "Shape", "Size"})


def decoded(data: bytes) -> str:
    return data.decode(errors="surrogateescape")


def strings_of(tensor: TensorProto) -> Array:
    return np.array([*map(decoded, tensor.string_data)], object).reshape(tuple(tensor.dims))


def strings_in(body: Body) -> Iterator[bytes]:
    """Those that may become elements of a tensor."""
    for tensor in body.initializers.values():
        yield from getattr(tensor, "string_data", ())
    for node in body.nodes:
        for name, attribute in node.attributes.items():
            yield from attribute.t.string_data
            if "string" in name:
                yield from [attribute.s] if attribute.type == AttributeProto.STRING else ()
                yield from attribute.strings
        for inner in node.bodies.values():
            yield from strings_in(inner)


class Vocabulary:
    def __init__(self, strings: Iterable[str]) -> None:
        self._codes = {text: at for at, text in enumerate(dict.fromkeys(strings))}
        self._strings = np.array(list(self._codes), object)

    def encode(self, strings: Any, others: dict[str, int], name: str = "a string") -> Array:
        """A string that the model does not have is added to `others`, which is one call's."""
        given, known = np.asarray(strings, object), self._codes
        flat = given.reshape(-1).tolist()
        try:
            codes = [*map(known.get, flat)]
        except TypeError:
            codes = [None] * len(flat)
        if None in codes:
            codes = [self._code(x, others, name) if n is None else n for x, n in zip(flat, codes)]
        return np.array(codes, np.int32).reshape(given.shape)

    def _code(self, text: object, others: dict[str, int], name: str) -> int:
        if not isinstance(text := decoded(text) if isinstance(text, bytes) else text, str):
            raise ArgumentError(
                f"{name} must hold strings, not the {type(text).__name__} {text!r:.40}"
            )
        if text in self._codes:
            return self._codes[text]
        return others.setdefault(text, len(self._codes) + len(others))

    def decode(self, codes: Array, others: Iterable[str]) -> Array:
        known = np.array([*self._strings, *others], object) if others else self._strings
        return known[codes] if codes.ndim else np.array(known[codes], object)
