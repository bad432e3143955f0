import pytest

from support.rewriting import arg, assert_rewrites, assert_unchanged
from tensorweld.ir import ops

X = arg("i32[5]")


def halving(active):
    def body(x):
        return [ops.Select(active(x), x / 2, x)]

    return ops.While.of([X], [], lambda x: ops.reduce(ops.Or, active(x), [0]), body)


@pytest.mark.parametrize("start", [[0] * 5, [900, 3, 0, 77, -50]])
def test_a_costly_mask_is_carried(start):
    loop = halving(lambda x: (x * x + x > 6) & (x > 0))
    results = assert_rewrites("while_rotate_mask", loop, native=True, inputs={X: start})
    assert len(results[0].op.inits) == 2


def test_a_plain_comparison_is_not():
    assert_unchanged("while_rotate_mask", halving(lambda x: x > 1), native=True)
