"""Child processes: their results, their deaths, and that none is left behind."""

import gc
import operator
import os
import signal
import sys
from functools import partial

import pytest

import tensorweld as tw
from support.stablehlo_text import one_op
from tensorweld.frontends.stablehlo import untrusted
from tensorweld.processes import Child, ChildDied, in_background, isolated


def is_running(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


def test_a_new_interpreter_serves_calls_until_it_is_dropped():
    child = Child()
    with pytest.raises(ZeroDivisionError):
        child.call(partial(operator.truediv, 1, 0))
    assert child.call(partial(print, "noise")) is None
    pid = child.call(os.getpid)
    assert pid != os.getpid() and is_running(pid)
    del child
    gc.collect()
    assert not is_running(pid)


def test_a_fork_runs_a_closure_and_its_death_is_explained():
    seen = []
    assert isolated(lambda: seen.append(1) or len(seen), 10) == 1 and not seen
    with pytest.raises(ChildDied, match=r"it crashed \(Abort"):
        isolated(os.abort, 10)
    with pytest.raises(ChildDied, match=r"it crashed \(exit status 3\)"):
        isolated(lambda: os._exit(3), 10)
    with pytest.raises(ChildDied, match="still running"):
        isolated(lambda: all(iter(lambda: 1, 0)), 0.05)


def test_background_work_is_awaited_and_may_fail(tmp_path, monkeypatch):
    with in_background(partial(os.mkdir, tmp_path / "made")), in_background(os.abort):
        pass
    monkeypatch.setattr(sys, "executable", str(tmp_path / "missing"))
    with in_background(partial(os.mkdir, tmp_path / "not made")):
        pass
    assert os.listdir(tmp_path) == ["made"]


def test_the_reader_of_bytecode_is_replaced_if_it_has_died(tmp_path, monkeypatch):
    bytecode = untrusted.MlirModule(one_op("negate", "f32[2]", "f32[2]").encode(), "p").bytecode()
    assert "negate" in str(tw.parse(bytecode))
    os.kill(untrusted._helpers[os.getpid()].call(os.getpid), signal.SIGKILL)
    assert "negate" in str(tw.parse(bytecode))
    monkeypatch.setattr(untrusted, "_helpers", {})
    monkeypatch.setattr(sys, "executable", "/bin/false")
    with pytest.raises(tw.UnsupportedError, match="'/bin/false' cannot start one"):
        tw.parse(bytecode)
