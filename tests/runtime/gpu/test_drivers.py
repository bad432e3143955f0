"""The calls that the CUDA and HIP runtimes make, as the stand-in driver sees them."""

import gc
import threading

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tensorweld as tw
from support import device_programs as by_hand
from support.device_programs import X, argument, axpy, constant, temporary
from support.stand_in.libraries import stand_in
from support.stand_in.machine import Memory, Module, Status
from support.toolchains import need_module
from tensorweld.runtime.gpu import abi
from tensorweld.runtime.gpu.arrays import to_device
from tensorweld.runtime.gpu.devices import open_device
from tensorweld.runtime.gpu.program import LoadedDeviceProgram

CUDA, HIP = abi.Dialect.CUDA, abi.Dialect.HIP
_PLACES = [argument(0), argument(1), temporary(0), temporary(1), constant(0)]
_SUMS = axpy(0, 4, 3, -3, 2**31 - 1), axpy(0, 4, 2), axpy(2, 0, 1)


@pytest.fixture(params=[CUDA, HIP])
def dialect(request):
    return request.param


@pytest.fixture
def api(dialect, tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORWELD_CACHE_DIR", str(tmp_path))
    with stand_in(dialect) as api:
        yield api


@pytest.fixture
def machine(api):
    return api.machine


def load(dialect, commands=_SUMS, **fields):
    """By default it triples `X`."""
    device, weights = open_device(dialect), (abi.Constant(X, "w"),)
    program = by_hand.program(device, _PLACES, commands, constants=weights, **fields)
    return LoadedDeviceProgram(device, program)


def compiles(machine):
    return machine.calls["nvrtcCompileProgram"] + machine.calls["hiprtcCompileProgram"]


def test_properties_are_the_drivers(dialect, machine):
    gpu, found = machine.gpus[0], open_device(dialect).properties
    assert (found.name, found.architecture) == (gpu.name, gpu.architecture)
    assert (found.wave_size, found.compute_units) == (gpu.wave_size, gpu.compute_units)
    assert (found.local_bytes, found.memory_bytes) == (gpu.local_bytes, gpu.memory_bytes)
    assert (found.max_workgroup, found.max_workgroup_extents) == (gpu.max_threads, gpu.max_block)
    assert found.max_groups == gpu.max_grid
    assert (found.max_threads < 2**32) == (dialect is not CUDA)  # HIP counts them in 32 bits.


def test_pointers_and_integers_are_packed_in_order(dialect, machine):
    run = load(dialect)
    assert_array_equal(run(X)[0], 3 * X)
    (x, weight, second, *integers), (_, _, first, _, _), _ = (x[3] for x in machine.launches)
    assert integers == [-3, 2**31 - 1]
    assert second - first == 256
    assert [machine.memories[at].nbytes for at in (x, weight, first)] == [256, 256, 512]


def test_launch_sizes_reach_the_kernel_in_all_dimensions(dialect, machine):
    kernel = """KERNEL k(float *out) {
      int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
      out[block * 8 + threadIdx.y * 2 + threadIdx.x] = block * 100 + threadIdx.y;
    }"""
    run = load(dialect, (abi.Launch("k", (1, 2, 4), (2, 4, 1), (1,)),), kernels=kernel)
    assert_array_equal(run(X)[0], X // 8 * 100 + X % 8 // 2)
    assert machine.launches[0][1:3] == ((1, 2, 4), (2, 4, 1))


def test_a_later_call_only_copies_and_replays(dialect, api, machine):
    run = load(dialect)
    run(X)
    machine.calls.clear(), machine.bytes_moved.clear()
    run(X)
    methods = {method: machine.calls[name] for method, name in api.NAMES.items()}
    assert [methods[x] for x in ("launch", "launch_graph", "upload", "download")] == [0, 1, 1, 1]
    assert [methods[x] for x in ("allocate", "free", "load", "function")] == [0] * 4
    assert machine.bytes_moved == {"HtoD": X.nbytes, "DtoH": X.nbytes}


def test_a_donated_device_array_never_travels(dialect, machine):
    run = load(dialect, (axpy(0, 4, 0),), aliases=((0, 0),))
    total = to_device(run.device, X)
    machine.bytes_moved.clear()
    for _ in range(3):
        (total,) = run(total)
    assert not machine.bytes_moved
    assert_array_equal(total, 4 * X)


def test_a_counted_loop_does_not_wait_for_the_device(dialect, api, machine):
    run = load(dialect, (abi.Memcpy(0, 1), abi.For(50, (axpy(1, 4, 1),))))
    machine.calls.clear()
    assert_array_equal(run(X)[0], 51 * X)
    assert machine.calls[api.NAMES["synchronize"]] == 2


def test_another_thread_may_call_and_drop_a_program(dialect, api, machine, monkeypatch):
    monkeypatch.setenv("TENSORWELD_DEVICE", "1")
    programs, seen = [load(dialect)], []
    assert {x.gpu for x in machine.living(Memory | Module)} == {machine.gpus[1]}

    def use():
        seen.append(programs.pop()(X)[0])
        seen.append(api.is_left_as_found)

    thread = threading.Thread(target=use)
    thread.start(), thread.join()
    assert_array_equal(seen[0], 3 * X)
    assert seen[1] and not machine.living(Memory | Module)


def test_a_device_is_chosen_by_number_or_name(dialect, machine, monkeypatch):
    first = open_device(dialect)
    monkeypatch.setenv("TENSORWELD_DEVICE", "0")
    assert open_device(dialect) is first
    monkeypatch.setenv("TENSORWELD_DEVICE", machine.gpus[1].name[4:].lower())
    with pytest.raises(tw.ArgumentError, match=f"argument 0 is on .*{machine.gpus[0].name}"):
        load(dialect)(to_device(first, X))
    monkeypatch.setenv("TENSORWELD_DEVICE", "2")
    with pytest.raises(tw.ArgumentError, match=r"TENSORWELD_DEVICE=2 names none .* 1 \(Stand-in"):
        open_device(dialect)


def test_binaries_are_cached_for_each_device(dialect, machine, monkeypatch):
    for device, count in [("0", 1), ("0", 1), ("1", 2), ("1", 2)]:
        monkeypatch.setenv("TENSORWELD_DEVICE", device)
        assert_array_equal(load(dialect)(X)[0], 3 * X)
        assert compiles(machine) == count
    load(dialect, flushes_subnormals=False)
    assert compiles(machine) == 3


def test_a_binary_that_the_driver_refuses_is_built_again(dialect, machine):
    load(dialect)
    machine.failures["load"] = Status.INVALID_IMAGE
    assert_array_equal(load(dialect)(X)[0], 3 * X)
    assert compiles(machine) == 2


def test_no_device_is_a_clear_refusal(dialect, machine):
    machine.gpus.clear()
    with pytest.raises(tw.UnsupportedError, match=r"(?i)needs an .* GPU.*no_?device"):
        open_device(dialect)


def test_memory_that_others_hold_is_a_limit_and_may_come_back(dialect, machine):
    run, gpu = load(dialect), machine.gpus[0]
    gpu.taken_bytes = gpu.memory_bytes - 1024
    with pytest.raises(tw.LimitError, match=f"{gpu.name}' is out of memory for result 0"):
        run(X)
    gpu.taken_bytes = 0
    assert_array_equal(run(X)[0], 3 * X)


def test_idle_programs_give_up_their_arenas_when_memory_runs_out(dialect, machine):
    machine.gpus[0].memory_bytes = 1500  # A call needs 1280.
    programs = [load(dialect) for _ in range(3)]
    for run in programs * 2:
        assert_array_equal(run(X)[0], 3 * X)


@pytest.mark.parametrize(
    "method", ["upload", "launch", "instantiate", "launch_graph", "download", "synchronize"]
)
def test_a_failed_call_is_named_and_the_next_works(dialect, api, machine, method):
    run = load(dialect)
    machine.failures[method] = Status.LAUNCH_OUT_OF_RESOURCES
    name = (
        "the launch of axpy" if method == "launch" else api.NAMES[method].removesuffix("WithFlags")
    )
    with pytest.raises(tw.DeviceError, match=rf"(?i){name}\w* failed with .*out_?of_?resources"):
        run(X)
    assert_array_equal(run(X)[0], 3 * X)


@pytest.mark.parametrize("method", ["load", "function", "upload", "synchronize"])
def test_a_failed_load_leaves_nothing_behind(dialect, machine, method):
    open_device(dialect)
    machine.failures[method] = Status.INVALID_VALUE
    with pytest.raises(tw.DeviceError, match=r"(?i)invalid_?value"):
        load(dialect)
    gc.collect()
    assert not machine.living(Memory | Module)


def test_a_workgroup_that_is_too_large_is_refused(dialect, machine):
    launch = abi.Launch("axpy", (1, 1, 1), (64, 32, 1), (0, 0, 1), (1, 0), "sum from f.py:3")
    with pytest.raises(tw.DeviceError, match=r"the launch of sum from f\.py:3 failed"):
        load(dialect, (launch,))(X)


_FAULTS = """
KERNEL overrun(float *x) { x[AT + 1] = 1; }
KERNEL diverge(float *x) { if (AT < 5) __syncthreads(); }
KERNEL misalign(float *x) { *(float4 *)(x + 1) = make_float4(0, 0, 0, 0); }
"""


@pytest.mark.parametrize("kernel", ["overrun", "diverge", "misalign"])
def test_a_kernels_fault_is_an_error_and_stays_one(dialect, machine, kernel):
    run = load(dialect, (abi.Launch(kernel, (1, 1, 1), (64, 1, 1), (1,)),), kernels=_FAULTS)
    for _ in range(2):
        with pytest.raises(tw.DeviceError, match=r"(?i)illegal_?address|launch_?fail"):
            run(X)


def test_the_stand_in_shuffles_and_waits_at_barriers(dialect, machine):
    shuffle = "__shfl_xor_sync(~0u, " if dialect is CUDA else "__shfl_xor("
    kernel = f"""KERNEL k(const float *x, float *y) {{
      __shared__ float seen[64];
      seen[AT] = {shuffle}x[AT], 5);
      __syncthreads();
      y[AT] = seen[63 - AT];
    }}"""
    run = load(dialect, (abi.Launch("k", (1, 1, 1), (64, 1, 1), (0, 1)),), kernels=kernel)
    assert_array_equal(run(X)[0], (63 - np.arange(64)) ^ 5)


def test_the_stand_in_notices_a_use_after_free(dialect, machine):
    device = open_device(dialect)
    with device.active():
        pointer = device.allocate(X.nbytes)
        device.upload(pointer, X.view(np.uint8))
        with pytest.raises(tw.DeviceError):
            device.free(pointer)
        with pytest.raises(tw.DeviceError):
            device.upload(pointer, X.view(np.uint8))
    with pytest.raises(tw.DeviceError):
        device.free(pointer)
    assert len(machine.violations) == 3
    machine.violations.clear()


@pytest.mark.parametrize("dialect", [CUDA])
def test_a_gpu_newer_than_nvrtc_gets_ptx(dialect, machine):
    machine.gpus[0].architecture = "sm_990"
    assert_array_equal(load(dialect)(X)[0], 3 * X)
    assert [b".target sm_" in binary for binary in machine.images] == [True]


@pytest.mark.parametrize("dialect", [CUDA])
def test_an_old_gpu_or_driver_is_refused(dialect, api, machine):
    machine.gpus[0].architecture = "sm_35"
    with pytest.raises(tw.UnsupportedError, match=r"is sm_35, and NVRTC .* needs sm_"):
        open_device(dialect)
    api.driver_version = 11_080
    with pytest.raises(tw.UnsupportedError, match="driver is for CUDA 11"):
        open_device(dialect)


@pytest.mark.parametrize("dialect", ["cuda"])
def test_clamps_are_kept_from_a_ptxas_that_miscompiles_them(dialect, monkeypatch):
    runtime = need_module("tensorweld.runtime.gpu.cuda", dialect)
    monkeypatch.setattr(runtime, "_FIRST_WITH_SOUND_CLAMPS", [99])
    source = """extern "C" __global__ void k(int *p) {
      int clamped = p[0] < 0 ? 0 : p[0] > 2 ? 2 : p[0];
      p[1] = clamped, p[2] = clamped != 2 ? p[3] : p[4];
    }"""
    ptx = runtime.compile_source(source, "sm_90", True)
    assert b"min.s32" in ptx and b"max.s32" not in ptx and b"shr.s32 sign" in ptx
    assert runtime.compile_source(source, "sm_80", True).startswith(b"\x7fELF")
