"""Bufferization: gives each tensor a buffer, in place where that is safe, and inserts copies."""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import field, replace

from tensorweld.dataclass import dataclass
from tensorweld.fusion.ordering import readers_first
from tensorweld.ir.opt_bisect import OptKind, should_run
from tensorweld.ir.scalars import Tensor
from tensorweld.ir.steps import Block, Branch, Kernel, Loop, Program, Step
from tensorweld.memory import reasons
from tensorweld.memory.buffers import SMALL, Buffer, Copy, MemorySpace, Swap, parallel_move
from tensorweld.memory.donation import Donations, alias_roots, choose_aliases, updated_pairs
from tensorweld.memory.in_place import may_overwrite, may_update
from tensorweld.memory.reasons import MissedInPlace


@dataclass(frozen=True)
class Bufferized:
    main: Block
    buffer_of: Mapping[Tensor, Buffer]
    buffers: Sequence[Buffer]
    aliases: tuple[tuple[int, int], ...]
    """Pairs of a result and the donated parameter that holds it."""
    missed_in_place: tuple[MissedInPlace, ...]
    param_count: int


def bufferize(program: Program, donations: Donations, has_registers: bool = True) -> Bufferized:
    """`donations` has the parameters that may be overwritten.

    A small carry is cheap to copy if it stays in a register, as it cannot between a GPU's launches.
    """
    donated, evicted = donations, set[Tensor]()
    while True:
        known = len(evicted)
        done = _Bufferizer(evicted, SMALL * has_registers).program(program, donations)
        # A donated argument may be clobbered only if a result aliases it.
        returned = {param for _, param in done.aliases}
        clobbered = {n for n in donations if done.buffers[n].is_written} - returned
        if len(evicted) > known:
            continue
        if not clobbered:
            kept = tuple(reasons.not_returned(n) for n in donated if n not in returned)
            return replace(done, missed_in_place=done.missed_in_place + kept)
        donations = {n: donation for n, donation in donations.items() if n not in clobbered}


@dataclass
class _BlockState:
    """Liveness and buffer contents, as one block is walked."""

    block: Block
    last_use: dict[Tensor, int]
    hints: dict[Tensor, Buffer]
    occupant: dict[Buffer, Tensor]
    """For each buffer that the block may change, the latest tensor in it."""
    at: int = 0
    steps: list[Step] = field(default_factory=list)

    def is_free(self, buffer: Buffer) -> bool:
        return buffer not in self.occupant or self.last_use.get(self.occupant[buffer], -1) < self.at

    def last_reader(self, tensor: Tensor) -> Step | None:
        at = self.last_use[tensor]
        return self.block.steps[at] if at < len(self.block.steps) else None


def _hints(
    block: Block, destinations: Sequence[Buffer | None], evicted: Container[Tensor]
) -> dict[Tensor, Buffer]:
    """Destination passing: each result's buffer, propagated back through in-place updates."""
    hints = {tensor: to for tensor, to in [*zip(block.results, destinations)][::-1] if to}
    for step in reversed(block.steps):
        for tensor, source in updated_pairs(step):
            if tensor in evicted and tensor in hints and hints[tensor].is_argument:
                del hints[tensor]
            elif tensor in hints:
                hints.setdefault(source, hints[tensor])
    return hints


class _Bufferizer:
    def __init__(self, evicted: set[Tensor], small: int) -> None:
        self._small, self._evicted = small, evicted
        """Loop outputs that may not live in an argument's buffer. Adding one forces another run."""
        self._buffer_of: dict[Tensor, Buffer] = {}
        self._buffers: list[Buffer] = []
        self._clock = 0
        self._swaps: list[Swap] = []
        self._missed_in_place: list[MissedInPlace] = []

    def program(self, program: Program, donations: Donations) -> Bufferized:
        for n, param in enumerate(program.params):
            self._buffer_of[param] = buffer = Buffer(param, MemorySpace.ARGUMENT, n, n in donations)
            self._buffers.append(buffer)
        pairs, results = choose_aliases(program, donations), program.main.results
        wanted = [self._buffers[pairs[n]] if n in pairs else None for n in range(len(results))]
        state = self._block(program.main, [program.params[n] for n in donations], wanted)
        aliases = self._place_results(state, program, donations, pairs)
        self._join_lifetimes()
        main, missed = Block(tuple(state.steps), ()), tuple(self._missed_in_place)
        return Bufferized(
            main, self._buffer_of, self._buffers, aliases, missed, len(program.params)
        )

    def _place_results(
        self, state: _BlockState, program: Program, donations: Donations, pairs: Mapping[int, int]
    ) -> tuple[tuple[int, int], ...]:
        """Put each result in a buffer of the caller's. Returns the input-output aliases."""
        results, held, late = program.main.results, dict[int, int](), dict[int, int]()
        required = {n: param for n, param in pairs.items() if donations[param].is_required}
        for n, buffer in enumerate(map(self._buffer, results)):
            donation = donations.get(param := buffer.position) if buffer.is_argument else None
            if donation and n in donation.results and required.get(n, param) == param:
                held.setdefault(param, n)
        placed = set(held.values())
        for n, tensor in enumerate(results):
            buffer, position = self._buffer(tensor), len(program.params) + n
            is_pinned = buffer.is_swapped or buffer.wants_registers
            if n in placed:
                continue
            if buffer.space is MemorySpace.ARENA and not is_pinned and n not in required:
                buffer.space, buffer.position = MemorySpace.ARGUMENT, position
            elif n in pairs and pairs[n] not in held:
                late[pairs[n]] = n
            elif tensor.size:
                self._buffers.append(result := Buffer(tensor, MemorySpace.ARGUMENT, position))
                reason = reasons.result_copied(n, buffer, tensor)
                self._emit(state, Copy(buffer, result, reason, tensor.location))
        # These come last, since other results may still be read from the arguments.
        sources = [self._buffer(results[n]) for n in late.values()]
        to = [self._buffers[param] for param in late]
        for step in parallel_move(sources, to, (), self._new_buffer, reasons.MISPLACED_RESULT):
            self._emit(state, step)
        return tuple((n, param) for param, n in (held | late).items())

    def _join_lifetimes(self) -> None:
        """Buffers that swap pointers all get the union of their live ranges."""
        changed = True
        while changed:
            changed = False
            for swap in self._swaps:
                span = min(s.first for s in swap.sources), max(s.last for s in swap.sources)
                for buffer in swap.sources:
                    changed |= (buffer.first, buffer.last) != span
                    buffer.first, buffer.last = span

    def _new_buffer(self, tensor: Tensor) -> Buffer:
        self._buffers.append(buffer := Buffer(tensor, first=self._clock, last=self._clock))
        return buffer

    def _buffer(self, tensor: Tensor) -> Buffer:
        if tensor not in self._buffer_of:
            assert tensor.is_constant or not tensor.size, "a tensor was never written"
            self._buffer_of[tensor] = buffer = self._new_buffer(tensor)
            buffer.space, buffer.is_writable = MemorySpace.CONSTANT, False
        return self._buffer_of[tensor]

    def _emit(self, state: _BlockState, step: Step) -> None:
        if isinstance(step, Copy):
            touched, written = [step.source], [step.destination]
        elif isinstance(step, Swap):
            touched, written = [], list(step.sources)
            self._swaps.append(step)
            for buffer in written:
                buffer.is_swapped = True
        else:
            touched, written = [*map(self._buffer, step.reads)], [*map(self._buffer, step.writes)]
        for buffer in touched + written:
            buffer.last = self._clock
        for buffer in written:
            buffer.is_written = True
        state.steps.append(step)
        self._clock += 1

    def _block(
        self, block: Block, owned: Iterable[Tensor], destinations: Sequence[Buffer | None]
    ) -> _BlockState:
        occupant = {self._buffer(tensor): tensor for tensor in owned}
        hints = _hints(block, destinations, self._evicted)
        replaced = {
            tensor: occupant[buffer]
            for tensor, buffer in hints.items()
            if buffer in occupant and (buffer.nbytes > self._small or buffer.is_argument)
        }
        block = readers_first(block, replaced) if replaced else block
        last_use = {
            tensor: at for at, step in enumerate(block.steps) for tensor in step.reads + step.writes
        }
        last_use.update(dict.fromkeys(block.results, len(block.steps)))
        state = _BlockState(block, last_use, hints, occupant)
        for state.at, step in enumerate(block.steps):
            placed = step
            if isinstance(step, Loop):
                placed = self._loop(state, step)
            elif isinstance(step, Branch):
                placed = self._branch(state, step)
            else:
                for tensor in step.writes:
                    if tensor not in self._buffer_of:
                        self._hold(state, tensor, self._place(state, step, tensor))
            self._emit(state, step)
            state.steps[-1] = placed
        return state

    def _hold(self, state: _BlockState, tensor: Tensor, buffer: Buffer) -> None:
        self._buffer_of[tensor], state.occupant[buffer] = buffer, tensor

    def _dies_here(self, state: _BlockState, tensor: Tensor) -> bool:
        return tensor in self._buffer_of and not self._conflict(state, tensor)

    def _unused_buffer(self, state: _BlockState, tensor: Tensor) -> Buffer:
        hint = state.hints.get(tensor)
        if not hint or not hint.is_writable:
            return self._new_buffer(tensor)
        if state.is_free(hint):
            if should_run(OptKind.PASS_DESTINATION, tensor):
                return hint
        elif tensor.size > 1:
            old = state.occupant[hint]
            conflict = self._conflict(state, old) or reasons.READS_ELSEWHERE
            reason = f"it is not written over {reasons.named(hint, old)}: {conflict}"
            self._missed_in_place.append(MissedInPlace(tensor.location, reason))
        return self._new_buffer(tensor)

    def _conflict(self, state: _BlockState, tensor: Tensor) -> str | None:
        """Why the current step cannot reuse the tensor's buffer, whatever its access pattern."""
        buffer = self._buffer(tensor)
        if not buffer.is_writable:
            return reasons.read_only(buffer)
        if state.occupant.get(buffer) is not tensor:
            return reasons.FROM_OUTSIDE
        if state.last_use[tensor] != state.at:
            return reasons.still_needed(state.last_reader(tensor))
        return None

    def _update_buffer(
        self, state: _BlockState, step: Step, tensor: Tensor, base: Tensor
    ) -> Buffer:
        # Of several tensors that start from one base, only the last may take its buffer.
        pending = [x for x, source in updated_pairs(step) if source is base]
        is_last = sum(x not in self._buffer_of for x in pending) == 1
        conflict = self._conflict(state, base) or (None if is_last else reasons.SHARED_START)
        if not conflict and base in step.uses and not isinstance(step, Kernel):
            conflict = reasons.READ_TOO
        elif not conflict and isinstance(step, Kernel) and not may_update(step, tensor, base):
            conflict = reasons.READS_ELSEWHERE
        if not conflict and not should_run(OptKind.IN_PLACE, tensor, base):
            conflict = reasons.TURNED_OFF
        return self._copy_of(state, tensor, base, conflict) if conflict else self._buffer(base)

    def _copy_of(self, state: _BlockState, tensor: Tensor, base: Tensor, conflict: str) -> Buffer:
        buffer, source = self._unused_buffer(state, tensor), self._buffer(base)
        if tensor.size:
            reason = f"{reasons.named(source, base)} cannot be changed in place: {conflict}"
            self._emit(state, Copy(source, buffer, reason, tensor.location))
        return buffer

    def _place(self, state: _BlockState, step: Step, tensor: Tensor) -> Buffer:
        if tensor.base:
            return self._update_buffer(state, step, tensor, tensor.base)
        hint = state.hints.get(tensor)
        if isinstance(step, Kernel) and not (hint and state.is_free(hint)):
            dying = [t for t in step.uses if self._dies_here(state, t) and t not in step.writes]
            for old in sorted(dying, key=lambda t: self._buffer(t) is not hint):
                buffer = self._buffer(old)
                is_worth_it = tensor.nbytes > SMALL or buffer.is_argument or buffer is hint
                fits = is_worth_it and old not in step.consumes and may_overwrite(step, tensor, old)
                if fits and should_run(OptKind.IN_PLACE, tensor, old):
                    return buffer
        return self._unused_buffer(state, tensor)

    def _move(self, state: _BlockState, results: Sequence[Tensor], to: Sequence[Buffer]) -> Block:
        sources = [self._buffer(tensor) for tensor in results]
        for buffer in sources:
            buffer.last = self._clock
        reason = reasons.MISPLACED_YIELD
        for step in parallel_move(sources, to, state.occupant, self._new_buffer, reason):
            self._emit(state, step)
        return Block(tuple(state.steps), ())

    def _loop(self, state: _BlockState, loop: Loop) -> Loop:
        first = alias_roots(loop.body)
        for init, carried, result, output in zip(
            loop.inits, loop.carried, loop.body.results, loop.outputs
        ):
            if self._buffer(init).is_argument and output in self._evicted:
                conflict = self._conflict(state, init) or reasons.CARRY_MOVES
                buffer = self._copy_of(state, output, init, conflict)
            else:
                buffer = self._update_buffer(state, loop, output, init)
            self._hold(state, output, buffer)
            self._buffer_of[carried], buffer.is_carried = buffer, True
            # A carry with partial updates is indexed, so it cannot be promoted to registers.
            buffer.wants_registers |= buffer.nbytes <= SMALL and first.get(result) is not carried
        buffers = [self._buffer(tensor) for tensor in loop.carried]
        test = Block(tuple(self._block(loop.test, (), ()).steps), loop.test.results)
        self._buffer(test.results[0]).last = self._clock
        self._clock += 1
        body = self._block(loop.body, loop.carried, buffers)
        for result, buffer, output in zip(loop.body.results, buffers, loop.outputs):
            # An argument's pointer cannot be swapped, so it suits only a carry updated in place.
            if buffer.is_argument and self._buffer(result) is not buffer:
                self._evicted.add(output)
        return replace(loop, test=test, body=self._move(body, loop.body.results, buffers))

    def _branch(self, state: _BlockState, branch: Branch) -> Branch:
        owned = [tensor for tensor in branch.uses if self._dies_here(state, tensor)]
        owned = [tensor for tensor in owned if should_run(OptKind.REUSE_BUFFER, tensor, branch)]
        self._clock += 1
        buffers: list[Buffer] = []
        arms = []
        hints = [state.hints.get(output) for output in branch.outputs]
        hints = [
            x if x and (state.is_free(x) or state.occupant[x] in owned) else None for x in hints
        ]
        for arm in branch.arms:
            inner = self._block(arm, owned, buffers or hints)
            for tensor in arm.results[len(buffers) :]:
                buffer = self._buffer(tensor)
                is_own = buffer in inner.occupant and buffer not in buffers
                buffers.append(buffer if is_own else self._new_buffer(tensor))
            arms.append(self._move(inner, arm.results, buffers))
        for output, buffer in zip(branch.outputs, buffers):
            self._hold(state, output, buffer)
        return replace(branch, arms=tuple(arms))
