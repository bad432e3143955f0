"""From a graph to native code, stage by stage."""

from __future__ import annotations

import contextvars
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import starmap

from tensorweld.analysis.loops import loop_info
from tensorweld.backends.cpu.program import ProgramEmitter
from tensorweld.compiler.options import Options
from tensorweld.errors import LimitError
from tensorweld.fusion.accumulators import accumulate_safely
from tensorweld.fusion.blocks import to_steps
from tensorweld.fusion.dynamic_bounds import bound_loops
from tensorweld.fusion.functions import in_each_function, inline_functions
from tensorweld.fusion.gram import with_partial_grams
from tensorweld.fusion.ordering import readers_first
from tensorweld.fusion.prepacking import ConstantTensors, hoist_constants
from tensorweld.fusion.reductions import ReducingOp
from tensorweld.fusion.siblings import fuse_siblings
from tensorweld.fusion.strength_reduction import reduce_strength
from tensorweld.fusion.strip_mining import LARGE, strip_mine
from tensorweld.fusion.tile_and_fuse import tile_and_fuse
from tensorweld.ir.costs import SPECULATED_TRIPS
from tensorweld.ir.kernel import Knobs
from tensorweld.ir.machine import Machine
from tensorweld.ir.module import Graph
from tensorweld.ir.node import Node
from tensorweld.ir.ops import Invoke, QuantizedDot, Scatter, SegmentIds, While
from tensorweld.ir.opt_bisect import is_bisecting, snapshot_ir
from tensorweld.ir.progress import compiling, enter_phase
from tensorweld.ir.region import Region
from tensorweld.ir.remarks import active_remarks
from tensorweld.ir.scalars import Tensor
from tensorweld.ir.steps import Block, Kernel, Program
from tensorweld.ir.types import TensorType
from tensorweld.legalize import legalize
from tensorweld.memory.arena import assign_offsets
from tensorweld.memory.bufferize import Bufferized, bufferize
from tensorweld.memory.buffers import Buffer, MemorySpace
from tensorweld.memory.donation import Donations, donations_of
from tensorweld.memory.stats import count
from tensorweld.rewrites import optimize_graph
from tensorweld.runtime.abi import QUICKLY, Literal, NativeProgram, Prepacked
from tensorweld.runtime.host import address_space_bytes, host_machine, memory_bytes
from tensorweld.schedule.choices import choosing
from tensorweld.schedule.compute_at import fuse_into_tiles
from tensorweld.schedule.packing import pack_operands
from tensorweld.schedule.padding import pad_rows
from tensorweld.schedule.tiling import tile_kernels
from tensorweld.tuning.database import CPU, TuningDatabase

OnPartition = Callable[[str], None]
_FEW = 1 << 17
"""Elements. An initializer that touches no more in all loses under a millisecond unoptimized."""


def _ignore(partition: str) -> None:
    pass


def lower(
    graph: Graph,
    options: Options,
    machine: Machine | None = None,
    on_partition: OnPartition = _ignore,
) -> NativeProgram:
    """`on_partition` is given parts of the code early, so that LLVM can work meanwhile."""
    machine = machine or host_machine()
    placed = place(graph, options, machine)
    arena_bytes = assign_offsets(placed.buffers)
    check_memory(placed.buffers, arena_bytes)
    snapshot_ir("placed", placed)
    emitter = ProgramEmitter
    if options.checks_memory:
        from tensorweld.backends.cpu.checked import CheckedEmitter

        emitter = CheckedEmitter
    types = graph.main.param_types, graph.main.result_types
    return _generate(emitter(placed, arena_bytes, machine), *types, options, on_partition)


def generate(emitter: ProgramEmitter, graph: Graph, options: Options) -> NativeProgram:
    main = graph.main
    return _generate(emitter, main.param_types, main.result_types, options)


def _generate(
    emitter: ProgramEmitter,
    params: Sequence[TensorType],
    results: Sequence[TensorType],
    options: Options,
    on_partition: OnPartition = _ignore,
) -> NativeProgram:
    enter_phase("generating code")
    placed, machine, module = emitter.program, emitter.machine, emitter.emit(on_partition)
    partitions = module.partitions()
    snapshot_ir("code.ll", llvm := str(module))
    constants = ConstantTensors(x for x in emitter.linked if isinstance(x, Tensor))
    runs = Counter(number for number, _ in constants.calls.values())

    def generate_initializer(number: int, program: Program) -> NativeProgram:
        is_brief = (
            runs[number] * sum(x.size for x in (*program.params, *program.main.results)) <= _FEW
        )
        native = native_program(
            _initializer(program, is_brief, machine), {}, machine, options, type(emitter)
        )
        if is_brief:
            native = replace(native, partitions=tuple(QUICKLY + x for x in native.partitions))
        for text in native.partitions:
            on_partition(text)
        return native

    def describe(x: Tensor) -> Literal | Prepacked:
        return Prepacked(*constants.calls[x]) if x.contents is None else Literal(x.contents, x.name)

    return NativeProgram(
        llvm,
        tuple(params),
        tuple(results),
        emitter.arena_bytes,
        emitter.scratch_bytes,
        tuple(constants.positions[x] if isinstance(x, Tensor) else x for x in emitter.linked),
        tuple(emitter.host_functions),
        placed.aliases,
        flushes_subnormals=options.flushes_subnormals,
        stats=count(placed, emitter.arena_bytes),
        partitions=partitions,
        data=tuple(map(describe, constants.positions)),
        initializers=tuple(starmap(generate_initializer, enumerate(constants.initializers))),
    )


def _initializer(program: Program, is_brief: bool, machine: Machine) -> Program:
    """It runs once, so it is never tuned, and a brief one with no reduction is not vectorized."""
    stages = [x for step in program.main.steps if isinstance(step, Kernel) for x in step.stages]
    if is_brief and not any(stage.reduce_axes for stage in stages):
        kernels = (Kernel((replace(x, knobs=Knobs(scalar=1)),)) for x in stages)
        return Program(program.params, Block(tuple(kernels), program.main.results))
    with choosing(lambda choice: None):
        return tiled(Program(program.params, tile_and_fuse(program.main, machine)), machine)


@compiling()
def place(graph: Graph, options: Options, machine: Machine | None = None) -> Bufferized:
    """The program as tiled kernels on buffers."""
    donations, machine = donations_of(graph, options.donate), machine or host_machine()
    main = simplify(graph, options, cpu=machine)
    main = reduce_strength(main, options.flushes_subnormals and machine.has_fma)
    program = to_steps(main, options.numerics, machine, donations)
    _snapshot("inlined", program)
    with TuningDatabase(CPU).applied():
        program = schedule(program, machine)
    return bufferize(program, donations)


def simplify(
    graph: Graph, options: Options, has_f64: bool = True, cpu: Machine | None = None
) -> Region:
    """The graph as the back end gets it."""
    main = graph.legalized or rewrite_and_legalize(graph, options, cpu)
    if any(isinstance(node, While) for node in main.all_nodes()):
        from tensorweld.rewrites.control.accumulation import accumulate_in_place

        main = accumulate_in_place(main, options.numerics)
    if any(isinstance(node, Scatter | SegmentIds) for node in main.all_nodes()):
        from tensorweld.fusion.segments import with_segmented_sums

        main = with_segmented_sums(main, options.numerics, cpu.thresholds if cpu else None)
    if cpu and options.numerics.reorders:
        main = with_partial_grams(main)
    safe = accumulate_safely(main, options.numerics, has_f64, cpu is not None)
    if not cpu or (mined := strip_mine(main, options.numerics)) == main:
        return safe
    before, after = ({t.size for x in y.all_nodes() for t in x.types} for y in (main, mined))
    pairs = min((size for size in before - after if size >= LARGE), default=LARGE)
    # An empty context, so that no dump, remark or tuning record sees the trial.
    is_needed = contextvars.Context().run(_stores_pairs, safe, pairs, options, cpu)
    return accumulate_safely(mined, options.numerics, has_f64, True) if is_needed else safe


def _stores_pairs(main: Region, pairs: int, options: Options, machine: Machine) -> bool:
    program = schedule(to_steps(main, options.numerics, machine, {}), machine)
    buffers = bufferize(program, {}).buffers
    return any(x.space is MemorySpace.ARENA and x.tensor.size >= pairs for x in buffers)


def rewrite_and_legalize(
    graph: Graph, options: Options, cpu: Machine | None = None, has_routines: bool = True
) -> Region:
    def optimize(graph: Graph) -> Graph:
        return optimize_graph(graph, options.numerics, options.patterns, options.exclude, True)

    if cpu and options.patterns is None:
        graph = replace(graph, main=_restructured(graph, options, cpu))
    optimized = optimize(graph)
    if any(isinstance(node, Invoke) for node in optimized.main.nodes):
        from tensorweld.fusion.call_sites import without_obstructing_calls

        main = without_obstructing_calls(
            optimized.main, lambda main: optimize(replace(graph, main=main)).main
        )
        optimized = replace(graph, main=main)
    snapshot_ir("rewritten", optimized)
    legal = legalize(optimized, options.numerics, has_routines)
    if legal.main != optimized.main:
        snapshot_ir("legalized", legal)
        snapshot_ir("rewritten again", optimized := optimize(legal))
    if cpu and options.patterns is None and any(map(_is_long_loop, optimized.main.all_nodes())):
        from tensorweld.fusion.speculation import speculate

        if (main := speculate(optimized.main, cpu)) != optimized.main:
            legal = legalize(optimize(replace(graph, main=main)), options.numerics, has_routines)
            snapshot_ir("speculated", optimized := legal)
    return optimized.main


def _is_long_loop(node: Node) -> bool:
    return isinstance(node, While) and (loop_info(node).trip_count or 0) >= SPECULATED_TRIPS


def _restructured(graph: Graph, options: Options, cpu: Machine) -> Region:
    main = graph.main
    if any(isinstance(x, While) for x in main.all_nodes()):
        from tensorweld.fusion.interchange import interchange

        main = interchange(main, donations_of(graph, options.donate))
    if len(main.nodes) > 3 * cpu.thresholds.outlined_ops and _repeats_reductions(main):
        from tensorweld.fusion.outlining import outline

        # Reports and checks name each layer's own ops, and the tuner counts each layer's kernels.
        is_observed = active_remarks.get() or options.checks_memory or options.tuning
        main = outline(main, cpu, shares_bodies=not is_observed)
    return main


def _repeats_reductions(main: Region) -> bool:
    """If not, it is elementwise code, which any boundary would keep from fusing."""
    found = [x.signature for x in main.nodes if isinstance(x, ReducingOp | QuantizedDot)]
    return len(set(found)) < len(found)


def schedule(program: Program, machine: Machine) -> Program:
    """From kernels of one stage each to fused and tiled ones."""

    def packed(block: Block) -> Block:
        block = hoist_constants(block.transform(readers_first)).transform(bound_loops)
        return hoist_constants(pack_operands(block, machine))

    def fused(block: Block) -> Block:
        block = tile_and_fuse(block, machine).transform(fuse_siblings, machine)
        return block.transform(pad_rows, machine)

    _snapshot("packed", program := in_each_function(program, packed))
    _snapshot("fused", program := in_each_function(program, fused))
    snapshot_ir("tiled", program := tiled(program, machine))
    return program


def tiled(program: Program, machine: Machine) -> Program:
    """Functions are inlined here, after the last pass that is costly for each op."""

    def tile(block: Block) -> Block:
        return block.transform(tile_kernels, machine).transform(fuse_into_tiles, machine)

    return inline_functions(in_each_function(program, tile))


def _snapshot(name: str, program: Program) -> None:
    if is_bisecting():
        snapshot_ir(name, inline_functions(program))


def native_program(
    program: Program,
    donations: Donations,
    machine: Machine,
    options: Options,
    emit: type[ProgramEmitter] = ProgramEmitter,
) -> NativeProgram:
    """For tiled kernels that stand for no graph."""
    placed = bufferize(program, donations)
    emitter = emit(placed, assign_offsets(placed.buffers), machine)
    return _generate(emitter, *program.types, options)


def check_memory(
    buffers: Sequence[Buffer], arena_bytes: int, device: tuple[int, str] | None = None
) -> None:
    """`device` has the bytes of a GPU's memory, and whose they are."""
    needed = arena_bytes + sum(buffer.nbytes for buffer in buffers if buffer.is_argument)
    limit, owner = device or min(
        (memory_bytes(), "this machine's"), (address_space_bytes(), "this process's")
    )
    if needed > limit:
        largest = max(buffers, key=lambda buffer: buffer.nbytes).tensor
        raise LimitError(
            f"the program needs {needed / 2**30:.1f} GiB of memory, past {owner} limit of "
            f"{limit / 2**30:.1f} GiB; its largest tensor is {largest.dtype}"
            f"{list(largest.shape)} ({largest.nbytes / 2**30:.1f} GiB), from {largest.location}"
        )
