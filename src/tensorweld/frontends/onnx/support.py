"""Which nodes can be compiled, as far as that shows without their inputs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from graphlib import CycleError, TopologicalSorter

from onnx import defs

from tensorweld.errors import ParseError, UnsupportedError
from tensorweld.frontends.onnx import schemas, table
from tensorweld.frontends.onnx.functions import has_body
from tensorweld.frontends.onnx.model import Model
from tensorweld.frontends.onnx.syntax import Body, FunctionKey, Node, opsets_of


def unsupported_error(problems: Iterable[str]) -> UnsupportedError:
    """One error for everything that is unsupported."""
    found = list(dict.fromkeys(problems))
    if len(found) == 1:
        return UnsupportedError(found[0])
    listed = "".join(f"\n  {problem}" for problem in found)
    return UnsupportedError(f"{len(found)} parts of the model are not supported:{listed}")


def unsupported_nodes(model: Model, main: Body) -> Iterator[str]:
    """Those of the main graph, of the graphs in it and of the functions that it calls."""
    bodies: dict[FunctionKey | None, Body] = {None: main}
    pending: list[tuple[FunctionKey | None, dict[str, int]]] = [(None, model.opsets)]
    calls: dict[FunctionKey | None, list[FunctionKey]] = {}
    while pending:
        caller, opsets = pending.pop()
        for node in bodies[caller].walk():
            key = node.function
            if key in model.functions and not is_standard(node, opsets):
                calls.setdefault(caller, []).append(key)
                if key not in bodies:
                    bodies[key] = Body(model.functions[key])
                    pending.append((key, opsets | opsets_of(model.functions[key])))
            elif problem := unsupported_reason(node, opsets):
                yield f"{node}: {problem}"
            else:
                _check_against_schema(node, opsets)
    try:
        TopologicalSorter(calls).prepare()
    except CycleError as error:
        cycle = " calls ".join(name for _, name, _ in reversed(error.args[1]))
        yield f"recursion is not supported: {cycle}"


def is_standard(node: Node, opsets: Mapping[str, int]) -> bool:
    """A model's own function takes the place of any op but a standard one."""
    return not node.domain and schemas.schema_for("", node.op_type, opsets.get("", 1)) is not None


def unsupported_reason(node: Node, opsets: Mapping[str, int]) -> str | None:
    opset = opsets.get(node.domain, 1)
    schema = schemas.schema_for(node.domain, node.op_type, opset)
    if not node.domain and opset > defs.onnx_opset_version():
        return (
            f"opset {opset} is newer than the onnx package, which has {defs.onnx_opset_version()}"
        )
    if not node.domain and opset < schemas.OLDEST_OPSET:
        oldest = schemas.schema_for("", node.op_type, schemas.OLDEST_OPSET)
        if not schema or not oldest or schema.since_version != oldest.since_version:
            return f"opset {opset} is older than {schemas.OLDEST_OPSET}; use onnx.version_converter"
    if not schema and defs.has(node.op_type, node.domain):
        return f"opset {opset} has no such op"
    if table.handler_for(node.domain, node.op_type, opset) or has_body(schema):
        return None
    return "the op is not supported"


def _check_against_schema(node: Node, opsets: Mapping[str, int]) -> None:
    """An attribute that the op does not have would be ignored, and the result not be as meant."""
    opset = opsets.get(node.domain, 1)
    if (schema := schemas.schema_for(node.domain, node.op_type, opset)) is None:
        return
    described = schemas.attributes_of(schema)
    for name, attribute in node.attributes.items():
        if name not in described and not name.startswith("__"):
            raise ParseError(f"{node}: in opset {opset} the op has no attribute {name!r}")
        if name in described and attribute.type not in (0, int(described[name].type)):
            raise ParseError(f"{node}: the attribute {name!r} must be {described[name].type.name}")
    if len(node.inputs) > schema.max_input or len(node.outputs) > schema.max_output:
        raise ParseError(f"{node}: in opset {opset} the op has fewer inputs or outputs")
