import numpy as np

from tensorweld.ir import ops


def test_a_shared_weight_does_not_change_with_the_first_array_that_had_its_bits():
    overwritten = np.arange(6.0)
    first = ops.Weight("w", ops.Literal(overwritten))
    overwritten[:] = 0
    second = ops.Weight("w", ops.Literal(np.arange(6.0)))
    assert second is first and second.evaluate().tolist() == [0, 1, 2, 3, 4, 5]
