"""Device programs on disk, so that a hit runs no pass."""

from __future__ import annotations

from dataclasses import replace

from tensorweld.compiler.cache import ProgramFormat, compile_as
from tensorweld.compiler.options import Options
from tensorweld.ir.module import Graph
from tensorweld.runtime.gpu import serialization
from tensorweld.runtime.gpu.abi import DeviceProgram, DeviceProperties


def compile_for_device(graph: Graph, options: Options, device: DeviceProperties) -> DeviceProgram:
    def lower(graph: Graph, options: Options) -> DeviceProgram:
        from tensorweld.compiler import gpu_pipeline

        # Kernels hold a complex number as a pair of floats, which has the same bytes.
        program = gpu_pipeline.lower(graph, options, device)
        return replace(program, result_types=graph.main.result_types)

    fmt = ProgramFormat(
        device.dialect, repr(device), lower, serialization.to_bytes, serialization.from_bytes
    )
    return compile_as(fmt, graph, options)
