"""What `verify` found, as data, JSON and text."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tensorweld.diagnose.faults.bisection import Culprit
from tensorweld.diagnose.faults.comparison import Comparison, Element
from tensorweld.diagnose.faults.reproducers import Reproducer
from tensorweld.diagnose.formatting import counted, visible
from tensorweld.diagnose.results import jsonable

REFERENCES = {"interpreter": "the interpreter", "xla": "XLA", "onnxruntime": "ONNX Runtime"}


@dataclass(frozen=True, repr=False)
class Verification:
    """It is true if the results are right. Print it for a report."""

    ok: bool
    target: str
    against: str
    results: tuple[Comparison, ...]
    problem: str = ""
    """Why there are no results: a crash, a hang, or a misuse of memory."""
    culprit: Culprit | None = None
    reduced: Reproducer | None = None
    dumped: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return "\n".join(map(visible, self._lines()))

    def json(self) -> str:
        return json.dumps(jsonable(dataclasses.asdict(self)))

    def _lines(self) -> Iterator[str]:
        sides = (
            f"{self.target} {'agrees' if self.ok else 'disagrees'} with {REFERENCES[self.against]}"
        )
        outcome = f"{self.target} failed: {self.problem}" if self.problem else sides
        yield f"{'OK' if self.ok else 'WRONG'}: {outcome}"
        for result in self.results:
            yield from _result_lines(result)
        if culprit := self.culprit:
            yield from ("", f"Stage: {culprit.stage}")
            if culprit.decision:
                yield f"At fault: {culprit.description}"
                yield f"Decision: {culprit.decision} {culprit.number} of {culprit.among}"
            else:
                yield f"No optional decision is at fault: {culprit.description}"
            yield from [f"Place: {culprit.place}"] if culprit.place else []
            yield from culprit.notes
        if reduced := self.reduced:
            yield from ("", f"Reduced to {counted(reduced.ops, 'op')}: {reduced.program}")
            yield f"  {reduced.command}"
            if not reduced.reproduces:
                yield "The fault does not survive being written out and read back."
        if self.notes:
            yield from ("", *self.notes)


def _result_lines(result: Comparison) -> Iterator[str]:
    title = f"  {result.name}: {result.type}".rstrip()
    if result.problem:
        yield f"{title}: {result.problem}"
    elif result.wrong and result.worst:
        yield f"{title}: {result.wrong} of {counted(result.elements, 'element')} wrong"
        yield f"    worst {_described(result.worst)}"
    else:
        facts = [f"largest error {result.worst.error:.3g}" if result.worst else "equal"]
        facts += [f"{result.sensitive} sensitive to rounding"] * bool(result.sensitive)
        facts += [f"{result.nans} of {result.elements} NaN on both sides"] * bool(result.nans)
        yield f"{title}: {', '.join(facts)}"


def _described(element: Element) -> str:
    def shown(number: Any) -> str:
        is_single = isinstance(number, float) and element.error > 1e-7 * abs(number)
        return f"{number:.9g}" if is_single else str(number)

    return (
        f"at {list(element.index)}: got {shown(element.actual)}, expected {shown(element.expected)}"
        f" (off by {element.error:.3g}, allowed {element.allowed:.3g})"
    )
