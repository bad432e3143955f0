"""How the time and the memory of a whole compile grow with the size of a program.

    python benchmarks/compile_scaling.py [--shape NAME] [--ops 50000] [--json OUT]

Each kind of program is compiled at a tenth of the size and at all of it, in a new process with no
cache. The time is the processor's, from text to machine code. The memory is the growth of the peak
resident set. The exit status is 1 if ten times the ops cost over 12 times as much of either.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import recording
import tensorweld as tw
from optimizer_scaling import MOST_RATIO, PROGRAMS


def resident_megabytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def compile_file(folder):
    tw.compile(tw.load(folder / "first.mlir"))  # loads the compiler
    before, start = resident_megabytes("VmRSS"), time.process_time()
    tw.compile(module := tw.load(folder / "program.mlir"))
    seconds, megabytes = time.process_time() - start, resident_megabytes("VmHWM") - before
    print(json.dumps([module.program.module.op_count, seconds, megabytes]))


def measure(make, size):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "first.mlir").write_text(make(100))
        Path(folder, "program.mlir").write_text(make(size))
        command = [sys.executable, __file__, "--measure", folder]
        environment = os.environ | {"TENSORWELD_CACHE_SIZE": "0"}
        return json.loads(subprocess.check_output(command, env=environment))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--shape", action="append", choices=PROGRAMS)
    parser.add_argument("--ops", type=int, default=50_000)
    parser.add_argument("--measure", type=Path, help=argparse.SUPPRESS)
    recording.add_option(parser)
    args, rows = parser.parse_args(), {}
    if args.measure:
        return compile_file(args.measure)
    print(f"{'program':12}" + f"{'ops':>7}{'seconds':>9}{'MB':>6}" * 2 + "   time  memory")
    for name in args.shape or PROGRAMS:
        small, large = (measure(PROGRAMS[name], size) for size in (args.ops // 10, args.ops))
        ratios = [large[at] / small[at] * 10 * small[0] / large[0] for at in (1, 2)]
        cells = "".join("{:7}{:9.2f}{:6.0f}".format(*x) for x in (small, large))
        print(f"{name:12}{cells}{ratios[0]:6.1f}x{ratios[1]:7.1f}x", flush=True)
        rows[name] = dict(zip(("s", "mb", "time_ratio", "memory_ratio"), (*large[1:], *ratios)))
    recording.save(args.json, recording.installed("jax"), rows, ops=args.ops)
    return int(any(max(x["time_ratio"], x["memory_ratio"]) > MOST_RATIO for x in rows.values()))


if __name__ == "__main__":
    sys.exit(main())
