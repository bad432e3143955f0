"""The GPU targets, whose names a program for the CPU needs without all of `abi`."""

from enum import StrEnum, auto


class Dialect(StrEnum):
    OPENCL = auto()
    CUDA = auto()
    HIP = auto()
