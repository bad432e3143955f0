"""Each limit in each front end, at a small size. tools/limits.py has them at their real sizes."""

import numpy as np
import pytest

import tensorweld as tw
from support import large_programs as large
from support.native_programs import run_script
from tensorweld.backends.cpu import steps as emitter
from tensorweld.compiler.options import Options
from tensorweld.compiler.pipeline import lower
from tensorweld.frontends import limits
from tensorweld.fusion import tile_and_fuse


@pytest.mark.parametrize(
    "name", [name for name in large.PAST_A_LIMIT if name.startswith(("ops by", "rank", "nesting"))]
)
def test_a_program_past_a_limit_is_refused_by_name(name):
    make, message = large.PAST_A_LIMIT[name]
    with pytest.raises(tw.LimitError, match=message):
        tw.compile(tw.parse(make()))


@pytest.mark.parametrize("front_end", ["stablehlo", "linalg", "onnx"])
def test_the_last_op_within_the_limit(monkeypatch, front_end):
    def negations(count):
        if front_end == "onnx":
            return large.onnx_chain([("Neg",)], count)
        return large.chain([large.NEGATE[front_end]], count)

    monkeypatch.setattr(limits, "OPS", 9)
    assert (tw.compile(tw.parse(negations(9)))(large.START)[0] == -large.START).all()
    with pytest.raises(tw.LimitError, match="limit of 9 ops"):
        tw.parse(negations(10))


@pytest.mark.parametrize("dialect", large.NEGATE)
def test_the_deepest_nesting_within_the_limit(dialect):
    executable = tw.compile(tw.parse(large.nested(dialect, limits.NESTING)))
    assert (executable(large.START)[0] == -large.START).all()


def test_a_plan_past_the_address_space_is_refused_even_if_it_was_cached():
    output = run_script("""
        import resource
        import tensorweld as tw
        from support import large_programs as large

        module = tw.parse(large.spread("stablehlo", 3))
        executable = tw.compile(module)
        resource.setrlimit(resource.RLIMIT_AS, (2 << 30, resource.RLIM_INFINITY))
        for attempt in (lambda: tw.compile(module), lambda: executable(large.START)):
            try:
                attempt()
            except tw.LimitError as error:
                print(error)
    """)
    compiling, calling = output.splitlines()
    assert "this process's limit of 2.0 GiB; its largest tensor is f32[11718750, 8, 8]" in compiling
    assert "f32[11718750,8,8]" in calling


@pytest.mark.parametrize("name", large.CHAINS)
def test_a_long_chain(name):
    """Longer than Python's recursion limit, where an op is quick to compile."""
    ops = 200 if name in ("rolls", "updates", "layers", "tanh") else 1100
    program, expected = large.CHAINS[name](ops)
    np.testing.assert_allclose(tw.compile(tw.parse(program))(large.START)[0], expected, rtol=1e-3)


def test_no_function_grows_with_a_chain(monkeypatch):
    """LLVM's time is quadratic in that."""
    monkeypatch.setattr(tile_and_fuse, "_MOST_NODES", 1000)
    monkeypatch.setattr(emitter, "_INLINED_OUTSIDE_LOOPS", 100)
    program, _ = large.CHAINS["arithmetic"](4000)
    text = lower(tw.parse(program).graph(), Options(patterns=())).llvm
    assert max(function.count("\n") for function in text.split("\ndefine ")) < 2000
