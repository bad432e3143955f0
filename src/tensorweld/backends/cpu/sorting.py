"""The routine that sorts one row of `SortKeys`.

It is a bitonic sort, which has no branch on the data and no bad case. A block of a few vectors is
sorted in registers, and blocks are merged depth first, so that most passes stay in cache. Every
comparison ascends, so the greatest key can stand for all that lies past the end of the row.
Where few entries are kept, only those under the worst of the best so far are ever sorted.
Other long rows go to `radix_sort`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from tensorweld.backends.cpu import safepoints, tasks
from tensorweld.backends.cpu.access import MemRef
from tensorweld.backends.cpu.builder import (
    WIDE_VECTORS,
    FunctionBuilder,
    ModuleBuilder,
    Register,
    joined,
    literal,
    memory_type,
)
from tensorweld.backends.cpu.radix_sort import emit_radix_sort, radix_digits, scratch_offsets
from tensorweld.backends.cpu.sorting_network import (
    Entries,
    in_order,
    is_less,
    shuffle,
    sort_bitonic_vectors,
    sort_vectors,
)
from tensorweld.ir.types import DType

_BLOCK_REGISTERS = 8
_FILTERED_SHARE = 8  # filter a row that is this many times as long as its candidates
_INSTRUCTIONS_IN_A_COMPARISON = 2  # of a vector with another, for each key
_ENTRIES_BETWEEN_SAFEPOINTS = 1 << 16
_SCRATCH = literal("ptr", "%scratch")
_START, _SIZE = literal("i64", "%start"), literal("i64", "%size")

_Integer = Register | int


def sort_function(
    module: ModuleBuilder,
    dtypes: Sequence[DType],
    rows: int,
    length: int,
    keep: int,
    spans: Sequence[tuple[int, int]] = (),
    instrument: tasks.Instrument | None = None,
) -> tuple[tasks.TaskFunction, int]:
    """A function of the keys with a task for each row, and the bytes of scratch that it needs."""
    sorter, out = _Sorter(module, dtypes, length, keep, spans, instrument), FunctionBuilder(module)
    sorter.define()
    buffers, scratch = tasks.buffers_of(out, len(dtypes)), tasks.own_scratch(out)
    with tasks.counted_loop(out, rows, over_tasks=True) as row:
        first = out.binary("mul", row, length)
        starts = [out.address(x, memory_type(dtype), first) for x, dtype in zip(buffers, dtypes)]
        out.add(f"call void {out.use(sorter.name)}({joined([*starts, scratch, *sorter.context])})")
        out.extra_work += sorter.work
    return tasks.define(out, rows), sorter.scratch_bytes


def _power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 1).bit_length()


def _i64(x: _Integer) -> Register:
    return x if isinstance(x, Register) else literal("i64", x)


class _Sorter:
    """Scratch holds a plane for each key: the entries, padded to whole blocks, and one vector more.

    There the words are all as wide as the widest, and signed, as more processors compare those.
    """

    def __init__(
        self,
        module: ModuleBuilder,
        dtypes: Sequence[DType],
        length: int,
        keep: int,
        spans: Sequence[tuple[int, int]],
        instrument: tasks.Instrument | None,
    ) -> None:
        self.out, self.instrument = FunctionBuilder(module), instrument
        self.dtypes, self.length, self.keep = dtypes, length, keep
        self.name = f"@sort.{'.'.join(map(str, dtypes))}.{length}.{keep}"
        self.name += "".join(f".{low}to{high}" for low, high in spans)
        self.name += f".checked{len(module.functions)}" if instrument else ""
        self.rows = [literal("ptr", f"%row{key}") for key in range(len(dtypes))]
        self.widest = widest = max(dtypes, key=lambda dtype: dtype.bits)
        self.word = memory_type(widest)
        self.lanes = min(module.machine.vector_bytes // widest.itemsize, _power_of_two(length) // 2)
        self.block = min(_BLOCK_REGISTERS // len(dtypes) * self.lanes, _power_of_two(length))
        candidates = max(_power_of_two(2 * keep), self.block)
        self.filters = keep > 0 and candidates * _FILTERED_SHARE <= length
        self.count = candidates if self.filters else -(-length // self.block) * self.block
        self.plane = self.count + self.lanes
        self.scratch_bytes = len(dtypes) * self.plane * widest.itemsize
        self.digits = [] if self.filters else radix_digits(module.machine, dtypes, spans, length)
        if self.digits:
            self.scratch_bytes = scratch_offsets(dtypes, length, self.digits)[-1]
        self.greatest = (literal(self.word, 2 ** (widest.bits - 1) - 1, self.lanes),) * len(dtypes)
        comparisons = length // self.lanes * self.count.bit_length() ** 2 // 2
        self.work = comparisons * len(dtypes) * _INSTRUCTIONS_IN_A_COMPARISON
        self.context = [safepoints.CANCELLATION_TOKEN] if self.work > safepoints.LONG else []
        """The last arguments of each function."""
        self.context += [tasks.ARGUMENTS] if instrument else []

    def define(self) -> None:
        if self.name in self.out.module.functions:
            return
        with self._function(self.name, *self.rows, _SCRATCH):
            if self.digits:
                rows, loop = [*self._in_rows(0)], lambda trips: self._loop(0, trips, 1)
                emit_radix_sort(self.out, rows, _SCRATCH, self.length, self.digits, loop)
                return
            if self.filters:
                self._filter_row()
            elif self.count == self.block:
                self._sort_short_row()
            else:
                self._sort_long_row()
        if self.filters or self.count > self.block:
            self._define_sort()
        if self.count > self.block:
            self._define_finish()

    # Control flow

    @contextmanager
    def _function(self, name: str, *params: Register) -> Iterator[None]:
        self.out = out = FunctionBuilder(self.out.module)
        if self.instrument:
            self.instrument(out, [*self.rows, _SCRATCH], self.scratch_bytes)
        if safepoints.CANCELLATION_TOKEN in self.context:
            safepoints.make_cancellable(out)
        yield
        out.add("ret void")
        out.define("void", [*params, *self.context], f"nounwind {WIDE_VECTORS}", name)

    @contextmanager
    def _when(self, test: str, x: Register, y: _Integer) -> Iterator[None]:
        inside, after = self.out.fresh("b"), self.out.fresh("b")
        self.out.branch(self.out.binary(f"icmp {test}", x, y), inside, after, then=inside)
        yield
        self.out.begin_block(after)

    @contextmanager
    def _loop(self, start: _Integer, end: _Integer, step: _Integer) -> Iterator[Register]:
        out, following = self.out, self.out.fresh()
        before, test, body, latch, done = (out.fresh("b") for _ in range(5))
        out.begin_block(before)
        out.begin_block(test)
        phi = f"phi i64 [{_i64(start).name}, %{before}], [{following}, %{latch}]"
        counter = out.compute("i64", 1, phi)
        out.branch(out.binary("icmp ult", counter, end), body, done, then=body)
        yield counter
        if isinstance(step, int):
            safepoints.periodic_safepoint(out, counter, _ENTRIES_BETWEEN_SAFEPOINTS, step)
        out.begin_block(latch)
        out.lines += [f"{following} = add {counter}, {_i64(step).name}", f"br label %{test}"]
        out.add(f"{done}:")

    def _call(self, helper: str, start: _Integer, size: _Integer) -> None:
        # Once cancelled, each level of the recursion returns at its next call.
        safepoints.safepoint(self.out, f"icmp uge {_i64(size)}, {_ENTRIES_BETWEEN_SAFEPOINTS}")
        arguments = joined([_SCRATCH, _i64(start), _i64(size), *self.context])
        self.out.add(f"call void {self.out.use(f'{self.name}.{helper}')}({arguments})")

    # Memory

    def _planes(self, at: _Integer) -> list[MemRef]:
        out, first = self.out, self.out.address(_SCRATCH, self.word, at)
        starts = range(0, len(self.dtypes) * self.plane, self.plane)
        return [MemRef(out, out.address(first, self.word, n), self.widest) for n in starts]

    def _load(self, at: _Integer) -> Entries:
        return tuple(plane.load(range(self.lanes)) for plane in self._planes(at))

    def _store(self, entries: Entries, at: _Integer) -> None:
        for word, plane in zip(entries, self._planes(at)):
            plane.store(range(word.width), word)

    def _in_rows(self, at: _Integer) -> Iterator[MemRef]:
        for row, dtype in zip(self.rows, self.dtypes):
            yield MemRef(self.out, self.out.address(row, memory_type(dtype), at), dtype)

    def _flip_signs(self, word: Register) -> Register:
        return self.out.binary("xor", word, -(2 ** (self.widest.bits - 1)))

    def _read_row(self, at: _Integer, count: int) -> Entries:
        """A vector's worth or fewer entries, and then the greatest key."""
        if count <= 0:
            return self.greatest
        out, words = self.out, []
        for row in self._in_rows(at):
            word = row.load(range(min(count, self.lanes)))
            if count < self.lanes:
                word = out.splat(word, max(word.width, 2))
                lanes = [lane if lane < count else word.width for lane in range(self.lanes)]
                word = out.shuffle(word, lanes, literal(word.element, -1, word.width))
            words.append(self._flip_signs(out.cast("zext", word, self.word)))
        return tuple(words)

    def _write_row(self, entries: Entries, at: _Integer, count: int) -> None:
        lanes = range(min(count, self.lanes))
        for word, row in zip(entries, self._in_rows(at)) if lanes else ():
            word = self.out.extract_lanes(self._flip_signs(word), lanes)
            row.store(lanes, self.out.cast("trunc", word, memory_type(row.dtype)))

    def _write_kept(self) -> None:
        whole = self.keep - self.keep % self.lanes
        with self._loop(0, whole, self.lanes) as at:
            self._write_row(self._load(at), at, self.lanes)
        self._write_row(self._load(whole), whole, self.keep - whole)

    def _pad_and_sort(self, filled: _Integer) -> None:
        with self._loop(filled, self.count, self.lanes) as at:
            self._store(self.greatest, at)
        self._store(self.greatest, self.count)
        self._call("sort", 0, _power_of_two(self.count))

    # The three ways to sort a row

    def _sort_short_row(self) -> None:
        starts = range(0, self.block, self.lanes)
        vectors = sort_vectors(self.out, [self._read_row(at, self.length - at) for at in starts])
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
        out, lanes, whole = self.out, self.lanes, self.length - self.length % self.lanes
        filled, limits = out.alloca("i64"), [out.alloca(x.type) for x in self.greatest]

        def start_over(count: int, limit: Entries) -> None:
            out.add(f"store i64 {count}, {filled}")
            out.lines += [f"store {word}, {cell}" for word, cell in zip(limit, limits)]

        self._store(self._read_row(whole, self.length - whole), 0)
        start_over(self.length - whole, self.greatest)
        with self._loop(0, whole, lanes) as at:
            entries = self._read_row(at, lanes)
            limit = tuple(
                out.compute(self.word, lanes, f"load {entries[0].type}, {x}") for x in limits
            )
            passed = out.compute(
                f"i{lanes}", 1, f"bitcast {is_less(out, entries, limit)} to i{lanes}"
            )
            with self._when("ne", passed, 0):
                count = self._append(entries, passed, out.compute("i64", 1, f"load i64, {filled}"))
                out.add(f"store {count}, {filled}")
                with self._when("ugt", count, self.count - lanes):
                    self._pad_and_sort(count)
                    last, lane = divmod(self.keep - 1, lanes)
                    worst = self._load(last * lanes)
                    start_over(self.keep, shuffle(out, worst, worst, [lane] * lanes))
        self._pad_and_sort(out.compute("i64", 1, f"load i64, {filled}"))
        self._write_kept()

    def _append(self, entries: Entries, chosen: Register, count: Register) -> Register:
        """Store every lane, but step past only the chosen ones. Returns the new count."""
        out, flags = self.out, self.out.cast("zext", chosen, "i64")
        for lane in range(self.lanes):
            self._store(tuple(out.extract_lanes(word, [lane]) for word in entries), count)
            count = out.binary("add", count, out.binary("and", out.binary("lshr", flags, lane), 1))
        return count

    # Sorting scratch. Each helper takes a run whose size is a power of two.

    def _define_sort(self) -> None:
        with self._function(f"{self.name}.sort", _SCRATCH, _START, _SIZE):
            self._in_registers(sort_vectors)
            if self.count == self.block:
                return
            half = self.out.binary("lshr", _SIZE, 1)
            self._call("sort", _START, half)
            middle = self.out.binary("add", _START, half)
            with self._when("ult", middle, self.count):
                self._call("sort", middle, half)
                # `finish` takes two steps a pass, so an odd one is taken here.
                odd = self.out.binary("and", half, int("01" * 24, 2) * self.block)
                for ways, test in ((2, "ne"), (4, "eq")):
                    with self._when(test, odd, 0):
                        self._merge_pass(ways, mirrored=True)

    def _define_finish(self) -> None:
        """It sorts a bitonic run, of the block's size times a power of four."""
        with self._function(f"{self.name}.finish", _SCRATCH, _START, _SIZE):
            self._in_registers(sort_bitonic_vectors)
            self._merge_pass(4, mirrored=False)

    def _in_registers(
        self, network: Callable[[FunctionBuilder, list[Entries]], list[Entries]]
    ) -> None:
        """If the run is one block, apply the network and return."""
        with self._when("eq", _SIZE, self.block):
            starts = [self.out.binary("add", _START, at) for at in range(0, self.block, self.lanes)]
            for at, entries in zip(starts, network(self.out, [self._load(at) for at in starts])):
                self._store(entries, at)
            self.out.lines += ["ret void", "unreached:"]

    def _merge_pass(self, ways: int, mirrored: bool) -> None:
        """Split the run into bitonic parts that lie in order, and finish each.

        If its halves are sorted rather than the whole bitonic, the second is read from its end.
        """
        out = self.out
        part, end = out.binary("udiv", _SIZE, ways), out.binary("add", _START, _SIZE)
        turned = range(ways // 2 if mirrored else ways, ways)

        def oriented(way: int, x: Entries) -> Entries:
            return shuffle(out, x, x, reversed(range(self.lanes))) if way in turned else x

        with self._loop(0, part, self.lanes) as offset:
            backward = out.binary("sub", out.binary("sub", part, self.lanes), offset)
            places, vectors = [], []
            for way in range(ways):
                first = out.binary("add", _START, out.binary("mul", part, way))
                at = out.binary("add", first, backward if way in turned else offset)
                places.append(self._within_scratch(at))
                vectors.append(oriented(way, self._load(places[-1])))
            across = [(way, ways - 1 - way if mirrored else way + 2) for way in range(ways // 2)]
            for low, high in across + [(0, 1), (2, 3)] * (ways == 4):
                vectors[low], vectors[high] = in_order(out, vectors[low], vectors[high])
            for way, (at, entries) in enumerate(zip(places, vectors)):
                self._store(oriented(way, entries), at)
        with self._loop(_START, self._within_scratch(end), part) as start:
            self._call("finish", start, part)

    def _within_scratch(self, at: Register) -> Register:
        """Every index past the entries reads the one vector of greatest keys that follows them."""
        if self.count == _power_of_two(self.count):
            return at
        return self.out.intrinsic("umin", at, _i64(self.count))
