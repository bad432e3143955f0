"""The files of `jax.export`: a FlatBuffer around a StableHLO artifact.

Its module has a convention of its own: a platform index and tokens come first, and arguments that
nothing reads are left out. The program read here takes what `Exported.call` takes, flattened.
"""

from __future__ import annotations

import struct
from typing import Any, NamedTuple

from tensorweld import jax_compat
from tensorweld.errors import ParseError
from tensorweld.frontends.stablehlo.mlir import MlirModule
from tensorweld.frontends.stablehlo.untrusted import sanitized
from tensorweld.ir.mlir_syntax import mlir_string

_ELEMENTS = """i1 i8 i16 i32 i64 ui8 ui16 ui32 ui64 f16 f32 f64 complex<f32> complex<f64> bf16 i4
ui4 f8E4M3B11FNUZ f8E4M3FN f8E4M3FNUZ f8E5M2 f8E5M2FNUZ i1 f8E4M3 f8E3M4 f8E8M0FNU f4E2M1FN
2xui32 4xui32 4xui32""".split()  # noqa: SIM905
"""By the schema's numbers. The last three are random keys, which are passed as their data."""
_INNER = "exported"


class _Export(NamedTuple):
    artifact: bytes
    platforms: list[str]
    tokens: int
    arguments: int
    unread: dict[int, str]
    """The types of those that the module does not take."""


def read_exported(data: bytes, file: str) -> object:
    """The module, as bytecode or as an `ir.Module`."""
    try:
        export = _fields(jax_compat.serialization_generated.Exported.GetRootAs(data))
    except (struct.error, ValueError, TypeError, IndexError, AttributeError):
        raise ParseError(f"{file}: not a whole file of jax.export") from None
    if len(export.platforms) < 2 and not export.tokens and not export.unread:
        return export.artifact
    module = MlirModule(sanitized(export.artifact, file), file)
    params, results = module.signature_of("main")
    if len(params) != (len(export.platforms) > 1) + export.tokens + export.arguments - len(
        export.unread
    ):
        raise ParseError(f"{file}: its module does not take the arguments that the file lists")
    names = [x.name for x in module.functions_as_written["main"].param_locations]
    return module.wrapped("main", _INNER, _caller(export, params, names, results))


def _fields(root: Any) -> _Export:
    if root.InAvalsIdxsLength():
        avals = [root.UniqueAvals(at) for at in root.InAvalsIdxsAsNumpy().tolist()]
    else:
        avals = [root.InAvals(at) for at in range(root.InAvalsLength())]
    kept = {root.ModuleKeptVarIdx(at) for at in range(root.ModuleKeptVarIdxLength())}
    return _Export(
        root.MlirModuleSerializedAsNumpy().tobytes(),
        [root.Platforms(at).decode() for at in range(root.PlatformsLength())],
        root.OrderedEffectsLength(),
        len(avals),
        {at: _type_of(aval) for at, aval in enumerate(avals) if at not in kept},
    )


def _type_of(aval: Any) -> str:
    extents = (aval.Shape(axis).decode() for axis in range(aval.ShapeLength()))
    shape = "".join(f"{n}x" if n.isdigit() else "?x" for n in extents)
    return f"tensor<{shape}{_ELEMENTS[aval.Dtype()]}>"


def _caller(export: _Export, params: list[str], names: list[str], results: list[str]) -> str:
    """A function with the signature of `Exported.call`. It takes the CPU's branches."""
    lines = []
    if len(export.platforms) > 1:
        index = export.platforms.index("cpu") if "cpu" in export.platforms else 0
        lines.append(f"stablehlo.constant dense<{index}> : {params[0]}")
    lines += ["stablehlo.create_token : !stablehlo.token"] * export.tokens
    passed = [f"%hidden{at}" for at in range(len(lines))]
    body = [f"{name} = {line}" for name, line in zip(passed, lines)]
    signature = []
    for at in range(export.arguments):
        type_, name = export.unread.get(at), f"arg{at}"
        if type_ is None:
            type_, name = params[len(passed)], names[len(passed)] or name
            passed.append(f"%arg{at}")
        signature.append(f"%arg{at}: {type_} loc({mlir_string(name)})")
    kept = range(export.tokens, len(results))
    returned = ", ".join(results[export.tokens :])
    return f"""func.func public @main({", ".join(signature)}) -> ({returned}) {{
      {" ".join(body)}
      {f"%r:{len(results)} =" * bool(results)} call @{_INNER}({", ".join(passed)})
        : ({", ".join(params)}) -> ({", ".join(results)})
      "func.return"({", ".join(f"%r#{at}" for at in kept)}) : ({returned}) -> ()
    }}"""
