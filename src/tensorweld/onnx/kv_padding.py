"""Pads a decoder's growing KV cache to a power of two, so that few shapes are compiled.

GroupQueryAttention takes its position from the mask's sum, and accepts a past that is longer than
that. So the past and the mask can be padded, if nothing else in the model sees their lengths.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorweld.ir.types import Array, Shape

_ATTENTION = "GroupQueryAttention"
_PASTS, _LENGTHS, _TOTAL, _BIAS = (3, 4), 5, 6, 10
_DESTINATIONS = {"ReduceSum": _LENGTHS, "Shape": _TOTAL}
_SHAPE_ARITHMETIC = "Cast", "Gather", "Reshape", "Slice", "Squeeze", "Sub"
_MIN_CAPACITY = 256

_Readers = Mapping[str, Sequence[tuple[Any, int]]]
"""For each value, the nodes that read it and as which input."""


class KvPadding(NamedTuple):
    mask: str
    presents: Mapping[str, int]
    """For each `past` input, the position of its `present` output."""

    def padded(self, feed: Mapping[str, Any]) -> tuple[Mapping[str, Any], int | None]:
        """The padded inputs and the true length; or the inputs and None, if there is no past."""
        mask, *pasts = (feed.get(name) for name in (self.mask, *self.presents))
        lengths = {x.shape[2] if type(x) is np.ndarray and x.ndim == 4 else 0 for x in pasts}
        total = mask.shape[1] if type(mask) is np.ndarray and mask.ndim == 2 else 0
        if len(lengths) != 1 or not 0 < lengths.pop() < total:
            return feed, None
        capacity = max(1 << (total - 1).bit_length(), _MIN_CAPACITY)
        longer = {name: _padded_to(feed[name], capacity) for name in self.presents}
        longer[self.mask] = np.pad(feed[self.mask], ((0, 0), (0, capacity - total)))
        return {**feed, **longer}, total

    def unpadded(self, results: Sequence[Any], total: int) -> list[Any]:
        presents = set(self.presents.values())
        return [x[:, :, :total] if at in presents else x for at, x in enumerate(results)]


def _padded_to(past: Array, capacity: int) -> Array:
    shape = (*past.shape[:2], capacity, past.shape[3])
    whole = _backing_buffer(past, shape)
    if whole is None:
        whole = np.zeros(shape, past.dtype)
        whole[:, :, : past.shape[2]] = past
    return whole


def _backing_buffer(part: Array, shape: Shape) -> Array | None:
    """The padded buffer behind a `present` output that is fed back in, to avoid a copy."""
    owner = part.base
    if not isinstance(owner, np.ndarray) or not owner.flags.c_contiguous:
        return None
    try:
        whole: Array = np.ndarray(shape, part.dtype, owner, part.ctypes.data - owner.ctypes.data)
    except (TypeError, ValueError):  # the buffer is too small
        return None
    return whole if whole.strides == part.strides else None


def find_kv_padding(graph: Any) -> KvPadding | None:
    readers: dict[str, list[tuple[Any, int]]] = defaultdict(list)
    for node in graph.node:
        if any(attribute.HasField("g") for attribute in node.attribute):
            return None  # a subgraph may read anything
        for position, name in enumerate(node.input):
            readers[name].append((node, position))
    inputs, outputs = [x.name for x in graph.input], [x.name for x in graph.output]
    attentions = [node for node in graph.node if node.op_type == _ATTENTION]
    if not attentions or any(len(x.output) != 3 or any(x.input[_BIAS:]) for x in attentions):
        return None
    pairs = {x.input[at]: present for x in attentions for at, present in zip(_PASTS, x.output[1:])}
    for past, present in pairs.items():
        is_private = len(readers[past]) == 1 and not readers[present] and past not in outputs
        if not is_private or past not in inputs or outputs.count(present) != 1:
            return None
    if not all(_is_dynamic(x, 2) for x in graph.input if x.name in pairs):
        return None
    presents = {past: outputs.index(present) for past, present in pairs.items()}
    for mask in (port.name for port in graph.input if _is_dynamic(port, 1)):
        if _count_length_uses(mask, readers, outputs) == 2 * len(attentions):
            return KvPadding(mask, presents)
    return None


def _is_dynamic(port: Any, axis: int) -> bool:
    dims = port.type.tensor_type.shape.dim
    return len(dims) > axis and not dims[axis].HasField("dim_value")


def _count_length_uses(mask: str, readers: _Readers, outputs: Sequence[str]) -> int:
    """How many length inputs of attention nodes derive from the mask; 0 if it has other uses."""
    pending = [(node, _DESTINATIONS.get(node.op_type)) for node, _ in readers[mask]]
    reached = 0
    while pending:
        node, wanted = pending.pop()
        if wanted is None or node.output[0] in outputs or mask in outputs:
            return 0
        for reader, position in readers[node.output[0]]:
            if reader.op_type == _ATTENTION and position == wanted:
                reached += 1
            else:
                pending.append((reader, wanted if reader.op_type in _SHAPE_ARITHMETIC else None))
    return reached
