"""An ONNX export of a decoder, driven on caches of a fixed capacity."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tensorweld.cached import cached_property
from tensorweld.compiler.cache import ProgramCache
from tensorweld.errors import UnsupportedError
from tensorweld.frontends.onnx.contents import Contents
from tensorweld.frontends.onnx.model import Model
from tensorweld.frontends.onnx.signature import Port
from tensorweld.frontends.onnx.syntax import Body, Node
from tensorweld.ir import ops
from tensorweld.ir.node import Value
from tensorweld.ir.region import Region
from tensorweld.ir.types import I32, Array, TensorType
from tensorweld.llm.decoder import Dimensions
from tensorweld.llm.files import identity
from tensorweld.runtime.serialization import decode_types, encode_types

if TYPE_CHECKING:
    from tensorweld.frontends.onnx.program import OnnxProgram

CHUNK = 64
"""The tokens of a prompt that one call takes."""
_NAMES = {
    "input_ids": "input_ids",
    "attention_mask": "attention_mask",
    "position_ids": "position_ids",
    "past_key_names": "past_key_values.%d.key",
    "past_value_names": "past_key_values.%d.value",
    "logits": "logits",
    "present_key_names": "present.%d.key",
    "present_value_names": "present.%d.value",
}
"""The usual name of each input and output, under its key in genai_config.json."""
_COSINES = {"GroupQueryAttention": 7, "RotaryEmbedding": 2}
"""Which input of these contrib ops is a table with a row for each position."""


class Export:
    def __init__(self, path: Path, settings: Mapping[str, Any]) -> None:
        """`settings` is what genai_config.json has under model.decoder, if anything."""
        self._model = model = Model(Contents.load(path))
        given = [part for key in ("inputs", "outputs") if type(part := settings.get(key)) is dict]
        self._names = _NAMES | {k: str(v) for part in given for k, v in part.items() if k in _NAMES}
        self.source = identity([path, *model.weights.paths]) + repr(self._names)
        vocabulary, positions, caches, last_only = ProgramCache(self.source).metadata(
            "dimensions", self._probe
        )
        self.dimensions = Dimensions(vocabulary, positions, decode_types(caches), last_only)

    def __reduce__(self) -> tuple[object, ...]:
        return Export, (Path(self._model.file), {"inputs": self._names})

    def weight(self, name: str) -> Array:
        if name in self._model.initializers:
            return self._model.weight(name).data
        # Only importing finds one that lies within a node.
        nodes = Region((), tuple(self._first_tokens)).all_nodes()
        return next(x.literal.array for x in nodes if isinstance(x, ops.Weight) and x.name == name)

    def check_weights(self) -> None:
        """Raise if their memory no longer holds what was loaded."""
        self._model.weights.check_unchanged()

    def forward(self, ids: Value, start: Value, caches: Sequence[Value]) -> Sequence[Value]:
        """The logits `[tokens, vocabulary]` of `ids`, which follow `start` cached positions, and
        then the caches with those tokens added."""
        # Compiled code from the cache needs no graph, nor the modules that build one.
        from tensorweld.llm.padding import Padding, padded_forward

        capacity = caches[0].shape[2]
        name = ProgramCache(self.source).metadata(
            f"padding {capacity}", lambda: self._padding(capacity)
        )
        return padded_forward(self._applied, Padding(name), ids, start, caches)

    def _padding(self, capacity: int) -> str:
        """The first way that changes no result, early in a sequence or at the context's end."""
        from tensorweld.llm.padding import Padding, PaddingCheck

        if not self._appends and not self._reads_lengths():
            return Padding.SHARED
        # A range that is taken over a whole chunk makes every token depend a little on the others.
        shares_scales = any(node.op_type.startswith("DynamicQuantize") for node in self._nodes)
        pads_ids = not (self.dimensions.last_only or shares_scales)
        last = max(capacity - CHUNK - 3, 0)
        starts = dict.fromkeys((min(3, last), last))
        checks = [
            PaddingCheck(self._applied, self.dimensions, capacity, at, pads_ids) for at in starts
        ]
        for padding in (Padding.LEFT, Padding.RIGHT) if self._appends else (Padding.SHARED,):
            if all(check.passes(padding) for check in checks):
                return padding
        raise UnsupportedError(
            f"{self._model.file}: its results change when its cache is padded to {capacity} "
            "positions. It may ignore its attention_mask, take the length of its past for a "
            "position, let a token see later ones, or have a table too short for this context. "
            "Export it with GroupQueryAttention, or run it in an InferenceSession"
        )

    def _reads_lengths(self) -> bool:
        """Whether the mask or a cache reaches the logits other than through GroupQueryAttention."""
        reached = {self._names["attention_mask"], *self._caches, *self._caches.values()}
        for node in self._nodes:
            reads: Iterable[str] = node.reads
            if node.op_type == "GroupQueryAttention":
                reads = *node.inputs[:3], *node.inputs[7:]  # all but the pasts and the lengths
            if not reached.isdisjoint(reads):
                reached.update(filter(None, node.outputs))
        return self._names["logits"] in reached

    @cached_property
    def _nodes(self) -> Sequence[Node]:
        return Body(self._model.proto.graph).nodes

    @cached_property
    def _program(self) -> OnnxProgram:
        from tensorweld.frontends.onnx.program import OnnxProgram

        return OnnxProgram(self._model)

    @cached_property
    def _caches(self) -> dict[str, str]:
        """The name of the present that goes with each past."""
        pairs = {}
        for name in self._program.param_names:
            for part in ("key", "value"):
                pattern = re.escape(self._names[f"past_{part}_names"]).replace("%d", r"(\d+)")
                if match := re.fullmatch(pattern, name):
                    layer = "".join(match.groups())
                    pairs[name] = self._names[f"present_{part}_names"].replace("%d", layer)
        return pairs

    @cached_property
    def _appends(self) -> bool:
        nodes = self._model.proto.graph.node
        grouped = {name for n in nodes if n.op_type == "GroupQueryAttention" for name in n.input}
        return not grouped.issuperset(self._caches)

    def _applied(self, rows: Sequence[Value], pasts: Sequence[Value]) -> list[Value]:
        """The logits and then the presents, for the ids, the mask and the positions in `rows`."""
        names, program = self._names, self._program
        values = dict(zip(self._caches, pasts))
        for role, value in zip(("input_ids", "attention_mask", "position_ids"), rows):
            if port := program.ports.get(names[role]):
                values[port.name] = ops.convert(
                    ops.reshape(value, (1, value.size)), port.type.dtype
                )
        arguments = [values[name] for name in program.param_names]
        results = program.graph([x.type for x in arguments]).main.inline(*arguments)
        outputs = dict(zip((port.name for port in program.outputs), results))
        return [outputs[name] for name in (names["logits"], *self._caches.values())]

    @cached_property
    def _first_tokens(self) -> list[Value]:
        tokens = ops.full((1, 2), 1, I32)
        pasts = [ops.Undefined(_empty(self._program.ports[name])) for name in self._caches]
        return self._applied([tokens] * 3, pasts)

    def _probe(self) -> tuple[Any, ...]:
        """Exports leave even the head size dynamic, so the shapes are those of two first tokens."""
        self._check_interface()
        logits, *presents = self._first_tokens
        if logits.rank not in (2, 3) or any(x.shape[::2] != (1, 2) for x in presents):
            raise self._unknown(f"for 2 tokens it gives {logits.type} and {presents[0].type}")
        caches = encode_types(x.type.with_shape((*x.shape[:2], 1, x.shape[3])) for x in presents)
        return logits.shape[-1], self._table_rows(), caches, logits.shape[-2] == 1

    def _table_rows(self) -> int | None:
        tables = (
            node.input[_COSINES[node.op_type] if node.domain else 1]
            for node in self._model.proto.graph.node
            if len(node.input) > _COSINES.get(node.op_type, len(node.input))
        )
        known = self._model.initializers
        return min((known[name].dims[0] for name in tables if name in known), default=None)

    def _check_interface(self) -> None:
        names, program = self._names, self._program
        needed = [names["input_ids"], names["attention_mask"]]
        if missing := [name for name in needed if name not in program.param_names]:
            raise self._unknown(f"it has no input {missing[0]!r}")
        if not self._caches:
            raise self._unknown(f"it has no cache inputs like {names['past_key_names']!r}")
        if others := set(program.param_names) - {*needed, names["position_ids"], *self._caches}:
            raise self._unknown(f"it takes {', '.join(map(repr, sorted(others)))} too")
        outputs = {port.name for port in program.outputs}
        if missing := [x for x in (names["logits"], *self._caches.values()) if x not in outputs]:
            raise self._unknown(f"it has no output {missing[0]!r}")
        if odd := [name for name in self._caches if program.ports[name].type.rank != 4]:
            raise self._unknown(f"{odd[0]!r} is not [batch, heads, positions, channels]")
        if any(node.op_type == "If" for node in self._model.proto.graph.node):
            raise self._unknown("it has an If, which would see the cache's capacity as its length")

    def _unknown(self, problem: str) -> UnsupportedError:
        return UnsupportedError(
            f"{self._model.file}: unknown architecture, not a decoder with a cache: {problem}"
        )


def _empty(past: Port) -> TensorType:
    _, heads, _, channels = (n if isinstance(n, int) else 1 for n in past.dims or ())
    return past.type.with_shape((1, heads, 0, channels))
