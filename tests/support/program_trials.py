"""From a seed to a program, a way into the compiler, a back end and settings; and the verdict."""

import contextlib
import functools
import importlib
import itertools
import random
import warnings
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple
from unittest import mock

import numpy as np

import tensorweld as tw
from support import (
    gpus,
    leeway,
    loops,
    native,
    programs,
    programs_folds,
    programs_linalg,
    programs_onnx,
    schedules,
)
from support.masks import MaskPrograms
from support.movement import Movements
from support.programs_decoder import decoder_layer
from support.programs_numerical import numerical_chain
from support.rewriting import random_array, region_of
from tensorweld.compiler import gpu_pipeline, pipeline
from tensorweld.compiler.options import Options
from tensorweld.diagnose.faults.cases import Case, named
from tensorweld.diagnose.faults.comparison import Tolerance
from tensorweld.diagnose.faults.descriptions import describe
from tensorweld.diagnose.faults.invocations import Invocation
from tensorweld.diagnose.faults.onnx_peer import run_on_onnxruntime
from tensorweld.ir import ops
from tensorweld.ir.module import Graph
from tensorweld.ir.numerics import Numerics
from tensorweld.ir.opt_bisect import OptBisect, bisecting
from tensorweld.ir.printer import format_graph
from tensorweld.ir.region import Region, parameters
from tensorweld.ir.types import C64, F32, I32
from tensorweld.printing import print_module
from tensorweld.schedule.choices import choosing

SOURCES = {
    "general": 37,
    "folds": 6,
    "numerical": 4,
    "loops": 6,
    "masks": 6,
    "views": 6,
    "decoder": 3,
    "linalg": 16,
    "onnx": 16,
}
TARGETS = {"cpu-checked": 58, "cpu": 40, "opencl": 2}
_INEXACT = {"decoder": decoder_layer, "numerical": numerical_chain}
_NARROWER = [(), (), ("avx512f",), ("avx512f", "avx2", "avxvnni")]


@dataclass(frozen=True)
class Plan:
    seed: int
    source: str
    target: str
    through: str
    """A graph is compiled as it is, or printed as StableHLO, or optimized as that first."""
    numerics: Numerics
    rewrites: bool
    as_if_large: bool
    lacking: tuple[str, ...]
    declined: float
    """The share of optional decisions that are turned down."""
    other_schedules: bool
    threads: int

    @staticmethod
    def of(seed, source=None, target=None):
        rng = random.Random(f"plan {seed}")
        drawn = [rng.choices(list(table), list(table.values()))[0] for table in (SOURCES, TARGETS)]
        if (source or drawn[0], drawn[1]) == ("numerical", "opencl"):
            drawn[1] = "cpu"  # A GPU refuses the factorizations that need LAPACK.
        return Plan(
            seed,
            source or drawn[0],
            target or drawn[1],
            rng.choice(["graph", "graph", "text", "text", "optimized text"]),
            rng.choice([Numerics.DEFAULT] * 3 + [Numerics.STRICT]),
            rng.random() < 0.75,
            rng.random() < 0.5,
            rng.choice(_NARROWER),
            rng.choice([0, 0, 0, 0.1, 0.5]),
            rng.random() < 0.15,
            rng.choice([1, 1, 3]),
        )

    @property
    def labels(self):
        is_graph = self.source in _INEXACT or self.through == "graph"
        is_own = self.source in ("linalg", "onnx")
        return self.source if is_own else "graph" if is_graph else "stablehlo", self.target

    def accepts(self, decision):
        """By what it says and not by its number, so a smaller program gets the same answers."""
        words = self.declined and f"{self.seed} {describe(decision)}"
        return not words or zlib.crc32(words.encode()) / 2**32 >= self.declined

    @contextlib.contextmanager
    def settings(self):
        rng = random.Random(f"settings {self.seed}")
        with contextlib.ExitStack() as stack:
            stack.enter_context(bisecting(OptBisect(self.accepts)))
            stack.enter_context(warnings.catch_warnings(action="error", category=tw.RewriteWarning))
            if self.declined:  # A move whose second step is turned down may be undone and retried.
                warnings.filterwarnings("ignore", "rewriting was stopped")
            describe_host = native.small_machine if self.as_if_large else native.narrower_machine
            machine = describe_host(*self.lacking)
            stack.enter_context(mock.patch.object(pipeline, "host_machine", lambda: machine))
            if self.as_if_large:
                stack.enter_context(native.short_chains())
            if self.as_if_large and self.target == "opencl":
                stack.enter_context(mock.patch.object(gpu_pipeline, "MACHINE", machine))
                stack.enter_context(gpus.as_if_large())
                stack.enter_context(gpus.opencl_as_gpu())
            if self.other_schedules:
                stack.enter_context(choosing(schedules.at_random(rng, most_steps=2)))
            yield

    def choices(self, count):
        rng = random.Random(f"donation {self.seed}")
        donate = tuple(at for at in range(count) if rng.random() < 0.25)
        patterns = None if self.rewrites else ()
        return {"numerics": self.numerics, "patterns": patterns, "donate": donate}

    def trial(self, module, arguments, **more):
        choices = {**self.choices(len(arguments)), "threads": self.threads}
        target, _, checked = self.target.partition("-")
        return Invocation(module, arguments, choices, target, bool(checked), **more)

    def case(self, graph, inputs):
        target, _, checked = self.target.partition("-")
        options = Options(**self.choices(len(inputs)), checks_memory=bool(checked))
        return Case(graph, inputs, options, target, self.threads, Tolerance(), self.numerics)


class Subject(NamedTuple):
    describe: Callable
    run: Callable
    """Gives the results by name."""
    check: Callable
    """Asserts that they are right."""

    @property
    def text(self):
        return self.describe()


def _compiled(trial):
    return trial.results(lambda case: case.compiled(None))


def _meets(oracle, results):
    wrong = [comparison for comparison in oracle.compare(results) if not comparison.ok]
    assert not wrong, wrong[0]


def _with_exact_oracle(seed, make_region):
    """The first of a seed's programs whose results rounding cannot change."""
    for attempt in itertools.count():
        region, inputs = make_region(seed + (attempt << 40))
        region = Region.of(parameters(region.param_types), region.inline)
        data = np.random.default_rng(seed)
        inputs = inputs or [random_array(x, data, seed % 3 > 0) for x in region.param_types]
        known = dict(zip(region.params, map(leeway.Expected, inputs)))
        with contextlib.suppress(leeway.AmbiguousError):
            leeway.run(region.nodes, known)
            expected = tuple(known[result] for result in region.results)
            return programs.RandomProgram(Graph(region), tuple(inputs), expected, "")


def _graph_program(plan):
    seed, rng = plan.seed, random.Random(f"size {plan.seed}")
    if plan.source == "folds":
        return programs_folds.generate(seed)
    if plan.source == "general":
        dtypes = programs.DTYPES + (C64,) * (rng.random() < 0.1)
        options = {"max_extent": rng.choice([6, 20, 20, 70]), "kinds": programs.ALL_KINDS}
        if rng.random() < 0.15:
            options["long_extent"] = rng.choice([300, 1000, 5000])
        return programs.generate(seed, rng.randint(4, 14), dtypes=dtypes, **options)

    def views(seed):
        grower = Movements(random.Random(seed), rng.choice([F32, I32]))
        return region_of(grower.grow(rng.randint(4, 12))), None

    def masks(seed):
        return region_of(MaskPrograms(seed).program()), None

    makers = {"loops": loops.random_program, "masks": masks, "views": views}
    return _with_exact_oracle(seed, makers[plan.source])


def _with_weights(program, rng):
    """Some parameters become weights, on which work is done when the program is loaded."""
    main, given = program.graph.main, list(enumerate(program.inputs))
    fixed = {at for at, x in given if x.size and x.dtype.kind != "c" and rng.random() < 0.5}
    params = parameters(main.param_types[at] for at, _ in given if at not in fixed)
    free = iter(params)
    arguments = [
        ops.Weight(f"w{at}", ops.Literal(x)) if at in fixed else next(free) for at, x in given
    ]
    inputs = tuple(x for at, x in given if at not in fixed)
    return replace(program, graph=Graph(Region(params, main.inline(*arguments))), inputs=inputs)


def _from_graph(plan):
    if plan.source == "folds":  # Strict numerics keep the chain, and so its errors.
        plan = replace(plan, numerics=Numerics.DEFAULT)
    program, rng = _graph_program(plan), random.Random(f"weights {plan.seed}")
    if plan.through == "graph" and rng.random() < 0.3:
        program = _with_weights(program, rng)

    def run():
        if plan.through == "graph":
            return named(plan.case(program.graph, program.inputs).compiled(None))
        module = tw.parse(print_module(program.graph))
        if plan.through == "optimized text":
            module = tw.optimize(module, numerics=plan.numerics)
        return _compiled(plan.trial(module, program.inputs))

    return Subject(lambda: repr(program), run, lambda results: program.check([*results.values()]))


def _from_inexact_graph(plan):
    """Only these have a tolerance that covers fast numerics."""
    plan = replace(plan, numerics=Numerics.FAST) if plan.seed % 4 == 0 else plan
    case = plan.case(*_INEXACT[plan.source](plan.seed))
    return Subject(
        lambda: format_graph(case.graph),
        lambda: named(case.compiled(None)),
        functools.partial(_meets, case.oracle),
    )


def _from_linalg(plan):
    text, inputs, expected = programs_linalg.generate(plan.seed)

    def check(results):
        for actual, wanted in zip(results.values(), expected, strict=True):
            np.testing.assert_array_equal(actual, wanted, strict=True)

    return Subject(lambda: text, lambda: _compiled(plan.trial(tw.parse(text), inputs)), check)


def _from_onnx(plan):
    model, inputs = programs_onnx.generate(plan.seed)
    trial = plan.trial(tw.parse(model.SerializeToString()), inputs, peer=run_on_onnxruntime)
    return Subject(
        lambda: programs_onnx.describe(model),
        lambda: _compiled(trial),
        functools.partial(_meets, trial.oracle()[0]),
    )


def make(plan):
    makers = {"linalg": _from_linalg, "onnx": _from_onnx}
    makers |= dict.fromkeys(_INEXACT, _from_inexact_graph)
    return makers.get(plan.source, _from_graph)(plan)


def attempt(plan):
    """What is wrong with the results, if anything. The compiler's exceptions pass through."""
    subject = make(plan)
    with plan.settings():
        results = subject.run()
    try:
        subject.check(results)
    except AssertionError as error:
        return str(error) or "a result has the wrong type"
    return None


def warm_up():
    """Loads what every worker needs before they fork. It starts no thread and opens no device."""
    for name in ("legalize.driver", "frontends.onnx.program", "frontends.linalg.program"):
        importlib.import_module(f"tensorweld.{name}")
    text = programs_linalg.generate(0)[0]
    tw.parse(text)
    tw.compile(tw.parse(print_module(programs.generate(0).graph)), threads=1, checked=True)
