"""Compiles generated programs, and compares their results with an oracle's.

    python tools/fuzz_programs.py --count 20000 --journal fuzz.jsonl
    python tools/fuzz_programs.py --seed 1234

A seed decides the program, its front end, its back end and the compiler's settings, as
tests/support/program_trials.py says.
"""

import os
import sys
import tempfile
from pathlib import Path

from fuzz_workers import WrongResult, campaign, options_parser


def main():
    parser = options_parser(__doc__, count=1000)
    parser.add_argument("--source", help="only this kind of program")
    parser.add_argument("--target", help="only cpu, cpu-checked or opencl")
    options = parser.parse_args()
    root = Path(__file__).resolve().parents[1]
    sys.path[:0] = [str(root / "src"), str(root / "tests")]
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(
            TENSORWELD_CACHE_DIR=scratch, POCL_CACHE_DIR=scratch, OPENBLAS_NUM_THREADS="1"
        )
        from support import program_trials

        def plan(seed):
            return program_trials.Plan.of(seed, options.source, options.target)

        def run(seed):
            if problem := program_trials.attempt(plan(seed)):
                raise WrongResult(problem)

        if options.seed is not None:
            print(plan(options.seed), program_trials.make(plan(options.seed)).text, sep="\n")
            run(options.seed)
            print("right")
            return 0
        program_trials.warm_up()
        return campaign(options, run, lambda seed: plan(seed).labels, "programs")


if __name__ == "__main__":
    sys.exit(main())
