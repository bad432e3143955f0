"""Whether a candidate computes what the default does."""

from __future__ import annotations

from collections.abc import Sequence

import ml_dtypes
import numpy as np

from tensorweld.ir.scalars import Tensor
from tensorweld.ir.steps import Kernel
from tensorweld.ir.types import F32, F64, Array
from tensorweld.tuning.inputs import InputGenerator
from tensorweld.tuning.measure import Buffer, Variant
from tensorweld.tuning.microbenchmark import Microbenchmark

_TOLERANCES = {F32: 1e-4, F64: 1e-11}
_UNITS_IN_THE_LAST_PLACE = 2
_COMPARED_AT_ONCE = 1 << 16
_BEYOND_EVERY_AXIS = 1 << 30


class Validator:
    """The default's results on a microbenchmark's inputs, which every candidate must give too."""

    def __init__(
        self, bench: Microbenchmark, kernel: Kernel, default: Variant, is_strict: bool
    ) -> None:
        program, self._backend = bench.workload.program, bench.workload.backend
        self._results = program.main.results
        self._tolerances = [0.0 if is_strict else _tolerance(kernel, x) for x in self._results]
        for is_positive in (False, True):
            generator = InputGenerator(bench.limits, is_positive=is_positive)
            self._arrays = list(map(generator.sample, program.params))
            self._inputs = list(map(self._backend.upload, self._arrays))
            self._expected = self._run(default, self._arrays, self._inputs)
            finite = min(map(_finite_share, self._expected))
            if finite > 0.5:
                break
        self.is_conclusive = finite > 0
        """False if the results are all NaN, which any candidate would match."""
        # Elements past a dynamic bound may be unwritten, so all are compared only at full extent.
        self._full: tuple[list[Array], list[Buffer], list[Array]] | None = None
        if any(stage.all_bounds for stage in kernel.stages):
            arrays = [
                np.full_like(x, min(_BEYOND_EVERY_AXIS, t.dtype.limits[1]))
                if generator.is_count(t)
                else x
                for t, x in zip(program.params, self._arrays)
            ]
            inputs = list(map(self._backend.upload, arrays))
            self._full = arrays, inputs, self._run(default, arrays, inputs)

    def buffers(self) -> list[Buffer]:
        """For timing, which may overwrite them."""
        return [*map(self._backend.upload, self._arrays), *self._blanks()]

    def passes(self, variant: Variant) -> bool:
        actual, expected = self._run(variant, self._arrays, self._inputs), self._expected
        if self._full:
            both = [(x != 0) & (y != 0) for x, y in zip(actual, expected)]
            parts = ([x[mask] for x, mask in zip(side, both)] for side in (actual, expected))
            if not all(map(agree, *parts, self._tolerances)):
                return False
            actual, expected = self._run(variant, *self._full[:2]), self._full[2]
        return all(map(agree, actual, expected, self._tolerances))

    def _blanks(self) -> list[Buffer]:
        """Zeros, so that what a candidate fails to write is not left over from a right one."""
        return [self._backend.upload(np.zeros(x.shape, x.dtype.numpy)) for x in self._results]

    def _run(
        self, variant: Variant, arrays: Sequence[Array], inputs: Sequence[Buffer]
    ) -> list[Array]:
        buffers = [*inputs, *self._blanks()]
        for _, param in variant.aliases:
            buffers[param] = self._backend.upload(arrays[param])
        variant.runs[0](buffers := variant.placed(buffers))
        return [np.asarray(buffer).reshape(-1) for buffer in buffers[len(inputs) :]]


def _tolerance(kernel: Kernel, result: Tensor) -> float:
    """Only floats that are combined in another order may differ."""
    reordered = [stage for stage in kernel.stages if stage.reorders]
    accumulated = [acc.dtype for stage in reordered for acc in stage.accumulators]
    accumulated += [stage.writes[0].tensor.dtype for stage in kernel.stages if stage.ordered]
    if not result.dtype.is_float or not any(dtype.is_float for dtype in accumulated):
        return 0.0
    dtypes = {tensor.dtype for tensor in kernel.writer_of}
    return max(
        _TOLERANCES.get(x) or _UNITS_IN_THE_LAST_PLACE * float(ml_dtypes.finfo(x.numpy).eps)
        for x in dtypes.union(accumulated)
        if x.is_float
    )


def _finite_share(array: Array) -> float:
    with np.errstate(all="ignore"):
        return float(np.isfinite(array[:_COMPARED_AT_ONCE].astype(np.float64)).mean())


def agree(actual: Array, expected: Array, tolerance: float) -> bool:
    """Within a fraction of each element, or of the usual size of those around it."""
    with np.errstate(all="ignore"):
        for start in range(0, expected.size, _COMPARED_AT_ONCE):
            x, y = (array[start : start + _COMPARED_AT_ONCE] for array in (actual, expected))
            differs = x != y
            if not differs.any():
                continue
            x, y = x.astype(np.float64), y.astype(np.float64)
            sizes = np.abs(y[np.isfinite(y) & (y != 0)])
            room = tolerance * (np.abs(y) + (np.median(sizes) if sizes.size else 0))
            is_close = (np.abs(x - y) < room) | (np.isnan(x) & np.isnan(y))
            if (differs & ~is_close).any():
                return False
    return True
