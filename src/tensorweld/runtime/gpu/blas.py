"""Matrix products by cuBLASLt or hipBLASLt, through the vendors' Python packages.

Both libraries are column-major, so they are asked for the transposed product: B' A' = (A B)'.
"""

from __future__ import annotations

import ctypes
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from tensorweld.errors import DeviceError
from tensorweld.runtime.gpu.abi import ARGUMENT_ALIGNMENT, Matmul
from tensorweld.runtime.gpu.device import Handle
from tensorweld.runtime.gpu.streams import checked

Multiply = Callable[[Sequence[int], int], None]
"""Takes the addresses of a `Matmul`'s views, and a stream."""

_TYPE_NAMES = {"f64": "R_64F", "f32": "R_32F", "f16": "R_16F", "bf16": "R_16BF"}
_HEURISTIC_WORDS = 16
"""Room for either library's heuristic result, which starts with the algorithm."""
_ONES, _ZERO = (ctypes.c_float(1), ctypes.c_double(1)), ctypes.c_double(0)
_Library = TypeVar("_Library")
_address = ctypes.addressof


class Blas(ABC):
    """A library's handle, for the device that was current when it was made."""

    name: str

    def __init__(self) -> None:
        self._plans: dict[object, Multiply] = {}
        self._lock = threading.Lock()

    def plan(self, matmul: Matmul, workspace_bytes: int) -> Multiply:
        """Descriptors are small, and are kept for the life of the process."""
        key = matmul.sizes, matmul.transposed, matmul.dtypes, matmul.allows_tf32, workspace_bytes
        with self._lock:
            if key not in self._plans:
                self._plans[key] = self._plan(matmul, workspace_bytes)
            return self._plans[key]

    def _plan(self, matmul: Matmul, workspace_bytes: int) -> Multiply:
        (batch, m, n, k), (operands, result) = matmul.sizes, matmul.dtypes
        left_turned, right_turned = matmul.transposed
        product = self._product(matmul, right_turned, left_turned)
        one = _address(_ONES[result == "f64"])
        right = self._layout(operands, batch, *((k, n) if right_turned else (n, k)))
        left = self._layout(operands, batch, *((m, k) if left_turned else (k, m)))
        out, algorithm = self._layout(result, batch, n, m), (ctypes.c_uint64 * _HEURISTIC_WORDS)()
        if not self._choose((product, right, left, out, out), workspace_bytes, _address(algorithm)):
            raise DeviceError(f"{self.name} has no algorithm for {matmul}")

        def multiply(addresses: Sequence[int], stream: int) -> None:
            lhs, rhs, to, workspace = addresses
            terms = one, rhs, right, lhs, left, _address(_ZERO), to, out, to, out
            self._multiply(product, *terms, _address(algorithm), workspace, workspace_bytes, stream)

        return multiply

    @abstractmethod
    def _product(self, matmul: Matmul, turns_a: bool, turns_b: bool) -> Handle: ...

    @abstractmethod
    def _layout(self, dtype: str, batch: int, rows: int, columns: int) -> Handle: ...

    @abstractmethod
    def _choose(self, descriptors: Sequence[Handle], workspace_bytes: int, result: int) -> int:
        """Writes the best algorithm at `result`, and says how many it found."""

    @abstractmethod
    def _multiply(self, *arguments: Any) -> None: ...


def opened(library: Callable[[], _Library]) -> _Library | None:
    """None if the package or the library is not installed: then our own kernels do its work."""
    try:
        return library()
    except (ImportError, RuntimeError, OSError, DeviceError):
        return None


class CublasLt(Blas):
    name = "cuBLASLt"
    _REDUCES_IN_COMPUTE_TYPE = 2

    def __init__(self) -> None:
        import nvmath
        from nvmath.bindings import cublas, cublasLt

        super().__init__()
        self._lt, self._cublas, self._types = cublasLt, cublas, nvmath.CudaDataType
        self._handle = self._call("create")

    def _call(self, name: str, *arguments: Any) -> Any:
        try:
            return getattr(self._lt, name)(*arguments)
        except self._lt.cuBLASLtError as error:
            raise DeviceError(f"cuBLASLt's {name} failed with {error}") from None

    def _set(self, kind: str, owner: Handle, attribute: int, value: Any) -> None:
        self._call(f"{kind}_set_attribute", owner, attribute, _address(value), ctypes.sizeof(value))

    def _product(self, matmul: Matmul, turns_a: bool, turns_b: bool) -> Handle:
        sums = "64F" if matmul.dtypes[1] == "f64" else "32F"
        compute = getattr(
            self._cublas.ComputeType, f"COMPUTE_{sums}{'_FAST_TF32' * matmul.allows_tf32}"
        )
        product = self._call("matmul_desc_create", compute, getattr(self._types, f"CUDA_R_{sums}"))
        for name, turns in ("TRANSA", turns_a), ("TRANSB", turns_b):
            operation = ctypes.c_int32(getattr(self._cublas.Operation, "T" if turns else "N"))
            self._set(
                "matmul_desc", product, getattr(self._lt.MatmulDescAttribute, name), operation
            )
        return product

    def _layout(self, dtype: str, batch: int, rows: int, columns: int) -> Handle:
        type_, names = (
            getattr(self._types, f"CUDA_{_TYPE_NAMES[dtype]}"),
            self._lt.MatrixLayoutAttribute,
        )
        layout = self._call("matrix_layout_create", type_, rows, columns, rows)
        self._set("matrix_layout", layout, names.BATCH_COUNT, ctypes.c_int32(batch))
        self._set(
            "matrix_layout", layout, names.STRIDED_BATCH_OFFSET, ctypes.c_int64(rows * columns)
        )
        return layout

    def _choose(self, descriptors: Sequence[Handle], workspace_bytes: int, result: int) -> int:
        wishes: dict[str, Any] = {
            "MAX_WORKSPACE_BYTES": ctypes.c_uint64(workspace_bytes),
            # The other schemes add a split sum's parts in the result's type.
            "REDUCTION_SCHEME_MASK": ctypes.c_uint32(self._REDUCES_IN_COMPUTE_TYPE),
            **{f"MIN_ALIGNMENT_{x}_BYTES": ctypes.c_uint32(ARGUMENT_ALIGNMENT) for x in "ABCD"},
        }
        preference, found = self._call("matmul_preference_create"), ctypes.c_int32()
        try:
            for name, value in wishes.items():
                attribute = getattr(self._lt.MatmulPreferenceAttribute, name)
                self._set("matmul_preference", preference, attribute, value)
            question = self._handle, *descriptors, preference, 1
            self._call("matmul_algo_get_heuristic", *question, result, _address(found))
        finally:
            self._call("matmul_preference_destroy", preference)
        return found.value

    def _multiply(self, *arguments: Any) -> None:
        self._call("matmul", self._handle, *arguments)


class HipblasLt(Blas):
    name = "hipBLASLt"

    def __init__(self) -> None:
        from rocm.bindings import hip, hipblas, hipblaslt

        super().__init__()
        self._lt, self._hipblas, self._types = hipblaslt, hipblas, hip.hipDataType
        self._handle = self._call("Create")

    def _call(self, name: str, *arguments: Any) -> Any:
        return checked(getattr(self._lt, f"hipblasLt{name}"), *arguments)

    def _set(self, kind: str, owner: Handle, attribute: object, value: Any) -> None:
        self._call(f"{kind}SetAttribute", owner, attribute, _address(value), ctypes.sizeof(value))

    def _product(self, matmul: Matmul, turns_a: bool, turns_b: bool) -> Handle:
        """Only some of AMD's GPUs have TF32, and f32 is always allowed in its place."""
        compute = self._hipblas.hipblasComputeType_t.HIPBLAS_COMPUTE_32F
        product = self._call("MatmulDescCreate", compute, self._types.HIP_R_32F)
        for name, turns in ("TRANSA", turns_a), ("TRANSB", turns_b):
            attribute = getattr(
                self._lt.hipblasLtMatmulDescAttributes_t, f"HIPBLASLT_MATMUL_DESC_{name}"
            )
            operation = getattr(
                self._hipblas.hipblasOperation_t, f"HIPBLAS_OP_{'T' if turns else 'N'}"
            )
            self._set("MatmulDesc", product, attribute, ctypes.c_int32(operation))
        return product

    def _layout(self, dtype: str, batch: int, rows: int, columns: int) -> Handle:
        type_ = getattr(self._types, f"HIP_{_TYPE_NAMES[dtype]}")
        layout = self._call("MatrixLayoutCreate", type_, rows, columns, rows)
        count, stride = ctypes.c_int32(batch), ctypes.c_int64(rows * columns)
        for name, value in ("BATCH_COUNT", count), ("STRIDED_BATCH_OFFSET", stride):
            attribute = getattr(
                self._lt.hipblasLtMatrixLayoutAttribute_t, f"HIPBLASLT_MATRIX_LAYOUT_{name}"
            )
            self._set("MatrixLayout", layout, attribute, value)
        return layout

    def _choose(self, descriptors: Sequence[Handle], workspace_bytes: int, result: int) -> int:
        room = (
            self._lt.hipblasLtMatmulPreferenceAttributes_t.HIPBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES
        )
        preference = self._call("MatmulPreferenceCreate")
        try:
            self._set("MatmulPreference", preference, room, ctypes.c_uint64(workspace_bytes))
            question = self._handle, *descriptors, preference, 1
            return int(self._call("MatmulAlgoGetHeuristic", *question, result))
        finally:
            self._call("MatmulPreferenceDestroy", preference)

    def _multiply(self, *arguments: Any) -> None:
        self._call("Matmul", self._handle, *arguments)
