"""Looks for cliffs: JAX's public functions beside XLA, at two sizes, with the worst ratios first.

A case is a function, a transformation and an element type. By default each function gets one of
its cases, drawn by --seed. A pattern such as 'numpy.cum*/grad/*' runs every case that it matches.
"""

import argparse
import fnmatch
import inspect
import itertools
import math
import os
import random
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

os.environ["JAX_PLATFORMS"] = "cpu"

import jax
import jax.numpy as jnp
import numpy as np

import recording
import tensorweld as tw
from sweep_functions import DENSE, FUNCTIONS, SINGLE_PRECISION, operand

TRANSFORMATIONS = "plain", "grad", "vmap", "scan"
TYPES = {"f32": jnp.float32, "f64": jnp.float64, "bf16": jnp.bfloat16, "f16": jnp.float16}
TOLERANCES = {"f32": 1e-4, "f64": 1e-9, "bf16": 3e-2, "f16": 4e-3}
SIZES = 30_000, 300_000
BATCH = 6
UNSTABLY_SORTED = "median", "quantile", "percentile", "approx_max_k"
NOTICEABLE_MS = 0.2
"""Below this, the cost of a call and the noise of the clock decide a ratio."""
GROWTH_SLACK = 2
"""A quadratic case grows 10 times faster than a linear one. Caches explain up to this much."""


def is_float(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.inexact)


def gradient(function: Callable[..., Any]) -> Callable[..., Any]:
    def loss(*args: Any) -> Any:
        results = filter(is_float, jax.tree.leaves(function(*args)))
        return sum(((x + 1) * x.conj()).real.astype(jnp.result_type(float)).sum() for x in results)

    def call(*args: Any) -> Any:
        floats = [at for at, x in enumerate(args) if is_float(x)]
        if not floats:
            raise TypeError("there is nothing to differentiate")
        return jax.grad(loss, floats)(*args)

    return call


def scanned(function: Callable[..., Any]) -> Callable[..., Any]:
    """Each trip's operands depend on the result before it, so the loop cannot be batched."""

    def call(*args: Any) -> Any:
        def trip(at: Any, _: None) -> Any:
            result = function(*(x[at] for x in args))
            first = jax.tree.leaves(result)[0].ravel()[0].real.astype(jnp.float32)
            return (at + 1 + (first == 0.123456)) % BATCH, result

        return jax.lax.scan(trip, 0, length=BATCH)[1]

    return call


def program(case: str, size: int) -> tuple[Callable[..., Any], list[np.ndarray]]:
    name, transformation, element = case.split("/")
    function, rng = FUNCTIONS[name], np.random.default_rng(0)
    parameters = inspect.signature(function).parameters.values()
    names = [x.name for x in parameters if x.kind is x.POSITIONAL_OR_KEYWORD]
    if transformation in ("vmap", "scan"):
        args = [np.stack([operand(x, size // BATCH, rng) for _ in range(BATCH)]) for x in names]
    else:
        args = [np.asarray(operand(x, size, rng)) for x in names]
    wrap = {"grad": gradient, "vmap": jax.vmap, "scan": scanned}.get(transformation, lambda f: f)
    return wrap(function), [x.astype(TYPES[element]) if is_float(x) else x for x in args]


def milliseconds(calls: list[Callable[[], Any]], clock: Callable[[], float]) -> list[float]:
    """The least time of each, from alternating rounds."""
    best = [math.inf] * len(calls)
    for _, (at, call) in itertools.product(range(2), enumerate(calls)):
        end = clock() + 0.012
        while (start := clock()) < end and best[at] > 0:
            jax.block_until_ready(call())
            best[at] = min(best[at], clock() - start)
        if min(best) > 0.1 and max(best) < math.inf:
            break
    return [1e3 * seconds for seconds in best]


def error(got: Any, wanted: Any) -> float:
    """Relative to the largest finite value of each result. A misplaced NaN is infinitely wrong."""
    worst = 0.0
    for x, y in zip(*(jax.tree.leaves(side) for side in (got, wanted)), strict=True):
        x, y = (np.asarray(z).astype(complex if np.iscomplexobj(z) else float) for z in (x, y))
        same = (x == y) | (np.isnan(x) & np.isnan(y))
        if not same.all():
            scale = np.abs(y[np.isfinite(y)]).max(initial=1e-30)
            worst = max(worst, np.nan_to_num(np.abs(x - y)[~same].max() / scale, nan=np.inf))
    return worst


def over_ties(gradient: Callable[..., Any]) -> Callable[..., Any]:
    """Adds up the gradients of equal elements, since which of them gets one is unspecified."""

    def call(x: Any) -> Any:
        (each,), values = gradient(x), x.ravel()
        ranks = jnp.searchsorted(jnp.sort(values), values)
        return jnp.zeros(x.size).at[ranks].add(each.ravel().astype(float))

    return call


def is_right(case: str, function: Any, args: list[Any], got: Any, peer: Any) -> bool:
    """Where the two differ, ours must be about as near to the result in f64 as XLA's.

    XLA is then told to round 16-bit floats after each op, as the specification does.
    """
    name, transformation, element = case.split("/")
    tolerance = max(TOLERANCES[element], TOLERANCES["f32"] * (name in SINGLE_PRECISION))
    if error(got, peer) <= tolerance:
        return True
    if transformation == "grad" and any(word in name for word in UNSTABLY_SORTED):
        function, got = over_ties(function), over_ties(lambda *_, got=got: got)(*args)
    peer = jax.jit(function, compiler_options={"xla_allow_excess_precision": False})(*args)
    with jax.enable_x64():
        exact = jax.jit(function)(*[np.asarray(x, float) if is_float(x) else x for x in args])
    return error(got, exact) <= 2 * error(peer, exact) + tolerance


def through_enable(function: Callable[..., Any], args: list[Any]) -> Callable[..., Any]:
    with tw.enable(programs="all"):
        return jax.jit(lambda *args: function(*args)).lower(*args).compile()


def measure(
    case: str, sizes: list[int], clock: Callable[[], float], enables: bool
) -> dict[str, Any] | None:
    """None if JAX itself has no such case, as for the gradient of an integer."""
    row: dict[str, Any] = {"case": case, "xla": [], "tensorweld": [], "right": True}
    for size in sizes:
        function, args = program(case, size)
        args = jax.device_put(args)
        theirs = jax.jit(function)
        try:
            wanted = theirs(*args)
        except (TypeError, ValueError, NotImplementedError, AssertionError):
            return None
        start = time.process_time()
        ours = through_enable(function, args) if enables else tw.jit(function)
        got = ours(*args)
        row["compile"] = time.process_time() - start
        row["right"] &= bool(is_right(case, function, args, got, wanted))
        times = milliseconds([lambda f=f, args=args: f(*args) for f in (theirs, ours)], clock)
        for engine, spent in zip(("xla", "tensorweld"), times):
            row[engine].append(spent)
    return row


def speed_up(row: dict[str, Any]) -> float:
    """The least among the sizes that take noticeable time, or else that of the largest size."""
    pairs = list(zip(row["xla"], row["tensorweld"]))
    return min(x / y for x, y in [p for p in pairs if p[1] > NOTICEABLE_MS] or pairs[-1:])


def is_slow(row: dict[str, Any]) -> bool:
    return speed_up(row) < 0.8 and row["tensorweld"][-1] > NOTICEABLE_MS


def grows_faster(row: dict[str, Any]) -> bool:
    """Than XLA's time, and than the size: a case that XLA starts slowly on may still be linear."""
    theirs, ours = (row[x][-1] / row[x][0] for x in ("xla", "tensorweld"))
    return ours > GROWTH_SLACK * max(theirs, 10) and row["tensorweld"][-1] > NOTICEABLE_MS


def choices(patterns: list[str], seed: int) -> Iterator[list[str]]:
    """Lists of cases, of which the first that JAX has is measured."""
    for name in FUNCTIONS:
        cases = ["/".join(x) for x in itertools.product([name], TRANSFORMATIONS, TYPES)]
        if patterns:
            yield from ([x] for x in cases if any(fnmatch.fnmatch(x, p) for p in patterns))
        else:
            random.Random(name).shuffle(cases)
            yield cases[seed % len(cases) :] + cases[: seed % len(cases)]


def line(row: dict[str, Any]) -> str:
    times = "  ".join(f"{x:9.3f} {y:9.3f}" for x, y in zip(row["xla"], row["tensorweld"]))
    notes = {"WRONG": not row["right"], "grows faster": grows_faster(row), "dense": row["dense"]}
    marks = ", ".join(note for note, holds in notes.items() if holds)
    return f"{speed_up(row):7.2f}x  {row['case']:52} {times}  {row['compile']:5.1f} s  {marks}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--sizes", type=int, nargs="+", default=SIZES)
    parser.add_argument("--cpu-time", action="store_true", help="for one core of a busy machine")
    parser.add_argument("--enable", action="store_true", help="jax.jit under tw.enable, not tw.jit")
    recording.add_option(parser)
    options = parser.parse_args()
    clock = time.process_time if options.cpu_time else time.perf_counter
    warnings.simplefilter("ignore")
    rows = []
    for cases in choices(options.patterns, options.seed):
        for case in cases:
            with jax.enable_x64(case.endswith("f64")):
                row = measure(case, options.sizes, clock, options.enable)
            if row:
                rows.append(row | {"dense": case.partition("/")[0] in DENSE})
                print(line(rows[-1]), file=sys.stderr, flush=True)
                break
    rows.sort(key=speed_up)
    print(f"Speed-up, case, then ms under XLA and tensorweld at each of {options.sizes}, compile")
    print(*map(line, rows), sep="\n")
    by_case = {
        row["case"]: row | {"speedup": speed_up(row), "grows_faster": grows_faster(row)}
        for row in rows
    }
    cliffs = [x for x in rows if not x["dense"] and (is_slow(x) or grows_faster(x))]
    recording.save(options.json, recording.installed("jax"), by_case, sizes=options.sizes)
    return int(any(cliffs) or not all(x["right"] for x in rows))


if __name__ == "__main__":
    sys.exit(main())
