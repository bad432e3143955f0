"""Code for a program whose shapes depend on values: its questions, and a graph for each answer."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from tensorweld.compiler.targets import Runner
from tensorweld.frontends.stages import Ask, Stage
from tensorweld.ir.module import Graph
from tensorweld.ir.node import Parameter
from tensorweld.ir.types import Array
from tensorweld.runtime.abi import Stats
from tensorweld.runtime.forks import no_fork

_KEPT = 256

Code = TypeVar("Code")
Build = Callable[[Ask], Code]
"""Makes the code for a call, asking what it needs to know about the arguments."""
_Path = tuple[Hashable, ...]


class _Question(NamedTuple):
    runner: Runner
    operands: tuple[int, ...]


class Walk:
    """One call's way down the tree."""

    def __init__(self, signature: Hashable, arguments: Sequence[Array]) -> None:
        self.path: _Path = (signature,)
        self.arrays = list(arguments)
        """The arguments, and then the results of each question."""
        self.runners: list[Runner] = []

    def answer(self, question: _Question) -> Array:
        results = question.runner.run(*[self.arrays[at] for at in question.operands])
        self.arrays += results
        self.runners.append(question.runner)
        answer = np.array(results[0])
        self.path += (answer.tobytes(),)
        return answer


class DecisionTree(Generic[Code]):
    """Which question comes next depends on the answers so far, so they form a tree.

    A question is an argument's value, or the result of a stage of the program.
    """

    def __init__(self, compile_question: Callable[[Graph], Runner]) -> None:
        self._compile = compile_question
        self._steps: OrderedDict[_Path, _Question | Code] = OrderedDict()
        self._lock = threading.RLock()

    def find(self, walk: Walk) -> Code | None:
        """Goes on as far as the tree does."""
        while isinstance(step := self._steps.get(walk.path), _Question):
            walk.answer(step)
        return step

    def code(self, walk: Walk, build: Build[Code]) -> Code:
        if (found := self.find(walk)) is not None:
            return found
        with no_fork(), self._lock:
            found = self.find(walk)  # Another thread may have been building it.
            return self._grow(walk, build) if found is None else found

    def _grow(self, walk: Walk, build: Build[Code]) -> Code:
        """A build asks the same questions after the same answers, so the walk has the first."""
        answered = list(walk.path[:0:-1])

        def ask(stage: Stage) -> Array:
            result = stage.region.results[0]
            if answered:
                answer = answered.pop()
                assert isinstance(answer, bytes)
                return np.frombuffer(answer, result.dtype.numpy).reshape(result.shape)
            if isinstance(result, Parameter):
                question = _Question(Runner(lambda x: (x,), Stats()), stage.operands)
            else:
                question = _Question(self._compile(Graph(stage.region)), stage.operands)
            self._steps[walk.path] = question
            return walk.answer(question)

        code = build(ask)
        self._steps[walk.path] = code
        # The way to the newest code stays, and the oldest steps go.
        for length in range(len(walk.path), 0, -1):
            if walk.path[:length] in self._steps:
                self._steps.move_to_end(walk.path[:length])
        while len(self._steps) > max(_KEPT, 2 * len(walk.path)):
            self._steps.popitem(last=False)
        return code
