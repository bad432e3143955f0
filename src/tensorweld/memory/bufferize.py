"""Gives each tensor a slot, in place of a dead one where that is safe, and inserts the copies."""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from tensorweld.fusion.ordering import readers_first
from tensorweld.ir.decisions import Way, allows
from tensorweld.ir.scalars import Tensor
from tensorweld.ir.steps import Block, Branch, Kernel, Loop, Program, Step
from tensorweld.memory import reasons
from tensorweld.memory.offers import Offer, origins, pair_up
from tensorweld.memory.reasons import Refusal
from tensorweld.memory.reuse import may_overwrite, may_update
from tensorweld.memory.slots import SMALL, Copy, Home, Slot, Swap, parallel_move


@dataclass(frozen=True)
class Bufferized:
    main: Block
    slot_of: Mapping[Tensor, Slot]
    slots: Sequence[Slot]
    aliases: tuple[tuple[int, int], ...]
    """Pairs of a result and the donated parameter that holds it."""
    refusals: tuple[Refusal, ...]
    param_count: int


def bufferize(program: Program, offers: Mapping[int, Offer]) -> Bufferized:
    """`offers` has the parameters that may be overwritten."""
    offered, moving = offers, set[Tensor]()
    while True:
        known = len(moving)
        done = _Bufferizer(moving).program(program, offers)
        # The caller gives up a buffer only in return for a result.
        returned = {param for _, param in done.aliases}
        spoiled = {n for n in offers if done.slot_of[program.params[n]].is_written} - returned
        if len(moving) > known:
            continue
        if not spoiled:
            kept = tuple(reasons.not_returned(n) for n in offered if n not in returned)
            return replace(done, refusals=done.refusals + kept)
        offers = {param: offer for param, offer in offers.items() if param not in spoiled}


@dataclass
class _Frame:
    """The state of one block."""

    block: Block
    last_use: dict[Tensor, int]
    hints: dict[Tensor, Slot]
    holder: dict[Slot, Tensor]
    """For each slot that the block may change, the latest tensor in it."""
    at: int = 0
    steps: list[Step] = field(default_factory=list)

    def is_free(self, slot: Slot) -> bool:
        return slot not in self.holder or self.last_use.get(self.holder[slot], -1) < self.at

    def last_reader(self, tensor: Tensor) -> Step | None:
        at = self.last_use[tensor]
        return self.block.steps[at] if at < len(self.block.steps) else None


def _hints(
    block: Block, destinations: Sequence[Slot | None], moving: Container[Tensor]
) -> dict[Tensor, Slot]:
    """Where the block's results must end up, passed back to all that becomes them in place."""
    hints = {tensor: slot for tensor, slot in [*zip(block.results, destinations)][::-1] if slot}
    for step in reversed(block.steps):
        sources = step.inits if isinstance(step, Loop) else [t.base for t in step.writes]
        for tensor, source in zip(step.writes, sources):
            if tensor in moving and tensor in hints and hints[tensor].home is Home.ARGUMENT:
                del hints[tensor]
            elif source and tensor in hints:
                hints.setdefault(source, hints[tensor])
    return hints


class _Bufferizer:
    def __init__(self, moving: set[Tensor]) -> None:
        self._moving = moving
        """The finals of carries that cannot stay in an argument. A new one spoils this attempt."""
        self._slot_of: dict[Tensor, Slot] = {}
        self._slots: list[Slot] = []
        self._clock = 0
        self._swaps: list[Swap] = []
        self._refusals: list[Refusal] = []

    def program(self, program: Program, offers: Mapping[int, Offer]) -> Bufferized:
        for n, param in enumerate(program.params):
            self._slot_of[param] = slot = Slot(param, Home.ARGUMENT, n, n in offers)
            self._slots.append(slot)
        pairs, results = pair_up(program, offers), program.main.results
        wanted = [self._slots[pairs[n]] if n in pairs else None for n in range(len(results))]
        frame = self._block(program.main, [program.params[n] for n in offers], wanted)
        aliases = self._deliver(frame, program, offers, pairs)
        self._join_lifetimes()
        main = Block(tuple(frame.steps), ())
        refusals = tuple(self._refusals)
        return Bufferized(main, self._slot_of, self._slots, aliases, refusals, len(program.params))

    def _deliver(
        self, frame: _Frame, program: Program, offers: Mapping[int, Offer], pairs: Mapping[int, int]
    ) -> tuple[tuple[int, int], ...]:
        """Put each result in memory that the caller sees. Returns those that are in arguments."""
        results, held, late = program.main.results, dict[int, int](), dict[int, int]()
        required = {n: param for n, param in pairs.items() if offers[param].is_required}
        for n, slot in enumerate(map(self._slot, results)):
            offer = offers.get(slot.position) if slot.home is Home.ARGUMENT else None
            if offer and n in offer.results and required.get(n, slot.position) == slot.position:
                held.setdefault(slot.position, n)
        placed = set(held.values())
        for n, tensor in enumerate(results):
            slot, position = self._slot(tensor), len(program.params) + n
            is_ours = slot.home is Home.ARENA and not slot.is_swapped and not slot.wants_registers
            if n in placed:
                continue
            if is_ours and n not in required:
                slot.home, slot.position = Home.ARGUMENT, position
            elif n in pairs and pairs[n] not in held:
                late[pairs[n]] = n
            elif tensor.size:
                self._slots.append(result := Slot(tensor, Home.ARGUMENT, position))
                reason = reasons.result_copied(n, slot, tensor)
                self._emit(frame, Copy(slot, result, reason, tensor.location))
        # These come last, since other results may still be read from the arguments.
        sources = [self._slot(results[n]) for n in late.values()]
        to = [self._slots[param] for param in late]
        for step in parallel_move(sources, to, (), self._new_slot, reasons.MISPLACED_RESULT):
            self._emit(frame, step)
        return tuple((n, param) for param, n in (held | late).items())

    def _join_lifetimes(self) -> None:
        """Slots that trade memory need all of it for as long as any of them lives."""
        changed = True
        while changed:
            changed = False
            for swap in self._swaps:
                span = min(s.first for s in swap.sources), max(s.last for s in swap.sources)
                for slot in swap.sources:
                    changed |= (slot.first, slot.last) != span
                    slot.first, slot.last = span

    def _new_slot(self, tensor: Tensor) -> Slot:
        self._slots.append(slot := Slot(tensor, first=self._clock, last=self._clock))
        return slot

    def _slot(self, tensor: Tensor) -> Slot:
        if tensor not in self._slot_of:
            assert tensor.is_constant or not tensor.size, "a tensor was never written"
            self._slot_of[tensor] = slot = self._new_slot(tensor)
            slot.home, slot.is_writable = Home.CONSTANT, False
        return self._slot_of[tensor]

    def _emit(self, frame: _Frame, step: Step) -> None:
        if isinstance(step, Copy):
            touched, written = [step.source], [step.destination]
        elif isinstance(step, Swap):
            touched, written = [], list(step.sources)
            self._swaps.append(step)
            for slot in written:
                slot.is_swapped = True
        else:
            touched, written = [*map(self._slot, step.reads)], [*map(self._slot, step.writes)]
        for slot in touched + written:
            slot.last = self._clock
        for slot in written:
            slot.is_written = True
        frame.steps.append(step)
        self._clock += 1

    def _block(
        self, block: Block, owned: Iterable[Tensor], destinations: Sequence[Slot | None]
    ) -> _Frame:
        holder = {self._slot(tensor): tensor for tensor in owned}
        hints = _hints(block, destinations, self._moving)
        replaced = {
            tensor: holder[slot]
            for tensor, slot in hints.items()
            if slot in holder and (slot.nbytes > SMALL or slot.home is Home.ARGUMENT)
        }
        block = readers_first(block, replaced) if replaced else block
        last_use = {
            tensor: at for at, step in enumerate(block.steps) for tensor in step.reads + step.writes
        }
        last_use.update(dict.fromkeys(block.results, len(block.steps)))
        frame = _Frame(block, last_use, hints, holder)
        for frame.at, step in enumerate(block.steps):
            placed = step
            if isinstance(step, Loop):
                placed = self._loop(frame, step)
            elif isinstance(step, Branch):
                placed = self._branch(frame, step)
            else:
                for tensor in step.writes:
                    if tensor not in self._slot_of:
                        self._hold(frame, tensor, self._place(frame, step, tensor))
            self._emit(frame, step)
            frame.steps[-1] = placed
        return frame

    def _hold(self, frame: _Frame, tensor: Tensor, slot: Slot) -> None:
        self._slot_of[tensor], frame.holder[slot] = slot, tensor

    def _dies_here(self, frame: _Frame, tensor: Tensor) -> bool:
        return tensor in self._slot_of and not self._obstacle(frame, tensor)

    def _unused_slot(self, frame: _Frame, tensor: Tensor) -> Slot:
        hint = frame.hints.get(tensor)
        if not hint or not hint.is_writable:
            return self._new_slot(tensor)
        if frame.is_free(hint):
            return hint if allows(Way.DELIVER, tensor) else self._new_slot(tensor)
        if tensor.size > 1:
            old = frame.holder[hint]
            obstacle = self._obstacle(frame, old) or reasons.READS_ELSEWHERE
            reason = f"it is not written over {reasons.named(hint, old)}: {obstacle}"
            self._refusals.append(Refusal(tensor.location, reason))
        return self._new_slot(tensor)

    def _obstacle(self, frame: _Frame, tensor: Tensor) -> str | None:
        """Why the present step cannot have the tensor's memory, whatever it does with it."""
        slot = self._slot(tensor)
        if not slot.is_writable:
            return reasons.read_only(slot)
        if frame.holder.get(slot) is not tensor:
            return reasons.FROM_OUTSIDE
        if frame.last_use[tensor] != frame.at:
            return reasons.still_needed(frame.last_reader(tensor))
        return None

    def _starting_as(self, frame: _Frame, step: Step, tensor: Tensor, base: Tensor) -> Slot:
        is_last = step.consumes.count(base) == 1 or base not in step.consumes[self._taken(step) :]
        obstacle = self._obstacle(frame, base) or (None if is_last else reasons.SHARED_START)
        if not obstacle and base in step.uses and not isinstance(step, Kernel):
            obstacle = reasons.READ_TOO
        elif not obstacle and isinstance(step, Kernel) and not may_update(step, tensor, base):
            obstacle = reasons.READS_ELSEWHERE
        if not obstacle and not allows(Way.OVERWRITE, tensor, base):
            obstacle = reasons.TURNED_OFF
        return self._copy_of(frame, tensor, base, obstacle) if obstacle else self._slot(base)

    def _taken(self, step: Step) -> int:
        """How many of what the step consumes are accounted for, with the one at hand."""
        return 1 + sum(t in self._slot_of for t in step.writes if t.base or isinstance(step, Loop))

    def _copy_of(self, frame: _Frame, tensor: Tensor, base: Tensor, obstacle: str) -> Slot:
        slot, source = self._unused_slot(frame, tensor), self._slot(base)
        if tensor.size:
            reason = f"{reasons.named(source, base)} cannot be changed in place: {obstacle}"
            self._emit(frame, Copy(source, slot, reason, tensor.location))
        return slot

    def _place(self, frame: _Frame, step: Step, tensor: Tensor) -> Slot:
        if tensor.base:
            return self._starting_as(frame, step, tensor, tensor.base)
        hint = frame.hints.get(tensor)
        if isinstance(step, Kernel) and not (hint and frame.is_free(hint)):
            dying = [t for t in step.uses if self._dies_here(frame, t) and t not in step.writes]
            for old in sorted(dying, key=lambda t: self._slot(t) is not hint):
                is_worth_it = tensor.nbytes > SMALL or self._slot(old).home is Home.ARGUMENT
                is_worth_it = is_worth_it or self._slot(old) is hint
                fits = is_worth_it and old not in step.consumes and may_overwrite(step, tensor, old)
                if fits and allows(Way.OVERWRITE, tensor, old):
                    return self._slot(old)
        return self._unused_slot(frame, tensor)

    def _move(self, frame: _Frame, results: Sequence[Tensor], to: Sequence[Slot]) -> Block:
        sources = [self._slot(tensor) for tensor in results]
        for slot in sources:
            slot.last = self._clock
        for step in parallel_move(
            sources, to, frame.holder, self._new_slot, reasons.MISPLACED_YIELD
        ):
            self._emit(frame, step)
        return Block(tuple(frame.steps), ())

    def _loop(self, frame: _Frame, loop: Loop) -> Loop:
        first = origins(loop.body)
        for init, carried, result, final in zip(
            loop.inits, loop.carried, loop.body.results, loop.outputs
        ):
            if self._slot(init).home is Home.ARGUMENT and final in self._moving:
                slot = self._copy_of(
                    frame, final, init, self._obstacle(frame, init) or reasons.CARRY_MOVES
                )
            else:
                slot = self._starting_as(frame, loop, final, init)
            self._hold(frame, final, slot)
            self._slot_of[carried], slot.is_carried = slot, True
            # A carry that is updated piece by piece is indexed, which takes memory anyway.
            slot.wants_registers |= slot.nbytes <= SMALL and first.get(result) is not carried
        slots = [self._slot(tensor) for tensor in loop.carried]
        test = Block(tuple(self._block(loop.test, (), ()).steps), loop.test.results)
        self._slot(test.results[0]).last = self._clock
        self._clock += 1
        body = self._block(loop.body, loop.carried, slots)
        for result, slot, final in zip(loop.body.results, slots, loop.outputs):
            # An argument's memory cannot be swapped, so it only suits a carry that never moves.
            if slot.home is Home.ARGUMENT and self._slot(result) is not slot:
                self._moving.add(final)
        return replace(loop, test=test, body=self._move(body, loop.body.results, slots))

    def _branch(self, frame: _Frame, branch: Branch) -> Branch:
        owned = [tensor for tensor in branch.uses if self._dies_here(frame, tensor)]
        owned = [tensor for tensor in owned if allows(Way.RELEASE, tensor, branch)]
        self._clock += 1
        slots: list[Slot] = []
        arms = []
        hints = [frame.hints.get(final) for final in branch.outputs]
        hints = [x if x and (frame.is_free(x) or frame.holder[x] in owned) else None for x in hints]
        for arm in branch.arms:
            inner = self._block(arm, owned, slots or hints)
            for tensor in arm.results[len(slots) :]:
                slot = self._slot(tensor)
                slots.append(
                    slot if slot in inner.holder and slot not in slots else self._new_slot(tensor)
                )
            arms.append(self._move(inner, arm.results, slots))
        for final, slot in zip(branch.outputs, slots):
            self._hold(frame, final, slot)
        return replace(branch, arms=tuple(arms))
