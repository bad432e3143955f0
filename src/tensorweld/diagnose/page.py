"""An explanation as one HTML page. It has no scripts, and asks for no other file."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from importlib import resources

from tensorweld.diagnose import figures, formatting
from tensorweld.diagnose.markup import Content, Markup, tag
from tensorweld.diagnose.records import StepRecord, Summary

_HEAD = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    '<meta http-equiv="Content-Security-Policy" '
    "content=\"default-src 'none'; style-src 'unsafe-inline'\">"
)
_OPEN_ROWS = 12


def render(summaries: Sequence[Summary]) -> str:
    style = resources.files(__package__).joinpath("page.css").read_text("utf-8")
    title = f"{', '.join(summary.name for summary in summaries)} · tensorweld explain"
    head = tag("head", _HEAD, tag("title", title), tag("style", Markup(style)))
    programs = (_Article(summary, f"p{n}-").render() for n, summary in enumerate(summaries))
    return f"<!doctype html>\n{tag('html', head, tag('body', programs), lang='en')}\n"


def _table(columns: Sequence[str], rows: Iterable[Sequence[Content]]) -> Markup:
    """A column whose heading starts with `>` holds numbers."""
    kinds = ["number" if heading.startswith(">") else "words" for heading in columns]

    def row(cell: str, contents: Iterable[Content]) -> Markup:
        return tag("tr", [tag(cell, x, class_=kind) for x, kind in zip(contents, kinds)])

    headings = row("th", (heading.lstrip(">") for heading in columns))
    return tag("table", headings, [row("td", contents) for contents in rows])


def _note(text: Content) -> Markup:
    return tag("p", text, class_="note")


def _legend(entries: Iterable[tuple[str, str]]) -> Markup:
    return _note(
        [tag("span", tag("i", class_=kind), label, class_="key") for kind, label in entries]
    )


def _meter(text: str, amount: int, most: int) -> Markup:
    share = f"--share:{100 * amount / (most or 1):.1f}%"
    return tag("span", text if amount else "", class_="meter", style=share)


def _place(place: str) -> Markup:
    return tag("span", formatting.short_place(place), title=place, class_="place")


class _Article:
    def __init__(self, summary: Summary, prefix: str) -> None:
        self._summary, self._prefix = summary, prefix

    def render(self) -> Markup:
        summary = self._summary
        sections = {
            "Dynamic dimensions": map(_note, summary.dynamic),
            "Kernel graph": self._graph(),
            "Memory": self._memory(),
            "Copies and host calls": self._reasons(),
            "Declined fusions": self._declined(),
            "Steps in detail": map(self._details, summary.steps),
        }
        machine = f"compiled for {formatting.machine(summary.target, summary.cpu, summary.threads)}"
        filled = ((title, list(content)) for title, content in sections.items())
        return tag(
            "article",
            tag("h1", summary.name),
            _note(machine),
            self._totals(),
            [tag("section", tag("h2", title), content) for title, content in filled if content],
        )

    def _link(self, number: int) -> Markup:
        return tag("a", number, href=f"#{self._prefix}{number}")

    def _totals(self) -> Markup:
        summary, stats = self._summary, self._summary.stats
        totals: dict[str, Content] = {
            "kernels": stats.kernels,
            "copies": stats.copies,
            "host calls": stats.host_calls,
            "declined fusions": len(summary.declined),
            "temporaries": formatting.size(stats.temp_bytes),
            "peak memory": formatting.size(summary.memory.peak),
        }
        tiles = [tag("div", tag("b", value), label) for label, value in totals.items()]
        return tag("div", tiles, class_="totals")

    def _graph(self) -> Iterator[Markup]:
        steps = self._summary.steps
        if not steps:
            return
        most_bytes, most_flops = max(s.nbytes for s in steps), max(s.flops for s in steps)

        def row(step: StepRecord) -> Markup:
            part = tag("em", step.part) if step.part not in ("", "body") else None
            return tag(
                "a",
                tag("span", step.number, class_="number"),
                tag("span", [tag("u") for _ in step.inside], part, step.title, title=step.title),
                tag("span", formatting.places(step.sources), class_="place"),
                tag("span", formatting.schedule(step), class_="quiet"),
                _meter(formatting.size(step.nbytes), step.nbytes, most_bytes),
                _meter(formatting.count(step.flops), step.flops, most_flops),
                href=f"#{self._prefix}{step.number}",
                class_=f"step is-{figures.kind_class(step)}",
            )

        headings = [tag("span", x) for x in ("#", "ops", "source", "schedule", "bytes", "flops")]
        rows = tag("div", tag("div", headings, class_="step headings"), map(row, steps))
        yield _note(
            "Steps run from top to bottom. An edge leads to each reader of a step's results."
        )
        yield _legend({figures.kind_class(step): step.kind for step in steps}.items())
        yield tag("div", figures.graph(steps), rows, class_="graph")

    def _memory(self) -> Iterator[Markup]:
        summary = self._summary
        parts = formatting.memory_parts(summary.memory)
        kinds = {name: name.removesuffix("s") for name in parts}
        shares = [tag("i", class_=kinds[name], style=f"flex:{n}") for name, n in parts.items()]
        yield tag("div", shares, class_="shares")
        yield _legend((kinds[name], f"{name} {formatting.size(n)}") for name, n in parts.items())
        if summary.buffers:
            yield figures.timeline(summary.steps, summary.buffers)
            count, most = len(summary.buffers), figures.MOST_BUFFERS
            yield _note(
                f"{f'The {most} largest of {count} buffers' if count > most else 'Buffers'}, from "
                "first use to last. Loops and branches are shaded. Point at a bar for more."
            )

    def _reasons(self) -> Iterator[Markup]:
        rows: list[Sequence[Content]] = [
            (self._link(s.number), s.kind, formatting.size(s.bytes_read), _place(places), s.reason)
            for s in self._summary.steps
            for places in [formatting.places(s.sources)]
            if s.reason
        ]
        rows += [("", "no reuse", "", _place(x.place), x.reason) for x in self._summary.not_reused]
        yield from _folded((">step", "what", ">bytes", "source", "reason"), rows)

    def _declined(self) -> Iterator[Markup]:
        rows = [
            (
                (self._link(x.producer), " → ", self._link(x.reader)),
                (
                    tag("code", f"{x.tensor}: {x.type}", class_="tensor"),
                    tag("div", _place(x.place)),
                ),
                formatting.size(x.nbytes),
                x.not_inlined,
                x.not_joined,
            )
            for x in self._summary.declined
        ]
        columns = ">steps", "tensor", ">bytes", "not inlined, because", "not joined, because"
        yield from _folded(columns, rows)

    def _details(self, step: StepRecord) -> Markup:
        facts: list[Content] = [
            step.reads and ("reads ", tag("code", ", ".join(step.reads))),
            step.writes and ("writes ", tag("code", ", ".join(step.writes))),
            step.after and ("after", [(" ", self._link(number)) for number in step.after]),
            step.nbytes and f"{formatting.size(step.bytes_read)} read",
            step.nbytes and f"{formatting.size(step.bytes_written)} written",
            step.flops and f"{formatting.count(step.flops)} flops",
            formatting.schedule(step),
            step.reason,
        ]
        lines = [
            (
                _place(f"{x.file}:{x.line}" if x.file else ", ".join(x.names)),
                tag("code", x.text or ", ".join(x.names), title=", ".join(x.names)),
                ", ".join(x.ops),
            )
            for x in step.sources
        ]
        stages = [
            (
                tag("code", ", ".join(x.writes)),
                ", ".join(x.ops),
                tag("code", formatting.loops(x)),
                formatting.vectors(x),
                formatting.count(x.flops),
            )
            for x in step.stages
        ]
        code = tag("details", tag("summary", "pseudo-code"), tag("pre", step.code))
        return tag(
            "div",
            tag("h3", tag("i", class_=figures.kind_class(step)), f"{step.number}. {step.title}"),
            _note([tag("span", fact, class_="key") for fact in facts if fact]),
            _table(("line", "source", "ops"), lines) if lines else None,
            _table(("stage", "ops", "loops", "vectors", ">flops"), stages) if stages else None,
            code if step.code else None,
            id=f"{self._prefix}{step.number}",
            class_="card",
        )


def _folded(columns: Sequence[str], rows: Sequence[Sequence[Content]]) -> Iterator[Markup]:
    if rows:
        yield _table(columns, rows[:_OPEN_ROWS])
    if rest := rows[_OPEN_ROWS:]:
        yield tag("details", tag("summary", f"{len(rest)} more"), _table(columns, rest))
