#!/usr/bin/env python3
"""Checks and times a real GPU, in under ten minutes, with one JSON report.

    gpu_check.py [--target cuda|hip|opencl] [--only SECTION,...] [--match REGEX] [--json OUT]

It needs no network. Each section has a process and a time limit of its own, since a kernel's fault
spoils every later call and a wrong loop may never end. What a section finished is reported even
then. The exit status is 1 if anything is wrong, fails or is cut short.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
import timeit
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import recording

ROOT = Path(__file__).parents[1]
sys.path += [str(ROOT), str(ROOT / "tests")]
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # We share the GPU's memory.

CASES = ROOT.parent / "shared" / "conformance" / "stablehlo.jsonl.xz"
SAMPLED_CASES = 150
FACTORIZATIONS = [
    ("float64", (), 600),
    ("float32", (3,), 50),
    ("complex64", (), 130),
    ("complex128", (2,), 33),
    ("float64", (70,), 26),
]
POISSON_MESHES = {"2d": (2, 143), "3d": (3, 31)}
POISSON_ERROR = 1e-5
DECODER_LAYERS, PROMPT, TOKENS = 4, 16, 64
MOST_DIVERGENCE = 0.005
PASSED = "ok", "skipped"


def verdict(is_right, **figures):
    return {"status": "ok" if is_right else "wrong", **figures}


def conformance(options):
    from conformance import run

    def check(case):
        fault = run.fault(case, run.tensorweld_engine(options.target))
        return {"status": fault.split()[0].rstrip(":"), "reason": fault} if fault else verdict(True)

    if not options.cases.exists():
        yield "cases", lambda: {"status": "skipped", "reason": f"{options.cases} does not exist"}
        return
    cases = list(run.load(options.cases))
    for case in cases[:: max(len(cases) // SAMPLED_CASES, 1)]:
        yield case["name"], partial(check, case)


def algorithms(options):
    os.environ["JAX_PLATFORMS"] = "cpu"  # For a GPU, JAX would lower the trials to other ops.
    from support import gpus
    from support.gpu_trials import TRIALS

    device = opened(options.target)

    def check(trial):
        trial.check(gpus.run(device, trial.lower(gpus.small_gpu(device.properties)), trial.inputs))
        return verdict(True)

    return ((name, partial(check, trial)) for name, trial in TRIALS.items())


def interop(options):
    import pytest

    import gpu_interop

    def check(function):
        try:
            function(options.target)
        except pytest.skip.Exception as reason:
            return {"status": "skipped", "reason": reason.msg}
        return verdict(True)

    return ((name, partial(check, x)) for name, x in gpu_interop.CHECKS.items())


def factorizations(options):
    from support.factorizations import check_bad_matrices, check_factorizations

    def check(function, *arguments):
        return verdict(True, library_calls=function(options.target, *arguments).stats.library_calls)

    for dtype, batch, n in FACTORIZATIONS:
        yield f"{dtype}{[*batch, n, n]}", partial(check, check_factorizations, dtype, batch, n)
    for batch, n in ((), 200), ((3,), 40):
        yield f"bad{[*batch, n, n]}", partial(check, check_bad_matrices, batch, n)


def workloads(options):
    import gpu_bench

    def check(name):
        return gpu_bench.prepare(name, options.target)(0.3)

    return ((name, partial(check, name)) for name in gpu_bench.workloads.WORKLOADS)


def poisson(options):
    import jax
    import numpy as np
    from examples import poisson

    import tensorweld as tw

    def check(dimensions, elements):
        function, arrays = poisson.problem(dimensions, elements)
        with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
            text = jax.jit(function, keep_unused=True).lower(*arrays).as_text()
        solve = tw.compile(tw.parse(text), options.target)
        given = [tw.device_put(x, options.target) for x in arrays]
        seconds = min(timeit.repeat(lambda: np.asarray(solve(*given)[0]), number=1, repeat=3))
        (solution,) = solve(*arrays)
        error = float(abs(solution - poisson.exact(poisson.mesh(dimensions, elements)[0])).max())
        return verdict(error < POISSON_ERROR, unknowns=solution.size, seconds=seconds, error=error)

    return ((name, partial(check, *mesh)) for name, mesh in POISSON_MESHES.items())


def decode(options):
    import tensorweld as tw
    from support import decoders

    def check():
        ids = list(range(PROMPT + TOKENS))
        with tempfile.TemporaryDirectory() as folder:
            decoders.write_checkpoint(Path(folder), num_hidden_layers=DECODER_LAYERS)
            load = partial(tw.llm.load, folder, weights="int4")
            expected = decoders.decoded_logits(load(), ids, PROMPT)
            model = load(target=options.target)
            found = decoders.divergence(decoders.decoded_logits(model, ids, PROMPT), expected)
            start = time.perf_counter()
            for at in ids[PROMPT:]:
                decoders.extend(model, [at], at)
        rate = TOKENS / (time.perf_counter() - start)
        return verdict(found < MOST_DIVERGENCE, divergence=float(found), tokens_a_second=rate)

    yield "int4", check


SECTIONS = {
    "conformance": (conformance, 180),
    "algorithms": (algorithms, 180),
    "interop": (interop, 180),
    "factorizations": (factorizations, 180),
    "workloads": (workloads, 240),
    "poisson": (poisson, 80),
    "decode": (decode, 90),
}
"""Each gives named checks, and has so many seconds."""
TIMED = "workloads", "poisson", "decode"
"""These run one at a time, after the others have run side by side."""


def opened(target):
    from tensorweld.runtime.gpu.abi import Dialect
    from tensorweld.runtime.gpu.devices import open_device

    return open_device(Dialect(target))


def run_section(options):
    """In the child. A check's first line is what stands if it never returns."""
    with options.json.open("w", buffering=1) as lines:
        for name, check in SECTIONS[options.section][0](options):
            if not re.search(options.match, name):
                continue
            print(json.dumps({name: {"status": "unfinished"}}), file=lines)
            try:
                row = check()
            except Exception as error:
                status = "wrong" if isinstance(error, AssertionError) else "failed"
                row = {"status": status, "reason": traceback.format_exc(-6)}
            print(json.dumps({name: row}), file=lines)


def section_report(name, options):
    start, rows = time.perf_counter(), {}
    with tempfile.NamedTemporaryFile("r") as lines:
        command = [sys.executable, __file__, "--section", name, "--json", lines.name]
        command += ["--target", options.target, "--match", options.match, "--cases", options.cases]
        try:
            code = subprocess.run(command, timeout=SECTIONS[name][1]).returncode
            ending = {"status": "failed", "reason": f"exit status {code}"} if code else None
        except subprocess.TimeoutExpired as error:
            ending = {"status": "unfinished", "reason": f"stopped after {error.timeout:.0f} s"}
        for line in lines:
            rows |= json.loads(line)
    rows |= {"process": ending} if ending else {}
    counts = Counter(row["status"] for row in rows.values())
    summary = ", ".join(f"{count} {status}" for status, count in counts.items())
    print(f"{name:14} {time.perf_counter() - start:4.0f} s  {summary}", flush=True)
    return {f"{name}/{check}": row for check, row in rows.items()}


def main():
    import tensorweld as tw

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", choices=["cuda", "hip", "opencl"], default="cuda")
    parser.add_argument("--only", default=",".join(SECTIONS))
    parser.add_argument("--match", default="")
    parser.add_argument("--cases", type=Path, default=CASES)
    parser.add_argument("--json", type=Path, default=Path("gpu-check.json"))
    parser.add_argument("--section", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.section:
        return run_section(options)
    if unknown := set(names := options.only.split(",")) - set(SECTIONS):
        parser.error(f"no section is named {', '.join(sorted(unknown))}")
    try:
        device, rows = opened(options.target).properties, {}
    except tw.Error as error:
        return f"error: {error}"
    versions = recording.installed(*recording.GPU_PACKAGES)
    for group in [x for x in names if x not in TIMED], *([x] for x in names if x in TIMED):
        with ThreadPoolExecutor() as pool:
            for found in pool.map(partial(section_report, options=options), group):
                rows |= found
        recording.save(options.json, versions, rows, device=device.name, driver=device.driver)
    return any(row["status"] not in PASSED for row in rows.values())


if __name__ == "__main__":
    sys.exit(main())
