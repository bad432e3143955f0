"""Code for a program whose shapes depend on values: its questions, and a graph for each answer."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Generic, NamedTuple, TypeVar

from tensorweld.compiler.targets import Runner
from tensorweld.ir.module import Graph
from tensorweld.ir.node import Parameter
from tensorweld.ir.region import Region
from tensorweld.ir.types import Array
from tensorweld.runtime.forks import no_fork

_KEPT = 256

Code = TypeVar("Code")
Build = Callable[[Callable[[Region], Array]], Code]
"""Makes the code for a call, asking what it needs to know about the arguments."""
_Path = tuple[Hashable, ...]


class _Question(NamedTuple):
    answer: Callable[[Sequence[Array]], Array]


class DecisionTree(Generic[Code]):
    """Which question comes next depends on the answers so far, so they form a tree.

    A question is an argument's value, or the result of a program of its own.
    """

    def __init__(self, compile_question: Callable[[Graph], Runner]) -> None:
        self._compile = compile_question
        self._steps: OrderedDict[_Path, _Question | Code] = OrderedDict()
        self._lock = threading.RLock()

    def find(self, signature: Hashable, arrays: Sequence[Array]) -> Code | None:
        path: _Path = (signature,)
        while isinstance(step := self._steps.get(path), _Question):
            path += (step.answer(arrays).tobytes(),)
        return step

    def code(self, signature: Hashable, arrays: Sequence[Array], build: Build[Code]) -> Code:
        if (found := self.find(signature, arrays)) is not None:
            return found
        with no_fork(), self._lock:
            found = self.find(signature, arrays)  # Another thread may have been building it.
            return self._grow((signature,), arrays, build) if found is None else found

    def _grow(self, path: _Path, arrays: Sequence[Array], build: Build[Code]) -> Code:
        def ask(region: Region) -> Array:
            nonlocal path
            step = self._steps.get(path)
            question = step if isinstance(step, _Question) else self._question(region)
            self._keep(path, question)
            answer = question.answer(arrays).copy()
            path += (answer.tobytes(),)
            return answer

        code = build(ask)
        self._keep(path, code)
        return code

    def _question(self, region: Region) -> _Question:
        (result,) = region.results
        if isinstance(result, Parameter):
            return _Question(lambda arrays: arrays[result.index])
        run = self._compile(Graph(region)).run
        return _Question(lambda arrays: run(*arrays)[0])

    def _keep(self, path: _Path, step: _Question | Code) -> None:
        self._steps[path] = step
        self._steps.move_to_end(path)
        while len(self._steps) > max(_KEPT, 2 * len(path)):
            self._steps.popitem(last=False)
