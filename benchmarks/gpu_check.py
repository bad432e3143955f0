#!/usr/bin/env python3
"""All that should be run first on a real GPU, in under ten minutes, with one JSON report.

    gpu_check.py [--target cuda|hip|opencl] [--only SECTION,...] [--match REGEX] [--json OUT]

It needs no network. Each section has a process and a time limit of its own, since a kernel's fault
spoils every later call and a wrong loop may never end. What a section finished is reported even
then. The exit status is 1 if anything is wrong, fails or is cut short.
"""

import argparse
import dataclasses
import json
import re
import subprocess
import sys
import tempfile
import time
import traceback
from collections import Counter
from functools import partial
from pathlib import Path

ROOT = Path(__file__).parents[1]
sys.path += [str(ROOT), str(ROOT / "tests")]

CASES = ROOT.parent / "shared" / "conformance" / "stablehlo.jsonl.xz"
SAMPLED_CASES = 150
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
    from support import gpus
    from support.gpu_trials import TRIALS

    device = opened(options.target)

    def check(trial):
        trial.check(gpus.run(device, trial.lower(gpus.small_gpu(device.properties)), trial.inputs))
        return verdict(True)

    return ((name, partial(check, trial)) for name, trial in TRIALS.items())


def workloads(options):
    import gpu_bench

    gpu_bench.jax.config.update("jax_enable_x64", True)
    for name in gpu_bench.WORKLOADS:
        yield name, partial(gpu_bench.measure, name, options.target, 0.5)


def poisson(options):
    import jax
    from examples import poisson

    import tensorweld as tw

    def check(dimensions, elements):
        function, arrays = poisson.problem(dimensions, elements)
        with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
            text = jax.jit(function, keep_unused=True).lower(*arrays).as_text()
        solve = tw.compile(tw.parse(text), options.target)
        solve(*arrays)
        start = time.perf_counter()
        (solution,) = solve(*arrays)
        seconds = time.perf_counter() - start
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
    "conformance": (conformance, 120),
    "algorithms": (algorithms, 110),
    "workloads": (workloads, 180),
    "poisson": (poisson, 80),
    "decode": (decode, 90),
}
"""Each gives named checks, and has so many seconds."""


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
                row = {"status": status, "reason": traceback.format_exc(-3)}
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
    return {"seconds": time.perf_counter() - start, "checks": rows}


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
        device = dataclasses.asdict(opened(options.target).properties)
    except tw.Error as error:
        return f"error: {error}"
    report, statuses = {"tensorweld": tw.__version__, "device": device, "sections": {}}, set()
    for name in names:
        report["sections"][name] = section = section_report(name, options)
        options.json.write_text(json.dumps(report, indent=1))
        counts = Counter(row["status"] for row in section["checks"].values())
        statuses |= set(counts)
        summary = ", ".join(f"{count} {status}" for status, count in counts.items())
        print(f"{name:12} {section['seconds']:4.0f} s  {summary}", flush=True)
    return not statuses.issubset(PASSED)


if __name__ == "__main__":
    sys.exit(main())
