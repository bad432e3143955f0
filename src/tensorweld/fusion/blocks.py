"""Turns a legalized graph into steps, with one kernel for each stage."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, cast

from tensorweld.fusion.carry_layouts import Layouts, is_same_layout
from tensorweld.fusion.elements import Element, LoopLevel, Need, length_bound
from tensorweld.fusion.functions import inline_functions
from tensorweld.fusion.inlining import Inliner, is_step
from tensorweld.fusion.normalize import normalize
from tensorweld.fusion.prepare import prepare, use_counts
from tensorweld.fusion.roots import ElementalEmitter, Storage
from tensorweld.fusion.updates import beneath_aliases, changes_nothing, is_alias
from tensorweld.fusion.winograd import by_winograd
from tensorweld.fusion.words import in_words
from tensorweld.ir import ops, remarks
from tensorweld.ir.index import Coordinates, Index, axes_in, counter, flatten, fresh_name, unflatten
from tensorweld.ir.kernel import Stage
from tensorweld.ir.machine import Machine
from tensorweld.ir.node import Node, Result, Value
from tensorweld.ir.numerics import Numerics
from tensorweld.ir.progress import enter_phase
from tensorweld.ir.records import replace
from tensorweld.ir.region import Region
from tensorweld.ir.scalars import Tensor, load
from tensorweld.ir.steps import (
    Allocate,
    Block,
    Branch,
    Call,
    Demand,
    Invocation,
    Kernel,
    Loop,
    Program,
    Step,
    Tensors,
)
from tensorweld.ir.types import Shape, row_major_strides
from tensorweld.ir.walk import topological

_FREE = ops.Splat | ops.Iota | ops.Undefined
"""These are never loaded, and each step that changes one in place gets its own."""


def to_steps(
    main: Region, numerics: Numerics, machine: Machine, writable: Collection[int] = ()
) -> Program:
    """`writable` has the positions of the parameters that may be overwritten."""
    enter_phase("fusing")
    params = tuple(Tensor(param.shape, param.dtype) for param in main.params)
    builder = _BlockBuilder(numerics, machine, {}, Layouts())
    program = Program(params, builder.build(main, params, writable))
    # Demand passes from layer to layer, so `bound_loops` must see them all in one block.
    is_dynamic = any(isinstance(node, ops.Prefix) for node in main.all_nodes())
    return inline_functions(program) if is_dynamic else program


def _new_tensors(node: Node) -> Tensors:
    return tuple(Tensor(type_.shape, type_.dtype, node.location) for type_ in node.types)


def _needed(steps: Sequence[Step], results: Tensors) -> tuple[Step, ...]:
    """A stored value goes unread if index ranges turn out to decide its consumer's select."""
    read, kept = set(results), []
    for step in reversed(steps):
        if not isinstance(step, Kernel) or not read.isdisjoint(step.writes):
            read.update(step.reads)
            kept.append(step)
    return tuple(reversed(kept))


class _BlockBuilder:
    def __init__(
        self, numerics: Numerics, machine: Machine, constants: dict[Node, Tensor], layouts: Layouts
    ) -> None:
        self._layouts = layouts
        self._layouts_in: dict[Node, Layouts] = {}
        self._numerics, self._machine, self._constants = numerics, machine, constants
        self._steps: list[Step] = []
        self._storage: dict[Node, Storage] = {}
        self._outputs: dict[Node, Tensors] = {}
        self._elements: dict[tuple[Node, Coordinates], Any] = {}
        self._offsets: dict[tuple[Shape, Coordinates], Index] = {}
        self._demands: list[Demand] = []
        self._needed_whole: set[Tensor] = set()
        self._functions: dict[object, Program] = {}

    def build(
        self,
        region: Region,
        arguments: Sequence[Tensor],
        writable: Collection[int],
        carries: int = 0,
    ) -> Block:
        region = by_winograd(region, self._numerics, self._machine)
        region = in_words(region, self._numerics, self._machine)
        region = prepare(region, self._numerics, self._machine.thresholds, carries)
        used_once = {node for node, count in use_counts(region).items() if count == 1}
        self._emitter = ElementalEmitter(self._numerics, used_once)
        inliner = Inliner(
            region,
            self._emitter,
            {region.params[n] for n in writable},
            self._machine,
            self._layouts,
        )
        self._read_only = {x for n, x in enumerate(arguments) if n not in writable}
        for param, tensor in zip(region.params, arguments):
            self._bind(param, tensor, self._layouts)
        for node in region.nodes:
            if isinstance(node, _FREE) or node in self._storage:
                continue
            if node in inliner.storage:
                self._compute(node, inliner.storage[node], inliner.bases.get(node, ()))
            elif isinstance(node, ops.Constant | ops.Weight):
                fresh = Tensor(node.shape, node.dtype, node.location, node.literal.array)
                fresh.name = node.name if type(node) is ops.Weight else None
                fresh.is_outlined = isinstance(node, ops.Outlined)
                self._bind(node, self._constants.setdefault(node, fresh), Layouts())
            elif isinstance(node, ops.Invoke):
                self._layouts_in[node], self._outputs[node] = Layouts(), self._invoke(node)
            elif is_step(node):
                is_nested = isinstance(node, ops.While | ops.Case | ops.Barrier)
                self._layouts_in[node] = inside = (
                    self._layouts.inside(node) if is_nested else Layouts()
                )
                operands = tuple(self._passed(x, inside) for x in node.inputs)
                self._outputs[node] = self._run(node, operands)
            elif isinstance(node, Result) and node.op in self._outputs:
                self._bind(node, self._outputs[node.op][node.index], self._layouts_in[node.op])
        results = tuple(self._passed(x, self._layouts) for x in region.results)
        self._steps += (x for x in self._demands if x.tensor not in self._needed_whole)
        return Block(_needed(self._steps, results), results)

    def _bind(self, value: Value, tensor: Tensor, layouts: Layouts) -> None:
        self._storage[value] = Storage((tensor,), layouts.strides(value.shape))

    def _whole(self, value: Value, strides: Shape) -> Tensor:
        """It is copied if it is stored with other strides."""
        if not value.size:
            return Tensor(value.shape, value.dtype)
        source = beneath_aliases(value)
        if isinstance(source, _FREE):
            is_alike = source.shape == value.shape
            fresh = Storage(
                _new_tensors(source), strides if is_alike else row_major_strides(source.shape)
            )
            self._compute(source, fresh, ())
        is_of_op = isinstance(source, Result) and source not in self._storage
        storage = self._storage[source.operands[0] if is_of_op else source]
        tensor = storage.tensors[cast(Result, source).index if is_of_op else 0]
        if is_same_layout(source.shape, storage.strides, value.shape, strides):
            return tensor
        at = tuple(counter(fresh_name(), n) for n in value.shape)
        element = load(tensor, storage.offset(unflatten(flatten(at, value.shape), source.shape)))
        copy = Storage(_new_tensors(value), strides)
        order = sorted(range(value.rank), key=lambda axis: -strides[axis])
        stage = Stage(
            axes_in(at[axis] for axis in order), copy.writes(at, element), location=value.location
        )
        self._steps += [Kernel((part,)) for part in normalize(stage)]
        return copy.tensors[0]

    def _passed(self, value: Value, layouts: Layouts) -> Tensor:
        """The tensor for a result, or for an operand of a loop, a branch or a call."""
        tensor = self._whole(value, layouts.strides(value.shape))
        while isinstance(value, ops.Reshape):
            value = value.x
        at, bounds = tuple(counter(fresh_name(), n) for n in value.shape), []
        while value.size and is_alias(value) and isinstance(value, ops.Prefix):
            bounds.append(self._drive(length_bound(value, at, LoopLevel(value, ()))))
            value = value.x
        if bounds:
            self._demands.append(Demand(tensor, flatten(at, value.shape), tuple(bounds)))
        else:
            self._needed_whole.add(tensor)
        return tensor

    def _compute(self, node: Node, storage: Storage, bases: Sequence[Value]) -> None:
        if bases and changes_nothing(node):
            storage = replace(
                storage, tensors=tuple(self._whole(x, storage.strides) for x in bases)
            )
        elif isinstance(node, ops.Undefined):
            self._steps.append(Allocate(storage.tensors))
        else:
            for tensor, base in zip(storage.tensors, bases):
                tensor.base = self._whole(base, storage.strides)
            origins = (
                tuple(topological([node], self._storage)) if remarks.active_remarks.get() else ()
            )
            for stage in self._drive(self._emitter.stages(node, storage, bool(bases))):
                parts = normalize(replace(stage, location=node.location, origins=origins))
                self._steps += [Kernel((part,)) for part in parts]
        self._storage[node] = storage

    def _drive(self, generator: Element) -> Any:
        """Run a generator, and those of all that is inlined into it, without recursing."""
        stack: list[tuple[Element, Any]] = [(generator, None)]
        sent = None
        while stack:
            try:
                need: Need = stack[-1][0].send(sent)
            except StopIteration as finished:
                sent, key = finished.value, stack.pop()[1]
                if key:
                    self._elements[key] = sent
                continue
            node, at, level = need
            if (storage := self._storage.get(node)) and not isinstance(node, _FREE):
                if (offset := self._offsets.get(key := (storage.strides, at))) is None:
                    offset = self._offsets[key] = storage.offset(at)
                loads = [load(tensor, offset) for tensor in storage.tensors]
                sent = loads[0] if isinstance(node, Value) else loads
            elif (sent := self._elements.get((node, at))) is None:
                stack.append((self._emitter.element(node, at, level), (node, at)))
        return sent

    def _nested(
        self, op: Node, region: Region, arguments: Sequence[Tensor], carries: int = 0
    ) -> Block:
        builder = _BlockBuilder(
            self._numerics, self._machine, self._constants, self._layouts_in[op]
        )
        return builder.build(region, arguments, range(carries), carries)

    def _invoke(self, call: ops.Invoke) -> Tensors:
        arguments = tuple(self._whole(x, row_major_strides(x.shape)) for x in call.xs)
        step = Invocation(self._function(call, arguments), arguments, _new_tensors(call))
        self._steps.append(step)
        return step.outputs

    def _function(self, call: ops.Invoke, arguments: Tensors) -> Program:
        """Calls share one if their arguments are alike in being constant, and writable."""
        constant = tuple(x.contents is not None for x in arguments)
        updates = any(isinstance(x, ops.DynamicUpdateSlice) for x in call.body.nodes)
        writable = tuple(n for n, x in enumerate(arguments) if updates and x not in self._read_only)
        if (key := (call.body, constant, writable)) not in self._functions:
            params = tuple(
                Tensor(x.shape, x.dtype, x.location, given.contents, is_outlined=True)
                for x, given in zip(call.xs, arguments)
            )
            builder = _BlockBuilder(self._numerics, self._machine, self._constants, Layouts())
            self._functions[key] = Program(params, builder.build(call.body, params, writable))
        return self._functions[key]

    def _run(self, op: Node, operands: Tensors) -> Tensors:
        outputs = _new_tensors(op)
        match op:
            case ops.Barrier():
                return operands
            case ops.While():
                inits, carried = operands[: len(outputs)], _new_tensors(op)
                given = carried + operands[len(inits) :]
                test, body = (self._nested(op, r, given, len(inits)) for r in op.regions)
                self._steps.append(Loop(inits, carried, outputs, test, body, op))
            case ops.Case():
                arms = tuple(self._nested(op, branch, operands[1:]) for branch in op.branches)
                self._steps.append(Branch(operands[0], arms, outputs))
            case ops.Routine():
                for output, operand in zip(outputs[: op.updated], operands):
                    output.base = operand
                given = outputs[: op.updated] + operands[op.updated :]
                self._steps.append(Call(op, given + outputs, outputs))
            case ops.HostCall():
                self._steps.append(Call(op, operands + outputs, outputs))
            case _:
                assert isinstance(op, ops.ForeignCall | ops.SortKeys | ops.FftColumns), op
                arguments = list(operands)
                changed = op.written if isinstance(op, ops.ForeignCall) else range(len(operands))
                for position, output in zip(changed, outputs):
                    output.base, arguments[position] = operands[position], output
                self._steps.append(Call(op, tuple(arguments), outputs))
        return outputs
