"""The one module that touches jaxlib's MLIR bindings: parsing, verifying, passes and reading."""

from __future__ import annotations

import contextlib
import functools
import io
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from tensorweld.cached import cached_property
from tensorweld.errors import Error, ParseError, UnsupportedError
from tensorweld.frontends import limits
from tensorweld.frontends.declared import DYNAMIC
from tensorweld.frontends.stablehlo import enzyme_syntax, literals
from tensorweld.frontends.stablehlo.syntax import (
    Attribute,
    Declared,
    ForeignType,
    Function,
    HloBlock,
    Operation,
    tensors_of,
)
from tensorweld.frontends.text import BYTECODE_MAGIC
from tensorweld.ir.location import UNKNOWN, Location
from tensorweld.ir.ops import ConvDims, DotDims, IndexingDims
from tensorweld.ir.types import DTYPES, I64, TOKEN, Array, TensorType
from tensorweld.jax_compat import _jax_mlir_ext, chlo, ir, passmanager, sdy, stablehlo

_ARTIFACT_PRODUCER = b"StableHLO_v"
_UNNAMED_FILE = "-"
_DEQUANTIZE = (
    "func.func(stablehlo-legalize-quantized-op-to-qdq, stablehlo-legalize-quant-to-math), cse"
)
_ENUM = re.compile(r"#(?:stablehlo|chlo)(?:<\w+ |\.\w+<)(\w+)>")
_DENSE = re.compile(r"dense(_resource)?<(.*)> : (tensor<.*>)", re.DOTALL)
_PROPERTIES = re.compile(r'[^"]*"[^"]*"\([^)]*\) <(\{.*?\})> (?:\(\{|\{|: \()', re.DOTALL)
_LONGEST_MESSAGE = 600


def is_module(source: object) -> bool:
    return isinstance(source, ir.Module)


def _new_context(source: bytes) -> Any:
    registry = ir.DialectRegistry()
    _jax_mlir_ext.register_dialects(registry)
    context = ir.Context()
    context.enable_multithreading(False)
    context.append_dialect_registry(registry)
    for dialect in (stablehlo, chlo, sdy):
        dialect.register_dialect(context)
    from tensorweld.jax_compat import mhlo  # slow to import, and JAX's own modules have a context

    mhlo.register_mhlo_dialect(context)
    context.load_all_available_dialects()
    context.allow_unregistered_dialects = True
    if b"quant" in source:  # Only a pass that depends on this dialect can load it.
        _run_passes("vhlo-legalize-to-stablehlo", ir.Module.parse("", context))
    return context


_register_passes = functools.cache(stablehlo.register_stablehlo_passes)


def _run_passes(pipeline: str, module: Any) -> None:
    _register_passes()
    manager = passmanager.PassManager.parse(f"builtin.module({pipeline})", module.context)
    manager.run(module.operation)


def _location(raw: Any, file: str) -> Location:
    """The innermost place in a call stack, under the outermost name."""
    name = ""
    while not isinstance(raw, ir.FileLineColLoc):
        if isinstance(raw, ir.NameLoc):
            name, raw = name or raw.name_str, raw.child_loc
        elif isinstance(raw, ir.CallSiteLoc):
            raw = raw.callee
        elif isinstance(raw, ir.FusedLoc) and raw.locations:
            raw = raw.locations[0]
        else:
            return Location(name=name) if name else UNKNOWN
    filename = raw.filename
    return Location(
        file if filename == _UNNAMED_FILE else filename, raw.start_line, raw.start_col, name
    )


@contextlib.contextmanager
def _failing_as(kind: type[Error], context: Any, file: str, problem: str = "") -> Iterator[None]:
    """Turn a failure inside MLIR into this error, with the place and text of its first diagnostic.

    The bindings' own capture is bypassed, since it aborts on a message that is not UTF-8.
    """
    found: list[tuple[object, str]] = []

    def record(diagnostic: Any) -> bool:
        place, message = UNKNOWN, "the data is damaged"
        with contextlib.suppress(RuntimeError, UnicodeDecodeError):
            # The location comes without its subclass, which this restores.
            place = _location(ir.Location.from_attr(diagnostic.location.attr, context), file)
            message = diagnostic.message[:_LONGEST_MESSAGE]
        if diagnostic.severity == ir.DiagnosticSeverity.ERROR:
            found.append((place if place.line else file, message))
        return True

    emitted, context.emit_error_diagnostics = context.emit_error_diagnostics, True
    try:
        with context.attach_diagnostic_handler(record):
            yield
    except (ir.MLIRError, ValueError, MemoryError) as error:
        place, message = found[0] if found else (file, str(error))
        raise kind(f"{place}: {problem}{message}") from None
    finally:
        context.emit_error_diagnostics = emitted


def _parse(source: bytes, file: str) -> Any:
    context = _new_context(source)
    if source.startswith(BYTECODE_MAGIC) and _ARTIFACT_PRODUCER in source[:32]:
        with _failing_as(ParseError, context, file, "the portable artifact cannot be read: "):
            return stablehlo.deserialize_portable_artifact(context, source)
    problem = "the bytecode cannot be read: " * source.startswith(BYTECODE_MAGIC)
    if problem and b"\0linalg\0" in source and b"\0stablehlo\0" not in source:
        raise UnsupportedError(f"{file}: linalg is read only as text, which mlir-opt makes of this")
    source = source if problem else enzyme_syntax.in_generic_syntax(source, file)
    with _failing_as(ParseError, context, file, problem):
        return ir.Module.parse(source, context)


class MlirModule:
    """A verified module, which is never changed. `file` names it in locations."""

    def __init__(self, source: Any, file: str) -> None:
        """The source is an `ir.Module`, UTF-8 text, bytecode or a portable artifact."""
        self.file = file
        if is_module(source):
            with _failing_as(ParseError, source.context, file):
                source.operation.verify()
        self.raw = source if is_module(source) else _parse(source, file)
        self._types: dict[Any, Declared] = {}
        self._attributes: dict[Any, Attribute] = {}

    def __str__(self) -> str:
        return str(self.raw.operation.get_asm())

    def bytecode(self) -> bytes:
        stream = io.BytesIO()
        self.raw.operation.write_bytecode(stream)
        return stream.getvalue()

    def portable_artifact(self) -> bytes:
        """For the oldest release of StableHLO, of the last twelve weeks, that has all its ops."""
        oldest = stablehlo.StablehloCompatibilityRequirement.WEEK_12
        with contextlib.suppress(UnsupportedError):
            return self._artifact_for(stablehlo.get_version_from_compatibility_requirement(oldest))
        return self._artifact_for(stablehlo.get_current_version())

    def _artifact_for(self, version: str) -> bytes:
        copy = self.after_passes("func.func(chlo-legalize-to-stablehlo)").raw
        problem = "no portable artifact can hold it: "
        with _failing_as(UnsupportedError, copy.context, self.file, problem):
            return bytes(stablehlo.serialize_portable_artifact(copy, version, True))

    def run_passes(self, pipeline: str) -> None:
        """Only for a module that nothing has read yet."""
        with _failing_as(UnsupportedError, self.raw.context, self.file):
            _run_passes(pipeline, self.raw)

    def after_passes(self, pipeline: str) -> MlirModule:
        copy = MlirModule(self.bytecode(), self.file)
        copy.run_passes(pipeline)
        return copy

    @cached_property
    def _top(self) -> Any:
        """The module that holds the functions: the outermost, unless it only wraps another."""
        module = self.raw.operation
        while len(inside := module.regions[0].blocks[0].operations) == 1:
            if inside[0].operation.name != "builtin.module":
                break
            module = inside[0].operation
        return module

    @cached_property
    def attributes(self) -> dict[str, Attribute]:
        return self.read_attributes(self._top.attributes)

    def _children(self) -> Iterable[Any]:
        return (view.operation for view in self._top.regions[0].blocks[0].operations)

    @cached_property
    def declarations(self) -> list[str]:
        """The text of what the module holds besides functions, such as meshes."""
        return [op.get_asm(use_local_scope=True) for op in self._children() if op.name != _FUNCTION]

    @cached_property
    def _function_ops(self) -> dict[str, Any]:
        found = (op for op in self._children() if op.name == _FUNCTION)
        return {op.attributes["sym_name"].value: op for op in found}

    def raw_op_count(self) -> int:
        """`op_count`, many times faster than reading the ops."""
        count = 0

        def visit(op: Any) -> Any:
            nonlocal count
            for region in op.regions if op.name != "builtin.module" else ():
                count += sum(len(block.operations) - 1 for block in region.blocks)
            return ir.WalkResult.SKIP if count > limits.OPS else ir.WalkResult.ADVANCE

        self.raw.operation.walk(visit, ir.WalkOrder.PRE_ORDER)
        return count

    def read_every_name(self) -> None:
        """Read all of the module now, so that no later read can fail or abort."""
        _ = self.functions_as_written, self.attributes, self.declarations
        for raw, attribute in list(self._attributes.items()):
            if isinstance(raw, ir.FlatSymbolRefAttr | ir.ArrayAttr | ir.DictAttr):
                with contextlib.suppress(Error, TypeError):  # perhaps nothing will need it
                    _ = attribute.value

    def with_exact_types(self) -> MlirModule:
        """A reading in which `index` and `si32` are foreign types, and not `i64` and `i32`."""
        renames = self.functions_as_written and any(map(_is_renamed, self._types))
        return _ExactModule(self.raw, self.file) if renames else self

    def signature_of(self, name: str) -> tuple[list[str], list[str]]:
        """The types of a function's parameters and of its results, as text."""
        if name not in self._function_ops:
            raise ParseError(f"{self.file}: there is no function @{name}")
        type_ = self._function_ops[name].attributes["function_type"].value
        return [*map(str, type_.inputs)], [*map(str, type_.results)]

    def wrapped(self, name: str, new_name: str, caller: str) -> Any:
        """A copy in which the function is renamed and private, and the text `caller` is added."""
        copy = MlirModule(self.bytecode(), self.file)
        params, results = map(", ".join, self.signature_of(name))
        declaration = f"func.func private @{new_name}({params}) -> ({results})"
        with copy.raw.context, _failing_as(ParseError, copy.raw.context, self.file):
            added = ir.Module.parse(f"{caller} {declaration}")
            ir.SymbolTable.set_symbol_name(copy._function_ops[name], new_name)
            ir.SymbolTable.set_visibility(copy._function_ops[name], "private")
            copy.raw.body.append(added.body.operations[0])
        return copy.raw

    def function_text(self, name: str) -> str:
        return str(self._function_ops[name].get_asm(use_local_scope=True))

    @cached_property
    def functions_as_written(self) -> dict[str, Function]:
        return {name: self._read_function(op) for name, op in self._function_ops.items()}

    @property
    def op_count(self) -> int:
        """The ops in its functions, besides those that return."""
        bodies = (function.body for function in self.functions_as_written.values())
        return sum(1 for body in bodies if body for _ in body.walk())

    @cached_property
    def functions(self) -> dict[str, Function]:
        """Quantized tensors appear as their stored integers, and ops on them as arithmetic."""
        written = self.functions_as_written
        if any(isinstance(t, ForeignType) and "!quant." in t.text for t in self._types.values()):
            return self.after_passes(_DEQUANTIZE).functions_as_written
        return written

    def _read_function(self, op: Any) -> Function:
        attributes, place = self.read_attributes(op.attributes), _location(op.location, self.file)
        blocks = op.regions[0].blocks
        body, places = None, []
        if len(blocks) == 1:
            body = _BlockReader(self).read(blocks[0], 0)
            places = [_location(param.location, self.file) for param in blocks[0].arguments]
        results = [self.read_type(t, place) for t in op.attributes["function_type"].value.results]
        return Function(attributes["sym_name"].value, body, results, places, attributes, place)

    def read_type(self, raw: Any, place: object) -> Declared:
        declared = self._types.get(raw)
        if declared is None:
            declared = self._types[raw] = self._convert_type(raw, place)
        return declared

    def _convert_type(self, raw: Any, place: object) -> Declared:
        if isinstance(raw, ir.TupleType):
            return [self.read_type(raw.get_type(i), place) for i in range(raw.num_types)]
        if not isinstance(raw, ir.RankedTensorType):
            return TOKEN if str(raw) == "!stablehlo.token" else ForeignType(str(raw))
        limits.check_rank(raw.rank, place)
        element = str(raw.element_type)
        dtype = I64 if element == "index" else DTYPES.get(element.removeprefix("s"))
        encoding = "" if raw.encoding is None else str(raw.encoding)
        if dtype is None or (encoding and not encoding.startswith("#stablehlo.bounds")):
            return ForeignType(str(raw))
        bounds = stablehlo.TypeExtensions(raw.encoding).bounds if encoding else [DYNAMIC] * raw.rank
        shape = tuple(max(extent, bound, DYNAMIC) for extent, bound in zip(raw.shape, bounds))
        return TensorType(shape, dtype, tuple(a for a, bound in enumerate(bounds) if bound >= 0))

    def read_attributes(self, named: Any) -> dict[str, Attribute]:
        attributes: dict[str, Attribute] = {}
        for entry in map(named.__getitem__, range(len(named))):
            try:
                raw = named[entry.name]  # `entry.attr` aborts the process where this raises.
            except TypeError:  # The bindings have no class for a complex constant.
                raw = repr(entry).partition("=")[2][:-1]
            if raw not in self._attributes:
                self._attributes[raw] = _Attribute(raw, self)
            attributes[entry.name] = self._attributes[raw]
        return attributes

    @cached_property
    def _resources(self) -> dict[str, str]:
        return dict(re.findall(r'^\s*(\S.*?): "0x(\w*)"', self.resource_section, re.MULTILINE))

    @cached_property
    def resource_section(self) -> str:
        """The text after the module, which holds the data of `dense_resource` attributes."""
        _, opening, section = str(self).rpartition("\n{-#")
        return opening and opening + section

    def read_dense(self, text: str) -> Array | None:
        """None if the data is not in the module, or its element type is foreign."""
        found = _DENSE.fullmatch(text)
        if not found:
            return None
        is_resource, elements, type_text = found.groups()
        declared = self.read_type(ir.Type.parse(type_text, self.raw.context), self.file)
        (type_,) = tensors_of(declared, self.file)
        if not is_resource:
            return literals.parse_dense(elements, type_)
        data = bytes.fromhex(self._resources.get(elements, ""))[4:]  # after its alignment
        return literals.from_bytes(data, type_) if len(data) == type_.nbytes else None


def _is_renamed(raw: Any) -> bool:
    return isinstance(raw, ir.RankedTensorType) and str(raw.element_type).startswith(
        ("index", "si")
    )


class _ExactModule(MlirModule):
    def _convert_type(self, raw: Any, place: object) -> Declared:
        return ForeignType(str(raw)) if _is_renamed(raw) else super()._convert_type(raw, place)


_FUNCTION = "func.func"


class _BlockReader:
    """Reads one function, numbering its values in the order of their definitions."""

    def __init__(self, module: MlirModule) -> None:
        self.module = module
        self.numbers: dict[Any, int] = {}

    def _define(self, values: Any, place: object) -> tuple[range, list[Declared]]:
        first, types = len(self.numbers), []
        for value in values:
            self.numbers[value] = len(self.numbers)
            types.append(self.module.read_type(value.type, place))
        return range(first, len(self.numbers)), types

    def read(self, block: Any, depth: int) -> HloBlock:
        place = _location(block.owner.location, self.module.file)
        limits.allow_nesting(depth, place)
        limits.check_op_count(len(block.operations) - 1, place)
        params, types = self._define(block.arguments, place)
        ops = [self._read_op(view.operation, depth) for view in block.operations]
        if not ops:
            return HloBlock(params, types, [], [], "")
        return HloBlock(params, types, ops[:-1], ops[-1].operands, ops[-1].name)

    def _read_op(self, op: Any, depth: int) -> Operation:
        name, place = op.name, _location(op.location, self.module.file)
        try:
            operands = [self.numbers[operand] for operand in op.operands]
        except KeyError:
            raise UnsupportedError(f"{place}: {name} uses a value defined after it") from None
        outside = len(self.numbers)
        regions, captures = [], []
        if len(op.regions):
            if any(len(region.blocks) != 1 for region in op.regions):
                raise UnsupportedError(f"{place}: each region of {name} must be one block")
            regions = [self.read(region.blocks[0], depth + 1) for region in op.regions]
            used = [block.results for block in regions]
            used += [inner.operands + inner.captures for block in regions for inner in block.ops]
            captures = sorted({number for group in used for number in group if number < outside})
        results, types = self._define(op.results, place)
        attributes = self.module.read_attributes(op.attributes)
        read = Operation(name, operands, results, types, attributes, regions, captures, place)
        if not name.startswith("stablehlo.") and not op.context.is_registered_operation(name):
            text = op.get_asm(use_local_scope=True, skip_regions=True)
            read.properties = found[1] if (found := _PROPERTIES.match(text)) else ""
        if name in enzyme_syntax.READ and read.properties:
            settings, read.properties = ir.Attribute.parse(read.properties, op.context), ""
            attributes |= self.module.read_attributes(settings)
        if name == "enzyme.batch" and "fn" not in attributes:
            raise ParseError(f"{place}: {name} names no function")
        return read


class _Attribute:
    """Converted when first asked for, so that an attribute that nobody needs cannot fail."""

    def __init__(self, raw: Any, module: MlirModule) -> None:
        self._raw, self._module = raw, module

    @cached_property
    def text(self) -> str:
        return str(self._raw)

    @property
    def parts(self) -> list[str]:
        return list(map(str, self._raw))

    @cached_property
    def value(self) -> Any:
        raw = self._raw
        if isinstance(raw, ir.StringAttr):
            return raw.value_bytes.decode(errors="surrogateescape")
        if isinstance(raw, (ir.BoolAttr, ir.IntegerAttr, ir.FloatAttr, ir.FlatSymbolRefAttr)):
            return raw.value
        if isinstance(raw, (ir.DenseI64ArrayAttr, ir.DenseI32ArrayAttr, ir.DenseBoolArrayAttr)):
            return tuple(raw)
        if isinstance(raw, ir.ArrayAttr):
            return tuple(_Attribute(element, self._module).value for element in raw)
        if isinstance(raw, ir.DictAttr):
            return {name: a.value for name, a in self._module.read_attributes(raw).items()}
        if isinstance(raw, ir.DenseElementsAttr):
            try:
                return np.asarray(memoryview(raw))
            except (BufferError, TypeError, ValueError):
                pass  # There are buffers only for NumPy's own real types.
        text = str(raw)
        if text.startswith("dense"):
            return self._module.read_dense(text)
        if read_dims := _DIMENSION_NUMBERS.get(text.partition("<")[0]):
            return read_dims(raw)
        return enum[1] if (enum := _ENUM.fullmatch(text)) else text


def _dot_dims(raw: Any) -> DotDims:
    d = stablehlo.DotDimensionNumbers(raw)
    contracting = d.lhs_contracting_dimensions, d.rhs_contracting_dimensions
    batch = d.lhs_batching_dimensions, d.rhs_batching_dimensions
    return DotDims(*map(tuple, contracting + batch))


def _convolution_dims(raw: Any) -> ConvDims:
    d = stablehlo.ConvDimensionNumbers(raw)
    features = d.kernel_output_feature_dimension, d.kernel_input_feature_dimension
    return ConvDims(
        (d.input_batch_dimension, d.input_feature_dimension, *d.input_spatial_dimensions),
        (*features, *d.kernel_spatial_dimensions),
        (d.output_batch_dimension, d.output_feature_dimension, *d.output_spatial_dimensions),
    )


def _gather_dims(raw: Any) -> IndexingDims:
    d = stablehlo.GatherDimensionNumbers(raw)
    return IndexingDims(
        tuple(d.offset_dims),
        tuple(d.collapsed_slice_dims),
        tuple(d.start_index_map),
        d.index_vector_dim,
        tuple(d.operand_batching_dims),
        tuple(d.start_indices_batching_dims),
    )


def _scatter_dims(raw: Any) -> IndexingDims:
    d = stablehlo.ScatterDimensionNumbers(raw)
    return IndexingDims(
        tuple(d.update_window_dims),
        tuple(d.inserted_window_dims),
        tuple(d.scattered_dims_to_operand_dims),
        d.index_vector_dim,
        tuple(d.input_batching_dims),
        tuple(d.scatter_indices_batching_dims),
    )


_DIMENSION_NUMBERS = {
    "#stablehlo.dot": _dot_dims,
    "#stablehlo.conv": _convolution_dims,
    "#stablehlo.gather": _gather_dims,
    "#stablehlo.scatter": _scatter_dims,
}
