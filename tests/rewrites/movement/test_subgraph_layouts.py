import pytest

from support.rewriting import arg, assert_rewrites, assert_unchanged
from support.shorthand import flip, pad, shaped, turn, write
from tensorweld.ir import ops

x, y = arg("f32[2,3]"), arg("f32[2,3]")
RULES = [
    "elementwise_network_layout",
    "transpose_elementwise",
    "reshape_elementwise",
    "reverse_elementwise",
]


def network(a, b):
    mean = a + b
    spread = mean - a * b
    return [spread, spread / mean]


@pytest.mark.parametrize(
    ("there", "back"),
    [
        (lambda v: turn(v, 1, 0), lambda v: turn(v, 1, 0)),
        (lambda v: shaped(v, 6), lambda v: shaped(v, 2, 3)),
        (lambda v: flip(v, 1), lambda v: flip(v, 1)),
    ],
)
def test_views_cancel_around_ops_that_share_values(there, back):
    assert_rewrites(RULES, list(map(back, network(there(x), there(y)))), to=network(x, y))


def test_a_network_stays_if_it_is_read_as_it_is_or_would_need_as_many_views():
    first, second = network(turn(x, 1, 0), turn(y, 1, 0))
    assert_unchanged("elementwise_network_layout", [turn(first, 1, 0), turn(second, 1, 0), second])
    assert_unchanged("elementwise_network_layout", [turn(v, 1, 0) for v in network(x, y)])


def test_an_update_that_hides_the_core_of_a_shared_pad_is_a_pad():
    framed = pad(x, [1, 1], [1, 1])
    assert_rewrites(
        "dus_pad", [write(framed, y, 1, 1), framed], to=[pad(y, [1, 1], [1, 1]), framed]
    )


def times(left, right, axis=0):
    return ops.Dot(left, right, ops.DotDims((1,), (axis,), (), ()), left.dtype)


def test_a_product_reads_past_a_transpose_that_others_use():
    square, turned = arg("f32[3,3]"), turn(x, 1, 0)
    after = [times(square, x, axis=1), turned]
    assert_rewrites("dot_transpose", [times(square, turned), turned], to=after)


def test_a_unit_axis_leaves_a_product_that_several_ops_read():
    vector, square = arg("f32[3]"), arg("f32[2,2]")
    column = times(x, shaped(vector, 3, 1))
    assert_rewrites(
        ["dot_general_reshape", "transpose_dot_reorder", "merge_consecutive_reshapes"],
        [shaped(column, 2), shaped(times(square, column), 2)],
        to=[times(x, vector), times(square, times(x, vector))],
    )
