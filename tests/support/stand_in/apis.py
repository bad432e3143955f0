"""The C functions of libcuda, libamdhip64 and libhiprtc, with the vendors' documented signatures.

Each method is one function. Its annotations are the C types, and it raises what it would return.
"""

import ctypes
import hashlib
import struct
import threading
from ctypes import c_char_p as text
from ctypes import c_int as integer
from ctypes import c_size_t as size
from ctypes import c_uint as unsigned
from ctypes import c_uint64 as word

from support.stand_in import blas, graphs
from support.stand_in.kernels import CompileError, compile_kernels
from support.stand_in.machine import Event, Gpu, Refusal, Status, Stream

_COMPILATION_FAILED = 6


def _give(address, value, kind=word):
    kind.from_address(address).value = value


def _words(address, count):
    return list((word * count).from_address(address)) if count else []


class Api:
    """What the two have in common. `NAMES` gives each method's name in the library."""

    def __init__(self, machine):
        self.machine, self.thread = machine, threading.local()

    def healthy_gpu(self):
        if (gpu := self.current_gpu()).fault:
            raise Refusal(gpu.fault)
        return gpu

    def allocate(self, out: word, nbytes: size):
        _give(out, self.machine.allocate(self.healthy_gpu(), nbytes))

    def free(self, address: word):
        self.machine.free(self.healthy_gpu(), address)

    def upload(self, to: word, source: word, nbytes: size, stream: word):
        self.machine.copy(self.healthy_gpu(), "HtoD", to, source, nbytes, stream)

    def download(self, to: word, source: word, nbytes: size, stream: word):
        self.machine.copy(self.healthy_gpu(), "DtoH", to, source, nbytes, stream)

    def copy(self, to: word, source: word, nbytes: size, stream: word):
        self.machine.copy(self.healthy_gpu(), "DtoD", to, source, nbytes, stream)

    def new_stream(self, out: word, flags: unsigned):
        if flags > 1:
            self.machine.violate("unknown flags for a stream")
        _give(out, self.machine.new_handle(Stream(self.healthy_gpu())))

    def synchronize(self, stream: word):
        self.machine.synchronize(self.current_gpu(), stream)

    def synchronize_all(self):
        self.machine.synchronize_all(self.current_gpu())

    def new_event(self, out: word, flags: unsigned):
        if flags > 7:
            self.machine.violate("unknown flags for an event")
        _give(out, self.machine.new_handle(Event(self.healthy_gpu())))

    def record_event(self, event: word, stream: word):
        self.machine.record(self.healthy_gpu(), event, stream)

    def wait_for_event(self, stream: word, event: word, flags: unsigned):
        if flags:
            self.machine.violate("a wait for an external event")
        self.machine.wait_for(self.healthy_gpu(), stream, event)

    def destroy_event(self, event: word):
        self.machine.find(self.current_gpu(), event, Event)
        del self.machine.handles[event]

    def end_capture(self, stream: word, out: word):
        _give(out, graphs.end_capture(self.machine, self.current_gpu(), stream))

    def instantiate(self, out: word, graph: word, flags: word):
        if flags:
            self.machine.violate("unknown flags for a graph's instance")
        _give(out, graphs.instantiate(self.machine, self.healthy_gpu(), graph))

    def launch_graph(self, instance: word, stream: word):
        gpu = self.healthy_gpu()
        self.machine.idle_stream(gpu, stream)
        self.machine.submit(gpu, stream, self.machine.find(gpu, instance, graphs.Instance).work)

    def destroy_graph(self, graph: word):
        graphs.destroy(self.machine, self.current_gpu(), graph)

    def destroy_instance(self, instance: word):
        self.machine.find(self.current_gpu(), instance, graphs.Instance)
        del self.machine.handles[instance]

    def load(self, out: word, image: word):
        _give(out, self.machine.load(self.healthy_gpu(), image))

    def unload(self, module: word):
        self.machine.unload(self.healthy_gpu(), module)

    def function(self, out: word, module: word, name: text):
        _give(out, self.machine.function(self.healthy_gpu(), module, name.decode()))

    def launch(
        self,
        function: word,
        x: unsigned,
        y: unsigned,
        z: unsigned,
        width: unsigned,
        height: unsigned,
        depth: unsigned,
        dynamic_local_bytes: unsigned,
        stream: word,
        parameters: word,
        extra: word,
    ):
        if extra or dynamic_local_bytes:
            self.machine.violate("a launch has both kinds of parameters, or dynamic local memory")
        grid, block = (x, y, z), (width, height, depth)
        self.machine.launch(self.healthy_gpu(), function, grid, block, stream, parameters)


def _names(prefix, **names):
    common = {
        "upload": "MemcpyHtoDAsync",
        "download": "MemcpyDtoHAsync",
        "copy": "MemcpyDtoDAsync",
        "synchronize": "StreamSynchronize",
        "record_event": "EventRecord",
        "wait_for_event": "StreamWaitEvent",
        "destroy_event": "EventDestroy",
        "end_capture": "StreamEndCapture",
        "instantiate": "GraphInstantiateWithFlags",
        "launch_graph": "GraphLaunch",
        "destroy_graph": "GraphDestroy",
        "destroy_instance": "GraphExecDestroy",
        "load": "ModuleLoadData",
        "unload": "ModuleUnload",
        "function": "ModuleGetFunction",
    }
    return {method: prefix + name for method, name in (common | names).items()}


class Cuda(Api, blas.CublasLt):
    NAMES = _names(
        "cu",
        allocate="MemAlloc",
        free="MemFree",
        new_stream="StreamCreate",
        launch="LaunchKernel",
        initialize="Init",
        version="DriverGetVersion",
        count="DeviceGetCount",
        device="DeviceGet",
        name="DeviceGetName",
        total_memory="DeviceTotalMem",
        attribute="DeviceGetAttribute",
        retain="DevicePrimaryCtxRetain",
        push="CtxPushCurrent",
        pop="CtxPopCurrent",
        synchronize_all="CtxSynchronize",
        new_event="EventCreate",
        new_graph="GraphCreate",
        capture_to="StreamBeginCaptureToGraph",
        capture_info="StreamGetCaptureInfo",
        set_dependencies="StreamUpdateCaptureDependencies",
        new_condition="GraphConditionalHandleCreate",
        add_node="GraphAddNode",
    ) | blas.names("cublasLt")
    is_initialized = False
    driver_version = 13_000

    @staticmethod
    def gpus():
        return [Gpu("Stand-in A100", "sm_80", 32), Gpu("Stand-in H100", "sm_90", 32)]

    @property
    def contexts(self):
        """This thread's stack."""
        return vars(self.thread).setdefault("contexts", [])

    @property
    def is_left_as_found(self):
        return not self.contexts

    def current_gpu(self):
        if not self.contexts:
            self.machine.violate("a call with no current context", Status.INVALID_CONTEXT)
        return self.contexts[-1]

    def _gpu(self, number):
        if not self.is_initialized:
            self.machine.violate("a call before cuInit", Status.NOT_INITIALIZED)
        return self.machine.gpu(number)

    def initialize(self, flags: unsigned):
        if flags or not self.machine.gpus:
            raise Refusal(Status.INVALID_VALUE if flags else Status.NO_DEVICE)
        self.is_initialized = True

    def version(self, out: word):
        _give(out, self.driver_version, integer)

    def count(self, out: word):
        self._gpu(0)
        _give(out, len(self.machine.gpus), integer)

    def device(self, out: word, number: integer):
        self._gpu(number)
        _give(out, number, integer)

    def name(self, out: word, length: integer, device: integer):
        name = self._gpu(device).name.encode()[: length - 1] + b"\0"
        ctypes.memmove(out, name, len(name))

    def total_memory(self, out: word, device: integer):
        _give(out, self._gpu(device).memory_bytes)

    def attribute(self, out: word, which: integer, device: integer):
        gpu = self._gpu(device)
        major, minor = divmod(int(gpu.architecture.removeprefix("sm_")), 10)
        values = dict(enumerate((gpu.max_threads, *gpu.max_block, *gpu.max_grid), 1))
        values |= {8: gpu.local_bytes, 10: gpu.wave_size, 16: gpu.compute_units}
        _give(out, (values | {75: major, 76: minor})[which], integer)

    def retain(self, out: word, device: integer):
        _give(out, self.machine.new_handle(self._gpu(device)))

    def push(self, context: word):
        if not isinstance(gpu := self.machine.handles.get(context), Gpu):
            self.machine.violate("not a context", Status.INVALID_CONTEXT)
        self.contexts.append(gpu)

    def pop(self, out: word):
        self.current_gpu()
        self.contexts.pop()

    # These have the signatures of CUDA 13, in which each list of nodes comes with edge data.

    def new_graph(self, out: word, flags: unsigned):
        if flags:
            self.machine.violate("unknown flags for a graph")
        _give(out, graphs.Graph(self.machine, self.healthy_gpu()).handle)

    def capture_to(
        self, stream: word, graph: word, nodes: word, edges: word, count: size, mode: integer
    ):
        graph = self.machine.find(self.healthy_gpu(), graph, graphs.Graph)
        graphs.begin_capture(self.machine, stream, graph, _words(nodes, count), mode)

    def _captured(self, stream):
        if not (graph := self.machine.stream(self.healthy_gpu(), stream).capture):
            self.machine.violate("the stream is not capturing", Status.ILLEGAL_STATE)
        return graph

    def capture_info(
        self,
        stream: word,
        status: word,
        number: word,
        out: word,
        nodes: word,
        edges: word,
        count: word,
    ):
        graph = self._captured(stream)
        self._listed = (word * len(graph.last))(*graph.last), (word * len(graph.last))()
        _give(status, 1, integer)
        given = graph.handle, graph.handle, *map(ctypes.addressof, self._listed), len(graph.last)
        for address, value in zip((number, out, nodes, edges, count), given):
            if address:
                _give(address, value)

    def set_dependencies(
        self, stream: word, nodes: word, edges: word, count: size, replaces: unsigned
    ):
        graph = self._captured(stream)
        graph.last = [*([] if replaces else graph.last), *_words(nodes, count)]

    def new_condition(
        self, out: word, graph: word, context: word, value: unsigned, flags: unsigned
    ):
        gpu = self.healthy_gpu()
        if self.machine.handles.get(context) is not gpu or value or flags:
            self.machine.violate("a condition has another context, or a default")
        _give(out, self.machine.find(gpu, graph, graphs.Graph).new_condition())

    def add_node(self, out: word, graph: word, nodes: word, edges: word, count: size, params: word):
        gpu, node = self.healthy_gpu(), graphs.ConditionalNode.from_address(params)
        if self.machine.handles.get(node.context) is not gpu:
            self.machine.violate("a conditional node has another context")
        graph = self.machine.find(gpu, graph, graphs.Graph)
        _give(out, graph.add_conditional(node, _words(nodes, count)))


class Hip(Api, blas.HipblasLt):
    NAMES = _names(
        "hip",
        allocate="Malloc",
        free="Free",
        new_stream="StreamCreateWithFlags",
        launch="ModuleLaunchKernel",
        version="RuntimeGetVersion",
        count="GetDeviceCount",
        properties="GetDevicePropertiesR0600",
        get_device="GetDevice",
        set_device="SetDevice",
        synchronize_all="DeviceSynchronize",
        new_event="EventCreateWithFlags",
        capture="StreamBeginCapture",
        rtc_version="rtcVersion",
        create="rtcCreateProgram",
        compile="rtcCompileProgram",
        log_size="rtcGetProgramLogSize",
        log="rtcGetProgramLog",
        code_size="rtcGetCodeSize",
        code="rtcGetCode",
        destroy="rtcDestroyProgram",
    ) | blas.names("hipblasLt")

    @staticmethod
    def gpus():
        limits = {"max_block": (1024,) * 3, "max_grid": (2**31 - 1,) * 3, "local_bytes": 64 << 10}
        return [
            Gpu("Stand-in MI250", "gfx90a:sramecc+:xnack-", 64, **limits),
            Gpu("Stand-in RX 6800", "gfx1030", 32, **limits),
        ]

    @property
    def current_number(self):
        return getattr(self.thread, "device", 0)

    @property
    def is_left_as_found(self):
        programs = self.machine.living(dict)
        return self.current_number == 0 and not programs

    def current_gpu(self):
        return self.machine.gpu(self.current_number)

    def version(self, out: word):
        _give(out, 70_000_000, integer)

    def count(self, out: word):
        _give(out, len(self.machine.gpus), integer)
        if not self.machine.gpus:
            raise Refusal(Status.NO_DEVICE)

    def properties(self, out: word, device: integer):
        """The fields of hipDeviceProp_t that describe a `Gpu`, by their offsets."""
        gpu, fields = self.machine.gpu(device), (ctypes.c_char * 1472).from_address(out)
        struct.pack_into("256s", fields, 0, gpu.name.encode())
        struct.pack_into("QQ4xi", fields, 288, gpu.memory_bytes, gpu.local_bytes, gpu.wave_size)
        struct.pack_into("7i", fields, 320, gpu.max_threads, *gpu.max_block, *gpu.max_grid)
        struct.pack_into("i", fields, 388, gpu.compute_units)
        struct.pack_into("256s", fields, 1160, gpu.architecture.encode())

    def get_device(self, out: word):
        _give(out, self.current_number, integer)

    def set_device(self, device: integer):
        self.machine.gpu(device)
        self.thread.device = device

    def capture(self, stream: word, mode: integer):
        graph = graphs.Graph(self.machine, self.healthy_gpu())
        graphs.begin_capture(self.machine, stream, graph, [], mode)

    def rtc_version(self, major: word, minor: word):
        _give(major, 9, integer)
        _give(minor, 0, integer)

    def create(self, out: word, source: text, name: text, count: integer, _: word, __: word):
        _give(out, self.machine.new_handle({"source": source.decode(), "log": b"", "code": b""}))

    def compile(self, handle: word, count: integer, options: word):
        program = self.machine.handles[handle]
        options = [option.decode() for option in (text * count).from_address(options)]
        (gpu,) = (x for x in self.machine.gpus if f"--offload-arch={x.architecture}" in options)
        try:
            kernels = compile_kernels(program["source"], "hip", gpu.wave_size)
        except CompileError as error:
            program["log"] = str(error).encode()
            raise Refusal(_COMPILATION_FAILED) from None
        program["code"] = hashlib.sha256(repr((program["source"], options)).encode()).digest()
        self.machine.images[program["code"]] = gpu.architecture, kernels

    def log_size(self, handle: word, out: word):
        _give(out, len(self.machine.handles[handle]["log"]))

    def log(self, handle: word, out: word):
        ctypes.memmove(out, log := self.machine.handles[handle]["log"], len(log))

    def code_size(self, handle: word, out: word):
        _give(out, len(self.machine.handles[handle]["code"]))

    def code(self, handle: word, out: word):
        ctypes.memmove(out, code := self.machine.handles[handle]["code"], len(code))

    def destroy(self, address: word):
        del self.machine.handles[word.from_address(address).value]
