import jax.numpy as jnp
import numpy as np
import pytest

import tensorweld as tw


@pytest.mark.parametrize(("dtype", "ulps"), [(np.float32, 4), (np.float16, 1)])
def test_functions_that_expand_are_rounded_once_up_to_overflow(dtype, ulps):
    edge = np.log(float(np.finfo(dtype).max)) + 0.75
    special = [0, -0.0, np.inf, -np.inf, np.nan, 1e-30]
    x = np.concatenate([np.linspace(-edge, edge, 4001), np.linspace(-1, 1, 999), special])
    x, names = x.astype(dtype), ("sinh", "cosh", "arcsin", "arccos")
    for name, got in zip(names, tw.jit(lambda x: [getattr(jnp, f)(x) for f in names])(x)):
        with np.errstate(all="ignore"):
            wanted = getattr(np, name)(x.astype(float)).astype(dtype)
        finite, got = np.isfinite(wanted), np.asarray(got)
        np.testing.assert_array_equal(got[~finite], wanted[~finite])
        np.testing.assert_array_max_ulp(got[finite], wanted[finite], ulps)
        np.testing.assert_array_equal(np.signbit(got[finite]), np.signbit(wanted[finite]))
