"""Whole programs on an OpenCL device. The scripts in tests/conformance run the rest."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from examples import poisson
from jax import lax

import tensorweld as tw
from conformance import gpu_sweep, run
from conformance.test_sample import cases  # noqa: F401
from support import gpus, native, program_trials, quantized, toolchains
from support.decoders import VOCABULARY, decoded_logits, divergence, oracle_logits, write_export
from tensorweld.ir import ops
from tensorweld.ir.types import DTYPES

_ON_INTEGERS = (
    *(ops.Add, ops.Sub, ops.Mul, ops.Div, ops.Rem, ops.Max),
    *(ops.ShiftLeft, ops.ShiftRightLogical, ops.ShiftRightArithmetic),
)


@pytest.fixture(autouse=True)
def device():
    return toolchains.need_opencl()


def test_a_sample_of_the_conformance_cases(cases):  # noqa: F811
    faults = {
        case["name"]: run.fault(case, run.tensorweld_engine("opencl")) for case in cases[::139]
    }
    assert faults
    assert {name: fault for name, fault in faults.items() if fault} == {}


@pytest.mark.parametrize("seed", range(3))
def test_a_generated_program(seed):
    assert not program_trials.attempt(program_trials.Plan.of(seed, "general", "opencl"))


def exactly(device, function, *inputs):
    graph = quantized.graph_on(function, *inputs)
    program = gpus.lower(graph, device.properties, "strict", rewrites=False)
    for actual, wanted in zip(gpus.run(device, program, inputs), graph.main.evaluate(*inputs)):
        is_number = wanted == wanted
        assert (actual != actual)[~is_number].all()
        assert actual[is_number].tobytes() == wanted[is_number].tobytes()


def pairs(values, dtype):
    return np.array([*itertools.product(values, values)], dtype).T.copy()


@pytest.mark.parametrize("name", ["i4", "ui8", "i16", "i32", "ui32", "i64"])
def test_integers_at_their_edges(device, name):
    dtype = DTYPES[name]
    low, high = dtype.limits

    def function(x, y):
        unary = ops.Neg, ops.Abs, ops.Popcount, ops.CountLeadingZeros
        return *(op(x, y) for op in _ON_INTEGERS), *(op(x) for op in unary)

    edges = low, low + 1, max(low, -1), 0, 1, dtype.bits - 1, dtype.bits, high
    exactly(device, function, *pairs(edges, dtype.numpy))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
def test_floats_at_their_edges(device, dtype):
    def function(x, y):
        converted = (ops.Convert(x, DTYPES[name]) for name in ("i8", "ui32", "i64", "i1", "f16"))
        return ops.Max(x, y), ops.Min(x, y), x / y, x * x - y, ops.Sqrt(x), *converted

    subnormal = ml_dtypes.finfo(dtype).smallest_subnormal
    edges = np.nan, np.inf, -np.inf, 0.0, -0.0, subnormal, 1.1, 1.21, -128.5, 6e4
    exactly(device, function, *pairs(edges, dtype))


@pytest.mark.parametrize("name", ["fem_element_loop", "softmax_layernorm", "cnn_forward"])
def test_a_workload_agrees_with_xla(name):
    gpu_sweep.run_on_opencl(*gpu_sweep.lowered(gpu_sweep.PROGRAMS[name]))


def test_the_poisson_example_in_two_dimensions():
    with gpus.opencl_as_gpu():
        gpu_sweep.run_on_opencl(*gpu_sweep.lowered(lambda: poisson.problem(2, 8)))


def test_a_decoder_generates_within_tolerance(tmp_path):
    with gpus.opencl_as_gpu():
        model = tw.llm.load(write_export(tmp_path, "level4"), target="opencl")
        ids = [*range(3, VOCABULARY, VOCABULARY // 9)]
        logits = decoded_logits(model, ids, 5)
    assert divergence(np.array(logits), oracle_logits(ids)[4:]) < 0.005


def test_a_branch_in_a_small_loop_leaves_alone_an_operand_that_it_may_yield():
    def step(at, x):
        signed = lax.cond(x[0] > 0, lambda n: -n, lambda n: n, own := 3 * at + 1)
        return x.at[1].add(own * signed)

    inputs = (np.int32([1, 0]),)
    graph = native.graph_of(lambda x: lax.fori_loop(0, 20, step, x), *inputs)
    program = gpus.lower(graph, rewrites=False)
    assert "loop" in gpus.algorithms(program)
    (found,) = gpus.run(toolchains.need_opencl(), program, inputs)
    assert found.tolist() == [1, -sum((3 * at + 1) ** 2 for at in range(20))]
