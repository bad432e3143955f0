"""Testing a rule: before and after as expressions, and a near miss.

    x = arg("f32[2,3,5]")
    assert_rewrites(transpose_transpose, Transpose(Transpose(x, p), q), to=Transpose(x, r))
    assert_unchanged(transpose_transpose, Transpose(-x, p))

An expression is a `Value`, a `MultiOp` (all its results) or a sequence of those. A rule is a `Rule`
or its name. A list of rules runs together, and the first is the one under test.

Every registered rule needs both kinds of test, which rule_coverage.py checks.
"""

import re
from dataclasses import replace

import ml_dtypes
import numpy as np

from support.rule_coverage import recorded
from tensorweld.ir.node import MultiOp, Node, Parameter
from tensorweld.ir.numerics import Numerics
from tensorweld.ir.region import Region
from tensorweld.ir.types import DTYPES, TensorType
from tensorweld.ir.walk import topological
from tensorweld.rewrites.driver import rewrite
from tensorweld.rewrites.report import Report
from tensorweld.rewrites.rule import registered_rules

_TRIALS = 8


def tensor_type(text):
    """The type that "f32[2,3]", "i1[]" or "i32" spells."""
    name, extents = re.fullmatch(r"([^\[]+)(?:\[(.*)\])?", text).groups("")
    dtype = DTYPES[{"bool": "i1", "c64": "complex<f32>", "c128": "complex<f64>"}.get(name, name)]
    return TensorType(tuple(int(n) for n in extents.split(",") if n.strip()), dtype)


def arg(text):
    """A new input of this type."""
    return Parameter(object(), 0, tensor_type(text))


def values_of(expression):
    if isinstance(expression, Node):
        return expression.results if isinstance(expression, MultiOp) else (expression,)
    return tuple(value for part in expression for value in values_of(part))


def region_of(expression):
    """The expression as a function of the `arg`s in it, in the order in which they were made."""
    results = values_of(expression)
    params = [node for node in topological(results) if isinstance(node, Parameter)]
    return Region(tuple(sorted(params, key=lambda param: param.serial)), results)


def random_array(type_, rng, special=True):
    """Small numbers whose sums and products are exact; with `special`, the awkward ones too."""
    shape, dtype = type_.shape, type_.dtype
    if dtype.is_complex:
        result = np.empty(shape, dtype.numpy)
        part = type_.with_dtype(dtype.real)
        result.real, result.imag = random_array(part, rng, special), random_array(part, rng, False)
        return result
    if dtype.is_float:
        usual = rng.integers(-16, 17, shape) / 4
        odd = [np.nan, np.inf, -np.inf, 0.0, -0.0]
    elif dtype.is_integer:
        low, high = dtype.limits
        usual = rng.integers(max(low, -2 * special), min(high, 9 if special else 3) + 1, shape)
        odd = [low, high, max(low, -1), min(high, 100), 0]
    else:
        return np.asarray(rng.random(shape) < 0.5)
    with np.errstate(all="ignore"):
        usual, odd = np.asarray(usual).astype(dtype.numpy), np.array(odd, object)
        odd = odd.astype(float if dtype.is_float else "i8" if dtype.is_signed else "u8")
        odd = odd.astype(dtype.numpy)[rng.integers(0, len(odd), shape)]
    return np.where(rng.random(shape) < 0.2 * special, odd, usual).astype(dtype.numpy)


def assert_same_array(actual, expected, exact=True):
    """Exactly means that zeros have the same sign; all NaNs are alike."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if expected.dtype.kind == "c":
        assert_same_array(actual.real, expected.real, exact)
        assert_same_array(actual.imag, expected.imag, exact)
    elif "float" not in expected.dtype.name:
        np.testing.assert_array_equal(actual, expected)
    else:
        tolerance = 0 if exact else 8 * float(ml_dtypes.finfo(expected.dtype).eps)
        actual, expected = actual.astype(np.float64), expected.astype(np.float64)
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
        np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale)
        if exact:
            zeros = expected == 0
            signs = np.signbit(actual[zeros]), np.signbit(expected[zeros])
            np.testing.assert_array_equal(*signs, "the signs of zeros differ")


def assert_evaluate_alike(before, after, numerics=Numerics.STRICT, inputs=None):
    """Compare two regions on random inputs, except for those that `inputs` maps an `arg` to.

    Strict numerics must give the same bits, and default numerics nearly the same numbers. Fast
    numerics are only given finite inputs.
    """
    rng = np.random.default_rng(0)
    for trial in range(_TRIALS):
        special = trial >= 2 and numerics is not Numerics.FAST
        arrays = [
            np.asarray(inputs[param], param.dtype.numpy)
            if param in (inputs or {})
            else random_array(param.type, rng, special)
            for param in before.params
        ]
        for got, wanted in zip(after.evaluate(*arrays), before.evaluate(*arrays), strict=True):
            if numerics is Numerics.FAST and wanted.dtype.kind in "fc":
                got = np.where(np.isfinite(wanted), got, wanted)
            assert_same_array(got, wanted, exact=numerics is Numerics.STRICT)


def _with_shared_parameters(values):
    """Loops and branches that differ only in whose parameters they use become one node."""

    def share(region):
        params = tuple(Parameter(None, at, param.type) for at, param in enumerate(region.params))
        return Region(params, region.inline(*params))

    def visit(node):
        return node.with_regions([share(region) for region in node.regions])

    return Region((), tuple(values)).transform(visit).results


def _listing(values):
    return "\n".join(f"  {node!r} {node.fields}" for node in Region((), values).all_nodes())


def _run(rules, expression, numerics, parameter, native):
    rules = rules if isinstance(rules, list | tuple) else [rules]
    rules = [registered_rules()[rule] if isinstance(rule, str) else rule for rule in rules]
    if parameter is not None:
        rules[0] = replace(rules[0], parameter=parameter)
    numerics = Numerics(numerics or rules[0].needs)
    before, report = region_of(expression), Report()
    after = rewrite(before, rules, numerics, native=native, report=report)
    return rules[0], numerics, before, after, report.counts[rules[0].name]


def assert_rewrites(
    rule, before, to=None, *, numerics=None, parameter=None, native=False, inputs=None
):
    """The rule fires, keeps the meaning and, if `to` is given, yields it. Returns the new values.

    The rule runs until nothing changes, by default under the strictest numerics that it allows.
    `inputs` fixes the arrays of some `arg`s, such as a loop's limit.
    """
    rule, numerics, before, after, fired = _run(rule, before, numerics, parameter, native)
    assert fired, f"{rule.name} did not fire on\n{_listing(before.results)}"
    if to is not None:
        wanted = values_of(to)
        assert _with_shared_parameters(after.results) == _with_shared_parameters(wanted), (
            f"{rule.name} gave\n{_listing(after.results)}\nand not\n{_listing(wanted)}"
        )
    assert_evaluate_alike(before, after, numerics, inputs)
    recorded.append(("fired", rule.name))
    return after.results


def assert_unchanged(rule, expression, *, numerics=None, parameter=None, native=False):
    """The rule does not fire."""
    rule, _, _, after, fired = _run(rule, expression, numerics, parameter, native)
    assert not fired, f"{rule.name} fired, and gave\n{_listing(after.results)}"
    recorded.append(("declined", rule.name))
