"""A sample of each fuzzer, the faults that they have found, and the driver's own verdicts."""

import argparse
import os
import signal
from unittest import mock

import jax.numpy as jnp
import numpy as np
import pytest
from tools.fuzz_workers import WrongResult, campaign

import tensorweld as tw
from support import damage, linalg, program_trials
from support.contrib import Draft
from support.gpu_trials import forcing
from support.toolchains import need_opencl
from tensorweld.backends.cpu import primitives
from tensorweld.backends.gpu.grid import Algorithm
from tensorweld.ir import ops


@pytest.mark.parametrize("source", program_trials.SOURCES)
def test_generated_programs_are_right_and_a_planted_fault_shows(source):
    plans = [program_trials.Plan.of(seed, source, "cpu-checked") for seed in range(60)]
    for plan in plans[: 3 if source in ("decoder", "numerical") else 8]:
        assert program_trials.attempt(plan) is None, plan
    with (
        mock.patch.dict(primitives._ON_FLOATS, {ops.Add: "fsub", ops.Mul: "fdiv"}),
        mock.patch.dict(primitives._ON_INTEGERS, {ops.Mul: "add"}),  # Counters still count.
    ):
        assert any(
            program_trials.attempt(plan) for plan in plans if source != "loops" or plan.rewrites
        )


@pytest.mark.parametrize("reader", damage.READERS)
def test_damaged_input_is_accepted_or_refused_with_a_message(reader, tmp_path):
    refusals = [damage.attempt(reader, seed, tmp_path) for seed in range(25)]
    assert None in refusals
    assert any(refusals)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_the_driver_names_the_seed_of_each_failure_and_resumes(tmp_path, capsys):
    def run(seed):
        if seed == 1:
            raise WrongResult("off by one")
        if seed == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        while seed == 4:
            pass
        return 1 / (seed - 5)

    options = argparse.Namespace(
        first=0, count=7, jobs=2, seconds=0.2, journal=tmp_path / "journal"
    )
    assert campaign(options, run, lambda seed: ["toy"], "programs") == 1
    *failures, summary = capsys.readouterr().out.splitlines()
    assert sorted(line.split(": ")[:2] for line in failures) == [
        [f"seed {seed} (toy)", outcome]
        for seed, outcome in ((1, "wrong"), (2, "crash"), (4, "hang"), (5, "error"))
    ]
    assert summary.startswith("7 programs: 1 wrong, 1 errors, 1 crashes, 1 hangs (7 toy;")
    assert campaign(options, lambda seed: 1 / (seed in (1, 2, 4, 5)), lambda _: [], "programs") == 0


def test_a_linalg_loop_of_one_trip_need_not_be_in_the_result():
    x, old = linalg.floats(3, 1), linalg.floats(3, seed=1)
    body = "%t = arith.subf %x, %o : f32\nlinalg.yield %t : f32"
    linalg.check(linalg.generic("i, j | i", "a", "b", body), [x, old], x[:, 0] - old)


def test_a_string_that_is_never_closed_is_refused_at_once():
    text = linalg.function(
        f'%r = linalg.copy "{"unclosed " * 20}', ["tensor<2xf32>"], ["tensor<2xf32>"]
    )
    with pytest.raises(tw.ParseError, match="closing string"):
        tw.parse(text)


def test_a_slice_whose_offset_spells_dynamic_lacks_an_operand():
    body = f"%r = tensor.extract_slice %a[{-(2**63)}] [1] [1] : !a to !r"
    with pytest.raises(tw.ParseError, match="too few operands"):
        tw.parse(linalg.function(body, ["tensor<2xf32>"], ["tensor<1xf32>"]))


def test_an_onnx_node_without_inputs_is_refused_by_name():
    draft = Draft()
    with pytest.raises(tw.ShapeError, match=r"node 'y0_0' \(Mul\)"):
        tw.parse(draft.model(draft.node("Mul"))).graph()


def test_a_sorted_scatter_whose_updates_are_all_alike_still_reads_its_keys(tmp_path):
    def repeated(x, update):
        return x.at[np.int32([1, 1, 1])].set(jnp.broadcast_to(update, 3))

    need_opencl()
    arguments = np.float32([5, 6, 7]), np.float32(2)
    with forcing("scatter", {"algorithm": Algorithm.SORTED}):
        assert tw.verify(repeated, *arguments, target="opencl", dump_dir=tmp_path)
    assert "= sort" in next(tmp_path.glob("*placed.txt")).read_text()
