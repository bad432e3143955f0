"""From a graph to source and commands for a GPU. The stages up to fusion are the CPU's."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from tensorweld.backends.gpu.attention_matching import with_fused_attention
from tensorweld.backends.gpu.fourier import expand_transforms
from tensorweld.backends.gpu.launch_fusion import MACHINE
from tensorweld.backends.gpu.library import with_library_products
from tensorweld.backends.gpu.module import ModuleState
from tensorweld.backends.gpu.planning import Planner
from tensorweld.backends.gpu.program import CommandEmitter
from tensorweld.backends.gpu.rotation import with_rotated_loops
from tensorweld.backends.gpu.scatters import hoist_indices
from tensorweld.compiler.options import Options
from tensorweld.compiler.pipeline import check_memory, rewrite_and_legalize, simplify
from tensorweld.errors import UnsupportedError
from tensorweld.fusion.blocks import to_steps
from tensorweld.fusion.dynamic_bounds import bound_loops
from tensorweld.fusion.ordering import readers_first
from tensorweld.fusion.prepacking import ConstantTensors, hoist_constants
from tensorweld.fusion.siblings import fuse_siblings
from tensorweld.fusion.tile_and_fuse import tile_and_fuse
from tensorweld.ir.fingerprints import fingerprint
from tensorweld.ir.module import Graph
from tensorweld.ir.numerics import Numerics
from tensorweld.ir.ops import Factorization
from tensorweld.ir.opt_bisect import snapshot_ir
from tensorweld.ir.region import Region
from tensorweld.ir.steps import Block, Kernel, Program
from tensorweld.ir.types import TensorType
from tensorweld.memory.arena import assign_offsets
from tensorweld.memory.bufferize import Bufferized, bufferize
from tensorweld.memory.donation import donations_of
from tensorweld.memory.stats import count
from tensorweld.runtime.gpu import abi
from tensorweld.schedule.choices import choosing
from tensorweld.tuning.database import TuningDatabase

_SUFFIXES = {abi.Dialect.OPENCL: "cl", abi.Dialect.CUDA: "cu", abi.Dialect.HIP: "hip"}


def lower(graph: Graph, options: Options, device: abi.DeviceProperties) -> abi.DeviceProgram:
    types = graph.main.param_types, graph.main.result_types
    lowered = generate(place(graph, options, device), *types, options, ModuleState(device))
    snapshot_ir(f"code.{_SUFFIXES[device.dialect]}", lowered.source)
    return lowered


def place(graph: Graph, options: Options, device: abi.DeviceProperties) -> Bufferized:
    if options.numerics is Numerics.STRICT and not (
        device.keeps_subnormals and device.rounds_correctly
    ):
        raise UnsupportedError(
            f"numerics='strict' needs subnormals and correctly rounded division in f32, "
            f"which {device.name} does not have"
        )
    donations, planner = donations_of(graph, options.donate), Planner(device, options.numerics)
    legalized = _legalized(graph, options, bool(device.solver) and options.numerics.reorders)
    main = simplify(replace(graph, legalized=legalized), options, device.has_f64)
    if options.numerics.reorders:
        main = with_fused_attention(main, bool(device.blas))
        main = with_library_products(main, device) if device.blas else main
    program = to_steps(with_rotated_loops(main), options.numerics, MACHINE, donations)
    snapshot_ir("inlined", program)
    with TuningDatabase(repr(device)).applied():
        program = schedule(program, planner)
    snapshot_ir("placed", placed := bufferize(program, donations, has_registers=False))
    return placed


def _legalized(graph: Graph, options: Options, has_solver: bool) -> Region:
    main = graph.legalized or rewrite_and_legalize(graph, options, has_routines=False)
    if not any(isinstance(node, Factorization) for node in main.all_nodes()):
        return main
    from tensorweld.legalize.linalg.portable import without_factorizations

    loops = replace(graph, main=without_factorizations(main, has_solver), legalized=None)
    return rewrite_and_legalize(loops, options, has_routines=False)


def schedule(program: Program, planner: Planner) -> Program:
    """From kernels of one stage each to launches."""
    block = program.main.transform(expand_transforms).transform(hoist_indices)
    block = block.transform(readers_first)
    block = _fused(hoist_constants(block).transform(bound_loops), planner)
    snapshot_ir("fused", Program(program.params, block))
    snapshot_ir("planned", program := Program(program.params, planner.plan(block)))
    return program


def _fused(block: Block, planner: Planner) -> Block:
    return tile_and_fuse(block.transform(planner.adapt), MACHINE).transform(fuse_siblings, MACHINE)


def generate(
    placed: Bufferized,
    params: tuple[TensorType, ...],
    results: tuple[TensorType, ...],
    options: Options,
    module: ModuleState,
) -> abi.DeviceProgram:
    device = module.source.device
    arena_bytes = assign_offsets(placed.buffers, device.alignment, 0)
    check_memory(placed.buffers, arena_bytes, (device.memory_bytes, "the device's"))
    module.arena_bytes = arena_bytes
    commands = CommandEmitter(module, placed).main()
    arena_bytes, emitted = (
        module.arena_bytes,
        Counter(type(x) for xs in module.commands_of.values() for x in xs),
    )
    initializers, initializer_bytes = _initializers(
        module, Planner(device, options.numerics), device.alignment
    )
    every = abi.all_commands([*commands, *(x for each in initializers for x in each.commands)])
    counts = {
        "kernels": emitted[abi.Launch],
        "library_calls": emitted[abi.Matmul] + emitted[abi.Solve],
    }
    return abi.DeviceProgram(
        module.source.text({x.kernel for x in every if isinstance(x, abi.Launch)}),
        params,
        results,
        tuple(module.views),
        commands,
        max(arena_bytes, initializer_bytes),
        tuple(module.constants),
        initializers,
        tuple(module.host_functions),
        placed.aliases,
        flushes_subnormals=options.flushes_subnormals,
        stats=replace(count(placed, arena_bytes), **counts),
    )


def _initializers(
    module: ModuleState, planner: Planner, alignment: int
) -> tuple[tuple[abi.Initializer, ...], int]:
    """The initializers of the constants that the program reads, and the arena that they need."""
    constants, initializers = ConstantTensors(module.constant_views), []
    with choosing(lambda choice: None):  # they run once, so nothing is gained by tuning them
        blocks = [planner.plan(_fused(x.main, planner)) for x in constants.initializers]
    placed = [bufferize(Program(x.params, y), {}) for x, y in zip(constants.initializers, blocks)]
    arena_bytes = max((assign_offsets(x.buffers, alignment, 0) for x in placed), default=0)
    views = [module.constant_view(tensor) for tensor in constants.positions]
    for tensor, (number, sources) in constants.calls.items():
        arguments = [views[at] for at in (*sources, constants.positions[tensor])]
        commands = CommandEmitter(module, placed[number], arguments).main()
        initializers.append(abi.Initializer(fingerprint(Kernel(tensor.initializers)).key, commands))
    return tuple(initializers), arena_bytes
