"""Small programs written in LLVM, which test the runtime without the code generator."""

import os
import subprocess
import sys
import textwrap

from tensorweld.ir.types import F32, I64, TensorType
from tensorweld.runtime.abi import POLL_STATE_WORDS, ContextSlot, NativeProgram


def entry(body, buffers, definitions=""):
    """A module whose entry has its buffers in %b0, %b1, ... and the runtime's functions at hand."""
    slots = [(f"b{at}", "buffers", at) for at in range(buffers)]
    slots += [(slot.name.lower(), "context", slot.value) for slot in ContextSlot]
    loads = "\n".join(
        f"%{name}.at = getelementptr ptr, ptr %{table}, i64 {at}\n"
        f"%{name} = load ptr, ptr %{name}.at"
        for name, table, at in slots
    )
    header = "define i32 @tensorweld_main(ptr %context, ptr %buffers, ptr %arena)"
    return f"{definitions}\n{header} {{\nstart:\n{loads}\n{body}\n}}"


def task(body, buffers):
    """A task over the entry's buffers that runs `body` for each %i."""
    loads = "\n".join(
        f"%b{at}.at = getelementptr ptr, ptr %buffers, i64 {at}\n%b{at} = load ptr, ptr %b{at}.at"
        for at in range(buffers)
    )
    return f"""
    define internal void @task(ptr %buffers, i64 %begin, i64 %end, i64 %thread) {{
    start:
      {loads}
      br label %loop
    loop:
      %i = phi i64 [%begin, %start], [%next, %loop]
      {body}
      %next = add i64 %i, 1
      %more = icmp slt i64 %next, %end
      br i1 %more, label %loop, label %done
    done:
      ret void
    }}"""


def endless_on_a_worker():
    """(flag) -> (): the caller's task ends once a worker has begun one that never does."""
    definition = """
    define internal void @task(ptr %flag, i64 %begin, i64 %end, i64 %thread, ptr %token) {
      %is.caller = icmp eq i64 %thread, 0
      br i1 %is.caller, label %wait, label %work
    wait:
      %begun = load volatile i64, ptr %flag
      %has.begun = icmp ne i64 %begun, 0
      br i1 %has.begun, label %done, label %wait
    work:
      store volatile i64 1, ptr %flag
      %safepoint = load ptr, ptr %token
      %status = call i32 %safepoint(ptr %token)
      %is.cancelled = icmp ne i32 %status, 0
      br i1 %is.cancelled, label %done, label %work
    done:
      ret void
    }"""
    main = f"""
      %poll_state = alloca [{POLL_STATE_WORDS} x i64]
      store [{POLL_STATE_WORDS} x i64] zeroinitializer, ptr %poll_state
      %end = call i32 %run_cancellable(
        ptr %context, ptr %poll_state, ptr @task, ptr %b0, i64 2, i64 1)
      ret i32 %end"""
    return NativeProgram(entry(main, 1, definition), (TensorType((), I64),), ())


def tally(capacity):
    """(rounds, count, visits) -> (visits, who): each round adds 1 to the first `count` visits.

    The addition is not atomic, so an item that is run twice, skipped, or not yet finished when
    the next round starts shows in the totals. `who` is the thread that last ran each item.
    """
    body = """
      %visits = getelementptr i64, ptr %b3, i64 %i
      %seen = load i64, ptr %visits
      %more.seen = add i64 %seen, 1
      store i64 %more.seen, ptr %visits
      %who = getelementptr i64, ptr %b4, i64 %i
      store i64 %thread, ptr %who"""
    main = """
      %rounds = load i64, ptr %b0
      %count = load i64, ptr %b1
      br label %loop
    loop:
      %round = phi i64 [1, %start], [%next, %loop]
      call void %parallel(ptr %context, ptr @task, ptr %buffers, i64 %count)
      %next = add i64 %round, 1
      %more = icmp slt i64 %round, %rounds
      br i1 %more, label %loop, label %done
    done:
      ret i32 0"""
    scalar, vector = TensorType((), I64), TensorType((capacity,), I64)
    text = entry(main, 5, task(body, 5))
    return NativeProgram(text, (scalar, scalar, vector), (vector, vector), aliases=((0, 2),))


def halve(size, delay_us=0, **options):
    """x -> (x / 2, the thread that computed each element), optionally slow so that workers join."""
    body = f"""
      {f"call i32 @usleep(i32 {delay_us})" if delay_us else ""}
      %in = getelementptr float, ptr %b0, i64 %i
      %x = load float, ptr %in
      %y = fmul float %x, 0.5
      %out = getelementptr float, ptr %b1, i64 %i
      store float %y, ptr %out
      %who = getelementptr i64, ptr %b2, i64 %i
      store i64 %thread, ptr %who"""
    main = f"call void %parallel(ptr %context, ptr @task, ptr %buffers, i64 {size})\nret i32 0"
    text = entry(main, 3, "declare i32 @usleep(i32)" + task(body, 3))
    vector = TensorType((size,), F32)
    return NativeProgram(text, (vector,), (vector, vector.with_dtype(I64)), **options)


def run_script(source, **environment):
    """Run Python in a new process that can import what this one can, and return its output."""
    variables = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **environment}
    command = [sys.executable, "-c", textwrap.dedent(source)]
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout
