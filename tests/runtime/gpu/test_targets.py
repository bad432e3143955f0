"""The GPU targets as users reach them."""

import json
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import tensorweld as tw
from support import gpus
from support.decoders import (
    SIZE,
    decoded_logits,
    divergence,
    extend,
    oracle_logits,
    write_checkpoint,
)
from support.native import normal
from support.quantized import graph_on
from support.stand_in.libraries import stand_in
from support.toolchains import (
    CUDA_DEVICES,
    HIP_DEVICES,
    compile_with_hiprtc,
    need_module,
    need_opencl,
    oclgrind,
)
from tensorweld.cli.app import main
from tensorweld.compiler import gpu_pipeline
from tensorweld.compiler.options import Options
from tensorweld.compiler.targets import target_named
from tensorweld.frontends.layers.attention import Cache
from tensorweld.ir import ops
from tensorweld.ir.module import Graph
from tensorweld.ir.region import Region, parameters
from tensorweld.ir.types import F32, TensorType
from tensorweld.llm.engine import Phase
from tensorweld.llm.paged_attention import Paging
from tensorweld.llm.paged_engine import PagedEngine
from tensorweld.runtime.gpu import abi, serialization

X = np.linspace(-1, 1, 6 * 100, dtype=np.float32).reshape(6, 100)


def normalized(x):
    x = jax.lax.fori_loop(0, 3, lambda _, x: jnp.roll(x, 1, 1) + x, x)
    return x / jnp.abs(x).sum(1, keepdims=True)


@pytest.fixture(scope="module")
def text():
    return jax.jit(normalized).lower(X).as_text()


@pytest.fixture(params=["opencl", "cuda", "hip"])
def target(request):
    if request.param == "opencl":
        need_opencl()
        yield request.param
    else:
        with stand_in(request.param):
            yield request.param


def test_a_module_compiles_and_runs(target, text):
    executable = tw.compile(tw.parse(text), target)
    assert_allclose(executable(X)[0], normalized(X), rtol=1e-5)
    assert executable.stats.kernels > 0 and executable.stats.host_calls == 0


def test_a_cached_program_needs_no_lowering_and_takes_the_new_weights(target, monkeypatch):
    def compiled(weight):
        (x,) = params = parameters([TensorType((3,), F32)])
        rows = ops.Exp(ops.weight("w", weight)) * ops.constant(np.full_like(weight, 2).cumsum(1))
        main = Region(params, (rows, ops.Neg(x)))
        return target_named(target)(Graph(main), Options(), None)

    weight, x = np.linspace(0, 1, 200 * 100, dtype=np.float32).reshape(200, 100), X[0, :3]
    first = compiled(weight)
    monkeypatch.setattr(gpu_pipeline, "lower", None)
    second = compiled(-weight)
    assert first.stats == second.stats
    for runner, values in ((first, weight), (second, -weight)):
        rows, negated = runner.run(x)
        assert_allclose(rows, np.exp(values) * np.arange(2, 202, 2), rtol=1e-5)
        assert_allclose(negated, -x)


def test_every_kind_of_command_is_stored():
    launch = abi.Launch("k", (1, 2, 3), (4, 5, 6), (0,), (-1,))
    inner = abi.For(
        2, (abi.Memcpy(0, 1), abi.Matmul((0,) * 4, (1,) * 4, (True, False), ("f16", "f32")))
    )
    commands = (abi.While((launch,), 0, (abi.Switch(1, ((), (inner,))),)),)
    views, initializers = (
        (abi.BufferView(abi.Storage.PREPACKED, 0, 4),),
        (abi.Initializer("s", (launch,)),),
    )
    program = abi.DeviceProgram(
        "text", (), (), views, commands, 8, (), initializers, (), ((0, 1),), False
    )
    assert vars(serialization.from_bytes(serialization.to_bytes(program, 0), (), None)) == vars(
        program
    )


@pytest.mark.parametrize("dialect", ["cuda", "hip"])
def test_a_decoders_weights_and_caches_stay_on_the_device(dialect, tmp_path):
    ids = list(range(5, 10))
    with stand_in(dialect) as api:
        model = tw.llm.load(write_checkpoint(tmp_path), context=16, target=dialect)
        logits = [*decoded_logits(model, ids[:-1], 3)]
        api.machine.bytes_moved.clear(), api.machine.calls.clear()
        logits.append(extend(model, ids[-1:], 4))
        assert [api.machine.calls[api.NAMES[x]] for x in ("launch_graph", "launch")] == [1, 0]
        assert api.machine.bytes_moved["HtoD"] <= 4 * (9 + SIZE)  # indices, and rotary angles
        assert api.machine.bytes_moved["DtoH"] == logits[-1].nbytes
        del model
    assert divergence(np.array(logits), oracle_logits(ids, "float")[2:]) < 0.005


def test_a_token_takes_few_kernels_in_a_long_context(tmp_path, monkeypatch):
    need_opencl()
    monkeypatch.setattr(PagedEngine, "prepare", lambda *_: None)
    folder = write_checkpoint(tmp_path, max_position_embeddings=8192)
    engine = tw.llm.load(folder, weights="int4", target="opencl")._engine
    layers, around = 2, 2  # the embedding, and the logits
    assert (
        len(gpus.lower(engine.graph(Phase.DECODE), CUDA_DEVICES[0]).commands) <= 8 * layers + around
    )


@pytest.mark.parametrize("window", [None, 3])
def test_attention_in_chunks_is_attention(window):
    def both(query, keys, values, positions, tables, longest):
        pagings = (Paging(positions, positions, tables, longest, x) for x in (True, False))
        return [x.attend(query, Cache(keys, values), window) for x in pagings]

    caches = normal(2, 12, 5, 2), normal(2, 12, 2, 5)
    inputs = normal(6, 1, 5), *caches, np.int32([12]), np.int32([range(12)[::-1]]), np.array(7)
    assert_allclose(*graph_on(both, *inputs).main.evaluate(*inputs), atol=1e-6)


def test_explain_and_bench_describe_launches(target, text, tmp_path):
    (program := tmp_path / "program.mlir").write_text(text)

    def report(*command):
        with pytest.raises(SystemExit, match="0"):
            main([*command, str(program), "--target", target, "-o", str(tmp_path / "out.json")])
        return json.loads((tmp_path / "out.json").read_text())

    explained, timed = report("explain"), report("bench", "--seconds", "0")
    launched = [step for step in explained["steps"] if step["launches"]]
    assert explained["target"] == timed["target"] == target
    assert len(launched) == explained["stats"]["kernels"]
    assert all(f" {step['launches'][0]['kernel']}(" in step["code"] for step in launched)
    runs = {step["number"]: step["runs"] for step in timed["steps"] if step["seconds"]}
    assert [runs[step["number"]] for step in launched] == [
        3 if x["inside"] else 1 for x in launched
    ]


@pytest.mark.parametrize("device", HIP_DEVICES, ids=lambda device: device.architecture)
def test_the_real_hiprtc_takes_our_source_and_options(device, text):
    program = gpu_pipeline.lower(tw.parse(text).program.graph(), Options(), device)
    binary = compile_with_hiprtc(device, program.source)
    assert f"amdgcn-amd-amdhsa--{device.architecture}".encode() in binary
    launches = [x for x in abi.all_commands(program.commands) if isinstance(x, abi.Launch)]
    assert launches and all(f"{launch.kernel}.kd".encode() in binary for launch in launches)


def test_jit_runs_on_the_device_with_callbacks_and_gradients():
    device, seen = need_opencl(), []

    def loss(x):
        jax.debug.callback(lambda x: seen.append(float(x)), x[0, 0], ordered=True)
        return (x * x).sum()

    jitted = tw.jit(loss, target="opencl")
    assert_allclose(jitted(X), (X * X).sum(), rtol=1e-5)
    assert_allclose(jax.grad(jitted)(X), 2 * X, rtol=1e-6)
    jax.effects_barrier()
    assert seen == [-1, -1] and device.used_bytes >= X.nbytes
    assert f"opencl on {device.properties.name}" in tw.explain(jitted, X).text()


def test_jit_refuses_what_would_leave_the_device():
    need_opencl()
    with pytest.raises(tw.UnsupportedError, match="has the target 'opencl', but would become part"):
        tw.jit(lambda x: tw.jit(jnp.sin, target="opencl")(x) + 1)(X)
    with pytest.raises(tw.ArgumentError, match="not on the target 'opencl'"):
        tw.jit(jnp.sin, target="opencl", backend="xla")
    with pytest.raises(tw.ArgumentError, match="not 'reference'"):
        tw.jit(jnp.sin, target="reference")


_REFUSALS = """
import sys, tensorweld as tw
from tensorweld.compiler.targets import target_named
sys.modules.update(dict.fromkeys(sys.argv[1:]))
for target in ("opencl", "cuda", "hip"):
    try:
        target_named(target)
    except tw.UnsupportedError as error:
        print(error)
"""


def refusals(tmp_path, *hidden_packages):
    hidden = {"CUDA_VISIBLE_DEVICES": "-1", "HIP_VISIBLE_DEVICES": "-1"}
    hidden |= {"OCL_ICD_VENDORS": str(tmp_path), "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", _REFUSALS, *hidden_packages]
    done = subprocess.run(command, env=os.environ | hidden, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_a_missing_package_names_its_extra(tmp_path):
    found = refusals(tmp_path, "pyopencl", "cuda.bindings", "hip")
    assert [line.split("pip install ")[1].split()[0] for line in found] == [
        "'.[opencl]'",
        "'.[cuda]'",
        "'.[hip]'",
    ]


def test_a_missing_driver_is_named(tmp_path):
    for name, extra in (("pyopencl", "opencl"), ("cuda.bindings", "cuda"), ("hip", "hip")):
        need_module(name, extra)
    opencl, cuda, hip = refusals(tmp_path)
    assert "no OpenCL device" in opencl and "NVIDIA GPU" in cuda and "AMD GPU" in hip


_ON_OCLGRIND = """
from support import device_programs as by_hand
from tensorweld.runtime.gpu import abi, devices, program
device = devices.open_device(abi.Dialect.OPENCL)
racing = "KERNEL k(G float *x) { x[0] = AT; }"
launch, views = abi.Launch("k", (1, 1, 1), (2, 1, 1), (0,)), [by_hand.argument(1)]
made = by_hand.program(device, views, (launch,), kernels=racing)
program.LoadedDeviceProgram(device, made)
device.build = None
print(program.LoadedDeviceProgram(device, made)(by_hand.X)[0][0] in (0, 1))
"""


def test_an_opencl_binary_is_cached_and_oclgrind_sees_its_race():
    output, findings = oclgrind("-c", _ON_OCLGRIND)
    assert output == "True\n" and "Write-write data race" in findings
