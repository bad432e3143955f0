"""Results under many threads, and resident memory over many calls and many compiles.

python benchmarks/endurance.py [--calls 10000] [--cycles 1000] [threads calls cycles idle]
"""

import argparse
import gc
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import tensorweld as tw

_THREADS = 8
_WARM_UP_CYCLES = 20


def _resident_mb():
    gc.collect()
    with open("/proc/self/statm") as statm:
        return int(statm.read().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def _layer(x, w):
    """A loop, an arena and a threaded kernel. On small whole numbers it is exact."""
    return lax.fori_loop(0, 2, lambda _, h: jnp.roll(h @ w % 7, 1, 0), x)


def _layer_arguments(seed):
    generator = np.random.default_rng(seed)
    return [generator.integers(0, 7, (n, 64)).astype(np.float32) for n in (256, 64)]


def _ways_to_call():
    executable = tw.compile(tw.parse(jax.jit(_layer).lower(*_layer_arguments(0)).as_text()))
    return {"compile": lambda *xs: executable(*xs)[0], "jit": tw.jit(_layer)}


def threads(options):
    for name, function in _ways_to_call().items():

        def wrong_results(seed, function=function):
            x, w = _layer_arguments(seed)
            expected = np.roll(np.roll(x @ w % 7, 1, 0) @ w % 7, 1, 0)
            return sum(not np.array_equal(function(x, w), expected) for _ in range(options.calls))

        with ThreadPoolExecutor(_THREADS) as pool:
            wrong = sum(pool.map(wrong_results, range(_THREADS)))
        print(f"{name}: {_THREADS} threads, {options.calls:,} calls each: {wrong} wrong results")


def calls(options):
    arguments = _layer_arguments(0)
    for name, function in _ways_to_call().items():
        sizes = []
        for count in (options.calls // 10, options.calls * 10):
            for _ in range(count):
                jax.block_until_ready(function(*arguments))
            sizes.append(_resident_mb())
        print(f"{name}: {count:,} calls: memory grew by {sizes[1] - sizes[0]:.1f} MB")


def cycles(options):
    def compiled(function, x):
        return tw.compile(tw.parse(text.replace("1000x", f"{len(x)}x")))(x)

    def softmax(x):
        return jax.nn.softmax(x * 0.5, axis=0)

    def jitted(function, x):
        result = tw.jit(lambda x: function(x))(x)
        jax.clear_caches()  # JAX keeps a few thousand traces of its own
        return result

    text = jax.jit(softmax).lower(np.ones((1000, 3), np.float32)).as_text()
    for name, run in {"compile": compiled, "jit": jitted}.items():
        for cycle in range(_WARM_UP_CYCLES + options.cycles):
            if cycle == _WARM_UP_CYCLES:
                before = _resident_mb()
            np.testing.assert_allclose(
                np.sum(run(softmax, np.ones((100 + cycle, 3), np.float32))), 3, rtol=1e-4
            )
        grown = _resident_mb() - before
        print(f"{name}: {options.cycles:,} distinct programs: memory grew by {grown:.1f} MB")


def idle(options):
    _ways_to_call()["compile"](*_layer_arguments(0))
    start = time.process_time()
    time.sleep(2)
    print(f"idle for 2 s after a call: {1e3 * (time.process_time() - start):.1f} ms of CPU time")


def main():
    parts = {part.__name__: part for part in (threads, calls, cycles, idle)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--calls", type=int, default=10_000)
    parser.add_argument("--cycles", type=int, default=1000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TENSORWELD_CACHE_DIR"] = cache
        for name in options.parts:
            parts[name](options)


if __name__ == "__main__":
    main()
