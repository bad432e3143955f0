"""Device programs written by hand, for tests of the runtimes that need no lowering."""

import numpy as np

from tensorweld.ir.types import F32, TensorType
from tensorweld.runtime.gpu.abi import BufferView, DeviceProgram, Dialect, Launch, Storage

SIZE = 64
VECTOR = TensorType((SIZE,), F32)
X = np.arange(SIZE, dtype=np.float32)

_PRELUDES = {
    Dialect.OPENCL: """
#define G __global
#define AT get_global_id(0)
""",
    Dialect.CUDA: """
#define G
#define AT (blockIdx.x * blockDim.x + threadIdx.x)
""",
}
_KERNELS = """
KERNEL axpy(G const float *x, G const float *y, G float *z, int a, int b) {
  z[AT] = a * x[AT] + y[AT] + b;
}
KERNEL below(G const float *x, G char *answer, int bound) { answer[0] = x[1] < bound; }
KERNEL first(G const float *x, G int *index) { index[0] = x[0]; }
"""


def source_for(dialect, kernels=_KERNELS):
    if dialect == Dialect.OPENCL:
        return _PRELUDES[dialect] + kernels.replace("KERNEL", "__kernel void")
    return _PRELUDES[Dialect.CUDA] + kernels.replace("KERNEL", 'extern "C" __global__ void')


def axpy(x, y, z, a=1, b=0):
    return Launch("axpy", (2, 1, 1), (SIZE // 2, 1, 1), (x, y, z), (a, b))


def on_one_thread(kernel, *views, integers=()):
    return Launch(kernel, (1, 1, 1), (1, 1, 1), views, integers)


def argument(position):
    return BufferView(Storage.ARGUMENT, position, VECTOR.nbytes)


def temporary(number, nbytes=VECTOR.nbytes):
    return BufferView(Storage.ARENA, number * VECTOR.nbytes, nbytes)


def constant(number):
    return BufferView(Storage.CONSTANT, number, VECTOR.nbytes)


def prepared():
    return BufferView(Storage.PREPACKED, 0, VECTOR.nbytes)


def program(device, views, commands, params=1, results=1, kernels=_KERNELS, **fields):
    """All its parameters and results are vectors."""
    ends = [x.position + VECTOR.nbytes for x in views if x.storage is Storage.ARENA]
    source = source_for(device.properties.dialect, kernels)
    types = (VECTOR,) * params, (VECTOR,) * results
    return DeviceProgram(source, *types, tuple(views), commands, max(ends, default=0), **fields)
