import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import tensorweld as tw
from support import native
from support.native import graph_of, normal
from support.quantized import Matrix, graph_on
from support.toolchains import need_opencl
from support.tuning import MadeUpClock, tune
from tensorweld.compiler import pipeline, tuning
from tensorweld.compiler.options import Options
from tensorweld.schedule import nests, tiling
from tensorweld.tuning import validation
from tensorweld.tuning.measure import Clock

X = normal(300, 200)


def sums(x):
    return jnp.square(x).sum(0)


def matmul():
    return graph_of(jnp.matmul, normal(24, 32), normal(32, 64))


def reduction():
    return graph_of(sums, X)


def int4_matvec():
    return graph_on(Matrix(256, 512).times, normal(1, 512))


def outcomes(report):
    return [kernel.outcome for kernel in report.kernels if kernel.outcome != "skipped"]


def code(graph):
    return pipeline.lower(graph, Options()).llvm


def prefers_unrolling(knobs, is_whole):
    return 0.5 if knobs.get("0.unroll") == 4 else 1


@pytest.mark.parametrize("target", ["cpu", "opencl"])
@pytest.mark.parametrize("make", [matmul, reduction, int4_matvec])
def test_it_tries_eight_schedules_with_code_of_their_own(make, target):
    if target == "opencl":
        need_opencl()
    report = tune(make(), MadeUpClock(candidates=8), target=target)
    assert max(kernel.tried for kernel in report.kernels) >= 8
    assert not any(kernel.wrong or kernel.failed for kernel in report.kernels)


def test_a_winner_is_used_by_later_compiles_and_by_no_other_kernel():
    other = graph_of(sums, normal(300, 208))
    before, others = code(reduction()), code(other)
    report = tune(reduction(), MadeUpClock(prefers_unrolling, noise=0.1))
    assert report.kernels[0].outcome == "tuned"
    assert report.kernels[0].schedule["0.unroll"] == 4
    assert report.speedup == pytest.approx(2, rel=0.2)
    assert (code(reduction()) != before, code(other) == others) == (True, True)
    results = [native.run(reduction(), [X], threads=n, rewrites=True)[0] for n in (1, 2, 5)]
    np.testing.assert_allclose(results[0], sums(X), rtol=1e-5)
    assert len({result.tobytes() for result in results}) == 1


@pytest.mark.parametrize(("gain", "noise"), [(0.0, 0.3), (0.01, 0.0)])
def test_the_default_stays_unless_the_gain_exceeds_the_noise(gain, noise):
    before = code(reduction())
    report = tune(reduction(), MadeUpClock(lambda knobs, _: 1 - gain * bool(knobs), noise))
    assert report.kernels[0].tried > 3
    assert set(outcomes(report)) == {"default"}
    assert code(reduction()) == before


def test_timings_are_interleaved_so_that_a_drift_fools_nothing():
    clock = MadeUpClock(lambda *_: 2 * 0.999 ** len(clock.timed))
    assert set(outcomes(tune(reduction(), clock))) == {"default"}


def test_a_gain_that_the_whole_program_does_not_show_is_not_kept():
    before = code(reduction())
    clock = MadeUpClock(lambda knobs, is_whole: 1 if is_whole else prefers_unrolling(knobs, False))
    assert outcomes(tune(reduction(), clock))[0] == "unconfirmed"
    assert code(reduction()) == before


def test_a_record_that_slows_another_program_is_revoked():
    before = code(reduction())
    tune(reduction(), MadeUpClock(prefers_unrolling))
    report = tune(reduction(), MadeUpClock(lambda knobs, _: 1 + bool(knobs)))
    assert outcomes(report)[0] == "revoked"
    assert code(reduction()) == before


class FewCandidates(MadeUpClock):
    """Its readings are real."""

    def seconds(self, *arguments):
        super().seconds(*arguments)
        return Clock().seconds(*arguments)


def test_it_recovers_from_a_default_planted_to_be_bad(monkeypatch):
    """Tiles of one element take several times as long, which no noise hides."""
    monkeypatch.setattr(
        tiling, "_choose_tile", lambda kernel, *_: ((1,) * len(kernel.extents), True)
    )
    x = normal(4000)
    graph = graph_of(lambda x: jnp.tanh(jnp.sin(x)), x)
    report = tune(graph, FewCandidates(), threads=1)
    assert outcomes(report) == ["tuned"]
    assert report.kernels[0].schedule["tile0"] > 1
    np.testing.assert_allclose(native.run(graph, [x])[0], np.tanh(np.sin(x)), atol=1e-6)


@pytest.mark.parametrize("fault", ["drops a term", "writes nothing", "does not compile"])
def test_a_faulty_candidate_is_never_timed(monkeypatch, fault):
    places, write = nests.NestBuilder._places, nests.NestBuilder._write

    def faulty_places(self, axis, first, step):
        is_hit = self._stage.knobs.unroll and axis in self._stage.reduce_axes and step > 1
        return places(self, axis, first, step)[: -1 if is_hit else None]

    def faulty_write(self, *arguments):
        if self._stage.knobs.unroll and fault == "does not compile":
            raise RuntimeError("out of registers")
        return [] if self._stage.knobs.unroll else write(self, *arguments)

    if fault == "drops a term":
        monkeypatch.setattr(nests.NestBuilder, "_places", faulty_places)
    else:
        monkeypatch.setattr(nests.NestBuilder, "_write", faulty_write)
    clock = MadeUpClock(prefers_unrolling, candidates=3)
    kernel = tune(reduction(), clock).kernels[0]
    assert (kernel.failed if fault == "does not compile" else kernel.wrong) > 0
    assert kernel.outcome == "default"
    assert not any("0.unroll" in knobs for knobs in clock.timed)


def test_strict_numerics_stay_exact():
    before = native.run(reduction(), [X], numerics="strict", rewrites=True)[0]
    clock = MadeUpClock(lambda knobs, _: 0.8 ** len(knobs))
    assert outcomes(tune(reduction(), clock, numerics="strict")) == ["tuned"]
    after = native.run(reduction(), [X], numerics="strict", rewrites=True)[0]
    assert after.tobytes() == before.tobytes()


def test_the_budget_goes_to_the_kernel_in_the_loop():
    def program(x, y):
        return sums(x), lax.fori_loop(0, 900, lambda _, y: y / jnp.square(y).sum(0)[::-1], y)

    clock = MadeUpClock(candidates=1000)
    report = tune(graph_of(program, X, normal(90, 100)), clock, 0.3)
    assert {kernel.runs for kernel in report.kernels if kernel.tried} == {900}
    assert clock.now() < 0.4


def test_it_calls_no_callback_and_ends_where_the_program_would_not():
    calls = []

    def program(x):
        jax.debug.callback(calls.append, x[0, 0])
        return lax.while_loop(lambda x: x[0, 0] != 1, lambda x: x / (1 + sums(x)), x)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tuning, "CLOCK", Watching())
        tw.jit(program, tune=100).lower(X)
        assert tuning.CLOCK.whole_runs > 0
    assert not calls


class Watching(MadeUpClock):
    """It really runs what it times."""

    whole_runs = 0

    def __init__(self):
        super().__init__(lambda knobs, _: 0.5 if knobs else 1)

    def seconds(self, variant, way, buffers, calls):
        variant.runs[way](buffers)
        self.whole_runs += variant.workload.kind is None
        return super().seconds(variant, way, buffers, calls)


def test_agreement_allows_for_rounding_and_no_more():
    expected = np.array([1e-9, -3, 2, np.nan, np.inf, 1e20], np.float32)
    assert validation.agree(expected * np.float32(1 + 1e-6) + np.float32(1e-6), expected, 1e-4)
    assert validation.agree(expected, expected, 0)
    assert not validation.agree(np.nextafter(expected, np.float32(0)), expected, 0)
    for at in range(len(expected)):
        wrong = expected.copy()
        wrong[at] = 7
        assert not validation.agree(wrong, expected, 1e-4)
