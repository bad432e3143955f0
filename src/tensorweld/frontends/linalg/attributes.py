"""Types and attributes: xDSL's parser, with the syntax that it lacks, giving Python values."""

from __future__ import annotations

import bisect
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from xdsl.context import Context
from xdsl.dialects import builtin
from xdsl.ir import Attribute, Data
from xdsl.ir.affine import AffineBinaryOpExpr, AffineBinaryOpKind, AffineExpr, AffineMap
from xdsl.parser import AffineParser, AttrParser, ParserState
from xdsl.utils.exceptions import ParseError as SyntaxProblem
from xdsl.utils.lexer import Input, Span
from xdsl.utils.mlir_lexer import MLIRLexer, MLIRToken, MLIRTokenKind

from tensorweld.errors import UnsupportedError
from tensorweld.frontends import limits
from tensorweld.frontends.declared import DYNAMIC
from tensorweld.frontends.linalg.hal import HANDLES
from tensorweld.frontends.linalg.syntax import Type
from tensorweld.ir import ops
from tensorweld.ir.location import Location
from tensorweld.ir.types import DTYPES, I64, Array, DType, Shape, TensorType

_T = TypeVar("_T")

_ENCODING = re.compile(
    r"#sparse_tensor\.encoding<{map=\((\w+),(\w+)\)->\((.*)\)(?:,(?:pos|crd)Width=\d+)*}>"
)
_LEVEL = r"(?:dense|compressed|loose_compressed)(?:\([\w,]*\))?"
_PLAIN_TENSOR = re.compile(r"tensor<[\w?]+>")
_RESOURCE = re.compile(r'"?([\w.$-]+)"?\s*:\s*"0x([0-9A-Fa-f]*)"')
_ALIGNMENT_BYTES = 4
"""A resource starts with its alignment."""
_KINDS = {
    "*": AffineBinaryOpKind.Mul,
    "mod": AffineBinaryOpKind.Mod,
    "floordiv": AffineBinaryOpKind.FloorDiv,
    "ceildiv": AffineBinaryOpKind.CeilDiv,
}


@dataclass(frozen=True)
class Elements:
    """A tensor literal."""

    array: Array
    type: Type


class _Foreign(Data[Any]):
    """Carries a value of ours through xDSL's arrays and dictionaries."""

    name = "tensorweld.foreign"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Any:
        parser.raise_error("this attribute has no syntax")

    def print_parameter(self, printer: Any) -> None:
        printer.print_string("<...>")


class _SemiAffineParser(AffineParser):
    """MLIR also multiplies and divides by symbols."""

    def _create_binop_expr(self, lhs: AffineExpr, rhs: AffineExpr, binop: MLIRToken) -> AffineExpr:
        if binop.text in _KINDS:
            return AffineBinaryOpExpr(_KINDS[binop.text], lhs, rhs)
        return super()._create_binop_expr(lhs, rhs, binop)


class _Lexer(MLIRLexer):
    # xDSL's own pattern backtracks exponentially on a string that is never closed.
    _unescaped_characters_regex = re.compile(r'"(?:[^"\\\n\v\f]++|\\(?:["nt\\]|[0-9A-Fa-f]{2}))*+"')


class AttributeReader(AttrParser):
    def __init__(self, text: str, file: str) -> None:
        text, _, metadata = text.partition("\n{-#")
        self._resources = dict(_RESOURCE.findall(metadata))
        self._line_starts = [0, *(found.end() for found in re.finditer("\n", text))]
        self.file = file
        self._types: dict[str, Type] = {}
        context = Context(allow_unregistered=True)
        context.load_dialect(builtin.Builtin)
        super().__init__(ParserState(_Lexer(Input(text, file))), context)

    @property
    def token(self) -> str:
        return self._current_token.text

    def location(self, position: int | None = None) -> Location:
        position = self.pos if position is None else position
        line = bisect.bisect_right(self._line_starts, position)
        return Location(self.file, line, position - self._line_starts[line - 1] + 1)

    def take(self) -> str:
        if self._current_token.kind is MLIRTokenKind.EOF:
            self.raise_error("the program ends too soon")
        return self._consume_token().text

    def accept(self, text: str) -> bool:
        return self.parse_optional_characters(text) is not None

    def skip(self, *texts: str) -> None:
        for text in texts:
            self.parse_characters(text)

    def skip_group(self, opener: str, closer: str) -> None:
        self.skip(opener)
        depth = 1
        while depth:
            depth += {opener: 1, closer: -1}.get(self.take(), 0)

    def listed(self, opener: str, item: Callable[[], _T]) -> list[_T]:
        delimiter = {"(": self.Delimiter.PAREN, "[": self.Delimiter.SQUARE}.get(opener)
        return self.parse_comma_separated_list(delimiter or self.Delimiter.NONE, item)

    def type(self) -> Type:
        """xDSL lexes a shape a character at a time, so types are cached by their text."""
        plain = _PLAIN_TENSOR.match(self.lexer.input.content, self.pos)
        if plain and plain[0] in self._types:
            self._resume_from(plain.end())
            return self._types[plain[0]]
        if self.token in HANDLES:
            return HANDLES[self.take()]
        place = self.location()
        type_ = _as_type(self.parse_type(), place)
        return self._types.setdefault(plain[0], type_) if plain else type_

    def attribute(self) -> Any:
        return _plain(self.parse_attribute())

    def dictionary(self) -> dict[str, Any]:
        """An optional one, perhaps behind an alias."""
        if self.token != "{" and not self.token.startswith("#"):
            return {}
        place, found = self.pos, self.attribute()
        if not isinstance(found, dict):
            self.raise_error("expected a dictionary of attributes", place)
        return found

    def constant(self) -> tuple[Any, Type]:
        place, found = self.location(), self.parse_attribute()
        if isinstance(found, builtin.IntegerAttr | builtin.FloatAttr):
            return _plain(found), _as_type(found.type, place)
        if not isinstance(value := _plain(found), Elements):
            raise UnsupportedError(f"{place}: a constant must be a number or dense elements")
        return value, value.type

    def parse_affine_map(self) -> AffineMap:
        return _SemiAffineParser(self._parser_state).parse_affine_map()

    def parse_optional_location(self) -> builtin.LocationAttr | None:
        """Errors cite the text itself, and aliases of locations may be defined after their use."""
        if not self.accept("loc"):
            return None
        self.skip_group("(", ")")
        return builtin.UnknownLoc()

    def _literal_type(self) -> Type:
        self.skip(">", ":")
        place, given = self.location(), self.parse_type()
        if isinstance(given, builtin.VectorType):  # as strides and dilations are often written
            given = builtin.TensorType(given.element_type, given.get_shape())
        if DYNAMIC in (type_ := _as_type(given, place)).tensor.shape or type_.is_sparse:
            self.raise_error("a literal needs a dense type with a static shape")
        return type_

    def _parse_builtin_dense_resource_attr(self) -> Any:
        self.skip("<")
        key = self.parse_identifier_or_str_literal()
        if key not in self._resources:
            self.raise_error(f"the file lacks the resource {key}")
        type_ = self._literal_type()
        data = bytes.fromhex(self._resources[key])[_ALIGNMENT_BYTES:]
        return _Foreign(Elements(_from_bytes(data, type_.tensor, packs_bits=False), type_))

    def _parse_builtin_dense_attr(self) -> Any:
        """xDSL would write out a splat's elements, and take a float's bits for its value."""
        self.skip("<")
        if self.token.startswith('"'):
            data, type_ = bytes.fromhex(self.take()[3:-1]), self._literal_type()
            return _Foreign(Elements(_from_bytes(data, type_.tensor, packs_bits=True), type_))
        items, shape = ([], [0]) if self.token == ">" else self._parse_tensor_literal()
        type_ = self._literal_type()
        tensor = type_.tensor
        if shape and tuple(shape) != tensor.shape and (items or tensor.size):
            self.raise_error(f"a literal of shape {shape} is not a {type_}")
        array = np.array([_element(x.value, x.span, tensor.dtype) for x in items])
        array = array.astype(tensor.dtype.numpy).reshape(tensor.shape if shape else ())
        return _Foreign(Elements(np.broadcast_to(array, tensor.shape), type_))


def _element(value: Any, place: Span, dtype: DType) -> Array:
    if isinstance(value, tuple) != dtype.is_complex:
        raise SyntaxProblem(place, f"{place.text} is no {dtype}")
    if dtype.is_complex:
        texts = place.text.strip("()").split(",")
        parts = (
            np.array(int(x, 16), f"u{dtype.real.itemsize}").view(dtype.real.numpy)
            if "0x" in x
            else n
            for x, n in zip(texts, value)
        )
        return np.array(complex(*parts), dtype.numpy)
    if dtype.is_float and place.text.startswith("0x"):
        return np.array(value, f"u{dtype.itemsize}").view(dtype.numpy)
    if isinstance(value, float) and not dtype.is_float:
        raise SyntaxProblem(place, f"{place.text} is not an integer")
    # An integer has no sign of its own, so it may be written with either.
    if not dtype.is_float and not -(1 << dtype.bits - 1) <= value < 1 << dtype.bits:
        raise SyntaxProblem(place, f"{value} does not fit {dtype}")
    return ops.scalar(value, dtype).element


def _from_bytes(data: bytes, type_: TensorType, packs_bits: bool) -> Array:
    array = np.frombuffer(data, np.uint8 if type_.dtype.is_bool else type_.dtype.numpy)
    if type_.dtype.is_bool:
        is_packed = packs_bits and len(data) == math.ceil(type_.size / 8)
        array = (
            np.unpackbits(array, count=type_.size, bitorder="little") if is_packed else array
        ) > 0
    if array.size not in (1, type_.size):
        raise ValueError(f"{array.size} elements do not make a {type_}")
    return np.broadcast_to(array[0], type_.shape) if array.size == 1 else array.reshape(type_.shape)


def _as_dtype(element: Attribute, place: Location) -> DType:
    dtype = I64 if str(element) == "index" else DTYPES.get(str(element).removeprefix("s"))
    if dtype is None:
        raise UnsupportedError(f"{place}: the type {element} is not supported")
    return dtype


def _as_type(given: Attribute, place: Location) -> Type:
    if not isinstance(given, builtin.TensorType):
        return Type(TensorType((), _as_dtype(given, place)), is_scalar=True)
    shape = tuple(max(extent, DYNAMIC) for extent in given.get_shape())
    limits.check_rank(len(shape), place)
    tensor = TensorType(shape, _as_dtype(given.element_type, place))
    if isinstance(given.encoding, builtin.NoneAttr):
        return Type(tensor)
    encoding = " ".join(re.sub("//.*", "", str(given.encoding)).split())
    if len(shape) != 2 or not (storage := _storage(encoding.replace(" ", ""))):
        known = "only matrices in CSR, CSC, DCSR, DCSC, COO and BSR are supported"
        raise UnsupportedError(f"{place}: of the encodings {known}, not {encoding}")
    return Type(tensor, False, *storage)


def _storage(encoding: str) -> tuple[str, Shape] | None:
    """SciPy's nearest format, and the shape of its blocks."""
    if not (found := _ENCODING.fullmatch(encoding)):
        return None
    i, j, levels = found.groups()
    if re.fullmatch(rf"{i}:{_LEVEL},{j}:singleton(?:\([\w,]*\))?", levels):
        return "coo", ()
    for name, outer, inner in ("csr", i, j), ("csc", j, i):
        if re.fullmatch(f"{outer}:{_LEVEL},{inner}:{_LEVEL}", levels):
            return name, ()
    blocks = rf"{i}floordiv([1-9]\d*):{_LEVEL},{j}floordiv([1-9]\d*):{_LEVEL},"
    sizes = re.fullmatch(rf"{blocks}{i}mod\1:dense,{j}mod\2:dense", levels)
    return sizes and ("bsr", (int(sizes[1]), int(sizes[2])))


def _plain(given: Any) -> Any:
    match given:
        case builtin.IntegerAttr() | builtin.FloatAttr():
            return given.value.data
        case builtin.ArrayAttr():
            return tuple(map(_plain, given.data))
        case builtin.DictionaryAttr():
            return {name: _plain(value) for name, value in given.data.items()}
        case builtin.DenseArrayBase():
            return tuple(given.get_values())
        case builtin.UnitAttr():
            return True
        case builtin.SymbolRefAttr():
            return given.root_reference.data
        case builtin.UnregisteredAttr():
            return given.value.data.strip()
        case Data():
            return given.data
    return given
