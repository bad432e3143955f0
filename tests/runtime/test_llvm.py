"""Machine code: what LLVM may and may not do to it, for this processor and for others."""

import ctypes
import gc
import sys
from pathlib import Path

import pytest

from tensorweld.ir.machine import Machine
from tensorweld.runtime import llvm
from tensorweld.runtime.native import entry
from tensorweld.runtime.native.translate import translate

LINUX = "x86_64-unknown-linux-gnu"
SKYLAKE = Machine("skylake-avx512", frozenset({"avx512f", "avx2", "fma"}), LINUX)
GRAVITON = Machine("neoverse-n1", frozenset({"neon"}), "aarch64-unknown-linux-gnu")
APPLE = Machine("apple-m1", frozenset({"neon"}), "arm64-apple-darwin23.0.0")

MULTIPLY_ADD = """
define void @f(ptr %p, ptr %q) {
  %x = load <16 x float>, ptr %p
  %y = load <16 x float>, ptr %q
  %product = fmul <16 x float> %x, %y
  %sum = fadd <16 x float> %product, %y
  store <16 x float> %sum, ptr %p
  ret void
}"""


def constant(value):
    library = llvm.Library(f"define i64 @f() {{ ret i64 {value} }}", ["f"])
    return library, ctypes.CFUNCTYPE(ctypes.c_int64)(library.address("f"))


def test_wide_vectors_stay_wide_where_llvm_prefers_narrow_ones():
    code = llvm.assembly(MULTIPLY_ADD, SKYLAKE)
    assert "zmm" in code
    assert "ymm" not in code


@pytest.mark.parametrize(
    ("cpu", "plain", "fused"), [(SKYLAKE, "vmulps", "vfm"), (APPLE, "fmul", "fmla")]
)
def test_a_multiply_and_an_add_are_never_contracted(cpu, plain, fused):
    code = llvm.assembly(MULTIPLY_ADD, cpu)
    assert plain in code
    assert fused not in code


def test_a_feature_that_the_machine_hides_is_not_used():
    hidden = Machine(SKYLAKE.name, frozenset({"avx2"}), LINUX, missing=frozenset({"avx512f"}))
    assert "zmm" not in llvm.assembly(MULTIPLY_ADD, hidden)


@pytest.mark.parametrize(
    ("cpu", "register"), [(SKYLAKE, "mxcsr"), (GRAVITON, "FPCR"), (APPLE, "FPCR")]
)
def test_the_native_runtime_compiles_for(cpu, register):
    code = llvm.assembly(translate([entry.run, entry.run_cancellable, entry.host_call], cpu), cpu)
    assert register in code
    assert "pthread_create" in code


def test_a_second_link_of_the_same_text_compiles_nothing(monkeypatch, tmp_path):
    monkeypatch.setenv("TENSORWELD_CACHE_DIR", str(tmp_path))
    constant(41)
    monkeypatch.setattr(llvm, "_optimized", None)
    _library, function = constant(41)
    assert function() == 41
    with pytest.raises(TypeError):
        constant(42)


def test_a_missing_symbol_is_an_error_and_not_a_crash():
    text = "declare void @not_there()\ndefine void @f() { call void @not_there() ret void }"
    with pytest.raises(RuntimeError):
        llvm.Library(text, ["f"])
    _library, function = constant(7)
    assert function() == 7


@pytest.mark.skipif(sys.platform != "linux", reason="reads the mappings from /proc")
def test_dropped_code_is_unmapped():
    def is_executable(address):
        rows = [line.split() for line in Path("/proc/self/maps").read_text().splitlines()]
        spans = [[int(end, 16) for end in row[0].split("-")] for row in rows if "x" in row[1]]
        return any(start <= address < end for start, end in spans)

    library, _ = constant(3)
    address = library.address("f")
    assert is_executable(address)
    del library
    gc.collect()
    assert not is_executable(address)


def test_vector_stores_out_of_address_order_are_joined_rightly():
    text = """
    define void @f(ptr %p) {
      %slot = alloca [32 x i8], align 16
      %upper = getelementptr i8, ptr %slot, i64 16
      %x = load <4 x i32>, ptr %p, align 4
      store <4 x i32> %x, ptr %upper
      %y = mul <4 x i32> %x, %x
      store <4 x i32> %y, ptr %slot
      %both = load <8 x i32>, ptr %slot, align 4
      store <8 x i32> %both, ptr %p, align 4
      ret void
    }"""
    library, numbers = llvm.Library(text, ["f"]), (ctypes.c_int32 * 8)(1, 2, 3, 4)
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(library.address("f"))(numbers)
    assert list(numbers) == [1, 4, 9, 16, 1, 2, 3, 4]
