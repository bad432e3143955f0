"""If, Loop, Scan, sequences and functions, against ONNX Runtime."""

import numpy as np
import pytest

import tensorweld as tw
from support.contrib import normal
from support.onnx_text import assert_agrees, assert_same, count_compiles, model, op_names

ONE, ZERO, TWO = np.int64(1), np.int64(0), np.float32(2)
FIRST = np.int64([0])


def test_branches_of_one_shape_are_chosen_at_run_time():
    proto = model(
        """(float[2,200] x, bool c) => (y) {
            h = Relu(x)
            y = If(c) <then_branch = t () => (r) { r = MatMul(h, w) },
                       else_branch = e () => (r) { r = Identity(h) }>
        }""",
        w=normal(200, 200) / 64,
    )
    assert "Case" in op_names(proto)
    assert_agrees(proto, *({"x": normal(2, 200), "c": c} for c in (True, False)))


def test_branches_of_two_shapes_are_compiled_once_each(monkeypatch):
    proto = model(
        """(float[3] x, float limit) => (y) {
            c = Greater(limit, two)
            y = If(c) <then_branch = t () => (r) { r = Concat<axis=0>(x, x) },
                       else_branch = e () => (r) { r = Neg(x) }>
        }""",
        two=TWO,
    )
    graphs = count_compiles(monkeypatch)
    assert_agrees(proto, *({"x": normal(3), "limit": np.float32(n)} for n in range(6)))
    assert len(graphs) == 3  # the condition, and each branch


def test_a_branch_that_does_not_fit_matters_only_if_it_is_taken():
    proto = model("""(float[n] x, int64[1] shape, bool c) => (y) {
        y = If(c) <then_branch = t () => (r) { [fold] r = Reshape(x, shape) },
                   else_branch = e () => (r) { r = Neg(x) }>
    }""")
    feed = {"x": normal(3), "shape": np.int64([2**40])}
    session = assert_agrees(proto, feed | {"c": False}, target="reference")
    with pytest.raises(tw.ArgumentError, match=r"node 'fold' \(Reshape\): f32\[3\] cannot take"):
        session.run(None, feed | {"c": True})


HALVING = """(float[3] x, int64 limit) => (y, rows) {{
    y, rows = Loop({limit}, yes, x) <body = b (int64 i, bool go, float[3] v) => (on, next, row) {{
        next = Div(v, two)
        top = ReduceMax<keepdims=0>(next)
        on = Greater(top, two)
        row = Add(next, x)
    }}>
}}"""


@pytest.mark.parametrize(("limit", "most"), [("limit", 4), ("limit", 2**62), ('""', 0)])
def test_a_loop_that_ends_early_stacks_only_its_rows(limit, most):
    proto = model(HALVING.format(limit=limit), two=TWO, yes=True)
    assert_agrees(proto, *({"x": np.float32([1, n, 3]), "limit": most} for n in (5, 20, 900)))


def test_a_loop_without_rows_is_compiled_once_for_all_trip_counts(monkeypatch):
    proto = model("""(float[3] x, int64 n, bool c) => (y) {
        y = Loop(n, c, x) <body = b (int64 i, bool go, float[3] v) => (on, next) {
            on = Identity(go)
            step = Cast<to=1>(i)
            next = Add(v, step)
        }>
    }""")
    graphs = count_compiles(monkeypatch)
    cases = (5, True), (0, True), (-1, True), (7, False), (2, True)
    assert_agrees(proto, *({"x": normal(3), "n": n, "c": c} for n, c in cases))
    assert len(graphs) == 1


def test_a_slice_that_follows_the_counter_keeps_the_loop():
    text = """(float[6,2] x) => (rows) {
        rows = Loop(trips, "") <body = b (int64 i, bool go) => (on, row) {
            on = Identity(go)
            start = Unsqueeze(i, first)
            end = Add(start, width)
            part = Slice(x, start, end, first)
            row = ReduceSum<keepdims=0>(part, first)
        }>
    }"""
    for trips in 5, 6:  # The sixth slice is shorter.
        proto = model(text, trips=np.int64(trips), first=FIRST, width=np.int64([2]))
        assert "While" in op_names(proto)
        assert_agrees(proto, {"x": normal(6, 2)})


def test_a_carry_that_doubles_is_unrolled():
    proto = model(
        """(float[n] x) => (y) {
            y = Loop("", yes, x) <body = b (int64 i, bool go, float[?] v) => (on, next) {
                twice = Mul(v, two)
                next = Concat<axis=0>(v, twice)
                top = ReduceMax<keepdims=0>(next)
                on = Less(top, limit)
            }>
        }""",
        yes=True,
        two=TWO,
        limit=np.float32(10),
    )
    assert_agrees(proto, *({"x": np.float32([n])} for n in (2, 6, 2.25)), target="reference")


def test_nested_loops_and_branches_read_every_graph_around_them():
    proto = model(
        """(float[4] x, int64 n) => (y, table) {
            y, table = Loop(n, "", x) <body = outer (int64 i, bool go, float[4] v) => (on, w, w2) {
                on = Identity(go)
                w = Loop(i, "", v) <body = inner (int64 j, bool g, float[4] u) => (more, t) {
                    more = Identity(g)
                    is_first = Equal(j, zero)
                    t = If(is_first) <then_branch = a () => (r) { r = Add(u, x) },
                                      else_branch = b () => (r) { r = Sub(v, u) }>
                }>
                w2 = Mul(w, two)
            }>
        }""",
        zero=ZERO,
        two=TWO,
    )
    assert_agrees(proto, {"x": normal(4), "n": 4})


def test_a_loop_may_build_a_sequence():
    proto = model(
        """(float[n,2] x) => (parts, y) {
            empty = SequenceEmpty()
            count = Shape<end=1>(x)
            parts = Loop(count, "", empty) <body = b (int64 i, bool go, seq(float) s) => (on, t) {
                on = Identity(go)
                row = Gather(x, i)
                t = SequenceInsert(s, row, zero)
            }>
            shorter = SequenceErase(parts, one)
            y = ConcatFromSequence<axis=-1, new_axis=1>(shorter)
        }""",
        zero=ZERO,
        one=ONE,
    )
    assert_agrees(proto, {"x": normal(4, 2)}, {"x": normal(2, 2)}, target="reference")


@pytest.mark.parametrize("reads", ["start", "s"])
def test_a_sequence_that_grows_keeps_the_loop(reads):
    proto = model(
        f"""(float[5,2] x) => (parts, last) {{
            start = SequenceConstruct(x)
            parts, last = Loop(trips, "", start, two) <
                body = b (int64 i, bool go, seq(float) s, float v) => (on, u, w) {{
                    on = Identity(go)
                    row = Gather(x, i)
                    count = SequenceLength({reads})
                    step = Cast<to=1>(count)
                    w = Add(v, step)
                    scaled = Mul(row, w)
                    t = SequenceInsert(s, row)
                    u = SequenceInsert(t, scaled)
                }}>
        }}""",
        trips=np.int64(5),
        two=TWO,
    )
    assert "While" in op_names(proto)
    assert_agrees(proto, {"x": normal(5, 2)})


def test_scan_along_any_axis_in_either_direction():
    proto = model("""(float[2] s, float[2,5] a, float[5,2] b) => (last, p, q) {
        last, p, q = Scan(s, a, b) <
            num_scan_inputs = 2, scan_input_axes = [-1, 0], scan_input_directions = [1, 0],
            scan_output_axes = [1, 0], scan_output_directions = [0, 1],
            body = f (float[2] v, float[2] x, float[2] y) => (float[2] w, float[2] t, float[2] u) {
                t = Mul(v, x)
                w = Add(t, y)
                u = Neg(w)
            }>
    }""")
    assert op_names(proto).count("While") == 1
    assert_agrees(proto, {"s": normal(2), "a": normal(2, 5), "b": normal(5, 2)})


def test_the_first_scan_has_a_length_for_each_entry_of_a_batch():
    proto = model(
        """(int64[2] lengths, float[2,1] s, float[2,3,1] x) => (last, rows) {
            last, rows = Scan(lengths, s, x) <num_scan_inputs = 1, directions = [1],
                body = f (float[1] v, float[1] e) => (float[1] w, float[1] u) {
                    w = Add(v, e)
                    u = Neg(w)
                }>
        }""",
        opset=8,
    )
    feed = {"lengths": np.int64([3, 2]), "s": normal(2, 1), "x": normal(2, 3, 1)}
    assert_agrees(proto, feed, target="reference")


def test_functions_call_functions_and_pass_attributes_on():
    proto = model("""(float[2,3] x) => (a, b) {
        a = local.Outer<slope = 0.5>(x)
        b = local.Outer(x)
    }
    <domain: "local", opset_import: ["": 21, "local": 1]>
    Outer <slope: float = 0.25> (x) => (y) {
        h = local.Leaky<alpha: float = @slope>(x)
        y = local.Leaky(h)
    }
    <domain: "local", opset_import: ["": 21]>
    Leaky <alpha> (x) => (y) { y = LeakyRelu<alpha: float = @alpha>(x) }
    """)
    x = normal(2, 3)
    results = tw.onnx.InferenceSession(proto, target="reference").run(None, {"x": x})
    assert_same(results, [np.where(x > 0, x, x * slope * 0.01) for slope in (0.5, 0.25)])


def test_a_function_that_calls_itself_is_refused():
    proto = model("""(float[2] x) => (y) { y = local.F(x) }
    <domain: "local", opset_import: ["local": 1]> F (x) => (y) { y = local.F(x) }""")
    with pytest.raises(tw.UnsupportedError, match=r"recursion is not supported: F calls F"):
        tw.onnx.InferenceSession(proto)


def test_weights_of_one_name_in_two_graphs_stay_apart():
    proto = model("""(float[200] x, bool c) => (y) {
        y = If(c) <then_branch = t () => (r) { r = MatMul(x, w) },
                   else_branch = e () => (r) { r = MatMul(x, w) }>
    }""")
    for seed, branch in enumerate(proto.graph.node[0].attribute):
        holder = model("() => (w) {}", w=normal(200, 100, seed=seed) / 64)
        branch.g.initializer.extend(holder.graph.initializer)
    assert_agrees(proto, *({"x": normal(200), "c": c} for c in (True, False)))
