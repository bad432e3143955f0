"""The FFI handler that XLA calls. Its functions are native code: see `runtime.native`."""

from __future__ import annotations

from ctypes import POINTER, Structure, c_char, c_int32, c_int64, c_void_p, sizeof

from tensorweld.compiler.guards import MAX_VARIANTS
from tensorweld.jax import ffi
from tensorweld.runtime.native.entry import OUT_OF_MEMORY, STOPPED, ExecutionContext, call_python
from tensorweld.runtime.native.primitives import Words, int32, libc, stack, variable, view

MAX_SITES = 1 << 20
PROBES = 256
MESSAGE_BYTES = 8192
UNKNOWN_SITE = -3
OUTCOME_BYTES = sizeof(c_int64)
ERROR_ARGUMENT_BYTES = ffi.ErrorArguments.code.offset + sizeof(c_int32)


class Operand(Structure):
    _fields_ = (("index", c_int64), ("size", c_int64))


class Operands(Structure):
    _fields_ = (("count", c_int64), ("items", POINTER(Operand)))


class Variant(Structure):
    _fields_ = (
        ("program", POINTER(ExecutionContext)),
        ("guard_values", c_void_p),  # their bytes, end to end
        ("copied", Operands),  # aliased to a result by XLA, but not by this variant
        ("stats_number", c_int64),
    )


class SiteRecord(Structure):
    """One FFI call of a lowered module. Python only ever adds variants to it."""

    _fields_ = (
        ("owner", c_void_p),
        ("param_count", c_int64),
        ("buffer_count", c_int64),
        ("outcome_count", c_int64),
        ("outcomes", POINTER(ExecutionContext)),  # computes guards, into buffers after the others
        ("guards", Operands),
        ("variant_count", c_int64),
        ("variants", POINTER(Variant) * MAX_VARIANTS),
        ("general", POINTER(Variant)),
        ("latest_stats_number", POINTER(c_int64)),
    )


class RegistryEntry(Structure):
    _fields_ = (("key", c_int64), ("site", c_void_p))


class Registry(Structure):
    _fields_ = (
        ("slots", POINTER(RegistryEntry)),  # a hash table with linear probing, up to PROBES
        ("owner", c_void_p),
        ("add_variant", c_void_p),
        ("describe_failure", c_void_p),
        ("stopped_message", c_char * 64),
    )


registry = variable("registry", Registry)


def handle(frame: ffi.CallFrame) -> int:
    extension = view(ffi.MetadataExtension, frame.extension)
    if extension and extension.type == ffi.METADATA_EXTENSION:
        extension.metadata.version.major = ffi.API_MAJOR
        extension.metadata.version.minor = ffi.API_MINOR
        extension.metadata.traits = 0
        return 0
    key = frame.attributes.items[0].value[0]
    status = UNKNOWN_SITE
    for probe in range(PROBES):
        slot = registry.slots[key + probe & MAX_SITES - 1]
        if key and slot.key == key:
            status = run_site(slot.site, frame)
            break
    return create_error(frame.api, status) if status else 0


def run_site(site: SiteRecord, frame: ffi.CallFrame) -> int:
    # The order token's parameter stays unset.
    buffers = stack(c_int64, site.buffer_count + site.outcome_count)
    for index in range(frame.operands.size):
        buffers[index] = frame.operands.items[index].data
    for index in range(frame.results.size):
        buffers[site.param_count + index] = frame.results.items[index].data
    outcomes: int = stack(c_int64, site.outcome_count)
    for index in range(site.outcome_count):
        buffers[site.buffer_count + index] = outcomes + index * OUTCOME_BYTES
    status: int = site.outcomes.run(site.outcomes, buffers) if site.outcome_count else 0
    if status:
        return status
    variant = view(Variant, find_variant(site, buffers))
    while not variant:
        status = call_python(registry.add_variant, site.owner, 0, buffers)
        if status:
            return status
        variant = find_variant(site, buffers)
    site.latest_stats_number[0] = variant.stats_number
    return run_variant(variant, buffers)


def find_variant(site: SiteRecord, buffers: Words) -> int:
    count = site.variant_count
    for index in range(count):
        if guards_match(site.guards, site.variants[index].guard_values, buffers):
            variant: int = site.variants[index]
            return variant
    return site.general if count == MAX_VARIANTS or not site.guards.count else 0


def publish(site: SiteRecord, variant: Variant, is_general: int) -> None:
    """Python's own stores would not be ordered for the threads that are reading the site."""
    if is_general:
        site.general = variant
    else:
        site.variants[site.variant_count] = variant
        site.variant_count += 1


def guards_match(guards: Operands, values: int, buffers: Words) -> bool:
    for index in range(guards.count):
        guard = guards.items[index]
        if int32(libc.memcmp(buffers[guard.index], values, guard.size)):
            return False
        values += guard.size
    return True


def run_variant(variant: Variant, buffers: Words) -> int:
    status = 0
    for index in range(variant.copied.count):
        operand = variant.copied.items[index]
        copy = libc.malloc(operand.size)
        if copy:
            libc.memcpy(copy, buffers[operand.index], operand.size)
        else:
            status = OUT_OF_MEMORY
        buffers[operand.index] = copy
    if not status:
        status = variant.program.run(variant.program, buffers)
    for index in range(variant.copied.count):
        libc.free(buffers[variant.copied.items[index].index])
    return status


def create_error(api: ffi.Api, status: int) -> int:
    message = stack(c_char, MESSAGE_BYTES)
    message[0] = 0
    if status == STOPPED:  # any Python code would get the exception that is meant for the caller
        message = registry.stopped_message
    else:
        call_python(registry.describe_failure, registry.owner, status, message)
    arguments = stack(ffi.ErrorArguments)
    arguments.struct_size = ERROR_ARGUMENT_BYTES
    arguments.extension = 0
    arguments.message = message
    arguments.code = ffi.UNKNOWN_ERROR
    error: int = api.create_error(arguments)
    return error
