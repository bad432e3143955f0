#!/usr/bin/env python3
"""Run the StableHLO conformance cases; the last line is the score.

usage: run.py [--target cpu|reference|opencl|cuda|hip] [--match REGEX] [--every N]
              [--stand-in] [CASES.jsonl.xz]
"""

import argparse
import base64
import contextlib
import json
import lzma
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

Case = dict[str, Any]
Engine = Callable[[str, list[np.ndarray]], Sequence[np.ndarray]]

ULPS = 4
# Ops whose summation order is the implementation's choice.
ACCUMULATES = re.compile(
    r"stablehlo\.(dot_general|reduce\b|reduce_window|convolution|fft|triangular_solve)"
)


def unpack(spec: dict[str, Any]) -> np.ndarray:
    dtype = np.dtype(getattr(ml_dtypes, spec["dtype"], spec["dtype"]))
    return np.frombuffer(base64.b64decode(spec["data"]), dtype).reshape(spec["shape"]).copy()


def load(path: Path) -> Iterator[Case]:
    with lzma.open(path, "rt") as lines:
        yield from map(json.loads, lines)


def agrees(actual: np.ndarray, expected: np.ndarray, check: str, accumulates: bool) -> bool:
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    if "float" not in expected.dtype.name and expected.dtype.kind != "c":
        return bool(np.array_equal(actual, expected))
    info = ml_dtypes.finfo(expected.dtype)
    wide = np.complex128 if expected.dtype.kind == "c" else np.float64
    a, e = actual.astype(wide), expected.astype(wide)
    rtol = 0.0 if check == "eq" else ULPS * float(info.eps)
    atol = {"eq": 0.0, "close": float(info.tiny), "almost_eq": 1e-3}[check]
    if accumulates:
        atol += rtol * np.abs(e[np.isfinite(e)]).max(initial=0.0)
    return bool(np.isclose(a, e, rtol=rtol, atol=atol, equal_nan=True).all())


def fault(case: Case, engine: Engine) -> str | None:
    """What is wrong with the engine's answer, or None."""
    try:
        results = engine(case["module"], [unpack(spec) for spec in case["inputs"]])
    except Exception as error:
        return f"refused: {type(error).__name__}: {error}".splitlines()[0][:160]
    accumulates = bool(ACCUMULATES.search(case["module"]))
    right = len(results) == len(case["expected"]) and all(
        agrees(np.asarray(result), unpack(spec), check, accumulates)
        for result, spec, check in zip(results, case["expected"], case["checks"])
    )
    return None if right else "wrong result"


def tensorweld_engine(name: str) -> Engine:
    import tensorweld

    target = {"native": "cpu"}.get(name, name)
    return lambda module, inputs: tensorweld.compile(tensorweld.parse(module), target=target)(
        *inputs
    )


def _stand_in(target: str) -> contextlib.AbstractContextManager[object]:
    sys.path.append(str(Path(__file__).parents[1]))
    from support.stand_in.libraries import stand_in

    return stand_in(target)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "cases", nargs="?", type=Path, default=Path(__file__).with_name("stablehlo.jsonl.xz")
    )
    parser.add_argument("--engine", "--target", default="native")
    parser.add_argument("--match", default="")
    parser.add_argument("--every", type=int, default=1)
    parser.add_argument("--stand-in", action="store_true", help="run cuda or hip with no GPU")
    options = parser.parse_args()
    engine = tensorweld_engine(options.engine)
    cases = [c for c in load(options.cases) if re.search(options.match, c["name"])][
        :: options.every
    ]
    failed = 0
    for case in cases:
        with _stand_in(options.engine) if options.stand_in else contextlib.nullcontext():
            problem = fault(case, engine)
        if problem:
            failed += 1
            print(f"{case['name']}: {problem}", flush=True)
    print(f"{len(cases) - failed} passed, {failed} failed")
    return 1 if failed or not cases else 0


if __name__ == "__main__":
    sys.exit(main())
