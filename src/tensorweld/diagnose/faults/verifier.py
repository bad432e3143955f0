"""Checks one invocation and, if it goes wrong, bisects and reduces it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from tensorweld.compiler.module import parse
from tensorweld.diagnose.faults.bisection import Culprit, find_culprit, first_wrong_level
from tensorweld.diagnose.faults.cases import GRAPH_LEVELS, Arrays, Case, Level, check_run
from tensorweld.diagnose.faults.comparison import Results
from tensorweld.diagnose.faults.dumps import write_stages
from tensorweld.diagnose.faults.invocations import Invocation, Peer
from tensorweld.diagnose.faults.onnx_peer import first_wrong_node, run_on_onnxruntime
from tensorweld.diagnose.faults.reducer import count_ops, reduce_case
from tensorweld.diagnose.faults.reproducers import Reproducer, write_reproducer
from tensorweld.diagnose.faults.verification import REFERENCES, Verification
from tensorweld.errors import Error
from tensorweld.ir.opt_bisect import OptBisect
from tensorweld.ir.types import ORDER
from tensorweld.printing import print_module

_FLAKY = "it went wrong once and not again, as a race or unset memory would"
_PADDING = "the padding of its dynamic dimensions changes the results, even on the interpreter"


def peer_named(against: str) -> Peer | None:
    if against == "xla":
        from tensorweld.diagnose.xla import run_on_xla  # JAX loads only for this.

        return run_on_xla
    return run_on_onnxruntime if against == "onnxruntime" else None


def _printed_on_xla(case: Case, seconds: float) -> Arrays:
    from tensorweld.diagnose.xla import run_on_xla

    return run_on_xla(parse(print_module(case.graph)), case.arrays)


@dataclass
class Verifier:
    invocation: Invocation
    against: str
    bisects: bool
    reduce_to: Path | None
    dump_to: Path | None
    progress: Callable[[str], None]

    def run(self) -> Verification:
        invocation, runs = self.invocation, list[tuple[Case, OptBisect]]()
        oracle, seconds = invocation.oracle()

        def compiled(case: Case) -> Arrays:
            runs.append((case, opt_bisect := OptBisect()))
            return case.run(Case.compiled, opt_bisect, seconds)

        def interpreted() -> Results:
            return invocation.results(lambda case: case.reference[0], pads=True)

        fault, comparisons = check_run(lambda: invocation.results(compiled, pads=True), oracle)
        dumped: list[Path] = []
        for number, (case, opt_bisect) in enumerate(runs if self.dump_to else (), 1):
            folder = Path(self.dump_to or "", f"graph{number}" * (len(runs) > 1))
            dumped += write_stages(folder, case.graph, opt_bisect)
        found = Verification(not fault, invocation.target, self.against, tuple(comparisons))
        found = replace(
            found, problem=fault.message if fault else "", dumped=tuple(map(str, dumped))
        )
        if not fault or not (self.bisects or self.reduce_to):
            return found
        cases = [case.with_defined_padding() for case, _ in runs]
        if wrong := next((case for case in cases if case.fault(Case.compiled)), None):
            return self._blame_compiler(found, wrong)
        if cases and not invocation.peer and check_run(interpreted, oracle)[0]:
            return replace(found, culprit=Culprit("import", _PADDING))
        if invocation.peer and cases and not fault.message:
            return self._blame_either_side(found, cases[-1])
        culprit = Culprit("unknown", _FLAKY) if cases else Culprit("import", fault.message)
        return replace(found, culprit=culprit)

    def _blame_compiler(self, found: Verification, case: Case) -> Verification:
        level = first_wrong_level(case)
        if self.bisects:
            found = replace(found, culprit=find_culprit(case, level, self.progress))
        # The kernel interpreter also rejects illegal kernels whose code happens to work.
        level = level if level in GRAPH_LEVELS else Case.compiled
        return self._with_reduced(found, case, level, "interpreter")

    def _blame_either_side(self, found: Verification, case: Case) -> Verification:
        """The compiled code agrees with the interpreter, and the peer with neither."""
        peer = REFERENCES[self.against]
        culprit = Culprit(
            "import",
            f"the compiled code agrees with the interpreter, so either {peer} is wrong, or "
            "tensorweld mistakes the program's meaning",
        )
        if self.against == "xla" and case.fault(_printed_on_xla):
            found = self._with_reduced(found, case, _printed_on_xla, self.against)
        elif self.against == "onnxruntime" and (node := first_wrong_node(self.invocation)):
            culprit = replace(culprit, place=node.place)
            if self.reduce_to:
                file, model = self.reduce_to / "program.onnx", node.model.SerializeToString()
                inputs, command = write_reproducer(file, model, node.inputs, case, self.against)
                again = replace(self.invocation, module=parse(model), arguments=node.inputs)
                reduced = Reproducer(str(file), inputs, 1, command, self._goes_wrong(again))
                found = replace(found, reduced=reduced)
        elif self.reduce_to:
            found = replace(
                found, notes=("Nothing was reduced: only the program as given differs.",)
            )
        return replace(found, culprit=culprit if self.bisects else None)

    def _with_reduced(
        self, found: Verification, case: Case, level: Level, against: str
    ) -> Verification:
        if not self.reduce_to:
            return found
        if case.graph.callbacks:
            return replace(found, notes=("Nothing was reduced: a file cannot hold callbacks.",))
        case = reduce_case(case, level, self.progress)
        text, file = print_module(case.graph), self.reduce_to / "program.mlir"
        given = zip(case.graph.main.param_types, case.arrays)
        arrays = [array for type_, array in given if type_ != ORDER]
        original = self.invocation
        choices = {**original.choices, "donate": case.options.donate, "specialize_argnums": ()}
        module, peer = parse(text), peer_named(against)
        again = replace(original, module=module, arguments=arrays, choices=choices, peer=peer)
        inputs, command = write_reproducer(file, str(module).encode(), arrays, case, against)
        reduced = Reproducer(str(file), inputs, count_ops(case), command, self._goes_wrong(again))
        return replace(found, reduced=reduced)

    def _goes_wrong(self, invocation: Invocation) -> bool:
        try:
            return not Verifier(invocation, self.against, False, None, None, self.progress).run()
        except Error:
            return False
