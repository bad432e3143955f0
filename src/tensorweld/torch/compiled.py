"""One of AOTAutograd's graphs, as a function of tensors."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from tensorweld.compiler.executable import compile
from tensorweld.compiler.module import Module
from tensorweld.errors import ArgumentError, UnsupportedError
from tensorweld.frontends.declared import is_static
from tensorweld.frontends.torch.importer import check_supported, needed_nodes
from tensorweld.frontends.torch.op import BAD_INDEX, BAD_MATRIX
from tensorweld.frontends.torch.ops.random import draws
from tensorweld.frontends.torch.program import AtenProgram, Port
from tensorweld.frontends.torch.sizes import SYMBOLIC
from tensorweld.frontends.torch.tensors import memory_order
from tensorweld.ir.module import Destination
from tensorweld.ir.node import Value
from tensorweld.torch.devices import Gpu
from tensorweld.torch.freezing import Frozen
from tensorweld.torch.marshalling import address_of, is_on_gpu, reader, writer
from tensorweld.torch.splitting import Split
from tensorweld.torch.threads import on_openmp_team


class DataError(ArgumentError, RuntimeError):
    """A failed check of the data, for which eager mode raises `RuntimeError`."""


class BadIndexError(DataError, IndexError):
    """Eager mode raises `IndexError` for some operators, and `RuntimeError` for others."""


class BadMatrixError(ArgumentError, torch.linalg.LinAlgError):  # type: ignore[misc]
    pass


def _port(node: Any) -> Port:
    example = node.meta["val"]
    return Port(node, memory_order(example) if isinstance(example, torch.Tensor) else ())


class CompiledGraph:
    """It is compiled in its first call, when the parameters are real."""

    def __init__(self, module: Any, options: Mapping[str, Any], parameters: Sequence[int]) -> None:
        """`parameters` has the positions of the inputs that are likely to stay as they are."""
        self._module, self._options = module, options
        self._split = split = Split(module)
        nodes = needed_nodes(module, [*split.mutations, *split.results])
        check_supported(module, nodes)
        for node in (*split.placeholders, *split.results):
            device = getattr(node.meta.get("val"), "device", None)
            if device and device.type not in ("cpu", "cuda"):
                raise UnsupportedError(f"{node.name} is on {device}, and not on the CPU or a GPU")
        needed, self._inputs = set(nodes), {}
        for at, node in enumerate(split.placeholders):
            example = node.meta.get("val")
            if isinstance(example, torch.Tensor) and is_on_gpu(node):
                self._options = {"target": "hip" if torch.version.hip else "cuda", **options}
                if self._options["target"] not in ("cuda", "hip"):
                    target = self._options["target"]
                    raise UnsupportedError(f"{node.name} is on {example.device}, not on {target!r}")
            is_sized = isinstance(example, torch.Tensor) and not is_static(_port(node).type)
            if (
                is_sized
                or isinstance(example, SYMBOLIC)
                or (node in needed and example is not None)
            ):
                self._inputs[at] = _port(node)
        self._epilogue = split.epilogue()
        written = {node.args[0] for node in split.mutations}
        self._stable = {
            at: x
            for at, x in self._inputs.items()
            if at in parameters and x.node not in written and not is_on_gpu(x.node)
        }
        self._has_thawed = False
        self._code: tuple[Frozen, _Code] | None = None

    def _code_for(self, inputs: Sequence[Any]) -> _Code:
        """A change thaws the parameters that it touched, and a second change all the rest."""
        if found := self._code:
            if not (changed := found[0].changed(inputs)):
                return found[1]
            stable = {at: port for at, port in found[0].ports.items() if at not in changed}
            self._stable, self._has_thawed = {} if self._has_thawed else stable, True
        frozen = Frozen(self._stable, inputs)
        ports = {at: port for at, port in self._inputs.items() if at not in frozen.ports}
        code = _Code(self._module, self._split, ports, frozen.weights, self._options)
        self._code = frozen, code
        if frozen.ports:  # Dynamo keeps a graph for longer than its model.
            owner = inputs[next(iter(frozen.ports))].untyped_storage()
            weakref.finalize(owner, _forget, weakref.ref(self), weakref.ref(code)).atexit = False
        return code

    def call(self, inputs: list[Any]) -> Sequence[Any]:
        """It takes the list over, so that a backward pass frees what was saved for it."""
        given = inputs[:]
        inputs.clear()
        code = self._code_for(given)
        try:
            return self._epilogue(given, code.run(given))
        except ArgumentError as error:
            message = str(error)
            kind = BadIndexError if BAD_INDEX in message else DataError
            raise (BadMatrixError if BAD_MATRIX in message else kind)(message) from None


def _forget(graph: weakref.ref[CompiledGraph], code: weakref.ref[_Code]) -> None:
    if (owner := graph()) and owner._code and owner._code[1] is code():
        owner._code = None


class _Code:
    """The graph's executable, and how to call it."""

    def __init__(
        self,
        module: Any,
        split: Split,
        inputs: Mapping[int, Port],
        constants: Mapping[Port, Value],
        options: Mapping[str, Any],
    ) -> None:
        ports, positions = list(inputs.values()), {port.node: at for at, port in inputs.items()}
        written = [positions[node.args[0]] for node in split.mutations]
        outputs = [Port(node, inputs[at].order) for node, at in zip(split.mutations, written)]
        ends = [port.node for port in ports] + list(split.results)
        places = [node.meta["val"].device for node in ends if is_on_gpu(node)]
        has_gpu, self._call = bool(places), Gpu(places[0]).call if places else on_openmp_team
        self._mutations = [
            (at, ports.index(inputs[at]), writer(inputs[at], has_gpu)) for at in written
        ]
        destinations = [
            Destination(result, param, is_required=True)
            for result, (_, param, _) in enumerate(self._mutations)
            if is_static(ports[param].type)
        ]
        outputs += map(_port, split.results)
        self._takes_seed = draws(module)
        program = AtenProgram(
            module, "<torch.compile>", ports, outputs, constants,
            destinations=destinations, takes_seed=self._takes_seed,
        )  # fmt: skip
        self.executable = compile(
            Module(program), **{"threads": torch.get_num_threads(), **options}
        )
        self._readers = [(at, reader(port)) for at, port in inputs.items()]
        self._writers = [writer(port, has_gpu) for port in outputs[len(written) :]]

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        for at, _, _ in self._mutations:
            inputs[at].data_ptr()  # Storage that is shared until it is written gets its own.
        kept: list[Any] = []
        arrays = [read(inputs[at], kept) for at, read in self._readers]
        if self._takes_seed:
            arrays.append(np.array(torch.empty((), dtype=torch.int64).random_().item(), np.uint64))
        results = self._call(self.executable, arrays)
        for (at, _, write), result in zip(self._mutations, results):
            if address_of(result) != inputs[at].const_data_ptr():
                inputs[at].detach().copy_(write(result))
        return [write(x) for write, x in zip(self._writers, results[len(self._mutations) :])]
