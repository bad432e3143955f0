"""Every algorithm, forced in turn, in every dialect."""

import functools
from dataclasses import replace

import pytest

from support import gpus, toolchains
from support.gpu_trials import TRIALS
from support.stand_in.libraries import stand_in
from tensorweld.errors import DeviceError
from tensorweld.runtime.gpu.abi import Dialect
from tensorweld.runtime.gpu.devices import open_device

VENDORS = [*map(gpus.small_gpu, toolchains.CUDA_DEVICES + toolchains.HIP_DEVICES)]
EMULATED = VENDORS[0], VENDORS[2]


def architecture(device):
    return device.architecture


@functools.cache
def programs_for(device):
    programs = [trial.lower(device) for trial in TRIALS.values()]
    is_opencl = device.dialect is Dialect.OPENCL
    return dict(zip(TRIALS, programs if is_opencl else gpus.in_one_source(programs, device)))


def test_every_algorithm_is_right_and_free_of_races_on_oclgrind():
    calls = [(x, TRIALS[name].inputs) for name, x in programs_for(gpus.OPENCL_GPU).items()]
    results, findings = gpus.on_oclgrind(calls)
    assert not findings, findings[:4000]
    for trial, actual in zip(TRIALS.values(), results, strict=True):
        trial.check(actual)


def test_oclgrind_finds_a_missing_barrier():
    trial = TRIALS["block-floats"]
    program = trial.lower(gpus.OPENCL_GPU)
    racy = replace(program, source=program.source.replace("barrier(", "(void)(", 1))
    assert "data race" in gpus.on_oclgrind([(racy, trial.inputs)])[1]


@pytest.mark.parametrize("name", ["block_tile-floats", "scan", "tiled", "sort-merge"])
def test_an_opencl_device_runs_the_schedules_of_a_gpu(name):
    trial = TRIALS[name]
    trial.check(gpus.run(toolchains.need_opencl(), trial.lower(gpus.OPENCL_GPU), trial.inputs))


@pytest.mark.parametrize("device", EMULATED, ids=architecture)
def test_every_algorithm_is_right_with_shuffles_on_emulated_waves(device):
    with stand_in(device.dialect):
        for name, program in programs_for(device).items():
            assert "__shfl_xor" in program.source
            trial = TRIALS[name]
            trial.check(gpus.run(open_device(device.dialect), program, trial.inputs))


def test_the_emulator_finds_a_shuffle_that_some_lanes_miss(capfd):
    trial, device = TRIALS["wave-floats"], EMULATED[0]
    program = trial.lower(device)
    source = program.source.replace("__shfl_xor_sync(", "threadIdx.x ? 0 : __shfl_xor_sync(")
    with stand_in(device.dialect), pytest.raises(DeviceError):
        gpus.run(open_device(device.dialect), replace(program, source=source), trial.inputs)
    assert "parted at a shuffle" in capfd.readouterr().err


@pytest.mark.parametrize("device", VENDORS, ids=architecture)
def test_the_vendors_compilers_take_every_kernel_and_spill_nothing(device):
    programs = programs_for(device).values()
    source = next(iter(programs)).source
    spills = toolchains.spills(device, source, toolchains.compile_for(device, source))
    launched = {x.kernel for program in programs for x in gpus.launches(program.commands)}
    assert [name for name in launched if spills[name]] == []
