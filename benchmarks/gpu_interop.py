"""What only a real GPU can show: JAX's and PyTorch's arrays and streams, threads, the BLAS library.

Each check takes the target. The other library is kept busy, so that a missing wait gives old data.
"""

from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal

import tensorweld as tw

CHECKS = {}
_BUSY_PRODUCTS = 20


def check(function):
    CHECKS[function.__name__] = function
    return function


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def compiled(function, target, *arrays):
    with jax.default_device(jax.devices("cpu")[0]):
        return tw.compile(tw.parse(jax.jit(function).lower(*arrays).as_text()), target)


def on_cpu(function, *arrays):
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.tree.map(np.asarray, jax.jit(function)(*arrays))


def assert_near(actual, expected, tolerance=1e-4):
    for x, y in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        x, y = np.asarray(x).astype(np.float64), np.asarray(y).astype(np.float64)
        assert_allclose(x, y, rtol=0, atol=tolerance * np.abs(y).max())


def gpu_jax():
    if jax.default_backend() == "cpu":
        pytest.skip("JAX has no GPU build")


def gpu_torch():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("PyTorch has no GPU build")
    return torch


def step(x):
    return jnp.roll(x, 1, 0) + 1


@check
def jit_between_xlas_kernels(target):
    gpu_jax()
    ours, shift = tw.jit(step, target=target), jnp.roll(jnp.eye(2048), 1, 0)

    def rounds(inner, x):
        for _ in range(_BUSY_PRODUCTS):
            x = inner(jnp.matmul(shift, x, precision="highest"))
        return x

    x = jnp.round(8 * normal(2048, 2048))
    assert_array_equal(rounds(ours, x), wanted := rounds(step, x))
    assert_array_equal(jax.jit(lambda x: rounds(ours, x))(x), wanted)
    assert_array_equal(lax.fori_loop(0, 8, lambda _, x: ours(x), x), jnp.roll(x, 8, 0) + 8)


@check
def jit_with_transformations_and_donation(target):
    gpu_jax()

    def loss(w, x):
        return lax.scan(lambda h, x: (jnp.tanh(h @ w + x), None), x[0], x)[0].sum()

    w, x, ours = normal(32, 32) / 8, normal(3, 20, 32), tw.jit(loss, target=target)
    for transformed in (lambda f: jax.vmap(jax.grad(f), (None, 0)), lambda f: jax.jacfwd(f, 1)):
        assert_near(transformed(ours)(w, x), on_cpu(transformed(loss), w, x))
    update, y = tw.jit(lambda x: x.at[1].add(1), target=target, donate_argnums=0), jnp.zeros((4, 9))
    for _ in range(50):
        y = update(y)
    assert_array_equal(y.sum(1), [0, 450, 0, 0])


@check
def jit_with_callbacks(target):
    gpu_jax()
    seen = []

    def trip(x, _):
        jax.debug.callback(lambda x: seen.append(float(x)), x[0], ordered=True)
        return jax.pure_callback(lambda x: np.asarray(x) * 2, x, x), None

    y = tw.jit(lambda x: lax.scan(trip, x, length=3)[0], target=target)(jnp.ones(5))
    jax.effects_barrier()
    assert_array_equal(y, np.full(5, 8))
    assert seen == [1, 2, 4]


@check
def jax_arrays_by_dlpack(target):
    gpu_jax()
    run, y = compiled(step, target, x := np.round(normal(2048, 2048))), jnp.asarray(x)
    for _ in range(_BUSY_PRODUCTS):
        y = jnp.from_dlpack(run(jnp.matmul(y, jnp.eye(2048), precision="highest"))[0])
    assert_array_equal(y, np.roll(x, _BUSY_PRODUCTS, 0) + _BUSY_PRODUCTS)


@check
def torch_tensors_by_dlpack(target):
    torch = gpu_torch()
    run = compiled(step, target, x := np.round(normal(2048, 2048)))
    for stream in torch.cuda.default_stream(), torch.cuda.Stream():
        with torch.cuda.stream(stream):
            y, identity = torch.from_numpy(x).cuda(), torch.eye(2048, device="cuda")
            assert_array_equal(run(y.T)[0], np.roll(x.T, 1, 0) + 1)
            for _ in range(_BUSY_PRODUCTS):
                y = torch.from_dlpack(run(y @ identity)[0])
            assert_array_equal(y.cpu(), np.roll(x, _BUSY_PRODUCTS, 0) + _BUSY_PRODUCTS)


@check
def torch_training_and_inference(target):
    torch = gpu_torch()
    from tensorweld.torch import backend

    def trained(wrap):
        torch.manual_seed(0)
        nn = torch.nn
        layers = nn.Linear(256, 512), nn.BatchNorm1d(512), nn.GELU(), nn.Linear(512, 10)
        model, x = nn.Sequential(*layers).cuda(), torch.randn(256, 256, device="cuda")
        run, optimizer = wrap(model), torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(4):
            optimizer.zero_grad()
            run(x).square().mean().backward()
            optimizer.step()
        model.eval()
        with torch.no_grad():
            results = [run(x[:rows]) for rows in (256, 7, 31)]
        assert all(y.is_cuda for y in results)
        return [y.cpu().numpy() for y in (*results, model[1].running_var, model[0].weight.data)]

    assert_near(trained(lambda x: torch.compile(x, backend=backend)), trained(lambda x: x))


@check
def torch_layers_that_have_vendor_kernels(target):
    torch = gpu_torch()
    from tensorweld.torch import backend

    nn, torch.backends.cudnn.allow_tf32 = torch.nn, False
    convolution = nn.Sequential(nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.MaxPool2d(2))
    encoder = nn.TransformerEncoderLayer(32, 2, 64, 0, batch_first=True)
    model = nn.ModuleList([convolution, encoder, recurrent := nn.LSTM(32, 16)]).cuda()

    def loss(x):
        return recurrent(encoder(convolution(x).flatten(2).mT))[0].square().mean()

    x = torch.randn(4, 3, 12, 12, device="cuda")
    found, wanted = (
        torch.cat([y.flatten() for y in torch.autograd.grad(f(x), [*model.parameters()])]).cpu()
        for f in (torch.compile(loss, backend=backend, fullgraph=True), loss)
    )
    assert_near(found.numpy(), wanted.numpy())


@check
def torch_streams_mutations_and_lengths(target):
    torch = gpu_torch()
    from tensorweld.torch import backend

    def accumulate(total, x):
        total.add_(x.softmax(-1).sum((0, 1))[:8])
        return (x.transpose(1, 2) * 2).half(), x.argmax(1)

    ours, identity = torch.compile(accumulate, backend=backend), torch.eye(2048, device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        totals, x = (
            torch.zeros(2, 8, device="cuda").unbind(),
            torch.randn(2048, 2048, device="cuda"),
        )
        for length in range(30, 30 + _BUSY_PRODUCTS):
            given = (x @ identity).view(4, 512, 2048)[:, 1:length, 1 : 2 * length]
            found, wanted = ours(totals[0], given), accumulate(totals[1], given)
            torch.testing.assert_close(found, wanted)
        torch.testing.assert_close(*totals)


@check
def library_products(target):
    def products(a, b):
        half, other = (x.astype(jnp.float16) for x in (a, b)), a.astype(jnp.bfloat16)
        return (
            jnp.einsum("bmk,bkn->bmn", *half),
            jnp.einsum("bkm,bkn->bmn", other, other, preferred_element_type=jnp.float32),
            lax.fori_loop(0, 300, lambda _, x: jnp.roll(x @ jnp.eye(333), 1, 1), a[0]),
            jnp.einsum("bmk,bnk->bmn", a, a),
        )

    run = compiled(products, target, *(arrays := (normal(2, 301, 333), normal(2, 333, 257))))
    if not run.stats.library_calls:
        pytest.skip("the vendor's BLAS library is not installed")
    found, wanted = run(*arrays), on_cpu(products, *arrays)
    assert_near(found[0], wanted[0], 2e-3)
    assert_near(found[1:], wanted[1:], 1e-5)
    with jax.enable_x64():
        a, b = (x[0].astype(np.float64) / 3 for x in arrays)
        assert_near(compiled(jnp.matmul, target, a, b)(a, b), a @ b, 1e-14)


@check
def nested_control_flow(target):
    def collatz(x):
        def unfinished(state):
            return state[0].max() > 1

        def trip(state):
            x, count = state
            arms = [lambda x: x, lambda x: lax.fori_loop(0, 300, lambda _, x: x[::-1], x)]
            x = lax.switch(count % 2, arms, jnp.where(x % 2 == 0, x // 2, 3 * x * (x > 1) + 1))
            return x, count + 1

        return lax.while_loop(unfinished, trip, (x, 0))

    x = np.arange(1, 50_001, dtype=np.int32)
    run = compiled(collatz, target, x)
    for given in x, np.ones_like(x), x % 100 + 1:
        assert_near(run(given), on_cpu(collatz, given), 0)


@check
def threads_share_a_device(target):
    def work(number):
        x = np.full((64, 1000 + number % 3), number, np.float32)
        run, y = compiled(step, target, x), tw.device_put(x, target)
        for _ in range(200):
            (y,) = run(y)
        assert_array_equal(run(np.asarray(y))[0], x + 201)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(18)))
