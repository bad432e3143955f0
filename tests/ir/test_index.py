import itertools
import random

import pytest

from tensorweld.ir import index
from tensorweld.ir.index import Axis, const
from tensorweld.ir.scalars import Substitution

I, J, K = Axis("i", 6), Axis("j", 4), Axis("k", 5)  # noqa: E741


def test_a_reshape_and_its_inverse_cancel():
    flat = index.flatten((I, J, K), (6, 4, 5))
    assert index.unflatten(flat, (6, 4, 5)) == (I, J, K)
    assert index.flatten(index.unflatten(flat, (8, 5, 3)), (8, 5, 3)) is flat


def test_ranges_remove_clips_and_tests():
    assert index.clip(I + 2, 0, 7) is I + 2
    assert index.clip(I + 9, 0, 7) is const(7)
    assert index.within(J * 2, 0, 6).value
    assert not index.within(J - 4, 0, 6).value


def _random_expression(rng, depth):
    """An index, and the same thing on Python integers."""
    if not depth:
        axis = rng.choice([I, J, K])
        return axis, lambda at: at[axis]
    (x, f), (y, g) = _random_expression(rng, depth - 1), _random_expression(rng, depth // 2)
    n, m = rng.choice([1, 2, 3, 4, 5, 8, 12, 20]), rng.randint(-9, 9)
    return rng.choice(
        [
            (x * n + y, lambda at: f(at) * n + g(at)),
            (x * m - y + m, lambda at: f(at) * m - g(at) + m),
            (x // n, lambda at: f(at) // n),
            (x % n, lambda at: f(at) % n),
            (x // n * n + x % n, f),
            (index.clip(x, m, m + n), lambda at: min(max(f(at), m), m + n)),
        ]
    )


@pytest.mark.parametrize("seed", range(4))
def test_simplifying_keeps_values_and_ranges_hold(seed):
    rng = random.Random(seed)
    cases = [_random_expression(rng, rng.randint(1, 5)) for _ in range(60)]
    for point in itertools.product(range(6), range(4), range(5)):
        at = dict(zip((I, J, K), point))
        fixed = Substitution({axis: const(n) for axis, n in at.items()})
        for expression, value in cases:
            assert fixed(expression) is const(value(at))
            assert expression.lo <= value(at) <= expression.hi


def test_a_reversal_reverses_both_digits():
    x = index.new_axis(60)
    assert (59 - x) // 12 is 4 - x // 12 and (59 - x) % 12 is 11 - x % 12
