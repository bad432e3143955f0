"""If-conversion of commands: control flow that needs neither the host nor a driver's help.

A predicated kernel returns at once unless a word of memory, the *state*, has a given value.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from tensorweld.backends.gpu.code import KernelBuilder
from tensorweld.backends.gpu.grid import ceil_div
from tensorweld.backends.gpu.module import ModuleState, launch_of
from tensorweld.backends.gpu.schedules import threads_for
from tensorweld.ir import ops
from tensorweld.ir.index import within
from tensorweld.ir.scalars import Tensor, from_index
from tensorweld.ir.types import I32, U8, U16, U32, U64
from tensorweld.runtime.gpu import abi

_MOST_IDLE_COMMANDS = 256
"""Past this, launching kernels that do nothing costs more than a wait."""
_COMMANDS_FOR_A_SWITCH = 8
"""A conditional node takes as long as launching so many."""
_WORDS = {1: U8, 2: U16, 4: U32, 8: U64}
_NO_ARM = -1


class Trip(NamedTuple):
    """One trip of a loop that is unrolled until its double buffers are back where they started."""

    commands: abi.Commands
    epilogue: abi.Commands
    """The copies that put them back, if the loop ends after this trip."""


class _Predicate(NamedTuple):
    state: int
    value: int


def can_predicate(commands: abi.Commands) -> bool:
    plain = abi.Launch | abi.Memcpy | abi.For | abi.Switch
    is_plain = all(isinstance(command, plain) for command in abi.all_commands(commands))
    return is_plain and abi.unrolled_size(commands) <= _MOST_IDLE_COMMANDS


class Predicator:
    def __init__(self, module: ModuleState) -> None:
        self._module, self._device = module, module.source.device

    def loop(self, test: abi.Commands, condition: int, trips: Sequence[Trip]) -> abi.Commands:
        """Each trip ends with its test. The state is 0 until a test fails, and then says which."""
        state = self._module.new_temporary(I32.itemsize)
        running, body, after = _Predicate(state, 0), list[abi.Command](), list[abi.Command]()
        for ended, trip in enumerate(trips, 2):
            body += self._under(running, (*trip.commands, self._set(state, condition, ended, 0)))
            after += self._under(_Predicate(state, ended), trip.epilogue)
        loop = abi.While((), condition, tuple(body), is_predicated=True)
        return *test, self._set(state, condition, 1, 0), loop, *after

    def without_switches(self, commands: abi.Commands) -> abi.Commands:
        """Each that remains is a conditional node, or else makes the host wait."""
        return self._under(None, commands)

    def _is_predicated(self, switch: abi.Switch) -> bool:
        is_short = abi.unrolled_size([switch]) <= _COMMANDS_FOR_A_SWITCH
        return (is_short or not self._device.can_branch) and can_predicate((switch,))

    def _under(self, predicate: _Predicate | None, commands: abi.Commands) -> abi.Commands:
        return tuple(x for command in commands for x in self._command(predicate, command))

    def _command(self, predicate: _Predicate | None, x: abi.Command) -> Iterator[abi.Command]:
        match x:
            case abi.Switch(index, arms) if self._is_predicated(x):
                state = self._module.new_temporary(I32.itemsize)
                if predicate:
                    yield self._set(state, index, _NO_ARM, _NO_ARM)
                yield from self._command(predicate, self._choose(state, index, len(arms) - 1))
                for number, arm in enumerate(arms):
                    yield from self._under(_Predicate(state, number), arm)
            case abi.Switch():
                yield replace(x, arms=tuple(self._under(predicate, arm) for arm in x.arms))
            case abi.While():
                yield replace(x, test=self._under(None, x.test), body=self._under(None, x.body))
            case abi.For():
                yield replace(x, body=self._under(predicate, x.body))
            case abi.Memcpy() if predicate:
                if nbytes := self._module.views[x.source].nbytes:
                    yield from self._command(predicate, self._copy(x, nbytes))
            case abi.Launch() if predicate:
                views, integers = (predicate.state, *x.views), (*x.integers, predicate.value)
                kernel = self._module.source.predicated(x.kernel)
                yield replace(x, kernel=kernel, views=views, integers=integers)
            case _:
                yield x

    def _reading(self, index: int) -> tuple[KernelBuilder, Tensor, Tensor]:
        code = KernelBuilder(self._module.source, 1)
        given, state = Tensor((), _WORDS[self._module.views[index].nbytes]), Tensor((), I32)
        code.pointer([given], is_written=False)
        code.pointer([state], is_written=True)
        return code, given, state

    def _set(self, state: int, flag: int, if_zero: int, otherwise: int) -> abi.Launch:
        code, given, to = self._reading(flag)
        first, second = (from_index(code.integer(I32.limits[1]), I32) for _ in range(2))
        code.write(to, ops.Select(code.read(given).eq(0), first, second))
        return launch_of(code.finish("set_state"), (flag, state), (if_zero, otherwise))

    def _choose(self, state: int, index: int, last: int) -> abi.Launch:
        code, given, to = self._reading(index)
        chosen = ops.Min(ops.convert(code.read(given), U64), ops.scalar(last, U64))
        code.write(to, ops.convert(chosen, I32))
        return launch_of(code.finish("choose_arm"), (index, state))

    def _copy(self, copy: abi.Memcpy, nbytes: int) -> abi.Launch:
        word = next(x for size, x in reversed(_WORDS.items()) if nbytes % size == 0)
        size = nbytes // word.itemsize
        code = KernelBuilder(self._module.source, threads_for(size, self._device))
        source, destination = Tensor((size,), word), Tensor((size,), word)
        code.pointer([source], is_written=False)
        code.pointer([destination], is_written=True)
        place = code.workgroup(ceil_div(size, code.threads)) * code.threads + code.thread
        with code.when(within(place, 0, size - 1)):
            code.write(destination, code.read(source, place), place)
        launch = launch_of(code.finish("copy"), (copy.source, copy.destination))
        return replace(launch, origin=copy.origin)
