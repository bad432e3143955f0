"""Random ONNX models with dynamic axes, each compared with its static forms.

As a script, it tries the seeds from the first argument up to the second.
"""

import math
import sys
from unittest import mock

import numpy as np

import tensorweld as tw
from support import native
from support.programs_onnx import Builder, describe
from tensorweld.compiler import pipeline
from tensorweld.diagnose.faults.cases import check_run
from tensorweld.diagnose.faults.invocations import Invocation

_SYMBOLS = {7: "n", 11: "m"}
"""While a model is built, these extents stand for its symbols."""
_OTHER = {"n": 10, "m": 9}
_EDGES = [63, 64, 65, 511, 512, 513]
_MOST_ELEMENTS = 100_000


def _resized(array, sizes):
    return np.resize(array, [sizes.get(_SYMBOLS.get(n), n) for n in array.shape])


class _DynamicBuilder(Builder):
    """It keeps a node only if that also runs at other sizes."""

    def __init__(self, seed):
        super().__init__(seed)
        self.others = {}

    def extent(self):
        return self.pick([7, 7, 11]) if self.chance(0.5) else self.pick([1, 2, 3, 4, 5, 16])

    def input(self, array):
        name = f"x{len(self.draft.inputs)}"
        self.values[name], self.others[name] = array, _resized(array, _OTHER)
        return self.draft.input(array, name, [_SYMBOLS.get(n, n) for n in array.shape])

    def given(self, array, as_input=0.15):
        return super().given(array, 1 if _SYMBOLS.keys() & array.shape else as_input)

    def node(self, op, *inputs, outputs=1, **attributes):
        if op == "Loop":
            for port in *attributes["body"].input, *attributes["body"].output:
                port.type.tensor_type.ClearField("shape")
        arrays = [self.others[x] if isinstance(x, str) else x for x in inputs]
        results = self.evaluated(op, arrays, outputs, attributes)
        made = super().node(op, *inputs, outputs=outputs, **attributes)
        self.others.update(zip([made] if outputs == 1 else made, results))
        return made

    def most_elements(self, sizes):
        """Roughly, of its largest tensor."""

        def grown(extent, other):
            symbol = _SYMBOLS.get(extent)
            scale = sizes[symbol] / extent if symbol else max(sizes.values()) / 7
            return extent * (1 if extent == other else scale)

        shapes = ((x.shape, self.others[name].shape) for name, x in self.values.items())
        return max(math.prod(map(grown, *pair)) for pair in shapes)


def _sizes(rng):
    yield {"n": 7, "m": 11}
    yield {"n": rng.randint(2, 62), "m": rng.randint(2, 20)}
    yield {"n": rng.choice([2, 3]), "m": rng.choice([2, 3])}
    for size in rng.choice([0, 1]), *rng.sample(_EDGES[:3], 2), rng.choice(_EDGES[3:]):
        yield dict(zip(rng.sample("nm", 2), (size, rng.randint(2, 12))))


def _refusal(run):
    try:
        run()
    except tw.ArgumentError as error:
        return error
    return None


def compare(seed, target="cpu"):
    """Gives how many sizes agreed. Sizes that the static form refuses must be refused too."""
    machine = native.small_machine() if seed % 2 else pipeline.host_machine()
    with mock.patch.object(pipeline, "host_machine", lambda: machine):  # so that it is tiled
        return _compare(seed, target)


def _compare(seed, target):
    builder = _DynamicBuilder(seed)
    model, inputs = builder.model()
    module, agreed = tw.parse(model.SerializeToString()), 0
    executable = tw.compile(module, target, 3, checked=target == "cpu" and seed % 4 != 3)
    for sizes in _sizes(builder.rng):
        if builder.most_elements(sizes) > _MOST_ELEMENTS:
            continue
        static = Invocation(module, [_resized(x, sizes) for x in inputs])
        where = f"seed {seed}, {sizes}\n{describe(model)}"

        def run(static=static):
            return static.named(executable(*static.arguments))

        if refusal := _refusal(static.oracle):
            assert _refusal(run), f"only the static form says: {refusal}\n{where}"
            continue
        fault, _ = check_run(run, static.oracle()[0])
        assert not fault, f"{fault}\n{where}"
        agreed += 1
    return agreed


if __name__ == "__main__":
    for seed in range(*map(int, sys.argv[1:3])):
        try:
            print(seed, compare(seed, *sys.argv[3:]), "sizes agree", flush=True)
        except Exception as error:
            print(seed, "FAILED", repr(error)[:300], str(error)[:3000], sep="\n", flush=True)
