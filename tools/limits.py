"""Gives the command programs that are past each limit, and long chains that must compile.

python tools/limits.py [--cap-gb 4] [--ops 50000] [WORD ...]

Each runs in a new process under an address-space limit. Words choose cases by their names.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import numpy as np

from support import large_programs as large


def run(path, cap, *options):
    """The status, the messages, the seconds of CPU time and the peak megabytes."""
    command = [sys.executable, "-m", "tensorweld", "run", path, *options]
    process = subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (cap, cap)),
    )
    with process.stderr:
        messages = process.stderr.read()
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    return process.returncode, messages, usage.ru_utime + usage.ru_stime, usage.ru_maxrss >> 10


def refusals(folder, cap, chosen):
    for name, (make, limit) in large.PAST_A_LIMIT.items():
        if chosen(name):
            status, messages, *cost = run(large.saved(make(), folder), cap)
            yield (
                name,
                status == 2 and messages.count("\n") == 1 and limit in messages,
                messages,
                cost,
            )


def chains(folder, cap, chosen, ops):
    for name, make in large.CHAINS.items():
        if chosen(name := f"chain of {name}"):
            program, expected = make(ops)
            np.save(given := folder / "x.npy", large.START)
            options = "--input", given, "-o", (result := folder / "y.npy")
            status, messages, *cost = run(large.saved(program, folder), cap, *options)
            is_right = not status and np.allclose(np.load(result), expected, rtol=1e-3)
            yield name, is_right, messages, cost


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--cap-gb", type=float, default=4)
    parser.add_argument("--ops", type=int, default=50_000)
    options = parser.parse_args()
    cap, failures = int(options.cap_gb * 1e9), 0

    def chosen(name):
        return not options.words or any(word in name for word in options.words)

    with tempfile.TemporaryDirectory() as name:
        os.environ["TENSORWELD_CACHE_DIR"], folder = name, Path(name)
        for cases in (refusals(folder, cap, chosen), chains(folder, cap, chosen, options.ops)):
            for case, passed, messages, (seconds, megabytes) in cases:
                failures += not passed
                verdict, shown = ("ok", 200) if passed else ("FAILED", 1500)
                message = messages.replace(f"{name}/", "").strip()[-shown:]
                print(
                    f"{verdict:6} {case:38}{seconds:6.1f} s{megabytes:6} MB  {message}", flush=True
                )
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
