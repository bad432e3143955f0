"""Memory: what an update in a loop costs, attention's scratch, and temporaries beside XLA's.

python benchmarks/memory.py [--threads 2] [--json OUT] [workload ...]
"""

import argparse
import statistics
import time

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import recording
import tensorweld as tw
from workloads import WORKLOADS

_COUNTED_FROM_BYTES = 1 << 20
_TRIPS = 200_000


def _compiled(function, arguments, **options):
    text = jax.jit(function, keep_unused=True).lower(*arguments).as_text()
    return tw.compile(tw.parse(text), **options)


def _xla_temp_bytes(function, arguments):
    return jax.jit(function).lower(*arguments).compile().memory_analysis().temp_size_in_bytes


def _megabytes(ours, theirs):
    return {"tensorweld_mb": ours / 1e6, "xla_mb": theirs / 1e6}


def row_updates(threads):
    """Both buffers have the same rows touched, so that caches favour neither."""

    def update(buffer, trips):
        def trip(i, x):
            return x.at[i % 500].set(x[i % 500] * 0.5 + x[(i + 7) % 500] * 0.5)

        return lax.fori_loop(0, trips, trip, buffer)

    print("A loop that updates one row of 256 floats in a donated buffer")
    costs = []
    for rows in (4_000, 40_000):
        arguments = np.ones((rows, 256), np.float32), np.int32(_TRIPS)
        executable, seconds = _compiled(update, arguments, donate=0, threads=threads), []
        for _ in range(9):
            start = time.thread_time()
            executable(*arguments)
            seconds.append(time.thread_time() - start)
        costs.append(min(seconds) / _TRIPS * 1e9)
        print(f"  {rows:6,} rows: {costs[-1]:6.1f} ns a trip, {executable.stats.copies} copies")
    print(f"  ten times the rows cost {costs[1] / costs[0]:.2f} times as much\n")
    return costs


def attention(threads):
    def causal(q, k, v):
        scores = jnp.einsum("hqd,hkd->hqk", q, k) * q.shape[-1] ** -0.5
        visible = jnp.tril(jnp.ones(scores.shape[1:], bool))
        return jax.nn.softmax(jnp.where(visible, scores, -jnp.inf)) @ v

    print("Causal attention, 8 heads of 64: temporary bytes")
    print(f"  {'tokens':>6} {'kernels':>8} {'tensorweld':>12} {'XLA':>14}")
    sizes, rows = [], {}
    for tokens in (1024, 2048, 4096, 8192):
        arguments = [jax.ShapeDtypeStruct((8, tokens, 64), np.float32)] * 3
        stats = _compiled(causal, arguments, threads=threads).stats
        sizes.append(stats.temp_bytes)
        theirs = _xla_temp_bytes(causal, arguments)
        print(f"  {tokens:6} {stats.kernels:8} {stats.temp_bytes:12,} {theirs:14,}")
        rows[f"Causal attention, {tokens:,} tokens"] = _megabytes(stats.temp_bytes, theirs)
    print(f"  eight times the tokens take {sizes[-1] / sizes[0]:.2f} times as much\n")
    return rows


def workloads(names, threads):
    print(f"{'Temporary bytes':20} {'tensorweld':>13} {'XLA':>13} {'ratio':>7}")
    ratios, small, summary = [], [], {}
    for name in names:
        function, arguments = WORKLOADS[name]()
        ours = _compiled(function, arguments, threads=threads).stats.temp_bytes
        theirs = _xla_temp_bytes(function, arguments)
        is_counted = theirs > _COUNTED_FROM_BYTES
        if is_counted:
            ratios.append(max(ours, 1) / theirs)
        else:
            small.append(ours / 1e6)
        print(f"  {name:18} {ours:13,} {theirs:13,}", f"{ratios[-1]:7.3f}" if is_counted else "")
    if ratios:
        mean = statistics.geometric_mean(ratios)
        print(f"  geometric mean of the {len(ratios)} where XLA needs over 1 MiB: {mean:.3f}")
        summary = {"count": len(ratios), "geomean": mean, "worst": max(ratios)}
    return summary | ({"most_of_the_rest_mb": max(small)} if small else {})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="workload", help="by default, everything")
    parser.add_argument("--threads", type=int, help="each has scratch of its own")
    recording.add_option(parser)
    options = parser.parse_args()
    if unknown := set(options.names) - WORKLOADS.keys():
        parser.error(f"there is no workload {min(unknown)}, only {', '.join(WORKLOADS)}")
    jax.config.update("jax_enable_x64", True)
    rows, summary = {}, {}
    if not options.names:
        summary["ns_a_trip"] = row_updates(options.threads)
        rows = attention(options.threads)
    summary |= workloads(options.names or WORKLOADS, options.threads)
    recording.save(options.json, recording.installed("jax"), rows, **summary)


if __name__ == "__main__":
    main()
