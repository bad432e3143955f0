"""Ctrl-C and other signals during native code. Each script runs in a process of its own."""

import os
import signal
import subprocess
import sys

import jax
import numpy as np
import pytest

from support import native
from support.native_programs import run_script

SPIN = """
func.func @main(%n: tensor<i64>) -> tensor<i64> {
  %zero = stablehlo.constant dense<0> : tensor<i64>
  %one = stablehlo.constant dense<1> : tensor<i64>
  %r:2 = stablehlo.while(%i = %zero, %x = %one) : tensor<i64>, tensor<i64>
  cond {
    %go = stablehlo.compare NE, %i, %n : (tensor<i64>, tensor<i64>) -> tensor<i1>
    stablehlo.return %go : tensor<i1>
  } do {
    %next = stablehlo.add %i, %one : tensor<i64>
    %y = stablehlo.xor %x, %next : tensor<i64>
    stablehlo.return %next, %y : tensor<i64>, tensor<i64>
  }
  return %r#1 : tensor<i64>
}"""
"""With n a multiple of 4 it gives n + 1, and with -1 it does not end."""

PRELUDE = f"""
import os, signal, threading, time
import numpy as np
import tensorweld as tw
spin = lambda: tw.compile(tw.parse({SPIN!r}))

def outcome(call, number=signal.SIGINT, wait=lambda: None):
    threading.Timer(0.3, lambda: wait() or os.kill(os.getpid(), number)).start()
    try:
        return call()
    except BaseException as error:
        return repr(error)
"""


def lines_of(script):
    return run_script(PRELUDE + script.replace("\n        ", "\n")).splitlines()


def test_signals_during_a_compiled_loop():
    assert lines_of("""
        exe = spin()
        print(outcome(lambda: exe(-1)), exe(8)[0])

        def late(*_):
            raise TimeoutError("late")
        signal.signal(signal.SIGALRM, late)
        print(outcome(lambda: exe(-1), signal.SIGALRM))

        # A handler that returns lets the call go on.
        seen = []
        def patient(*_):
            seen.append(int(exe(4)[0]))
            signal.setitimer(signal.ITIMER_REAL, 0.3)
        signal.signal(signal.SIGINT, patient)
        print(outcome(lambda: exe(-1)), seen)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        other = threading.Thread(target=exe, args=[-1], daemon=True)
        other.start()
        print(outcome(lambda: exe(-1)), time.sleep(0.3), other.is_alive())
        """) == [
        "KeyboardInterrupt() 9",
        "TimeoutError('late')",
        "TimeoutError('late') [5]",
        "KeyboardInterrupt() None True",
    ]


def test_ctrl_c_under_jit():
    assert (
        lines_of("""
        import jax, jax.numpy as jnp
        from jax import lax
        from tensorweld.runtime.process import runtime

        def relax(x, n):
            step = lambda s: (s[0] % 9 + 1, jnp.roll(s[1], 1) * 0.5 + 1)
            return lax.while_loop(lambda s: s[0] != n, step, (0, x))[1]

        def pairs(x, n):
            return lax.cond(n < 0, lambda: jnp.sin(x[:, None] * x).sum(1) * 0, lambda: x + 1.75)

        x = jnp.zeros(1 << 18)
        inner = tw.jit(relax, specialize_argnums=())
        outer = jax.jit(inner)

        def nested(x, n):
            try:
                return outer(x, n).block_until_ready()
            except (jax.errors.JaxRuntimeError, ValueError):
                time.sleep(0)  # JAX reports the failure first

        def on_xlas_thread(x, n):
            return inner(jnp.sort(x), n)  # its operand is not ready, so XLA runs it later

        def until_interrupts_count(deadline):
            while not runtime()._signals.python_handler and time.monotonic() < deadline:
                time.sleep(0.05)

        for f in inner, tw.jit(pairs, specialize_argnums=()), nested, on_xlas_thread:
            f(x, 3).block_until_ready()
            deadline = time.monotonic() + 10 * (f is on_xlas_thread)
            call = lambda: f(x, -1).block_until_ready()
            print(outcome(call, wait=lambda: until_interrupts_count(deadline)), np.unique(f(x, 3)))
        """)
        == ["KeyboardInterrupt() [1.75]"] * 4
    )


def test_ctrl_c_stops_a_kernel_whose_every_task_would_take_hours():
    assert (
        lines_of("""
        import jax, jax.numpy as jnp
        x = np.ones(1 << 14, np.float32)
        wide = lambda x: x[:, None, None, None] * x[:, None, None] + x[:, None] * x
        text = jax.jit(lambda x: jnp.sin(wide(x)).sum()).lower(x).as_text()
        for numerics, threads in ("strict", 2), ("default", 1), ("default", 5):
            exe = tw.compile(tw.parse(text), numerics=numerics, threads=threads)
            print(outcome(lambda: exe(x)), spin()(8)[0])
        """)
        == ["KeyboardInterrupt() 9"] * 3
    )


def test_ctrl_c_stops_endless_loops_on_several_threads():
    assert lines_of("""
        import jax
        x = np.ones(1 << 14, np.float32)
        endless = jax.vmap(lambda x: jax.lax.while_loop(lambda x: x > 0, jax.numpy.cos, x))
        exe = tw.compile(tw.parse(jax.jit(endless).lower(x).as_text()), threads=3)
        print(outcome(lambda: exe(x)), exe(-x)[0].sum())
        """) == ["KeyboardInterrupt() -16384.0"]


def test_a_caller_that_only_waits_for_a_worker_hears_ctrl_c():
    assert lines_of("""
        from support.native_programs import endless_on_a_worker
        from tensorweld.runtime.program import LoadedProgram
        program = LoadedProgram(endless_on_a_worker(), threads=2)
        print(outcome(lambda: program(np.zeros((), np.int64))))
        """) == ["KeyboardInterrupt()"]


def test_ctrl_c_ends_the_command_quietly(tmp_path):
    (tmp_path / "spin.mlir").write_text(SPIN)
    script = """if True:
        import os, signal, sys, threading, numpy
        from tensorweld.cli import main
        from tensorweld.runtime.program import LoadedProgram
        numpy.save("n.npy", -1)
        call = LoadedProgram.__call__
        def pressed(*arguments):
            threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
            return call(*arguments)
        LoadedProgram.__call__ = pressed
        main(["run", "spin.mlir", "--input", "n.npy"])"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(
        [sys.executable, "-c", script],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        timeout=120,
    )
    assert (done.returncode, done.stdout, done.stderr.strip()) == (128 + signal.SIGINT, b"", b"")


@pytest.mark.parametrize(("size", "polls"), [(100, [0]), (1 << 23, range(4, 9))])
def test_a_loop_whose_work_is_copying_polls_as_often_as_its_copies_need(size, polls):
    def probe(x, trips):
        def trip(i, total):
            return jax.lax.optimization_barrier(x.at[i].set(total))[3 * i] + 1

        return jax.lax.fori_loop(0, trips, trip, np.float32(0))

    arguments = np.zeros(size, np.float32), np.array(8)
    assert native.count_polls(native.load(native.graph_of(probe, *arguments)), *arguments) in polls
