"""How a decoder that was written for a past of any length is run on caches of a fixed capacity.

Nothing in an export says whether it heeds its mask, or takes a length for a position. So each way
of padding is tried against the export's own results with no padding, on the interpreter.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from enum import StrEnum, auto

import ml_dtypes
import numpy as np

from tensorweld.cached import cached_property
from tensorweld.errors import Error
from tensorweld.ir import ops
from tensorweld.ir.node import Node, Parameter, Value
from tensorweld.ir.region import Region, parameters
from tensorweld.ir.types import I32, Array, TensorType, scalar_type
from tensorweld.ir.walk import topological, transform
from tensorweld.llm.decoder import Dimensions
from tensorweld.llm.export import CHUNK

Apply = Callable[[Sequence[Value], Sequence[Value]], Sequence[Value]]
"""From the ids, the mask and the positions, and the pasts, to the logits and the presents."""

_TOKENS = 2
_LEAST_RESULTS = 6
"""The keys and values of a third layer have been through two whole ones."""
_ROUNDING = 2.0**-13
"""Well above what another order of summation changes in single precision."""


class Padding(StrEnum):
    SHARED = auto()
    """GroupQueryAttention takes the cache as a shared buffer, and updates it by itself."""
    LEFT = auto()
    """The past ends where the cache does, and what is appended is then moved into place."""
    RIGHT = auto()
    """Appending becomes an update in place, so that each key's index is its position."""


def _counting(length: int, first: Value) -> Value:
    return ops.iota((length,), 0) + ops.broadcast(first, (length,))


def _at(start: Value) -> tuple[Value, ...]:
    zero = ops.scalar(0, I32)
    return zero, zero, start, zero


def padded_forward(
    apply: Apply, padding: Padding, ids: Value, start: Value, caches: Sequence[Value]
) -> Sequence[Value]:
    """As `Export.forward`."""
    count, capacity = ids.size, caches[0].shape[2]
    total = capacity if padding is Padding.SHARED else capacity + count
    pasts, mask = caches, ops.iota((total,), 0) < ops.broadcast(start + count, (total,))
    if padding is Padding.LEFT:
        pasts = [ops.take(cache, _counting(capacity, start - capacity), 2) for cache in caches]
        mask = _counting(total, start - capacity) >= 0

    def updated(node: Node) -> Value | None:
        match node:
            case ops.Concat((past, new), 2) if past in caches:
                return ops.pad_axis(
                    ops.DynamicUpdateSlice(past, new, _at(start)), 2, 0, new.shape[2]
                )
        return None

    positions = _counting(count, start)
    if count == CHUNK:  # Its padding may lie past the context, and so past a table of positions.
        positions = ops.Min(positions, ops.splat(capacity - CHUNK - 1, positions.type))
    logits, *presents = results = apply([ids, mask, positions], pasts)
    if padding is Padding.LEFT:
        added = (ops.slice_axis(x, 2, capacity, total) for x in presents)
        presents = [ops.DynamicUpdateSlice(x, new, _at(start)) for x, new in zip(caches, added)]
    elif padding is Padding.RIGHT:
        logits, *presents = transform(results, updated)
        presents = [ops.slice_axis(x, 2, 0, capacity) for x in presents]
    return ops.reshape(logits, logits.shape[-2:]), *presents


class PaddingCheck:
    """A differential test on a few tokens, after `start` positions of random keys and values."""

    def __init__(
        self, apply: Apply, model: Dimensions, capacity: int, start: int, pads_ids: bool
    ) -> None:
        self._apply, self._capacity, self._start = apply, capacity, start
        self._ids = np.arange(1, _TOKENS + pads_ids + 1, dtype=np.int32) * model.vocabulary // 5
        self._types, random = model.caches, np.random.default_rng(0)
        self._contents = {
            t: random.standard_normal((*t.shape[:2], capacity, t.shape[3]), np.float32)
            for t in dict.fromkeys(model.caches)
        }

    def passes(self, padding: Padding) -> bool:
        exact = self._exact
        try:
            padded = self._padded(padding)
            count = _results_to_compare(padded, exact)
            exact, padded = (Region(x.params, x.results[:count]) for x in (exact, padded))
            start = np.array(self._start, np.int32)
            found = padded.evaluate(start, self._ids, *self._caches(self._capacity, 1))
        except Error:  # It may have a table that is shorter than the cache.
            return False
        expected = self._unpadded(exact, 1)
        if (error := _distance(found, expected)) <= _ROUNDING:
            return True
        # A model that quantizes its activations amplifies rounding errors.
        nudge = max(_ROUNDING, *(float(ml_dtypes.finfo(t.dtype.numpy).eps) for t in self._types))
        return error <= 4 * _distance(self._unpadded(exact, 1 + nudge), expected)

    def _unpadded(self, exact: Region, scale: float) -> list[Array]:
        positions = np.arange(self._start + _TOKENS, dtype=np.int32)
        rows = self._ids[:_TOKENS], np.ones_like(positions), positions[self._start :]
        return exact.evaluate(*rows, *self._caches(self._start, scale))

    def _caches(self, length: int, scale: float) -> list[Array]:
        cut = {
            t: (x[:, :, :length] * scale).astype(t.dtype.numpy) for t, x in self._contents.items()
        }
        return [cut[type_] for type_ in self._types]

    def _cache_types(self, length: int) -> list[TensorType]:
        return [t.with_shape((*t.shape[:2], length, t.shape[3])) for t in self._types]

    @cached_property
    def _exact(self) -> Region:
        rows = (TensorType((n,), I32) for n in (_TOKENS, self._start + _TOKENS, _TOKENS))
        params = parameters([*rows, *self._cache_types(self._start)])
        return self._compared(params, self._apply(params[:3], params[3:]))

    def _padded(self, padding: Padding) -> Region:
        types = scalar_type(I32), TensorType(self._ids.shape, I32)
        start, ids, *caches = params = parameters([*types, *self._cache_types(self._capacity)])
        return self._compared(params, padded_forward(self._apply, padding, ids, start, caches))

    def _compared(self, params: tuple[Parameter, ...], results: Sequence[Value]) -> Region:
        """The tokens' keys and values, layer by layer, and then their logits."""
        logits = ops.reshape(results[0], results[0].shape[-2:])
        logits = ops.slice_axis(logits, 0, 0, min(logits.shape[0], _TOKENS))
        added = (ops.slice_axis(x, 2, self._start, self._start + _TOKENS) for x in results[1:])
        # A slice alone would be a view, and keep each whole present in memory.
        return Region(params, (*map(ops.Neg, added), logits))


def _results_to_compare(padded: Region, exact: Region) -> int:
    """How many results show all that padding changes. Later layers repeat the earlier ones.

    A layer is new if it reads a mask or a position, or works along the cache, as none did before.
    """
    # A check names its node, which would make each layer's positions look new.
    padded, exact = (x.transform(_unchecked) for x in (padded, exact))
    _, ids, *caches = padded.params
    capacity, common = caches[0].shape[2], set(exact.nodes)
    lengths = {capacity, capacity + ids.size}
    data, changed, seen = set[Node]([ids, *caches]), set[Node](), set[Node]()
    uses, count = set[object](), _LEAST_RESULTS
    for number, result in enumerate(padded.results, 1):
        for node in topological([result], seen):
            seen.add(node)
            if node not in data and data.isdisjoint(node.operands):
                is_new_leaf = not node.operands and node not in common
                if is_new_leaf or not changed.isdisjoint(node.operands):
                    changed.add(node)
                continue
            data.add(node)
            is_along_cache = isinstance(node, Value) and not lengths.isdisjoint(node.shape)
            if is_along_cache or not changed.isdisjoint(node.operands):
                use = type(node), *(x if x in changed else type(x) for x in node.operands)
                count = count if use in uses else max(count, number)
                uses.add(use)
    return count


def _unchecked(node: Node) -> Value | None:
    return node.x if isinstance(node, ops.Check) else None


def _distance(found: Iterable[Array], expected: Iterable[Array]) -> float:
    """The largest error of any tensor, relative to that tensor's norm."""
    errors = []
    for ours, theirs in zip(found, expected, strict=True):
        ours, theirs = (np.nan_to_num(x.astype(np.float32)).astype(float) for x in (ours, theirs))
        errors.append(np.linalg.norm(ours - theirs) / (np.linalg.norm(theirs) or 1))
    return float(max(errors))
