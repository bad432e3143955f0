"""Calling a loaded program: arguments, results, arenas, linked data and host calls."""

import ctypes
import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from support.native_programs import entry, halve, tally
from tensorweld.errors import ArgumentError, HostCallError, LimitError
from tensorweld.ir.ops import ForeignFunction, HostFunction
from tensorweld.ir.types import F32, I64, TensorType
from tensorweld.runtime.abi import Literal, NativeProgram, Stats
from tensorweld.runtime.process import runtime
from tensorweld.runtime.program import LoadedProgram

SCALAR = TensorType((), I64)
VECTOR = TensorType((4,), F32)


def arena_address(**options):
    body = "store i8 1, ptr %arena\nstore ptr %arena, ptr %b0\nret i32 0"
    return NativeProgram(entry(body, 1), (), (SCALAR,), **options)


def calling(function):
    body = "%status = call i32 %host_call(ptr %context, i64 0, ptr %buffers)\nret i32 %status"
    host_function = HostFunction("callback", function, (VECTOR,), (VECTOR,))
    native = NativeProgram(entry(body, 2), (VECTOR,), (VECTOR,), host_functions=(host_function,))
    return LoadedProgram(native)


@pytest.mark.parametrize("size", [0, 5, 100_003, 1_500_000])
def test_results_are_new_arrays_and_large_ones_are_aligned(size):
    program = LoadedProgram(halve(size))
    x = np.arange(size, dtype=np.float32)
    first, second = program(x)[0], program(x + 2)[0]
    np.testing.assert_array_equal(first, x / 2)
    np.testing.assert_array_equal(second, x / 2 + 1)
    assert first.flags.writeable
    assert size < 100 or first.ctypes.data % 64 == 0


@pytest.mark.parametrize(
    "arguments",
    [
        (),
        ([1.0] * 4,),
        (np.zeros(5, np.float32),),
        (np.zeros(8, np.float32)[::2],),
        (np.zeros(17, np.uint8)[1:].view(np.float32),),
    ],
)
def test_arguments_that_native_code_cannot_read_are_refused(arguments):
    with pytest.raises(ArgumentError, match="argument"):
        LoadedProgram(halve(4))(*arguments)


def test_a_donated_argument_becomes_the_result_unless_it_is_read_only_or_shared():
    program = LoadedProgram(tally(4))
    one, visits = np.array(1), np.full(4, 2)
    assert np.shares_memory(program(one, one, visits)[0], visits)
    assert visits.tolist() == [3, 2, 2, 2]
    assert program(one, visits[1:2].reshape(()), visits)[0].tolist() == [4, 3, 2, 2]
    visits.flags.writeable = False
    assert program(one, one, visits)[0].tolist() == [4, 2, 2, 2]
    assert visits.tolist() == [3, 2, 2, 2]


def test_the_arena_is_aligned_reused_and_given_back():
    program = LoadedProgram(arena_address(arena_bytes=3 << 20))
    (address,) = program()
    assert address % 64 == 0
    assert program() == (address,)
    assert address in list(runtime().shared.arenas.idle)
    del program
    gc.collect()
    assert not any(runtime().shared.arenas.idle)


def test_concurrent_calls_have_their_own_arenas():
    body = """%x = load i64, ptr %b0
        store volatile i64 %x, ptr %arena
        call i32 @usleep(i32 300)
        %kept = load volatile i64, ptr %arena
        store i64 %kept, ptr %b1
        ret i32 0"""
    text = entry(body, 2, "declare i32 @usleep(i32)")
    program = LoadedProgram(NativeProgram(text, (SCALAR,), (SCALAR,), arena_bytes=64))
    with ThreadPoolExecutor(6) as callers:
        kept = list(callers.map(lambda x: program(np.array(x))[0], range(300)))
    assert kept == list(range(300))


def test_stats_count_the_scratch_of_every_thread():
    native = arena_address(arena_bytes=128, scratch_bytes=64, stats=Stats(2, temp_bytes=128))
    assert LoadedProgram(native, threads=3).stats == Stats(2, temp_bytes=320)


def test_an_arena_that_cannot_be_mapped_is_an_error():
    with pytest.raises(LimitError, match="out of memory"):
        LoadedProgram(arena_address(arena_bytes=1 << 60))()


def test_linked_arrays_and_functions_are_reached_through_the_context():
    @ctypes.CFUNCTYPE(None, *[ctypes.POINTER(ctypes.c_int64)] * 2)
    def second(table, out):
        out[0] = table[1]

    body = """%table = load ptr, ptr %linked
        %at = getelementptr ptr, ptr %linked, i64 1
        %function = load ptr, ptr %at
        call void %function(ptr %table, ptr %b0)
        ret i32 0"""
    function = ForeignFunction("second", ctypes.cast(second, ctypes.c_void_p).value)
    native = NativeProgram(
        entry(body, 1), (), (SCALAR,), linked=(0, function), data=(Literal(np.arange(9)[::3]),)
    )
    assert LoadedProgram(native)() == (3,)


def test_a_host_call_may_keep_and_change_its_arguments_and_call_another_program():
    inner, kept = LoadedProgram(halve(4), threads=2), []

    def callback(x):
        x += 2
        kept.append(x)
        return [inner(x)[0]]

    x = np.arange(4, dtype=np.float32)
    assert calling(callback)(x)[0].tolist() == [1, 1.5, 2, 2.5]
    assert x.tolist() == [0, 1, 2, 3]
    assert kept[0].tolist() == [2, 3, 4, 5]


def test_a_host_call_keeps_its_subnormals():
    tiny = np.full(4, np.finfo(np.float32).tiny)
    assert calling(lambda x: [x / 2])(tiny)[0].view(np.int32).tolist() == [1 << 22] * 4


def test_an_exception_in_a_host_call_reaches_the_caller_with_its_cause():
    program = calling(lambda x: [x + 1 // int(x[0])])
    with pytest.raises(HostCallError, match="callback raised ZeroDivisionError") as caught:
        program(np.zeros(4, np.float32))
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    assert program(np.ones(4, np.float32))[0].tolist() == [2] * 4


def test_an_interrupt_in_a_host_call_stays_an_interrupt():
    def interrupted(x):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        calling(interrupted)(np.zeros(4, np.float32))


@pytest.mark.parametrize(
    "function", [lambda x: [x, x], lambda x: [x[:1]], lambda x: [x.astype(np.int32)]]
)
def test_wrong_results_of_a_host_call_are_refused(function):
    with pytest.raises(HostCallError, match="callback"):
        calling(function)(np.zeros(4, np.float32))
