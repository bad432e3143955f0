"""From a graph to source and commands for a GPU. The stages up to fusion are the CPU's."""

from __future__ import annotations

from dataclasses import replace

from tensorweld.backends.gpu.fourier import expand_transforms
from tensorweld.backends.gpu.planning import Planner
from tensorweld.backends.gpu.program import CommandEmitter, Shared
from tensorweld.compiler.options import Options
from tensorweld.compiler.pipeline import check_memory, simplify
from tensorweld.errors import UnsupportedError
from tensorweld.fusion.blocks import to_steps
from tensorweld.fusion.dynamic_bounds import bound_loops
from tensorweld.fusion.ordering import readers_first
from tensorweld.fusion.prepacking import ConstantTensors, hoist_constants
from tensorweld.fusion.siblings import fuse_siblings
from tensorweld.fusion.tile_and_fuse import tile_and_fuse
from tensorweld.ir.decisions import note_stage
from tensorweld.ir.fingerprints import fingerprint
from tensorweld.ir.machine import Machine
from tensorweld.ir.module import Graph
from tensorweld.ir.numerics import Numerics
from tensorweld.ir.steps import Block, Kernel, Program
from tensorweld.ir.types import TensorType
from tensorweld.memory.arena import place_slots
from tensorweld.memory.bufferize import Bufferized, bufferize
from tensorweld.memory.counts import count
from tensorweld.memory.offers import offers_of
from tensorweld.runtime.gpu import abi
from tensorweld.schedule.choices import choosing
from tensorweld.tuning.verdicts import Verdicts

_SUFFIXES = {abi.Dialect.OPENCL: "cl", abi.Dialect.CUDA: "cu", abi.Dialect.HIP: "hip"}
MACHINE = Machine()
"""For the passes shared with the CPU, so that a device's code does not depend on its host."""


def lower(graph: Graph, options: Options, device: abi.DeviceProperties) -> abi.DeviceProgram:
    types = graph.main.param_types, graph.main.result_types
    lowered = generate(place(graph, options, device), *types, options, Shared(device))
    note_stage(f"code.{_SUFFIXES[device.dialect]}", lowered.source)
    return lowered


def place(graph: Graph, options: Options, device: abi.DeviceProperties) -> Bufferized:
    if options.numerics is Numerics.STRICT and not (
        device.keeps_subnormals and device.rounds_correctly
    ):
        raise UnsupportedError(
            f"numerics='strict' needs subnormals and correctly rounded division in f32, "
            f"which {device.name} does not have"
        )
    offers, planner = offers_of(graph, options.donate), Planner(device, options.numerics)
    main = simplify(graph, options, device.has_f64)
    program = to_steps(main, options.numerics, MACHINE, offers)
    note_stage("inlined", program)
    with Verdicts(repr(device)).in_force():
        program = schedule(program, planner)
    note_stage("placed", placed := bufferize(program, offers))
    return placed


def schedule(program: Program, planner: Planner) -> Program:
    """From kernels of one stage each to launches."""
    block = program.main.transform(expand_transforms).transform(readers_first)
    block = _fused(hoist_constants(block).transform(bound_loops), planner)
    note_stage("fused", Program(program.params, block))
    note_stage("planned", program := Program(program.params, planner.plan(block)))
    return program


def _fused(block: Block, planner: Planner) -> Block:
    return tile_and_fuse(block.transform(planner.adapt), MACHINE).transform(fuse_siblings, MACHINE)


def generate(
    placed: Bufferized,
    params: tuple[TensorType, ...],
    results: tuple[TensorType, ...],
    options: Options,
    shared: Shared,
) -> abi.DeviceProgram:
    device = shared.source.device
    arena_bytes = place_slots(placed.slots, device.alignment, 0)
    check_memory(placed.slots, arena_bytes, (device.memory_bytes, "the device's"))
    commands = CommandEmitter(shared, placed).commands(placed.main)
    setups, setup_bytes = _setups(shared, Planner(device, options.numerics), device.alignment)
    launches = sum(isinstance(command, abi.Launch) for command in abi.all_commands(commands))
    return abi.DeviceProgram(
        str(shared.source),
        params,
        results,
        tuple(shared.places),
        commands,
        max(arena_bytes, setup_bytes),
        tuple(shared.constants),
        setups,
        tuple(shared.host_functions),
        placed.aliases,
        flushes_subnormals=options.flushes_subnormals,
        stats=replace(count(placed, len(params), arena_bytes), kernels=launches),
    )


def _setups(shared: Shared, planner: Planner, alignment: int) -> tuple[tuple[abi.Setup, ...], int]:
    """What makes the fixed tensors that the program reads, and the arena that this needs."""
    constants, setups = ConstantTensors(shared.fixed), []
    with choosing(lambda choice: None):  # they run once, so nothing is gained by tuning them
        blocks = [
            planner.plan(_fused(initializer.main, planner))
            for initializer in constants.initializers
        ]
    initializers = [
        bufferize(Program(x.params, block), {}) for x, block in zip(constants.initializers, blocks)
    ]
    arena_bytes = max(
        (place_slots(initializer.slots, alignment, 0) for initializer in initializers), default=0
    )
    places = [shared.fixed_place(tensor) for tensor in constants.positions]
    for tensor, (number, sources) in constants.recipes.items():
        arguments = [places[at] for at in (*sources, constants.positions[tensor])]
        commands = CommandEmitter(shared, initializers[number], arguments).commands(
            initializers[number].main
        )
        setups.append(abi.Setup(fingerprint(Kernel(tensor.initializers)).key, commands))
    return tuple(setups), arena_bytes
