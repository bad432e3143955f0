"""An update of a carry costs its own size, however it is written, and keeps every bit."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import grad, lax

import tensorweld as tw
from support.loops import fori, read, write
from support.rewriting import arg, assert_rewrites, assert_same_array, assert_unchanged
from tensorweld.compiler.options import Options
from tensorweld.compiler.pipeline import simplify
from tensorweld.ir import ops
from tensorweld.ir.types import I32

N = 4096
X, ROW, AT, FLAG = arg(f"f32[{N}]"), arg("f32[1]"), arg("i32[]"), arg("i1[]")
ZEROS = ops.splat(0, X.type)


def choice(flag, x, y):
    return ops.Select(ops.broadcast(flag, x.shape), x, y)


def test_a_select_between_updates_selects_the_updated_elements():
    once = write(X, ROW, AT)
    for taken, other in (once, X), (X, write(once, -ROW, AT + 1)), (once, write(X, -ROW, AT * 2)):
        (result,) = assert_rewrites("select_of_updates", choice(FLAG, taken, other))
        assert isinstance(result, ops.DynamicUpdateSlice)


def test_an_update_with_other_readers_is_rolled_back():
    proposal = write(write(X, ROW, AT), -ROW, AT * 2)
    accepted = ops.reshape(read(proposal, AT + 1), ()) < 0
    assert_rewrites("select_of_updates", choice(accepted, proposal, X))


def test_a_select_between_other_tensors_or_large_updates_stays():
    assert_unchanged("select_of_updates", choice(FLAG, write(X, ROW, AT), -X))
    assert_unchanged("select_of_updates", choice(FLAG, write(X, arg(f"f32[{N // 2}]"), AT), X))


def summing(start):
    return fori(3, lambda i, x, row: x + write(ZEROS, row, i * 2), [start], [ROW])


def test_a_sparse_sum_is_an_update_only_where_the_carry_has_no_minus_zero():
    assert_rewrites("while_sparse_accumulation", summing(ZEROS))
    assert_unchanged("while_sparse_accumulation", summing(X))


def test_the_two_selects_of_a_cotangent_become_a_branch():
    def loop(other):
        def body(i, x, flag):
            kept, rest = choice(flag, ZEROS, x), choice(flag, x, other)
            return kept + write(rest, ops.splat(0, ROW.type), i)

        return fori(3, body, [X], [FLAG])

    assert_rewrites("while_unswitch_cotangent", loop(ZEROS), native=True)
    assert_unchanged("while_unswitch_cotangent", loop(ops.splat(1, X.type)), native=True)


def test_a_store_under_a_one_hot_mask_is_an_update_even_out_of_range():
    def body(i, x, at):
        return ops.Select(
            ops.Iota(X.type.with_dtype(I32), 0).eq(ops.broadcast(at - i, X.shape)), -x, x
        )

    assert_rewrites("while_guarded_update", fori(3, body, [X], [AT]))


def looped(step):
    return lambda s, at: lax.scan(lambda s, i: (step(s, i), None), s, at)[0]


def pulled_back(function):
    return lambda s, at: jax.vjp(lambda s: function(s, at), s)[1](s)[0]


def recurrence(lookup):
    def loss(s, at):
        return lax.scan(lambda h, i: (jnp.sin(h + lookup(s, i)), None), s[0], at)[0]

    return grad(loss)


def guarded(s, i):
    return jnp.where(i % 3 == 0, s.at[i].set(-s[i]), s)


def swapped(s, i):
    return jnp.where(i % 3 == 0, s.at[i].set(s[i // 2]).at[i // 2].set(s[i]), s)


def scaled_or_stored(s, i):
    return jnp.where(i % 3 == 0, s.at[i].set(s[0]), s.at[i // 2].multiply(s[i] / 4))


def scaled_row(s, i):
    rows = s.reshape(-1, 8)
    return jnp.where(i % 3 == 0, rows.at[i // 4].multiply(s[i] / 4), rows).reshape(-1)


def inner_lookups(s, i):
    return lax.scan(lambda h, n: (h / 2 + s[i // n], None), s[i], jnp.arange(1, 19))[0]


PROGRAMS = {
    "guarded": looped(guarded),
    "guarded under vmap": lambda s, at: jax.vmap(looped(guarded))(
        s.reshape(2, -1), jnp.stack([at] * 2)
    ),
    "masked under vmap": lambda s, at: jax.vmap(
        looped(lambda s, i: jnp.where(jnp.arange(s.size) == i, -s, s))
    )(s.reshape(2, -1), jnp.stack([at, -at])),
    "gradient of guarded": pulled_back(looped(guarded)),
    "gradient of a swap": pulled_back(looped(swapped)),
    "gradient of a product or a store": pulled_back(looped(scaled_or_stored)),
    "gradient of a row's product": pulled_back(looped(scaled_row)),
    "gradient of masked": pulled_back(looped(lambda s, i: jnp.where(jnp.arange(N) == i, s[7], s))),
    "added to zeros": looped(lambda s, i: s + jnp.zeros_like(s).at[i].set(-s[i // 2])),
    "counted": looped(lambda s, i: s + (jnp.arange(N) == i)),
    "weighted count": looped(lambda s, i: s + 1 / (i % 4) * jax.nn.one_hot(i, N)),
    "descent": looped(lambda s, i: s - 0.25 * grad(lambda s: s[i] ** 2)(s)),
    "descent on repeated rows": looped(
        lambda s, i: s - 1 / (i % 2) * grad(lambda s: s[i // jnp.arange(1, 4)].sum())(s)
    ),
    "descent at a varying rate": looped(lambda s, i: s - i * grad(lambda s: s[i] + s[i // 2])(s)),
    "lookup": recurrence(lambda s, i: s[i]),
    "lookup in a branch": recurrence(lambda s, i: lax.cond(i > 9, lambda: s[i], lambda: s[-i] * 2)),
    "lookups in a loop": recurrence(inner_lookups),
}


def dense_ops(region, in_loop=False):
    """Those that every trip runs. A branch with a barrier is the one taken for a -0."""
    for node in region.nodes:
        if in_loop and isinstance(node, ops.Binary | ops.Select) and node.size >= N:
            yield node
        for inner in node.regions:
            if not any(isinstance(x, ops.Barrier) for x in inner.nodes):
                yield from dense_ops(inner, in_loop or isinstance(node, ops.While))


@pytest.mark.parametrize("name", PROGRAMS)
def test_no_trip_passes_over_the_carry(name):
    rng = np.random.default_rng(0)
    at = rng.integers(-3, 40, 20).astype(np.int32)
    plain = rng.integers(1, 9, N).astype(np.float32)
    module = tw.parse(jax.jit(PROGRAMS[name], keep_unused=True).lower(plain, at).as_text())
    graph = module.graph()
    assert not list(dense_ops(simplify(graph, Options())))
    compiled = tw.compile(module)
    for state in plain, np.where(rng.random(N) < 0.5, -0.0, plain):
        (got,), (wanted,) = compiled(state, at), graph.main.evaluate(state, at)
        assert_same_array(got, wanted, exact="lookup" not in name)


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("name", [name for name in PROGRAMS if name.startswith("gradient of")])
def test_a_gradient_stacks_no_carry_and_no_mask(name, x64):
    at = np.random.default_rng(0).integers(-3, 2 * N, 200).astype(np.int32) // np.int32(
        [1, 90] * 100
    )
    state = np.random.default_rng(1).integers(1, 9, N).astype(np.float32)
    with jax.enable_x64(x64):
        module = tw.parse(jax.jit(PROGRAMS[name]).lower(state, at).as_text())
    compiled = tw.compile(module)
    assert compiled.stats.temp_bytes < at.size * N // 4
    assert_same_array(
        compiled(state, at)[0], module.graph().main.evaluate(state, at)[0], exact=False
    )


def stack_and_read(column, *others):
    """Stacks a changing tensor and an index, and then sums an element of each row."""

    def forward(i, x, rows, places):
        stacked = ops.dynamic_update_index(rows, i, x), ops.dynamic_update_index(places, i, i * 7)
        return x * x + 1, *stacked

    def backward(i, total, rows, places):
        return total + ops.reshape(ops.DynamicSlice(rows, (2 - i, column(places, i)), (1, 1)), (1,))

    _, _, *stacks = fori(
        3, forward, [X, ops.full((3, N), 0, X.dtype), ops.full((3,), 0, I32)]
    ).results
    return *fori(3, backward, [ROW], stacks).results, *(other(stacks[0]) for other in others)


def test_a_residual_is_narrowed_only_to_a_place_that_its_own_trip_knew():
    def own(places, i):
        return ops.dynamic_index(places, 2 - i)

    name = "while_narrow_residual"
    assert_rewrites(name, stack_and_read(own), native=True)
    assert_unchanged(name, stack_and_read(own, ops.Neg), native=True)
    assert_unchanged(name, stack_and_read(ops.dynamic_index), native=True)
    assert_unchanged(name, stack_and_read(lambda places, i: i), native=True)


def test_a_stacked_mask_is_made_again_unless_it_compares_data():
    def stacking(compared):
        def body(i, x, masks):
            mask = compared(x) < ops.broadcast(read(x, i), (N,), (0,))
            return x + 1, ops.dynamic_update_index(masks, i, mask)

        return fori(3, body, [X, ops.full((3, N), False, FLAG.dtype)])

    name = "while_rematerialize_residual"
    assert_rewrites(name, stacking(lambda x: ops.iota(x.shape, 0, x.dtype)), native=True)
    assert_unchanged(name, stacking(lambda x: x), native=True)


def test_a_sliced_mask_is_made_where_it_is_read_unless_it_compares_data():
    def reading(compared):
        def body(i, x, masks):
            return ops.Select(ops.dynamic_index(masks, i), -x, x)

        return fori(3, body, [X], [compared < ops.broadcast(arg("i32[3]"), (3, N), (0,))])

    assert_rewrites("sink_sliced_masks", reading(ops.iota((3, N), 1, I32)), native=True)
    assert_unchanged("sink_sliced_masks", reading(arg(f"i32[3,{N}]")), native=True)


def test_a_sum_under_a_one_hot_mask_reads_one_element():
    def total(other):
        mask = ops.iota((N,), 0, I32).eq(ops.broadcast(AT, X.shape))
        return ops.reduce(ops.Add, ops.Select(mask, X, other), [0])

    assert_rewrites("reduce_of_one_hot", total(ZEROS), native=True)
    assert_unchanged("reduce_of_one_hot", total(ops.splat(1, X.type)), native=True)


def test_a_mask_is_rematerialized_though_its_iota_would_be_over_the_memory_budget():
    shapes = jax.ShapeDtypeStruct((1 << 20,), np.float32), jax.ShapeDtypeStruct((64,), np.int32)
    stores = looped(lambda s, i: jnp.where(jnp.arange(s.size) == i, s[7], s))
    with jax.enable_x64():
        module = tw.parse(jax.jit(pulled_back(stores)).lower(*shapes).as_text())
    assert tw.compile(module).stats.temp_bytes < 16 << 20


@pytest.mark.parametrize("summed", [0, 1])
@pytest.mark.parametrize("special", [[], [np.inf], [np.inf, -np.inf], [np.nan]])
def test_a_sum_over_a_one_hot_product_keeps_its_nans(summed, special):
    shape, at = (24, N), arg("i32[24]")
    vector = arg(f"f32[{shape[summed]}]")

    def total(direction):
        mask = ops.Compare(ops.iota(shape, 1, I32), ops.broadcast(at, shape, (0,)), direction)
        product = ops.convert(mask, X.dtype) * ops.broadcast(vector, shape, (summed,))
        return ops.reduce(ops.Add, product, [summed], 0.0)

    values = np.arange(-9, vector.size - 9, dtype=np.float32)
    values[3 : 3 + len(special)] = special
    inputs = {at: np.int32([-1, N, 3, 3, 4, 7] * 4), vector: values}
    assert_rewrites("reduce_one_hot_product", total("EQ"), inputs=inputs)
    assert_unchanged("reduce_one_hot_product", total("LT"))


def test_the_gradient_of_a_weighted_count_of_halves_stacks_no_one_hot_rows():
    def loss(weights, at):
        def step(s, xs):
            return s + xs[0] * jax.nn.one_hot(xs[1], N, dtype=s.dtype), None

        return (lax.scan(step, jnp.ones(N, jnp.float16), (weights, at))[0] ** 2).sum()

    weights, at = np.float16([1, 2, -1, 3] * 50), np.arange(200, dtype=np.int32) // 2 * 50 - 1
    compiled = tw.compile(tw.parse(jax.jit(grad(loss)).lower(weights, at).as_text()))
    assert compiled.stats.temp_bytes < at.size * N // 4
    np.testing.assert_array_equal(compiled(weights, at)[0], jax.jit(grad(loss))(weights, at))
