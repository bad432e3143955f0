"""`tensorweld.explain`."""

from __future__ import annotations

from typing import Any

from tensorweld.compiler.module import Module
from tensorweld.diagnose.cpu_report import CpuReport
from tensorweld.diagnose.explanation import Explanation
from tensorweld.diagnose.jobs import Job, function_job, module_job
from tensorweld.diagnose.report import CompileReport
from tensorweld.errors import ArgumentError

OPTIONS = ("target", "threads", "donate", "numerics", "patterns", "exclude", "specialize_argnums")


def explain(program: Any, /, *args: Any, **kwargs: Any) -> Explanation:
    """Say what native code a program becomes, and why. Nothing is run.

    For a JAX function, plain or from `tensorweld.jit`, pass what a call would take. For a `Module`,
    pass `compile`'s options by keyword, and arguments only if they are sparse or dynamic.
    """
    if isinstance(program, Module):
        if unknown := sorted(set(kwargs).difference(OPTIONS)):
            raise ArgumentError(f"explain has no option {unknown[0]!r}, only {', '.join(OPTIONS)}")
        job = module_job(program, *args, **kwargs)
    elif callable(program):
        job = function_job(program, args, kwargs)
    else:
        wanted = "a JAX function, or a Module from parse or load"
        raise ArgumentError(f"explain takes {wanted}, not {type(program).__name__}")
    return Explanation(report_of(job).summary)


def report_of(job: Job) -> CompileReport:
    if job.target == "cpu":
        return CpuReport(job)
    from tensorweld.diagnose.device_report import DeviceReport  # It loads the GPU lowering.

    return DeviceReport(job)
