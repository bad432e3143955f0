"""Other libraries on the stand-in's GPU: one with DLPack arrays, and XLA calling an FFI handler."""

import ctypes
from ctypes import pointer

import numpy as np

from support.stand_in.machine import Stream, Work
from tensorweld.jax import device_call, ffi
from tensorweld.runtime.gpu import dlpack

_Function = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)


class Neighbour:
    """It has a stream of its own, so nothing that it does is seen without the right events."""

    def __init__(self, api, device):
        self.machine, self.gpu, self.device = api.machine, api.machine.gpus[0], device
        self.stream, self._addresses = self.machine.new_handle(Stream(self.gpu)), []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.machine.synchronize_all(self.gpu)
        for address in self._addresses:
            self.machine.free(self.gpu, address)

    def enqueue(self, function, *arrays):
        ranges = [(x.ctypes.data, 1) for x in arrays]
        self.machine.submit(self.gpu, self.stream, Work(function, ranges))

    def array(self, values):
        """A view of device memory, which is filled only once the stream gets that far."""
        self._addresses.append(address := self.machine.allocate(self.gpu, values.nbytes))
        view = _view(address, values.shape, values.dtype)
        self.enqueue(lambda: np.copyto(view, values), view)
        return view

    def read(self, view):
        """Once the stream gets that far."""
        seen = np.empty_like(view)
        self.enqueue(lambda: np.copyto(seen, view), view)
        return seen

    def wait(self):
        self.machine.synchronize(self.gpu, self.stream)

    def from_dlpack(self, array):
        """Its memory, and the capsule that keeps it."""
        capsule = array.__dlpack__(stream=self.stream)
        tensor = dlpack.tensor_in(capsule)
        assert (tensor.device_type, tensor.device_id) == array.__dlpack_device__()
        return _view(tensor.data, tensor.shape[: tensor.rank], array.dtype), capsule

    def shared(self, view, number=0):
        neighbour, place = self, (dlpack.place_of(self.device)[0], number)

        class Tensor:
            def __dlpack_device__(self):
                return place

            def __dlpack__(self, *, stream):
                with neighbour.device.active():
                    neighbour.device.order(neighbour.stream, stream)
                return view.__dlpack__()

        return Tensor()

    def call_as_xla(self, key, operands, results, ordinal=0):
        """The message of the handler's error, if it makes one."""
        messages = []

        def answering(value):
            return _Function(lambda at: setattr(ffi.ContextQuery.from_address(at), "answer", value))

        def create_error(at):
            messages.append(ctypes.string_at(ffi.ErrorArguments.from_address(at).message).decode())
            return 1

        def listed(arrays):
            items = [pointer(ffi.Buffer(data=x.ctypes.data)) for x in arrays]
            return ffi.Buffers(size=len(items), items=(type(items[0]) * len(items))(*items))

        functions = {"get_stream": answering(self.stream), "get_device_ordinal": answering(ordinal)}
        functions["create_error"] = _Function(create_error)
        api = ffi.Api(**{x: ctypes.cast(y, ctypes.c_void_p).value for x, y in functions.items()})
        scalar = pointer(ffi.Scalar(value=pointer(ctypes.c_int64(key))))
        frame = ffi.CallFrame(
            api=pointer(api),
            operands=listed(operands),
            results=listed(results),
            attributes=ffi.Attributes(size=1, items=pointer(scalar)),
        )
        return device_call.handle(ctypes.addressof(frame)) and messages[0]


def _view(address, shape, dtype):
    nbytes = int(np.prod(shape)) * dtype.itemsize
    return np.ndarray(shape, dtype, (ctypes.c_char * nbytes).from_address(address))
