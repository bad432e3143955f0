"""An FX graph whose operators are all known, from which graphs are made."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from tensorweld.errors import ArgumentError
from tensorweld.frontends.declared import DYNAMIC
from tensorweld.frontends.dynamic.context import ImportContext, import_dynamic
from tensorweld.frontends.protocol import Guards, Imported, SoleGraph, TensorProgram
from tensorweld.frontends.torch.importer import Importer, check_supported, needed_nodes
from tensorweld.frontends.torch.tensors import element_type, is_symbolic
from tensorweld.ir import ops
from tensorweld.ir.gc import gc_paused
from tensorweld.ir.module import Destination
from tensorweld.ir.node import Value
from tensorweld.ir.types import BOOL, F64, I64, U64, Shape, TensorType, scalar_type


class Port(NamedTuple):
    """A node as a dense array, whose axes are these axes of the node's tensor."""

    node: Any
    order: Shape

    @staticmethod
    def of(node: Any) -> Port:
        return Port(node, tuple(range(getattr(node.meta["val"], "ndim", 0))))

    @property
    def inverse(self) -> Shape:
        return tuple(map(self.order.index, range(len(self.order))))

    @property
    def extents(self) -> list[Any]:
        return [self.node.meta["val"].shape[axis] for axis in self.order]

    @property
    def type(self) -> TensorType:
        example = self.node.meta["val"]
        if isinstance(example, torch.Tensor):
            shape = tuple(DYNAMIC if is_symbolic(n) else int(n) for n in self.extents)
            return TensorType(shape, element_type(example.dtype))
        is_bool = isinstance(example, bool | torch.SymBool)
        return scalar_type(
            BOOL if is_bool else I64 if isinstance(example, int | torch.SymInt) else F64
        )


class AtenProgram(TensorProgram):
    is_mlir = False

    def __init__(
        self,
        module: Any,
        file: str,
        inputs: Sequence[Port],
        outputs: Sequence[Port],
        constants: Mapping[Port, Value],
        *,
        destinations: Sequence[Destination] = (),
        takes_seed: bool = False,
        ranges: Mapping[Any, tuple[int, int]] | None = None,
    ) -> None:
        """A seed is one more parameter. `ranges` has the least and the greatest of some symbols."""
        self._fx, self._inputs, self._outputs, self._constants = module, inputs, outputs, constants
        self._destinations, self._takes_seed, self._ranges = destinations, takes_seed, ranges or {}
        self._nodes = needed_nodes(module, (port.node for port in outputs))
        check_supported(module, self._nodes)
        self.module = SoleGraph(file, len(self._nodes))
        self.param_names = *(port.node.name for port in inputs), *["seed"] * takes_seed
        self.param_types = *(port.type for port in inputs), *[scalar_type(U64)] * takes_seed

    def __str__(self) -> str:
        return str(self._fx.print_readable(print_output=False))

    def dim_name(self, at: int, axis: int) -> str:
        return str(self._inputs[at].extents[axis])

    @gc_paused()
    def _import(self, types: Sequence[TensorType], guards: Guards | None) -> Imported:
        def build(context: ImportContext) -> Imported:
            params = context.parameters(types, self.dim_name)
            importer = Importer(context, params[-1] if self._takes_seed else ops.Seed().word(False))
            context.live = importer.live
            given = [*zip(self._inputs, params), *self._constants.items()]
            for port, value in sorted(given, key=lambda pair: not pair[0].order):  # Shapes first.
                importer.take(port.node, ops.transpose(value, port.inverse))
            self._check_sizes(importer, params)
            importer.run(self._fx, self._nodes)
            results = [ops.transpose(importer.value(x.node), x.order) for x in self._outputs]
            if importer.checks:
                first, *others = results or [ops.scalar(True, BOOL)]
                results = [importer.checked(first), *others]
            return context.finish(results, destinations=tuple(self._destinations))

        return import_dynamic(guards, build)

    def _check_sizes(self, importer: Importer, params: Sequence[Value]) -> None:
        for at, (port, param) in enumerate(zip(self._inputs, params)):
            for axis, (number, size) in enumerate(zip(port.extents, param.shape)):
                if is_symbolic(number):
                    place = f"axis {axis} of {self.describe_param(at)}"
                    importer.symbols.require(number, size, place)
                    low, high = self._ranges.get(number.node.expr, (0, None))
                    if size < low or (high is not None and size > high):
                        raise ArgumentError(
                            f"{place} must be from {low} to {high}, not {int(size)}"
                        )
