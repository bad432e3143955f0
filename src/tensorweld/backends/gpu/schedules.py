"""For each kind of stage: the algorithms that can run it, the default, and what else to try."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Container, Iterable, Iterator

from tensorweld.backends.gpu.access import (
    broadcast_axis,
    fastest_last,
    main_access,
    matmul_axes,
    reduction_order,
    summand_stride,
)
from tensorweld.backends.gpu.accumulators import cross_lane_bytes
from tensorweld.backends.gpu.code import VECTOR
from tensorweld.backends.gpu.dialects import wave_of
from tensorweld.backends.gpu.grid import Algorithm, Plan, ceil_div, power_above, power_below
from tensorweld.backends.gpu.matmul import local_bytes_per_k, tile_shape
from tensorweld.backends.gpu.transposes import tile_bytes, transposed_axes
from tensorweld.cached import cached_property
from tensorweld.ir.index import Axis, Index, volume
from tensorweld.ir.kernel import Stage
from tensorweld.ir.scalars import Tensor
from tensorweld.ir.steps import Kernel
from tensorweld.runtime.gpu.abi import DeviceProperties
from tensorweld.schedule.choices import Choice, Schedule, choose

_THREADS = 256
_WORKGROUP_SIZES = 64, 128, 256, 512
_DEFAULT_WAVE = 32
_THREADS_FOR_A_UNIT = 1024
"""The occupancy at which one compute unit hides memory latency."""
_LOCAL_BYTES = 40 << 10
_LINE_BYTES = 128
_LIGHT_NODES = 48
_FEW_SUMMANDS = 8
_SUMMANDS_FOR_A_LANE = 64
_LEAST_IN_A_PART = 4
_LEAST_DEPTH_OF_A_PART = 256
_MOST_PARTS = 512
_BROADCAST_TILE = 8
_SCANNED_BY_A_LANE = 4
_LEAST_PRODUCT = 16
_DEPTH, _SMALL_TILES_DEPTH = 16, 64
"""Few threads cannot hide the latency of each step of K, so they take longer steps."""
_TILES = (8, 8, 256), (8, 4, 256), (4, 4, 256), (4, 4, 64), (2, 2, 256), (2, 2, 64), (1, 1, 64)
"""The rows and the columns that a thread takes, and the threads; from large to small."""


def default_threads(device: DeviceProperties, most: float = _THREADS) -> int:
    return power_below(min(most, device.max_workgroup, device.max_workgroup_extents[0]))


def local_budget(device: DeviceProperties) -> int:
    """A workgroup's budget. The rest is left for rounding, and for the driver's own use."""
    return min(device.local_bytes * 7 // 8, _LOCAL_BYTES)


def threads_to_fill(device: DeviceProperties) -> int:
    """How many threads fill the device."""
    return device.compute_units * (_THREADS if device.is_cpu else _THREADS_FOR_A_UNIT)


def wave_or_default(device: DeviceProperties) -> int:
    return default_threads(device, wave_of(device) or _DEFAULT_WAVE)


def threads_for(points: float, device: DeviceProperties) -> int:
    return default_threads(device, min(max(power_above(points), wave_or_default(device)), _THREADS))


def workgroup_sizes(device: DeviceProperties) -> list[int]:
    return list(dict.fromkeys(default_threads(device, n) for n in _WORKGROUP_SIZES))


def choose_plan(
    kind: str,
    kernel: Kernel,
    default: Plan,
    candidates: Callable[[], Iterable[Plan]],
    default_for: Callable[[str], Plan],
) -> Plan:
    """The default, or the chooser's schedule.

    One without "threads" only forces an algorithm. `default_for` then gives the knobs that it
    leaves out, or another algorithm if that one cannot do the work.
    """

    def serialized(plan: Plan) -> Schedule:
        knobs = plan._replace(algorithm=str(plan.algorithm))._asdict().items()
        return {name: x for name, x in knobs if x != Plan._field_defaults.get(name)}

    default_schedule = serialized(default)
    chosen = choose(Choice(kind, kernel, default_schedule, lambda _: map(serialized, candidates())))
    if chosen is default_schedule:
        return default
    algorithm = Algorithm(str(chosen["algorithm"]))
    base = Plan(algorithm, 0) if "threads" in chosen else default_for(algorithm)
    return Plan._make({**base._asdict(), **chosen}.values()) if base[0] == algorithm else base


def _is_aligned(offset: Index, axis: Axis) -> bool:
    terms, constant = offset.parts
    others = [factor for term, factor in terms.items() if term is not axis]
    is_whole = all(n % VECTOR == 0 for n in (axis.extent, constant, *others))
    return is_whole and offset.stride(axis) == 1


class Maps:
    """A stage without reductions."""

    def __init__(self, stage: Stage, device: DeviceProperties) -> None:
        self._stage, self._device = stage, device
        self._points = stage.points

    def default_for(self, algorithm: str = Algorithm.MAP) -> Plan:
        found = algorithm == Algorithm.TRANSPOSE and transposed_axes(self._stage)
        transposes = found and tile_bytes(found[2]) <= local_budget(self._device)
        algorithm = Algorithm.TRANSPOSE if transposes else Algorithm.MAP
        return Plan(algorithm, threads_for(self._points, self._device))

    def default(self) -> Plan:
        plan = self.default_for(Algorithm.MAP if self._device.is_cpu else Algorithm.TRANSPOSE)
        is_large = self._points >= VECTOR * threads_to_fill(self._device)
        is_light = plan.algorithm == Algorithm.MAP and len(self._stage.nodes) <= _LIGHT_NODES
        return (is_large and is_light and not self._device.is_cpu and self._in_vectors()) or plan

    def _in_vectors(self) -> Plan | None:
        stage = self._stage
        tensor, offset = main_access(stage)
        axes = fastest_last(stage.axes, offset)
        if not axes or any(write.old for write in stage.writes) or tensor.dtype.itemsize > 4:
            return None
        plan = self.default_for()._replace(tile=VECTOR, axis=stage.axes.index(axes[-1]))
        return plan if _is_aligned(offset, axes[-1]) else None

    def candidates(self) -> Iterator[Plan]:
        plans = self.default_for(), self._in_vectors(), self.default_for(Algorithm.TRANSPOSE)
        for threads in workgroup_sizes(self._device) if self._points > _THREADS else ():
            yield from (plan._replace(threads=threads) for plan in plans if plan)


class Reductions:
    """A stage with reductions, alone in its launch."""

    def __init__(self, stage: Stage, device: DeviceProperties) -> None:
        self._stage, self._device = stage, device
        self._outputs, self._length = volume(stage.axes), stage.reduction_size
        self._step, self._dims = summand_stride(stage), matmul_axes(stage)
        self._may_share = all(reduction.neutral for reduction in stage.reductions)
        self._most = most_lanes(stage, device)

    @cached_property
    def _width(self) -> int:
        stage, (tensor, offset) = self._stage, main_access(self._stage)
        is_light = len(stage.summand_nodes) <= _LIGHT_NODES and tensor.dtype.itemsize <= 4
        is_aligned = is_light and _is_aligned(offset, reduction_order(stage)[-1])
        return VECTOR if is_aligned and not stage.is_scan and not self._device.is_cpu else 1

    @property
    def _block_lanes(self) -> int:
        return min(power_above(self._length / self._width), self._most)

    @cached_property
    def _lanes(self) -> int:
        """Enough to fill the device and, where summands are contiguous, to read whole lines."""
        lanes = threads_to_fill(self._device) / self._outputs
        if self._step and not self._device.is_cpu:
            in_a_line = _LINE_BYTES / (self._step * self._width)
            lanes = max(lanes, in_a_line, self._length / self._width / _SUMMANDS_FOR_A_LANE)
        return min(power_above(lanes), self._block_lanes)

    def _packed(self, algorithm: str, lanes: int) -> Plan:
        """The plan with enough teams to fill a workgroup."""
        threads = threads_for(self._outputs * lanes, self._device)
        threads = threads if lanes == 1 else max(min(threads, self._most), lanes)
        return Plan(algorithm, threads, lanes, width=self._width)

    def default_for(self, algorithm: str) -> Plan:
        """The algorithm with the knobs that suit this stage."""
        stage, lanes, width = self._stage, self._block_lanes, self._width
        is_scan = algorithm == Algorithm.SCAN
        if algorithm != Algorithm.TILED and (not self._may_share or is_scan != stage.is_scan):
            algorithm = Algorithm.LANE
        match algorithm:
            case Algorithm.WAVE:
                wave = min(wave_or_default(self._device), lanes)
                return self._packed(algorithm, min(max(self._lanes, 2), wave))
            case Algorithm.BLOCK:
                return self._block(is_strided=False)
            case Algorithm.BLOCK_STRIDED:
                return self._block(is_strided=True)
            case Algorithm.BLOCK_TILE if stage.axes:
                axis = broadcast_axis(stage)
                tile = 2 if axis is None else _even_tile(stage.axes[axis].extent)
                lanes = min(lanes, most_lanes(stage, self._device, tile))
                return Plan(algorithm, lanes, lanes, 0, tile, -1 if axis is None else axis, width)
            case Algorithm.BLOCK_BATCH:
                lanes = min(lanes, max(self._most // 2, 1))
                return Plan(algorithm, 2 * lanes, lanes, width=width)
            case Algorithm.SPLIT:
                plan = self._block(is_strided=not self._step)
                return plan._replace(algorithm=algorithm, parts=max(self._parts(plan), 2))
            case Algorithm.SCAN:
                plan = self._block(is_strided=not self._step)
                lanes = min(plan.lanes, power_above(self._length / _SCANNED_BY_A_LANE))
                plan = plan._replace(algorithm=algorithm, lanes=lanes, width=_SCANNED_BY_A_LANE)
                return plan._replace(parts=self._parts(plan))
            case Algorithm.TILED if self._dims:
                return self._default_tile()
        return self._packed(Algorithm.LANE, 1)

    def _block(self, is_strided: bool) -> Plan:
        if not is_strided:
            return Plan(Algorithm.BLOCK, self._block_lanes, self._block_lanes, width=self._width)
        teams = min(power_above(self._outputs), _DEFAULT_WAVE, max(self._most // 2, 1))
        lanes = min(self._most // teams, power_above(self._length))
        return Plan(Algorithm.BLOCK_STRIDED, teams * lanes, lanes, across=1)

    def _parts(self, plan: Plan) -> int:
        """More than one if the outputs alone leave most of the device idle."""
        wanted = threads_to_fill(self._device) / (self._outputs * plan.lanes)
        most = self._length / (plan.lanes * plan.width * _LEAST_IN_A_PART)
        return power_below(min(wanted, most, _MOST_PARTS))

    def default(self) -> Plan:
        stage = self._stage
        if self.is_product and (plan := self.default_for(Algorithm.TILED)).depth:
            return plan
        if not self._may_share or self._length <= _FEW_SUMMANDS:
            return self.default_for(Algorithm.LANE)
        if stage.is_scan:
            return self.default_for(Algorithm.SCAN if self._lanes > 1 else Algorithm.LANE)
        plan = self._block(is_strided=not self._step)
        if self._parts(plan) > 2:
            return self.default_for(Algorithm.SPLIT)
        if not self._step:
            return plan if self._lanes > 2 else self.default_for(Algorithm.LANE)
        if broadcast_axis(stage) is not None:
            tiled = self.default_for(Algorithm.BLOCK_TILE)
            return self._packed_tile(tiled, min(self._lanes * power_below(tiled.tile), tiled.lanes))
        if self._lanes > wave_or_default(self._device):
            return plan
        return self.default_for(Algorithm.WAVE if self._lanes > 1 else Algorithm.LANE)

    def _packed_tile(self, plan: Plan, lanes: int) -> Plan:
        return plan._replace(threads=most_lanes(self._stage, self._device, plan.tile), lanes=lanes)

    @property
    def _has_short_tile(self) -> bool:
        """Two outputs to a workgroup halve its fixed cost and double its pending loads."""
        underfills = self._length < default_threads(self._device) * self._width
        still_fills = self._outputs // 2 * self._block_lanes >= threads_to_fill(self._device)
        return broadcast_axis(self._stage) is None and underfills and still_fills

    def candidates(self) -> Iterator[Plan]:
        stage, sizes = self._stage, workgroup_sizes(self._device)
        if self._dims and min(map(volume, self._dims[1:])) >= _LEAST_PRODUCT // 4:
            yield from self._tiled_candidates()
        lane = self.default_for(Algorithm.LANE)
        if self._may_share:
            yield from self._scan_candidates() if stage.is_scan else self._shared_candidates()
        yield from (lane._replace(threads=threads) for threads in sizes)

    def _scan_candidates(self) -> Iterator[Plan]:
        plan = self.default_for(Algorithm.SCAN)
        for width, parts in itertools.product((4, 8, 2), {1, plan.parts}):
            yield plan._replace(width=width, parts=parts)

    def _shared_candidates(self) -> Iterator[Plan]:
        block, wave = self.default_for(Algorithm.BLOCK), wave_or_default(self._device)
        yield from (block, self.default_for(Algorithm.WAVE), self.default_for(Algorithm.LANE))
        if self._has_short_tile:
            yield from map(self.default_for, (Algorithm.BLOCK_TILE, Algorithm.BLOCK_BATCH))
        if broadcast_axis(self._stage) is not None:
            plan = self.default_for(Algorithm.BLOCK_TILE)
            for tile in (n for n in (2, 4, 8, 16) if n < 2 * self._stage.axes[plan.axis].extent):
                lanes = min(plan.lanes, most_lanes(self._stage, self._device, tile))
                yield plan._replace(tile=tile, threads=lanes, lanes=lanes)
                yield self._packed_tile(plan._replace(tile=tile), min(lanes, wave))
        if not self._step:
            yield self.default_for(Algorithm.BLOCK_STRIDED)
        split = self.default_for(Algorithm.SPLIT)
        for parts in (split.parts, split.parts * 4, split.parts // 4):
            if 1 < parts <= self._length // (split.lanes * split.width):
                yield split._replace(parts=parts)
        for lanes in (1 << n for n in range(1, block.lanes.bit_length())):
            algorithm = Algorithm.WAVE if lanes <= wave else Algorithm.BLOCK
            plan = self._packed(algorithm, lanes)
            yield plan if lanes <= wave else plan._replace(threads=lanes)
            if lanes <= wave < plan.threads // 2:
                yield plan._replace(threads=plan.threads // 2)
        yield block._replace(width=1)

    # Products

    @property
    def is_product(self) -> bool:
        """Whether operands are reused enough to be worth staging in local memory."""
        sizes = map(volume, (*self._dims[1:], self._stage.reduce_axes)) if self._dims else [0]
        return min(sizes) >= _LEAST_PRODUCT

    def _default_tile(self) -> Plan:
        """The largest that fits in a thread's registers and leaves a tile for each compute unit."""
        accs = sum(x.dtype.itemsize for r in self._stage.reductions for x in r.accumulators) / 4
        is_light = len(self._stage.summand_nodes) <= _LIGHT_NODES and not self._device.is_cpu
        # In a batch of small products, large tiles would leave most lanes of each wave idle.
        least = 1 if self._device.is_cpu else wave_or_default(self._device)
        for rows, tile, threads in _TILES:
            depth = _DEPTH if rows * tile > 4 or self._device.is_cpu else _SMALL_TILES_DEPTH
            plan = self._tiled(rows, tile, default_threads(self._device, threads), depth)
            fits = plan.depth and rows * tile * accs <= (64 if is_light else 32)
            if fits and plan.threads >= least and self._tiles(plan) >= self._device.compute_units:
                break
        return plan

    def _tiles(self, plan: Plan) -> int:
        assert self._dims
        dims = zip(map(volume, self._dims), (1, *tile_shape(plan)))
        return math.prod(itertools.starmap(ceil_div, dims))

    def _tiled(self, rows: int, tile: int, threads: int, depth: int) -> Plan:
        """Its depth is 0 if not even one step of K fits in local memory."""
        assert self._dims
        height, width = (power_above(volume(side)) for side in self._dims[1:])
        rows, tile = min(rows, height), min(tile, width)
        threads = min(threads, height // rows * (width // tile))
        lanes = max(power_above(math.sqrt(threads)), threads * rows // height)
        plan = Plan(Algorithm.TILED, threads, min(lanes, width // tile), tile=tile, rows=rows)
        nbytes = local_bytes_per_k(self._stage, self._dims, plan)
        room = local_budget(self._device) // max(nbytes, 1)
        depth = room and min(depth, power_below(room), power_above(self._length))
        idle = self._device.compute_units / self._tiles(plan)
        parts = min(idle, self._length / _LEAST_DEPTH_OF_A_PART)
        return plan._replace(depth=depth, parts=power_below(parts) if self._stage.reorders else 1)

    def _tiled_candidates(self) -> Iterator[Plan]:
        shapes = *_TILES, (8, 8, 64), (4, 8, 128), (8, 4, 128), (2, 4, 128)
        for depth, (rows, tile, threads) in itertools.product(
            (_DEPTH, 8, 32, _SMALL_TILES_DEPTH), shapes
        ):
            plan = self._tiled(rows, tile, default_threads(self._device, threads), depth)
            if plan.depth:
                yield plan


def _even_tile(extent: int) -> int:
    return ceil_div(extent, ceil_div(extent, _BROADCAST_TILE))


def most_lanes(stage: Stage, device: DeviceProperties, tile: int = 1) -> int:
    """How many threads can reduce across lanes within the budget of local memory."""
    room = local_budget(device) / (cross_lane_bytes(stage) * tile)
    return default_threads(device, min(room, _THREADS))


def within_workgroup(
    stage: Stage, outputs: int, threads: int, local: Container[Tensor], device: DeviceProperties
) -> Plan:
    """For a stage of a fused kernel, of which one workgroup has this many outputs."""
    if not stage.reductions:
        return Plan(Algorithm.MAP, threads)
    length, step = stage.reduction_size, summand_stride(stage, local)
    is_local = main_access(stage, local)[0] in local
    lanes = threads / outputs
    if step and wave_of(device) and not is_local and not stage.is_scan:
        lanes = max(lanes, min(_LINE_BYTES / step, length / 2))
    if device.is_cpu or length <= _FEW_SUMMANDS or not all(r.neutral for r in stage.reductions):
        lanes = 1
    lanes = min(power_below(lanes), power_below(length / 2), threads)
    across = int(not step and not is_local)
    if lanes == 1:
        return Plan(Algorithm.LANE, threads)
    if stage.is_scan:
        return Plan(Algorithm.SCAN, threads, lanes, across, width=_SCANNED_BY_A_LANE)
    algorithm = Algorithm.WAVE if lanes <= wave_or_default(device) else Algorithm.BLOCK
    return Plan(Algorithm.BLOCK_STRIDED if across else algorithm, threads, lanes, across)
