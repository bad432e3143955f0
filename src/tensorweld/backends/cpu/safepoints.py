"""Safepoints in the loops of a long task function, where it returns if its job is cancelled.

Work is counted in executed LLVM instructions, as the code is emitted. Any long loop is given a
safepoint, and a function keeps them only if it turns out to be long as a whole.
"""

from __future__ import annotations

from tensorweld.backends.cpu.builder import FunctionBuilder, Register, Safepoint, joined

LONG = 1 << 29
"""The work that may pass with no poll: 30 ms of a matmul, and well under a second of a scatter."""
BETWEEN_SAFEPOINTS = 1 << 20
"""Enough work to hide the call, which reads the clock."""
BYTES_IN_AN_INSTRUCTION = 2
"""What a store counts for, since it may fault its page in."""

CANCELLATION_TOKEN = Register("ptr", 1, "%token")
SELDOM = '!prof !{!"branch_weights", i32 1, i32 65536}'


def cold_convention(out: FunctionBuilder) -> str:
    """The callee saves the registers, so that a loop need not spill its carries around the call.

    AArch64's ordinary convention keeps enough of the float registers.
    """
    return "preserve_allcc" if out.module.machine.is_x86 else "preserve_mostcc"


def define_cold_call(out: FunctionBuilder, name: str, params: list[Register], slot: int) -> None:
    """A function that passes its parameters to the one in that slot of the first."""
    wrapper, machine, attributes = FunctionBuilder(out.module), out.module.machine, "noinline cold"
    if "avx" in machine.features:
        # Left to itself, LLVM would clear the vectors' upper halves after restoring them.
        attributes += f' "target-features"="{machine.feature_flags},-vzeroupper"'
        wrapper.call("void", 1, "llvm.x86.avx.vzeroupper", [])
    callee = wrapper.load_pointer(params[0], slot).name
    wrapper.add(f"ret {wrapper.compute('i32', 1, f'call i32 {callee}({joined(params)})')}")
    out.use(wrapper.define(f"{cold_convention(out)} i32", params, attributes, name))


def make_cancellable(out: FunctionBuilder) -> Register:
    """Keep the function's safepoints. Returns the parameter that they need."""
    define_cold_call(out, "@cancellation", [CANCELLATION_TOKEN], 0)
    out.is_cancellable = True
    return CANCELLATION_TOKEN


def safepoint(out: FunctionBuilder, comparison: str, *before: str) -> None:
    """One that is taken where the comparison holds. `before` may compute its operands."""
    name = out.fresh("safepoint")
    lines = [
        f"%{name}.due = {comparison}",
        f"br i1 %{name}.due, label %{name}.poll, label %{name}.on, {SELDOM}",
        f"{name}.poll:",
        f"%{name}.status = call {cold_convention(out)} i32 @cancellation({CANCELLATION_TOKEN})",
        f"%{name}.cancelled = icmp ne i32 %{name}.status, 0",
        f"br i1 %{name}.cancelled, label %{name}.stop, label %{name}.on",
        f"{name}.stop:",
        "ret void",
        f"{name}.on:",
    ]
    out.add(Safepoint("\n".join([*before, *lines])))


def periodic_safepoint(out: FunctionBuilder, counter: Register, period: int, step: int = 1) -> None:
    """One at the end of each period of a counter. Both numbers are powers of two."""
    phase, last = out.fresh(), period - step
    safepoint(out, f"icmp eq i64 {phase}, {last}", f"{phase} = and {counter}, {last}")


def end_trip(out: FunctionBuilder, counter: Register, trips: int, work: int) -> None:
    """Account for a loop whose body, of this much work, has just been emitted."""
    out.extra_work += (trips - 1) * work
    period = 1 << (BETWEEN_SAFEPOINTS // max(work, 1)).bit_length()
    if trips >= period:
        periodic_safepoint(out, counter, period)
