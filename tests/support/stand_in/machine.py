"""A machine with two GPUs, as CUDA's driver API and HIP's runtime API describe one.

It takes every liberty that they allow. Work in a stream waits until the stream is synchronized, new
memory holds rubbish, and a kernel's fault shows late and then spoils every later call. What they
leave undefined is a violation, which fails the test.
"""

import ctypes
import itertools
import math
import sys
import threading
from collections import Counter
from dataclasses import dataclass, field
from enum import IntEnum
from functools import partial

import numpy as np

_FENCE = 256
"""Allocations are aligned to this, and have so many bytes on each side that nothing may write."""
_RUBBISH = 0xFB


class Status(IntEnum):
    """The two vendors give these the same numbers."""

    INVALID_VALUE = 1
    OUT_OF_MEMORY = 2
    NOT_INITIALIZED = 3
    NO_DEVICE = 100
    INVALID_DEVICE = 101
    INVALID_IMAGE = 200
    INVALID_CONTEXT = 201
    NO_BINARY_FOR_GPU = 209
    INVALID_HANDLE = 400
    ILLEGAL_STATE = 401
    NOT_FOUND = 500
    ILLEGAL_ADDRESS = 700
    LAUNCH_OUT_OF_RESOURCES = 701
    LAUNCH_FAILED = 719
    STREAM_CAPTURE_UNSUPPORTED = 900


class Refusal(Exception):
    def __init__(self, status):
        self.status = status


@dataclass(eq=False)
class Gpu:
    name: str
    architecture: str
    wave_size: int
    memory_bytes: int = 1 << 30
    compute_units: int = 4
    local_bytes: int = 48 << 10
    max_threads: int = 1024
    max_block: tuple = (1024, 1024, 64)
    max_grid: tuple = (2**31 - 1, 65535, 65535)
    taken_bytes: int = 0
    """By other processes."""
    fault: Status | None = None


class Memory:
    def __init__(self, gpu, nbytes):
        self.gpu, self.nbytes = gpu, nbytes
        self._bytes = np.full(nbytes + 3 * _FENCE, _RUBBISH, np.uint8)
        self._start = _FENCE + -self._bytes.ctypes.data % _FENCE
        self.address = self._bytes.ctypes.data + self._start

    @property
    def is_overrun(self):
        fences = self._bytes[: self._start], self._bytes[self._start + self.nbytes :]
        return any((fence != _RUBBISH).any() for fence in fences)


@dataclass(eq=False)
class Work:
    run: object
    ranges: list = field(default_factory=list)
    """The address and the length of each piece of memory that it uses."""
    modules: list = field(default_factory=list)


@dataclass(eq=False)
class Stream:
    gpu: Gpu
    queue: list = field(default_factory=list)
    """Pairs of a function and the memory and modules that it uses."""
    done: int = 0
    capture: object = None
    """The graph that takes its work in place of the queue."""


@dataclass(eq=False)
class Event:
    gpu: Gpu
    stream: Stream | None = None
    position: int = 0


@dataclass(eq=False)
class Module:
    gpu: Gpu
    kernels: dict


@dataclass(eq=False)
class Function:
    module: Module
    kernel: object

    @property
    def gpu(self):
        return self.module.gpu


class Machine:
    def __init__(self, gpus):
        self.gpus = gpus
        self.lock = threading.RLock()
        self.violations = []
        self.calls = Counter()
        """By the API's names."""
        self.failures = {}
        """The status that the next call of an API function gets, in place of its work."""
        self.launches = []
        """The name, grid, block and arguments of each."""
        self.bytes_moved = Counter()
        self.images = {}
        """For each binary that a compiler made, its architecture and its kernels."""
        self.memories, self.handles = {}, {}
        self.default_streams = {gpu: Stream(gpu) for gpu in gpus}
        self._numbers = itertools.count(0x1000, 0x10)

    def violate(self, cause, status=Status.INVALID_VALUE):
        self.violations.append(cause)
        raise Refusal(status)

    def gpu(self, number):
        if not 0 <= number < len(self.gpus):
            self.violate(f"there is no device {number}", Status.INVALID_DEVICE)
        return self.gpus[number]

    def new_handle(self, thing):
        self.handles[handle := next(self._numbers)] = thing
        return handle

    def find(self, gpu, handle, kind):
        thing = self.handles.get(handle)
        if not isinstance(thing, kind) or thing.gpu is not gpu:
            self.violate(f"not a live {kind.__name__} of {gpu.name}", Status.INVALID_HANDLE)
        return thing

    def stream(self, gpu, handle):
        """0 is the default stream, and so is CUDA's 1."""
        return self.default_streams[gpu] if handle < 2 else self.find(gpu, handle, Stream)

    def idle_stream(self, gpu, handle):
        if (stream := self.stream(gpu, handle)).capture:
            self.violate("a call that cannot be captured", Status.STREAM_CAPTURE_UNSUPPORTED)
        return stream

    def submit(self, gpu, handle, work):
        """A graph's addresses are checked each time that it is launched."""
        used = [self._memory_at(gpu, *each) for each in work.ranges]
        if any(module not in self.handles.values() for module in work.modules):
            self.violate("a graph's module has been unloaded")
        if (stream := self.stream(gpu, handle)).capture:
            stream.capture.append(work)
        else:
            stream.queue.append((work.run, used + work.modules))

    def living(self, kind):
        things = [*self.handles.values(), *self.memories.values(), *self.default_streams.values()]
        return [x for x in things if isinstance(x, kind)]

    def allocate(self, gpu, nbytes):
        if not nbytes:
            self.violate("an allocation of no bytes")
        used = sum(memory.nbytes for memory in self.living(Memory) if memory.gpu is gpu)
        if used + gpu.taken_bytes + nbytes > gpu.memory_bytes:
            raise Refusal(Status.OUT_OF_MEMORY)
        memory = Memory(gpu, nbytes)
        self.memories[memory.address] = memory
        return memory.address

    def free(self, gpu, address):
        if address not in self.memories or self.memories[address].gpu is not gpu:
            self.violate("a free of what is not an allocation")
        self._check_no_capture(gpu)
        self._check_idle(self.memories.pop(address))

    def _check_no_capture(self, gpu):
        if any(stream.capture for stream in self.living(Stream) if stream.gpu is gpu):
            self.violate("a wait for the whole device during a capture")

    def _check_idle(self, thing):
        if any(thing in used for stream in self.living(Stream) for _, used in stream.queue):
            self.violate(f"a {type(thing).__name__} is released while a stream uses it")

    def _memory_at(self, gpu, address, nbytes=1):
        for memory in self.living(Memory):
            if memory.gpu is gpu and 0 <= address - memory.address <= memory.nbytes - nbytes:
                return memory
        return self.violate(f"{nbytes} bytes at {address:#x} are in no allocation")

    def copy(self, gpu, direction, destination, source, nbytes, stream):
        ends = {"HtoD": [destination], "DtoH": [source], "DtoD": [destination, source]}[direction]
        if direction != "DtoD":
            self.idle_stream(gpu, stream)  # The host's memory is pageable.
        if direction == "DtoD" and abs(destination - source) < nbytes:
            self.violate("a copy overlaps itself")
        self.bytes_moved[direction] += nbytes
        sent = ctypes.string_at(source, nbytes) if direction == "HtoD" else None

        def move():
            if sent is not None and sent != ctypes.string_at(source, nbytes):
                self.violations.append("host memory changed before its copy was awaited")
            ctypes.memmove(destination, source, nbytes)

        self.submit(gpu, stream, Work(move, [(address, nbytes) for address in ends]))

    def load(self, gpu, image):
        def is_there(binary):  # The header says how long the rest is.
            sizes = min(64, len(binary)), len(binary)
            return all(ctypes.string_at(image, size) == binary[:size] for size in sizes)

        for binary, (architecture, kernels) in self.images.items():
            if is_there(binary):
                if architecture not in (gpu.architecture, None):
                    raise Refusal(Status.NO_BINARY_FOR_GPU)
                return self.new_handle(Module(gpu, kernels))
        raise Refusal(Status.INVALID_IMAGE)

    def unload(self, gpu, handle):
        module = self.find(gpu, handle, Module)
        for at, thing in list(self.handles.items()):
            if thing is module or getattr(thing, "module", None) is module:
                del self.handles[at]
        self._check_idle(module)

    def function(self, gpu, handle, name):
        module = self.find(gpu, handle, Module)
        if name not in module.kernels:
            raise Refusal(Status.NOT_FOUND)
        return self.new_handle(Function(module, module.kernels[name]))

    def launch(self, gpu, handle, grid, block, stream, parameters):
        function = self.find(gpu, handle, Function)
        kernel, limits = function.kernel, gpu.max_grid + gpu.max_block
        if not all(1 <= n <= limit for n, limit in zip(grid + block, limits)):
            raise Refusal(Status.INVALID_VALUE)
        if math.prod(block) > min(gpu.max_threads, kernel.max_threads):
            raise Refusal(Status.INVALID_VALUE)
        # The driver copies the arguments before the call returns.
        addresses = (ctypes.c_uint64 * len(kernel.parameter_sizes)).from_address(parameters or 1)
        values = [
            (ctypes.c_int32 if size == 4 else ctypes.c_uint64).from_address(address).value
            for address, size in zip(addresses, kernel.parameter_sizes)
        ]
        pointers = [x for x, size in zip(values, kernel.parameter_sizes) if size == ord("p") and x]
        self.launches.append((kernel.name, grid, block, values))

        def run():
            words = np.array([x % 2**64 for x in values], np.uint64)
            table = words.ctypes.data + 8 * np.arange(len(words), dtype=np.uint64)
            if cause := kernel.run((ctypes.c_uint * 6)(*grid, *block), table.ctypes):
                print(f"{kernel.name}: {cause.decode()}", file=sys.stderr)
                gpu.fault = Status.LAUNCH_FAILED
            elif any(self._memory_at(gpu, pointer).is_overrun for pointer in pointers):
                gpu.fault = Status.ILLEGAL_ADDRESS

        self.submit(gpu, stream, Work(run, [(x, 1) for x in pointers], [function.module]))

    def record(self, gpu, event, handle):
        event, stream = self.find(gpu, event, Event), self.idle_stream(gpu, handle)
        event.stream, event.position = stream, stream.done + len(stream.queue)

    def wait_for(self, gpu, handle, event):
        """It is the event's latest record that counts, even if the event is then destroyed."""
        event, stream = self.find(gpu, event, Event), self.idle_stream(gpu, handle)
        if event.stream and event.stream is not stream:
            stream.queue.append((partial(self._advance, event.stream, event.position), []))

    def _advance(self, stream, position=math.inf):
        while stream.queue and stream.done < position and not stream.gpu.fault:
            stream.queue[0][0]()
            del stream.queue[0]
            stream.done += 1
        if stream.gpu.fault:
            stream.queue.clear()
            raise Refusal(stream.gpu.fault)

    def synchronize(self, gpu, handle):
        self._advance(self.idle_stream(gpu, handle))

    def synchronize_all(self, gpu):
        self._check_no_capture(gpu)
        for stream in self.living(Stream):
            if stream.gpu is gpu:
                self._advance(stream)
