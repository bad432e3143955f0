"""The ops of the graph, one family a file. They mean what they mean in StableHLO."""

# ruff: noqa: F401
# mypy: implicit-reexport

from tensorweld.ir.external import ForeignFunction, HostFunction
from tensorweld.ir.ops.build import (
    bitcast,
    broadcast,
    broadcast_leading,
    complex_parts,
    concat,
    conjugate,
    convert,
    diagonal,
    dynamic_index,
    dynamic_update_index,
    index_dtype,
    iota,
    linear_indices,
    matrix_transpose,
    pad,
    pad_axis,
    reshape,
    slice_axis,
    slice_box,
    transpose,
    where,
)
from tensorweld.ir.ops.build_loops import fori_loop, map_loop
from tensorweld.ir.ops.build_reductions import (
    arg_extreme,
    arg_reducer,
    broadcast_over,
    cumulative,
    keep_dims,
    log_sum_exp,
    mean,
    pick_extreme,
    reduce,
    reduce_window,
    scatter_mask,
)
from tensorweld.ir.ops.calls import AfterAll, CustomCall, ForeignCall, HostCall
from tensorweld.ir.ops.checks import Check
from tensorweld.ir.ops.composites import Decomposable, Prefix, QuantizedDot
from tensorweld.ir.ops.constants import (
    Constant,
    Iota,
    Literal,
    Splat,
    Undefined,
    Weight,
    constant,
    full,
    scalar,
    splat,
    weight,
)
from tensorweld.ir.ops.contractions import ConvDims, Convolution, Dot, DotDims
from tensorweld.ir.ops.control import Barrier, Case, While
from tensorweld.ir.ops.elementwise import (
    Abs,
    Add,
    And,
    Binary,
    Bitcast,
    Ceil,
    Clamp,
    Compare,
    Complex,
    Convert,
    CountLeadingZeros,
    Div,
    Elementwise,
    Floor,
    Fma,
    Imag,
    IsFinite,
    Max,
    Min,
    Mul,
    Neg,
    Not,
    Or,
    Popcount,
    Real,
    ReducePrecision,
    Rem,
    RoundAway,
    RoundEven,
    Select,
    ShiftLeft,
    ShiftRightArithmetic,
    ShiftRightLogical,
    Sign,
    Sub,
    Unary,
    Xor,
)
from tensorweld.ir.ops.fourier import FftColumns
from tensorweld.ir.ops.functions import (
    Atan2,
    Cbrt,
    Cos,
    Digamma,
    Erf,
    Exp,
    Exp2,
    Expm1,
    Function,
    Lgamma,
    Log,
    Log1p,
    Log2,
    Logistic,
    Pow,
    Rsqrt,
    Sin,
    Sqrt,
    Tan,
    Tanh,
)
from tensorweld.ir.ops.indexing import (
    DynamicSlice,
    DynamicUpdateSlice,
    Gather,
    IndexingDims,
    Scatter,
)
from tensorweld.ir.ops.intrinsics import Lookup, SlowPath
from tensorweld.ir.ops.linalg import Cholesky, Fft, TriangularSolve
from tensorweld.ir.ops.opaque import Composite, Opaque
from tensorweld.ir.ops.quantized import BlockProduct, ByteDot
from tensorweld.ir.ops.random import Rng, RngBitGenerator, Seed
from tensorweld.ir.ops.reductions import (
    Combining,
    Reduce,
    ReduceWindow,
    SelectAndScatter,
    Sort,
    TopK,
    WindowAxis,
    WithBody,
    combiner,
    monoids_of,
)
from tensorweld.ir.ops.shape import (
    Broadcast,
    Concat,
    Pad,
    Repack,
    Reshape,
    Reverse,
    SetDimensionSize,
    Slice,
    Transpose,
    View,
    other_axes,
)
from tensorweld.ir.ops.sorting import SortKeys
