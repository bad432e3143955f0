"""What a program only reads: constants, weights and what is prepacked from them.

Each is on a device once, however many programs use it, and until the last of them is dropped.
"""

from __future__ import annotations

import hashlib
import uuid
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from tensorweld.ir.types import Array
from tensorweld.runtime.gpu import abi
from tensorweld.runtime.gpu.arrays import bytes_of, uploaded
from tensorweld.runtime.gpu.device import Allocation, Device
from tensorweld.runtime.gpu.executor import Executor, perform


@dataclass(frozen=True, eq=False)
class SharedConstants:
    memories: tuple[Allocation, ...]
    weights: tuple[Array, ...]
    """The arrays whose addresses are in its key. Kept, so that no other array gets those."""


@dataclass(frozen=True, eq=False)
class _Recipe:
    """How to fill some views, if the device does not have their contents already."""

    key: Hashable
    weights: tuple[Array, ...]
    views: tuple[int, ...]
    constant: abi.Constant | None = None
    commands: abi.Commands = ()
    inputs: tuple[_Recipe, ...] = field(default=(), repr=False)


def load_constants(
    device: Device, program: abi.DeviceProgram, executor: Callable[[], Executor]
) -> dict[int, tuple[SharedConstants, Allocation]]:
    """The memory of each read-only view that the program's commands use, with what keeps it."""
    recipes = _recipes(program)
    used = [view for view in abi.views_of(program.commands) if view in recipes]
    with device.loading:
        loader = _Loader(device, program, executor)
        loader.load(list(dict.fromkeys(recipes.values())), {recipes[view] for view in used})
    held = {view: loader.found[recipes[view]] for view in used}
    return {at: (x, x.memories[recipes[at].views.index(at)]) for at, x in held.items()}


def _recipes(program: abi.DeviceProgram) -> dict[int, _Recipe]:
    """For each read-only view. A recipe comes after its inputs."""
    recipes = {
        at: _constant_recipe(at, program.constants[view.position])
        for at, view in enumerate(program.views)
        if view.storage is abi.Storage.CONSTANT
    }
    for initializer in program.initializers:
        touched = abi.views_of(initializer.commands)
        read = [at for at in touched if at in recipes]
        prepacked = (at for at in touched if program.views[at].storage is abi.Storage.PREPACKED)
        filled = tuple(at for at in prepacked if at not in recipes)
        sources = tuple((recipes[at].key, recipes[at].views.index(at)) for at in read)
        sizes = tuple(program.views[at].nbytes for at in filled)
        name = initializer.name or uuid.uuid4().hex
        key = _digest(repr((name, program.flushes_subnormals, sources, sizes)).encode())
        inputs = tuple(dict.fromkeys(recipes[at] for at in read))
        weights = tuple({id(x): x for recipe in inputs for x in recipe.weights}.values())
        recipe = _Recipe(key, weights, filled, None, initializer.commands, inputs)
        recipes.update(dict.fromkeys(filled, recipe))
    return recipes


def _digest(data: bytes | memoryview) -> bytes:
    return hashlib.sha256(data).digest()


def _constant_recipe(view: int, constant: abi.Constant) -> _Recipe:
    array = constant.array
    if constant.name is None:
        return _Recipe(_digest(bytes_of(array).data), (), (view,), constant)
    layout = None if array.flags.c_contiguous else (array.shape, array.strides)
    return _Recipe((array.ctypes.data, array.nbytes, layout), (array,), (view,), constant)


class _Loader:
    def __init__(
        self, device: Device, program: abi.DeviceProgram, executor: Callable[[], Executor]
    ):
        self._device, self._program, self._executor = device, program, executor
        self.found: dict[_Recipe, SharedConstants] = {}

    def load(self, recipes: list[_Recipe], wanted: set[_Recipe]) -> None:
        """A weight that is only repacked is there just for that, so the peak is one weight more."""
        needed, last_reader = set(wanted), dict[_Recipe, _Recipe]()
        for recipe in reversed(recipes):
            if recipe in needed and not self._find(recipe):
                needed.update(recipe.inputs)
                for source in recipe.inputs:
                    last_reader.setdefault(source, recipe)
        for recipe in recipes:
            if recipe in needed and recipe.commands:
                self._obtain(recipe)
                for source in recipe.inputs:
                    if last_reader.get(source) is recipe and source not in wanted:
                        self.found.pop(source, None)
        for recipe in recipes:
            if recipe in wanted:
                self._obtain(recipe)

    def _find(self, recipe: _Recipe) -> bool:
        if shared := self._device.shared.get(recipe.key):
            self.found[recipe] = shared
        return recipe in self.found

    def _obtain(self, recipe: _Recipe) -> SharedConstants:
        if not self._find(recipe):
            if constant := recipe.constant:
                purpose = "a constant" if constant.name is None else f"the weight {constant.name!r}"
                memories: tuple[Allocation, ...] = (
                    uploaded(self._device, constant.array, purpose),
                )
            else:
                memories = self._compute(recipe)
            self.found[recipe] = self._device.shared[recipe.key] = SharedConstants(
                memories, recipe.weights
            )
        return self.found[recipe]

    def _compute(self, recipe: _Recipe) -> tuple[Allocation, ...]:
        device, executor, views = self._device, self._executor(), self._program.views
        memories = [Allocation(device, views[at].nbytes, "weights") for at in recipe.views]
        pairs = [*zip(recipe.views, memories)]
        for source in recipe.inputs:
            pairs += zip(source.views, self._obtain(source).memories)
        for view, memory in pairs:
            executor.set_buffer(view, memory.pointer)
        try:
            perform(executor.prepare(recipe.commands))
        finally:
            device.synchronize()
        for view, _ in pairs:
            executor.set_buffer(view, None)
        return tuple(memories)
