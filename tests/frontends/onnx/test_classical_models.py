"""The ops of `ai.onnx.ml` as scikit-learn's exports use them, against ONNX Runtime."""

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper, parser

import tensorweld as tw
from support.contrib import normal, oracle
from support.onnx_text import assert_same
from tensorweld.frontends.onnx import forests

ML = "ai.onnx.ml"
X = normal(9, 3)


def model(text, ml=3):
    header = f'<ir_version: 10, opset_import: ["": 21, "{ML}": {ml}]>'
    return parser.parse_model(f"{header} g {text.replace('ml.', f'{ML}.')}")


def single(op_type, outputs, ml=3, element=TensorProto.FLOAT, **attributes):
    node = helper.make_node(op_type, ["x"], outputs, domain=ML, **attributes)
    x = helper.make_tensor_value_info("x", element, ["n", 3])
    graph = helper.make_graph(
        [node], "g", [x], [*map(helper.make_empty_tensor_value_info, outputs)]
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid(ML, ml)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def assert_agrees(proto, *feeds, target="reference"):
    ours, theirs = tw.onnx.InferenceSession(proto, target=target), oracle(proto.SerializeToString())
    for feed in feeds:
        for got, want in zip(ours.run(None, feed), theirs.run(None, feed), strict=True):
            if isinstance(want, list):
                assert got == [pytest.approx(row, abs=1e-6) for row in want]
            elif want.dtype == object:
                np.testing.assert_array_equal(got, want, strict=True)
            else:
                assert_same(got, want)
    return ours


PIPELINE = """(float[n,3] x, string[n,1] city, int64[n,1] k)
  => (string[n] label, seq(map(string, float)) p, string[n,1] echo) {
  filled = ml.Imputer<imputed_value_floats=[1.0, 2.0, 3.0], replaced_value_float=0.0>(x)
  scaled = ml.Scaler<offset=[1.0, 0.0, -1.0], scale=[0.5, 2.0, 1.0]>(filled)
  unit = ml.Normalizer<norm="L2">(scaled)
  last = Constant<value_ints=[2]>()  picked = ml.ArrayFeatureExtractor(x, last)
  flag = ml.Binarizer<threshold=0.25>(picked)
  hot = ml.OneHotEncoder<cats_strings=["Oslo", "Köln"]>(city)  flat = Flatten(hot)
  code = ml.LabelEncoder<keys_int64s=[7, -2, 40], values_floats=[0.5, 1.5, 2.5]>(k)
  all = ml.FeatureVectorizer<inputdimensions=[2, 1, 2, 2]>(unit, flag, flat, code)
  label, scores = ml.LinearClassifier<classlabels_strings=["no", "yes"], intercepts=[0.5, -0.5],
    coefficients=[1.0, 2.0, 3.0, -1.0, 0.5, -2.0, 9.0, -1.0, -2.0, -3.0, 1.0, -0.5, 2.0, 9.0],
    post_transform="SOFTMAX">(all)
  p = ml.ZipMap<classlabels_strings=["no", "yes"]>(scores)  echo = Identity(city) }"""


def test_a_pipeline_takes_and_gives_strings_in_native_code():
    cities = np.array(["Köln", "Oslo", "東京", "", "東京"] * 2, object)[:9, None]
    feed = {
        "x": X * (X > -1),
        "city": cities,
        "k": np.int64([7, 40, -2, 8, 41, -3, 7, 7, 0])[:, None],
    }
    first = {name: x[2:7] for name, x in feed.items()}
    session = assert_agrees(model(PIPELINE), feed, first, target="cpu")
    assert session.stats.host_calls == 0
    assert session.get_outputs()[1].type == "seq(map(string,tensor(float)))"
    assert session.run(["echo"], feed | {"city": cities.astype(str)})[0].tolist() == cities.tolist()
    with pytest.raises(tw.ArgumentError, match="'city' must hold strings, not the float nan"):
        session.run(None, feed | {"city": np.full((9, 1), np.nan)})
    with pytest.raises(tw.ArgumentError, match=r"strings of the shape \['n', 1\], not \[9\]"):
        session.run(None, feed | {"city": cities[:, 0]})


def test_strings_are_compared_and_moved_but_are_no_numbers():
    text = """(string[n] a, string[n] b) => (same, first) { same = Equal(a, b)
      word = Constant<value_strings=["equal"]>()  first = Where(same, word, a) }"""
    feed = {"a": np.array(["p", "q", "equal"], object), "b": np.array(["p", "r", "s"], object)}
    assert_agrees(model(text), feed)
    with pytest.raises(tw.UnsupportedError, match=r"\(Cast\): the op is not supported on strings"):
        tw.onnx.InferenceSession(model("(string[2] a) => (y) { y = Cast<to=6>(a) }"))
    strict = '(string[2] a) => (y) { y = ml.OneHotEncoder<cats_strings=["p"], zeros=0>(a) }'
    with pytest.raises(tw.ArgumentError, match="none of its categories, in row 1"):
        tw.onnx.InferenceSession(model(strict), target="reference").run(None, {"a": ["p", "q"]})


def test_a_dict_becomes_a_row():
    text = """(map(string, float) m) => (y) {
      y = ml.DictVectorizer<string_vocabulary=["a", "b", "c"]>(m) }"""
    assert_agrees(model(text), {"m": {"c": 2.5, "other": 1.0, "a": -1.0}})


@pytest.mark.parametrize(
    ("kernel", "classes", "calibrated"),
    [("RBF", 4, True), ("POLY", 2, False), ("SIGMOID", 3, False), ("LINEAR", 2, True)],
)
def test_support_vector_machines(kernel, classes, calibrated):
    pairs, vectors = classes * (classes - 1) // 2, normal(2 * classes, 3)
    shared = {
        "kernel_type": kernel,
        "kernel_params": [0.3, 0.5, 3.0],
        "support_vectors": vectors.ravel(),
    }
    sigmoid = {"prob_a": -1 - abs(normal(pairs)), "prob_b": normal(pairs)} if calibrated else {}
    weights = normal(classes - 1, 2 * classes)
    classifier = single(
        "SVMClassifier",
        ["label", "p"],
        classlabels_ints=range(5, 5 + classes),
        vectors_per_class=[2] * classes,
        coefficients=weights.ravel(),
        rho=normal(pairs),
        **shared,
        **sigmoid,
    )
    assert_agrees(classifier, {"x": X})
    regressor = single(
        "SVMRegressor",
        ["y"],
        n_supports=2 * classes,
        coefficients=weights[0],
        rho=[0.5],
        one_class=calibrated,
        **shared,
    )
    assert_agrees(regressor, {"x": X})


EDGES = np.float32([-np.inf, -1, -0.0, 0, 1e-45, 0.5, 1, np.inf, np.nan])
GRID = np.random.default_rng(0).choice(EDGES, (300, 3))


def random_trees(prefix, depth, targets, modes="LEQ LT GTE GT EQ NEQ"):
    """Their thresholds are values that `GRID` has."""
    rng, nodes, leaves = np.random.default_rng(depth), [], []

    def grow(tree, number, left):
        if not left or (left < depth - 1 and rng.random() < 0.2):
            nodes.append((tree, number, 0, "LEAF", 0.0, 0, 0, 0))
            leaves.extend((tree, number, target, rng.normal()) for target in targets)
            return
        mode, threshold = f"BRANCH_{rng.choice(modes.split())}", float(rng.choice(EDGES))
        children = 2 * number + 2, 2 * number + 1
        nodes.append((tree, number, rng.integers(3), mode, threshold, *children, rng.integers(2)))
        for child in children:
            grow(tree, child, left - 1)

    for tree in range(6):
        grow(tree, 0, depth if tree else 0)
    fields = (
        "treeids nodeids featureids modes values truenodeids falsenodeids missing_value_tracks_true"
    )
    names = [f"nodes_{x}" for x in fields.split()]
    names += [f"{prefix}_{x}" for x in ("treeids", "nodeids", "ids", "weights")]
    return dict(zip(names, [*zip(*nodes), *zip(*leaves)]))


@pytest.mark.parametrize(
    ("depth", "how", "target"), [(3, "SUM", "cpu"), (7, "AVERAGE", "cpu"), (2, "MAX", "reference")]
)
def test_each_kind_of_split_sends_each_edge_value_its_way(depth, how, target):
    trees = random_trees("target", depth, [0, 1, 2])
    proto = single(
        "TreeEnsembleRegressor",
        ["y"],
        n_targets=3,
        base_values=[1.0, 2.0, 3.0],
        aggregate_function=how,
        **trees,
    )
    assert_agrees(proto, {"x": GRID}, target=target)
    assert_agrees(proto, *({"x": row} for row in GRID[:9, None]))


def test_deep_trees_are_walked_in_a_loop_and_doubles_are_not_rounded(monkeypatch):
    monkeypatch.setattr(forests, "_LEVELS_IN_A_TRIP", 2)
    trees = random_trees("target", 7, [0])
    proto = single("TreeEnsembleRegressor", ["y"], element=TensorProto.DOUBLE, n_targets=1, **trees)
    assert_agrees(proto, {"x": GRID.astype(float) * (1 + 1e-12)})


@pytest.mark.parametrize(
    ("labels", "scored", "transform", "is_positive"),
    [(3, [0, 1, 2], "SOFTMAX", False), (2, [0], "LOGISTIC", False), (2, [0], "NONE", True)],
)
def test_tree_classifiers(labels, scored, transform, is_positive):
    trees = random_trees("class", 3, scored, "LEQ")
    if is_positive:
        trees["class_weights"] = np.abs(trees["class_weights"]) / 5
    proto = single(
        "TreeEnsembleClassifier",
        ["label", "p"],
        post_transform=transform,
        classlabels_strings=["a", "b", "c"][:labels],
        **trees,
    )
    assert_agrees(proto, {"x": GRID})


def test_a_split_may_test_membership():
    def tensor(numbers, dtype="f"):
        return numpy_helper.from_array(np.array(numbers, dtype))

    proto = single(
        "TreeEnsemble",
        ["y"],
        ml=5,
        n_targets=1,
        tree_roots=[0],
        nodes_modes=tensor([6, 6], "u1"),
        nodes_featureids=[0, 1],
        nodes_splits=tensor([0, 0]),
        nodes_truenodeids=[1, 0],
        nodes_trueleafs=[0, 1],
        nodes_falsenodeids=[2, 1],
        nodes_falseleafs=[1, 1],
        membership_values=tensor([1, -1, 0.5, np.nan, 0, np.nan]),
        leaf_targetids=[0] * 3,
        leaf_weights=tensor([1, 2, 3]),
    )
    (y,) = tw.onnx.InferenceSession(proto, target="reference").run(None, {"x": GRID})
    wanted = np.where(np.isin(GRID[:, 0], [1, -1, 0.5]), np.where(GRID[:, 1] == 0, 1, 2), 3)
    np.testing.assert_array_equal(y[:, 0], wanted)


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("nodes_truenodeids", 999, "tree 1 has no node 999"),
        ("nodes_truenodeids", 0, "its own descendant"),
        ("nodes_featureids", 3, "lacks a feature"),
        ("target_ids", 1, "target is not among 1"),
    ],
)
def test_a_damaged_tree_is_named(field, value, message):
    trees = random_trees("target", 2, [0])
    trees[field] = [trees[field][0], value, *trees[field][2:]]
    session = tw.onnx.InferenceSession(single("TreeEnsembleRegressor", ["y"], n_targets=1, **trees))
    with pytest.raises(tw.Error, match=message):
        session.run(None, {"x": X})


def test_the_transforms_that_only_these_ops_have():
    def run(transform, x):
        proto = single(
            "LinearRegressor",
            ["y"],
            targets=3,
            coefficients=np.eye(3).ravel(),
            post_transform=transform,
        )
        return tw.onnx.InferenceSession(proto, target="reference").run(
            None, {"x": np.float32([x])}
        )[0][0]

    np.testing.assert_allclose(run("PROBIT", [0.5, 0.975, 0.001]), [0, 1.959964, -3.090232], 1e-6)
    np.testing.assert_allclose(run("SOFTMAX_ZERO", [0, 1, 1]), [0, 0.5, 0.5])


@pytest.mark.parametrize(("name", "dtype"), [("float16", "f2"), ("double", "f8")])
def test_mean_variance_normalization_in_other_types(name, dtype):
    x = (normal(2, 3, 2, 2) + 300).astype(dtype)  # whose squares overflow 16 bits
    proto = model(f"({name}[2,3,2,2] x) => (y) {{ y = MeanVarianceNormalization(x) }}")
    (y,) = tw.onnx.InferenceSession(proto, target="reference").run(None, {"x": x})
    centred = x - x.mean((0, 2, 3), "f8", keepdims=True)
    wanted = centred / (centred.std((0, 2, 3), keepdims=True) + 1e-9)
    np.testing.assert_allclose(
        y, wanted.astype(dtype), 0, 2e-3 if dtype == "f2" else 1e-12, strict=True
    )
