"""Stream capture, graphs and CUDA's conditional nodes.

Nodes with no path between them may run in any order. The runtime never means that, so each node
must follow the one before it.
"""

import ctypes
from dataclasses import dataclass

from support.stand_in.machine import Gpu, Status, Work

_CONDITIONAL, _WHILE, _SWITCH = 13, 1, 2
_RELAXED = 2
_UNSET = 0xFBFBFBFB
"""A condition with no default is undefined at the start of each launch."""


class ConditionalNode(ctypes.Structure):
    """`CUgraphNodeParams`, whose union starts at byte 16."""

    _fields_ = (
        ("type", ctypes.c_int),
        ("reserved", ctypes.c_int * 3),
        ("handle", ctypes.c_uint64),
        ("kind", ctypes.c_int),
        ("size", ctypes.c_uint),
        ("bodies", ctypes.POINTER(ctypes.c_uint64)),
        ("context", ctypes.c_uint64),
    )


@dataclass(eq=False)
class Instance:
    gpu: Gpu
    work: Work


@dataclass(eq=False)
class _Conditional:
    value: ctypes.c_uint
    is_loop: bool
    bodies: list
    handles: object


class Graph:
    def __init__(self, machine, gpu, is_body=False):
        self.machine, self.gpu, self.is_body = machine, gpu, is_body
        self.handle, self.nodes = machine.new_handle(self), {}
        self.unused_conditions = {}
        self.last = []
        """What the next captured node depends on."""
        self.is_captured = False

    def _add(self, node, dependencies):
        if dependencies != list(self.nodes)[-1:]:
            self.machine.violate("a node does not follow the one before it")
        self.nodes[handle := id(node)] = node
        return handle

    def append(self, work):
        self.last = [self._add(work, self.last)]

    def new_condition(self):
        value = ctypes.c_uint(_UNSET)
        self.unused_conditions[ctypes.addressof(value)] = value
        return ctypes.addressof(value)

    def add_conditional(self, params, dependencies):
        sizes = {_WHILE: params.size == 1, _SWITCH: params.size > 0}
        if params.type != _CONDITIONAL or any(params.reserved) or not sizes.get(params.kind):
            self.machine.violate("not the parameters of a conditional node")
        if params.handle not in self.unused_conditions:
            self.machine.violate("a condition is another graph's, or has a node already")
        bodies = [Graph(self.machine, self.gpu, is_body=True) for _ in range(params.size)]
        params.bodies = handles = (ctypes.c_uint64 * params.size)(*(x.handle for x in bodies))
        value = self.unused_conditions.pop(params.handle)
        return self._add(_Conditional(value, params.kind == _WHILE, bodies, handles), dependencies)

    def family(self):
        yield self
        for node in self.nodes.values():
            for body in getattr(node, "bodies", ()):
                yield from body.family()

    def run(self):
        for node in self.nodes.values():
            if self.gpu.fault:
                return
            node.run() if isinstance(node, Work) else self._branch(node)

    def _branch(self, node):
        value, bodies = node.value, node.bodies
        if value.value == _UNSET:
            self.machine.violate("nothing has set a node's condition")
        while node.is_loop and value.value and not self.gpu.fault:
            bodies[0].run()
        if not node.is_loop and value.value < len(bodies):
            bodies[value.value].run()
        value.value = _UNSET


def begin_capture(machine, handle, graph, dependencies, mode):
    if mode != _RELAXED:
        machine.violate("the mode of a capture forbids calls that other code may make")
    if handle < 2 or graph.is_captured:
        machine.violate("a capture of the default stream, or a second one into a graph")
    machine.idle_stream(graph.gpu, handle).capture = graph
    graph.last, graph.is_captured = dependencies, True


def end_capture(machine, gpu, handle):
    stream = machine.stream(gpu, handle)
    if not (graph := stream.capture):
        machine.violate("the stream is not capturing", Status.ILLEGAL_STATE)
    stream.capture, graph.is_captured = None, False
    return graph.handle


def _whole(machine, gpu, handle):
    family = list(machine.find(gpu, handle, Graph).family())
    if family[0].is_body or any(graph.is_captured for graph in family):
        machine.violate("the graph belongs to a node, or is being captured")
    return family


def instantiate(machine, gpu, handle):
    family = _whole(machine, gpu, handle)
    if any(graph.unused_conditions for graph in family):
        machine.violate("a condition has no node")
    works = [x for graph in family for x in graph.nodes.values() if isinstance(x, Work)]
    ranges = list({each for work in works for each in work.ranges})
    modules = list({each for work in works for each in work.modules})
    return machine.new_handle(Instance(gpu, Work(family[0].run, ranges, modules)))


def destroy(machine, gpu, handle):
    for graph in _whole(machine, gpu, handle):
        del machine.handles[graph.handle]
