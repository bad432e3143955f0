"""What `torch.export` gives, as a program."""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torch.export.graph_signature import InputKind, OutputKind

from tensorweld.errors import UnsupportedError
from tensorweld.frontends.torch.decompositions import decompositions
from tensorweld.frontends.torch.program import AtenProgram, Port
from tensorweld.frontends.torch.table import handler_for
from tensorweld.frontends.torch.tensors import copied
from tensorweld.ir import dims, ops


def from_exported(exported: Any, file: str) -> AtenProgram:
    """Buffers that it mutates follow the user's inputs, and all mutated values its outputs."""
    table = torch.export.default_decompositions().materialize()
    composites = {
        op: rule for op, rule in table.items() if not handler_for(op) or op._can_decompose()
    }
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # about its own code
        exported = exported.run_decompositions(composites | decompositions())
    module, signature = exported.graph_module, exported.graph_signature
    specs = list(zip(signature.output_specs, module.graph.output_node().args[0]))
    is_users = [spec.kind is OutputKind.USER_OUTPUT for spec, _ in specs]
    ordered = [x for wanted in (True, False) for x, own in zip(specs, is_users) if own is wanted]
    outputs = [Port.of(node) for _, node in ordered if isinstance(node, torch.fx.Node)]
    mutated = {spec.target for spec, _ in specs}
    inputs, state, constants = [], [], {}
    tensors = exported.state_dict | exported.constants
    for spec, node in zip(signature.input_specs, module.graph.find_nodes(op="placeholder")):
        if spec.kind in (InputKind.CUSTOM_OBJ, InputKind.TOKEN):
            raise UnsupportedError(f"{file}: {node.name} is an opaque object or an effect")
        if spec.kind is InputKind.USER_INPUT:
            inputs += [Port.of(node)] * (type(spec.arg).__name__ != "ConstantArgument")
        elif spec.target in mutated:
            state.append(Port.of(node))
        else:
            constants[Port.of(node)] = ops.weight(spec.target, copied(tensors[spec.target]))
    # PyTorch traces as if no size were 0 or 1, but lets them pass.
    ranges = {
        symbol: (int(x.lower) if x.lower > 2 else 0, int(min(x.upper, dims.MOST)))
        for symbol, x in exported.range_constraints.items()
        if x.is_int
    }
    return AtenProgram(module, file, inputs + state, outputs, constants, ranges=ranges)
