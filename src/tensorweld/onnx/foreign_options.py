"""The weights that were added to ONNX Runtime's own `SessionOptions` and `RunOptions`.

Those keep them in C++ and give none back. So they are put to a session of ONNX Runtime's on a
probe: a graph with no node, whose outputs are placeholders under the names of the initializers.
"""

from __future__ import annotations

import contextlib
import tempfile
import threading
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import onnxruntime
from google.protobuf.message import DecodeError
from onnx import GraphProto, ModelProto, TensorProto, helper
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument

from tensorweld.errors import UnsupportedError
from tensorweld.frontends.onnx.contents import Contents
from tensorweld.ir.types import Array
from tensorweld.onnx.binding import view_of
from tensorweld.onnx.foreign_binding import foreign_session, serialized
from tensorweld.runtime.once import once

_PLACEHOLDER = [0, 3, 0, 7]
"""An empty shape that no model has."""
_INERT = {
    "optimized_model_filepath": "",
    "enable_profiling": False,
    "log_severity_level": 4,
    "intra_op_num_threads": 1,
    "graph_optimization_level": onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL,
}
"""With these, a probe writes no file and no log, and starts no thread."""
_LOCK = threading.Lock()


class _RejectedError(Exception):
    pass


def added_initializers(options: Any, contents: Contents) -> dict[str, Array]:
    try:
        declared = {
            x.name: x for x in _initializers(ModelProto.FromString(contents.messages).graph)
        }
    except DecodeError:
        return {}  # Reading the model says what is wrong with it.
    external = [x for x in declared.values() if x.data_location == TensorProto.EXTERNAL]
    with _LOCK, _inert(options), tempfile.TemporaryDirectory() as folder:
        # If any external tensor or file was added, the first probe lacks it and is rejected.
        Path(folder, "sentinel").write_bytes(b"\0")
        for tensors in [_sentinel()], external:
            try:
                return _probe(options, declared, tensors, Path(folder, "probe.onnx"))
            except _RejectedError as error:
                cause = str(error)
    raise UnsupportedError(
        f"{contents.file}: the initializers in ONNX Runtime's SessionOptions cannot be read back "
        "unless the external ones are exactly those of the model. Add them to a "
        f"tensorweld.onnx.SessionOptions instead. ONNX Runtime says: {cause}"
    )


def check_no_adapter(run_options: Any) -> None:
    """An active adapter's parameters are fed as inputs, and this probe has none."""
    try:
        _empty_session().run(None, {}, run_options)
    except InvalidArgument as error:
        if "input name" in str(error).lower():
            raise UnsupportedError(
                "the RunOptions have an active LoRA adapter, which cannot be read back: "
                "pass its parameters to `run` among the inputs"
            ) from None
    except Fail:
        pass  # `terminate` is set.


@once
def _empty_session() -> Any:
    options = onnxruntime.SessionOptions()
    with _inert(options):
        return foreign_session(_model([_placeholder("nothing")]), options)


def _placeholder(name: str) -> TensorProto:
    return TensorProto(name=name, data_type=TensorProto.FLOAT, dims=_PLACEHOLDER)


def _model(tensors: Sequence[TensorProto]) -> bytes:
    outputs = [helper.make_tensor_value_info(x.name, x.data_type, None) for x in tensors]
    return serialized(helper.make_graph([], "probe", [], outputs, tensors))


def _initializers(graph: GraphProto) -> Iterator[TensorProto]:
    yield from graph.initializer
    yield from (sparse.values for sparse in graph.sparse_initializer)
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _initializers(attribute.g)


def _sentinel() -> TensorProto:
    tensor = TensorProto(name="sentinel of a probe", data_type=TensorProto.UINT8, dims=[1])
    tensor.data_location = TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value="sentinel")
    return tensor


@contextlib.contextmanager
def _inert(options: Any) -> Iterator[None]:
    """The options cannot be copied, so they are changed and then restored."""
    before = {name: getattr(options, name) for name in _INERT}
    try:
        for name, value in _INERT.items():
            setattr(options, name, value)
        yield
    finally:
        for name, value in before.items():
            setattr(options, name, value)


def _probe(
    options: Any, names: Iterable[str], external: Iterable[TensorProto], path: Path
) -> dict[str, Array]:
    tensors = {name: _placeholder(name) for name in names}
    asked = list(tensors)
    tensors |= {tensor.name: tensor for tensor in external}
    path.write_bytes(_model([*tensors.values()]))
    try:
        values = foreign_session(str(path), options).run_with_ort_values(asked, {})
    except Exception as error:  # ONNX Runtime's exceptions have no base class of their own.
        raise _RejectedError(error) from None
    found = zip(asked, values)
    return {name: view_of(x).copy() for name, x in found if x.shape() != _PLACEHOLDER}
