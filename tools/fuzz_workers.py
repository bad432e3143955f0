"""Runs a function on many seeds in worker processes, so that a crash or a hang names its seed."""

import argparse
import collections
import contextlib
import faulthandler
import json
import multiprocessing
import multiprocessing.connection
import os
import signal
import sys
import time
import traceback
from pathlib import Path

OUTCOMES = {"wrong": "wrong", "error": "errors", "crash": "crashes", "hang": "hangs"}
_SEEDS_FOR_A_WORKER = 1000
_WAITING_FACTOR = 60


def options_parser(description, count):
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--count", type=int, default=count, help="how many seeds")
    parser.add_argument("--first", type=int, default=0, help="the first of them")
    parser.add_argument("--seed", type=int, help="show this one and run it in this process")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--seconds", type=float, default=60, help="of processor time, for a hang")
    parser.add_argument("--journal", type=Path, help="a file of outcomes: skips seeds that passed")
    return parser


class WrongResult(Exception):
    """Any other exception counts as an error."""


def _work(connection, run, seconds):
    faulthandler.enable(sys.__stderr__)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    for timer in (signal.SIGPROF, signal.SIGALRM):
        faulthandler.register(timer, sys.__stderr__, chain=True)  # It says where, and dies.
    with contextlib.suppress(EOFError):
        while True:
            seed, start = connection.recv(), sum(os.times()[:4])
            # A busy machine is no hang. Only a deadlock meets the second limit.
            signal.setitimer(signal.ITIMER_PROF, seconds)
            signal.setitimer(signal.ITIMER_REAL, seconds * _WAITING_FACTOR)
            try:
                run(seed)
                outcome, message = "right", ""
            except WrongResult as error:
                outcome, message = "wrong", str(error)
            except Exception as error:
                frame = traceback.extract_tb(error.__traceback__)[-1]
                place = f"{Path(frame.filename).name}:{frame.lineno}"
                outcome, message = "error", f"{type(error).__name__} at {place}: {error}"
            connection.send((outcome, " ".join(message.split())[:300], sum(os.times()[:4]) - start))


class _Worker:
    def __init__(self, run, seconds):
        context = multiprocessing.get_context("fork")  # It starts with everything imported.
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=_work, args=(theirs, run, seconds), daemon=True)
        self.process.start()
        theirs.close()
        self.seed, self.started = None, 0

    def give(self, seed):
        self.seed, self.started = seed, self.started + 1
        self.connection.send(seed)

    def outcome(self):
        try:
            return self.connection.recv()
        except (EOFError, ConnectionError):
            self.process.join()
            code = self.process.exitcode
            if -code in (signal.SIGPROF, signal.SIGALRM):
                return "hang", "", 0
            return "crash", signal.strsignal(-code) if code < 0 else f"exit status {code}", 0

    def end(self):
        self.process.kill()
        self.process.join()
        self.connection.close()


def outcomes(run, seeds, jobs, seconds):
    """Each seed with its outcome, a message and its processor time, as it ends."""
    waiting, workers = collections.deque(seeds), {}

    def employ(worker):
        workers[worker.connection] = worker
        worker.give(waiting.popleft())

    try:
        for _ in range(min(jobs, len(waiting))):
            employ(_Worker(run, seconds))
        while workers:
            for connection in multiprocessing.connection.wait(list(workers)):
                worker = workers[connection]
                yield worker.seed, *(found := worker.outcome())
                del workers[connection]
                # After a fault its memory cannot be trusted.
                is_spent = found[0] != "right" or worker.started == _SEEDS_FOR_A_WORKER
                if is_spent or not waiting:
                    worker.end()
                if waiting:
                    employ(_Worker(run, seconds) if is_spent else worker)
    finally:
        for worker in workers.values():
            worker.end()


def campaign(options, run, labels, noun):
    """Prints each failure and then one line, and returns the exit status.

    `labels` gives the words under which a seed is counted.
    """
    seeds, records = range(options.first, options.first + options.count), {}
    if options.journal and options.journal.exists():
        for line in options.journal.read_text().splitlines():
            with contextlib.suppress(ValueError):  # A kill may have cut the last one short.
                seed, outcome, _, seconds = json.loads(line)
                if outcome == "right" and seed in seeds:
                    records[seed] = outcome, seconds
    left, shown = [seed for seed in seeds if seed not in records], time.monotonic()
    with open(options.journal or os.devnull, "a", buffering=1) as journal:
        for seed, outcome, message, seconds in outcomes(run, left, options.jobs, options.seconds):
            records[seed] = outcome, seconds
            journal.write(json.dumps([seed, outcome, message, round(seconds, 3)]) + "\n")
            if outcome != "right":
                print(f"seed {seed} ({', '.join(labels(seed))}): {outcome}: {message}", flush=True)
            if time.monotonic() - shown > 60:
                print(f"{len(records)} of {len(seeds)}", file=sys.stderr)
                shown = time.monotonic()
    counts = collections.Counter(outcome for outcome, _ in records.values())
    kinds = collections.Counter(label for seed in seeds for label in labels(seed))
    seconds = sum(seconds for _, seconds in records.values())
    print(
        f"{len(records)} {noun}: {', '.join(f'{counts[x]} {name}' for x, name in OUTCOMES.items())}"
        f" ({', '.join(f'{count} {kind}' for kind, count in kinds.most_common())};"
        f" {seconds:.0f} s of processor time)"
    )
    return int(counts["right"] != len(seeds))
