"""The weights of the CPU cost model. They were fitted on Zen 5 and Ice Lake.

A cycle is the time of one vector addition. Work is a count of scalar operations.
"""

from typing import NamedTuple

# Inlining, in cycles for each vector of elements.
STORE_IN_L2, STORE_IN_L3, STORE_IN_MEMORY = 3, 5, 30  # a temporary's store and its cache misses
CHEAP = 8  # a shared value that costs more is expected to be stored
MASK_LOAD = 4  # loading booleans and widening them to a mask
ELEMENT_GATHER = 8  # a gather of single elements has a load for each lane
IN_GATHER, IN_SCATTER = 4, 2  # factors on what is inlined there, and so loses its dense vectors
LONG_ROW = 64  # elements that take as long to rewrite as a branch does to mispredict

# The choice of a vector axis, in cycles.
GATHERED_LANE = 1.5  # for each lane whose address must be computed and extracted
STRIDED_LANE = 1.2  # for each lane at a fixed stride: a load and an insert
SHUFFLED_LOAD = 2  # for each register that a short stride spans: a load and a shuffle
TRANSPOSE_ROUND = 1.5  # for each halving in a transpose in registers
INDEX_DIVISION = 3  # by a constant: a multiplication, a shift and a correction
LATENCY = 3  # of a scalar accumulator, which nothing hides
RAGGED_TAIL = 0.25  # of one iteration, for a last vector that is not a power of two wide
OPERAND_REUSE = 0.2  # the share of a contraction's loads that a register tile leaves
PACKING_SETUP = 20  # for one more loop nest
PACKED_USES = 16  # runs over which the packing of a loop-invariant operand is amortized
BLOCK_REUSE, SHORT_BLOCK_REUSE = 5, 20  # factors on `panel_reuse`, for wide and for narrow matrices
PACKING_GAIN = 0.9  # the ratio of cycles to beat, as the estimate omits the copy itself

# Register tiles, in multiply-adds for each reduction step.
IN_FLIGHT = 8  # the least: two units, each with a latency of four cycles
OVERLAPPED_STEPS = 16  # a shorter sum hides some of that behind the next tile
PEELED_VECTOR = 1.5  # a factor, where a remainder would keep a vector result from fusing
LOAD_PORT = 1.15  # a load, where loads are the limit: prefetches and misses use their ports too
BROADCAST_LOAD = 0.35  # a row's scalar competes with the multiply-adds for issue slots
PANEL_LOAD, MEMORY_LOAD = 4, 3  # factors on that, for a vector from L2 and a scalar from memory
SCALAR_STORES, MIXED_STORES = 32, 16  # steps, to transpose results one by one or in uneven blocks
SET_CONFLICTS = 1.25  # a factor, where the rows evict each other from L1
CODE_SIZE = 0.08  # a share for each shape of tile, which is more code to compile

# Winograd's convolution, in multiply-adds of a contraction.
WINOGRAD_TRANSFORM = 14  # for each element of a transformed tile
WINOGRAD_WEIGHT = 8  # for each weight that comes from memory
WINOGRAD_GAIN = 0.85  # the ratio to beat, as there is more code to compile

# Recurrences.
SPECULATED_TRIPS = 1 << 14  # with fewer, a lane's chunk is too short for two runs to merge in it
TRANSPOSED_BYTE, TRANSPOSED_FAR_BYTE = 0.18, 1  # cycles, into lanes or back: in L3, and beyond it

# Tiles and threads.
BARRIER_CYCLES = 3_000  # to start the threads on a kernel and wait for the last
MANY_TASKS = 256  # for a large kernel: several for each of 64 threads
LARGE_TASK = 8  # times `task_cycles`, for a task whose start costs nothing even on two threads
TASK_RANGES = 8  # times in a kernel that a thread takes new tasks, with nothing in its scratch
MINOR = 8  # what takes this many times fewer cycles or bytes than its kernel has no say
TILE_WORK = 1 << 17  # in a loop, where threads stay awake, fusion keeps a tile for this much
SERIAL_WORK, TILE_GROWTH = 1 << 21, 1 / 3  # outside loops, (work / this) ** growth tiles
LARGE_TILE_WORK = 1 << 24  # and up to `MANY_TASKS`, one for this much
FEW_OUTPUTS = 16  # a contraction's sum is this many times as long, if only its parts make tasks
AXIS_VALUE = 4  # the ratio of bytes above which fusing one tensor must not cost another an axis
DYNAMIC_SLACK = 8  # a count that may be as low as 0 is expected to be 1/8 of its greatest


class Thresholds(NamedTuple):
    """The sizes from which a transformation pays. Lower ones let small programs reach each."""

    task_cycles: int = 8_000  # in a task, to amortize handing it to a thread
    tiny_points: int = 64  # a stage with no more is unrolled, and its tensors stay in registers
    partial_length: int = 16  # summands in a partial result, to amortize its store and load
    sum_block: int = 256  # f32 summands for one accumulator, before rounding errors add up
    panel_reuse: int = 12  # reads of each element, to amortize packing it in every call
    microkernel_steps: int = 96  # in a reduction, to amortize a call and its accumulators' stores
    fused_epilogue: float = 20  # the most cycles of a stage that joins a contraction's own loop
    epilogue_cycles: int = 160  # above this, code size matters more than spilling accumulators
    group_updates: int = 1 << 14  # updates in a privatized scatter's group, to be worth a task
    element_updates: int = 2  # and for each element, to amortize merging the private copies
    segment_entries: int = 1 << 11  # elements of a scatter's updates, to be worth a segmented sum
    outlined_ops: int = 150  # that a function spares the passes, to repay finding and inlining it
    function_ops: int = 24  # in an outlined function
    boundary_share: float = 0.01  # of its work, for storing what crosses its boundary
