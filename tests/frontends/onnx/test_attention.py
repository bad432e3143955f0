import numpy as np
import pytest

import tensorweld as tw
from support.contrib import Draft, integers, normal, rotary_tables

HEADS, CACHE_HEADS, SIZE = 6, 2, 32


def grouped(draft, lengths, count, past, packed=False, pairs=0, extra=(), dtype="f4", **options):
    """`lengths` has each row's tokens with the new ones, and `past` is the caches' capacity."""
    batch, total = len(lengths), max(*lengths, count)
    widths = [HEADS + 2 * CACHE_HEADS] if packed else [HEADS, CACHE_HEADS, CACHE_HEADS]
    operands = [
        draft.input(normal(batch, count, width * SIZE, seed=at, dtype=dtype))
        for at, width in enumerate(widths)
    ] + [None, None] * packed
    for seed in (3, 4):
        cache = normal(batch, CACHE_HEADS, past or 0, SIZE, seed=seed, dtype=dtype)
        for row, length in enumerate(lengths):
            cache[row, :, max(length - count, 0) :] = 0
        operands.append(None if past is None else draft.input(cache))
    operands += [draft.input(np.int32(lengths) - 1), draft.input(np.int32(total))]
    operands += rotary_tables(50, pairs, dtype) if pairs else (None, None)
    operands += [x if x is None else draft.input(x) for x in extra]
    options |= {"num_heads": HEADS, "kv_num_heads": CACHE_HEADS, "do_rotary": int(pairs > 0)}
    return draft.node("ms.GroupQueryAttention", *operands, outputs=3, **options)


@pytest.mark.parametrize(
    ("lengths", "count", "past", "options", "target"),
    [
        ([5], 5, None, {}, "reference"),
        ([5], 5, 0, {"packed": True, "pairs": 16}, "reference"),
        ([1], 1, 0, {"pairs": 16}, "reference"),
        ([8], 1, 7, {"packed": True, "pairs": 16}, "reference"),
        ([8], 1, 40, {"packed": True, "pairs": 16, "scale": 0.3}, "cpu"),
        ([11], 4, 7, {"pairs": 8}, "reference"),
        ([11], 4, 40, {"pairs": 16, "rotary_interleaved": 1, "local_window_size": 3}, "cpu"),
        ([8, 3, 6], 1, 20, {"pairs": 16, "softcap": 0.7}, "cpu"),
        ([9], 1, 8, {"local_window_size": 4}, "reference"),
        ([6], 6, 20, {"smooth_softmax": 1}, "reference"),
        ([7], 2, 5, {"extra": [None, None, normal(HEADS)]}, "reference"),
        ([7], 2, 12, {"extra": [None, normal(1, HEADS, 2, 7)], "softcap": 2.0}, "reference"),
        ([7], 2, 5, {"extra": [np.array([[20, 9]])], "pairs": 16}, "reference"),
        ([3], 3, 0, {"extra": [np.array([[20, 9, 4]])], "pairs": 16}, "reference"),
    ],
)
def test_group_query_attention(lengths, count, past, options, target):
    draft = Draft()
    draft.assert_agrees(grouped(draft, lengths, count, past, **options), target)


def test_group_query_attention_on_halves():
    draft = Draft()
    draft.assert_agrees(grouped(draft, [9], 2, 7, pairs=16, dtype="f2"), tolerance=2e-3)


def test_a_first_prompt_is_padded_on_the_right():
    draft = Draft()
    outputs = grouped(draft, [6, 2], 6, 0, pairs=16)
    ours, theirs = draft.ours(outputs)[0], draft.theirs(outputs)[0]
    np.testing.assert_allclose(ours[0], theirs[0], atol=1e-5)
    np.testing.assert_allclose(ours[1, :2], theirs[1, :2], atol=1e-5)


@pytest.mark.parametrize("lengths", [[8], [8, 3]])
def test_nothing_past_a_rows_length_is_read(lengths):
    draft = Draft()
    outputs = grouped(draft, lengths, 1, 30)
    expected = draft.theirs(outputs)[0]
    for cache in (draft.feed["x3"], draft.feed["x4"]):
        cache[cache == 0] = np.nan
    np.testing.assert_allclose(draft.ours(outputs, "cpu")[0], expected, atol=1e-5)


@pytest.mark.parametrize("option", [{"causal": 0}, {"k_quant_type": "PER_TENSOR"}, {"novel": 1}])
def test_an_attribute_that_would_be_ignored_is_refused(option):
    draft = Draft()
    with pytest.raises(tw.UnsupportedError, match=next(iter(option))):
        draft.ours(grouped(draft, [5], 5, 0, **option))


@pytest.mark.parametrize(
    ("past", "operands", "options", "target"),
    [
        (0, {}, {}, "reference"),
        (0, {3: normal(32 + 32 + 32), 4: np.int32([7, 2])}, {"scale": 0.5}, "cpu"),
        (0, {4: integers(0, 2, 2, 7, dtype="i4")}, {"mask_filter_value": -2.0}, "reference"),
        (0, {4: integers(0, 2, 2, 3, 7, dtype="i4"), 5: normal(1, 4, 3, 7)}, {}, "reference"),
        (0, {1: normal(2, 4, 7, 8), 2: normal(2, 4, 7, 8, seed=1), 3: normal(96)}, {}, "reference"),
        (0, {2: normal(2, 7, 48), 3: normal(32 + 32 + 48)}, {}, "reference"),
        (0, {0: normal(2, 7, 32, seed=5)}, {"unidirectional": 1}, "reference"),
        (5, {5: normal(2, 1, 3, 8)}, {"unidirectional": 1}, "reference"),
        (5, {4: np.int32([[0, 1, 1, 1, 1, 0, 1, 1]] * 2)}, {"unidirectional": 1}, "reference"),
    ],
)
def test_multi_head_attention(past, operands, options, target):
    draft, keys = Draft(), 3 if past else 7
    given = {0: normal(2, 3, 32), 1: normal(2, keys, 32, seed=1), 2: normal(2, keys, 32, seed=2)}
    given |= {at: normal(2, 4, past, 8, seed=at) for at in (6, 7) if past} | operands
    names = [draft.input(given[at]) if at in given else None for at in range(max(given) + 1)]
    outputs = draft.node(
        "ms.MultiHeadAttention", *names, outputs=3 if past else 1, num_heads=4, **options
    )
    draft.assert_agrees(outputs, target)


def test_packed_projections_are_the_separate_ones():
    draft, packed = Draft(), normal(2, 5, 4, 3, 8)
    separate = [draft.input(packed[..., at, :].reshape(2, 5, 32)) for at in range(3)]
    forms = separate, [draft.input(packed)], [separate[0], draft.input(packed[..., 1:, :])]
    plain, *others = draft.ours(
        [draft.node("ms.MultiHeadAttention", *x, num_heads=4) for x in forms]
    )
    np.testing.assert_array_equal(others, [plain, plain])


@pytest.mark.parametrize("mask", [normal(3, 8), normal(2, 1, 3, 8) > -1])
def test_standard_attention(mask):
    draft = Draft()
    operands = [normal(2, 3, 48), normal(2, 3, 16), normal(2, 3, 16, seed=1), mask]
    operands += [normal(2, 2, 5, 8), normal(2, 2, 5, 8, seed=1)]
    options = {"q_num_heads": 6, "kv_num_heads": 2, "is_causal": 1, "softcap": 3.0}
    draft.assert_agrees(draft.node("Attention", *map(draft.input, operands), outputs=3, **options))


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize(
    ("op", "shape", "positions", "options"),
    [
        ("ms.RotaryEmbedding", (2, 3, 32), np.array([4]), {}),
        ("ms.RotaryEmbedding", (2, 4, 3, 8), integers(0, 20, 2, 3, dtype="i8"), {}),
        ("ms.RotaryEmbedding", (2, 3, 48), np.array([0]), {"rotary_embedding_dim": 8}),
        (
            "RotaryEmbedding",
            (2, 3, 48),
            integers(0, 20, 2, 3, dtype="i8"),
            {"rotary_embedding_dim": 8},
        ),
    ],
)
def test_rotary_embedding(op, shape, positions, options, interleaved):
    draft = Draft()
    x, positions, tables = draft.input(normal(*shape)), draft.input(positions), rotary_tables(20, 4)
    operands = (positions, *tables) if op.startswith("ms.") else (*tables, positions)
    heads = {"num_heads": 4} if options else {}
    draft.assert_agrees(draft.node(op, x, *operands, interleaved=interleaved, **options, **heads))
