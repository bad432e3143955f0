"""Vectors that run across rows of a few elements."""

from unittest import mock

import jax.numpy as jnp
import numpy as np
import pytest

from support.native import check, normal
from tensorweld.schedule import short_rows, tasks

PROGRAMS = {
    "reversed": (lambda x: x[:, ::-1] * 2, 3, True),
    "homogeneous": (lambda x: jnp.concatenate([x, jnp.ones_like(x[..., :1])], -1), 3, True),
    "padded": (lambda x: jnp.pad(x, [(0, 0), (1, 40), (0, 0)], constant_values=2) + 1, 3, True),
    "scaled": (lambda x: x * x[..., :1] - x[0, 0], 5, True),
    "planar": (lambda x: jnp.moveaxis(x.reshape(2, 3, -1), 1, 2), 3, False),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_several_rows_fill_vectors_if_they_are_one_run(name):
    function, columns, is_across = PROGRAMS[name]
    with mock.patch.object(tasks, "across_rows", wraps=short_rows.across_rows) as across:
        stats = check(function, normal(2, 1003, columns, dtype=np.float32), checked=True)
    assert (across.called, stats.kernels) == (is_across, 1)
