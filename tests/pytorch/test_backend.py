"""What `torch.compile` must keep of eager mode."""

import copy
import gc
import importlib.metadata

import numpy as np
import pytest

import tensorweld as tw
from support.pytorch import assert_close, backend, compiled, torch, with_gradients
from tensorweld.compiler import executable

nn, F = torch.nn, torch.nn.functional


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def builds(monkeypatch):
    """The graphs that are compiled."""
    graphs, build = [], executable.build
    monkeypatch.setattr(executable, "build", lambda x, *xs: graphs.append(x) or build(x, *xs))
    return graphs


def test_the_entry_point_is_the_back_end():
    (entry,) = importlib.metadata.entry_points(group="torch_dynamo_backends", name="tensorweld")
    assert entry.load() is backend


def test_training_gives_eager_gradients_and_running_statistics():
    model = nn.Sequential(
        nn.Conv2d(2, 4, 3, padding=1, bias=False),
        nn.BatchNorm2d(4),
        nn.ReLU(),
        nn.MaxPool2d(3, 2, 1),
        nn.Upsample(scale_factor=2),
        nn.ConvTranspose2d(4, 6, 3, 2, output_padding=1, groups=2),
        nn.GroupNorm(2, 6),
        nn.AvgPool2d(3, 2, ceil_mode=True),
        nn.AdaptiveAvgPool2d((3, 2)),
    )
    twin, x = copy.deepcopy(model), torch.randn(3, 2, 5, 6, requires_grad=True)
    found = with_gradients(compiled(model), [x], model.parameters())
    assert_close(found, with_gradients(twin, [x], twin.parameters()))
    assert_close(model.state_dict(), twin.state_dict())


def test_one_compile_serves_all_batches_and_lengths(builds):
    layer = nn.TransformerEncoderLayer(8, 2, 12, 0.0, "gelu", batch_first=True)
    run = compiled(layer, dynamic=None)
    for batch, length in (2, 5), (3, 7), (9, 4):
        x = torch.randn(batch, length, 8, requires_grad=True)
        torch._dynamo.mark_dynamic(x, (0, 1))
        assert_close(*(with_gradients(f, [x], layer.parameters()) for f in (run, layer)))
    assert len(builds) == 2


def test_the_fused_layers_of_inference():
    layer = nn.TransformerEncoderLayer(8, 2, 12, batch_first=True).eval()
    bags = nn.EmbeddingBag(9, 3, padding_idx=2)

    def function(x, is_padding, words, starts):
        attended = layer.self_attn(x, x, x, key_padding_mask=is_padding)
        return layer(x, src_key_padding_mask=is_padding), attended, bags(words, starts)

    is_padding, starts = torch.arange(5) >= torch.tensor([[5], [3]]), torch.tensor([0, 3, 3])
    inputs = torch.randn(2, 5, 8), is_padding, torch.tensor([1, 2, 8, 4, 4]), starts
    with torch.no_grad():
        assert_close(compiled(function)(*inputs), function(*inputs))


def test_an_optimizer_updates_its_parameters_in_place():
    def trained(prepare):
        torch.manual_seed(0)
        layer = nn.Linear(3, 2)
        step = prepare(torch.optim.AdamW(layer.parameters(), 0.1, foreach=True).step)
        for _ in range(3):
            layer(torch.randn(4, 3)).square().sum().backward()
            step()
        return layer.state_dict()

    assert_close(trained(lambda step: torch.compile(step, backend=backend)), trained(lambda x: x))


def test_sizes_are_numbers_too(builds):
    def function(x, count, scale):
        return x[1:].sum(0) / x.shape[0] ** 0.5 * scale + torch.arange(count).sum(), x.shape[0] * 2

    run = compiled(function, dynamic=True)
    for rows, count in (4, 7), (9, 2), (5, 30):
        x = torch.randn(rows, 3)
        assert_close(run(x, count, 0.5), function(x, count, 0.5))
    assert len(builds) == 1


def test_a_growing_cache_stays_contiguous(builds):
    run, cache = compiled(lambda cache, x: torch.cat([cache, x], 1), dynamic=None), torch.ones(3, 2)
    for step in range(5):
        cache = run(cache, torch.full((3, 1), float(step)))
    assert cache.is_contiguous() and cache[2].tolist() == [1, 1, 0, 1, 2, 3, 4]
    assert len(builds) == 2


@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_recurrent_layers_are_loops_for_every_length_in_both_passes(builds):
    layers = nn.ModuleList([
        nn.LSTM(3, 5, batch_first=True, proj_size=2),
        nn.GRU(2, 2, bidirectional=True),
        nn.RNN(4, 3, bias=False),
        nn.RNN(3, 2, nonlinearity="relu"),
    ])  # fmt: skip

    def function(x):
        states = []
        for layer in layers:
            x, state = layer(x)
            states.append(state)
        return x, states

    run = compiled(function, dynamic=None)
    for length in 7, 9:
        torch._dynamo.mark_dynamic(x := torch.randn(length, 6, 3, requires_grad=True), 0)
        assert_close(*(with_gradients(f, [x], layers.parameters()) for f in (run, function)))
    assert len(builds) == 2
    assert not torch._dynamo.config.allow_rnn


def test_dropout_between_recurrent_layers_is_kept():
    """PyTorch's own decomposition loses it."""
    lstm, x = nn.LSTM(3, 4, 2, dropout=1.0), torch.randn(5, 2, 3)
    with torch.no_grad():
        assert_close(compiled(lstm)(x), lstm(x))


def test_a_changing_float_needs_no_new_compile(builds):
    def function(x, s):
        filled = torch.full_like(x, s) + x.new_full((4,), s) + torch.full((4,), s) * x
        limited = x.clamp(-s, s) + torch.where(x > s, x, s) + x.masked_fill(x < 0, s)
        scaled = torch.add(x, s, alpha=2) + torch.sub(x, x.sin(), alpha=s) + (s - x) * (1 - s)
        return filled, limited, scaled, F.leaky_relu(x, s), x.detach().abs() ** s

    run, x = compiled(function, dynamic=True), torch.randn(4, requires_grad=True)
    for s in 0.1, 0.7, 2.0:
        assert_close(*(with_gradients(f, [x, s]) for f in (run, function)))
    assert len(builds) == 2


def test_a_compiled_optimizer_follows_its_schedule():
    def trained(wrap):
        weight = nn.Parameter(torch.linspace(-1, 1, 6))
        optimizer = torch.optim.AdamW([weight], 0.1, foreach=False)
        step = wrap(lambda: optimizer.step())
        for rate in 0.1, 0.05, 0.02:
            weight.grad, optimizer.param_groups[0]["lr"] = weight.detach().cos(), rate
            step()
        return weight

    assert_close(trained(lambda f: torch.compile(f, backend=backend)), trained(lambda f: f))


def test_layers_whose_gradients_pytorch_does_not_decompose():
    def function(x, grid, gain):
        steps, zeros = torch.tensor([0.1, 0.3]), torch.tensor([0, 2], dtype=torch.int32)
        return (
            F.grid_sample(x, grid, padding_mode="border", align_corners=False),
            F.interpolate(x, (3, 9), mode="bicubic", antialias=True),
            F.interpolate(x, scale_factor=0.6, mode="bilinear", antialias=True),
            *(torch.cdist(x[0], x[0].flip(1), p) for p in (1, 2, torch.inf)),
            torch._weight_norm(x[0], gain),
            torch.fake_quantize_per_channel_affine(x, steps, zeros, 1, -8, 7),
        )

    inputs = [torch.randn(x, requires_grad=True) for x in ((1, 2, 7, 5), (1, 3, 2, 2), (2, 1, 1))]
    assert_close(*(with_gradients(f, inputs) for f in (compiled(function), function)))


def test_a_worker_that_still_spins_leaves_the_openmp_teams_tasks_alone():
    """It would share a team thread's scratch."""
    model, x = nn.Sequential(nn.Softmax(-1), nn.LayerNorm(2048)), torch.randn(256, 2048)
    on_pool = tw.compile(tw.parse(torch.export.export(model, (x,))), threads=2)
    on_team = compiled(model, threads=2)
    with torch.no_grad():
        wanted = model(x)
        results = [(on_pool(x.numpy()), on_team(x).clone())[1] for _ in range(40)]
    assert_close(results, [wanted] * 40)


def test_mutations_and_aliases():
    def function(cache, strided, x):
        cache[1] += x
        strided.mul_(2)
        y = x.exp()
        return cache[1:], y, y.view(2, 2).t(), x.clone()

    def called(run):
        cache, whole, x = torch.zeros(3, 4), torch.arange(12.0).view(3, 4), torch.arange(4.0)
        view, y, transposed, clone = results = run(cache, whole[:, 1::2], x)
        view.add_(1), transposed.neg_(), clone.zero_()
        return cache, whole, x, y, [torch.tensor(y.stride()) for y in results]

    assert_close(called(compiled(function)), called(function))


def test_layouts_are_kept_and_dense_tensors_are_not_copied(monkeypatch):
    def function(image, columns, strided, expanded):
        return F.conv2d(image, torch.ones(2, 3, 1, 1)), columns * 2, strided + expanded

    image = torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    inputs = image, torch.randn(3, 4).t(), torch.randn(4, 6)[1:, ::2], torch.randn(3).expand(3, 3)
    seen, call = [], executable.Executable.__call__

    def spy(self, *arrays):
        results = call(self, *arrays)
        seen.extend(x.ctypes.data for x in (*arrays, *results))
        return results

    monkeypatch.setattr(executable.Executable, "__call__", spy)
    found = compiled(function)(*inputs)
    torch.testing.assert_close(found, function(*inputs), check_stride=True)
    assert {x.data_ptr() for x in (*inputs[:2], *found)} <= set(seen)


def test_narrow_types_round_as_eager_mode_does():
    def function(x, w, whole):
        return (x * 0.1 + 3).sigmoid(), F.linear(x, w), x.sum(1), whole // 3, whole * x, x > 0.3

    x, w, whole = torch.randn(4, 8).bfloat16(), torch.randn(5, 8).bfloat16(), torch.arange(-4, 4)
    torch.testing.assert_close(
        compiled(function)(x, w, whole), function(x, w, whole), rtol=0, atol=0
    )


def test_dropout_follows_the_seed_and_its_gradient_the_mask():
    def function(x):
        again = torch.utils.checkpoint.checkpoint(F.dropout, x, 0.25, use_reentrant=False)
        return F.dropout(x, 0.25), again, (torch.randn_like(x) - torch.randn_like(x)) * 0.5**0.5

    run, x = compiled(function), torch.ones(100, 100, requires_grad=True)
    state = torch.get_rng_state()
    first, second, noise = run(x)
    for y in first, second:
        assert_close(y.unique(), torch.tensor([0, 4 / 3]))
        assert abs(y.count_nonzero() - 7500) < 200
    assert abs(first.eq(second).sum() - 6250) < 200
    assert abs(noise.mean()) < 0.04 and abs(noise.std() - 1) < 0.04
    assert_close(torch.autograd.grad((first + 2 * second).sum(), x)[0], first + 2 * second)
    assert not torch.equal(run(x)[0], first)
    torch.set_rng_state(state)
    assert torch.equal(run(x)[0], first)


def test_bad_data_raises_what_eager_mode_raises():
    def function(table, rows, divisor, matrix):
        return F.embedding(rows, table), rows // divisor, torch.linalg.cholesky(matrix)

    run, good = (
        compiled(function),
        [torch.ones(5, 2), torch.tensor([0, 4]), torch.tensor(2), torch.eye(2)],
    )
    cases = [
        (1, torch.tensor([0, 5]), IndexError, r"test_backend.py:\d+.* from 0 to 4, but is 5"),
        (1, torch.tensor([-1, 0]), IndexError, "but is -1"),
        (2, torch.tensor(0), RuntimeError, "ZeroDivisionError"),
        (3, -torch.eye(2), torch.linalg.LinAlgError, "cholesky"),
    ]
    for at, bad, kind, message in cases:
        with pytest.raises(kind):
            function(*good[:at], bad, *good[at + 1 :])
        with pytest.raises(kind, match=message) as raised:
            run(*good[:at], bad, *good[at + 1 :])
        assert isinstance(raised.value, tw.ArgumentError)
    assert_close(run(*good), function(*good))


CHANGES = {
    "in place": lambda layer: layer.weight.mul_(2),
    "through data": lambda layer: layer.weight.data.add_(1),
    "through numpy": lambda layer: layer.weight.detach().numpy().fill(3),
    "replaced": lambda layer: setattr(layer.weight, "data", torch.randn(160, 128)),
    "loaded": lambda layer: layer.load_state_dict(nn.Linear(128, 160).state_dict()),
    "by compiled code": lambda layer: torch.compile(lambda w: w.neg_(), backend=backend)(
        layer.weight
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_changed_parameters_are_seen(change, builds):
    layer, x = nn.Linear(128, 160), torch.randn(32, 128)
    run = compiled(layer)
    with torch.no_grad():
        for _ in range(3):
            assert_close(run(x), layer(x))
            CHANGES[change](layer)
    assert len(builds[0].main.params) == 1  # It had frozen them.


def test_frozen_parameters_outlast_reads_but_not_their_model(builds):
    x, run = torch.randn(32, 128), compiled(lambda layer, x: layer(x))
    with torch.no_grad():
        for _ in range(2):
            layer = nn.Linear(128, 160)
            for _ in range(2):
                assert_close(run(layer, x), layer(x))
                layer.weight.data_ptr()
            del layer
            gc.collect()
    assert [len(graph.main.params) for graph in builds] == [1, 1]


@pytest.mark.parametrize("share", ["numpy", "__dlpack__"])
def test_writes_through_an_older_alias_are_seen(share):
    layer, x = nn.Linear(128, 160), torch.randn(32, 128)
    weight = layer.weight.detach()
    alias, run = weight.numpy() if share == "numpy" else np.from_dlpack(weight), compiled(layer)
    del weight
    with torch.no_grad():
        run(x)
        alias *= 2
        assert_close(run(x), layer(x))
        assert_close(layer.weight.data, torch.from_numpy(alias))


def test_control_flow_and_shapes_that_are_data():
    def function(x):
        y = torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))
        (z,) = torch.while_loop(lambda z: z.abs().sum() < 100, lambda z: (z * 2,), (y,))
        return z, x[x > 0] * 2, x.nonzero()

    run = compiled(function)
    for x in torch.tensor([1.0, -0.5, 2, 0]), torch.tensor([-3.0, 0, 0, 0]):
        assert_close(run(x), function(x))


def test_all_unsupported_operators_are_named_at_once():
    def function(x):
        return torch.special.airy_ai(x.detach()) + torch.linalg.eigvals(x).real

    with pytest.raises(Exception, match=r"(?s)airy_ai.*test_backend.py:\d+.*eig") as raised:
        compiled(function)(torch.eye(2))
    assert isinstance(raised.value.inner_exception, tw.UnsupportedError)


def test_an_unknown_option_is_refused():
    with pytest.raises(Exception, match="there is no option 'fast'"):
        compiled(torch.sin, fast=True)(torch.ones(2))


def test_kernels_run_on_pytorchs_threads():
    from tensorweld.runtime.process import runtime

    x, pool, before = torch.randn(512, 512), runtime().shared.pool, torch.get_num_threads()
    torch.set_num_threads(threads := pool.started + 3)
    try:
        assert_close(compiled(lambda x: x.tanh().sum(1))(x), x.tanh().sum(1))
    finally:
        torch.set_num_threads(before)
    assert pool.started == threads - 3 and pool.queues[1].state >> 32 > 1
