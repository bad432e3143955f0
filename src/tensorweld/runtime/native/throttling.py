"""Concurrency throttling: a loop of short kernels finds how many threads make its trips quickest.

If each kernel reads what other cores have just written, moving that data can take several times as
long as the work. How much depends on the processor and its load, so it is measured, in rounds. A
round starts with all threads, and tries a quarter as many for as long as that is not much slower.
"""

from __future__ import annotations

from ctypes import Structure, c_int64

TRIPS_IN_A_TRIAL = 4
WAKING_NS = 500_000
"""The least that a trial on all threads takes, since most of them may have gone to sleep."""
FIRST_HOLD_NS, SHORTEST_HOLD_NS, LONGEST_HOLD_NS = 500_000, 16_000_000, 256_000_000
"""Between rounds, in the loop's own time."""
LONGEST_JOB_NS = 150_000
"""Longer ones outweigh any traffic between cores, and would make a trial costly."""


class Throttle(Structure):
    """One loop's. It starts as zeros. Runs that race on it can only mislead it."""

    _fields_ = tuple(
        (name, c_int64)
        for name in (
            *("began", "jobs"),  # of this trip
            "shift",  # how many times the threads are halved
            "spent",  # on this trial, or else since the last round
            *("trials", "least"),  # the trips that this trial has left, and its quickest
            *("best", "best_shift"),  # of the latest round
            "hold",
            "slow",  # trips in a row that took twice as long as the best
        )
    )


def note_trip(throttle: Throttle, taken: int, threads: int) -> None:
    throttle.spent += taken
    if throttle.trials:
        continue_round(throttle, taken, threads)
        return
    throttle.slow = throttle.slow + 1 if taken > 2 * throttle.best else 0
    has_grown = throttle.shift and throttle.slow >= TRIPS_IN_A_TRIAL
    if has_grown or throttle.spent >= max(throttle.hold, FIRST_HOLD_NS):
        longer = min(2 * throttle.hold, LONGEST_HOLD_NS)
        throttle.hold = SHORTEST_HOLD_NS if has_grown else max(longer, SHORTEST_HOLD_NS)
        throttle.best = 0
        start_trial(throttle, 0)


def start_trial(throttle: Throttle, shift: int) -> None:
    throttle.shift = shift
    throttle.trials = TRIPS_IN_A_TRIAL
    throttle.spent = 0
    throttle.least = 1 << 60


def continue_round(throttle: Throttle, taken: int, threads: int) -> None:
    least = min(throttle.least, taken)
    throttle.least = least
    if throttle.shift or throttle.spent >= WAKING_NS:
        throttle.trials -= 1
    if throttle.trials > 0 and not (throttle.best and least > 3 * throttle.best):
        return
    if not throttle.best or 16 * least < 15 * throttle.best:
        throttle.best = least
        throttle.best_shift = throttle.shift
    is_short = throttle.best < throttle.jobs * LONGEST_JOB_NS
    if is_short and threads >> throttle.shift > 1 and 2 * least < 3 * throttle.best:
        start_trial(throttle, throttle.shift + 2)
        return
    throttle.shift = throttle.best_shift
    throttle.trials = 0
    throttle.spent = 0
    throttle.slow = 0
