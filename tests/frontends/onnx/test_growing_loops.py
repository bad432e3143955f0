"""Loops that append, and sequences of a dynamic length, against ONNX Runtime."""

import numpy as np
import pytest

import tensorweld as tw
from support.contrib import normal
from support.onnx_text import assert_compiles, model

CONSTANTS = {
    "yes": True,
    "zero": np.int64(0),
    "one": np.int64(1),
    "two": np.int64(2),
    "first": np.int64([0]),
    "second": np.int64([1]),
    "last": np.int64([-1]),
    "end": np.int64([2**62]),
    "w": normal(4, 4) / 2,
}


def loop(text, **more):
    return model(text, **{k: x for k, x in CONSTANTS.items() if k in text} | more)


def trips(*counts, **feed):
    return [{"n": np.int64(n), **feed} for n in counts]


HISTORY = """(float[{rows},4] x, int64 n) => (y) {{
    y = Loop(n, yes, x) <body = b (int64 i, bool go, float[?,4] past) => (more, longer) {{
        more = Identity(go)
        mean = ReduceMean(past, first)
        h = MatMul(mean, w)
        row = Tanh(h)
        longer = Concat<axis=0>({parts})
    }}>
}}"""


@pytest.mark.parametrize("parts", ["past, row", "past, row, h, mean", "row, past"])
def test_a_history_is_compiled_once_for_a_bucket_of_trip_counts(parts):
    proto = loop(HISTORY.format(rows=1, parts=parts))
    assert_compiles(1, proto, *trips(2, 17, 63, 64, x=normal(1, 4)))


def test_a_history_may_start_at_any_length():
    proto = loop(HISTORY.format(rows="m", parts="past, row"))
    feeds = [{"x": normal(m, 4), "n": n} for m, n in ((2, 2), (7, 30), (34, 30))]
    assert_compiles(1, proto, *feeds)


@pytest.mark.parametrize("n", [0, 1, -3])
def test_a_history_of_hardly_any_trips(n):
    assert_compiles(1, loop(HISTORY.format(rows=2, parts="past, row")), *trips(n, x=normal(2, 4)))


def test_a_history_is_appended_to_in_place():
    session = tw.onnx.InferenceSession(loop(HISTORY.format(rows=1, parts="past, row")))
    session.run(None, {"x": normal(1, 4), "n": np.array(4000)})
    assert session.stats.copies == 0
    assert session.stats.temp_bytes < 4000 * 4 * 4


DECODER = """(float[b,s,4] x, int64 n, float stop) => (keys, tokens) {{
    batch = Shape<end=1>(x)
    shape = Concat<axis=0>(batch, first, four)
    none = ConstantOfShape(shape)
    unmasked = ReduceSum<keepdims=0>(x, last)
    _, keys, values, mask, tokens = Loop({limit}, yes, x, none, none, unmasked) <
        body = b (int64 i, bool go, float[?,?,4] h, float[?,?,4] k, float[?,?,4] v, float[?,?] m)
        => (more, next, k2, v2, m2, token) {{
            new = MatMul(h, w)
            k2 = Concat<axis=1>(k, new)
            v2 = Concat<axis=1>(v, h)
            turned = Transpose<perm=[0,2,1]>(k2)
            scores = MatMul(h, turned)
            bias = Unsqueeze(m, second)
            biased = Add(scores, bias)
            weights = Softmax(biased)
            mixed = MatMul(weights, v2)
            newest = Slice(mixed, last, end, second)
            next = Tanh(newest)
            token = ReduceSum<keepdims=0>(next, last)
            m2 = Concat<axis=1>(m, token)
            time = Cast<to=1>(i)
            more = Less(time, stop)
        }}>
}}"""


def decoder(limit):
    return loop(DECODER.format(limit=limit), four=np.int64([4]))


def test_a_decoder_peels_its_prompt_and_rolls_the_rest():
    cases = (2, 3, 9, 20), (3, 5, 40, 7), (2, 7, 30, 1)
    feeds = [{"x": normal(b, s, 4), "n": n, "stop": np.float32(stop)} for b, s, n, stop in cases]
    assert_compiles(1, decoder("n"), *feeds)


def test_a_decoder_that_starts_from_one_token_is_one_loop():
    feeds = [{"x": normal(1, 1, 4), "n": 50, "stop": np.float32(stop)} for stop in (0, 1, 30, 99)]
    assert_compiles(1, decoder("n"), *feeds)


UNTIL = """(float[1,1024] x, int64 n) => (y, rows) {{
    y, rows = Loop({limit}, yes, x) <body = b (int64 i, bool go, float[?,1024] v) => (on, u, r) {{
        tail = Slice(v, last, end, first)
        r = Neg(tail)
        u = Concat<axis=0>(v, r)
        on = Less(i, n)
    }}>
}}"""


@pytest.mark.parametrize("limit", ['""', "huge", "endless"])
def test_a_loop_with_no_useful_limit_runs_in_rounds(limit):
    limits = {"huge": np.int64(10**9), "endless": np.int64(2**63 - 1)}
    proto = loop(UNTIL.format(limit=limit), **{k: x for k, x in limits.items() if k == limit})
    # Each round is compiled, and so is what follows it if it is the last.
    assert_compiles(2, proto, *trips(0, 1, 30, 63, x=normal(1, 1024)))
    assert_compiles(4, proto, *trips(64, 5, 100, 511, x=normal(1, 1024)))


def test_a_trip_may_append_as_many_rows_as_the_data_say():
    proto = loop(
        """(float[m,6] x, int64 n) => (y) {
            y = Loop(n, yes, start) <body = b (int64 i, bool go, float[?] kept) => (on, longer) {
                on = Identity(go)
                row = Gather(x, i)
                mean = ReduceMean(kept)
                passes = Greater(row, mean)
                chosen = Compress(row, passes)
                longer = Concat<axis=0>(kept, chosen)
            }>
        }""",
        start=np.float32([-1]),
    )
    assert_compiles(1, proto, *trips(2, 9, 64, x=normal(64, 6)))


@pytest.mark.parametrize(
    ("start", "kind", "append"),
    [
        ("Identity(x)", "float[?,4]", "Concat<axis=0>(kept, row)"),
        ("SequenceConstruct(x)", "seq(float)", "SequenceInsert(kept, row)"),
    ],
)
def test_a_trip_may_append_or_not(start, kind, append):
    proto = loop(
        f"""(float[1,4] x, int64 n) => (y) {{
            start = {start}
            y, _ = Loop(n, yes, start, x) <
                body = b (int64 i, bool go, {kind} kept, float[1,4] v) => (on, longer, row) {{
                    on = Identity(go)
                    h = MatMul(v, w)
                    row = Cos(h)
                    rest = Mod(i, three)
                    c = Equal(rest, one)
                    longer = If(c) <then_branch = t () => (r) {{ r = {append} }},
                                    else_branch = e () => (r) {{ r = Identity(kept) }}>
                }}>
        }}""",
        three=np.int64(3),
    )
    assert_compiles(1, proto, *trips(2, 3, 20, x=normal(1, 4)))


def test_a_sliding_window_keeps_the_loop():
    proto = loop(
        """(float[1,4] x, int64 n) => (y) {
            y = Loop(n, yes, x) <body = b (int64 i, bool go, float[?,4] past) => (on, window) {
                on = Identity(go)
                sum = ReduceSum(past, first)
                row = Cos(sum)
                longer = Concat<axis=0>(past, row)
                window = Slice(longer, back, end, first)
            }>
        }""",
        back=np.int64([-3]),
    )
    assert_compiles(1, proto, *trips(4, 9, 12, x=normal(1, 4)))


@pytest.mark.parametrize(
    "nodes",
    [
        "r = Concat<axis=0>(q, row)  s = Identity(q)",
        "r = Concat<axis=0>(q, row)  s = Identity(r)",
        "r = Concat<axis=0>(q, row)  s = Concat<axis=0>(r, row)",
        "r = Neg(q)  at = Range(zero, i, one)  a = Gather(q, at)  s = Concat<axis=0>(p, a)",
        "r = Slice(q, second, end, first)  s = Concat<axis=0>(p, row)",
    ],
)
def test_carries_that_read_one_another(nodes):
    proto = loop(f"""(float[30,4] x, int64 n) => (y, z) {{
        y, z = Loop(n, yes, x, x) <
            body = b (int64 i, bool go, float[?,4] q, float[?,4] p) => (on, r, s) {{
                on = Identity(go)
                mean = ReduceMean(p, first)
                row = Cos(mean)
                {nodes}
            }}>
    }}""")
    assert_compiles(1, proto, *trips(4, 9, 20, x=normal(30, 4)))


def test_loops_that_append_nest():
    proto = loop("""(float[1,4] x, int64 n) => (y) {
        y = Loop(n, yes, x) <body = outer (int64 i, bool go, float[?,4] v) => (on, u) {
            on = Identity(go)
            u = Loop(two, yes, v) <body = inner (int64 j, bool g, float[?,4] p) => (more, q) {
                more = Identity(g)
                mean = ReduceMean(p, first)
                row = Cos(mean)
                q = Concat<axis=0>(p, row)
            }>
        }>
    }""")
    assert_compiles(1, proto, *trips(2, 5, 64, x=normal(1, 4)))


MOVED = """(float[3,m] x) => (y, done) {{
    pieces = SplitToSequence<axis=1>(x, two)
    count = SequenceLength(pieces)
    none = SequenceEmpty()
    done = Loop(count, yes, none) <body = b (int64 i, bool go, seq(float) kept) => (on, longer) {{
        on = Identity(go)
        piece = SequenceAt(pieces, i)
        flipped = Neg(piece)
        longer = SequenceInsert(kept, flipped{position})
    }}>
    y = ConcatFromSequence<{how}>(done)
}}"""


@pytest.mark.parametrize(
    ("position", "how"), [("", "axis=0"), ("", "axis=-1"), (", zero", "axis=-1, new_axis=1")]
)
def test_a_sequence_of_equal_tensors_has_a_dynamic_length(position, how):
    proto = loop(MOVED.format(position=position, how=how))
    assert_compiles(1, proto, *({"x": normal(3, m)} for m in (4, 22, 64)))


def test_the_last_part_of_a_split_may_be_short():
    proto = loop(MOVED.format(position="", how="axis=1"))
    assert_compiles(1, proto, *({"x": normal(3, m)} for m in (5, 7, 63)))


def test_a_sequence_may_collect_tensors_of_many_lengths():
    proto = loop("""(float[m,6] x) => (y, found, chosen) {
        rows = SplitToSequence<keepdims=0>(x)
        found = SequenceMap(rows) <body = f (float[6] row) => (float[?] r) {
            mean = ReduceMean(row)
            passes = Greater(row, mean)
            r = Compress(row, passes)
        }>
        chosen = SequenceAt(found, one)
        y = ConcatFromSequence<axis=0>(found)
    }""")
    assert_compiles(1, proto, *({"x": normal(m, 6)} for m in (2, 9, 64)))


def test_an_element_of_another_rank_takes_a_sequence_apart():
    proto = loop("""(float[m,2] x) => (y) {
        rows = SplitToSequence<keepdims=0>(x)
        y = SequenceInsert(rows, x, one)
    }""")
    assert_compiles(2, proto, {"x": normal(3, 2)}, {"x": normal(4, 2)}, is_dynamic=False)


def test_a_sequence_input_is_mapped_and_edited_as_one_tensor():
    proto = loop("""(seq(float[?,4]) s, float[4] b, int64 at) => (shorter, y) {
        mapped = SequenceMap(s, b) <body = f (float[?,4] x, float[4] c) => (float[?,4] r) {
            h = MatMul(x, w)
            r = Add(h, c)
        }>
        shorter = SequenceErase(mapped, one)
        y = SequenceAt(shorter, at)
    }""")
    feeds = [
        {"s": list(normal(count, rows, 4)), "b": normal(4), "at": at}
        for count, rows, at in ((3, 2, 0), (9, 5, -1), (40, 3, 17))
    ]
    compiled = assert_compiles(1, proto, *feeds)
    with pytest.raises(tw.ArgumentError, match=r"node 'y' \(SequenceAt\): an index .* is 2"):
        compiled(feeds[0]["s"], normal(4), np.int64(2))
