"""A saved executable's guards and calling conventions, as the constants that its library holds.

The plan is a tree of steps, which a call walks from the root. The steps fill *slots*, each with the
address of one array. The first slots are the inputs.
"""

from __future__ import annotations

from ctypes import POINTER, Structure, c_int64, c_void_p
from typing import Any

_WORDS = POINTER(c_int64)

# The kinds of size.
CONSTANT, RANK, EXTENT, SIGNED, UNSIGNED, SUM, PRODUCT, QUOTIENT, LEAST = range(9)
# The kinds of step.
TEST, FAIL, PAD, SCALAR, SEED, RUN, RETURN = range(7)
NO_OUTPUT = -1


def _words(names: str) -> tuple[tuple[str, Any], ...]:
    return tuple((name, c_int64) for name in names.split())


class Size(Structure):
    """An extent is of input `left` on axis `right`. An integer is in slot `left`, at byte `right`,
    and has `width` bytes. The sides of any operator are sizes."""

    _fields_ = _words("kind left right width")


class Buffer(Structure):
    """The memory for a slot: that of an output, or else a temporary."""

    _fields_ = _words("slot bytes output recycled")  # the last is a place among the model's idle


class Test(Structure):
    _fields_ = _words("kind next otherwise size low high holds")


class Fail(Structure):
    """`format` is for `snprintf`. It shows a size, whose bits may be a float's."""

    _fields_ = _words("kind format shown float_bytes")


class Pad(Structure):
    _fields_ = (*_words("kind next input item_bytes buffer"), ("capacity", _WORDS))


class Scalar(Structure):
    """Puts a size or a seed in a slot."""

    _fields_ = _words("kind next slot size")


class Run(Structure):
    _fields_ = (
        *_words("kind next main first_link arena_bytes scratch_bytes float_mode"),
        *_words("operand_count result_count"),
        ("operands", _WORDS),
        ("results", POINTER(POINTER(Buffer))),
        ("aliases", _WORDS),  # for each result, 1 more than the operand that it overwrites, or 0
    )


class Output(Structure):
    """It is the leading corner of its slot's array, unless that is the output already."""

    _fields_ = (*_words("slot rank item_bytes"), ("capacity", _WORDS), ("counts", _WORDS))


class Return(Structure):
    _fields_ = (*_words("kind variant"), ("outputs", POINTER(POINTER(Output))))


class Feature(Structure):
    _fields_ = _words("leaf subleaf register bit state message")


class Texts(Structure):
    _fields_ = tuple(
        (name, c_void_p)
        for name in ("path", "unreadable", "resized", "changed", "no_memory", "stopped", "small")
    )


class Plan(Structure):
    _fields_ = (
        *_words("root input_count output_count slot_count recycled_count"),
        *_words("weight_bytes checksum link_count feature_count"),
        ("links", _WORDS),  # offsets among the weights
        ("features", POINTER(POINTER(Feature))),
        ("recycled_bytes", _WORDS),
        ("texts", POINTER(Texts)),
    )
