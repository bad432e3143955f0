"""ONNX models from their text form, run beside ONNX Runtime."""

import numpy as np
import pytest
from onnx import numpy_helper, parser

import tensorweld as tw
from support.contrib import oracle
from tensorweld.frontends import onnx as frontend


def model(text, opset=21, **initializers):
    """`text` is a graph less its name, and any functions of the domain `local`."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "local": 1]>'
    proto = parser.parse_model(f"{header} graph {text}")
    arrays = (numpy_helper.from_array(np.asarray(x), name) for name, x in initializers.items())
    proto.graph.initializer.extend(arrays)
    return proto


def assert_same(got, expected):
    if expected is None or isinstance(expected, list):
        assert type(got) is type(expected)
        for pair in zip(got or (), expected or (), strict=True):
            assert_same(*pair)
    else:
        np.testing.assert_allclose(got, expected, rtol=1e-5, atol=1e-6, strict=True)


def assert_agrees(proto, *feeds, target="cpu"):
    """One session serves all the feeds."""
    data = proto.SerializeToString()
    ours, theirs = tw.onnx.InferenceSession(data, target=target), oracle(data)
    for feed in feeds:
        feed = {name: x if isinstance(x, list) else np.asarray(x) for name, x in feed.items()}
        assert_same(ours.run(None, feed), theirs.run(None, feed))
    return ours


def op_names(proto):
    """Of the graph of a model whose shapes are all fixed."""
    return [type(node).__name__ for node in frontend.parse(proto).graph().main.all_nodes()]


def count_compiles(monkeypatch):
    """The list that each graph which is compiled from now on is added to."""
    from tensorweld.compiler import executable

    graphs, build = [], executable.build
    monkeypatch.setattr(
        executable, "build", lambda graph, *rest: graphs.append(graph) or build(graph, *rest)
    )
    return graphs


def assert_compiles(count, proto, *feeds, is_dynamic=True, theirs=None):
    """So many graphs serve all the feeds, with their padding poisoned."""
    theirs = theirs or oracle(proto.SerializeToString())
    feeds = [{k: x if isinstance(x, list) else np.asarray(x) for k, x in f.items()} for f in feeds]
    expected = [theirs.run(None, feed) for feed in feeds]
    with pytest.MonkeyPatch.context() as patch:
        graphs = count_compiles(patch)
        ours = tw.compile(tw.parse(proto), checked=True)
        for feed, wanted in zip(feeds, expected, strict=True):
            assert_same(list(ours(*(feed[given.name] for given in proto.graph.input))), wanted)
            assert is_dynamic != bool(ours._latest.convention.notes), ours._latest.convention.notes
    assert len(graphs) == count, len(graphs)
    return ours
