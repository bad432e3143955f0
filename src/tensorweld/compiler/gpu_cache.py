"""Device programs on disk, so that a hit needs no stage of the compiler."""

from __future__ import annotations

from dataclasses import replace

from tensorweld.compiler.options import Options
from tensorweld.ir.collector import collector_paused
from tensorweld.ir.module import Graph
from tensorweld.runtime.gpu.abi import DeviceProgram, DeviceProperties


@collector_paused()
def compile_for_device(graph: Graph, options: Options, device: DeviceProperties) -> DeviceProgram:
    from tensorweld.compiler import gpu_pipeline

    # Kernels hold a complex number as a pair of floats, which has the same bytes.
    return replace(gpu_pipeline.lower(graph, options, device), result_types=graph.main.result_types)
