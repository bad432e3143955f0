"""Device programs on disk, so that a hit needs no stage of the compiler."""

from __future__ import annotations

from dataclasses import replace

from tensorweld.compiler.cache import tune_once
from tensorweld.compiler.options import Options
from tensorweld.ir.collector import collector_paused
from tensorweld.ir.digest import digest
from tensorweld.ir.module import Graph
from tensorweld.runtime.cache import ObjectCache
from tensorweld.runtime.gpu.abi import DeviceProgram, DeviceProperties
from tensorweld.tuning.verdicts import Verdicts


def compile_for_device(graph: Graph, options: Options, device: DeviceProperties) -> DeviceProgram:
    from tensorweld.compiler import gpu_pipeline

    verdicts = Verdicts(repr(device))
    if options.tuning:
        source = digest(graph, ObjectCache.default().shard_bytes)
        key = source and f"{source} {options}"
        tune_once(lambda: graph, options, device.dialect, verdicts, key)
    with collector_paused(), verdicts.in_force():
        program = gpu_pipeline.lower(graph, options, device)
    # Kernels hold a complex number as a pair of floats, which has the same bytes.
    return replace(program, result_types=graph.main.result_types)
