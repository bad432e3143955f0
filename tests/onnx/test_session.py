import gc
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import onnx
import onnx.parser
import pytest
from onnx import helper

import tensorweld as tw
from support.contrib import normal, oracle
from support.onnx_text import assert_agrees, assert_same, count_compiles, model
from tensorweld.frontends.dynamic.environment import ShapeEnvironment

SUM = "(float[batch,3] x, float[3] b) => (s, d) { s = Add(x, b) d = Sub(x, b) }"
X, B = normal(2, 3), normal(3)


def session_of(proto, **options):
    return tw.onnx.InferenceSession(proto, **{"target": "reference"} | options)


def test_inputs_and_outputs_are_described_as_onnx_runtime_does():
    proto = model(
        "(float[n,3] x, seq(int64) s, float[3] b) => (float[n,3] y, seq(int64) t) "
        "{ y = Add(x, b) t = Identity(s) }",
        b=B,
    )
    ours, theirs = session_of(proto), oracle(proto.SerializeToString())
    for getter in "get_inputs", "get_outputs", "get_overridable_initializers":
        a, b = ([(x.name, x.type, x.shape) for x in getattr(s, getter)()] for s in (ours, theirs))
        assert a == b
    assert ours.get_modelmeta().graph_name == theirs.get_modelmeta().graph_name


def test_outputs_come_in_the_order_asked_for():
    assert_same(session_of(model(SUM)).run(["d", "s"], {"b": B, "x": X}), [X - B, X + B])


def test_any_strides_and_python_lists_are_taken():
    feed = {"x": np.asfortranarray(X), "b": B.tolist()}
    assert_same(session_of(model(SUM), target="cpu").run(["s"], feed), [X + B])


@pytest.mark.parametrize(
    ("outputs", "feed", "message"),
    [
        (None, {"x": X}, "also needs the input 'b'"),
        (None, {"x": X, "b": B, "c": B}, "has no input 'c', only 'x', 'b'"),
        (["q"], {"x": X, "b": B}, "has no output 'q', only 's', 'd'"),
        (None, {"x": X.astype(float), "b": B}, r"input 'x' must be f32\[\?,3\], not f64\[2,3\]"),
        (None, {"x": X.T, "b": B}, r"input 'x' must be f32\[\?,3\], not f32\[3,2\]"),
        (None, [X, B], "must be a dict"),
    ],
)
def test_a_wrong_call_is_named(outputs, feed, message):
    session = session_of(model(SUM))
    session.run(None, {"x": X, "b": B})
    with pytest.raises(tw.ArgumentError, match=message):
        session.run(outputs, feed)


def test_each_set_of_shapes_is_compiled_once_whatever_the_threads(monkeypatch):
    graphs, session = count_compiles(monkeypatch), session_of(model(SUM), target="cpu")
    inputs = [normal(n, 3) for n in (1, 4, 0) * 4]
    with ThreadPoolExecutor(4) as pool:
        sums = list(pool.map(lambda x: session.run(["s"], {"x": x, "b": B})[0], inputs))
    assert_same(sums, [x + B for x in inputs])
    assert len(graphs) == 3


def test_arithmetic_on_shapes_leaves_nothing_in_the_graph():
    proto = model(
        """(float[a,b,4] x) => (y) {
            shape = Shape<end=2>(x)
            rows = ReduceProd(shape)
            target = Concat<axis=0>(rows, rest)
            y = Reshape(x, target)
        }""",
        rest=np.int64([-1]),
    )
    module = tw.parse(proto)
    graph = module.graph([module.program.param_types[0].with_shape((2, 3, 4))])
    assert [type(node).__name__ for node in graph.main.nodes] == ["Parameter", "Reshape"]
    assert graph.main.results[0].shape == (6, 4)


def test_an_input_may_be_a_shape(monkeypatch):
    graphs = count_compiles(monkeypatch)
    proto = model("(float[2,3] x, int64[2] s) => (y) { y = Reshape(x, s) }")
    shapes = [3, 2], [1, -1], [3, 2]
    assert_agrees(proto, *({"x": X + s[0], "s": np.int64(s)} for s in shapes))
    assert len(graphs) == 2


def test_an_input_of_dynamic_rank():
    proto = model("(float[] x) => (y) { y = Transpose(x) }")
    assert_agrees(proto, {"x": X}, {"x": B}, {"x": B[0]}, target="reference")


def test_what_follows_a_count_is_compiled_once(monkeypatch):
    proto = model(
        """(float[8,3] x) => (kept, total) {
            scores = MatMul(x, b)
            is_high = Greater(scores, zero)
            places = NonZero(is_high)
            picked = Gather(scores, places)
            kept = Exp(picked)
            total = ReduceSum(scores)
        }""",
        b=B,
        zero=np.float32(0),
    )
    graphs = count_compiles(monkeypatch)
    signs = [np.where(np.arange(8) < n, 1, -1)[:, None] for n in (3, 0, 5, 3)]
    assert_agrees(proto, *({"x": (B * sign).astype(np.float32)} for sign in signs))
    assert len(graphs) == 1


def test_an_input_overrides_its_initializer():
    feeds = {"x": X}, {"x": X, "b": -B}, {"x": X}
    assert_agrees(model(SUM, b=B), *feeds, target="reference")


def test_sequences_and_optionals_go_in_and_out():
    proto = model("""(seq(float) s, optional(float[3]) o) => (seq(float) t, optional(float[3]) p) {
        has = OptionalHasElement(o)
        t = If(has) <then_branch = a () => (r) { e = OptionalGetElement(o)
                                                 r = SequenceInsert(s, e) },
                     else_branch = b () => (r) { r = SequenceErase(s) }>
        p = Identity(o)
    }""")
    session = session_of(proto)
    assert_same(session.run(None, {"s": [X], "o": B}), [[X, B], B])
    assert_same(session.run(None, {"s": [X, B]}), [[X], None])


def test_a_refusal_lists_every_unsupported_node():
    proto = model("""(float[2] x, bool c) => (y) {
        [first] a = local.Unknown(x)
        [second] b = local.Wrapper(a)
        y = If(c) <then_branch = t () => (r) { [third] r = Nonsense(b) },
                   else_branch = e () => (r) { r = Neg(b) }>
    }
    <domain: "local", opset_import: ["": 21]> Wrapper (x) => (y) { [inner] y = StringSplit(x) }""")
    with pytest.raises(tw.UnsupportedError, match="3 parts") as caught:
        session_of(proto)
    for part in "'first' (local.Unknown)", "'third' (Nonsense)", "'inner' (StringSplit)":
        assert part in str(caught.value)


def test_so_does_one_that_only_the_types_show():
    text = "(float[2] x) => (a, b) { [p] a = Cast<to=8>(x) [q] b = Cast<to=8>(x) }"
    with pytest.raises(tw.UnsupportedError, match=r"(?s)'p' \(Cast\).*string.*'q' \(Cast\)"):
        session_of(model(text))


@pytest.mark.parametrize(
    ("body", "opset", "message"),
    [
        ("y = Add<broadcast=1>(x, x)", 6, "opset 6 is older than 7"),
        ("y = Gelu(x)", 17, "opset 17 has no such op"),
        ("y = Neg(x)", 999, "opset 999 is newer"),
        ("y = Squeeze<axes=[0]>(x)", 13, "has no attribute 'axes'"),
        ("y = Neg(z)", 21, "nothing defines 'z'"),
        ("y = Neg(z) z = Neg(y)", 21, "depends on its own result"),
    ],
)
def test_a_model_that_could_be_misread_is_refused(body, opset, message):
    with pytest.raises(tw.Error, match=message):
        session_of(model(f"(float[1] x) => (y) {{ {body} }}", opset))


def test_nodes_may_come_in_any_order_and_unused_ones_are_ignored():
    proto = model("(float[3] x) => (y) { y = Neg(h) spare = Nonsense(y) h = Abs(x) }")
    assert_same(session_of(proto).run(None, {"x": B}), [-abs(B)])


def test_a_long_chain_needs_no_deep_stack():
    chain = " ".join(f"x{n + 1} = Identity(x{n})" for n in range(3000))
    assert_same(
        session_of(model(f"(float[3] x0) => (x3000) {{ {chain} }}")).run([], {"x0": B}), [B]
    )


def test_the_arguments_of_onnx_runtime():
    providers = ["CUDAExecutionProvider", ("CPUExecutionProvider", {})]
    session = tw.onnx.InferenceSession(
        model(SUM), SimpleNamespace(intra_op_num_threads=1), providers
    )
    assert session.get_providers() == ["CPUExecutionProvider"]
    with pytest.raises(tw.UnsupportedError, match="none of the providers 'QNNExecutionProvider'"):
        tw.onnx.InferenceSession(model(SUM), providers=["QNNExecutionProvider"])


def test_the_backend():
    backend = tw.onnx.backend
    assert issubclass(backend.Backend, onnx.backend.base.Backend)
    assert backend.supports_device("CPU") and not backend.supports_device("CUDA")
    assert backend.is_compatible(model(SUM))
    assert not backend.is_compatible(model("(float[1] x) => (y) { y = Nonsense(x) }"))
    assert_same(backend.run_model(model(SUM), [X, B], target="reference")["d"], X - B)
    node = helper.make_node("Mul", ["a", "a"], ["square"])
    assert_same(backend.run_node(node, [B, B], target="reference")[0], B * B)


def test_a_node_takes_its_inputs_as_a_model_does():
    def run(op_type, inputs, **attributes):
        node = helper.make_node(op_type, ["a"], ["y"], **attributes)
        return tw.onnx.backend.run_node(node, inputs, target="reference")[0]

    assert_same(run("Neg", X), -X)
    assert_same(run("ConcatFromSequence", [[X, X[:1]]], axis=0), np.concatenate([X, X[:1]]))
    for inputs in ([], [X, X]):
        with pytest.raises(tw.ArgumentError, match="input"):
            run("Neg", inputs)


def test_output_names_are_any_iterable_of_text():
    session = tw.onnx.InferenceSession(model("(float[3] x) => (y) { y = Neg(x) }"))
    for names in (iter(["y"]), np.array(["y"]), []):
        assert_same(session.run(names, {"x": B}), [-B])
    for names in (5, [["y"]]):
        with pytest.raises(tw.ArgumentError, match="list of output names"):
            session.run(names, {"x": B})


def test_compile_donates_and_optimize_fixes_shapes():
    module = tw.parse(model("(float[n,3] x, int64[1] s) => (y) { h = Neg(x) y = Reshape(h, s) }"))
    given = X.copy()
    (y,) = tw.compile(module, donate=0)(given, np.int64([6]))
    assert_same(y, -X.ravel())
    with pytest.raises(tw.UnsupportedError, match="depend on the values of the input 's'"):
        tw.optimize(module, shapes={"n": 2})
    better = tw.optimize(module, specialize={1: [6]}, shapes={"n": 2})
    assert_same(tw.compile(tw.parse(str(better)), "reference")(X)[0], -X.ravel())
    assert "Reshape" in str(module)


def test_a_second_process_loads_neither_jax_nor_the_compiler(tmp_path):
    onnx.save(model(SUM), tmp_path / "m.onnx")
    script = (
        "import sys, numpy as np, tensorweld as tw\n"
        "x = np.ones((2, 3), np.float32)\n"
        "print(tw.onnx.InferenceSession(sys.argv[1]).run(['s'], {'x': x, 'b': x[0]})[0].sum())\n"
        "watched = 'jax', 'jaxlib', 'tensorweld.compiler.pipeline', 'tensorweld.rewrites'\n"
        "print(*(name for name in watched if name in sys.modules))"
    )
    command = [sys.executable, "-c", script, tmp_path / "m.onnx"]
    first, second = (subprocess.check_output(command, text=True).split() for _ in range(2))
    assert first == ["12.0", "tensorweld.compiler.pipeline", "tensorweld.rewrites"]
    assert second == ["12.0"]


def test_a_dynamic_model_keeps_neither_its_arguments_nor_its_import():
    def imports_alive_after(alpha):
        model = onnx.parser.parse_model(
            '<ir_version: 8, opset_import: ["" : 17]> g (float[n, m] x) => (int64[2, k] z) '
            f"{{ y = LeakyRelu<alpha={alpha}>(x) z = NonZero(y) }}"
        )
        session, x = tw.onnx.InferenceSession(model), np.ones((5, 21), np.float32)
        session.run(None, {"x": x})
        argument = weakref.ref(x)
        del x
        gc.collect()
        assert argument() is None
        del session
        gc.collect()
        return sum(isinstance(x, ShapeEnvironment) for x in gc.get_objects())

    assert imports_alive_after(0.125) >= imports_alive_after(0.375)


@pytest.mark.parametrize("rows", ["2", "n"])
def test_a_size_that_depends_on_data_may_have_to_be_one(rows):
    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["" : 17]> g (float[{rows}, 3] x, bool[3] kept, '
        "float[1] w) => (float[m] y) { c = Compress<axis=1>(x, kept) y = MatMul(c, w) }"
    )
    session, x = tw.onnx.InferenceSession(model), np.arange(6, dtype=np.float32).reshape(2, 3)
    given = {"x": x, "kept": np.array([False, True, False]), "w": np.float32([2])}
    assert session.run(None, given)[0].tolist() == [2, 8]
    with pytest.raises(tw.ArgumentError, match="cannot be multiplied"):
        session.run(None, given | {"kept": np.array([True, True, False])})
