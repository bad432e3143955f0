"""An explanation as tables for a terminal. Every cell is plain text, never markup."""

from __future__ import annotations

import io
from collections.abc import Iterator, Sequence

from rich import box
from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from tensorweld.diagnose import formatting
from tensorweld.diagnose.records import StepRecord, Summary

_MOST_DECLINED = 20
_STYLES = {
    "copy": "yellow",
    "host call": "red",
    "loop": "cyan",
    "branch": "cyan",
    "scalar code": "dim",
}


def plain(text: object, style: str = "") -> Text:
    return Text(formatting.visible(str(text)), style)


def table(title: str, *columns: str) -> Table:
    """A column whose heading starts with `>` holds numbers."""
    made = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, title_justify="left")
    made.title = Text(f"\n{title}", "bold")
    for heading in columns:
        is_number = heading.startswith(">")
        made.add_column(
            heading.lstrip(">"),
            justify="right" if is_number else "left",
            no_wrap=is_number,
            overflow="fold",
        )
    return made


def step_title(step: StepRecord) -> Text:
    title = (
        step.title
        if step.kind == "kernel" or step.kind == step.title
        else f"{step.kind}: {step.title}"
    )
    part = f"{step.part}: " if step.part not in ("", "body") else ""
    return plain("│ " * len(step.inside) + part + title, _STYLES.get(step.kind, ""))


def as_text(content: RenderableType, width: int) -> str:
    stream = io.StringIO()
    Console(file=stream, width=width, color_system=None, force_jupyter=False).print(content)
    return "\n".join(line.rstrip() for line in stream.getvalue().splitlines())


def explanation(summary: Summary, stages: bool, code: bool) -> Group:
    return Group(*_sections(summary, stages, code))


def _sections(summary: Summary, stages: bool, code: bool) -> Iterator[RenderableType]:
    parts = formatting.memory_parts(summary.memory).items()
    memory = ", ".join(f"{name} {formatting.size(nbytes)}" for name, nbytes in parts)
    yield plain(f"{summary.name}: {formatting.headline(summary)}", "bold")
    yield plain(f"for {formatting.machine(summary.target, summary.cpu, summary.threads)}")
    yield plain(f"peak memory {formatting.size(summary.memory.peak)}{': ' * bool(memory)}{memory}")
    if summary.dynamic:
        yield (dimensions := table("Dynamic dimensions", "bytes and flops are at capacity"))
        for line in summary.dynamic:
            dimensions.add_row(plain(line))
    if summary.steps:
        yield _steps(summary.steps, stages)
    if reasoned := [step for step in summary.steps if step.reason]:
        yield (reasons := table("Copies and host calls", ">#", "source", ">bytes", "reason"))
        for step in reasoned:
            cells = formatting.places(step.sources), formatting.size(step.bytes_read), step.reason
            reasons.add_row(*map(plain, (step.number, *cells)))
    if summary.not_reused:
        yield (refusals := table("Memory that was not reused", "source", "reason"))
        for remark in summary.not_reused:
            refusals.add_row(plain(formatting.short_place(remark.place)), plain(remark.reason))
    if summary.declined:
        yield from _declined(summary, len(summary.declined) if stages else _MOST_DECLINED)
    for step in summary.steps if code else ():
        if step.code:
            yield plain("")
            yield plain(f"kernel {step.number}", "bold")
            yield from map(plain, _code_lines(step))


def _code_lines(step: StepRecord) -> Iterator[str]:
    for source in step.sources:
        yield f"  # {formatting.places([source])}  {source.text}"
    yield from (f"  {line}" for line in step.code.split("\n"))


def _steps(steps: Sequence[StepRecord], stages: bool) -> Table:
    made = table("Steps", ">#", "ops", "source", ">read", ">written", ">flops", "schedule")
    for step in steps:
        sizes = [formatting.size(n) if n else "" for n in (step.bytes_read, step.bytes_written)]
        cells = (
            formatting.places(step.sources),
            *sizes,
            formatting.count(step.flops) if step.flops else "",
        )
        made.add_row(
            plain(step.number), step_title(step), *map(plain, (*cells, formatting.schedule(step)))
        )
        for stage in step.stages if stages else ():
            title = f"{'│ ' * len(step.inside)}  {', '.join(stage.writes)} = {', '.join(stage.ops)}"
            flops = formatting.count(stage.flops) if stage.flops else ""
            row = "", title, formatting.loops(stage), "", "", flops, formatting.vectors(stage)
            made.add_row(*map(plain, row), style="dim")
    return made


def _declined(summary: Summary, most: int) -> Iterator[RenderableType]:
    made = table("Declined fusions", ">from", ">to", "tensor", ">bytes", "reasons")
    for declined in summary.declined[:most]:
        tensor = plain(f"{declined.tensor}: {declined.type}")
        reasons = f"not inlined: {declined.not_inlined}", f"not joined: {declined.not_joined}"
        made.add_row(
            plain(declined.producer),
            plain(declined.reader),
            Text("\n").join([tensor, plain(formatting.short_place(declined.place), "dim")]),
            plain(formatting.size(declined.nbytes)),
            Text("\n").join(map(plain, reasons)),
        )
    yield made
    if (rest := len(summary.declined) - most) > 0:
        yield plain(f"and {rest} of no larger size, which are listed along with stages", "dim")
