"""What a call costs besides its kernels: dispatch, fresh result pages and waking the pool.

    python benchmarks/call_overhead.py [--json OUT]

Each figure is the fastest of many rounds, which is the least disturbed by other processes.
"""

import argparse
import timeit
from functools import partial

import jax
import jax.numpy as jnp

import recording
import tensorweld as tw
from tensorweld.runtime.abi import ENTRY, NativeProgram
from tensorweld.runtime.program import LoadedProgram

JOBS = 2000
EMPTY_JOBS = f"""
define internal void @task(ptr %arguments, i64 %begin, i64 %end, i64 %thread) {{
  ret void
}}
define i32 @{ENTRY}(ptr %context, ptr %buffers, ptr %arena) {{
start:
  %parallel = load ptr, ptr %context
  br label %loop
loop:
  %job = phi i64 [1, %start], [%next, %loop]
  call void %parallel(ptr %context, ptr @task, ptr null, i64 1000)
  %next = add i64 %job, 1
  %more = icmp slt i64 %job, {JOBS}
  br i1 %more, label %loop, label %done
done:
  ret i32 0
}}"""


def microseconds(call, number):
    call()
    return min(timeit.repeat(call, number=number, repeat=40)) / number * 1e6


def finish(function, *args):
    function(*args).block_until_ready()


def affine(x):
    return x * 2 + 1


def masked(x, count):
    return jnp.where(jnp.arange(x.size) < count, x, 0)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    recording.add_option(parser)
    args, rows = parser.parse_args(), {}
    cases = {
        "4 elements": (affine, (jnp.ones(4),), 200),
        "4 elements and a guard": (masked, (jnp.ones(4), jnp.int32(2)), 200),
        "64 MiB, in and out": (affine, (jnp.ones(1 << 24),), 1),
    }
    print(f"{'microseconds a call':<24}{'jax.jit':>10}{'cpu':>10}{'xla':>10}")
    for name, (function, arrays, number) in cases.items():
        ours = partial(tw.jit, function, specialize_argnums=1 if function is masked else "auto")
        compiled = (jax.jit(function), ours(), ours(backend="xla"))
        times = [microseconds(partial(finish, each, *arrays), number) for each in compiled]
        rows[name] = dict(zip(("jax_us", "cpu_us", "xla_us"), times))
        print(f"{name:<24}" + "".join(f"{time:>10.1f}" for time in times))
    jobs = LoadedProgram(NativeProgram(EMPTY_JOBS, (), ()))
    each = microseconds(jobs, 1) / JOBS
    print(f"an empty parallel kernel on {jobs.threads} threads: {each:.2f} microseconds")
    summary = {"threads": jobs.threads, "empty_kernel_us": each}
    recording.save(args.json, recording.installed("jax"), rows, **summary)


if __name__ == "__main__":
    main()
