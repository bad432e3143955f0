"""The records and statuses of a saved executable's C interface. Its format fixes them for good."""

from __future__ import annotations

from ctypes import Structure, c_char, c_int64, c_void_p

MAX_RANK = 32
MESSAGE_BYTES = 2048

OK = 0
BAD_ARGUMENT = 1
BAD_FILE = 2
BAD_PROCESSOR = 3
NO_MEMORY = 4
STOPPED = 5


class Tensor(Structure):
    _fields_ = (
        ("data", c_void_p),
        ("capacity", c_int64),
        ("rank", c_int64),
        ("shape", c_int64 * MAX_RANK),
    )


class Status(Structure):
    _fields_ = (
        ("should_stop", c_void_p),
        ("user", c_void_p),
        ("variant", c_int64),
        ("message", c_char * MESSAGE_BYTES),
    )
