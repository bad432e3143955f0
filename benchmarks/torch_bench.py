"""Times PyTorch programs on tensorweld, in eager mode and on Inductor, and checks that they agree.

    python benchmarks/torch_bench.py [--only NAME] [--compiles] [--json OUT]

Inductor has freezing on. A training step is a forward and a backward pass, and its gradients are
what is compared. The engines take turns, and a time is the median over the rounds of each round's
median. With `--compiles`, first calls are timed instead, in CPU seconds with those of child
processes, after each back end has compiled one small module. Empty both caches for that.
"""

import argparse
import copy
import os
import statistics
import sys
import time

os.environ |= {"TORCHINDUCTOR_FREEZING": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
# A thread that spins in the first call would count as compiling.
os.environ |= {"OMP_WAIT_POLICY": "passive"} if "--compiles" in sys.argv else {}

import torch
from torch.utils._pytree import tree_leaves

import recording
from torch_programs import PROGRAMS, Classifier

TOLERANCE = 2e-4
ROUND_SECONDS = 0.08


def prepared(program, inputs, backend):
    """A function that runs the program's own copy once."""
    program, trains = copy.deepcopy(program), isinstance(program, Classifier)
    if isinstance(program, torch.nn.Module):
        program.train(trains)
    run = torch.compile(program, backend=backend, fullgraph=True) if backend else program
    parameters = list(program.parameters()) if trains else []

    def step():
        with torch.set_grad_enabled(trains):
            result = run(*inputs)
        return [result, torch.autograd.grad(result, parameters)] if trains else result

    return step


def error(found, wanted):
    """The greatest of any result's, relative to its largest element."""
    pairs = zip(tree_leaves(found), tree_leaves(wanted), strict=True)
    return max(((x - y).abs().max() / y.abs().max().clamp(min=1e-3)).item() for x, y in pairs)


def cpu_seconds(step):
    start = sum(os.times()[:4])
    step()
    return sum(os.times()[:4]) - start


def one_round(step):
    times, end = [], time.perf_counter() + ROUND_SECONDS
    while len(times) < 3 or time.perf_counter() < end:
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--only", action="append", choices=PROGRAMS)
    parser.add_argument("--compiles", action="store_true")
    parser.add_argument("--rounds", type=int, default=5)
    recording.add_option(parser)
    arguments = parser.parse_args()
    torch._dynamo.config.allow_rnn = True  # Otherwise Inductor sees no LSTM.
    for backend in ("inductor", "tensorweld") if arguments.compiles else ():
        prepared(torch.nn.Sequential(torch.nn.Tanh()), [torch.ones(99)], backend)()
    rows = {}
    for name in arguments.only or PROGRAMS:
        torch.manual_seed(0)
        torch._dynamo.reset()
        program, inputs = PROGRAMS[name]()
        steps = [prepared(program, inputs, x) for x in ("tensorweld", "inductor", None)]
        if arguments.compiles:
            ours, theirs = map(cpu_seconds, steps[:2])
            row = {"inductor_s": theirs, "tensorweld_s": ours, "speedup": theirs / ours}
        else:
            for step in steps:
                step()
            rounds = [[*map(one_round, steps)] for _ in range(arguments.rounds)]
            ours, inductor, eager = (statistics.median(times) * 1e3 for times in zip(*rounds))
            row = {"eager_ms": eager, "inductor_ms": inductor, "tensorweld_ms": ours}
            row["speedup"] = min(eager, inductor) / ours
        rows[name] = row | {"error": error(steps[0](), steps[2]())}
        print(name, *(f"{key}={x:.3g}" for key, x in rows[name].items()), flush=True)
    mean = statistics.geometric_mean(row["speedup"] for row in rows.values())
    print(f"geometric mean {mean:.2f}x")
    recording.save(arguments.json, recording.installed("torch", "transformers"), rows, geomean=mean)
    return int(not all(row["error"] <= TOLERANCE for row in rows.values()))


if __name__ == "__main__":
    sys.exit(main())
