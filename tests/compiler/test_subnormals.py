"""Only JAX and StableHLO programs flush subnormals."""

import numpy as np
import pytest

import tensorweld as tw
from support import toolchains
from support.linalg import function
from support.onnx_text import model

TINY = np.full(300_000, 1e-39, np.float32)
PROGRAMS = {
    "onnx": model(f"(float[{TINY.size}] x) => (y) {{ y = Add(x, x) }}"),
    "linalg": function("%r = arith.addf %a, %a : !a", [TINY], [TINY]),
}


@pytest.mark.parametrize("target", ["cpu", "opencl"])
@pytest.mark.parametrize("numerics", ["default", "fast"])
@pytest.mark.parametrize("kind", PROGRAMS)
def test_every_thread_keeps_them(kind, numerics, target):
    if target == "opencl":
        toolchains.need_opencl()
    executable = tw.compile(tw.parse(PROGRAMS[kind]), target, threads=2, numerics=numerics)
    assert executable(TINY)[0].tobytes() == (TINY + TINY).tobytes()


def test_the_same_graph_from_stablehlo_flushes_them():
    module = tw.parse(PROGRAMS["onnx"])
    assert tw.compile(module)(TINY)[0].all()
    assert not tw.compile(tw.parse(str(module)))(TINY)[0].any()


def test_work_on_weights_and_on_shapes_keeps_them():
    text = """(float[n] x) => (y, z) {
        twice = Add(w, w)  y = Mul(twice, x)  found = NonZero(y)  z = Neg(found) }"""
    session = tw.onnx.InferenceSession(model(text, w=TINY))
    y, z = session.run(None, {"x": np.ones(1, np.float32)})
    assert y.tobytes() == (TINY + TINY).tobytes() and z.shape == (1, TINY.size)
