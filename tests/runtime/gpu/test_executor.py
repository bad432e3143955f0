"""What every runtime must do: OpenCL's on a real driver, CUDA's and HIP's on the stand-in."""

import gc
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tensorweld as tw
from support import device_programs as by_hand
from support.device_programs import VECTOR, X, argument, axpy, constant, prepared, temporary
from support.stand_in.libraries import stand_in
from support.toolchains import need_opencl
from tensorweld.ir.external import checked_function
from tensorweld.runtime.gpu import abi
from tensorweld.runtime.gpu.arrays import DeviceArray, to_device
from tensorweld.runtime.gpu.devices import open_device
from tensorweld.runtime.gpu.program import LoadedDeviceProgram


@pytest.fixture(params=list(abi.Dialect))
def device(request):
    if request.param is abi.Dialect.OPENCL:
        yield need_opencl()
    else:
        with stand_in(request.param):
            yield open_device(request.param)


def load(device, views, *commands, **fields):
    return LoadedDeviceProgram(device, by_hand.program(device, views, commands, **fields))


def tripling(device):
    return load(device, [argument(0), argument(1), temporary(0)], axpy(0, 0, 2), axpy(2, 0, 1))


def in_place(device):
    """Adds its second argument to its first, and also returns the second."""
    views = [argument(0), argument(1), argument(3)]
    commands = axpy(0, 1, 0), abi.Memcpy(1, 2)
    return load(device, views, *commands, params=2, results=2, aliases=((0, 0),))


def test_results_outlive_later_calls_and_arguments_may_be_strided(device):
    run = tripling(device)
    (first,), (second,) = run(X), run(np.arange(128, dtype=np.float32)[::2])
    assert_array_equal([first, second], [3 * X, 6 * X])


@pytest.mark.parametrize("trips", [0, 1, 5, 129, 300])
def test_a_counted_loop_makes_its_trips_in_each_call(device, trips):
    views = [argument(0), argument(1), temporary(0), temporary(1)]
    loop = abi.For(trips, (axpy(2, 0, 3), abi.Memcpy(3, 2)))
    run = load(device, views, abi.Memcpy(0, 2), loop, abi.Memcpy(2, 1))
    for x in (X, -X):
        assert_array_equal(run(x)[0], (trips + 1) * x)


@pytest.mark.parametrize(("scale", "factor"), [(1, 128), (30, 4), (100, 1)])
def test_a_loop_asks_the_device_whether_to_go_on(device, scale, factor):
    test = by_hand.on_one_thread("below", 1, 2, integers=(100,))
    loop = abi.While((test,), 2, (axpy(1, 1, 1),))
    run = load(device, [argument(0), argument(1), temporary(0, 1)], abi.Memcpy(0, 1), loop)
    assert_array_equal(run(scale * X)[0], factor * scale * X)


@pytest.mark.parametrize(("index", "arm"), [(0, 0), (1, 1), (2, 2), (256, 2), (-1, 2)])
def test_a_branch_takes_its_last_arm_out_of_range(device, index, arm):
    switch = abi.Switch(2, tuple((axpy(0, 0, 1, 0, n),) for n in range(3)))
    views = [argument(0), argument(1), temporary(0, 4)]
    run = load(device, views, by_hand.on_one_thread("first", 0, 2), switch)
    assert_array_equal(run(X + index)[0], X + index + arm)


def calling(device, function):
    host = checked_function("callback", function, (VECTOR,), (VECTOR,))
    views = [argument(0), argument(1), temporary(0), temporary(1)]
    commands = axpy(0, 0, 2), abi.HostCallback(0, (2, 3)), axpy(3, 2, 1)
    return load(device, views, *commands, host_functions=(host,))


def test_a_callback_may_call_its_own_program(device):
    run = calling(device, lambda x: run(x) if x[1] < 4 else [x])
    assert_array_equal(run(X)[0], 10 * X)


def test_a_program_works_after_its_callback_failed(device):
    run = calling(device, lambda x: [x + 1 // int(x[1])])
    with pytest.raises(tw.HostCallError, match="ZeroDivisionError"):
        run(0 * X)
    assert_array_equal(run(X)[0], 4 * X)


def test_a_donated_device_array_is_updated_where_it_is(device):
    run, total = in_place(device), to_device(device, X)
    memory = total.memory
    for _ in range(3):
        total, other = run(total, X)
    assert isinstance(total, DeviceArray) and total.memory is memory
    assert isinstance(other, DeviceArray)
    assert_array_equal([np.asarray(total), np.asarray(other)], [4 * X, X])


@pytest.mark.parametrize("put", [to_device, lambda device, x: x.copy()])
def test_donating_does_not_spoil_another_argument(device, put):
    x = put(device, X)
    assert_array_equal([*map(np.asarray, (*in_place(device)(x, x), x))], [2 * X, X, X])


def test_a_donated_host_array_holds_its_result_unless_it_is_read_only(device):
    run, x, frozen = in_place(device), X.copy(), np.frombuffer(X.tobytes(), X.dtype)
    assert np.shares_memory(run(x, X)[0], x)
    assert_array_equal([x, run(frozen, X)[0], frozen], [2 * X, 2 * X, X])


def adding(device, array, name):
    views = [argument(0), argument(1), constant(0)]
    return load(device, views, axpy(0, 2, 1), constants=(abi.Constant(array, name),))


def test_programs_share_weights_by_identity_and_constants_by_value(device):
    def cost(array, name):
        before = device.used_bytes
        programs.append(adding(device, array, name))
        return device.used_bytes - before

    gc.collect()
    programs, weight = [], 5 * X
    assert [cost(weight, "w"), cost(weight.reshape(8, 8), "v"), cost(7 * X, "w")] == [256, 0, 256]
    assert [cost(2 * X, None), cost(2 * X, None), cost(3 * X, None)] == [256, 0, 256]
    assert [run(X)[0][1] for run in programs] == [6, 6, 8, 3, 3, 4]


def preparing(device, weight, name, factor):
    """Adds `2 * (factor + 1) * weight`, made in two initializers."""
    views = [argument(0), argument(1), constant(0), prepared(), prepared()]
    initializers = (
        abi.Initializer(name, (axpy(2, 2, 3, factor),)),
        abi.Initializer("twice", (axpy(3, 3, 4),)),
    )
    return load(
        device,
        views,
        axpy(0, 4, 1),
        constants=(abi.Constant(weight, "w"),),
        initializers=initializers,
    )


def test_prepared_weights_are_shared_and_their_sources_leave(device):
    gc.collect()
    before, weight = device.used_bytes, X.copy()
    programs = [preparing(device, weight, "triple", 2) for _ in range(2)]
    assert device.used_bytes - before == VECTOR.nbytes
    programs += [preparing(device, -X, "triple", 2), preparing(device, weight, "double", 1)]
    programs += [preparing(device, weight, "", factor) for factor in (3, 4)]
    assert [run(X)[0][1] for run in programs] == [7, 7, -5, 5, 9, 11]


def test_dropping_frees_everything_at_once(device):
    gc.collect()
    before = device.used_bytes
    gc.disable()
    try:
        run, x = in_place(device), to_device(device, X)
        others = [tripling(device), preparing(device, X, "triple", 2)]
        run(x, others[0](X)[0])
        assert device.used_bytes > before
        del run, x, others
        assert device.used_bytes == before
    finally:
        gc.enable()


def test_threads_load_call_and_drop_at_once(device):
    shared = tripling(device)

    def work(n):
        own = adding(device, X, "w")
        return [own(shared(X + n)[0])[0] for _ in range(10)]

    with ThreadPoolExecutor(4) as pool:
        for n, results in enumerate(pool.map(work, range(8))):
            assert_array_equal(results, [4 * X + 3 * n] * 10)


def test_each_launch_can_be_timed(device):
    seen = []
    (result,) = tripling(device).run([X], lambda launch, seconds: seen.append(launch.views))
    assert seen == [(0, 0, 2), (2, 0, 1)]
    assert_array_equal(result, 3 * X)


def test_too_little_memory_is_a_limit(device):
    views = [argument(0), argument(1), temporary(1 << 40)]
    with pytest.raises(tw.LimitError, match=r"out of memory for the program's temporaries \(\d+"):
        load(device, views, axpy(0, 0, 2))


def test_a_failed_build_quotes_the_compiler(device):
    with pytest.raises(tw.DeviceError, match=r"(?s)do not compile for .*no_such_name"):
        load(device, [], kernels="KERNEL k(G int *x) { x[0] = no_such_name; }")


def test_misfitting_arguments_are_refused(device):
    run = tripling(device)
    with pytest.raises(tw.ArgumentError, match="expected 1 arguments, not 2"):
        run(X, X)
    with pytest.raises(tw.ArgumentError, match=r"argument 0 must be an array of f32\[64\]"):
        run(X[1:])


def test_a_forked_process_is_told_to_spawn(device, monkeypatch):
    run = tripling(device)
    with monkeypatch.context() as patch, pytest.raises(tw.DeviceError, match="before a fork"):
        patch.setattr(os, "getpid", lambda: -1)
        run(X)
