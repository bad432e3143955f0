"""Keeps loads such as `<7 x float>` from LLVM 22's AVX-512 back end, which may abort on them.

Small tensors are loaded so in order that SROA can keep them in registers. The few loads that it
leaves become masked ones, as those of larger tensors are from the start.
"""

from __future__ import annotations

import re

_LOAD = re.compile(r"(%[\w.]+) = load <(\d+) x (\w+)>, ptr ([%@][\w.]+), align \d+")
_LONGEST_SAFE = 4


def _is_odd(load: re.Match[str]) -> bool:
    return int(load[2]) > _LONGEST_SAFE and int(load[2]).bit_count() > 1


def has_odd_loads(text: str) -> bool:
    return any(map(_is_odd, _LOAD.finditer(text)))


def with_masked_loads(text: str) -> str:
    """LLVM's parser declares the intrinsics."""

    def masked(load: re.Match[str]) -> str:
        if not _is_odd(load):
            return load[0]
        name, count, element, address = load[1], int(load[2]), load[3], load[4]
        width = 1 << count.bit_length()
        whole, vector = f"%whole.{name[1:]}", f"<{width} x {element}>"
        mask = ", ".join(f"i1 {int(lane < count)}" for lane in range(width))
        lanes = ", ".join(f"i32 {lane}" for lane in range(count))
        operands = f"ptr {address}, <{width} x i1> <{mask}>, {vector} zeroinitializer"
        return (
            f"{whole} = call {vector} @llvm.masked.load({operands})\n"
            f"{name} = shufflevector {vector} {whole}, {vector} poison, <{count} x i32> <{lanes}>"
        )

    return _LOAD.sub(masked, text)
