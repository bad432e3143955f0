"""Symbolic sizes behave as the ints that they stand for, in every call that passes their guards."""

import itertools
import operator
import random

import pytest

from tensorweld.frontends.dynamic.environment import ShapeEnvironment
from tensorweld.frontends.dynamic.ranges import range_of
from tensorweld.ir import dims


class Call:
    """Its arrays are just the sizes."""

    def __init__(self, *sizes):
        self.sizes, self.guards = list(sizes), []
        self.environment = ShapeEnvironment(self._test, is_exact=False)
        names = enumerate("nm"[: len(sizes)])
        self.dims = [self.environment.backed(x, operator.itemgetter(at)) for at, x in names]

    def _test(self, test):
        self.guards.append((test, test(self.sizes)))
        return self.guards[-1][1]

    def admits(self, sizes):
        return all(test(sizes) == outcome for test, outcome in self.guards)

    def value(self, size, sizes):
        size = dims.resolved(size)
        return self.environment.reader(size)(sizes) if dims.is_dynamic(size) else size


def _expression(rng, depth):
    if not depth:
        constant = rng.randint(-3, 9)
        return rng.choice([lambda n, m: n, lambda n, m: m, lambda n, m: constant])
    left, right = _expression(rng, depth - 1), _expression(rng, rng.randrange(depth))
    divisor = rng.choice([2, 3, 4, -2])
    combine = rng.choice(
        [
            *(operator.add, operator.sub, operator.mul, min, max),
            lambda x, y: x // divisor + y,
            lambda x, y: x % divisor - y,
            lambda x, y: x // (abs(y) + 1),
            lambda x, y: x if x == y else x + 1,
        ]
    )
    return lambda n, m: combine(left(n, m), right(n, m))


@pytest.mark.parametrize("first", range(0, 400, 100))
def test_expressions_hold_wherever_their_guards_do(first):
    admitted = 0
    for seed in range(first, first + 100):
        rng = random.Random(seed)
        expression, call = _expression(rng, 3), Call(rng.randint(0, 9), rng.randint(0, 9))
        size = expression(*call.dims)
        low, high = range_of(dims.resolved(size))
        for sizes in filter(call.admits, map(list, itertools.product(range(14), repeat=2))):
            assert low <= call.value(size, sizes) == expression(*sizes) <= high, (seed, sizes)
            admitted += 1
    assert admitted > 3000


def test_identities_need_no_guard():
    call = Call(12, 5)
    (n, m), before = call.dims, len(call.guards)
    assert n * m // m == n
    assert (n + m) * (n - m) == n * n - m * m
    assert ((n + 1) // 2 + 1) // 2 == (n + 3) // 4
    assert 0 <= n % 4 < 4
    assert n + m > n > 1
    assert len(call.guards) == before


def test_a_use_as_an_int_specializes_that_size_alone():
    call = Call(12, 5)
    n, m = call.dims
    assert list(range(m)) == [0, 1, 2, 3, 4]
    assert dims.is_dynamic(n * m)
    assert (call.admits([30, 5]), call.admits([12, 6])) == (True, False)
    assert call.environment.notes[0].startswith("m is specialized")


def test_a_size_that_varies_within_a_call_cannot_be_guarded_on():
    call = Call(12)
    (n,) = call.dims
    count = dims.from_atom(call.environment.unbacked("count", 0, n))
    assert 0 <= count <= n
    assert dims.is_dynamic(dims.minimum(count, 3))
    with pytest.raises(dims.Undecidable):
        assert count > 3
