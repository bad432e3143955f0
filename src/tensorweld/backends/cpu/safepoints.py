"""Safepoints in the loops of a long task function, where it returns if its job is cancelled.

Work is counted in executed LLVM instructions, as the code is emitted. Any long loop is given a
safepoint, and a function keeps them only if it turns out to be long as a whole.
"""

from __future__ import annotations

from tensorweld.backends.cpu.text import FunctionText, Register, Safepoint

LONG = 1 << 29
"""The work that may pass with no poll: 30 ms of a matmul, and well under a second of a scatter."""
BETWEEN_SAFEPOINTS = 1 << 20
"""Enough work to hide the call, which reads the clock."""
BYTES_IN_AN_INSTRUCTION = 2
"""What a store counts for, since it may fault its page in."""

RUNNER = Register("ptr", 1, "%runner")
SELDOM = '!prof !{!"branch_weights", i32 1, i32 65536}'
IS_CANCELLED = f"""define internal preserve_mostcc i1 @is_cancelled({RUNNER}) noinline cold {{
%check = load ptr, {RUNNER}
%status = call i32 %check({RUNNER})
%cancelled = icmp ne i32 %status, 0
ret i1 %cancelled
}}"""


def safepoint(name: str, condition: str) -> list[str]:
    """The lines of one that is taken where an instruction gives true. `name` makes them unique."""
    return [
        f"%{name}.due = {condition}",
        f"br i1 %{name}.due, label %{name}.poll, label %{name}.on, {SELDOM}",
        f"{name}.poll:",
        f"%{name}.cancelled = call preserve_mostcc i1 @is_cancelled({RUNNER})",
        f"br i1 %{name}.cancelled, label %{name}.stop, label %{name}.on",
        f"{name}.stop:",
        "ret void",
        f"{name}.on:",
    ]


def periodic_safepoint(name: str, counter: str, period: int, step: int = 1) -> list[str]:
    """One at the end of each period of a counter. Both numbers are powers of two."""
    phase = f"%{name}.phase = and i64 {counter}, {period - step}"
    return [phase, *safepoint(name, f"icmp eq i64 %{name}.phase, {period - step}")]


def end_trip(out: FunctionText, counter: Register, trips: int, work: int) -> None:
    """Account for a loop whose body, of this much work, has just been emitted."""
    out.extra_work += (trips - 1) * work
    period = 1 << (BETWEEN_SAFEPOINTS // max(work, 1)).bit_length()
    if trips >= period:
        lines = periodic_safepoint(out.fresh("safepoint"), counter.name, period)
        out.add(Safepoint("\n".join(lines)))
