"""Feeds damaged input to each reader that tensorweld has. Only `tensorweld.Error` may come out.

    python tools/fuzz_parsers.py --count 20000
    python tools/fuzz_parsers.py --seed 1234

A seed decides the reader, a valid input and the damage, as tests/support/damage.py says.
"""

import os
import resource
import sys
import tempfile
from pathlib import Path

from fuzz_workers import campaign, options_parser

_MOST_BYTES = 2 << 30


def main():
    parser = options_parser(__doc__, count=2000)
    parser.add_argument("--reader", help="only this one")
    options = parser.parse_args()
    root = Path(__file__).resolve().parents[1]
    sys.path[:0] = [str(root / "src"), str(root / "tests")]
    resource.setrlimit(resource.RLIMIT_DATA, (_MOST_BYTES, _MOST_BYTES))
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(TENSORWELD_CACHE_DIR=scratch, OPENBLAS_NUM_THREADS="1")
        from support import damage

        def reader(seed):
            return options.reader or damage.reader_for(seed)

        def run(seed, show=lambda text: None):
            with tempfile.TemporaryDirectory(dir=scratch) as folder:
                return damage.attempt(reader(seed), seed, Path(folder), show)

        if options.seed is not None:
            print(run(options.seed, print) or "accepted")
            return 0
        damage.warm_up()
        return campaign(options, run, lambda seed: [reader(seed)], "inputs")


if __name__ == "__main__":
    sys.exit(main())
