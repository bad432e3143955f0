import pytest

from support.contrib import Draft, normal


@pytest.mark.parametrize(("axis", "dtype"), [(-1, "f4"), (1, "f4"), (-1, "f2")])
def test_simplified_layer_normalization(axis, dtype):
    draft, x = Draft(), normal(2, 3, 20, dtype=dtype) * 300
    gain = normal(*x.shape[axis:], dtype=dtype)
    outputs = draft.node("SimplifiedLayerNormalization", draft.input(x), gain, axis=axis, outputs=2)
    draft.assert_agrees(outputs, tolerance=1e-3 if dtype == "f2" else 1e-5)


@pytest.mark.parametrize(
    ("op", "skip", "vectors"),
    [
        ("ms.SkipLayerNormalization", (2, 3, 20), 1),
        ("ms.SkipLayerNormalization", (3, 20), 2),
        ("ms.SkipLayerNormalization", (1, 3, 20), 3),
        ("ms.SkipSimplifiedLayerNormalization", (2, 3, 20), 1),
        ("ms.SkipSimplifiedLayerNormalization", (1, 3, 20), 2),
    ],
)
def test_output_3_is_the_residual_stream(op, skip, vectors):
    draft = Draft()
    operands = [draft.input(normal(2, 3, 20) + 2), draft.input(normal(*skip, seed=1))]
    operands += [normal(20, seed=at) for at in range(vectors)]
    draft.assert_agrees(draft.node(op, *operands, outputs=["y", "", "", "sum"], epsilon=0.1))
