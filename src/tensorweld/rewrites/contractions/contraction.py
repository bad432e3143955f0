"""A contraction as two labelled operands, and the ways to build one as a `Dot`."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from tensorweld.analysis.index_maps import ViewStep
from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.numerics import Numerics
from tensorweld.ir.ops import Dot, DotDims
from tensorweld.ir.types import DType
from tensorweld.rewrites.contractions.labels import (
    Extents,
    Labelled,
    Labels,
    arranged,
    peel_view,
)
from tensorweld.rewrites.contractions.monoids import distributes, is_neutral, reduced
from tensorweld.rewrites.folding import try_fold

_TWO_SETTINGS = re.compile(r"\[(.*), (.*)\]")


class Contraction(NamedTuple):
    """The sum over `summed` of lhs * rhs, with the axes `out`. Both give each label's extent."""

    lhs: Labelled
    rhs: Labelled
    out: Extents
    summed: Extents
    dtype: DType
    precision: str = ""

    @staticmethod
    def of(op: Dot) -> Contraction:
        dims = op.dims
        paired = dict(
            zip(dims.rhs_batch + dims.rhs_contracting, dims.lhs_batch + dims.lhs_contracting)
        )
        lhs = Labelled(op.lhs, tuple(range(op.lhs.rank)))
        rhs = Labelled(op.rhs, tuple(paired.get(a, op.lhs.rank + a) for a in range(op.rhs.rank)))
        out = dims.lhs_batch + op.lhs_free + tuple(rhs.labels[a] for a in op.rhs_free)
        summed: Extents = {label: op.lhs.shape[label] for label in dims.lhs_contracting}
        return Contraction(lhs, rhs, dict(zip(out, op.shape)), summed, op.dtype, op.precision)

    def variants(self, *kinds: type[Value]) -> Iterator[Contraction]:
        """This with a view of one of these kinds peeled off either operand, or off both."""
        choices = [
            [x, *filter(None, [peel_view(x) if isinstance(x.value, kinds) else None])]
            for x in (self.lhs, self.rhs)
        ]
        for lhs, rhs in itertools.islice(itertools.product(*choices), 1, None):
            yield self._replace(lhs=lhs, rhs=rhs)

    def built(self, numerics: Numerics, *then: ViewStep) -> list[Value]:
        """The ways to compute it, followed by these views."""
        lhs, rhs = self.lhs, self.rhs
        if any(
            n > 1 and not (at in lhs.labels and at in rhs.labels) for at, n in self.summed.items()
        ):
            return self._factored(numerics, *then)
        # Unit axes that nothing needs go in pairs, as sums of one term.
        spare = (
            [at for at in x.labels if at not in self.out and at not in y.labels]
            for x, y in ((lhs, rhs), (rhs, lhs))
        )
        partner = {right: left for left, right in zip(*spare)}
        rhs = Labelled(rhs.value, tuple(partner.get(at, at) for at in rhs.labels))
        dots = [self._dot(lhs, rhs, self.precision)]
        # An algorithm names a type for each operand, as a precision names a setting.
        if "algorithm" not in self.precision:
            dots.append(self._dot(rhs, lhs, _TWO_SETTINGS.sub(r"[\2, \1]", self.precision)))
        return [arranged(dot, self.out, *then) for dot in dots]

    def _dot(self, lhs: Labelled, rhs: Labelled, precision: str) -> Labelled:
        batch = [at for at in self.out if at in lhs.labels and at in rhs.labels]
        summed = [at for at in (*self.summed, *lhs.labels) if at in lhs.labels and at in rhs.labels]
        summed = [at for at in dict.fromkeys(summed) if at not in batch]
        dims = DotDims(lhs.axes(summed), rhs.axes(summed), lhs.axes(batch), rhs.axes(batch))
        free = [at for at in lhs.labels + rhs.labels if at not in batch + summed]
        return Labelled(Dot(lhs.value, rhs.value, dims, self.dtype, precision), (*batch, *free))

    def _factored(self, numerics: Numerics, *then: ViewStep) -> list[Value]:
        """An operand that ignores a summed axis multiplies the other's sum along it."""
        lhs, rhs = self.lhs, self.rhs
        if {lhs.value.dtype, rhs.value.dtype} != {self.dtype} or self.dtype.is_bool:
            return []
        for x, y in ((lhs, rhs), (rhs, lhs)):
            is_one = is_neutral(ops.Mul, y.value) and not self.dtype.is_complex
            if is_one and numerics.reorders and all(at in x.labels for at in self.summed):
                return [arranged(_sum_along(x, tuple(self.summed)), self.out, *then)]
        shared = {at: n for at, n in self.summed.items() if at in lhs.labels and at in rhs.labels}
        if not distributes(self.dtype, numerics):
            return []
        lhs, rhs = (
            _sum_along(x, tuple(at for at in x.labels if at in self.summed and at not in shared))
            for x in (lhs, rhs)
        )
        named = self.lhs.labels + self.rhs.labels
        repeats = math.prod(n for at, n in self.summed.items() if at not in named)
        if repeats > 1:
            lhs = Labelled(try_fold(product := lhs.value * repeats) or product, lhs.labels)
        return self._replace(lhs=lhs, rhs=rhs, summed=shared).built(numerics, *then)


def _sum_along(x: Labelled, labels: Labels) -> Labelled:
    total = reduced(ops.Add, x.value, ops.scalar(0, x.value.dtype), x.axes(labels))
    return Labelled(total, tuple(at for at in x.labels if at not in labels))


def has_elements(op: Dot) -> bool:
    return bool(op.lhs.size and op.rhs.size)
