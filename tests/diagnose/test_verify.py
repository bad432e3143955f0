"""What `verify` accepts, what it reports, and the faults that it must trace."""

import json
import os
import shlex
import signal
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tensorweld as tw
from support import faults
from support.contrib import Draft
from support.native import normal
from support.stablehlo_text import one_op
from support.toolchains import need_opencl
from support.xla import op_names
from tensorweld.backends.cpu import primitives
from tensorweld.cli import main
from tensorweld.compiler import targets
from tensorweld.diagnose.faults import cases
from tensorweld.frontends.onnx.ops import arithmetic
from tensorweld.fusion import loop_fusion, roots
from tensorweld.ir import ops
from tensorweld.memory import arena

LINALG = Path(__file__).parents[1] / "cases" / "linalg"
X, W = normal(240, 32), normal(32, 32) / 4


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs a command line in an empty folder, and returns its status, output and messages."""
    monkeypatch.chdir(tmp_path)

    def run(line):
        with pytest.raises(SystemExit) as exit_:
            main(shlex.split(line)[1:])
        return exit_.value.code, *capsys.readouterr()

    return run


def assert_small_and_reproduced(found, command):
    assert found.reduced.reproduces
    assert len(op_names(tw.load(found.reduced.program))) <= found.reduced.ops <= 10
    status, output, _ = command(f"{found.reduced.command} --bisect --json")
    assert (status, json.loads(output)["culprit"]["decision"]) == (1, found.culprit.decision)


def test_a_rule_that_takes_a_false_rank_0_mask_for_live_is_named_and_reduced(command):
    Path("store.mlir").write_text(faults.MASKED_STORE)
    Path("mine.py").write_text(faults.FALSE_MASK_RULE)
    assert command("tensorweld verify store.mlir")[0] == 0
    with faults.forgetting_rules():
        status, output, _ = command(
            "tensorweld verify store.mlir --rules mine.py --bisect --reduce"
        )
    assert status == 1
    for words in (
        "result1: f64[8]: 1 of 8 elements wrong\n    worst at [0]",
        "Stage: rewrite\nAt fault: the rule live_point turned Scatter",
        "Place: store.mlir:15:10",
        "The rule is your own, from mine.py:6",
        "With --exclude live_point the results are right",
    ):
        assert words in output
    assert op_names(tw.load("store.reduced/program.mlir")) == ["scatter"]
    with faults.forgetting_rules():
        assert command(Path("store.reduced/command.txt").read_text())[0] == 1
    assert (
        command("tensorweld verify store.reduced/program.mlir -i store.reduced/inputs.npz")[0] == 0
    )


@pytest.mark.parametrize(
    ("plant", "stage", "decision"),
    [
        (faults.any_axis_shared, "fusion", "share"),
        (faults.any_overwrite_safe, "memory", "overwrite"),
    ],
)
def test_a_bad_fusion_and_an_unsafe_overwrite_are_named_and_reduced(
    plant, stage, decision, command
):
    assert tw.verify(faults.mixed_rows, X, W)
    # The bad fusion reads unset memory, where an earlier run may have left the right values.
    checked = stage == "fusion"
    with plant():
        found = tw.verify(faults.mixed_rows, X, W, checked=checked, bisect=True, reduce="small")
        assert (found.ok, found.culprit.stage, found.culprit.decision) == (False, stage, decision)
        assert "faults.py:" in found.culprit.place
        assert ("kernels are wrong on the interpreter" in str(found)) == (stage == "fusion")
        assert_small_and_reproduced(found, command)
    assert command(found.reduced.command)[0] == 0


def test_a_fault_inside_a_loop_is_reduced_out_of_it(tmp_path, command):
    def simulate(x, y):
        def step(i, state):
            a, b = state
            b = jnp.where(a > b, a * 3 + b, jnp.roll(b, 1)) % 17
            return jnp.maximum(a ^ b, b - i), b + jnp.sum(a) % 5

        return jax.lax.fori_loop(0, 40, step, (x * 2, y + 1))

    source = "import tensorweld as tw\nfrom tensorweld.ir import ops\n"
    source += "tw.rule(ops.Xor, name='xor_is_or')(lambda op: op.x | op.y)\n"
    with faults.users_rules(tmp_path / "mine.py", source):
        x = np.arange(12, dtype=np.int32)
        found = tw.verify(simulate, x, x[::-1], bisect=True, reduce="small")
        assert (found.culprit.rule, found.reduced.ops) == ("xor_is_or", 1)
        assert_small_and_reproduced(found, command)


def test_memory_that_is_reused_too_soon_is_named():
    pack = arena._pack

    def hasty(buffers, *rest):
        return pack([(first, max(last - 1, first), size) for first, last, size in buffers], *rest)

    def chain(x):
        return x @ (x @ (x @ x).T).T

    with mock.patch.object(arena, "_pack", hasty):
        assert tw.verify(chain, normal(60, 60), bisect=True).culprit.decision == "release"


def test_a_fault_in_no_optional_decision_is_said_to_be_so():
    with mock.patch.dict(primitives._ON_FLOATS, {ops.Sub: "fadd"}):
        found = tw.verify(faults.mixed_rows, X, W, bisect=True)
    assert (found.culprit.stage, found.culprit.decision) == ("code generation", None)
    assert "No optional decision is at fault" in str(found)


@pytest.mark.parametrize("target", ["cpu", "opencl"])
def test_a_fault_in_fusion_is_told_from_one_in_code_generation(target):
    """Both turn a subtraction round, and need no optional decision to show."""
    if target == "opencl":
        need_opencl()
    real = roots.element

    def swapped(node, at, site):
        return real(ops.Sub(node.y, node.x) if isinstance(node, ops.Sub) else node, at, site)

    module = tw.parse(one_op("subtract", "f32[40] f32[40]", "f32[40]"))
    with mock.patch.object(roots, "element", swapped):
        culprit = tw.verify(module, target=target, bisect=True).culprit
    assert (culprit.stage, culprit.decision) == ("fusion", None)
    if target == "cpu":
        with mock.patch.dict(primitives._ON_FLOATS, {ops.Sub: "fadd"}):
            assert tw.verify(module, bisect=True).culprit.stage == "code generation"


def test_a_decision_that_only_exposes_a_fault_in_code_generation_is_not_blamed_on_fusion():
    real = primitives.FunctionBuilder.intrinsic

    def swapped(out, name, *xs):
        return real(out, name, *(xs[::-1] if name == "fma" else xs))

    with mock.patch.object(primitives.FunctionBuilder, "intrinsic", swapped):
        found = tw.verify(lambda x, y, z: x * y + z, X[0], X[1], X[2], bisect=True)
    assert (found.culprit.stage, found.culprit.decision) == ("code generation", "respell")
    assert "finds no fault in the kernels" in str(found)


def test_an_exception_in_the_compiler_is_bisected_too():
    def softmax_parts(x):
        return (y := jnp.exp(x)), y * y.sum(1, keepdims=True), y - 1

    real = loop_fusion.fuse_loops

    def fragile(kernel, *others):
        assert len(kernel.stages) == 1
        return real(kernel, *others)

    with mock.patch("tensorweld.fusion.tile_and_fuse.fuse_loops", fragile):
        found = tw.verify(softmax_parts, X, bisect=True)
    assert "AssertionError in fragile" in found.problem
    assert found.culprit.stage == "fusion"


def test_a_crash_and_a_hang_are_findings(monkeypatch):
    module = tw.parse(one_op("negate", "f32[4]", "f32[4]"))
    monkeypatch.setattr(cases, "_LEAST_SECONDS", 0.2)
    monkeypatch.setattr(cases, "_SLOWDOWN", 0)

    def crash(x):
        os.kill(os.getpid(), signal.SIGSEGV)

    def hang(x):
        while True:
            pass

    for run, words in (crash, "crashed (Segmentation fault"), (hang, "still running"):
        with mock.patch.dict(targets.TARGETS, cpu=lambda *_, run=run: targets.Runner(run, None)):
            assert words in tw.verify(module).problem


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda y: np.where([0, 0, 1, 0], np.nan, y), "at [2]: got nan, expected -3"),
        (lambda y: np.where([0, 1, 0, 0], -y, y), "at [1]: got inf, expected -inf"),
        (np.nan_to_num, "2 of 4 elements wrong"),
        (lambda y: y * np.float32([1, 1, 1, 1.0001]), "at [3]: got -1.0001"),
        (lambda y: y[None], "it is f32[1,4], not f32[4]"),
        (lambda y: y.astype(np.float64), "it is f64[4], not f32[4]"),
    ],
)
def test_every_kind_of_difference_fails(spoil, words):
    module, x = (
        tw.parse(one_op("negate", "f32[4]", "f32[4]")),
        np.float32([np.nan, np.inf, 3, 1e-9]),
    )
    assert "1 of 4 NaN on both sides" in str(tw.verify(module, x))
    runner = targets.Runner(lambda x: (spoil(-x),), None)
    with mock.patch.dict(targets.TARGETS, cpu=lambda *_: runner):
        found = tw.verify(module, x)
    assert not found
    assert words in str(found)
    assert json.loads(found.json(), parse_constant=pytest.fail)["ok"] is False


def test_large_integers_and_arguments_must_not_change():
    module, x = tw.parse(one_op("negate", "i64[2]", "i64[2]")), np.int64([2**62, 5])
    for run, words in (
        (lambda x: (np.int64([1, 0]) - x,), "at [0]"),
        (lambda x: (np.negative(x, out=x),), "argument 0 was overwritten"),
    ):
        with mock.patch.dict(targets.TARGETS, cpu=lambda *_, run=run: targets.Runner(run, None)):
            assert words in str(tw.verify(module, x))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: (x @ w) - (x @ w).mean(),
        lambda x, w: jnp.floor(jnp.tanh(x @ w) * 2**18),
        lambda x, w: ((x @ w).astype(jnp.bfloat16) - 1).astype(jnp.float32) @ w,
        lambda x, w: x[:6, :6] @ jnp.linalg.solve(x[:6, :6], w[:6]) - w[:6],
        lambda x, w: jnp.fft.irfft(jnp.fft.rfft(x)) - x,
    ],
)
def test_what_rounding_can_explain_passes_unless_the_tolerance_is_fixed(function):
    found = tw.verify(function, X, W)
    assert found, found
    assert found.results[0].sensitive
    assert not tw.verify(function, X, W, rtol=1e-5)


def test_a_small_fault_is_seen_behind_cancellation():
    def nudged(graph, options, threads):
        run = real(graph, options, threads).run
        return targets.Runner(lambda *xs: (run(*xs)[0] + np.float32(1e-4) * (X[7, 9] == X),), None)

    real = targets.TARGETS["cpu"]
    with mock.patch.dict(targets.TARGETS, cpu=nudged):
        (result,) = tw.verify(lambda x, w: x @ w, X, W).results
    assert (result.wrong, result.worst.index) == (1, (7, 9))


def test_nothing_is_read_from_the_cache_or_written_to_it(tmp_path, monkeypatch):
    module = tw.parse(one_op("subtract", "f32[40] f32[40]", "f32[40]"))
    monkeypatch.setenv("TENSORWELD_CACHE_DIR", str(tmp_path))
    tw.compile(module)
    before = sorted(tmp_path.rglob("*"))
    with mock.patch.dict(primitives._ON_FLOATS, {ops.Sub: "fadd"}):
        assert not tw.verify(module, bisect=True)
    assert sorted(tmp_path.rglob("*")) == before != []


@pytest.mark.parametrize(
    ("name", "options"),
    [("07_tiled_loop", "--against xla"), ("08_csr_matvec", "--checked"), ("02_inplace_update", "")],
)
def test_linalg_programs_agree(name, options, command):
    text = (LINALG / f"{name}.mlir").read_text()
    Path("p.mlir").write_text(text.replace("?", "12"))
    status, output, _ = command(f"tensorweld verify p.mlir {options}")
    assert (status, output[:14]) == (0, "OK: cpu agrees")


def test_a_mistaken_import_shows_only_against_a_peer_and_names_its_node(command):
    draft = Draft()
    x = draft.input(X[:5], "x", ["rows", 32])
    shifted = draft.node("Sub", draft.node("Relu", draft.node("MatMul", x, W)), x)
    Path("m.onnx").write_bytes(draft.model(draft.node("Softmax", shifted)).SerializeToString())
    line = "tensorweld verify m.onnx --shape x=5x32"
    assert command(f"{line} --against onnxruntime")[0] == 0
    with mock.patch.dict(arithmetic._SAME, Sub=ops.Add):
        assert command(line)[0] == 0
        status, output, _ = command(f"{line} --against onnxruntime --bisect --reduce --json")
        found = json.loads(output)
        assert (status, found["culprit"]["stage"]) == (1, "import")
        assert found["culprit"]["place"] == f"node '{shifted}' (Sub)"
        assert command(found["reduced"]["command"])[0] == 1


@pytest.mark.parametrize(
    ("target", "last"), [("cpu", ["code.ll", "assembly.s"]), ("opencl", ["code.cl"])]
)
def test_every_stage_is_dumped(target, last, tmp_path):
    if target == "opencl":
        need_opencl()

    def program(x):
        rows = jax.lax.fori_loop(
            0, 50, lambda i, y: y.at[i + 1].add(jnp.sin(y[i]) / 2), jnp.sort(x)
        )
        return jax.lax.cond(x[0, 0] > 0, jnp.tanh, jnp.exp, rows)

    assert tw.verify(program, X, target=target, dump_dir=tmp_path)
    files = {path.name[3:]: path.read_text() for path in sorted(tmp_path.glob("[0-9]*"))}
    assert list(files)[:3] == ["imported.txt", "rewritten.txt", "legalized.txt"]
    assert list(files)[-len(last) :] == last
    assert all(words in files["placed.txt"] for words in ("while", "branch on", "tanh("))
    assert ". inline: " in (tmp_path / "decisions.txt").read_text()


def test_a_jitted_function_keeps_its_options_keys_and_callbacks():
    def noisy(key, x, scale):
        doubled = jax.pure_callback(lambda y: np.asarray(y) * 2, x, x)
        return doubled - jax.random.uniform(key, x.shape) * scale

    fast = tw.jit(noisy, donate_argnums=1, numerics="strict")
    assert tw.verify(fast, jax.random.key(0), X[0], 2.0)
    with mock.patch.dict(primitives._ON_FLOATS, {ops.Sub: "fadd"}):
        found = tw.verify(fast, jax.random.key(0), X[0], 2.0, reduce=True)
    assert not found
    assert "a file cannot hold callbacks" in str(found)


def test_a_jitted_function_is_verified_on_its_own_target_unless_another_is_given():
    need_opencl()
    on_device = tw.jit(jnp.tanh, target="opencl")
    found = [tw.verify(on_device, X[0]), tw.verify(on_device, X[0], target="cpu")]
    assert [(x.ok, x.target) for x in found] == [(True, "opencl"), (True, "cpu")]


def test_arguments_come_by_position_by_name_or_from_a_seed():
    module = tw.parse(one_op("subtract", "f32[3] f32[3]", "f32[3]"))

    def expected(*args, **options):
        with mock.patch.dict(primitives._ON_FLOATS, {ops.Sub: "fadd"}):
            return tw.verify(module, *args, **options).results[0].worst.expected

    assert expected([5, 5, 5], [1, 1, 1]) == expected(inputs={"x1": [1] * 3, "x0": [5] * 3}) == 4
    assert expected(seed=1) == expected(seed=1) != expected(seed=2)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--against numpy", "against must be one of"),
        ("--against onnxruntime", "runs only ONNX"),
        ("--target reference", "is the interpreter"),
        ("--target opencl --checked", "checked mode is for"),
        ("--rtol nan", "rtol must be"),
        ("--dump-dir p.mlir", "not a folder"),
    ],
)
def test_bad_options_get_one_message(options, words, command):
    Path("p.mlir").write_text(one_op("negate", "f32[4]", "f32[4]"))
    status, output, messages = command(f"tensorweld verify p.mlir {options}")
    assert (status, output) == (2, "")
    assert words in messages
