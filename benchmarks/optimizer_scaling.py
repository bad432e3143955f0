"""How the time of `optimize` grows with the size of a program.

    python benchmarks/optimizer_scaling.py [--shape NAME] [--json OUT]

Each kind of program is optimized at 2,000 and at 20,000 ops. The time is the processor's, from a
parsed module to the text of the result. The exit status is 1 if the larger takes over 12 times as
long as the smaller, or over 10 seconds.
"""

import argparse
import gc
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np

import recording
import tensorweld as tw
from tensorweld.ir import ops
from tensorweld.ir.module import Graph
from tensorweld.ir.region import Region, parameters
from tensorweld.ir.types import F32, I32, TensorType
from tensorweld.printing import print_module

ROUNDS = 3
SIZES = 2_000, 20_000
MOST_RATIO, MOST_SECONDS = 12, 10
MATRIX = TensorType((16, 16), F32)


def chain(step, ops_a_step, finish=lambda x: x):
    def text(size):
        def body(x, w):
            for index in range(size // ops_a_step):
                x = step(x, w, index)
            return finish(x)

        return print_module(Graph(Region.of(parameters([MATRIX] * 2), body)))

    return text


def views(x, w, index):
    flat = ops.Reshape(ops.Transpose(x, (1, 0)), (256,))
    return ops.Transpose(ops.Tanh(ops.Reshape(flat, (16, 16))) * 1, (1, 0)) + w


def shifts(x, w, index):
    row = 1 + index % 14
    rolled = ops.Concat((ops.slice_axis(x, 0, row, 16), ops.slice_axis(x, 0, 0, row)), 0)
    padded = ops.Pad(rolled, ops.scalar(0, F32), (0, 1), (0, 1), (0, 0))
    return ops.slice_axis(padded, 1, 0, 16) * w


def masks(x, w, index):
    live = ops.Iota(MATRIX.with_dtype(I32), index % 2) + index < 9 + index
    return ops.Select(live, ops.Sin(x), w)


def loops(x, w, index):
    def body(i, x, w):
        return i + 1, ops.Tanh(x + w * w)

    return ops.While.of([ops.scalar(0, I32), x], [w], lambda i, *_: i < 50, body).results[1]


def gradient(size):
    def loss(x, w):
        for _ in range(size // 26):
            x = jnp.tanh(x @ w) - x.mean(0) + x
        return x.sum()

    zeros = np.zeros(MATRIX.shape, np.float32)
    return jax.jit(jax.grad(loss, (0, 1))).lower(zeros, zeros).as_text()


PROGRAMS = {
    "arithmetic": chain(lambda x, w, index: ops.Sin(x) * w + x, 3),
    "sliced": chain(
        lambda x, w, index: ops.Sin(x) * w + x, 3, lambda x: ops.slice_axis(x, 0, 2, 5)
    ),
    "views": chain(views, 7),
    "shifts": chain(shifts, 6),
    "masks": chain(masks, 5),
    "loops": chain(loops, 6),
    "gradient": gradient,
}


def measure(text):
    module = tw.parse(text)
    gc.collect()
    start = time.process_time()
    str(tw.optimize(module))
    return module.program.module.op_count, time.process_time() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--shape", action="append", choices=PROGRAMS)
    recording.add_option(parser)
    args, rows, failed = parser.parse_args(), {}, False
    print(f"{'program':12}{'ops':>7}{'seconds':>9}{'ops':>8}{'seconds':>9}{'ratio':>7}")
    for name in args.shape or PROGRAMS:
        measure(PROGRAMS[name](100))  # loads the rules
        texts = [PROGRAMS[name](size) for size in SIZES]
        rounds = [[measure(text) for text in texts] for _ in range(ROUNDS)]
        (few, short), (many, long) = map(min, zip(*rounds))
        print(f"{name:12}{few:7}{short:9.2f}{many:8}{long:9.2f}{long / short:7.1f}", flush=True)
        failed |= long > MOST_SECONDS or long > MOST_RATIO * short
        rows[name] = {"small_s": short, "large_s": long, "ratio": long / short}
    recording.save(args.json, recording.installed("jax"), rows)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
