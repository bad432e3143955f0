"""The routine that sorts one row of `SortKeys`.

It is a bitonic sort, which has no branch on the data and no bad case. A block of a few vectors is
sorted in registers, and blocks are merged depth first, so that most passes stay in cache. Every
comparison ascends, so the greatest key can stand for all that lies past the end of the row.
Where few entries are kept, only those under the worst of the best so far are ever sorted.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from tensorweld.backends.cpu import safepoints
from tensorweld.backends.cpu.sorting_network import (
    Entries,
    VectorCode,
    lane_list,
    sort_bitonic_vectors,
    sort_vectors,
)
from tensorweld.ir.types import DType

_BLOCK_REGISTERS = 8
_FILTERED_SHARE = 8  # filter a row that is this many times as long as its candidates
_INSTRUCTIONS_IN_A_COMPARISON = 2  # of a vector with another, for each key
_ENTRIES_BETWEEN_SAFEPOINTS = 1 << 16


class Routine(NamedTuple):
    """`llvm` defines `void @name(ptr row, ..., ptr scratch)`, with one row for each key.

    If its work is long, the runner for its safepoints comes last.
    """

    name: str
    llvm: str
    scratch_bytes: int
    work: int


def sort_routine(dtypes: tuple[DType, ...], length: int, keep: int, vector_bytes: int) -> Routine:
    """Rows need only their elements' alignment, and scratch that of a vector."""
    sorter = _Sorter(dtypes, length, keep, vector_bytes)
    scratch_bytes = len(dtypes) * sorter.plane * sorter.bits // 8
    return Routine(sorter.name, sorter.write(), scratch_bytes, sorter.work)


def _power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 1).bit_length()


class _Sorter:
    """Scratch holds a plane for each key: the entries, padded to whole blocks, and one vector more.

    There the words are all as wide as the widest, and signed, as more processors compare those.
    """

    def __init__(self, dtypes: Sequence[DType], length: int, keep: int, vector_bytes: int) -> None:
        self.name = f"sort.{'.'.join(map(str, dtypes))}.{length}.{keep}.{vector_bytes}"
        self.dtypes, self.length, self.keep = dtypes, length, keep
        self.bits = max(dtype.bits for dtype in dtypes)
        self.lanes = min(vector_bytes * 8 // self.bits, _power_of_two(length) // 2)
        self.block = min(_BLOCK_REGISTERS // len(dtypes) * self.lanes, _power_of_two(length))
        candidates = max(_power_of_two(2 * keep), self.block)
        self.filters = keep > 0 and candidates * _FILTERED_SHARE <= length
        self.count = candidates if self.filters else -(-length // self.block) * self.block
        self.plane = self.count + self.lanes
        self.greatest = (f"splat (i{self.bits} {2 ** (self.bits - 1) - 1})",) * len(dtypes)
        comparisons = length // self.lanes * self.count.bit_length() ** 2 // 2
        self.work = comparisons * len(dtypes) * _INSTRUCTIONS_IN_A_COMPARISON
        self.runner = f", {safepoints.RUNNER}" if self.work > safepoints.LONG else ""
        self.functions: list[str] = []
        self.code = VectorCode(self.lanes, self.bits)

    def write(self) -> str:
        rows = "".join(f"ptr %row{key}, " for key in range(len(self.dtypes)))
        with self._function(self.name, f"{rows}ptr %scratch"):
            if self.filters:
                self._filter_row()
            elif self.count == self.block:
                self._sort_short_row()
            else:
                self._sort_long_row()
        if self.filters or self.count > self.block:
            self._write_sort()
        if self.count > self.block:
            self._write_finish()
        return "\n".join(self.functions)

    # Control flow

    @contextmanager
    def _function(self, name: str, parameters: str) -> Iterator[None]:
        self.code = VectorCode(self.lanes, self.bits)
        yield
        parameters += self.runner
        head = f'define internal void @{name}({parameters}) nounwind "min-legal-vector-width"="512"'
        self.functions += [head + " {", *self.code.lines, "  ret void", "}"]

    @contextmanager
    def _when(self, test: str) -> Iterator[None]:
        condition = self.code.emit(test)
        label = condition[1:]
        self.code.add(f"br i1 {condition}, label %{label}.yes, label %{label}.end", f"{label}.yes:")
        yield
        self.code.add(f"br label %{label}.end", f"{label}.end:")

    @contextmanager
    def _loop(self, start: int | str, end: int | str, step: int | str) -> Iterator[str]:
        name = f"loop{len(self.code.lines)}"
        self.code.add(
            f"br label %{name}.entry",
            f"{name}.entry:",
            f"br label %{name}.test",
            f"{name}.test:",
            f"%{name} = phi i64 [{start}, %{name}.entry], [%{name}.next, %{name}.step]",
            f"%{name}.more = icmp ult i64 %{name}, {end}",
            f"br i1 %{name}.more, label %{name}.body, label %{name}.end",
            f"{name}.body:",
        )
        yield f"%{name}"
        if self.runner and isinstance(step, int):
            period = _ENTRIES_BETWEEN_SAFEPOINTS
            self.code.add(*safepoints.periodic_safepoint(name, f"%{name}", period, step))
        self.code.add(
            f"br label %{name}.step",
            f"{name}.step:",
            f"%{name}.next = add i64 %{name}, {step}",
            f"br label %{name}.test",
            f"{name}.end:",
        )

    def _integer(self, op: str, x: int | str, y: int | str) -> str:
        return self.code.emit(f"{op} i64 {x}, {y}")

    def _call(self, helper: str, start: int | str, size: int | str) -> None:
        if self.runner:  # Once cancelled, each level of the recursion returns at its next call.
            is_large = f"icmp uge i64 {size}, {_ENTRIES_BETWEEN_SAFEPOINTS}"
            self.code.add(*safepoints.safepoint(f"call{len(self.code.lines)}", is_large))
        arguments = f"ptr %scratch, i64 {start}, i64 {size}{self.runner}"
        self.code.add(f"call void @{self.name}.{helper}({arguments})")

    # Memory

    def _addresses(self, at: int | str) -> list[str]:
        word = self.code.word
        first = self.code.emit(f"getelementptr {word}, ptr %scratch, i64 {at}")
        others = range(self.plane, len(self.dtypes) * self.plane, self.plane)
        return [
            first,
            *(self.code.emit(f"getelementptr {word}, ptr {first}, i64 {n}") for n in others),
        ]

    def _load(self, at: int | str) -> Entries:
        return tuple(
            self.code.emit(f"load {self.code.vector}, ptr {p}") for p in self._addresses(at)
        )

    def _store(self, entries: Entries, at: int | str) -> None:
        for word, address in zip(entries, self._addresses(at)):
            self.code.add(f"store {self.code.vector} {word}, ptr {address}, align {self.bits // 8}")

    def _flip_signs(self, word: str) -> str:
        sign = f"splat ({self.code.word} {-(2 ** (self.bits - 1))})"
        return self.code.emit(f"xor {self.code.vector} {word}, {sign}")

    def _read_row(self, at: int | str, count: int) -> Entries:
        """A vector's worth or fewer entries, and then the greatest key."""
        if count <= 0:
            return self.greatest
        emit, words = self.code.emit, []
        for key, dtype in enumerate(self.dtypes):
            part = f"<{min(count, self.lanes)} x i{dtype.bits}>"
            address = emit(f"getelementptr i{dtype.bits}, ptr %row{key}, i64 {at}")
            word = emit(f"load {part}, ptr {address}, align {dtype.itemsize}")
            if count < self.lanes:
                lanes = lane_list([min(lane, count) for lane in range(self.lanes)])
                word = emit(
                    f"shufflevector {part} {word}, {part} splat (i{dtype.bits} -1), {lanes}"
                )
            if dtype.bits < self.bits:
                word = emit(f"zext <{self.lanes} x i{dtype.bits}> {word} to {self.code.vector}")
            words.append(self._flip_signs(word))
        return tuple(words)

    def _write_row(self, entries: Entries, at: int | str, count: int) -> None:
        if count <= 0:
            return
        emit, vector, count = self.code.emit, self.code.vector, min(count, self.lanes)
        for key, (dtype, word) in enumerate(zip(self.dtypes, entries)):
            word, part = self._flip_signs(word), f"<{count} x i{dtype.bits}>"
            word = emit(
                f"shufflevector {vector} {word}, {vector} poison, {lane_list(range(count))}"
            )
            if dtype.bits < self.bits:
                word = emit(f"trunc <{count} x {self.code.word}> {word} to {part}")
            address = emit(f"getelementptr i{dtype.bits}, ptr %row{key}, i64 {at}")
            self.code.add(f"store {part} {word}, ptr {address}, align {dtype.itemsize}")

    def _write_kept(self) -> None:
        whole = self.keep - self.keep % self.lanes
        with self._loop(0, whole, self.lanes) as at:
            self._write_row(self._load(at), at, self.lanes)
        self._write_row(self._load(whole), whole, self.keep - whole)

    def _pad_and_sort(self, filled: int | str) -> None:
        with self._loop(filled, self.count, self.lanes) as at:
            self._store(self.greatest, at)
        self._store(self.greatest, self.count)
        self._call("sort", 0, _power_of_two(self.count))

    # The three ways to sort a row

    def _sort_short_row(self) -> None:
        starts = range(0, self.block, self.lanes)
        vectors = sort_vectors(self.code, [self._read_row(at, self.length - at) for at in starts])
        for at, entries in zip(starts, vectors):
            self._write_row(entries, at, self.keep - at)

    def _sort_long_row(self) -> None:
        whole = self.length - self.length % self.lanes
        with self._loop(0, whole, self.lanes) as at:
            self._store(self._read_row(at, self.lanes), at)
        self._store(self._read_row(whole, self.length - whole), whole)
        self._pad_and_sort(whole + self.lanes)
        self._write_kept()

    def _filter_row(self) -> None:
        """Gather candidates until scratch is nearly full, keep the best of them, and go on."""
        code, whole = self.code, self.length - self.length % self.lanes
        filled = code.emit("alloca i64")
        limits = [code.emit(f"alloca {code.vector}") for _ in self.dtypes]

        def start_over(count: int, limit: Entries) -> None:
            code.add(f"store i64 {count}, ptr {filled}")
            code.add(*(f"store {code.vector} {word}, ptr {p}" for word, p in zip(limit, limits)))

        self._store(self._read_row(whole, self.length - whole), 0)
        start_over(self.length - whole, self.greatest)
        with self._loop(0, whole, self.lanes) as at:
            entries = self._read_row(at, self.lanes)
            limit = tuple(code.emit(f"load {code.vector}, ptr {p}") for p in limits)
            passed = code.emit(
                f"bitcast {code.mask} {code.is_less(entries, limit)} to i{self.lanes}"
            )
            with self._when(f"icmp ne i{self.lanes} {passed}, 0"):
                count = self._append(entries, passed, code.emit(f"load i64, ptr {filled}"))
                code.add(f"store i64 {count}, ptr {filled}")
                with self._when(f"icmp ugt i64 {count}, {self.count - self.lanes}"):
                    self._pad_and_sort(count)
                    last, lane = divmod(self.keep - 1, self.lanes)
                    worst = self._load(last * self.lanes)
                    start_over(self.keep, code.shuffle(worst, worst, [lane] * self.lanes))
        self._pad_and_sort(code.emit(f"load i64, ptr {filled}"))
        self._write_kept()

    def _append(self, entries: Entries, chosen: str, count: str) -> str:
        """Store every lane, but step past only the chosen ones. Returns the new count."""
        code = self.code
        flags = code.emit(f"zext i{self.lanes} {chosen} to i64")
        for lane in range(self.lanes):
            for word, address in zip(entries, self._addresses(count)):
                element = code.emit(f"extractelement {code.vector} {word}, i32 {lane}")
                code.add(f"store {code.word} {element}, ptr {address}")
            flag = self._integer("and", self._integer("lshr", flags, lane), 1)
            count = self._integer("add", count, flag)
        return count

    # Sorting scratch. Each helper takes a run whose size is a power of two.

    def _write_sort(self) -> None:
        with self._function(f"{self.name}.sort", "ptr %scratch, i64 %start, i64 %size"):
            self._in_registers(sort_vectors)
            if self.count == self.block:
                return
            half = self._integer("lshr", "%size", 1)
            self._call("sort", "%start", half)
            middle = self._integer("add", "%start", half)
            with self._when(f"icmp ult i64 {middle}, {self.count}"):
                self._call("sort", middle, half)
                # `finish` takes two steps a pass, so an odd one is taken here.
                odd = self._integer("and", half, int("01" * 24, 2) * self.block)
                for ways, test in ((2, "ne"), (4, "eq")):
                    with self._when(f"icmp {test} i64 {odd}, 0"):
                        self._merge_pass(ways, mirrored=True)

    def _write_finish(self) -> None:
        """It sorts a bitonic run, of the block's size times a power of four."""
        with self._function(f"{self.name}.finish", "ptr %scratch, i64 %start, i64 %size"):
            self._in_registers(sort_bitonic_vectors)
            self._merge_pass(4, mirrored=False)

    def _in_registers(self, network: Callable[[VectorCode, list[Entries]], list[Entries]]) -> None:
        """If the run is one block, apply the network and return."""
        with self._when(f"icmp eq i64 %size, {self.block}"):
            starts = [self._integer("add", "%start", at) for at in range(0, self.block, self.lanes)]
            for at, entries in zip(starts, network(self.code, [self._load(at) for at in starts])):
                self._store(entries, at)
            self.code.add("ret void", "unreached:")

    def _merge_pass(self, ways: int, mirrored: bool) -> None:
        """Split the run into bitonic parts that lie in order, and finish each.

        If its halves are sorted rather than the whole bitonic, the second is read from its end.
        """
        code = self.code
        part, end = self._integer("udiv", "%size", ways), self._integer("add", "%start", "%size")
        with self._loop(0, part, self.lanes) as offset:
            backward = self._integer("sub", self._integer("sub", part, self.lanes), offset)
            places, vectors, turned = [], [], range(ways // 2 if mirrored else ways, ways)
            for way in range(ways):
                first = self._integer("add", "%start", self._integer("mul", part, way))
                at = self._integer("add", first, backward if way in turned else offset)
                places.append(self._within_scratch(at))
                entries = self._load(places[-1])
                vectors.append(code.reverse(entries) if way in turned else entries)
            across = [(way, ways - 1 - way if mirrored else way + 2) for way in range(ways // 2)]
            for low, high in across + [(0, 1), (2, 3)] * (ways == 4):
                vectors[low], vectors[high] = code.in_order(vectors[low], vectors[high])
            for way, (at, entries) in enumerate(zip(places, vectors)):
                self._store(code.reverse(entries) if way in turned else entries, at)
        with self._loop("%start", self._within_scratch(end), part) as start:
            self._call("finish", start, part)

    def _within_scratch(self, at: str) -> str:
        """Every place past the entries is the one vector of greatest keys that follows them."""
        if self.count == _power_of_two(self.count):
            return at
        inside = self._integer("icmp ult", at, self.count)
        return self.code.emit(f"select i1 {inside}, i64 {at}, i64 {self.count}")
