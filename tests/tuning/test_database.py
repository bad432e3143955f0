import json
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tensorweld as tw
from support.native import normal
from support.toolchains import need_opencl
from support.tuning import MadeUpClock
from tensorweld.cli import main
from tensorweld.compiler import pipeline, tuning
from tensorweld.runtime import cache_keys
from tensorweld.runtime.gpu.program import LoadedDeviceProgram
from tensorweld.tuning.database import CPU, TuningDatabase, TuningRecord

X = normal(300, 200)
WRITER = """
import itertools, sys
from tensorweld.tuning.database import CPU, TuningRecord, TuningDatabase
name, database = sys.argv[1], TuningDatabase(CPU)
for n in itertools.count():
    for key in ("shared", f"{name} {n % 5}"):
        database.put(key, TuningRecord({"writer": name, "padding": name * 5000}, n, True))
    if n == 5:
        print(flush=True)
"""


def sums(x):
    return jnp.square(x).sum(0)


def text(x=X):
    return jax.jit(sums).lower(x).as_text()


@pytest.fixture
def clock(monkeypatch):
    clock = MadeUpClock(lambda knobs, _: 0.5 if knobs.get("0.unroll") == 4 else 1)
    monkeypatch.setattr(tuning, "CLOCK", clock)
    return clock


@pytest.fixture
def compiled(monkeypatch):
    """The code of each program that was not found in the cache."""
    texts, lower = [], pipeline.lower

    def recording(*arguments):
        texts.append((program := lower(*arguments)).llvm)
        return program

    monkeypatch.setattr(pipeline, "lower", recording)
    return texts


def test_the_cache_notices_new_records_for_a_program_and_no_others(clock, compiled):
    module, other = tw.parse(text()), tw.parse(text(normal(300, 208)))
    tw.compile(module), tw.compile(other)
    tw.compile(module, tune=0.3)
    assert len(set(compiled)) == len(compiled) == 3
    readings = len(clock.timed)
    for executable in (tw.compile(module), tw.compile(module, tune=0.3)):
        np.testing.assert_allclose(executable(X)[0], sums(X), rtol=1e-5)
    tw.compile(other)
    assert (len(compiled), len(clock.timed)) == (3, readings)


def test_a_larger_budget_takes_an_unfinished_search_further(monkeypatch):
    monkeypatch.setattr(tuning, "CLOCK", clock := MadeUpClock())
    tw.compile(tw.parse(text()), tune=0.03)
    early = {json.dumps(knobs) for knobs in clock.timed}
    tw.compile(tw.parse(text()), tune=0.3)
    assert {json.dumps(knobs) for knobs in clock.timed} > early


def test_records_from_the_command_serve_jit(clock, compiled, tmp_path, capfd):
    tw.jit(sums)(X)
    (path := tmp_path / "sums.mlir").write_text(text())
    with pytest.raises(SystemExit, match="0"):
        main(["tune", str(path), "--budget", "0.3", "--json"])
    output, progress = capfd.readouterr()
    assert json.loads(output)["kernels"][0]["outcome"] == "tuned"
    assert "timing the whole program" in progress
    np.testing.assert_allclose(tw.jit(sums)(X), sums(X), rtol=1e-5)
    assert len(set(compiled)) == 2
    with pytest.raises(SystemExit, match="0"):
        main(["tune", str(path), "--budget", "0.3"])
    assert "2.00 times as fast" in capfd.readouterr().out


def test_a_gpu_record_serves_later_compiles_for_that_device(monkeypatch):
    need_opencl()
    monkeypatch.setattr(
        tuning, "CLOCK", MadeUpClock(lambda knobs, _: 2 - bool(knobs), candidates=1)
    )
    loaded, load = [], LoadedDeviceProgram.__init__
    monkeypatch.setattr(
        LoadedDeviceProgram, "__init__", lambda *xs: loaded.append(xs[2]) or load(*xs)
    )

    def launches(**options):
        executable = tw.compile(tw.parse(text()), "opencl", **options)
        return executable, (loaded[-1].source, loaded[-1].commands)

    (_, before), (_, tuned), (executable, later) = launches(), launches(tune=9), launches()
    assert before != tuned == later
    np.testing.assert_allclose(executable(X)[0], sums(X), rtol=1e-5)


def test_a_session_tunes_each_shape_when_it_first_runs(clock):
    parser = pytest.importorskip("onnx.parser")
    model = parser.parse_model("""
        <ir_version: 9, opset_import: ["" : 17]>
        sums (float[N, 200] x) => (float[200] y) { y = ReduceSumSquare<axes=[0], keepdims=0>(x) }
    """)
    session = tw.onnx.InferenceSession(model, tune=True)
    assert not clock.timed
    np.testing.assert_allclose(session.run(None, {"x": X})[0], sums(X), rtol=1e-5)
    assert {"0.unroll": 4} in clock.timed


def test_a_compile_uses_its_records_even_if_the_disk_takes_none(clock, compiled, own_cache):
    own_cache.write_text("not a folder")
    tw.compile(tw.parse(text())), tw.compile(tw.parse(text()), tune=0.3)
    assert len(set(compiled)) == 2


@pytest.mark.parametrize("tune", [-1, float("nan"), float("inf"), "yes", [1]])
def test_a_budget_that_is_no_number_of_seconds_is_refused(tune):
    with pytest.raises(tw.ArgumentError, match="tune must be"):
        tw.compile(tw.parse(text()), tune=tune)
    with pytest.raises(tw.ArgumentError, match="tune must be"):
        tw.jit(sums, tune=tune)


def test_what_has_no_schedules_of_ours_is_refused():
    with pytest.raises(tw.ArgumentError, match="no schedules"):
        tw.compile(tw.parse(text()), "reference", tune=True)
    with pytest.raises(tw.ArgumentError, match="XLA picks"):
        tw.jit(sums, backend="xla", tune=True)


def test_a_record_holds_for_one_device_and_one_version(monkeypatch):
    TuningDatabase(CPU).put("kernel", record := TuningRecord({"rows": 4}, 1.0, True))
    assert (TuningDatabase(CPU).get("kernel"), TuningDatabase("a GPU").get("kernel")) == (
        record,
        None,
    )
    monkeypatch.setattr(cache_keys, "_environment", lambda: b"the next release")
    assert TuningDatabase(CPU).get("kernel") is None


def test_a_damaged_record_is_no_record(own_cache):
    TuningDatabase(CPU).put("kernel", TuningRecord({"rows": 4}, 1.0, True))
    (path,) = own_cache.glob("tuning/*/*")
    path.write_bytes(path.read_bytes().replace(b'"rows": 4', b'"rows": 5'))
    assert TuningDatabase(CPU).get("kernel") is None


def test_concurrent_writers_lose_nothing_even_if_they_are_killed(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", ":".join(sys.path))
    command = [sys.executable, "-c", WRITER]
    writers = {name: subprocess.Popen([*command, name], stdout=subprocess.PIPE) for name in "abc"}

    def is_whole(key):
        schedule = TuningDatabase(CPU).get(key).schedule
        return schedule["padding"] == schedule["writer"] * 5000

    try:
        assert all(writer.stdout.readline() for writer in writers.values())
        assert all(is_whole("shared") for _ in range(100))
    finally:
        for writer in writers.values():
            writer.kill()
            writer.communicate()
    assert all(map(is_whole, ["shared", *(f"{name} {n}" for name in writers for n in range(5))]))
