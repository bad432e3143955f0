"""Matrix products of 60 seeded shapes, untuned, beside XLA and NumPy.

    python benchmarks/products.py [--seed 0] [--only FAMILY] [--rounds 3] [--json FILE]

The engines take turns, and a figure is the best round's median. The last rows are large products,
which are also set against the measured peak of multiply-adds. It fails if a shape is behind both
peers by more than 5%.
"""

import os

os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "20")  # or its threads spin in the others' turns

import argparse
import functools
import math
import statistics
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np

import recording
import tensorweld as tw
from checks import seconds
from tensorweld.diagnose.roofline import flop_peak
from tensorweld.runtime.host import available_cores

ALLOWED = 0.95
TURN_SECONDS = 0.02
ANY, FEW = (48, 800), (1, 24)
FAMILIES = {  # the ranges of the batch, M, K and N
    "square": [(1, 1), *[(64, 1100)] * 3],
    "few rows": [(1, 1), FEW, (256, 4096), (256, 4096)],
    "few columns": [(1, 1), (512, 16384), (64, 1024), FEW],
    "long sum": [(1, 1), (4, 200), (4096, 65536), (4, 200)],
    "short sum": [(1, 1), (256, 3000), (2, 32), (256, 3000)],
    "primes": [(1, 1), ANY, ANY, ANY],
    "batched": [(4, 256), (4, 160), (4, 160), (4, 160)],
    "left transposed": [(1, 1), ANY, (64, 3000), ANY],
    "right transposed": [(1, 1), (2, 800), (64, 3000), ANY],
    "both transposed": [(1, 1), ANY, ANY, ANY],
}
LARGE = [
    ("large", 1, 2048, 2048, 2048, "float32"),
    ("large", 1, 1024, 1024, 1024, "float32"),
    ("large", 1, 1024, 1024, 1024, "float16"),
]


def prime_from(n):
    return next(p for p in range(n, 2 * n) if all(p % q for q in range(2, math.isqrt(p) + 1)))


def cases(seed):
    rng = np.random.default_rng(seed)
    for family, ranges in FAMILIES.items():
        for dtype in 3 * ["float32", "float64"]:
            batch, m, k, n = (round(math.exp(rng.uniform(*np.log(x)))) for x in ranges)
            if family == "square":
                k = n = m
            elif family == "primes":
                m, k, n = map(prime_from, (m, k, n))
            yield family, batch, m, k, n, dtype


def multiply(family, a, b):
    left = a.mT if family in ("left transposed", "both transposed") else a
    return left @ (b.mT if family in ("right transposed", "both transposed") else b)


def measure(family, batch, m, k, n, dtype, rounds):
    rng, lead = np.random.default_rng(0), (batch,) * (batch > 1)
    left = (k, m) if family in ("left transposed", "both transposed") else (m, k)
    right = (n, k) if family in ("right transposed", "both transposed") else (k, n)
    arrays = [rng.standard_normal(lead + x, np.float32).astype(dtype) for x in (left, right)]
    on_device, product = [*map(jnp.asarray, arrays)], functools.partial(multiply, family)
    xla, ours = jax.jit(product), tw.jit(product)
    runs = {
        "xla": lambda: xla(*on_device).block_until_ready(),
        "numpy": lambda: product(*arrays),
        "tensorweld": lambda: ours(*on_device).block_until_ready(),
    }
    if dtype == "float16":  # NumPy has no BLAS for it
        del runs["numpy"]
    summed = np.promote_types(dtype, np.float32)  # The sum rounds k times, and the result once.
    tolerance = k * float(np.finfo(summed).eps) + 4 * math.sqrt(k) * float(np.finfo(dtype).eps)
    np.testing.assert_allclose(runs["tensorweld"](), runs["xla"](), rtol=0, atol=2 * tolerance)
    best = dict.fromkeys(runs, math.inf)
    for _ in range(rounds):
        for engine, run in runs.items():
            times, end = [], time.perf_counter() + TURN_SECONDS
            while len(times) < 3 or time.perf_counter() < end:
                times.append(seconds(run))
            best[engine] = min(best[engine], statistics.median(times[1:]))
    return {f"{engine}_ms": 1e3 * x for engine, x in best.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", choices=[*FAMILIES, "large"], action="append")
    parser.add_argument("--rounds", type=int, default=3)
    recording.add_option(parser)
    args, rows = parser.parse_args(), {}
    jax.config.update("jax_enable_x64", True)
    for case in [*cases(args.seed), *LARGE]:
        family, batch, m, k, n, dtype = case
        if args.only and family not in args.only:
            continue
        row = measure(*case, args.rounds)
        ours, flops = row["tensorweld_ms"], 2 * batch * m * k * n
        peers = [row[name] / ours for name in ("xla_ms", "numpy_ms") if name in row]
        row |= {"family": family, "over_better": min(peers), "over_worse": max(peers)}
        if family == "large":
            row["of_peak"] = flops / ours * 1e3 / flop_peak(32, available_cores())
        name = f"{dtype} {f'{batch} x ' * (batch > 1)}{m} x {k} x {n}"
        rows[f"{family}, {name}"] = row
        ratios = "  ".join(f"{ratio:5.2f}x" for ratio in peers)
        print(f"{family:17}{name:32}{ours:9.3f} ms {flops / ours / 1e6:5.0f} GFLOP/s  {ratios}")
    recording.save(args.json, recording.installed("jax", "numpy"), rows)
    return int(any(row["over_worse"] < ALLOWED for row in rows.values()))


if __name__ == "__main__":
    sys.exit(main())
