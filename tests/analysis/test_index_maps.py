import random

import numpy as np
import pytest

from support.movement import VIEWS, random_shape
from support.rewriting import arg, region_of
from tensorweld.analysis.index_maps import ViewStep, canonicalize, compose
from tensorweld.ir import ops
from tensorweld.rewrites.views import apply_steps


def random_chain(seed):
    rng = random.Random(seed)
    x = view = arg(f"i32{list(random_shape(rng))}")
    steps = []
    for _ in range(rng.randint(1, 4)):
        view = rng.choice(VIEWS)(rng, view)
        steps.append(ViewStep.of(view))
    return x, view, tuple(steps)


def positions(x, view):
    return region_of([view, x]).evaluate(np.arange(x.size, dtype=np.int32).reshape(x.shape))[0]


def test_a_map_and_its_canonical_form_read_what_the_views_read():
    canonical = 0
    for seed in range(750):
        x, view, steps = random_chain(seed)
        if (found := compose(x.shape, steps)) is not None:
            wanted = positions(x, view)
            assert found.shape == view.shape
            assert [found.position(n) for n in range(view.size)] == wanted.ravel().tolist()
            if (short := canonicalize(x.shape, steps)) is not None:
                np.testing.assert_array_equal(positions(x, apply_steps(x, short)), wanted)
                canonical += 1
    assert canonical > 700


def test_one_view_is_canonicalized_to_at_most_one():
    for seed in range(750):
        x, _, steps = random_chain(seed)
        assert len(canonicalize(x.shape, steps[:1])) <= 1


@pytest.mark.parametrize("shape", [(4, 6), (2, 2, 6)])
def test_a_reshape_across_transposed_axes_cannot_be_transposed_again(shape):
    turned = ops.Transpose(arg("f32[4,6]"), (1, 0))
    cut = ops.Reshape(turned, shape)
    again = ops.Transpose(cut, tuple(reversed(range(len(shape)))))
    assert compose((4, 6), tuple(map(ViewStep.of, [turned, cut]))) is not None
    assert compose((4, 6), tuple(map(ViewStep.of, [turned, cut, again]))) is None
