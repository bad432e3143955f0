"""Executables across `fork`, at the interpreter's exit, and once they are dropped."""

import ctypes
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

import tensorweld as tw
from support.native_programs import halve, run_script
from tensorweld.cached import cached_property
from tensorweld.ir import node
from tensorweld.runtime import llvm
from tensorweld.runtime.program import LoadedProgram

BUSY_THREADS = """
import itertools, os, signal, threading, time, warnings
import numpy as np
import tensorweld as tw
from support.stablehlo_text import one_op

def sine(size):
    exe = tw.compile(tw.parse(one_op("sine", f"f32[{size}]", f"f32[{size}]")), threads=2)
    x = np.linspace(0, 1, size, dtype=np.float32)
    return lambda: np.allclose(exe(x)[0], np.sin(x))

def for_ever(work):
    threading.Thread(target=all, args=[map(work, itertools.count())], daemon=True).start()

call = sine(1 << 20)
for_ever(lambda n: call())
for_ever(lambda n: sine(100 + n)())
"""


def test_a_child_calls_and_compiles_though_other_threads_were_doing_so_at_the_fork():
    script = """
warnings.simplefilter("ignore")
for n in range(6):
    time.sleep(0.03)
    if not os.fork():
        signal.alarm(60)
        os._exit(not (call() and sine(n + 1)()))
    print(os.wait()[1])"""
    assert run_script(BUSY_THREADS + script).split() == ["0"] * 6


def test_a_cached_property_that_is_being_computed_holds_up_no_other_instance():
    class Gate:
        def __init__(self, work):
            self.work = work

        @cached_property
        def value(self):
            return self.work()

    with ThreadPoolExecutor(1) as pool:
        outer = Gate(lambda: [pool.submit(lambda: Gate(lambda: 7).value).result(timeout=20)])
        assert outer.value == [7]
    assert outer.value is outer.value


def test_the_interpreter_exits_while_daemon_threads_call_and_compile():
    script = "import atexit\natexit.register(lambda: print(call(), sine(7)()))\ntime.sleep(0.2)"
    assert run_script(BUSY_THREADS + script) == "True True\n"


def test_a_dropped_executable_leaves_no_code_and_no_node(monkeypatch):
    def varied(x):
        y = jax.lax.fori_loop(0, 3, lambda i, x: jax.nn.softmax(x @ x.T) @ x.at[i].add(1), x)
        return y.cumsum(0), y.argmax(1), y[::-1].sort(0)

    def cycle(size):
        x = np.ones((size, 40), np.float32)
        tw.compile(tw.parse(jax.jit(varied).lower(x).as_text()))(x)
        while gc.collect():
            pass
        return len(node._NODES), len(libraries)

    libraries, link = weakref.WeakSet(), llvm.Library.__init__
    cycle(99)
    monkeypatch.setattr(llvm.Library, "__init__", lambda *xs: libraries.add(xs[0]) or link(*xs))
    nodes, _ = cycle(100)
    assert cycle(101) <= (nodes, 0) and not libraries


@pytest.mark.skipif(not hasattr(ctypes.CDLL(None), "mallinfo2"), reason="asks glibc for its heap")
def test_llvm_keeps_next_to_nothing_of_a_dropped_program():
    class Heap(ctypes.Structure):
        _fields_ = (("counts", ctypes.c_size_t * 10),)

    heap = ctypes.CFUNCTYPE(Heap)(("mallinfo2", ctypes.CDLL(None)))
    used, count = [], llvm._LIBRARIES_IN_A_LINKER
    for first in (1, 1 + count):
        for size in range(first, first + count):
            LoadedProgram(halve(size))
        gc.collect()
        used.append(heap().counts[7])
    assert (used[1] - used[0]) / count < 6000
