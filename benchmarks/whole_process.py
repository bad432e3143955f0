"""Times unchanged scripts from start to exit: under XLA, and under TENSORWELD_ENABLE=1.

    python benchmarks/whole_process.py [SCRIPT ...] [--json FILE]

The default is every script in benchmarks/scripts. Each runs under XLA, with an empty cache, and
with the cache that this left. "Running" is the time after the compile that is XLA's longest, less
later ones. A script's last line of output is its result, in JSON, which must agree with XLA's.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import recording

TOLERANCE = 0.05
"""Chains and training runs part ways at their first rounding, so only their estimates agree."""
RUNNER = """
import runpy, sys, time, jax
compiles = []
def listen(event, seconds, **_):
    if event.endswith("backend_compile_duration"):
        compiles.append([seconds, time.perf_counter()])
jax.monitoring.register_event_duration_secs_listener(listen)
runpy.run_path(sys.argv[1], run_name="__main__")
print([[seconds, time.perf_counter() - end] for seconds, end in compiles])
"""


def run(script, **variables):
    """The process's seconds; each compile's, and those from its end to the exit; and the result."""
    start, command = time.perf_counter(), [sys.executable, "-c", RUNNER, script]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{script} failed:\n{done.stderr}")
    result, compiles = map(json.loads, done.stdout.splitlines()[-2:])
    return time.perf_counter() - start, compiles, result


def measure(script):
    xla, theirs, expected = run(script, TENSORWELD_ENABLE="0")
    with tempfile.TemporaryDirectory() as cache:
        cold, *_ = run(script, TENSORWELD_ENABLE="1", TENSORWELD_CACHE_DIR=cache)
        cached, ours, result = run(script, TENSORWELD_ENABLE="1", TENSORWELD_CACHE_DIR=cache)
    np.testing.assert_allclose(result, expected, atol=TOLERANCE * np.abs(expected).max())
    at = theirs.index(max(theirs))
    xla_running, running = (x[at][1] - sum(own for own, _ in x[at + 1 :]) for x in (theirs, ours))
    return {"xla": xla, "cold": cold, "cached": cached, "running": xla_running / running}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    every = sorted(Path(__file__).with_name("scripts").glob("*.py"))
    parser.add_argument("scripts", nargs="*", type=Path, default=every)
    recording.add_option(parser)
    args, rows = parser.parse_args(), {}
    for script in args.scripts:
        rows[script.stem] = x = measure(script)
        print(
            f"{script.stem}: {x['xla']:.1f} s under XLA; {x['xla'] / x['cold']:.2f}x cold, "
            f"{x['xla'] / x['cached']:.2f}x cached, {x['running']:.2f}x running",
            flush=True,
        )
    versions = recording.installed("jax", "numpyro", "flax", "equinox", "diffrax")
    recording.save(args.json, versions, rows)


if __name__ == "__main__":
    main()
