"""A saved executable gives the results of the one that it was saved from, or says why it cannot."""

import itertools
import json
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from onnx import parser

import tensorweld as tw
from support.saving import saved
from support.toolchains import need_program
from tensorweld.cli import main
from tensorweld.compiler.saved import library
from tensorweld.runtime.host import host_machine
from tensorweld.runtime.processors import processor_named

DOUBLE = """func.func @main(%x: tensor<{0}>) -> tensor<{0}> {{
  %y = stablehlo.add %x, %x : tensor<{0}>
  return %y : tensor<{0}>
}}"""
JOINED = """(float[a, 3] x, float[b, 3] y, float[total, 3] z) => (float[total, 3] r) {
    both = Concat <axis = 0> (x, y)
    r = Add(both, z)
}"""


def onnx_module(graph):
    return tw.parse(parser.parse_model(f'<ir_version: 9, opset_import: ["" : 17]> g {graph}'))


def counting(*shape, dtype=np.float32):
    return np.arange(np.prod(shape)).reshape(shape).astype(dtype)


@pytest.mark.parametrize(
    ("name", "dtype"), [("complex<f32>", np.complex64), ("bf16", ml_dtypes.bfloat16)]
)
def test_a_static_program_is_called_as_before(tmp_path, name, dtype):
    original = tw.compile(tw.parse(DOUBLE.format(f"2x3x{name}")))
    loaded, x = saved(original, tmp_path / "a" / "b"), counting(3, 2, dtype=dtype).T
    np.testing.assert_array_equal(loaded(x)[0], x + x, strict=True)
    assert loaded.stats == original.stats
    with pytest.raises(tw.ArgumentError, match="'x' has the size 3 on axis 0, which must be 2"):
        loaded(x.T)
    with pytest.raises(tw.ArgumentError, match=r"input 'x' must be .*, not f64"):
        loaded(np.zeros((2, 3)))
    with pytest.raises(tw.ArgumentError, match="takes 1 argument, not 2"):
        loaded(x, x)


def test_every_size_in_the_ranges_is_covered_and_no_other(tmp_path):
    module = tw.parse(DOUBLE.format("?x2x?xf32"))
    loaded = saved(module, tmp_path, shapes={"x": [(0, 5), 2, (2, 9000)]})
    shapes = list(itertools.product(range(6), [2], [2, 511, 512, 513, 4097, 8192, 9000]))
    with ThreadPoolExecutor(3) as pool:
        for shape, (result,) in zip(shapes, pool.map(lambda s: loaded(counting(*s)), shapes)):
            np.testing.assert_array_equal(result, 2 * counting(*shape), strict=True)
    for shape, message in {
        (6, 2, 2): r"size 6 on axis 0, outside the saved range x.shape\[0\]=0..5",
        (1, 2, 1): r"size 1 on axis 2, outside the saved range x.shape\[2\]=2..9000",
    }.items():
        with pytest.raises(tw.ArgumentError, match=message):
            loaded(counting(*shape))


def test_a_total_of_sizes_is_covered_without_listing_their_product(tmp_path):
    shapes = {"a": (2, 2000), "b": (2, 500), "total": (2, 4000)}
    loaded = saved(onnx_module(JOINED), tmp_path, shapes=shapes)
    for a, b in (2, 2), (300, 212), (300, 213), (2000, 500):
        x, y, z = counting(a, 3), -counting(b, 3), counting(a + b, 3)
        np.testing.assert_array_equal(loaded(x, y, z)[0], np.concatenate([x, y]) + z)
    assert len(loaded.manifest["variants"]) == 2
    with pytest.raises(tw.ArgumentError, match=r"refuses such sizes.*Add"):
        loaded(x, y, z[1:])


def test_sizes_that_are_data_and_failed_checks(tmp_path):
    module = onnx_module("""(float[n] x, int64[1] at) => (int64[1, m] found, float[k] ramp) {
        found = NonZero(x)
        picked = Gather(x, at)
        count = Cast <to = 7> (picked)
        ramp = ConstantOfShape <value = float[1] {7}> (count)
    }""")
    need_program("ld", "binutils")
    with pytest.raises(tw.ArgumentError, match="depend on the data 'computed': give the range"):
        tw.compile(module).save(tmp_path, shapes={"n": (2, 9)})
    loaded = saved(module, tmp_path, shapes={"n": (2, 9), "computed": (2, 30)})
    x = np.array([0, 3, 0, 30, 99], np.float32)
    for at, count in (1, 3), (-2, 30):
        assert [r.tolist() for r in loaded(x, [at])] == [[[1, 3, 4]], [7] * count]
    with pytest.raises(tw.ArgumentError, match=r"is 99, which the saved .* computed=2\.\.30"):
        loaded(x, [4])
    with pytest.raises(tw.ArgumentError) as original:
        tw.compile(module)(x, [-6])
    with pytest.raises(tw.ArgumentError, match=r"Gather.* -6") as again:
        loaded(x, [-6])
    assert str(original.value).endswith(str(again.value))


def test_a_donated_argument_is_overwritten_only_if_that_is_safe(tmp_path):
    loaded = saved(tw.compile(tw.parse(DOUBLE.format("4xf32")), donate=0), tmp_path)
    x = counting(4)
    assert np.shares_memory(loaded(x)[0], x) and x.tolist() == [0, 2, 4, 6]
    x.flags.writeable = False
    assert (loaded(x)[0].tolist(), x.tolist()) == ([0, 4, 8, 12], [0, 2, 4, 6])


def test_each_call_draws_anew(tmp_path):
    loaded = saved(
        onnx_module("() => (float[64] r) { r = RandomUniform <shape = [64]> () }"), tmp_path
    )
    (first,), (second,) = loaded(), loaded()
    assert 0.3 < first.mean() < 0.7 and not (first == second).any()


def test_a_signal_stops_a_call(tmp_path):
    endless = """func.func @main(%x: tensor<f32>) -> tensor<f32> {
      %r = stablehlo.while(%y = %x) : tensor<f32> cond {
        %c = stablehlo.compare NE, %y, %y : (tensor<f32>, tensor<f32>) -> tensor<i1>
        stablehlo.return %c : tensor<i1>
      } do {
        %z = stablehlo.sine %y : tensor<f32>
        stablehlo.return %z : tensor<f32>
      }
      return %r : tensor<f32>
    }"""
    loaded = saved(tw.parse(endless), tmp_path)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT]).start()
            loaded(np.float32("nan"))
    assert loaded(2.0) == (2,)


@pytest.mark.parametrize("cpu", ["x86-64", "sapphirerapids"])
def test_another_processor_runs_it_or_says_what_it_lacks(tmp_path, cpu):
    if not host_machine().is_x86:
        pytest.skip("needs an x86 processor")
    weights = ", ".join(str(n % 7) for n in range(130 * 130))
    graph = f"""(float[9, 130] x) => (float[9, 130] y) <float[130, 130] w = {{{weights}}}> {{
        y = MatMul(x, w)
    }}"""
    if processor_named(cpu).features <= host_machine().features:
        (y,) = saved(onnx_module(graph), tmp_path, cpu=cpu)(x := counting(9, 130))
        np.testing.assert_array_equal(y, x @ (counting(130, 130) % 7))
    else:
        with pytest.raises(tw.UnsupportedError, match=r"this processor lacks the avx\w+ instr"):
            saved(onnx_module(graph), tmp_path, cpu=cpu)


def test_what_cannot_be_saved_is_named(tmp_path):
    import jax

    need_program("ld", "binutils")
    square = jax.ShapeDtypeStruct((300, 300), np.float32)
    eigenvalues = jax.jit(jax.numpy.linalg.eigvals).lower(square).as_text()
    static = tw.parse(DOUBLE.format("4xf32"))
    sequence = onnx_module("(seq(float[2]) x) => (int64 n) { n = SequenceLength(x) }")
    for executable, name in [
        (tw.compile(tw.parse(eigenvalues)), "calls sgeev, which is in SciPy"),
        (tw.compile(sequence), r"input 'x' is seq\(tensor\(float\)\)"),
        (tw.compile(static, checked=True), "checked mode"),
        (tw.compile(static, "reference"), "target 'cpu'"),
    ]:
        with pytest.raises(tw.UnsupportedError, match=name):
            executable.save(tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_a_python_callback_is_refused_by_name():
    from tensorweld.ir.external import HostFunction
    from tensorweld.runtime.abi import NativeProgram

    program = NativeProgram("", (), (), host_functions=(HostFunction("my_logger", print, (), ()),))
    with pytest.raises(tw.UnsupportedError, match="calls my_logger in Python"):
        library.check_self_contained(program)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, r"dynamic dimensions 'a', 'b', 'total': give the range"),
        ({"shapes": {"c": 3}}, "no dimension or argument 'c', only a, b, total, x"),
        ({"shapes": {"a": (5, 2)}}, r"'a' takes a size, .* not \(5, 2\)"),
        ({"shapes": {"a": 2, "x": [3, 3]}}, "'a' is given two ranges, 2 and 3"),
        ({"shapes": {"a": 2, "b": 2, "total": 5}}, "takes no sizes in a=2, b=2, total=5: .*Add"),
        ({"cpu": "z80"}, "cpu must be one of native, x86-64, .* not 'z80'"),
    ],
)
def test_wrong_options(tmp_path, options, message):
    with pytest.raises(tw.ArgumentError, match=message):
        saved(onnx_module(JOINED), tmp_path, **options)


def test_saving_replaces_only_a_saved_executable_and_only_once_it_is_whole(tmp_path, monkeypatch):
    folder, modules = tmp_path / "out", [tw.parse(DOUBLE.format(f"{n}xf32")) for n in (2, 3)]
    older = saved(modules[0], folder)
    with monkeypatch.context() as patch, pytest.raises(tw.UnsupportedError, match="false failed"):
        patch.setattr(library, "_linker_for", lambda machine: "false")
        saved(modules[1], folder)
    assert tw.load_executable(folder)([1, 2])[0].tolist() == [2, 4]
    assert saved(modules[1], folder)([1, 2, 3])[0].tolist() == [2, 4, 6]
    assert older([1, 2])[0].tolist() == [2, 4]
    assert list(tmp_path.iterdir()) == [folder]
    (folder / "notes.txt").write_text("mine")
    with pytest.raises(tw.ArgumentError, match=r"holds notes\.txt, which would be lost"):
        saved(modules[0], folder)
    (other := tmp_path / "other").mkdir()
    (other / "weights.bin").write_text("mine")
    with pytest.raises(tw.ArgumentError, match=r"holds weights\.bin, which would be lost"):
        saved(modules[0], other)


def test_the_command(tmp_path, capsys):
    need_program("ld", "binutils")
    (program := tmp_path / "p.mlir").write_text(DOUBLE.format("?x3xf32"))
    command = ["compile", str(program), "-o", str(tmp_path / "out"), "--json", "--shape"]
    with pytest.raises(SystemExit, match="0"):
        main([*command, "x=2..8x3"])
    assert json.loads(capsys.readouterr().out)["ranges"] == {"x.shape[0]": [2, 8]}
    assert tw.load_executable(tmp_path / "out")(counting(7, 3))[0][6, 2] == 40
    with pytest.raises(SystemExit, match="2"):
        main([*command, "x=2-8"])
    assert "--shape takes NAME=1..32" in capsys.readouterr().err
