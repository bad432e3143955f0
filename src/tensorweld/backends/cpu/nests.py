"""Loop nests to LLVM IR. Each expression is emitted once, in the outermost loop that it can be."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import field
from typing import Any, TypeGuard

from tensorweld import maths
from tensorweld.backends.cpu import access, safepoints
from tensorweld.backends.cpu.access import constant_lanes, split_offset
from tensorweld.backends.cpu.builder import (
    WIDE_VECTORS,
    FunctionBuilder,
    Register,
    element_type,
    from_bits,
    joined,
    literal,
    memory_type,
    vector_type,
)
from tensorweld.backends.cpu.costly_arms import Arms, costly_arms
from tensorweld.backends.cpu.indices import emit_index
from tensorweld.backends.cpu.interleaved import find_interleave_groups, load_group, store_group
from tensorweld.backends.cpu.masks import folded_mask, mask_of
from tensorweld.backends.cpu.primitives import emit_primitive, reciprocal_for
from tensorweld.backends.cpu.slow_paths import emit_slow_path
from tensorweld.backends.cpu.word_dots import emit_word_dot, has_instruction
from tensorweld.dataclass import dataclass
from tensorweld.ir import ops
from tensorweld.ir.index import Affine, Axis, Clip, Index, Within
from tensorweld.ir.loops import (
    Call,
    Element,
    Fence,
    For,
    If,
    Microkernel,
    Prefetch,
    Quotient,
    Read,
    Remainder,
    Scope,
    Statement,
    Store,
    Subvector,
    Tasks,
    lanes,
    padded,
    width_of,
)
from tensorweld.ir.machine import LARGEST_LOCAL
from tensorweld.ir.node import Node, Value
from tensorweld.ir.scalars import Load, Tensor, Variable, first_load
from tensorweld.ir.types import F16, I8, I16, U8, U16, U32
from tensorweld.ir.walk import on_demand, topological
from tensorweld.memory.buffers import SMALL

_FEW_TRIPS, _MANY_TRIPS = 8, 1024
_WORTH_A_CALL, _EXPANDED, _EXPANDED_IF_COLD = 12, 1000, 100
"""In instructions: of one elementary function, and of all those in a loop's body."""
_LARGEST_OWN_SLOT = 4096
_LABEL, _LONGEST_CHAIN = "@llvm.codeview.annotation", 7


@dataclass
class _Level:
    lines: list[str]
    floor: int
    """The outermost level that anything inside this one may be hoisted to."""
    known: list[Any] = field(default_factory=list)


def _width(node: Node) -> int:
    return padded(width_of(node))


def _as_one_load(node: Node) -> Load | None:
    """For words whose parts are adjacent in memory, and that lie whole words apart."""
    if not isinstance(node, ops.Word) or not (load := first_load(node)):
        return None
    offsets, count = constant_lanes(split_offset(load.offset)[1]) or [], len(node.parts)
    are_whole = offsets and not any((offset - offsets[0]) % count for offset in offsets)
    widens = load.dtype in (I8, U8) and node.parts[0].dtype is I16
    return load if are_whole and (load is node.parts[0] or widens) else None


class NestEmitter:
    def __init__(self, out: FunctionBuilder, pointer: Callable[[Tensor], Register]) -> None:
        self._out, self._outer_pointer = out, pointer
        self.is_cold = False
        """Whether the code runs once in a call of the program."""
        self._called: set[Node] = set()
        """Elementary functions that are not expanded in line."""
        self._arms: dict[Node, Arms] = {}
        self._chains: dict[Node, int] = {}
        """The most dependent ops that lead to each node, since the last label."""
        self._is_slot_taken = False
        self._levels, self._bounded_depth = [_Level(out.lines, 0)], 0
        self._values: dict[Any, tuple[Register, int]] = {}
        """The register and level of each node, splat (node, width), tensor and address."""

    def run_tasks(self, tasks: Tasks, begin: Register, end: Register) -> None:
        if isinstance(tasks.task, Axis):
            self._define(tasks.first, begin)
            self.loop(For(tasks.task, tasks.body), begin, end)
        else:
            self.run(tasks.body)

    def evaluate(self, scalar: Value) -> Register:
        return self._value(scalar)

    def run(self, statements: Sequence[Statement]) -> None:
        out = self._out
        for statement in statements:
            match statement:
                case Store(elements):
                    self._store(elements)
                case Read(variable, tensor, offset):
                    for needed in self._needs(Load(tensor, offset)):
                        self._value(needed)
                    self._define(variable, self._load(tensor, offset))
                case If(condition, body):
                    inside, after = out.fresh("b"), out.fresh("b")
                    test = self._value(condition)
                    with self._level():
                        out.branch(test, inside, after, then=inside)
                        self._assume(condition)
                        self.run(body)
                        out.begin_block(after)
                case Scope(body, tensors):
                    was_taken = self._is_slot_taken
                    with self._level(is_floor=True):
                        for tensor in tensors:
                            self._define(tensor, self._local(tensor))
                        self.run(body)
                    self._is_slot_taken = was_taken
                case Prefetch(tensor, offset, level):
                    self._prefetch(tensor, offset, level)
                case Fence(values):
                    for value in values:
                        self._value(value)
                    out.add('fence syncscope("singlethread") acquire')
                case Call():
                    self._call(statement)
                case For(axis, _, _, None):
                    self.loop(statement, literal("i64", 0), literal("i64", axis.extent))
                case For(_, _, _, Index() as trips) if trips.lo > 0:
                    self.loop(statement, literal("i64", 0), self._value(trips))
                case For(_, _, _, Index() as trips):
                    self._loop_unless_empty(statement, self._value(trips))

    def _assume(self, condition: Value) -> None:
        """An index that its guard has tested needs no clipping, which LLVM does not see."""
        if isinstance(condition, ops.And):
            self._assume(condition.x)
            self._assume(condition.y)
        elif isinstance(condition, Within) and condition.x in self._values:
            clipped = Clip(condition.x, condition.low, condition.high)
            if clipped not in self._values:
                self._define(clipped, self._values[condition.x][0])

    def _local(self, tensor: Tensor) -> Register:
        if _LARGEST_OWN_SLOT < tensor.nbytes <= LARGEST_LOCAL and not self._is_slot_taken:
            self._is_slot_taken = True
            return self._out.large_local
        return self._out.alloca(f"[{tensor.nbytes} x i8]", 64)

    def _address(self, tensor: Tensor, offset: Index) -> Register:
        shared, rest = split_offset(offset)
        first = self._memory(tensor, shared).first
        return self._out.address(first, memory_type(tensor.dtype), rest.lo) if rest.lo else first

    def _call(self, call: Call) -> None:
        out, callee = self._out, call.callee
        arguments = [*(self._address(*x) for x in call.pointers), *map(self._value, call.sizes)]
        work = out.extra_work + call.work
        if out.instrumenter:  # it must see which tensor each pointer is into
            self._run_with(callee, arguments)
        else:
            if callee not in out.module.microkernels:
                own = FunctionBuilder(out.module)
                params = [Register(x.element, 1, own.fresh()) for x in arguments]
                NestEmitter(own, self._outer_pointer)._run_with(callee, params)
                own.add("ret void")
                name = own.define("void", params, f"noinline nounwind {WIDE_VECTORS}")
                out.module.microkernels[callee] = name
            out.add(f"call void {out.use(out.module.microkernels[callee])}({joined(arguments)})")
        out.extra_work = work

    def _run_with(self, callee: Microkernel, arguments: Sequence[Register]) -> None:
        with self._level(is_floor=True):
            for param, argument in zip((*callee.pointers, *callee.sizes), arguments, strict=True):
                NestEmitter._define(self, param, argument)
            self.run(callee.body)

    def _prefetch(self, tensor: Tensor, offset: Index, level: int) -> None:
        address = self._address(tensor, offset)
        to_read_data = [literal("i32", n) for n in (0, 4 - level, 1)]
        self._out.call("void", 1, "llvm.prefetch.p0", [address, *to_read_data])

    def _loop_unless_empty(self, loop: For, trips: Register) -> None:
        out = self._out
        inits = [self._operand(carry.init, _width(carry.inside)) for carry in loop.carries]
        before, inside, ended, after = (out.fresh("b") for _ in range(4))
        with self._level():
            out.begin_block(before)
            out.branch(out.binary("icmp eq", trips, 0), after, inside, then=inside)
            self._bounded_depth += 1
            self.loop(loop, literal("i64", 0), trips)
            self._bounded_depth -= 1
            finals = [self._value(carry.after) for carry in loop.carries]
            out.begin_block(ended)
            out.begin_block(after)
        for carry, x, y in zip(loop.carries, inits, finals):
            phi = f"phi {x.type} [{x.name}, %{before}], [{y.name}, %{ended}]"
            self._define(carry.after, out.compute(x.element, x.width, phi))

    def loop(self, loop: For, begin: Register, end: Register) -> None:
        """It makes at least one trip."""
        out = self._out
        inits = [self._operand(carry.init, _width(carry.inside)) for carry in loop.carries]
        before, head, latch, after = (out.fresh("b") for _ in range(4))
        phis = [x._replace(name=out.fresh()) for x in (begin, *inits)]
        with self._level() as level:
            start = out.work
            for symbol, phi in zip((loop.axis, *(carry.inside for carry in loop.carries)), phis):
                self._define(symbol, phi)
            self.run(loop.body)
            self._load_groups([carry.next for carry in loop.carries])
            following = [self._operand(c.next, _width(c.inside)) for c in loop.carries]
            safepoints.end_trip(out, phis[0], loop.axis.extent, out.work - start)
            out.begin_block(latch)
            number = out.binary("add nuw nsw", phis[0], 1)
            is_last = out.binary("icmp eq", number, end)
            out.lines += [
                f"br {is_last}, label %{after}, label %{head}{self._weights(loop)}",
                f"{after}:",
            ]
            level.lines[:0] = [
                f"br label %{before}",
                f"{before}:",
                f"br label %{head}",
                f"{head}:",
            ] + [
                f"{phi.name} = phi {phi.type} [{first.name}, %{before}], [{then.name}, %{latch}]"
                for phi, first, then in zip(phis, (begin, *inits), (number, *following))
            ]
        for carry, value in zip(loop.carries, following):
            self._define(carry.after, value)

    def _weights(self, loop: For) -> str:
        """Bounds keep loops from collapsing, and LLVM would give the deepest nest the registers."""
        if not self._bounded_depth:
            return ""
        trips = min(
            loop.axis.extent, _FEW_TRIPS if loop.trips and not loop.carries else _MANY_TRIPS
        )
        return f', !prof !{{!"branch_weights", i32 1, i32 {max(trips - 1, 1)}}}'

    @contextmanager
    def _level(self, is_floor: bool = False) -> Iterator[_Level]:
        outer = self._levels[-1]
        level = _Level([], len(self._levels) if is_floor else outer.floor)
        self._levels.append(level)
        self._out.lines = level.lines
        yield level
        self._levels.pop()
        for key in level.known:
            del self._values[key]
        outer.lines += level.lines
        self._out.lines = outer.lines

    def _define(self, key: Any, register: Register, depth: int | None = None) -> None:
        depth = len(self._levels) - 1 if depth is None else depth
        self._values[key] = register, depth
        self._levels[depth].known.append(key)

    def _innermost(self, needs: Sequence[Any]) -> int:
        """The level of the innermost operand, to which what needs them is hoisted."""
        depth, values = self._levels[-1].floor, self._values
        for need in needs:
            if (own := values[need][1]) > depth:
                depth = own
        return depth

    def _hoisted(
        self, key: Any, needs: Sequence[Any], make: Callable[..., Register], *arguments: Any
    ) -> Register:
        if (known := self._values.get(key)) is not None:
            return known[0]
        out, depth = self._out, self._innermost(needs)
        lines, out.lines = out.lines, self._levels[depth].lines
        self._define(key, make(*arguments), depth)
        out.lines = lines
        return self._values[key][0]

    def _value(self, root: Value) -> Register:
        if (known := self._values.get(root)) is not None:
            return known[0]
        for node, needs in on_demand(root, self._values, self._needs):
            self._hoisted(node, needs, self._emit, node, needs)
        return self._values[root][0]

    def _operand(self, node: Value, width: int) -> Register:
        x = self._value(node)
        if x.width == width:
            return x
        return self._hoisted((node, width), [node], self._out.splat, x, width)

    def _needs(self, node: Node) -> Sequence[Any]:
        if load := _as_one_load(node):
            return [split_offset(load.offset)[0]]
        if node in self._called:
            return node.operands
        if arms := self._arms.get(node):
            return [x for at, operand in enumerate(node.operands) for x in arms.get(at, [operand])]
        if reciprocal := reciprocal_for(node):
            return [*node.operands, reciprocal]
        if isinstance(node, ops.Elementwise) and not self._is_word_dot(node):
            expand = maths.expand if self.is_cold or width_of(node) > 1 else maths.expand_scalar
            expansion = expand(node, self._out.module.machine.converts_halves)
            return node.operands if expansion is node else [expansion]
        if isinstance(node, Load):
            shared, rest = split_offset(node.offset)
            return [shared] if constant_lanes(rest) else [shared, rest]
        if isinstance(node, Index) and constant_lanes(node):
            return []
        if isinstance(node, Remainder):
            return [node.x, node.divisor, Quotient(node.x, node.divisor)]
        if isinstance(node, Affine) and len(node.terms) > 1:
            # Leave the term of the innermost loop for last, so that the others can move out.
            last = max(node.terms, key=lambda term: (width_of(term), self._depth(term)))
            return [node - last * node.parts[0][last], last]
        return node.operands

    def _is_word_dot(self, node: Node) -> TypeGuard[ops.WordDot]:
        """Whether it is one that the processor does itself."""
        machine = self._out.module.machine
        return isinstance(node, ops.WordDot) and has_instruction(machine, node, _width(node))

    def _depth(self, node: Node) -> int:
        return max((self._values[s][1] for s in node.symbols if s in self._values), default=0)

    def _emit(self, node: Value, needs: Sequence[Any]) -> Register:
        out, width = self._out, _width(node)
        if isinstance(node, ops.Splat):
            return from_bits(node.bits, node.dtype)
        machine = out.module.machine
        is_interleaved = width * max(node.dtype.itemsize, 4) > machine.vector_bytes
        if (
            is_interleaved
            and machine.vector_registers <= 16
            and not isinstance(node, ops.WordDot | Load)
        ):
            self._keep_in_lockstep(node, needs)
        if isinstance(node, Index):
            return emit_index(out, node, needs, [self._operand(x, width) for x in needs])
        if isinstance(node, Load):
            return self._load(node.tensor, node.offset)
        if isinstance(node, Subvector):
            return out.extract_lanes(
                self._value(node.x), range(node.start, node.start + node.width)
            )
        if isinstance(node, Within):
            shifted = out.binary("sub", self._value(node.x), node.low)
            return out.binary("icmp ule", shifted, node.high - node.low)
        assert isinstance(node, ops.Elementwise), f"{node} is not defined here"
        if isinstance(node, ops.Word) and (load := _as_one_load(node)):
            return self._load_words(node, load)
        if node in self._called:
            return self._call_maths(node, width)
        if self._is_word_dot(node):
            return emit_word_dot(out, node, [self._operand(x, width) for x in node.inputs])
        if not maths.is_primitive(node, out.module.machine.converts_halves):
            return self._operand(needs[0], width)
        arms = self._arms.get(node, ())
        xs = [
            self._arm(node, at, width) if at in arms else self._operand(x, width)
            for at, x in enumerate(node.inputs)
        ]
        if isinstance(node, ops.SlowPath):
            return emit_slow_path(out, node, xs)
        if isinstance(node, ops.Select | ops.Convert) and node.inputs[0].dtype.is_bool:
            xs[0] = mask_of(out, node.inputs[0], node.dtype, lambda x: self._operand(x, width))
        if not isinstance(node, ops.Convert):
            xs = [
                out.int_cast(x, "i64") if isinstance(n, Index) else x
                for n, x in zip(node.inputs, xs)
            ]
        if reciprocal := reciprocal_for(node):
            xs.append(self._operand(reciprocal, width))
        return emit_primitive(out, node, xs)

    def _keep_in_lockstep(self, node: Value, needs: Sequence[Any]) -> None:
        """Put labels in a chain of dependent ops. They bound what LLVM's scheduler may reorder.

        It counts constants as live, and to save registers would take the registers of a vector
        through the chain one after another, which leaves the processor waiting on each op.
        """
        out, chains = self._out, self._chains
        chains[node] = 1 + max((chains.get(x, 0) for x in needs), default=0)
        if chains[node] > _LONGEST_CHAIN:
            label = out.use(_LABEL, f"declare void {_LABEL}(metadata)")
            out.add(f"call void {label}(metadata !{{}})")
            chains.clear()

    def _choose_branches(self, roots: Sequence[Value], nodes: Sequence[Node]) -> None:
        def may_move(node: Node, select: Node) -> bool:
            return width_of(node) == width_of(select) and self._depth(node) == self._depth(select)

        def registers(select: Value) -> int:
            nbytes = _width(select) * max(select.dtype.itemsize, 4)
            return -(-nbytes // self._out.module.machine.vector_bytes)

        if not self.is_cold and any(isinstance(node, ops.Select) for node in nodes):
            self._arms |= costly_arms(roots, nodes, may_move, registers)

    def _arm(self, select: ops.Elementwise, position: int, width: int) -> Register:
        """An operand of a select, or anything if no lane takes it."""
        out, arm = self._out, select.inputs[position]
        if out.lines is not self._levels[-1].lines:  # the select is being hoisted
            return self._operand(arm, width)

        def compute() -> Register:
            with self._level(is_floor=True):
                self._choose_branches([arm], topological([arm], self._values))
                return self._operand(arm, width)

        takes = select.inputs[0] if position == 1 else ops.Not(select.inputs[0])
        mask = folded_mask(out, takes, arm.dtype, lambda x: self._operand(x, width))
        return out.if_any_lane(mask, Register(element_type(arm.dtype), width, "undef"), compute)

    def _choose_calls(self, nodes: Sequence[Node]) -> None:
        """So many expansions would overflow the processor's cache of decoded instructions."""
        costs = {x: maths.cost(x) for x in nodes if isinstance(x, ops.Function)}
        long = [x for x, cost in costs.items() if cost >= _WORTH_A_CALL]
        if sum(map(costs.__getitem__, long)) > (_EXPANDED_IF_COLD if self.is_cold else _EXPANDED):
            self._called.update(long)

    def _call_maths(self, node: ops.Elementwise, width: int) -> Register:
        """Constant operands stay in the routine, as they may choose its formula."""
        out, module = self._out, self._out.module
        given = dict.fromkeys(x for x in node.inputs if not isinstance(x, ops.Splat))
        params = {x: Variable(at, x.dtype, (lanes(width),)) for at, x in enumerate(given)}
        routine = node.with_operands(params.get(x, x) for x in node.inputs)
        xs = [self._operand(x, width) for x in given]
        if routine not in module.maths:
            inner = NestEmitter(own := FunctionBuilder(module), self._outer_pointer)
            registers = [x._replace(name=own.fresh()) for x in xs]
            for param, register in zip(params.values(), registers):
                inner._define(param, register)
            own.add(f"ret {(result := inner._operand(routine, width))}")
            attributes = f"noinline nounwind {WIDE_VECTORS}"
            module.maths[routine] = own.define(result.type, registers, attributes)
        out.extra_work += maths.cost(node)
        element = element_type(node.dtype)
        call = f"call {vector_type(element, width)} {out.use(module.maths[routine])}({joined(xs)})"
        return out.compute(element, width, call)

    def _store(self, elements: Sequence[Element]) -> None:
        self._load_groups([element.value for element in elements])
        values = {e: self._operand(e.value, _width(e.offset)) for e in elements}
        nbytes = sum(x.width * element.tensor.dtype.itemsize for element, x in values.items())
        self._out.extra_work += nbytes // safepoints.BYTES_IN_AN_INSTRUCTION
        for group in find_interleave_groups(elements):
            xs = [values.pop(element) for element in group.members]
            store_group(self._memory(group.members[0].tensor, group.shared), group, xs)
        for element, x in values.items():
            shared, rest = split_offset(element.offset)
            offsets = constant_lanes(rest)
            assert offsets, "a vector is stored only at fixed distances"
            self._memory(element.tensor, shared).store(offsets, x)

    def _load_groups(self, roots: Sequence[Value]) -> None:
        self._choose_calls(nodes := topological(roots, self._values))
        self._choose_branches(roots, nodes)
        if words := [node for node in nodes if _as_one_load(node)]:
            nodes = topological(roots, {*self._values, *words})
        loads = [node for node in nodes if isinstance(node, Load)]
        for group in find_interleave_groups(loads):
            tensor, out = group.members[0].tensor, self._out
            memory = self._memory(tensor, group.shared)
            depth = self._innermost([group.shared])
            lines, out.lines = out.lines, self._levels[depth].lines
            for load, x in zip(group.members, load_group(memory, group)):
                self._define(load, access.from_memory(out, x, tensor.dtype), depth)
            out.lines = lines

    def _memory(self, tensor: Tensor, offset: Index) -> access.MemRef:
        out, needs = self._out, (tensor, offset)
        base = self._hoisted(tensor, [], self._outer_pointer, tensor)
        position, element = self._value(offset), memory_type(tensor.dtype)
        first = self._hoisted(needs, needs, out.address, base, element, position)
        return access.MemRef(
            out, first, tensor.dtype, out.module.machine.has_masks and tensor.nbytes > SMALL
        )

    def _load_words(self, word: ops.Word, load: Load) -> Register:
        out, (shared, rest), count = self._out, split_offset(load.offset), len(word.parts)
        offsets, memory = constant_lanes(rest) or [], self._memory(load.tensor, shared)
        first = out.address(memory.first, memory_type(load.dtype), offsets[0])
        memory = memory._replace(first=first, dtype=U32 if load is word.parts[0] else U16)
        x = memory.load([(offset - offsets[0]) // count for offset in offsets])
        if load is word.parts[0]:
            return x
        narrow = out.compute("i8", 2 * x.width, f"bitcast {x} to <{2 * x.width} x i8>")
        wide = out.int_cast(narrow, "i16", load.dtype.is_signed)
        return out.compute("i32", x.width, f"bitcast {wide} to {x._replace(element='i32').type}")

    def _load(self, tensor: Tensor, offset: Index) -> Register:
        shared, rest = split_offset(offset)
        memory = self._memory(tensor, shared)
        offsets = constant_lanes(rest)
        x = memory.load(offsets) if offsets else memory.gather(self._value(rest))
        if tensor.dtype is F16 and x.width == 1 and tensor.nbytes > SMALL:
            return access.in_a_new_register(self._out, x)
        return access.from_memory(self._out, x, tensor.dtype)
