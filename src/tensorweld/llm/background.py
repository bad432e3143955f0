"""Filling the compile cache from a second process, since one interpreter compiles on one core."""

from __future__ import annotations

import contextlib
import pickle
import subprocess
import sys
from collections.abc import Callable, Iterator

_SCRIPT = (
    "import pickle, sys;sys.path[:] = pickle.load(sys.stdin.buffer);pickle.load(sys.stdin.buffer)()"
)


@contextlib.contextmanager
def meanwhile(work: Callable[[], object]) -> Iterator[None]:
    """Run picklable work beside the block, and wait for it at the end.

    Its failure is not reported: whoever misses its outcome in the cache does the work again.
    """
    try:
        process = subprocess.Popen(
            [sys.executable, "-P", "-c", _SCRIPT],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
    except OSError:
        yield
        return
    assert process.stdin
    with process:
        try:
            with contextlib.suppress(BrokenPipeError), process.stdin:
                process.stdin.write(pickle.dumps(sys.path) + pickle.dumps(work))
            yield
            process.wait()
        finally:
            process.kill()
