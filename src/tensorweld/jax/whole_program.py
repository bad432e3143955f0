"""A module that JAX has lowered, compiled as one FFI call into native code."""

from __future__ import annotations

from typing import Any

from tensorweld.compiler.options import Options, numerics_named
from tensorweld.errors import UnsupportedError
from tensorweld.ir.gc import gc_paused
from tensorweld.ir.module import Destination
from tensorweld.jax.call_site import CallSite
from tensorweld.jax.ffi_call import emit_call, private_key
from tensorweld.jax.native_source import NativeSource
from tensorweld.jax.settings import Settings
from tensorweld.jax.triage import Request
from tensorweld.jax_compat import func, ir, mlir


@gc_paused()
def compile_natively(request: Request, numerics: str, threads: int | None) -> Any:
    """XLA's executable for a module with the same signature, whose body is the call."""
    # JAX caches the executable for as long as its module lives, so the site must hold a copy.
    module = ir.Module.parse(mlir.module_to_bytecode(request.module), request.module.context)
    main = ir.SymbolTable(module.operation)["main"]
    marks = list(main.arg_attrs) if "arg_attrs" in main.attributes else []
    aliased = [at for at, mark in enumerate(marks) if "tf.aliasing_output" in mark]
    flushes = getattr(request.options.executable_build_options.debug_options, "xla_cpu_ftz", True)
    options = Options(
        numerics_named(numerics),
        tuple(at for at, mark in enumerate(marks) if "jax.buffer_donor" in mark),
        keeps_subnormals=not flushes,
    )
    settings = Settings(request.name, options, True, threads, chooses_guards=False)
    destinations = tuple(Destination(marks[at]["tf.aliasing_output"].value, at) for at in aliased)
    source = NativeSource(module, "main", settings, request.callbacks, {}, destinations)
    if targets := source.foreign_calls():
        raise UnsupportedError(f"it has a custom call that only XLA can run: {', '.join(targets)}")
    site = CallSite(source, options, (), settings, private_key())
    site.stands_for = request._replace(module=module)
    # Past JAX's persistent cache, since the site belongs to this process. As a host callback it
    # lives until the executable is dropped and its last run has ended.
    caller = _caller(module, main, site)
    return request._replace(module=caller, callbacks=(site,)).compile_with_xla()


def _caller(module: Any, main: Any, site: CallSite) -> Any:
    with module.context, ir.Location.unknown():
        caller = ir.Module.create()
        _copy_attributes(module.operation, caller.operation)
        with ir.InsertionPoint(caller.body):
            for op in module.body.operations:
                if not isinstance(op, func.FuncOp):  # a mesh, which shardings refer to
                    op.operation.clone()
            function = func.FuncOp("main", main.type)
        _copy_attributes(main, function)
        places = [param.location for param in main.arguments]
        with ir.InsertionPoint(body := function.add_entry_block(places)):
            func.ReturnOp(emit_call(site, list(body.arguments)))
    return caller


def _copy_attributes(source: Any, destination: Any) -> None:
    for entry in map(source.attributes.__getitem__, range(len(source.attributes))):
        destination.attributes[entry.name] = entry.attr
