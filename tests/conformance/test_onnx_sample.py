"""A sample of onnx's node tests. `onnx_nodes.py` runs them all."""

import pytest

from conformance import onnx_nodes

REFUSED = {"test_string_concat": "StringConcat", "test_adam": "Adam"}


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    return {case.name: case for case in onnx_nodes.cases(tmp_path_factory.mktemp("onnx"))}


@pytest.mark.parametrize(("target", "step"), [("reference", 13), ("cpu", 97)])
def test_no_case_is_wrong_and_few_are_refused(cases, target, step):
    sample = sorted(name for name in cases if not name.endswith("_expanded"))[::step]
    outcomes = {name: onnx_nodes.outcome(cases[name], target) for name in sample}
    assert {name: error for name, (kind, error) in outcomes.items() if kind == "wrong"} == {}
    assert sum(kind == "right" for kind, _ in outcomes.values()) >= 0.85 * len(sample)


@pytest.mark.parametrize(("target", "step"), [("reference", 11), ("cpu", 101)])
def test_no_case_is_wrong_with_dynamic_dimensions(cases, target, step):
    sample = sorted(name for name in cases if not name.endswith("_expanded"))[5::step]
    notes = {name: [] for name in sample}
    outcomes = {name: onnx_nodes.outcome(cases[name], target, notes[name]) for name in sample}
    assert {name: error for name, (kind, error) in outcomes.items() if kind == "wrong"} == {}
    assert sum(map(bool, notes.values())) <= 0.3 * len(sample)


@pytest.mark.parametrize("name", REFUSED)
def test_a_refusal_names_the_op(cases, name):
    kind, error = onnx_nodes.outcome(cases[name])
    assert kind == "refused" and REFUSED[name] in str(error)


def test_a_wrong_result_is_seen(cases):
    ((inputs, (output,)),) = cases["test_neg"].data_sets
    changed = cases["test_neg"]._replace(data_sets=[(inputs, [-output])])
    assert onnx_nodes.outcome(changed, "reference")[0] == "wrong"
