#!/usr/bin/env python3
"""Run the workloads and the 2D Poisson example on OpenCL, and compile them as CUDA and HIP.

    PYTHONPATH=src:tests:benchmarks:. python tests/conformance/gpu_sweep.py [--match REGEX]

Results are compared with XLA's. The exit status is 1 if anything fails.
"""

import argparse
import re
import sys
from functools import partial

import jax
import numpy as np
from examples import poisson

import tensorweld as tw
from support import gpus, toolchains
from tensorweld.llm.engine import Phase
from workloads import WORKLOADS

PROGRAMS = {**WORKLOADS, "poisson_2d": partial(poisson.problem, 2, 143)}
TOLERANCES = {"float32": 1e-3, "float64": 1e-8}
"""Of an output's largest magnitude."""


def lowered(make):
    with jax.enable_x64():
        function, arguments = make()
        return jax.jit(function, keep_unused=True).lower(*arguments), arguments


def run_on_opencl(program, arguments):
    with jax.enable_x64():
        expected = jax.tree.leaves(program.compile()(*arguments))
    results = tw.compile(tw.parse(program.as_text()), target="opencl")(*arguments)
    for actual, wanted in zip(results, map(np.asarray, expected), strict=True):
        allowed = TOLERANCES.get(wanted.dtype.name, 0) * np.abs(wanted).max()
        np.testing.assert_allclose(actual, wanted, rtol=0, atol=allowed)


def compile_for(device, graphs):
    programs = gpus.in_one_source([gpus.lower(graph, device) for graph in graphs], device)
    source = programs[0].source
    spills = toolchains.spills(device, source, toolchains.compile_for(device, source))
    assert spills and not any(spills.values()), f"{[x for x in spills if spills[x]]} spill"


def passes(name, check, *arguments):
    try:
        check(*arguments)
    except (AssertionError, tw.Error) as error:
        print(f"{name}: FAILS: {error}", flush=True)
        return False
    print(f"{name}: ok", flush=True)
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--match", default="")
    parser.add_argument("--model", help="also compile this language model's kernels")
    parser.add_argument("--compile-only", action="store_true")
    options, graphs, verdicts = parser.parse_args(), [], []
    for name in filter(re.compile(options.match).search, PROGRAMS):
        program, arguments = lowered(PROGRAMS[name])
        graphs.append(tw.parse(program.as_text()).graph())
        if not options.compile_only:
            verdicts.append(passes(name, run_on_opencl, program, arguments))
    if options.model:
        engine = tw.llm.load(options.model, target="opencl")._engine
        graphs += [engine.graph(Phase.PREFILL), engine.graph(Phase.DECODE)]
    for device in toolchains.CUDA_DEVICES + toolchains.HIP_DEVICES:
        verdicts.append(passes(device.architecture, compile_for, device, graphs))
    return not all(verdicts)


if __name__ == "__main__":
    sys.exit(main())
