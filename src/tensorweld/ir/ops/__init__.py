"""The ops of the graph, one family a file. They mean what they mean in StableHLO.

This package exports whatever its files define, so a new op or builder is written in one place.
"""

# ruff: noqa: F401, F403
# mypy: implicit-reexport

from tensorweld.ir.external import ForeignFunction, HostFunction
from tensorweld.ir.ops.build import *
from tensorweld.ir.ops.build_loops import *
from tensorweld.ir.ops.build_reductions import *
from tensorweld.ir.ops.calls import *
from tensorweld.ir.ops.checks import *
from tensorweld.ir.ops.composites import *
from tensorweld.ir.ops.constants import *
from tensorweld.ir.ops.contractions import *
from tensorweld.ir.ops.control import *
from tensorweld.ir.ops.dynamic import *
from tensorweld.ir.ops.elementwise import *
from tensorweld.ir.ops.factorizations import *
from tensorweld.ir.ops.fourier import *
from tensorweld.ir.ops.functions import *
from tensorweld.ir.ops.gram import *
from tensorweld.ir.ops.indexing import *
from tensorweld.ir.ops.intrinsics import *
from tensorweld.ir.ops.linalg import *
from tensorweld.ir.ops.opaque import *
from tensorweld.ir.ops.quantized import *
from tensorweld.ir.ops.random import *
from tensorweld.ir.ops.reductions import *
from tensorweld.ir.ops.segments import *
from tensorweld.ir.ops.shape import *
from tensorweld.ir.ops.sorting import *
