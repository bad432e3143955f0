"""The processor that code is generated for. `runtime.host` describes the one that is running."""

from __future__ import annotations

from enum import Enum, auto

from tensorweld.dataclass import dataclass
from tensorweld.ir.costs import Thresholds
from tensorweld.ir.types import BF16, I8, I16, U8, DType

LARGEST_LOCAL = 1 << 17
"""The bytes that a task may keep on its stack."""


class ByteDots(Enum):
    """Instructions that multiply bytes and add the products."""

    VNNI = auto()
    """Unsigned bytes by signed ones, four at a time. A GPU's `dp4a` is the same."""
    PAIRS = auto()
    """x86 without VNNI adds two products at a time, in 16 bits."""
    ARM = auto()


def _power_below(n: int) -> int:
    return 1 << n.bit_length() - 1


@dataclass(frozen=True)
class Machine:
    """Names are LLVM's. It has no count of cores, so results cannot depend on one."""

    name: str = "generic"
    features: frozenset[str] = frozenset()
    triple: str = ""
    missing: frozenset[str] = frozenset()
    """Features known to be absent. A virtual machine may hide some that `name` implies."""
    l1_bytes: int = 32 << 10
    l2_bytes: int = 1 << 20
    l3_bytes: int = 32 << 20
    l1_ways: int = 8
    line_bytes: int = 64
    thresholds: Thresholds = Thresholds()

    @property
    def feature_flags(self) -> str:
        absent = [f"-{feature}" for feature in sorted(self.missing)]
        return ",".join(absent + [f"+{feature}" for feature in sorted(self.features)])

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def vector_bytes(self) -> int:
        return 64 if "avx512f" in self.features else 32 if "avx2" in self.features else 16

    @property
    def vector_registers(self) -> int:
        return 16 if self.is_x86 and "avx512f" not in self.features else 32

    @property
    def has_masks(self) -> bool:
        """Whether masked loads and stores are fast."""
        return "avx512f" in self.features

    @property
    def gathers(self) -> bool:
        """Whether LLVM uses a gather instruction. AMD's is slow until AVX-512."""
        return self.has_masks or ("avx2" in self.features and "sse4a" not in self.features)

    @property
    def has_fma(self) -> bool:
        return not self.is_x86 or not self.features.isdisjoint({"fma", "fma4", "avx512f"})

    @property
    def converts_halves(self) -> bool:
        return "f16c" in self.features or self.triple.startswith(("aarch64", "arm64"))

    @property
    def byte_dots(self) -> ByteDots | None:
        """The instruction must exist at every width up to the processor's own."""
        is_wide = "avx512f" in self.features
        vnni = {"avx512vnni", "avx512vl"} if is_wide else {"avxvnni"}
        if self.features >= vnni or "dp4a" in self.features:
            return ByteDots.VNNI
        if ("avx512bw" if is_wide else "ssse3") in self.features:
            return ByteDots.PAIRS
        return ByteDots.ARM if "dotprod" in self.features else None

    def dot_operand(self, left: DType, right: DType) -> DType | None:
        """The type that a left operand needs for a dot-product instruction, if one is exact.

        `PAIRS` would saturate on whole bytes, so x86 without VNNI widens both sides to 16 bits.
        """
        if left is right is BF16:  # Intel's cores, which have AMX, run it no faster than FMAs
            has_dot = {"avx512f", "avx512vl", "avx512bf16"} <= self.features
            return BF16 if has_dot and "amx-bf16" not in self.features else None
        if {left, right} <= {I8, U8} and self.byte_dots is ByteDots.VNNI:
            return U8 if right is I8 else I8
        if {left, right} <= {I8, U8} and self.byte_dots is ByteDots.ARM:
            return right
        has_shorts = self.is_x86 and ("avx512bw" in self.features or self.vector_bytes < 64)
        return I16 if has_shorts and {left, right} <= {I8, U8, I16} else None

    def cache_bytes(self, level: int) -> int:
        """Rounded down to a power of two, which is how most tensors and tiles are sized."""
        return _power_below((self.l1_bytes, self.l2_bytes, self.l3_bytes)[level - 1])

    def tile_bytes(self, level: int) -> int:
        """A tile's budget in L1 or L2. The rest holds what streams past it, such as panels."""
        return self.cache_bytes(level) * (3 if level == 1 else 1) // 4

    @property
    def max_tile_bytes(self) -> int:
        """Past this, a tile's producer evicts it from L2 before its consumer runs."""
        return self.cache_bytes(2) // 2

    @property
    def accumulator_bytes(self) -> int:
        """For a task's accumulators between the blocks of a sum. They are on the stack."""
        return min(self.tile_bytes(2), LARGEST_LOCAL)

    @property
    def critical_stride(self) -> int:
        """Addresses that are a multiple of this many bytes apart share one or two sets of L1."""
        return self.l1_bytes // self.l1_ways // 2

    @property
    def conflict_free_rows(self) -> int:
        """How many rows at the critical stride stay in L1, beside the other operand."""
        return _power_below(self.l1_ways)
