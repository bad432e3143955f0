"""The C functions of cuBLASLt and hipBLASLt: D = alpha op(A) op(B) + beta C, column-major.

They have the same signatures, and different numbers for their enumerations.
"""

import ctypes
from ctypes import c_int as integer
from ctypes import c_int64 as signed
from ctypes import c_size_t as size
from ctypes import c_uint64 as word
from types import SimpleNamespace

import ml_dtypes
import numpy as np

from support.stand_in.machine import Work

_F32, _F64 = 0, 1
_TYPES = {_F32: np.float32, _F64: np.float64, 2: np.float16, 14: ml_dtypes.bfloat16}
_ALGORITHM = 0xA190
_WORKSPACE_ALIGNMENT = 256


def names(prefix):
    functions = {
        "new_blas": "Create",
        "new_product": "MatmulDescCreate",
        "set_product": "MatmulDescSetAttribute",
        "new_layout": "MatrixLayoutCreate",
        "set_layout": "MatrixLayoutSetAttribute",
        "new_preference": "MatmulPreferenceCreate",
        "set_preference": "MatmulPreferenceSetAttribute",
        "destroy_preference": "MatmulPreferenceDestroy",
        "heuristic": "MatmulAlgoGetHeuristic",
        "multiply": "Matmul",
    }
    return {method: prefix + name for method, name in functions.items()}


class _BlasLt:
    """Each table of attributes has, by number, a name and a size in bytes."""

    def _make(self, out, **fields):
        word.from_address(out).value = self.machine.new_handle(SimpleNamespace(**fields))

    def _set(self, table, handle, attribute, address, nbytes):
        name, wanted = table[attribute]
        if nbytes != wanted:
            self.machine.violate(f"the attribute {name} has {wanted} bytes")
        value = int.from_bytes(ctypes.string_at(address, nbytes), "little")
        setattr(self.machine.handles[handle], name, value)

    def new_blas(self, out: word):
        self._make(out, gpu=self.machine.gpus and self.current_gpu())

    def new_product(self, out: word, compute: integer, scale: integer):
        if scale != (_F64 if self.COMPUTE[compute] == "f64" else _F32):
            self.machine.violate("the scales do not have the type of the sums")
        self._make(out, compute=self.COMPUTE[compute], turn_a=self.PLAIN, turn_b=self.PLAIN)

    def set_product(self, handle: word, attribute: integer, address: word, nbytes: size):
        self._set(self.PRODUCT, handle, attribute, address, nbytes)

    def new_layout(self, out: word, type_: integer, rows: word, columns: word, leading: signed):
        if leading < rows:
            self.machine.violate("a leading dimension is less than the rows")
        shape, dtype = (rows, columns), np.dtype(_TYPES[type_])
        self._make(out, dtype=dtype, shape=shape, leading=leading, batch=1, stride=0)

    def set_layout(self, handle: word, attribute: integer, address: word, nbytes: size):
        self._set(self.LAYOUT, handle, attribute, address, nbytes)

    def new_preference(self, out: word):
        self._make(out, workspace=0)

    def set_preference(self, handle: word, attribute: integer, address: word, nbytes: size):
        self._set(self.PREFERENCE, handle, attribute, address, nbytes)

    def destroy_preference(self, handle: word):
        del self.machine.handles[handle]

    def heuristic(
        self,
        blas: word,
        product: word,
        a: word,
        b: word,
        c: word,
        d: word,
        preference: word,
        wanted: integer,
        results: word,
        count: word,
    ):
        a, b, c, d, preference = (self.machine.handles[x] for x in (a, b, c, d, preference))
        is_known = a.dtype == b.dtype and c.dtype == d.dtype in (a.dtype, np.float32)
        ctypes.memset(results, 0, self.RESULT_BYTES * wanted)
        (word * 2).from_address(results)[:] = _ALGORITHM, preference.workspace
        integer.from_address(count).value = is_known

    def multiply(
        self,
        blas: word,
        product: word,
        alpha: word,
        a: word,
        a_layout: word,
        b: word,
        b_layout: word,
        beta: word,
        c: word,
        c_layout: word,
        d: word,
        d_layout: word,
        algorithm: word,
        workspace: word,
        workspace_bytes: size,
        stream: word,
    ):
        machine, gpu = self.machine, self.healthy_gpu()
        chosen, needed = (word * 2).from_address(algorithm)
        if machine.handles[blas].gpu is not gpu or chosen != _ALGORITHM:
            machine.violate("the handle is another device's, or the algorithm is none")
        if workspace_bytes < needed or workspace % _WORKSPACE_ALIGNMENT or (a | b | c | d) % 16:
            machine.violate("the workspace is too small, or an address is misaligned")
        layouts = (machine.handles[x] for x in (a_layout, b_layout, c_layout, d_layout))
        (a, b, c, d), ranges = zip(*map(_matrices, (a, b, c, d), layouts))
        product = machine.handles[product]
        turns = {self.PLAIN: (0, 1, 2), self.PLAIN + 1: (0, 2, 1)}
        a, b = a.transpose(turns[product.turn_a]), b.transpose(turns[product.turn_b])
        sums = ctypes.c_double if product.compute == "f64" else ctypes.c_float
        alpha, beta = (sums.from_address(x).value for x in (alpha, beta))
        machine.calls[f"a product in {product.compute}"] += 1

        def run():
            ctypes.memset(workspace, 0xFB, workspace_bytes)
            total = alpha * (a.astype(sums) @ b.astype(sums))
            d[...] = total + beta * c.astype(sums) if beta else total

        machine.submit(gpu, stream, Work(run, [*ranges, (workspace, workspace_bytes)]))


def _matrices(address, layout):
    """As an array, and as a range of memory."""
    shape, width = (layout.batch, *layout.shape), layout.dtype.itemsize
    strides = layout.stride * width, width, layout.leading * width
    nbytes = width + sum((n - 1) * stride for n, stride in zip(shape, strides))
    memory = (ctypes.c_char * nbytes).from_address(address)
    return np.ndarray(shape, layout.dtype, memory, 0, strides), (address, nbytes)


class CublasLt(_BlasLt):
    PLAIN, RESULT_BYTES = 0, 96
    COMPUTE = {68: "f32", 70: "f64", 77: "tf32"}  # noqa: RUF012
    PRODUCT = {3: ("turn_a", 4), 4: ("turn_b", 4)}  # noqa: RUF012
    LAYOUT = {5: ("batch", 4), 6: ("stride", 8)}  # noqa: RUF012
    PREFERENCE = {1: ("workspace", 8), 3: ("schemes", 4)} | dict.fromkeys((5, 6, 7, 8), ("_", 4))


class HipblasLt(_BlasLt):
    PLAIN, RESULT_BYTES = 111, 56
    COMPUTE = {2: "f32"}  # noqa: RUF012
    PRODUCT = {0: ("turn_a", 4), 1: ("turn_b", 4)}  # noqa: RUF012
    LAYOUT = {0: ("batch", 4), 1: ("stride", 8)}  # noqa: RUF012
    PREFERENCE = {1: ("workspace", 8)}  # noqa: RUF012
