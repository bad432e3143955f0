"""The drawings of the page: the kernel graph's edges, and the timeline of buffers."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Iterator, Sequence

from tensorweld.diagnose import formatting
from tensorweld.diagnose.markup import Markup, tag
from tensorweld.diagnose.records import BufferRecord, StepRecord

_ROW = 30
"""The height of a step's row, as in page.css."""
_WIDEST_GRAPH, _LANE = 260, 22
_WIDTH, _LABELS, _CHART, _BAR = 1120, 270, 90, 17
MOST_BUFFERS = 48
_MOST_TICKS = 25


def kind_class(step: StepRecord) -> str:
    return step.kind.replace(" ", "-")


def _lanes(steps: Sequence[StepRecord]) -> dict[int, int]:
    """Each step keeps a lane to itself until its last reader."""
    last_reader = {number: step.number for step in steps for number in step.after}
    lanes: dict[int, int] = {}
    free: list[int] = []
    unused = itertools.count()
    for step in steps:
        for number in step.after:
            if last_reader[number] == step.number:
                heapq.heappush(free, lanes[number])
        lanes[step.number] = heapq.heappop(free) if free else next(unused)
        if step.number not in last_reader:
            heapq.heappush(free, lanes[step.number])
    return lanes


def graph(steps: Sequence[StepRecord]) -> Markup:
    """A node beside each step's row, and an edge from each step to those that read its results."""
    lanes = _lanes(steps)
    count = max(lanes.values()) + 1
    pitch = min(_LANE, _WIDEST_GRAPH / count)

    def centre(number: int) -> tuple[float, float]:
        return 10.0 + pitch * lanes[number], _ROW * (number - 0.5)

    def edge(source: int, target: int) -> Markup:
        (x0, y0), (x1, y1) = centre(source), centre(target)
        path = f"M{x0:.1f} {y0}V{y1 - 0.7 * _ROW}Q{x0:.1f} {y1} {x1:.1f} {y1}"
        return tag("path", tag("title", f"{source} → {target}"), d=path, class_=f"e{source % 5}")

    edges = [edge(number, step.number) for step in steps for number in step.after]
    nodes = [
        tag("circle", cx=x, cy=y, r=5.5, class_=kind_class(step))
        for step in steps
        for x, y in [centre(step.number)]
    ]
    width = 20.0 + pitch * (count - 1)
    return tag("svg", edges, nodes, width=width, height=_ROW * len(steps), class_="edges")


def timeline(steps: Sequence[StepRecord], buffers: Sequence[BufferRecord]) -> Markup:
    """The temporaries in use at each step, and a bar for each of the largest buffers."""
    largest = sorted(buffers, key=lambda buffer: -buffer.nbytes)[:MOST_BUFFERS]
    shown = sorted(largest, key=lambda buffer: (buffer.first, buffer.last))
    unit = (_WIDTH - _LABELS) / len(steps)
    top = _CHART + 34
    height = top + _BAR * len(shown) + 4

    def left(number: int) -> float:
        return _LABELS + unit * (number - 1)

    ends = {outer: step.number for step in steps for outer in step.inside}
    bands = [
        tag("rect", x=left(n), y=0, width=unit * (end - n + 1), height=height, class_="band")
        for n, end in ends.items()
    ]
    ticks = [
        tag("text", step.number, x=left(step.number) + unit / 2, y=_CHART + 24, class_="tick")
        for step in steps[:: -(-len(steps) // _MOST_TICKS)]
    ]
    axis = tag("text", "step", x=_LABELS - 10, y=_CHART + 24, class_="amount")
    bars = [
        _bar(buffer, left(buffer.first), unit, top + _BAR * row) for row, buffer in enumerate(shown)
    ]
    content = bands, _live_bytes(len(steps), buffers, unit), axis, ticks, bars
    return tag("svg", content, viewBox=f"0 0 {_WIDTH} {height}", class_="timeline")


def _live_bytes(count: int, buffers: Sequence[BufferRecord], unit: float) -> Iterator[Markup]:
    changes = [0] * (count + 1)
    for buffer in buffers:
        if buffer.home in ("arena", "stack"):
            changes[buffer.first - 1] += buffer.nbytes
            changes[buffer.last] -= buffer.nbytes
    live = list(itertools.accumulate(changes[:count]))
    base, peak = _CHART + 8, max(live)
    heights = (f"V{base - _CHART * nbytes / (peak or 1):.1f}h{unit:.3f}" for nbytes in live)
    yield tag("path", d=f"M{_LABELS} {base}{''.join(heights)}V{base}z", class_="live")
    yield tag("text", "temporaries in use", x=0, y=18)
    yield tag("text", formatting.size(peak), x=_LABELS - 10, y=18, class_="amount")
    yield tag("text", "0", x=_LABELS - 10, y=base, class_="amount")


def _bar(buffer: BufferRecord, x: float, unit: float, y: int) -> Markup:
    label = f"{buffer.tensors[0]}  {buffer.type}"
    where = buffer.home if buffer.offset is None else f"arena, at {buffer.offset}"
    steps = f"steps {buffer.first} to {buffer.last}"
    hint = f"{', '.join(buffer.tensors)}: {buffer.type}\n{where}\n{steps}\n{buffer.place}"
    width = max(unit * (buffer.last - buffer.first + 1) - 1, 1.0)
    return tag(
        "g",
        tag("title", hint),
        tag("rect", x=0, y=y, width=_WIDTH, height=_BAR, class_="row"),
        tag("text", label if len(label) <= 28 else f"{label[:27]}…", x=0, y=y + 12),
        tag("text", formatting.size(buffer.nbytes), x=_LABELS - 10, y=y + 12, class_="amount"),
        tag("rect", x=x, y=y + 3, width=width, height=_BAR - 6, rx=2, class_=buffer.home),
    )
