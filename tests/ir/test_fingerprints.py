import os
import subprocess
import sys
from dataclasses import dataclass, replace

import numpy as np
import pytest

from tensorweld.ir import index, ops
from tensorweld.ir.fingerprints import fingerprint
from tensorweld.ir.hashing import hash_graph
from tensorweld.ir.kernel import Reduction, Stage, Write
from tensorweld.ir.location import Location
from tensorweld.ir.module import Graph
from tensorweld.ir.region import Region, parameters, scalar_parameters
from tensorweld.ir.scalars import Load, Tensor, new_variable
from tensorweld.ir.steps import Kernel
from tensorweld.ir.types import F32, F64, TensorType


def product(rows=6, dtype=F32, turned=False, squares=False, combine=ops.Add, contents=None):
    i, k = index.new_axis(rows), index.new_axis(rows)
    x, out = Tensor((rows, rows), dtype, contents=contents), Tensor((rows,), dtype)
    y = x if squares else Tensor((rows, rows), dtype)
    term = Load(x, i * rows + k) * Load(y, k * rows + i if turned else i * rows + k)
    body, zero = Region.of(scalar_parameters([dtype] * 2), combine), (ops.scalar(0, dtype),)
    total = new_variable(dtype)
    return Stage((i,), (Write(out, i, total),), (k,), (Reduction(body, zero, (term,), (total,)),))


def kernel(tile=2, **changes):
    stage = product(**changes)
    return Kernel((stage,), (stage.axes,), (tile,))


def test_equal_stages_pair_up_their_tensors_and_axes():
    stages = product(), replace(product(), location=Location("elsewhere.py", 3))
    assert fingerprint(stages[0]).key == fingerprint(stages[1]).key
    for stage in stages:
        assert fingerprint(stage).tensors == (stage.writes[0].tensor, *Kernel((stage,)).uses)
        assert fingerprint(stage).axes == stage.axes + stage.reduce_axes


@pytest.mark.parametrize(
    "change",
    [
        {"rows": 8},
        {"dtype": F64},
        {"turned": True},
        {"squares": True},
        {"combine": ops.Max},
        {"tile": 3},
        {"contents": np.ones((6, 6), np.float32)},
    ],
    ids=lambda change: next(iter(change)),
)
def test_whatever_changes_the_code_changes_the_key(change):
    assert fingerprint(kernel(**change)).key == fingerprint(kernel(**change)).key
    assert fingerprint(kernel(**change)).key != fingerprint(kernel()).key


@pytest.mark.parametrize(("rows", "keys"), [(6, 2), (60, 1)])
def test_only_constants_that_can_be_folded_count(rows, keys):
    tables = [np.full((rows, rows), n, np.float32) for n in (1, 2)]
    assert len({fingerprint(product(rows, contents=table)).key for table in tables}) == keys


def test_stages_that_pass_a_tensor_differ_from_those_that_do_not():
    first, second = product(squares=True), product(squares=True)
    (load,) = second.loads
    passing = second.substitute({load: Load(first.loads[0].tensor, load.offset)})
    assert fingerprint(second).key == fingerprint(passing).key
    assert fingerprint(Kernel((first, second))).key != fingerprint(Kernel((first, passing))).key


def test_a_new_field_counts():
    @dataclass(frozen=True, eq=False)
    class Hinted(Kernel):
        hint: int = 0

    assert fingerprint(Hinted((product(),))).key != fingerprint(Hinted((product(),), hint=1)).key


def test_the_key_is_the_same_in_another_process():
    code = "import runpy, sys; m = runpy.run_path(sys.argv[1]); "
    code += "print(m['fingerprint'](m['kernel']()).key)"
    environment = os.environ | {"PYTHONHASHSEED": "7"}
    output = subprocess.check_output([sys.executable, "-c", code, __file__], env=environment)
    assert output.decode().strip() == fingerprint(kernel()).key


def loop_graph(table=(1, 2, 3), weight=0, swaps=False, callbacks=()):
    x, y = parameters([TensorType((3,), F32)] * 2)
    constant = ops.constant(np.array(table, np.float32))
    bias = ops.reduce(ops.Add, ops.weight("w", np.full((1 << 16, 3), weight, np.float32)), [0])
    inits = [y, x] if swaps else [x, y]
    results = ops.fori_loop(4, inits, [bias], lambda i, xs, ws: [xs[0] * constant, xs[1] + ws[0]])
    return Graph(Region((x, y), tuple(results)), callbacks=callbacks)


def test_a_graph_hashes_by_all_but_its_weights_and_scopes():
    key = hash_graph(loop_graph(), 12)
    assert key and key == hash_graph(loop_graph(weight=1), 12)
    assert hash_graph(loop_graph(table=(1, 2, 4)), 12) not in (key, None)
    assert hash_graph(loop_graph(swaps=True), 12) not in (key, None)


def test_large_constants_and_python_functions_have_no_hash():
    assert hash_graph(loop_graph(), 11) is None
    assert hash_graph(loop_graph(callbacks=(print,)), 12) is None
