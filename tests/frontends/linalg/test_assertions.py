"""`cf.assert` on data is a run-time check, wherever it stands."""

import numpy as np
import pytest

import tensorweld as tw
from support.linalg import floats, function, generic

X = np.abs(floats(6)) + 1
SAME = "%r = arith.addf %a, %a : !a"
SUM = generic("i | i", "a", "a", "%t = arith.addf %x, %x : f32\n{}linalg.yield %t : f32")


def positive(name):
    return f"""%ok = arith.cmpf ogt, {name}, %zero : f32
               cf.assert %ok, "it must be {{positive}}"\n"""


def element(at):
    return f"%e = tensor.extract %a[{at}] : !a\n{positive('%e')}"


def each(body):
    return SUM.replace("{}", body)


BODIES = {
    "top": element("%c4") + SAME,
    "generic": each(positive("%x")),
    "old value": each(positive("%o")),
    "select": each(f"""%odd = arith.cmpf one, %x, %zero : f32
                       scf.if %odd {{ {positive("%x")} }}\n"""),
    "loop in generic": each(f"scf.for %k = %c0 to %c2 step %c1 {{ {positive('%x')} }}\n"),
    "for": f"scf.for %k = %c0 to %c6 step %c1 {{ {element('%k')} }}\n{SAME}",
    "forall": f"scf.forall (%k) in (6) {{ {element('%k')} }}\n{SAME}",
    "if": f"""%f = tensor.extract %a[%c0] : !a
              %go = arith.cmpf one, %f, %zero : f32
              scf.if %go {{ scf.for %k = %c0 to %c6 step %c1 {{ {element("%k")} }} }}
              {SAME}""",
    "while": f"""%n = scf.while (%k = %c0) : (index) -> index {{
                   %more = arith.cmpi slt, %k, %c6 : index
                   scf.condition(%more) %k : index
                 }} do {{ ^bb0(%j: index):
                   {element("%j")}
                   %next = arith.addi %j, %c1 : index
                   scf.yield %next : index }}
                 {SAME}""",
}


@pytest.mark.parametrize("target", ["cpu", "reference"])
@pytest.mark.parametrize("place", BODIES)
def test_a_failed_assertion_names_its_line_and_the_value(place, target):
    text = function(BODIES[place], [X], [X])
    line = text[: text.index("cf.assert")].count("\n") + 1
    executable = tw.compile(tw.parse(text), target)
    with pytest.raises(tw.ArgumentError, match=rf":{line}:\d+: .*be \{{positive\}}.* -2\.5$"):
        executable(np.where(np.arange(6) == 4, np.float32(-2.5), X))
    np.testing.assert_array_equal(executable(X)[0], X + X)


@pytest.mark.parametrize("place", ["select", "if"])
def test_an_assertion_that_is_not_reached_does_not_fail(place):
    (result,) = tw.compile(tw.parse(function(BODIES[place], [X], [X])))(X * 0)
    assert not result.any()


def test_an_assertion_does_not_make_a_reduction_sequential():
    body = positive("%x") + "%t = arith.addf %x, %o : f32\nlinalg.yield %t : f32"
    rows, start = np.abs(floats(50, 70)) + 1, np.zeros(50, np.float32)
    module = tw.parse(function(generic("i, j | i", "a", "b", body), [rows, start], [start]))
    better = tw.optimize(module)
    assert "stablehlo.while" not in str(better)
    for program in module, better:
        executable = tw.compile(program)
        np.testing.assert_allclose(executable(rows, start)[0], rows.sum(1), rtol=1e-6)
        with pytest.raises(tw.ArgumentError, match=r"is nan$"):
            executable(rows * np.float32("nan"), start)


def test_an_assertion_guards_the_bound_of_a_later_loop():
    body = """%n = tensor.extract %b[] : !b
              %last = arith.index_cast %n : i64 to index
              %ok = arith.cmpi slt, %last, %c9 : index
              cf.assert %ok, "too many"
              %r = scf.for %k = %c0 to %last step %c1 iter_args(%v = %a) -> !a {
                %w = math.sin %v : !a
                scf.yield %w : !a }"""
    executable = tw.compile(tw.parse(function(body, [X, np.array(0)], [X])))
    with pytest.raises(tw.ArgumentError, match=rf"too many.* {2**62}$"):
        executable(X, np.array(2**62))
    np.testing.assert_allclose(executable(X, np.array(2))[0], np.sin(np.sin(X)), rtol=1e-6)


def test_a_function_may_do_nothing_but_assert():
    text = 'func.func @main(%ok: i1) { cf.assert %ok, "no"\n return }'
    executable = tw.compile(tw.parse(text))
    assert executable(True) == ()
    with pytest.raises(tw.ArgumentError, match="the assertion fails: no"):
        executable(False)
