"""What the lowering decides. Only the tests that compare values need a device."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import tensorweld as tw
from support import gpus, native, quantized, toolchains
from support.gpu_trials import TRIALS, assert_close, attention_trial, forcing, normal
from support.stand_in.libraries import stand_in
from tensorweld.backends.gpu import schedules
from tensorweld.ir import ops
from tensorweld.runtime.gpu import abi
from tensorweld.runtime.gpu.devices import open_device
from tensorweld.runtime.gpu.program import LoadedDeviceProgram
from tensorweld.schedule.choices import choosing
from workloads import WORKLOADS

GPU = toolchains.CUDA_DEVICES[0]


def shaped(*shape, dtype=np.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def lowered(function, *arrays, device=GPU, **options):
    return gpus.lower(native.graph_of(function, *arrays), device, **options)


def last_choice(graph, device=GPU):
    asked = []
    with choosing(asked.append):
        gpus.lower(graph, device)
    return asked[-1]


def offered(graph, device=GPU):
    choice = last_choice(graph, device)
    return [dict(x) for x in {tuple(x.items()) for x in choice.candidates(choice.default)}]


def row_sums(*shape):
    return native.graph_of(lambda x: x.sum(-1), shaped(*shape))


@pytest.mark.parametrize(
    ("shape", "axis", "expected"),
    [
        ((64, 1 << 18), 0, ["lane"]),
        ((1 << 18, 24), 1, ["wave"]),
        ((512, 4096), 1, ["block"]),
        ((300, 4096), 0, ["block_strided"]),
        ((1 << 24,), 0, ["split", "block"]),
    ],
)
def test_a_reduction_takes_the_algorithm_that_suits_it(shape, axis, expected):
    assert gpus.algorithms(lowered(lambda x: x.sum(axis), shaped(*shape))) == expected


def test_a_large_broadcast_operand_is_read_once_for_several_outputs():
    def distances(x, y):
        return abs(x[:, None] - y).sum(-1)

    assert gpus.algorithms(lowered(distances, shaped(6, 1024), shaped(4096, 1024))) == [
        "block_tile"
    ]


def test_the_short_tile_is_offered_beside_block_and_is_never_the_default():
    graph = row_sums(300, 33, 200)
    short = {x["algorithm"]: x for x in offered(graph) if x["algorithm"].startswith("block_")}
    assert short.keys() == {"block_tile", "block_batch"}
    assert short["block_tile"]["tile"] == 2 and "axis" not in short["block_tile"]
    assert short["block_batch"]["threads"] == 2 * short["block_batch"]["lanes"]
    assert "block" in [x["algorithm"] for x in offered(graph)]
    assert last_choice(graph).default["algorithm"] not in short


@pytest.mark.parametrize("shape", [(300, 33, 4096), (3, 33, 200)], ids=["long", "few"])
def test_the_short_tile_needs_short_rows_and_many_of_them(shape):
    assert not {x["algorithm"] for x in offered(row_sums(*shape))} & {"block_tile", "block_batch"}


def test_the_short_tile_gives_way_to_a_broadcast_tile():
    graph = native.graph_of(lambda x, y: (x * y).sum(-1), shaped(3, 1, 200), shaped(20000, 200))
    found = [x for x in offered(graph) if x["algorithm"].startswith("block_")]
    assert {(x["algorithm"], x["axis"]) for x in found} == {("block_tile", 0)}


def _tunable():
    matrix, x = quantized.Matrix(131, 576), normal(1, 576)
    operands, rows = (normal(67, 70), normal(70, 45)), normal(9, 1100)
    yield pytest.param(native.graph_of(jnp.matmul, *operands), operands, id="matmul")
    yield pytest.param(native.graph_of(lambda x: x.sum(1), rows), [rows], id="reduction")
    yield pytest.param(quantized.graph_on(matrix.times, x), [x], id="int4")


@pytest.mark.parametrize(("graph", "inputs"), [*_tunable()])
def test_there_are_many_candidates_and_each_is_right(graph, inputs):
    device, programs = gpus.small_gpu(GPU), []
    key = last_choice(graph, device).key
    for schedule in offered(graph, device):
        with choosing(lambda x, own=schedule: own if x.key == key else None):
            programs.append(gpus.lower(graph, device))
    assert len({(x.source, x.commands) for x in programs}) >= 8
    with stand_in(device.dialect):
        for program in gpus.in_one_source(programs, device):
            results = gpus.run(open_device(device.dialect), program, inputs)
            assert_close(results, graph.main.evaluate(*inputs))


def test_stages_share_a_launch_while_a_row_fits_in_local_memory():
    def function(x):
        return jax.nn.softmax(x.cumsum(1))

    short, long = (lowered(function, shaped(512, n)) for n in (1024, 65536))
    assert gpus.algorithms(short) == ["fused"] and short.arena_bytes == 0
    assert len(gpus.algorithms(long)) > 1


def test_equal_kernels_are_printed_once():
    def layers(x, *weights):
        for w in weights:
            x = jnp.tanh(x @ w)
        return x

    program = lowered(layers, *[shaped(256, 256)] * 7)
    assert gpus.algorithms(program) == ["tiled"] * 6
    assert program.source.count("__global__") == 1


def test_indices_have_32_bits_until_a_tensor_needs_more():
    device = replace(GPU, memory_bytes=1 << 40)
    small, large = (lowered(jnp.flip, shaped(n), device=device) for n in (1 << 30, 1 << 33))
    assert " i64 v" not in small.source and " i64 v" in large.source
    (launch,) = gpus.launches(large.commands)
    assert launch.groups[0] * launch.workgroup[0] < 1 << 31


def test_an_int4_matvec_has_its_epilogue_and_uses_dp4a():
    matrix = quantized.Matrix(576, 576)
    graph = quantized.graph_on(lambda x: ops.Tanh(matrix.times(x)) + x, normal(1, 576))
    program = gpus.lower(graph, GPU)
    assert gpus.algorithms(program) == ["wave"]  # with the rounding of x as its prologue
    assert program.source.count("= byte_dot(") == 1 and "uint4" in program.source


def test_work_on_weights_alone_is_done_at_load():
    w, x = normal(96, 200), normal(200, 96)
    weights, dims = ops.Exp(quantized.weight(w)), ops.DotDims((1,), (0,))
    graph = quantized.graph_on(lambda x: ops.Dot(x, weights, dims, x.dtype), x)
    program = gpus.lower(graph)
    assert len(program.initializers) == 1 and gpus.algorithms(program) == ["tiled"]
    assert_close(gpus.run(toolchains.need_opencl(), program, [x]), [x @ np.exp(w)])


def test_attention_reads_only_the_filled_part_of_a_cache():
    """On Oclgrind, with caches that end where their filled part does."""
    trial = attention_trial(1, 1, "fused")
    program = trial.lower(gpus.OPENCL_GPU)

    def findings(rows):
        query, keys, values, starts = trial.inputs
        inputs = query, keys[:, :, :rows], values[:, :, :rows], starts
        types = tuple(t.with_shape(x.shape) for t, x in zip(program.param_types, inputs))
        return gpus.on_oclgrind([(replace(program, param_types=types), inputs)])[1]

    assert not findings(75)
    assert "Invalid read" in findings(74)


def test_a_counted_loop_never_waits_and_sorts_its_indices_once():
    program = TRIALS["scatter-in-a-loop"].lower(GPU)
    (loop,) = (x for x in program.commands if isinstance(x, abi.For))
    assert loop.trips == 40 and "sort_tiles" in gpus.algorithms(program)
    assert "sort_tiles" not in gpus.algorithms(replace(program, commands=loop.body))


def test_a_masked_scatter_with_several_elements_to_a_thread(monkeypatch):
    monkeypatch.setattr(schedules, "broadcast_axis", lambda stage: 0)
    trial = TRIALS["scatter-masked"]
    with forcing("scatter", {"algorithm": "masked"}):
        program = gpus.lower(trial.graph)
    assert "block_tile" in gpus.algorithms(program)
    trial.check(gpus.run(toolchains.need_opencl(), program, trial.inputs))


def test_a_kernel_with_more_tensors_than_a_launch_has_arguments_is_cut():
    def function(*xs):
        return sum(xs[1:], xs[0]), sum(x[0] * xs[0] for x in xs).max()

    inputs = [normal(3000) + n for n in range(60)]
    graph = native.graph_of(function, *inputs)
    program = gpus.lower(graph, replace(gpus.OPENCL_GPU, max_pointers=40))
    assert max(len(launch.views) for launch in gpus.launches(program.commands)) <= 40
    assert_close(gpus.run(toolchains.need_opencl(), program, inputs), graph.main.evaluate(*inputs))


def test_a_device_without_f64_refuses_it_and_sums_without_it():
    device, x = replace(gpus.OPENCL_GPU, has_f64=False, name="Tiny"), normal(3001)
    with pytest.raises(tw.UnsupportedError, match="needs f64, which Tiny does not have"):
        lowered(jnp.exp, shaped(3, dtype=np.float64), device=device)
    program = lowered(jnp.cumsum, x, device=device)
    assert "double" not in program.source
    assert_close(gpus.run(toolchains.need_opencl(), program, [x]), [x.cumsum()])


def test_a_batch_of_small_products_fills_its_waves():
    batch = shaped(50_000, 16, 16)
    (launch,) = gpus.launches(lowered(jnp.matmul, batch, batch).commands)
    assert launch.kernel.startswith("tiled")
    assert launch.workgroup[0] >= GPU.wave_size


@pytest.mark.parametrize("function", [jax.nn.softmax, jnp.sort])
def test_a_launch_with_more_threads_than_the_device_counts_is_refused_with_its_place(function):
    device = replace(GPU, max_threads=1 << 20)
    assert lowered(function, shaped(1 << 10, 512), device=device).commands
    with pytest.raises(tw.LimitError, match=r":\d+.*: a kernel needs \d+ threads, past the limit"):
        lowered(function, shaped(1 << 15, 512), device=device)


def test_what_a_device_cannot_do_is_refused_by_name():
    with pytest.raises(tw.UnsupportedError, match="LAPACK's sgeev"):
        lowered(jnp.linalg.eig, shaped(40, 40))
    with pytest.raises(
        tw.LimitError, match=r"device's limit of 16.0 GiB; its largest tensor is f32"
    ):
        lowered(jnp.exp, shaped(1 << 33))
    with pytest.raises(tw.UnsupportedError, match="numerics='strict' needs subnormals"):
        lowered(jnp.exp, shaped(3), device=replace(GPU, keeps_subnormals=False), numerics="strict")


def test_a_workgroup_of_one_thread_has_no_barrier():
    """PoCL aborts on one that follows dead code."""

    def centred(x):
        return x - x.sum()

    on_cpu = lowered(centred, shaped(26), device=replace(GPU, is_cpu=True))
    assert [launch.workgroup for launch in on_cpu.commands] == [(1, 1, 1)]
    assert "__syncthreads" not in on_cpu.source
    assert "__syncthreads" in lowered(centred, shaped(26)).source


def attend(q, k, v):
    return jax.nn.dot_product_attention(q, k, v, is_causal=True)


def test_attentions_scratch_is_linear_in_the_tokens():
    for tokens in 1024, 4096:
        query, keys = shaped(1, tokens, 32, 64), shaped(1, tokens, 8, 64)
        program = lowered(attend, query, keys, keys)
        assert "attention" in gpus.algorithms(program)
        assert program.arena_bytes < 4 * tokens * 32 * 66


def test_scores_that_something_else_needs_are_stored_once():
    def with_weights(q, k):
        weights = jax.nn.softmax(q @ k.T)
        return weights @ k, weights

    x = shaped(1024, 16)
    assert "attention" in gpus.algorithms(lowered(lambda q, k: with_weights(q, k)[0], x, x))
    assert "attention" not in gpus.algorithms(lowered(with_weights, x, x))


def test_a_small_loop_is_one_kernel_and_a_norm_is_a_prologue():
    program = lowered(
        lambda x: jax.lax.fori_loop(0, 100_000, lambda _, y: y - y.mean(), x), shaped(99)
    )
    assert gpus.algorithms(program)[-1] == "loop" and abi.unrolled_size(program.commands) <= 4
    assert gpus.algorithms(TRIALS["prologue"].lower(gpus.small_gpu(GPU))) == ["wave"]


def test_keys_that_come_in_order_are_not_sorted():
    for name, sorts in ("scatter-in-order", False), ("scatter-out-of-order", True):
        trial, ran = TRIALS[name], []
        with stand_in("cuda"):
            device = open_device(abi.Dialect.CUDA)
            run = LoadedDeviceProgram(device, trial.lower(device.properties))
            trial.check(run.run(trial.inputs, lambda x, _, ran=ran: ran.append(repr(x)[:20])))
            del run
        assert ("Launch(kernel='sort_" in ran) == sorts


def test_no_launch_is_fused_along_an_axis_that_it_reduces():
    function, arrays = WORKLOADS["lennard_jones"]()
    for device in GPU, replace(GPU, is_cpu=True, compute_units=2):
        for launch in gpus.launches(lowered(function, *arrays, device=device).commands):
            for axes in getattr(launch.origin, "fused_axes", ()):
                assert all(axis in x.axes for axis, x in zip(axes, launch.origin.stages))


BRANCHING = replace(GPU, can_branch=True)


def loop_of(function, *arrays):
    program = lowered(function, *arrays, device=BRANCHING)
    (loop,) = (x for x in program.commands if isinstance(x, abi.While | abi.For))
    return loop


def test_no_workgroup_is_left_alone_with_much_to_do():
    def deviation(x):
        centred = x - x.mean()
        return centred, jnp.sqrt((centred * centred).sum())

    launches = gpus.launches(lowered(deviation, shaped(100_000)).commands)
    large = [x for x in launches if max(stage.points for stage in x.origin.stages) > 4096]
    assert large and all(x.groups[0] > 1 for x in large)


def test_a_counter_is_incremented_in_place():
    def walk(x, steps):
        return lax.scan(lambda x, step: (jnp.sin(x) * step, None), x, steps)[0]

    loop = loop_of(walk, shaped(1 << 20), shaped(50, 1 << 20))
    assert [type(x) for x in loop.body] == [abi.Launch] * 2


def test_a_loops_test_takes_no_launch_of_its_own():
    def halve(x):
        return lax.while_loop(lambda x: x.max() > 1, lambda x: jnp.sin(x) * x, x)

    loop = loop_of(halve, shaped(1 << 20))
    assert not loop.test and len(gpus.launches(loop.body)) <= 3


def test_indices_that_a_loop_computes_from_invariants_are_sorted_before_it():
    def assemble(x, at):
        def step(_, x):
            mixed = at * at % 49_999
            return jnp.zeros_like(x).at[mixed].add(jnp.sin(x[mixed]))

        return lax.fori_loop(0, 50, step, x)

    loop = loop_of(assemble, shaped(50_000), shaped(200_000, dtype=np.int32))
    names = {x.kernel.rpartition("_")[0] for x in gpus.launches(loop.body)}
    assert "sorted" in names and not names & {"sort_tiles", "atomic"}


@pytest.mark.parametrize(
    ("update", "count", "expected"),
    [("add", 99, "matched")]
    + [(name, 200_000, "atomic") for name in ("add", "max", "set")]
    + [("multiply", 200_000, "sorted")],
)
def test_a_scatter_takes_the_algorithm_that_suits_it(update, count, expected):
    arrays = shaped(30_000), shaped(count, dtype=np.int32), shaped(count)
    found = gpus.algorithms(lowered(lambda x, at, y: getattr(x.at[at], update)(y), *arrays))
    assert {*found} & {"serial", "matched", "atomic", "sorted"} == {expected}


@pytest.mark.parametrize(
    ("dtype", "tokens", "is_fused"),
    [(jnp.bfloat16, 1024, False), (jnp.bfloat16, 8192, True), (np.float32, 1024, True)],
)
def test_narrow_attention_uses_the_matrix_units_while_its_scores_are_few(dtype, tokens, is_fused):
    arrays, device = [shaped(1, tokens, 8, 64, dtype=dtype)] * 3, replace(GPU, blas="cuBLASLt")
    program = lowered(jax.nn.dot_product_attention, *arrays, device=device)
    assert ("attention" in gpus.algorithms(program)) == is_fused
    assert program.stats.library_calls == 2 * (not is_fused)
