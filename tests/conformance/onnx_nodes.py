"""Runs the node tests of the onnx package, and counts the right, the refused and the wrong.

    python tests/conformance/onnx_nodes.py [NAME_PATTERN ...] [--op Gather] [--target reference]

A case is refused only by an `UnsupportedError`. Any other error counts as wrong. With `--dynamic`,
every dimension of every input is declared dynamic, and the padding is poisoned.
"""

import argparse
import os
import pickle
import re
import sys
import time
import traceback
import warnings
from collections import Counter
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import onnx
import platformdirs
from onnx import numpy_helper

import tensorweld as tw
from tensorweld.compiler import executable

SPARE_BYTES = 1 << 20
"""With every axis dynamic, the usual limit would have most of the time go to writing poison."""

RANDOM_OPS = {"Bernoulli", "Multinomial"} | {
    f"Random{kind}{like}" for kind in ("Normal", "Uniform") for like in ("", "Like")
}


class Case(NamedTuple):
    name: str
    ops: frozenset
    model: bytes
    data_sets: list
    rtol: float
    atol: float


def cases(folder=None):
    """onnx computes its cases when they are asked for, which takes seconds, so they are kept."""
    folder = Path(folder or platformdirs.user_cache_dir("tensorweld-tests"))
    path = folder / f"onnx-{onnx.__version__}-numpy-{np.__version__}.pickle"
    if not path.exists():
        from onnx.backend.test.loader import load_model_tests

        with warnings.catch_warnings(action="ignore"):
            built = [tuple(_plain(case)) for case in load_model_tests(kind="node")]
        folder.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}")
        partial.write_bytes(pickle.dumps(built))
        partial.replace(path)
    return [Case(*fields) for fields in pickle.loads(path.read_bytes())]


def _plain(case):
    ops = frozenset(node.op_type for node in case.model.graph.node)
    data = [[list(map(_array, part)) for part in data_set] for data_set in case.data_sets]
    return Case(case.name, ops, case.model.SerializeToString(), data, case.rtol, case.atol)


def _array(value):
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    if isinstance(value, list):
        return list(map(_array, value))
    return None if value is None else np.asarray(value)


def compare(got, expected, rtol, atol):
    """With the tolerances of onnx's own runner; integers must be equal."""
    if expected is None or isinstance(expected, list):
        assert type(got) is type(expected), f"a {type(got)} for a {type(expected)}"
        for pair in zip(got or (), expected or (), strict=True):
            compare(*pair, rtol, atol)
        return
    types = [(x.dtype, x.shape) for x in (got, expected)]
    assert types[0] == types[1], f"{types[0]} for {types[1]}"
    if "float" not in expected.dtype.name and expected.dtype.kind != "c":
        assert got.tolist() == expected.tolist(), f"{got} for {expected}"
        return
    rtol = max(rtol, 2**-6) if expected.dtype.name == "bfloat16" else rtol
    wide = np.complex128 if expected.dtype.kind == "c" else np.float64
    np.testing.assert_allclose(got.astype(wide), expected.astype(wide), rtol, atol)


def _run_dynamic(case, target, notes):
    model = onnx.load_from_string(case.model)
    for given in model.graph.input:
        for dim in given.type.tensor_type.shape.dim:
            dim.Clear()
    with mock.patch.object(executable, "spare_bytes", lambda _: SPARE_BYTES):
        compiled = tw.compile(tw.parse(model), target, checked=target == "cpu")
    results = [(compiled(*inputs), outputs) for inputs, outputs in case.data_sets]
    notes += compiled._latest.convention.notes
    return results


def outcome(case, target="cpu", notes=None):
    """right, refused, wrong, or random for a draw that differs; and the error, if there is one.

    Given a list of `notes`, it runs with dynamic dimensions, and adds why any was specialized.
    """
    try:
        if notes is None:
            prepared = tw.onnx.backend.prepare(case.model, target=target)
            results = [(prepared.run(inputs), outputs) for inputs, outputs in case.data_sets]
        else:
            results = _run_dynamic(case, target, notes)
    except tw.UnsupportedError as error:
        return "refused", error
    except Exception as error:
        return "wrong", error
    try:
        for got, expected in results:
            compare(list(got), expected, case.rtol, case.atol)
    except (AssertionError, ValueError) as error:
        return "random" if _is_random(case) else "wrong", error
    return "right", None


def _is_random(case):
    trains = "Dropout" in case.ops and "training" in case.name and "zero_ratio" not in case.name
    return trains or not RANDOM_OPS.isdisjoint(case.ops)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", help="regular expressions for the cases' names")
    parser.add_argument("--op", action="append", default=[], help="cases of this one op alone")
    parser.add_argument("--skip", help="a regular expression for names to leave out")
    parser.add_argument("--target", default="cpu", help="reference, cpu, opencl, ...")
    parser.add_argument("--dynamic", action="store_true", help="open every input dimension")
    parser.add_argument("--step", type=int, default=1, help="take only every nth case")
    parser.add_argument("--cache", help="the folder that keeps the built cases")
    parser.add_argument("--quiet", "-q", action="store_true", help="do not list the refused")
    parser.add_argument("--verbose", "-v", action="store_true", help="whole errors and tracebacks")
    options = parser.parse_args()
    wanted = {op for listed in options.op for op in listed.split(",")}
    counts, exact, start = Counter(), 0, time.perf_counter()
    for case in cases(options.cache)[:: options.step]:
        is_named = any(re.search(pattern, case.name) for pattern in options.patterns)
        is_chosen = is_named or case.ops <= wanted or not (options.patterns or wanted)
        if not is_chosen or (options.skip and re.search(options.skip, case.name)):
            continue
        notes = [] if options.dynamic else None
        verdict, error = outcome(case, options.target, notes)
        exact += bool(notes)
        if notes and not options.quiet:
            print(f"{'exact':8}{case.name}: {'; '.join(notes)}", flush=True)
        counts[verdict] += 1
        if error and not (options.quiet and verdict != "wrong"):
            summary = " ".join(f"{type(error).__name__}: {error}".split())[:240]
            print(f"{verdict:8}{case.name}: {summary}", flush=True)
            if options.verbose and verdict == "wrong":
                traceback.print_exception(error, file=sys.stdout)
    totals = ", ".join(f"{counts[kind]} {kind}" for kind in ("right", "refused", "random", "wrong"))
    print(
        f"{totals}, of {counts.total()} on {options.target}, in {time.perf_counter() - start:.0f} s"
    )
    if options.dynamic:
        print(f"{exact} needed an exact size")
    return bool(counts["wrong"])


if __name__ == "__main__":
    sys.exit(main())
