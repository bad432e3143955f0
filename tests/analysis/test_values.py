import math

import numpy as np
import pytest

from support.masks import MaskPrograms, iota
from support.rewriting import arg, random_array, region_of
from tensorweld.analysis.boxes import AffineExpr
from tensorweld.analysis.intervals import Interval
from tensorweld.analysis.value_ranges import RangeAnalysis, facts_of, range_of
from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.region import Region
from tensorweld.ir.types import F32, I32


def assert_facts_hold(facts, array, dtype):
    assert facts.shape == array.shape
    array = array.reshape(facts.grid).astype(np.float64 if dtype.is_float else object)
    covered = np.zeros(facts.grid, int)
    for box, range_, affine in facts.pieces:
        at = (*(slice(span.start, span.stop) for span in box), ...)
        covered[at] += 1
        part = array[at]
        numbers = part[part == part]
        assert range_.nan or numbers.size == part.size
        assert ((range_.low <= numbers) & (numbers <= range_.high)).all()
        if dtype.is_float and range_.sign_is_clear:
            assert not np.signbit(numbers).any()
        if affine:
            grid = np.indices(facts.grid, object, sparse=True)
            assert (np.broadcast_to(affine.at(grid), facts.grid)[at] == part).all()
            assert not dtype.is_float or not np.signbit(part[part == 0]).any()
    assert (covered == 1).all()


def check_random_program(seed):
    region = region_of(MaskPrograms(seed).program())
    values = tuple(node for node in region.nodes if isinstance(node, Value) and node.size)
    rng = np.random.default_rng(seed)
    for special in (False, True):
        arrays = [random_array(param.type, rng, special) for param in region.params]
        for value, array in zip(values, Region(region.params, values).evaluate(*arrays)):
            assert_facts_hold(facts_of(value), array, value.dtype)


@pytest.mark.parametrize("first", range(0, 300, 100))
def test_facts_hold_on_random_programs(first):
    for seed in range(first, first + 100):
        check_random_program(seed)


def test_iota_arithmetic_is_affine():
    index = iota("i32[6,8]") * 16 - iota("i32[6,8]", 1) + 7
    assert facts_of(index).affine == AffineExpr(7, (16, -1))
    assert range_of(index) == Interval(0, 87)


def test_a_folded_iota_is_as_good_as_an_iota():
    folded = ops.constant(np.add.outer(np.arange(3) * 8, np.arange(4)))
    assert facts_of(folded).affine == AffineExpr(0, (8, 1))


def test_arithmetic_that_wraps_for_some_elements_is_not_affine():
    assert facts_of(iota("i8[100]") * 2).affine is None
    assert range_of(iota("i8[100]") * 2) == Interval(-128, 127)


def test_arithmetic_that_wraps_for_all_elements_is_affine():
    assert facts_of(iota("ui8[10]") - 20).affine == AffineExpr(236, (1,))


def test_comparisons_are_true_on_a_box():
    rows, columns = iota("i32[6,8]"), iota("i32[6,8]", 1)
    mask = (rows >= 1) & (4 - rows > 0) & ~(columns * 2 > 5)
    assert facts_of(mask).exact_box(True) == (range(1, 4), range(3))


def test_a_mask_with_a_hole_has_only_an_enclosing_box():
    facts = facts_of(ops.constant([False, True, True, False, True, False, False, False]))
    assert facts.box_around(True) == (range(1, 5),)
    assert facts.exact_box(True) is None


def test_a_triangle_has_an_enclosing_box():
    facts = facts_of(iota("i32[32,32]") + iota("i32[32,32]", 1) < 4)
    assert facts.box_around(True) == (range(4), range(4))


@pytest.mark.parametrize("fold", [False, True])
def test_flattened_lanes_are_split_into_digits(fold):
    lane = iota("i32[64]")
    mask = (lane / 8 < 3) & (ops.Rem(lane, ops.splat(8, lane.type)) < 2)
    facts = facts_of(ops.constant(Region((), (mask,)).evaluate()[0]) if fold else mask)
    assert (facts.digits, facts.exact_box(True)) == (((8, 8),), (range(3), range(2)))


def test_wrapping_negative_indices_leaves_them_in_range():
    remainder = ops.Rem(arg("i32[5]"), ops.full([5], 4, I32))
    assert range_of(ops.Select(remainder < 0, remainder + 4, remainder)) == Interval(0, 3)


def test_signs_and_finiteness_of_floats():
    x = arg("f32[3]")
    assert range_of(x * x).sign_is_clear
    assert range_of(x * x).nan
    assert not range_of(ops.Sqrt(x)).sign_is_clear
    assert range_of(ops.Tanh(ops.convert(arg("i32[3]"), F32)) * 2).is_finite
    assert range_of(ops.Exp(ops.convert(arg("i32[3]"), F32))).high == math.inf


def test_assumptions_bound_a_parameter_in_one_analysis_only():
    counter = arg("i32[]")
    assert RangeAnalysis({counter: Interval(0, 9)}).facts(counter * 4 + 1).range == Interval(1, 37)
    assert range_of(counter * 4 + 1) == Interval(-(2**31), 2**31 - 1)


def test_a_long_chain_needs_no_recursion():
    value = iota("i64[3]")
    for _ in range(3000):
        value += 1
    assert facts_of(value).affine == AffineExpr(3000, (1,))
