"""The scalers and encoders of `ai.onnx.ml`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorweld.frontends.layers.scatters import scatter_last
from tensorweld.frontends.onnx.items import Item, Map, Maps, Strings
from tensorweld.frontends.onnx.op import Op
from tensorweld.frontends.onnx.scores import ML, by_column, class_labels, real, table
from tensorweld.frontends.onnx.table import imports
from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.types import F32, I32, I64, Array, dtype_of

_KINDS = {"int64": np.int64, "float": np.float32, "string": object}
_DEFAULTS = {"i": -1, "f": -0.0, "O": "_Unused"}


@imports("Scaler", domain=ML)
def scaler(op: Op) -> Value:
    x = real(op.input(0))
    offset, scale = (
        by_column(op, op.get(name, [n]), x) for name, n in [("offset", 0), ("scale", 1)]
    )
    return ops.convert((x - offset) * scale, F32)


@imports("Normalizer", domain=ML)
def normalizer(op: Op) -> Value:
    x, norm = ops.convert(op.input(0), F32), op["norm"]
    op.require(x.rank and norm in ("MAX", "L1", "L2"), f"there is no norm {norm!r} of {x.type}")
    last = [x.rank - 1]
    if norm == "MAX":
        size = ops.reduce(ops.Max, x, last)
    else:
        total = ops.reduce(ops.Add, x * x if norm == "L2" else ops.Abs(x), last)
        size = ops.Sqrt(total) if norm == "L2" else total
    return x / ops.broadcast_over(ops.where(size.eq(0), 1, size), last, x)


@imports("Binarizer", domain=ML)
def binarizer(op: Op) -> Value:
    x = op.input(0)
    return ops.convert(real(x) > op["threshold"], x.dtype)


@imports("Imputer", domain=ML)
def imputer(op: Op) -> Value:
    x = op.input(0)
    kind = "float" if x.dtype.is_float else "int64"
    missing = op[f"replaced_value_{kind}"]
    is_missing = x.ne(x) if math.isnan(missing) else x.eq(missing)
    return ops.Select(is_missing, by_column(op, op[f"imputed_value_{kind}s"], x), x)


@imports("ArrayFeatureExtractor", domain=ML)
def array_feature_extractor(op: Op) -> Value:
    x, indices = op.inputs
    x = ops.reshape(x, (1, *x.shape)) if x.rank == 1 else x
    return op.apply("Gather", x, ops.reshape(indices, [indices.size]), axis=-1)


@imports("FeatureVectorizer", domain=ML)
def feature_vectorizer(op: Op) -> Value:
    """Each input is cut or padded to its width."""
    parts = []
    for x, width in zip(op.inputs, op["inputdimensions"], strict=True):
        rows, *others = x.shape if x.rank > 1 else (1, *x.shape)
        x = ops.reshape(ops.convert(x, F32), (rows, math.prod(others)))
        parts.append(ops.pad_axis(x, 1, 0, width - x.shape[1]))
    return ops.concat(parts, 1)


def _keys_for(op: Op, x: Item, keys: Array) -> tuple[Value, Array]:
    """The input and the keys as numbers of one type."""
    op.require(
        isinstance(x, Strings) == (keys.dtype == object), "its keys and its input differ in type"
    )
    if isinstance(x, Strings):
        return x.codes, op.scope.importer.vocabulary.encode(keys, {})
    assert isinstance(x, Value)
    return ops.convert(x, dtype_of(keys.dtype)), keys


def _positions(op: Op, x: Value, keys: Array) -> Value:
    """Each element's position among the keys, or their number. Of equal keys the last counts."""
    distinct, from_end = np.unique(keys[::-1], return_index=True)
    if not keys.size:
        return ops.full(x.shape, 0, I32)
    places, ordered = len(keys) - 1 - from_end, table(op, distinct, x.dtype)
    at: Value = ops.full(x.shape, 0, I32)
    for bit in reversed(range((len(distinct) - 1).bit_length())):  # a binary search
        at = ops.Select(ops.take(ordered, at + (1 << bit)) <= x, at + (1 << bit), at)
    found = ops.where(ops.take(ordered, at).eq(x), ops.take(table(op, places, I32), at), len(keys))
    return ops.where(x.ne(x), int(places[-1]), found) if np.isnan(distinct[-1]) else found


def _listed(op: Op, prefix: str, plural: str = "s") -> Array | None:
    """The one attribute of this prefix that is set, whatever its type."""
    for kind, dtype in _KINDS.items():
        if (name := f"{prefix}_{kind}{plural}") in op.attributes:
            return np.array(op[name], dtype).reshape(-1)
    tensor: Array | None = op.get(f"{prefix}_tensor")
    return tensor


def _required(op: Op, prefix: str) -> Array:
    if (found := _listed(op, prefix)) is None:
        raise op.invalid(f"it has no {prefix}")
    return found


def _mapped(op: Op, keys: Array, values: Array, default: Any) -> Item:
    op.require(len(keys) == len(values), "it needs a value for each key")
    at = _positions(op, *_keys_for(op, op.item(0), keys))
    choices = op.elements(np.array([*values, default], values.dtype))
    if isinstance(choices, Strings):
        return Strings(ops.take(choices.codes, at))
    return ops.take(choices, at)


@imports("LabelEncoder", domain=ML, since=2)
def label_encoder(op: Op) -> Item:
    values = _required(op, "values")
    names = {"i": "default_int64", "f": "default_float", "O": "default_string"}
    default = op.get(names[values.dtype.kind], _DEFAULTS[values.dtype.kind])
    if "default_tensor" in op.attributes:
        default = op["default_tensor"].item()
    return _mapped(op, _required(op, "keys"), values, default)


@imports("CategoryMapper", "LabelEncoder", domain=ML)
def category_mapper(op: Op) -> Item:
    """From strings to integers, or back."""
    texts = np.array(op.get("cats_strings") or op["classes_strings"], object)
    numbers = np.array(op.get("cats_int64s", range(len(texts))), np.int64)
    if isinstance(op.item(0), Strings):
        return _mapped(op, texts, numbers, op["default_int64"])
    return _mapped(op, numbers, texts, op["default_string"])


@imports("OneHotEncoder", domain=ML)
def one_hot_encoder(op: Op) -> Value:
    x, keys = _keys_for(op, op.item(0), _required(op, "cats"))
    shape = *x.shape, len(keys)
    hot = ops.broadcast_leading(x, shape).eq(ops.broadcast(table(op, keys, x.dtype), shape))
    result = ops.convert(hot, F32)
    if op["zeros"]:
        return result
    is_known = ops.reduce(ops.Or, hot, [x.rank])
    if isinstance(op.item(0), Strings):
        rows = ops.iota(x.shape, 0, I64) if x.rank else ops.scalar(0, I64)
        return op.checked(result, is_known, rows, "a string is none of its categories, in row")
    return op.checked(result, is_known, x, "a value must be one of its categories, but is")


@imports("DictVectorizer", domain=ML)
def dict_vectorizer(op: Op) -> Value:
    entries = op.item(0)
    if not isinstance(entries, Map) or not isinstance(entries.values, Value):
        raise op.unsupported("its input must be a map to numbers")
    texts: Sequence[str] | None = op.get("string_vocabulary")
    keys = np.array(texts, object) if texts else np.array(op["int64_vocabulary"], np.int64)
    at = _positions(op, *_keys_for(op, entries.keys, keys))
    return ops.reshape(scatter_last(at, entries.values, len(keys)), (1, len(keys)))


@imports("ZipMap", domain=ML)
def zip_map(op: Op) -> Item:
    x, labels = op.input(0), tuple(class_labels(op))
    op.require(x.shape[-1:] == (len(labels),), f"{x.type} has no column for each label")
    return Maps(labels, ops.reshape(x, (math.prod(x.shape[:-1]), len(labels))))
