"""The tree ensembles of `ai.onnx.ml`."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorweld.frontends.onnx import forests
from tensorweld.frontends.onnx.forests import Splits
from tensorweld.frontends.onnx.items import Item
from tensorweld.frontends.onnx.op import Op
from tensorweld.frontends.onnx.scores import (
    ML,
    by_column,
    class_labels,
    labelled,
    rows_of,
    table,
    transformed,
    two_sided,
)
from tensorweld.frontends.onnx.table import imports
from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.types import F32, Array

_MODES = [f"BRANCH_{name}" for name in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ")]
_AGGREGATES = "AVERAGE", "SUM", "MIN", "MAX"
_TRANSFORMS = "NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"


class _Ensemble(NamedTuple):
    splits: Splits
    roots: Array
    leaves: Array
    """With `targets` and `weights`, what each leaf gives to which column."""
    targets: Array
    weights: Array
    members: Sequence[Array] = ()


def _numbers(op: Op, name: str, dtype: Any = np.int64) -> Array:
    """Millions of them, perhaps, so they are not made a tuple first."""
    given = op.attributes.get(name)
    if given is None or given.HasField("t"):
        found = op.get(f"{name}_as_tensor" if given is None else name, ())
        return np.array(found, dtype).reshape(-1)
    return np.array(given.ints or given.floats, dtype)


def _splits(op: Op, modes: Array, thresholds: str, if_true: Array, if_false: Array) -> Splits:
    tracks = _numbers(op, "nodes_missing_value_tracks_true", bool)
    fields = _numbers(op, "nodes_featureids"), modes, _numbers(op, thresholds, np.float64)
    splits = Splits(
        *fields, if_true, if_false, tracks if tracks.size else np.zeros(len(modes), bool)
    )
    op.require(len({*map(len, splits)}) == 1, "its lists of nodes differ in length")
    return splits


def _by_ids(op: Op, prefix: str) -> _Ensemble:
    """Before opset 5 a node is known by its tree and its number, and leaves are nodes."""
    trees, numbers = _numbers(op, "nodes_treeids"), _numbers(op, "nodes_nodeids")
    codes = {name.encode(): at for at, name in enumerate(_MODES)} | {b"LEAF": -1}
    modes = np.fromiter(map(codes.__getitem__, op.attributes["nodes_modes"].strings), np.int64)
    is_inner, ids = modes >= 0, trees << 32 | numbers
    order = np.argsort(ids, kind="stable")
    children = np.where(is_inner, np.cumsum(is_inner) - 1, ~np.arange(len(ids)))

    def find(trees: Array, numbers: Array, matters: Any = True) -> Array:
        wanted = trees << 32 | numbers
        at: Array = order[np.minimum(np.searchsorted(ids, wanted, sorter=order), len(ids) - 1)]
        for lost in np.flatnonzero((ids[at] != wanted) & matters)[:1]:
            raise op.invalid(f"tree {trees[lost]} has no node {numbers[lost]}")
        return at

    sides = (find(trees, _numbers(op, f"nodes_{x}nodeids"), is_inner) for x in ("true", "false"))
    splits = _splits(op, modes, "nodes_values", *(children[at] for at in sides))
    return _Ensemble(
        Splits(*(x[is_inner] for x in splits)),
        children[np.unique(trees, return_index=True)[1]],
        find(_numbers(op, f"{prefix}_treeids"), _numbers(op, f"{prefix}_nodeids")),
        _numbers(op, f"{prefix}_ids"),
        _numbers(op, f"{prefix}_weights", np.float64),
    )


def _scores(op: Op, x: Value, ensemble: _Ensemble, count: int, how: str = "SUM") -> Value:
    splits, roots, leaves, targets, weights, members = ensemble
    op.require(how in _AGGREGATES, f"no aggregate_function is {how!r}")
    op.require(np.all((targets >= 0) & (targets < count)), f"a leaf's target is not among {count}")
    features = int(splits.feature.min(initial=0)), int(splits.feature.max(initial=0))
    op.require(features[0] >= 0 and features[1] < x.shape[1], f"{x.type} lacks a feature it reads")
    layout = forests.lay_out(forests.without_sets(splits, members), roots, x.dtype)
    monoid, gather, neutral = {
        "MIN": (ops.Min, np.minimum, np.inf),
        "MAX": (ops.Max, np.maximum, -np.inf),
    }.get(how, (ops.Add, np.add, 0.0))
    values = np.full((max(leaves.max(initial=0), layout.leaves.max()) + 1, count), neutral)
    gather.at(values, (leaves, targets), weights)
    reached = forests.leaf_values(x, layout, values, functools.partial(table, op))
    total = ops.reduce(monoid, reached, [0])
    if monoid is not ops.Add:
        return ops.where(total.eq(neutral), 0, total)
    return total / len(roots) if how == "AVERAGE" else total


def _with_base(op: Op, scores: Value) -> Value:
    base = _numbers(op, "base_values", np.float64)[: scores.shape[1]]
    return scores + by_column(op, base.tolist(), scores) if base.size else scores


@imports("TreeEnsembleRegressor", domain=ML)
def regressor(op: Op) -> Value:
    ensemble = _by_ids(op, "target")
    scores = _scores(op, rows_of(op), ensemble, op["n_targets"], op["aggregate_function"])
    return ops.convert(transformed(op, _with_base(op, scores)), F32)


@imports("TreeEnsembleClassifier", domain=ML)
def classifier(op: Op) -> list[Item]:
    """Of two classes, the leaves may score one: as a probability, or else as a margin."""
    ensemble, count = _by_ids(op, "class"), len(class_labels(op))
    if is_binary := count == 2 and np.unique(ensemble.targets).size == 1:
        ensemble = ensemble._replace(targets=ensemble.targets * 0)
    scores = _with_base(op, _scores(op, rows_of(op), ensemble, count - is_binary))
    if is_binary:
        scores = two_sided(scores, op["post_transform"] == "NONE" and ensemble.weights.min() >= 0)
    best = ops.arg_extreme(ops.Max, scores, 1)
    return [labelled(op, best), ops.convert(transformed(op, scores), F32)]


@imports("TreeEnsemble", domain=ML)
def tree_ensemble(op: Op) -> Value:
    sides = (
        np.where(_numbers(op, f"nodes_{x}leafs"), ~(at := _numbers(op, f"nodes_{x}nodeids")), at)
        for x in ("true", "false")
    )
    splits = _splits(op, _numbers(op, "nodes_modes"), "nodes_splits", *sides)
    members, targets = _numbers(op, "membership_values", np.float64), _numbers(op, "leaf_targetids")
    sets = [x[~np.isnan(x)] for x in np.split(members, np.flatnonzero(np.isnan(members)))]
    op.require(np.sum(splits.mode == forests.MEMBER) <= len(sets), "a node lacks its members")
    roots, weights = _numbers(op, "tree_roots"), _numbers(op, "leaf_weights", np.float64)
    ensemble = _Ensemble(splits, roots, np.arange(len(targets)), targets, weights, sets)
    how = _AGGREGATES[op["aggregate_function"]]
    scores = _scores(op, rows_of(op), ensemble, op["n_targets"], how)
    return ops.convert(
        transformed(op, scores, _TRANSFORMS[op["post_transform"]]), op.input(0).dtype
    )
