"""Enzyme-JAX's lists run whole, and the rules that only they select."""

import numpy as np
import pytest

import tensorweld as tw
from support.rewriting import arg, assert_rewrites, assert_unchanged
from support.rule_coverage import recorded
from support.xla import op_names
from tensorweld.ir import ops
from tensorweld.ir.ops.reductions import combiner, overwriting
from tensorweld.ir.region import Region, parameters, scalar_parameters
from tensorweld.ir.types import I32
from tensorweld.rewrites.idle_names import IDLE_NAMES
from tensorweld.rewrites.rule import registered_rules
from tensorweld.rewrites.selection import select_rules


def test_an_idle_name_is_no_rules_and_a_misspelling_of_one_is_refused():
    rules = registered_rules().values()
    assert not IDLE_NAMES.keys() & {name for x in rules for name in (x.name, *x.aliases)}
    script = """transform.apply_patterns to %0 {
      transform.apply_patterns.enzyme_hlo.rotate_pad <benefit = 16> loc(#loc)
      transform.apply_patterns.tensor.fold_tensor_empty
      transform.apply_patterns.enzyme_hlo.loop_unswitch <parameter = 7> loc(#loc)
    } : !transform.any_op"""
    assert [(x.name, x.parameter) for x in select_rules(script)[0]] == [("loop_unswitch", 7)]
    for wrong, nearest in ("cse_slise", "cse_slice"), ("rotate_pads", "rotate_pad"):
        with pytest.raises(tw.ArgumentError, match=f"the nearest is '{nearest}'"):
            select_rules(wrong)


def _loop(flag_of, extra=lambda x: x):
    def body(i, x, flag):
        params = parameters([x.type])
        arms = Region.of(params, lambda x: x * 2), Region.of(params, lambda x: x - 1)
        return i + 1, extra(ops.Case(flag_of(i, flag), (x,), arms).results[0])

    inits = ops.scalar(0, I32), arg("i32[3]")
    return ops.While.of(inits, [arg("i32")], lambda i, *_: i < 3, body)


def test_a_loop_is_unswitched_on_an_invariant_if_little_is_copied():
    _, result = assert_rewrites("loop_unswitch", _loop(lambda i, flag: flag > 0))
    assert isinstance(result.op, ops.Case)
    assert [sum(isinstance(x, ops.While) for x in b.nodes) for b in result.op.branches] == [1, 1]
    assert_unchanged("loop_unswitch", _loop(lambda i, flag: flag > i))
    assert_unchanged("loop_unswitch", _loop(lambda i, flag: flag > 0, lambda x: x * x), parameter=2)


def test_a_symmetric_matrix_is_its_own_transpose():
    rule, a, b = "transpose_symmetric_simplify", arg("i32[3,3]"), arg("i32[3,2]")
    swap = ops.matrix_transpose
    gram = ops.Dot(b, b, ops.DotDims((1,), (1,)), I32)
    product = ops.Dot(b, swap(b), ops.DotDims((1,), (0,)), I32)
    for symmetric in (a + swap(a)) * 2, gram - product:
        assert_rewrites(rule, swap(symmetric), to=symmetric)
    for other in a - swap(a), gram + a, ops.Dot(a, a, ops.DotDims((1,), (0,)), I32):
        assert_unchanged(rule, swap(other))


def test_a_diagonal_matrix_scales_the_other_operand():
    rule = "diagonal_tensor_dot_general_rewrite"

    def products(dtype, offset=0):
        d, b = arg(f"{dtype}[3]"), arg(f"{dtype}[3,3]")
        on_diagonal = (ops.iota((3, 3), 0) + offset).eq(ops.iota((3, 3), 1))
        selected = ops.where(on_diagonal, ops.broadcast(d, (3, 3), [0]), 0)
        pairs = ops.constant(np.int32([[0, offset], [1, 1], [2, 2]]))
        dims, zeros = ops.IndexingDims((), (0, 1), (0, 1), 1), ops.splat(0, b.type)
        (stored,) = ops.Scatter(overwriting(d.dtype), (zeros,), pairs, (d,), dims).results
        across = ops.DotDims((1,), (0,))
        return ops.Dot(selected, b, across, d.dtype), ops.Dot(b, stored, across, d.dtype)

    assert all(isinstance(x, ops.Mul) for x in assert_rewrites(rule, products("i32")))
    assert_unchanged(rule, products("i32", offset=1))
    assert_unchanged(rule, products("f32"), numerics="default")  # 0 * inf


def test_a_subtracted_multiple_is_added():
    rule, x, y = "subtract_multiply_const_to_add_mul_const", arg("f32[4]"), arg("f32[4]")
    assert_rewrites(rule, x - y * 3, to=x + y * -3)
    assert_unchanged(rule, x - y * x)


def test_a_negated_window_of_differences_is_a_sum():
    def negated(x):
        body = Region.of(scalar_parameters([x.dtype] * 2), ops.Sub)
        window = ops.ReduceWindow(body, (x,), (ops.scalar(0, x.dtype),), (ops.WindowAxis(2),))
        return -window.results[0]

    x = arg("i32[5]")
    total = ops.reduce_window(ops.Add, x, [ops.WindowAxis(2)])
    assert_rewrites("negate_reduce_window_sub", negated(x), to=total)
    assert_unchanged("negate_reduce_window_sub", negated(arg("f32[5]")))


@pytest.mark.parametrize("kind", [ops.Add, ops.Sub])
def test_a_difference_beside_the_rest_of_its_operand_is_padded(kind):
    rule, x, y = "concatenate_subtract_to_subtract_pad", arg("f32[2,6]"), arg("f32[2,5]")
    first, rest = ops.slice_axis(x, 1, 0, 1), ops.slice_axis(x, 1, 1, 6)
    (result,) = assert_rewrites(rule, ops.concat([first, kind(rest, y)], 1))
    assert result.x is x
    assert_unchanged(rule, ops.concat([kind(rest, y), first], 1))


def test_complex_gathers_and_scatters_are_split():
    z, at, updates = arg("c64[5]"), arg("i32[3]"), arg("c64[3]")
    assert_rewrites("split_complex_gather", ops.take(z, at))
    assert_unchanged("split_complex_gather", ops.take(arg("f32[5]"), at))

    def scatter(body):
        return ops.Scatter(body, (z,), at, (updates,), ops.IndexingDims((), (0,), (0,), 1))

    for body in overwriting(z.dtype), combiner(ops.Add, z.dtype):
        assert_rewrites("split_complex_scatter", scatter(body))
    assert_unchanged("split_complex_scatter", scatter(combiner(ops.Mul, z.dtype)))


@pytest.mark.parametrize(("back", "type_"), [("2, 0, 1", "2x3x4"), ("1, 0, 2", "4x3x2")])
def test_a_batch_normalization_between_transposes_takes_another_axis(back, type_):
    x, t, v, y = (f"tensor<{shape}xf32>" for shape in ("2x3x4", "3x4x2", "4", type_))
    module = tw.parse(f"""func.func @main(%x: {x}, %v: {v}) -> ({y}, {v}) {{
      %t = stablehlo.transpose %x, dims = [1, 2, 0] : ({x}) -> {t}
      %n:3 = "stablehlo.batch_norm_training"(%t, %v, %v)
        <{{epsilon = 1.0 : f32, feature_index = 1 : i64}}> : ({t}, {v}, {v}) -> ({t}, {v}, {v})
      %y = stablehlo.transpose %n#0, dims = [{back}] : ({t}) -> {y}
      return %y, %n#2 : {y}, {v} }}""")
    better = tw.optimize(module, "transpose_batch_norm_training;transpose_transpose;view_chain;"
                         "transpose_is_reshape")  # fmt: skip
    cancels = type_ == "2x3x4"
    assert op_names(better).count("transpose") == (0 if cancels else 2)
    arguments = np.arange(24, dtype="f").reshape(2, 3, 4) ** 2, np.float32([1, 2, 3, 4])
    before, after = (tw.compile(m, "reference")(*arguments) for m in (module, better))
    for got, want in zip(after, before):
        np.testing.assert_allclose(got, want, rtol=1e-6)
    recorded.append(("fired" if cancels else "declined", "transpose_batch_norm_inference"))
