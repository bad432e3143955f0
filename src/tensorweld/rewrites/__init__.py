"""Graph to graph: named rules and the driver that applies them.

Defining a rule in any module of this package registers it: see `ir/deferred.py`.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from tensorweld.ir.module import Graph
from tensorweld.ir.numerics import Numerics
from tensorweld.ir.progress import compiling, enter_phase
from tensorweld.rewrites.driver import rewrite
from tensorweld.rewrites.report import Report
from tensorweld.rewrites.rule import Rule


@compiling()
def optimize_graph(
    graph: Graph,
    numerics: Numerics = Numerics.DEFAULT,
    patterns: str | Iterable[str | Rule] | None = None,
    exclude: Iterable[str] = (),
    native: bool = False,
    report: Report | None = None,
) -> Graph:
    """Run the selected rules. `native` says that the result goes to our back end, not to text."""
    enter_phase("rewriting")
    main = graph.main
    if patterns is None and not exclude:
        return replace(graph, main=rewrite(main, None, numerics, native, report))
    from tensorweld.rewrites.selection import select_rules

    for rules in select_rules(patterns, exclude):
        main = rewrite(main, rules, numerics, native, report)
    return replace(graph, main=main)
