"""`tw_run`: one call of a saved executable, which walks its plan."""

from __future__ import annotations

import mmap
from ctypes import POINTER, Structure, c_int8, c_int64, sizeof

from tensorweld.runtime.abi import ALIGNMENT
from tensorweld.runtime.native import c_api, entry, plan
from tensorweld.runtime.native.arenas import MAP_FAILED, prefer_huge_pages, round_up
from tensorweld.runtime.native.c_api import Status, Tensor
from tensorweld.runtime.native.entry import ExecutionContext
from tensorweld.runtime.native.plan import Buffer, Plan, Size
from tensorweld.runtime.native.primitives import (
    Intrinsic,
    Words,
    compare_exchange,
    enter_float_mode,
    exchange,
    fetch_add,
    float_mode,
    libc,
    ref,
    stack,
    view,
)
from tensorweld.runtime.native.saved_model import Model, check_size, report, shared_state, the_plan
from tensorweld.runtime.native.signals import PollState, is_due

CONTEXT_BYTES = sizeof(ExecutionContext)

widened = Intrinsic(
    "widened",
    1,
    """%low = trunc i64 %a to i32
    %narrow = bitcast i32 %low to float
    %wide = fpext float %narrow to double
    %r = bitcast double %wide to i64
    ret i64 %r""",
)
format_double = Intrinsic(
    "format_double",
    3,
    f"""%x = bitcast i64 %c to double
    %r = call i64 (i64, i64, i64, ...) @snprintf
        (i64 %a, i64 {c_api.MESSAGE_BYTES}, i64 %b, double %x)
    ret i64 %r""",
)


class Slot(Structure):
    _fields_ = (
        ("data", c_int64),
        ("temporary", POINTER(Buffer)),  # if it has memory to give back
        ("scalars", c_int64 * 2),
    )


class Call(Structure):
    _fields_ = (
        ("context", ExecutionContext),  # first, so that `poll_caller` finds the rest
        ("model", POINTER(Model)),
        ("inputs", POINTER(Tensor)),
        ("outputs", POINTER(Tensor)),
        ("status", POINTER(Status)),
        ("slots", POINTER(Slot)),
        ("is_allocated", POINTER(c_int64)),  # for each output, whether by this call
        ("float_mode", c_int64),
    )


SLOT_BYTES = sizeof(Slot)


def poll_caller(call: Call, poll_state: PollState) -> int:
    if not (call.status and call.status.should_stop and is_due(poll_state)):
        return 0
    mode = enter_float_mode(call.float_mode)
    stops = call.status.should_stop(call.status.user)
    enter_float_mode(mode)
    return entry.STOPPED if stops else 0


def size_in(call: Call, size: Size) -> int:
    found: int = size.left
    if size.kind == plan.RANK:
        found = call.inputs[size.left].rank
    elif size.kind == plan.EXTENT:
        found = call.inputs[size.left].shape[size.right]
    elif size.kind == plan.SIGNED or size.kind == plan.UNSIGNED:
        digits = view(c_int8, call.slots[size.left].data + size.right)
        found = -(size.kind == plan.SIGNED and digits[size.width - 1] < 0)
        for at in range(size.width):
            found = found << 8 | digits[size.width - 1 - at] & 255
    elif size.kind != plan.CONSTANT:
        found = combined(size.kind, size_in(call, size.left), size_in(call, size.right))
    return found


def combined(kind: int, left: int, right: int) -> int:
    if kind == plan.QUOTIENT:
        right = max(right, 1)
        return left // right - (left % right < 0)
    return (
        left + right
        if kind == plan.SUM
        else left * right
        if kind == plan.PRODUCT
        else min(left, right)
    )


def no_memory(call: Call) -> int:
    return report(call.status, c_api.NO_MEMORY, view(Plan, the_plan()).texts.no_memory, 0, 0)


def provide_output(call: Call, at: int, size: int) -> int:
    output = call.outputs[at]
    if output.data and output.capacity < size:
        return report(call.status, c_api.BAD_ARGUMENT, view(Plan, the_plan()).texts.small, at, size)
    if not output.data:
        output.data = libc.aligned_alloc(ALIGNMENT, round_up(size + 1, ALIGNMENT))
        if not output.data:
            return no_memory(call)
        output.capacity = size
        call.is_allocated[at] = True
        prefer_huge_pages(output.data, size)
    return c_api.OK


def provide(call: Call, buffer: Buffer) -> int:
    """Padded arrays are touched only in part, so a large one has small pages and is kept."""
    slot = call.slots[buffer.slot]
    if buffer.output != plan.NO_OUTPUT:
        code = provide_output(call, buffer.output, buffer.bytes)
        slot.data = call.outputs[buffer.output].data
        return code
    if buffer.recycled < 0:
        slot.data = libc.aligned_alloc(ALIGNMENT, round_up(buffer.bytes + 1, ALIGNMENT))
    else:
        slot.data = exchange(ref(call.model.idle[buffer.recycled]), 0)
        if not slot.data:
            access = mmap.PROT_READ | mmap.PROT_WRITE
            flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
            slot.data = libc.mmap(0, buffer.bytes, access, flags, -1, 0)
    if not slot.data or slot.data == MAP_FAILED:
        return no_memory(call)
    slot.temporary = buffer
    return c_api.OK


def release(call: Call, slot: Slot) -> None:
    buffer = slot.temporary
    if buffer and buffer.recycled < 0:
        libc.free(slot.data)
    elif buffer and not compare_exchange(ref(call.model.idle[buffer.recycled]), 0, slot.data):
        libc.munmap(slot.data, buffer.bytes)


def volume(shape: Words, rank: int) -> int:
    product = 1
    for axis in range(rank):
        product *= shape[axis]
    return product


def copy_corner(
    to: int, to_shape: Words, source: int, shape: Words, counts: Words, rank: int, item: int
) -> None:
    while rank and to_shape[rank - 1] == shape[rank - 1]:
        item *= shape[rank - 1]
        rank -= 1
    if rank <= 1:
        libc.memcpy(to, source, item * counts[0] if rank else item)
        return
    to_stride = item * volume(ref(to_shape[1]), rank - 1)
    stride = item * volume(ref(shape[1]), rank - 1)
    for _ in range(counts[0]):
        copy_corner(to, ref(to_shape[1]), source, ref(shape[1]), ref(counts[1]), rank - 1, item)
        to += to_stride
        source += stride


def pad(call: Call, step: plan.Pad) -> int:
    given = call.inputs[step.input]
    buffer = view(Buffer, step.buffer)
    slot = call.slots[buffer.slot]
    if volume(given.shape, given.rank) == volume(step.capacity, given.rank):
        slot.data = given.data
        return c_api.OK
    code = provide(call, buffer)
    if not code:
        shape = given.shape
        copy_corner(slot.data, step.capacity, given.data, shape, shape, given.rank, step.item_bytes)
    return code


def set_scalars(call: Call, step: plan.Scalar) -> None:
    slot = call.slots[step.slot]
    slot.data = slot.scalars
    if step.kind == plan.SEED:
        libc.getentropy(slot.scalars, 8)
        slot.scalars[1] = fetch_add(ref(call.model.calls), 1)
    else:
        slot.scalars[0] = size_in(call, step.size)


def run_program(call: Call, step: plan.Run) -> int:
    buffers = stack(c_int64, step.operand_count + step.result_count)
    for at in range(step.operand_count):
        buffers[at] = call.slots[step.operands[at]].data
    for at in range(step.result_count):
        result = step.results[at]
        code = provide(call, result)
        if code:
            return code
        data = call.slots[result.slot].data
        buffers[step.operand_count + at] = data
        if step.aliases[at] and buffers[step.aliases[at] - 1] != data:
            libc.memcpy(data, buffers[step.aliases[at] - 1], result.bytes)
            buffers[step.aliases[at] - 1] = data
    context = call.context
    context.linked = ref(call.model.links[step.first_link])
    context.main = step.main
    context.arena_bytes = step.arena_bytes + context.threads * step.scratch_bytes
    context.float_mode = step.float_mode
    outcome = entry.run(context, buffers)
    if outcome == entry.OUT_OF_MEMORY:
        return no_memory(call)
    if outcome:
        return report(call.status, c_api.STOPPED, view(Plan, the_plan()).texts.stopped, 0, 0)
    return c_api.OK


def finish(call: Call, step: plan.Return) -> int:
    for at in range(view(Plan, the_plan()).output_count):
        output = step.outputs[at]
        given = call.outputs[at]
        given.rank = output.rank
        for axis in range(output.rank):
            count = size_in(call, output.counts[axis])
            given.shape[axis] = max(0, min(count, output.capacity[axis]))
        data = call.slots[output.slot].data
        if data != given.data:
            code = provide_output(call, at, output.item_bytes * volume(given.shape, given.rank))
            if code:
                return code
            shape = given.shape
            copy_corner(
                given.data, shape, data, output.capacity, shape, given.rank, output.item_bytes
            )
    if call.status:
        call.status.variant = step.variant
    return c_api.OK


def fail(call: Call, step: plan.Fail) -> int:
    shown = size_in(call, step.shown)
    if call.status and step.float_bytes:
        bits = widened(shown) if step.float_bytes == 4 else shown
        format_double(call.status.message, step.format, bits)
        return c_api.BAD_ARGUMENT
    return report(call.status, c_api.BAD_ARGUMENT, step.format, shown, 0)


def walk(call: Call, step: plan.Test) -> int:
    code = check_size(call.model, call.status)
    while not code:
        following = step.next
        if step.kind == plan.TEST:
            size = size_in(call, step.size)
            if (step.low <= size and size <= step.high) != step.holds:
                following = step.otherwise
        elif step.kind == plan.PAD:
            code = pad(call, view(plan.Pad, step))
        elif step.kind == plan.RUN:
            code = run_program(call, view(plan.Run, step))
        elif step.kind == plan.RETURN:
            return finish(call, view(plan.Return, step))
        elif step.kind == plan.FAIL:
            return fail(call, view(plan.Fail, step))
        else:
            set_scalars(call, view(plan.Scalar, step))
        step = following
    return code


def tw_run(model: Model, inputs: Tensor, outputs: Tensor, status: Status) -> int:
    whole = view(Plan, the_plan())
    call = stack(Call)
    libc.memset(call, 0, CONTEXT_BYTES)
    call.context.parallel = entry.parallel
    call.context.poll = poll_caller
    call.context.run_cancellable = entry.run_cancellable
    call.context.start_trip = entry.start_trip
    call.context.shared = shared_state()
    call.context.threads = model.threads
    call.model = model
    call.inputs = inputs
    call.outputs = outputs
    call.status = status
    call.float_mode = float_mode()
    call.slots = libc.calloc(SLOT_BYTES, whole.slot_count + whole.output_count + 1)
    if not call.slots:
        return no_memory(call)
    call.is_allocated = call.slots[whole.slot_count]
    for at in range(whole.input_count):
        call.slots[at].data = call.inputs[at].data
    code = walk(call, whole.root)
    for at in range(whole.slot_count):
        release(call, call.slots[at])
    for at in range(whole.output_count):
        if code and call.is_allocated[at]:
            tw_free(call.outputs[at].data)
            call.outputs[at].data = 0
    libc.free(call.slots)
    return code


def tw_free(data: int) -> None:
    libc.free(data)
