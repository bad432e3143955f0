"""From the paths through a program's guards to the plan that its library walks, as LLVM text."""

from __future__ import annotations

import ctypes
import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from tensorweld.compiler.saved import manifest
from tensorweld.compiler.saved.coverage import Code, Condition, Path, Step, type_made_by
from tensorweld.compiler.saved.ranges import Ranges, spelled
from tensorweld.frontends.protocol import Convention, SourceProgram
from tensorweld.frontends.terms import Term, term
from tensorweld.ir.machine import Machine
from tensorweld.ir.types import DTYPES, U64, DType, TensorType
from tensorweld.runtime.abi import NativeProgram
from tensorweld.runtime.native import plan
from tensorweld.runtime.native.primitives import float_mode_for
from tensorweld.runtime.native.saved_model import PLAN
from tensorweld.runtime.processors import FEATURE_BITS
from tensorweld.runtime.recycling import RECYCLED_FROM_BYTES

_OPERATORS = {"+": plan.SUM, "*": plan.PRODUCT, "//": plan.QUOTIENT, "min": plan.LEAST}


class Function(NamedTuple):
    name: str


class Record:
    """A constant structure. A field is a number, a text, a function, a record or a list of them."""

    def __init__(self, structure: type[ctypes.Structure], **fields: Any) -> None:
        self.fields = dict.fromkeys((name for name, *_ in structure._fields_), 0) | fields
        assert len(self.fields) == len(structure._fields_)


class _Array(NamedTuple):
    slot: int
    type: TensorType


class _Node:
    """A place in the tree. Alternatives are tried in order, and the last may be a failure."""

    def __init__(self) -> None:
        self.children: dict[Hashable, tuple[Record, _Node]] = {}


class Planner:
    def __init__(
        self,
        program: SourceProgram,
        ranges: Ranges,
        machine: Machine,
        link: Callable[[NativeProgram], tuple[str, int]],
    ) -> None:
        """`link` gives a program's entry point, and the position of its first weight's address."""
        self._program, self._ranges, self._machine, self._link = program, ranges, machine, link
        self._root, self._slot_count, self._variants = _Node(), 0, 0
        self._recycled: dict[tuple[int, int], int] = {}

    def add(self, path: Path) -> None:
        self._node = self._root
        self._arrays = [_Array(*pair) for pair in enumerate(self._program.param_types)]
        self._slots = len(self._arrays)
        self._sizes_taken: Counter[int] = Counter()
        self._check_arguments()
        is_refused = isinstance(path.end, str)
        for step in path.steps if is_refused else path.steps[:-1]:
            self._step(step)
        if isinstance(path.end, str):
            reason = f"the program refuses such sizes, as it did when it was saved: {path.end}"
            self._append("end", self._failure(_escaped(reason)))
        else:
            self._return(path.code, path.end)
        self._slot_count = max(self._slot_count, self._slots)

    def _append(self, key: Hashable, record: Record) -> None:
        _, self._node = self._node.children.setdefault(key, (record, _Node()))

    def _test(self, size: Record, low: int, high: int, otherwise: Record) -> None:
        test = Record(plan.Test, kind=plan.TEST, size=size, low=low, high=high, holds=True)
        test.fields["otherwise"] = otherwise
        self._append("requirement", test)

    def _failure(self, format_: str, shown: Record | None = None, dtype: DType = U64) -> Record:
        floats = dtype.itemsize * dtype.is_float
        shown = shown or self._size(0)
        return Record(plan.Fail, kind=plan.FAIL, format=format_, shown=shown, float_bytes=floats)

    def _check_arguments(self) -> None:
        first: dict[str, tuple[int, int]] = {}
        for at, type_ in enumerate(self._program.param_types):
            what = _escaped(f"input {self._program.param_names[at]!r}")
            rank = Record(plan.Size, kind=plan.RANK, left=at)
            wrong = self._failure(f"{what} must have {type_.rank} dimensions, not %lld", rank)
            self._test(rank, type_.rank, type_.rank, wrong)
            for axis, declared in enumerate(type_.shape):
                extent, name = term("extent", at, axis), self._ranges.names.get((at, axis))
                size, has = self._size(extent), f"{what} has the size %lld on axis {axis}"
                if name is None:
                    wrong = self._failure(f"{has}, which must be {declared}", size)
                    self._test(size, declared, declared, wrong)
                elif (earlier := first.setdefault(name, (at, axis))) == (at, axis):
                    saved = _escaped(f"{name}={spelled(sizes := self._ranges.of[name])}")
                    wrong = self._failure(f"{has}, outside the saved range {saved}", size)
                    self._test(size, *sizes, wrong)
                else:
                    other = f"{name!r}, and so equal to axis {earlier[1]} of input"
                    other += f" {self._program.param_names[earlier[0]]!r}"
                    wrong = self._failure(f"{has}, which must be {_escaped(other)}", size)
                    gap = term("+", extent, term("*", term("extent", *earlier), -1))
                    self._test(self._size(gap), 0, 0, wrong)

    def _size(self, size: Term | int) -> Record:
        if not isinstance(size, Term):
            return Record(plan.Size, kind=plan.CONSTANT, left=size)
        left, right = size.arguments
        if size.function == "extent":
            return Record(plan.Size, kind=plan.EXTENT, left=left, right=right)
        if size.function == "element":
            slot, type_ = self._arrays[left]
            return _integer(slot, right * type_.dtype.itemsize, type_.dtype)
        kind = _OPERATORS[size.function]
        return Record(plan.Size, kind=kind, left=self._size(left), right=self._size(right))

    def _new_slot(self) -> int:
        self._slots += 1
        return self._slots - 1

    def _buffer(self, type_: TensorType, output: int = plan.NO_OUTPUT) -> Record:
        size, recycled = type_.nbytes, -1
        if output == plan.NO_OUTPUT and size >= RECYCLED_FROM_BYTES:
            self._sizes_taken[size] += 1
            recycled = self._recycled.setdefault(
                (size, self._sizes_taken[size]), len(self._recycled)
            )
        slot = self._new_slot()
        return Record(plan.Buffer, slot=slot, bytes=size, output=output, recycled=recycled)

    def _step(self, step: Step) -> None:
        if isinstance(step, Condition):
            size = self._size(step.size)
            saved = _escaped(str(self._ranges))
            problem = f"a size in this call is %lld, which the saved ranges do not cover: {saved}"
            test = Record(plan.Test, kind=plan.TEST, otherwise=self._failure(problem, size))
            test.fields |= step._asdict() | {"size": size}
            self._append(step, test)
        elif isinstance(step, Code):
            self._arrays += self._run(step, {})[: len(step.boundary.bounded_axes)]
        elif step.function == "scalar":
            slot, size = self._new_slot(), self._size(step.arguments[0])
            self._append(step, Record(plan.Scalar, kind=plan.SCALAR, slot=slot, size=size))
            self._arrays.append(_Array(slot, type_made_by(step, ())))
        else:
            type_ = type_made_by(step, [array.type for array in self._arrays])
            pad = Record(plan.Pad, kind=plan.PAD, input=step.arguments[0].arguments[0])
            pad.fields |= {"buffer": (buffer := self._buffer(type_)), "capacity": [*type_.shape]}
            pad.fields["item_bytes"] = type_.dtype.itemsize
            self._append(step, pad)
            self._arrays.append(_Array(buffer.fields["slot"], type_))

    def _run(self, code: Code, outputs: dict[int, int]) -> list[_Array]:
        """`outputs` has the results that are computed in an output's own memory."""
        native, boundary = code.native, code.boundary
        operands = [self._arrays[at].slot for at in code.operands]
        if boundary.takes_seed:
            operands.append(slot := self._new_slot())
            self._append("seed", Record(plan.Scalar, kind=plan.SEED, slot=slot))
        operands += [self._new_slot()] * boundary.takes_order
        buffers = [
            self._buffer(type_, outputs.get(at, plan.NO_OUTPUT))
            for at, type_ in enumerate(code.types)
        ]
        entry, first_link = self._link(native)
        run = Record(
            plan.Run,
            kind=plan.RUN,
            main=Function(entry),
            first_link=first_link,
            arena_bytes=native.arena_bytes,
            scratch_bytes=native.scratch_bytes,
            float_mode=float_mode_for(self._machine, native.flushes_subnormals),
            operand_count=len(operands),
            result_count=len(buffers),
            operands=operands,
            results=buffers,
            aliases=[dict(native.aliases).get(at, -1) + 1 for at in range(len(buffers))],
        )
        self._append(native, run)
        results = [_Array(x.fields["slot"], type_) for x, type_ in zip(buffers, code.types)]
        if boundary.failures:
            self._check_status(results[len(boundary.bounded_axes)].slot, boundary.failures)
        return results

    def _check_status(self, slot: int, failures: Sequence[tuple[str, str]]) -> None:
        number, chain = _integer(slot, 0, U64), self._failure("a check has failed")
        for at, (message, name) in enumerate(failures, 1):
            dtype = DTYPES[name]
            spelling = "%g" if dtype.is_float else "%lld" if dtype.is_signed else "%llu"
            failure = self._failure(
                f"{_escaped(message)} {spelling}", _integer(slot, 8, dtype), dtype
            )
            chain = Record(plan.Test, kind=plan.TEST, next=failure, otherwise=chain, size=number)
            chain.fields |= {"low": at, "high": at, "holds": True}
        self._test(number, 0, 0, chain)

    def _return(self, code: Code, convention: Convention) -> None:
        bounded, cuts = code.boundary.bounded_axes, {x.result: x.counts for x in convention.cuts}
        whole = {at: at for at, axes in enumerate(bounded) if not axes and at not in cuts}
        results = self._run(code, whole)
        sizes = iter(results[len(bounded) + bool(code.boundary.failures) :])
        outputs = []
        for at, ((slot, type_), axes) in enumerate(zip(results, bounded)):
            counts = [self._size(x or n) for x, n in zip(cuts.get(at, type_.shape), type_.shape)]
            for axis, size in zip(axes, sizes):
                counts[axis] = _integer(size.slot, 0, size.type.dtype)
            output = Record(plan.Output, slot=slot, rank=type_.rank, counts=counts)
            output.fields |= {"capacity": [*type_.shape], "item_bytes": type_.dtype.itemsize}
            outputs.append(output)
        self._append(
            "end", Record(plan.Return, kind=plan.RETURN, variant=self._variants, outputs=outputs)
        )
        self._variants += 1

    def text(
        self, output_count: int, links: Sequence[int], weight_bytes: int, checksum: int
    ) -> str:
        whole = Record(
            plan.Plan,
            root=_chained(self._root),
            input_count=len(self._program.param_types),
            output_count=output_count,
            slot_count=self._slot_count,
            recycled_count=len(self._recycled),
            recycled_bytes=[size for size, _ in self._recycled],
            weight_bytes=weight_bytes,
            checksum=checksum,
            link_count=len(links),
            links=list(links),
            feature_count=len(features := list(_features(self._machine))),
            features=features,
            texts=_texts(weight_bytes),
        )
        return _as_llvm(whole)


def _integer(slot: int, offset: int, dtype: DType) -> Record:
    kind = plan.SIGNED if dtype.is_signed else plan.UNSIGNED
    return Record(plan.Size, kind=kind, left=slot, right=offset, width=dtype.itemsize)


def _escaped(text: str) -> str:
    return text.replace("%", "%%").replace("\0", " ")


def _chained(root: _Node) -> Record:
    """Each step leads to its first child, and each test that fails to its next sibling."""
    pending = [root]
    while pending:
        children = list(pending.pop().children.values())
        for (record, _), (sibling, _) in itertools.pairwise(children):
            assert record.fields["kind"] == plan.TEST, "only a test has alternatives"
            record.fields["otherwise"] = sibling
        for record, node in children:
            if node.children:
                record.fields["next"] = next(iter(node.children.values()))[0]
                pending.append(node)
    return next(iter(root.children.values()))[0]


def _features(machine: Machine) -> Iterable[Record]:
    for name in (name for name in FEATURE_BITS if name in machine.features):
        message = (
            f"this processor lacks the {name} instructions, which the code was saved for: save it "
            "again on this one, or name one like it"
        )
        yield Record(plan.Feature, **FEATURE_BITS[name]._asdict(), message=message)


def _texts(weight_bytes: int) -> Record:
    weights = manifest.WEIGHTS
    return Record(
        plan.Texts,
        path=f"%s/{weights}",
        unreadable="cannot read %s: %m",
        resized=f"{weights} is cut off or changed: it has %lld bytes, not {weight_bytes}",
        changed=f"{weights} has been changed since it was saved",
        no_memory="out of memory",
        stopped="the call was stopped",
        small="the buffer of output %lld is too small: it needs %lld bytes",
    )


def _as_llvm(root: Record) -> str:
    lines: list[str] = []
    names: dict[Hashable, str] = {id(root): PLAN}
    pending: list[Any] = [root]

    def word(field: Any) -> str:
        if not isinstance(field, Record | Function | list | str):
            return f"i64 {int(field)}"
        key = field if isinstance(field, Function | str) else id(field)
        if key not in names:
            names[key] = f"@{field.name}" if isinstance(field, Function) else f"@tw.{len(names)}"
            pending.append(field)
        return f"i64 ptrtoint (ptr {names[key]} to i64)"

    for item in pending:  # It grows meanwhile.
        if isinstance(item, Function):
            lines.append(f"declare i32 {names[item]}(ptr, ptr, ptr)")
        elif isinstance(item, str):
            data = item.encode(errors="backslashreplace") + b"\0"
            digits = "".join(f"\\{byte:02X}" for byte in data)
            lines.append(f'{names[item]} = private constant [{len(data)} x i8] c"{digits}"')
        else:
            words = [
                *map(word, item.fields.values() if isinstance(item, Record) else item),
                "i64 0",
            ]
            contents = f"[{len(words)} x i64] [{', '.join(words)}]"
            lines.append(f"{names[id(item)]} = private constant {contents}, align 8")
    return "\n".join(lines)
