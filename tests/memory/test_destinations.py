"""Hints and donations say where results go. They must never change what the results are."""

import random
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from support import native
from support.loops import random_program
from support.native import check, graph_of, normal
from support.programs import generate
from tensorweld.compiler.options import Options
from tensorweld.compiler.pipeline import place
from tensorweld.ir import ops
from tensorweld.ir.module import Destination, Graph
from tensorweld.ir.region import Region, parameters
from tensorweld.ir.types import I32, TensorType
from tensorweld.memory.buffers import Copy

BUFFER = normal(300, 70)


def run_with_random_destinations(graph, inputs, rng, machine=None):
    """Returns the results, and how many of them are in arguments."""
    params, results = graph.main.params, graph.main.results
    pairs = [(n, at) for n in range(len(results)) for at in range(len(params))]
    hints = [Destination(*pair, rng.random() < 0.2) for pair in pairs if rng.random() < 0.4]
    rng.shuffle(hints)
    donated = [at for at in range(len(params)) if rng.random() < 0.3]
    hinted = replace(graph, destinations=tuple(hints))
    rewrites = rng.random() < 0.5
    program = native.load(hinted, donate=donated, rewrites=rewrites, threads=2, machine=machine)
    arguments = [np.array(x, order="C") for x in inputs]
    found = program(*arguments)
    reused = 0
    for at, (argument, original) in enumerate(zip(arguments, inputs)):
        if any(np.shares_memory(argument, result) for result in found):
            assert at in donated or any(hint.param == at for hint in hints)
            reused += 1
        else:
            assert argument.tobytes() == original.tobytes(), f"argument {at} was written"
    for n, result in enumerate(found):
        assert not any(np.shares_memory(result, other) for other in found[:n])
    return found, reused


def shuffle(rng, pool, counter, steps, depth=0):
    """Values of one type, so that each could take the place of any other."""
    pool, size = list(pool), pool[0].shape[0]
    zero = ops.scalar(0, I32)
    for _ in range(steps):
        x, y = rng.choice(pool[-3:]), rng.choice(pool)
        here, there = (rng.choice([counter, ops.scalar(rng.randrange(size), I32)]) for _ in "ab")
        shape = rng.choice([(1, size), (size // 2, size), (2, 3), (size - 1, size)])
        block = ops.DynamicSlice(x, (rng.choice([here, there]), zero), shape)
        match rng.randrange(9 if depth < 2 else 7):
            case 0:
                pool.append(x * 3 + y)
            case 1:
                pool.append(x - rng.choice([ops.Transpose(y, (1, 0)), ops.Reverse(y, (0,))]))
            case 2:
                pool.append(y + ops.Dot(x, rng.choice(pool), ops.DotDims((1,), (0,)), I32))
            case 3 | 4 | 5:
                other = ops.DynamicSlice(y, (there, zero), shape) if rng.random() < 0.5 else 1
                pool.append(ops.DynamicUpdateSlice(x, block * 5 + other, (here, zero)))
            case 6:
                parts = ops.slice_axis(x, 0, 0, 2), ops.slice_axis(y, 0, 2, size) + 1
                pool.append(ops.Concat(parts, 0))
            case 7:

                def trip(i, *xs):
                    return i + 1, *rng.choices(shuffle(rng, xs, i, 2, depth + 1)[-4:], k=2)

                loop = ops.While.of([zero, x, y], [rng.choice(pool)], lambda i, *_: i < 3, trip)
                pool += loop.results[1:]
            case 8:

                def arm(i, *xs):
                    return rng.choices(shuffle(rng, xs, i, rng.randrange(3), depth + 1), k=2)

                given = counter, x, y
                arms = (Region.of(parameters(v.type for v in given), arm) for _ in "ab")
                pool += ops.Case((counter & 1).eq(0), given, tuple(arms)).results
    return pool


def crowded_program(seed):
    rng, data = random.Random(seed), np.random.default_rng(seed)
    size = rng.choice([4, 19, 24])
    *tensors, counter = params = parameters(
        [TensorType((size, size), I32)] * 3 + [TensorType((), I32)]
    )
    pool = shuffle(rng, tensors, counter, rng.randint(1, 5))
    main = Region(params, (pool[-1], *rng.choices(pool, k=rng.randrange(3))))
    return main, [data.integers(0, 9, param.shape, np.int32) for param in params]


@pytest.mark.parametrize(("make", "seeds"), [(crowded_program, 100), (random_program, 15)])
def test_no_hint_or_donation_changes_an_exact_result(make, seeds):
    reused = 0
    for seed in range(seeds):
        (main, inputs), rng = make(seed), random.Random(seed)
        expected = main.evaluate(*inputs)
        machine = native.small_machine() if seed % 2 else None
        results, count = run_with_random_destinations(Graph(main), inputs, rng, machine)
        erased = native.run(Graph(main), inputs, machine=machine) if seed % 4 == 0 else results
        reused += count
        for actual, plain, wanted in zip(results, erased, expected, strict=True):
            np.testing.assert_array_equal([actual, plain], [wanted] * 2, f"{make.__name__}({seed})")
    assert reused > seeds // 4


def test_no_hint_or_donation_changes_a_generated_program():
    reused = 0
    for seed in range(40):
        program = generate(seed, 6, max_extent=24)
        results, count = run_with_random_destinations(
            program.graph, program.inputs, random.Random(seed)
        )
        program.check(results)
        reused += count
    assert reused > 5


def counts(function, *arrays, donate=(0,)):
    stats = check(function, *arrays, donate=donate)
    return stats.kernels, stats.allocs, stats.copies


def test_an_unread_donated_argument_is_a_destination():
    assert counts(lambda _, y: y[::-1] * 2, BUFFER, BUFFER) == (1, 0, 0)


@pytest.mark.parametrize(
    "update",
    [
        lambda x, i: lax.dynamic_update_slice(
            x, jnp.exp(lax.dynamic_slice(x, (i, i), (9, 20))), (i, i)
        ),
        lambda x, i: x.at[:, :10].set(x[:, 10:20] * x[:, 60:]),
        lambda x, i: x.at[5:290].set(x[5:290] * 2),
    ],
)
def test_an_update_reads_its_own_block_or_another_as_it_goes(update):
    assert counts(update, BUFFER, np.uint32(7)) == (1, 0, 0)


def test_a_shifted_update_is_not_read_as_it_goes():
    assert counts(lambda x: x.at[1:9].set(x[:8] * 2), BUFFER) == (2, 1, 0)


def test_the_pieces_of_a_concatenation_are_computed_in_place():
    def join(x, w):
        return jnp.concatenate([x @ w, jnp.tanh(x)], axis=1)

    assert counts(join, normal(40, 8), normal(8, 16), donate=())[1:] == (1, 0)


def test_two_results_of_the_same_elements_take_both_places():
    assert counts(lambda x, y: (x + y, x - y), BUFFER, -BUFFER * 3, donate=(0, 1)) == (1, 0, 0)


def test_readers_come_before_the_writer_that_takes_their_operand():
    assert counts(lambda x: (x + 1, x[::-1].T * 2), BUFFER) == (2, 1, 0)


@pytest.mark.parametrize("buffer", [BUFFER, normal(6)])
def test_a_loop_that_rewrites_its_carry_elementwise_stays_in_the_donated_argument(buffer):
    def decay(x, n):
        return lax.fori_loop(0, n, lambda _, y: jnp.sin(y), x)

    assert counts(decay, buffer, np.int32(3)) == (1, 0, 0)


def explained(function, donate):
    placed = place(graph_of(function, BUFFER), Options(donate=donate))
    copies = [step.reason for step in placed.main.all_steps() if isinstance(step, Copy)]
    return " ".join(copies), " ".join(refusal.reason for refusal in placed.missed_in_place)


def test_copies_and_refusals_say_why():
    assert (
        "argument 0 cannot be changed in place: it is read-only"
        in explained(lambda x: x.at[3].set(1), ())[0]
    )
    assert "also returned" in explained(lambda x: (x.at[3].set(1), x), (0,))[0]
    assert "other than the one that it is writing" in explained(lambda x: x + x[::-1], (0,))[1]
    assert explained(lambda x: x + 1, (0,)) == ("", "")
