"""Times linalg's products of a CSR matrix and a dense one, by turns with SciPy's."""

import argparse
import timeit
from functools import partial

import numpy as np
import scipy.sparse

import recording
import tensorweld as tw

PROGRAM = """
#csr = #sparse_tensor.encoding<{{map = (i, j) -> (i : dense, j : compressed)}}>
!a = tensor<?x?x{element}, #csr>
!x = tensor<?x{width}{element}>
func.func @main(%a: !a, %x: !x, %y: !x {{bufferization.writable = true}}) -> !x {{
  %zero = arith.constant 0.0 : {element}
  %empty = linalg.fill ins(%zero : {element}) outs(%y : !x) -> !x
  %product = linalg.{op} ins(%a, %x : !a, !x) outs(%empty : !x) -> !x
  return %product : !x
}}"""


def laplacian(side):
    line = scipy.sparse.diags_array([-1.0, 2, -1], offsets=[-1, 0, 1], shape=(side, side))
    return scipy.sparse.kronsum(line, line, format="csr")


def scattered(order, entries_in_a_row):
    density = entries_in_a_row / order
    return scipy.sparse.random_array((order, order), density=density, format="csr", rng=0)


CASES = {
    "Laplacian of a 700 x 700 grid": (partial(laplacian, 700), np.float64, ()),
    "Random, 100,000 rows of 12": (partial(scattered, 100_000, 12), np.float64, ()),
    "Random, 20,000 rows of 100, f32": (partial(scattered, 20_000, 100), np.float32, ()),
    "Random, 20,000 rows of 12, 32 columns, f32": (
        partial(scattered, 20_000, 12),
        np.float32,
        (32,),
    ),
    "Random, 5,000 rows of 12": (partial(scattered, 5000, 12), np.float64, ()),
}


def measure(matrix, width):
    x = np.random.default_rng(0).normal(size=(matrix.shape[1], *width)).astype(matrix.dtype)
    text = PROGRAM.format(
        element=f"f{8 * x.itemsize}",
        width="".join(f"{n}x" for n in width),
        op="matmul" if width else "matvec",
    )
    calls = partial(matrix.dot, x), partial(tw.compile(tw.parse(text)), matrix, x, x.copy())
    expected, (found,) = (call() for call in calls)
    roundings = 50 * np.finfo(x.dtype).eps
    np.testing.assert_allclose(found, expected, atol=roundings * abs(expected).max())
    rounds = [[min(timeit.repeat(call, number=1, repeat=8)) for call in calls] for _ in range(7)]
    scipy_ms, ms = 1e3 * np.median(rounds, axis=0)
    return {"scipy_ms": scipy_ms, "ms": ms, "speedup": scipy_ms / ms}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    recording.add_option(parser)
    args, rows = parser.parse_args(), {}
    for name, (make, dtype, width) in CASES.items():
        row = rows[name] = measure(make().astype(dtype), width)
        print(name, "SciPy {scipy_ms:.3f} ms, tensorweld {ms:.3f} ms, {speedup:.2f}x".format(**row))
    recording.save(args.json, recording.installed("scipy"), rows)


if __name__ == "__main__":
    main()
