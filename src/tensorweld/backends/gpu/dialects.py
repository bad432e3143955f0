"""All that differs between OpenCL C, CUDA and HIP. Each entry is a format string."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from tensorweld.runtime.gpu.abi import DeviceProperties, Dialect

_FIRST_WITH_BYTE_DOT = 61

_TYPES = """\
typedef signed char i8;
typedef unsigned char u8;
typedef short i16;
typedef unsigned short u16;
typedef int i32;
typedef unsigned int u32;
typedef {long} i64;
typedef unsigned {long} u64;
"""

_OPENCL = """\
static inline float from_half(u16 x) { return vload_half(0, (const __private half *)&x); }
static inline u16 to_half(float x) { u16 y; vstore_half_rte(x, 0, (__private half *)&y); return y; }
"""

_CUDA = """\
__device__ inline float from_half(u16 x) {
  float y;
  asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x));
  return y;
}
__device__ inline u16 to_half(float x) {
  u16 y;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y) : "f"(x));
  return y;
}
"""

_BYTE_DOT = """\
__device__ inline i32 byte_dot(u32 codes, u32 xs, i32 start) {
  i32 y;
  asm("dp4a.u32.s32 %0, %1, %2, %3;" : "=r"(y) : "r"(codes), "r"(xs), "r"(start));
  return y;
}
"""

_HIP = """\
__device__ inline float from_half(u16 x) { return (float)__builtin_bit_cast(_Float16, x); }
__device__ inline u16 to_half(float x) { return __builtin_bit_cast(u16, (_Float16)x); }
"""


@dataclass(frozen=True)
class Syntax:
    prelude: str
    kernel: str
    slow_function: str
    table: str
    in_global: str
    in_local: str
    restrict: str
    local_array: str
    thread: str
    group: str
    barrier: str
    """It orders a workgroup's accesses to both local and global memory."""
    single: str
    """The name of a maths function for f32."""
    vector: str
    atomic: str
    as_bits: Mapping[int, str]
    """By width in bits, as are the next three."""
    as_float: Mapping[int, str]
    popcount: Mapping[int, str]
    leading_zeros: Mapping[int, str]
    shuffle: str | None = None
    """An xor shuffle. Every lane of the wave must execute it."""
    has_byte_dot: bool = False
    has_wide_atomics: bool = False
    """On unsigned integers of 64 bits."""


OPENCL = Syntax(
    prelude="#pragma OPENCL FP_CONTRACT OFF\n" + _TYPES.format(long="long") + _OPENCL,
    kernel="__kernel __attribute__((reqd_work_group_size({threads}, 1, 1))) void",
    slow_function="__attribute__((noinline))",
    table="__constant",
    in_global="__global ",
    in_local="__local ",
    restrict="restrict",
    local_array="__local u64 {name}[{words}] __attribute__((aligned(16)));",
    thread="get_local_id(0)",
    group="get_group_id(0)",
    barrier="barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);",
    single="{}",
    vector="({type})({elements})",
    atomic="atomic_{lower}",
    as_bits={32: "as_uint({})", 64: "as_ulong({})"},
    as_float={32: "as_float({})", 64: "as_double({})"},
    popcount={32: "popcount({})", 64: "popcount({})"},
    leading_zeros={32: "clz({})", 64: "clz({})"},
)

CUDA = Syntax(
    prelude=_TYPES.format(long="long long") + _CUDA,
    kernel='extern "C" __global__ void __launch_bounds__({threads})',
    slow_function="__device__ __attribute__((noinline))",
    table="__device__ const",
    in_global="",
    in_local="",
    restrict="__restrict__",
    local_array="__shared__ __attribute__((aligned(16))) u64 {name}[{words}];",
    thread="threadIdx.x",
    group="blockIdx.x",
    barrier="__syncthreads();",
    single="{}f",
    vector="make_{type}({elements})",
    atomic="atomic{title}",
    as_bits={32: "__float_as_uint({})", 64: "(u64)__double_as_longlong({})"},
    as_float={32: "__uint_as_float({})", 64: "__longlong_as_double((i64){})"},
    popcount={32: "__popc({})", 64: "__popcll({})"},
    leading_zeros={32: "__clz((i32){})", 64: "__clzll((i64){})"},
    shuffle="__shfl_xor_sync(0xffffffffu, {x}, {bits})",
    has_wide_atomics=True,
)

HIP = replace(
    CUDA,
    prelude="#pragma clang fp contract(off)\n" + _TYPES.format(long="long long") + _HIP,
    shuffle="__shfl_xor({x}, {bits})",
)


def syntax_of(device: DeviceProperties) -> Syntax:
    if device.dialect is Dialect.OPENCL:
        doubles = "#pragma OPENCL EXTENSION cl_khr_fp64 : enable\n" * device.has_f64
        return replace(OPENCL, prelude=doubles + OPENCL.prelude)
    if device.dialect is Dialect.HIP:
        return HIP
    if int("0" + "".join(filter(str.isdigit, device.architecture))) < _FIRST_WITH_BYTE_DOT:
        return CUDA
    return replace(CUDA, prelude=CUDA.prelude + _BYTE_DOT, has_byte_dot=True)


def wave_of(device: DeviceProperties) -> int | None:
    """How many neighbouring threads can shuffle. OpenCL leaves open which threads those are."""
    return device.wave_size if syntax_of(device).shuffle else None
