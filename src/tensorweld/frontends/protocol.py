"""What the compiler needs of a program, whatever its format. Defaults suit dense tensors."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Mapping, Sequence
from itertools import starmap
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike

from tensorweld.cached import cached_property
from tensorweld.dataclass import dataclass
from tensorweld.errors import ArgumentError
from tensorweld.frontends.arguments import as_array
from tensorweld.frontends.declared import admits, describe, is_static, masked
from tensorweld.frontends.terms import Cut, Term
from tensorweld.ir.location import Location
from tensorweld.ir.module import Graph
from tensorweld.ir.numerics import Numerics
from tensorweld.ir.region import Region
from tensorweld.ir.types import Array, Shape, TensorType
from tensorweld.runtime.gpu.arrays import DeviceArray

Signature = tuple[Any, ...]
"""For each argument, what its graph depends on besides guards. For a tensor, that is its shape,
with `DYNAMIC` for each axis that is declared so."""

_NO_DTYPE = np.dtype("V0")


class NeedsValues(ArgumentError):
    """The values of these parameters decide a shape, so there is no graph without a call."""

    def __init__(self, positions: Iterable[int]) -> None:
        self.positions = sorted(positions)
        super().__init__("its shapes depend on the values of its arguments")


class Guards(Protocol):
    """The call that is being compiled for. The code will serve all calls that pass the same guards.

    A call has a list of arrays: its arguments, and then whatever `run` and `extend` add.
    """

    @property
    def breaks_graph(self) -> bool:
        """Unless it does, the last graph is the whole program, and repeats the subgraphs' work."""

    @property
    def spare_bytes(self) -> int:
        """How much memory tensors may span with coarse padding. With 0, every size is exact."""

    @property
    def exact_params(self) -> Sequence[int]: ...

    @property
    def poisons_padding(self) -> bool: ...

    def test(self, test: Term) -> Any:
        """Installs a guard, and gives its outcome."""

    def run(self, subgraph: Region, operands: Sequence[int]) -> int:
        """Adds the subgraph's results to the arrays, and gives the position of the first."""

    def extend(self, makers: Sequence[Term]) -> int:
        """Likewise for arrays that the host makes."""

    def restart(self, cause: Exception) -> None:
        """Says that the import has failed on symbols, and is repeated on exact sizes."""


class Binding(NamedTuple):
    """One call's arguments."""

    signature: Signature
    arrays: list[Array]
    matrices: Mapping[int, Any] = {}
    """The sparse ones and those to be overwritten, by position."""
    is_dense: bool = True
    """An argument with dynamic axes keeps its strides, which may be those of its capacity."""
    strings: Iterable[str] = ()
    """Those of the arguments that the program itself does not have, in the order of their codes."""


@dataclass(frozen=True, eq=False)
class Convention:
    """How a call's arrays become a graph's arguments, and its results those of the program."""

    operands: Sequence[int] | None = None
    """Their positions among the call's arrays, unless they are just its arguments."""
    cuts: Sequence[Cut] = ()
    notes: Sequence[str] = ()
    """Why dynamic dimensions were specialized."""

    def arguments(self, binding: Binding) -> Sequence[Array]:
        arrays = binding.arrays
        arrays = arrays if self.operands is None else [arrays[at] for at in self.operands]
        return arrays if binding.is_dense else dense(arrays)

    def results(self, arrays: tuple[Array, ...], binding: Binding) -> tuple[Any, ...]:
        """The program's results, from the graph's."""
        if not self.cuts:
            return arrays
        results = list(arrays)
        for cut in self.cuts:
            results[cut.result] = cut.apply(arrays[cut.result], binding.arrays)
        return tuple(results)


class Imported(NamedTuple):
    """A graph for one signature."""

    graph: Graph
    convention: Convention = Convention()


class Entry(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def location(self) -> Location: ...


class SourceFile(Protocol):
    @property
    def file(self) -> str: ...

    @property
    def op_count(self) -> int: ...


class SoleGraph(NamedTuple):
    """The file and the entry of a program that has one graph and no functions to choose from."""

    file: str
    op_count: int
    name: str = "main"

    @property
    def location(self) -> Location:
        return Location(name=self.file)


class SourceProgram(ABC):
    """A parsed program with its entry function. `str` gives it in its own syntax."""

    module: SourceFile
    param_names: tuple[str, ...]
    param_types: tuple[TensorType, ...]
    """As declared: a dimension may be dynamic or bounded."""
    sparse_params: tuple[int, ...] = ()
    result_names: Sequence[str] = ()
    keeps_subnormals = True
    """As the format's own runtime does."""
    is_mlir = True
    """Whether StableHLO may take its place in a file."""
    takes_sequences = False
    """Whether an argument may be several arrays, so that positions among the arrays differ."""

    @property
    def digest(self) -> str | None:
        """If it has one, its code is cached by this, and found with no import."""
        return None

    @property
    def binds_by_type(self) -> bool:
        """Whether `bind` does nothing for an array but check its type and layout."""
        return True

    def instance(self) -> SourceProgram:
        """The program for one executable, with state of its own if calls change any."""
        return self

    def weight(self, name: str) -> Array:
        """For code that was found by the digest."""
        raise KeyError(name)

    def describe_model(self) -> dict[str, Any] | None:
        """What an ONNX session tells of it, as JSON."""
        return None

    def special_kind(self, at: int) -> str | None:
        """What a parameter is, unless it is a dense tensor of a known rank."""
        return "sparse" if at in self.sparse_params else None

    def dim_name(self, at: int, axis: int) -> str:
        """Dynamic axes with one name are meant to be equal."""
        return f"{self.param_names[at]}.shape[{axis}]"

    @property
    def main(self) -> Entry:
        return SoleGraph(self.module.file, self.module.op_count)

    @property
    @abstractmethod
    def is_static(self) -> bool:
        """Whether one graph serves every call."""

    @abstractmethod
    def import_graph(
        self, signature: Signature, numerics: Numerics, guards: Guards | None
    ) -> Imported:
        """Without `guards`, a shape that depends on values is an `ArgumentError`."""

    def specialized(
        self, shapes: Mapping[str, Shape], values: Mapping[int, ArrayLike]
    ) -> tuple[SourceProgram, Mapping[int, ArrayLike]]:
        """The program with the named shapes fixed, and those of the arguments' values that it has
        not bound. A format binds them itself if they may decide shapes."""
        if shapes:
            raise ArgumentError("only an ONNX model is given shapes: MLIR keeps its dynamic ones")
        return self, values

    def types_with(self, shapes: Mapping[str, Shape]) -> tuple[TensorType, ...]:
        """The parameters' types, given the shapes of some, by name."""
        if unknown := [name for name in shapes if name not in self.param_names]:
            listed = ", ".join(self.param_names) or "none"
            raise ArgumentError(f"there is no argument {unknown[0]!r}; the program has {listed}")
        declared = zip(self.param_names, self.param_types)
        return tuple(t.with_shape(shapes[name]) if name in shapes else t for name, t in declared)

    def graph(
        self, types: Sequence[TensorType] | None = None, numerics: Numerics = Numerics.DEFAULT
    ) -> Graph:
        """For dense arguments of these types, which only dynamic dimensions make necessary."""
        types = self.param_types if types is None else types
        self.check_count(len(types))
        for at, type_ in enumerate(types):
            if not is_static(type_):
                problem = f"has the dynamic shape {describe(type_)}, so its size must be given"
                raise ArgumentError(f"{self.describe_param(at)} {problem}")
            self.checked_type(at, type_)
        return self.import_graph(tuple(type_.shape for type_ in types), numerics, None).graph

    def bind(self, arguments: Sequence[Any]) -> Binding:
        """Shapes are not checked here, but once for each signature, by `import_graph`."""
        if len(arguments) != len(self._dtypes):
            self.check_count(len(arguments))
        arrays, is_dense = list(arguments), True
        for at, dtype in enumerate(self._dtypes):
            x = arrays[at]
            if not (type(x) is np.ndarray and x.dtype == dtype and (flags := x.flags).aligned):
                arrays[at] = self.as_array(at, x)
            elif not flags.c_contiguous:
                is_dense = False
                arrays[at] = x if at in self._dynamic_params else self.as_array(at, x)
        shapes = [x.shape for x in arrays]
        for at in self._dynamic_params:
            shapes[at] = self.masked_shape(at, shapes[at])
        return Binding(tuple(shapes), arrays, {}, is_dense)

    @cached_property
    def _dynamic_params(self) -> list[int]:
        return [at for at, type_ in enumerate(self.param_types) if not is_static(type_)]

    def masked_shape(self, at: int, shape: Shape) -> Shape:
        return masked(self.param_types[at], shape)

    @cached_property
    def _dtypes(self) -> list[Hashable]:
        return [_NO_DTYPE if type_.is_token else type_.dtype.numpy for type_ in self.param_types]

    def as_array(self, at: int, argument: Any) -> Array:
        return as_array(argument, self.param_types[at], self.describe_param(at))

    def checked_type(self, at: int, type_: TensorType) -> TensorType:
        if not admits(declared := self.param_types[at], type_):
            wanted = f"must be {describe(declared)}, not {type_}"
            raise ArgumentError(f"{self.describe_param(at)} {wanted}")
        return type_

    def type_for(self, at: int, shape: Shape) -> TensorType:
        return self.checked_type(at, self.param_types[at].with_shape(shape))

    def check_count(self, count: int) -> None:
        if count != (wanted := len(self.param_types)):
            plural = "s" * (wanted != 1)
            raise ArgumentError(f"@{self.main.name} takes {wanted} argument{plural}, not {count}")

    def describe_param(self, at: int) -> str:
        name = self.param_names[at]
        return f"argument {at}{f' ({name})' * (name != f'arg{at}')} of @{self.main.name}"


class TensorProgram(SourceProgram):
    """It is imported for its arguments' types: once, unless shapes vary or depend on values."""

    @abstractmethod
    def _import(self, types: tuple[Any, ...], guards: Guards | None) -> Imported: ...

    @cached_property
    def _static(self) -> Imported | None:
        if self.takes_sequences or not all(map(is_static, self.param_types)):
            return None
        try:
            return self._import(self.param_types, None)
        except NeedsValues:
            return None

    @property
    def is_static(self) -> bool:
        return self._static is not None

    def import_graph(
        self, signature: Signature, numerics: Numerics, guards: Guards | None
    ) -> Imported:
        types = tuple(starmap(self.type_for, enumerate(signature)))
        return (self._static if types == self.param_types else None) or self._import(types, guards)


def dense(arrays: Iterable[Array]) -> list[Array]:
    return [x if isinstance(x, DeviceArray) else np.asarray(x, order="C") for x in arrays]
