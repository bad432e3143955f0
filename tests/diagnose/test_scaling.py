import ctypes

import numpy as np
import pytest

from tensorweld.diagnose.scaling import timing_library
from tensorweld.runtime.native.task_timing import TimedContext

TASK = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)


@pytest.mark.parametrize(("tasks", "threads", "ranges"), [(1000, 8, 32), (5, 64, 5), (0, 8, 0)])
def test_the_stand_in_for_the_pool_runs_each_task_once(tasks, threads, ranges):
    signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, TASK, ctypes.c_int64, ctypes.c_int64)
    parallel, seen = signature(timing_library().address("timed_parallel")), []
    task = TASK(lambda _, begin, end, thread: seen.append(range(begin, end)))
    parallel(ctypes.byref(TimedContext(threads=threads)), task, 0, tasks)
    assert len(seen) == ranges
    np.testing.assert_array_equal([n for each in seen for n in each], range(tasks))
