"""From Dynamo's graph, through AOTAutograd, to a native forward and a native backward."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch._functorch.aot_autograd import aot_module_simplified
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import CheckpointPolicy

from tensorweld.compiler.options import Options
from tensorweld.errors import ArgumentError
from tensorweld.frontends.torch import composites
from tensorweld.frontends.torch.decompositions import decompositions
from tensorweld.frontends.torch.importer import check_supported
from tensorweld.frontends.torch.ops.random import is_random
from tensorweld.ir.gc import gc_paused
from tensorweld.torch import capturing, floats
from tensorweld.torch.compiled import CompiledGraph

_OPTIONS = "numerics", "patterns", "exclude", "threads", "tune", "checked", "target", "freeze"


def backend(
    module: Any,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """`options` are `freeze`, and those of `tensorweld.compile`. Autotuning modes set `tune`."""
    settings = {"tune": "max-autotune" in (mode or ""), **(options or {})}
    if unknown := [name for name in settings if name not in _OPTIONS]:
        raise ArgumentError(f"there is no option {unknown[0]!r}, only {', '.join(_OPTIONS)}")
    Options.checked(
        settings.get("numerics", "default"), settings.get("patterns"), settings.get("exclude", ())
    )
    freezes = settings.pop("freeze", True)
    if any(isinstance(x, list | tuple | dict) for x in example_inputs):  # as compiled autograd has
        inner = functools.partial(backend, mode=mode, options=options)
        flattened: Callable[..., Any] = torch._dynamo.utils.flatten_graph_inputs(
            module, example_inputs, inner
        )
        return flattened

    _decompose_before_autograd(module)

    def compile_graph(graph: Any, _: Any, is_inference: bool = False) -> Any:
        is_frozen = is_inference and freezes
        stable = (
            torch._guards.TracingContext.get().fw_metadata.static_input_indices if is_frozen else ()
        )
        return _boxed(functools.partial(CompiledGraph(graph, settings, stable).call))

    def compile_backward(graph: Any, inputs: Any) -> Any:
        """It is compiled and run outside of any frame that Dynamo has been told to skip."""
        return _boxed(torch._dynamo.disable(compile_graph(graph, inputs)))

    with gc_paused(), _without_vendor_kernels(example_inputs):
        compiled: Callable[..., Any] = aot_module_simplified(
            module,
            example_inputs,
            fw_compiler=compile_graph,
            bw_compiler=torch._dynamo.disable(compile_backward),
            inference_compiler=functools.partial(compile_graph, is_inference=True),
            partition_fn=_partition,
            decompositions=decompositions() | floats.DECOMPOSITIONS,
            keep_inference_input_mutations=True,
        )
    return compiled


def _decompose_before_autograd(module: Any) -> None:
    """`grid_sample` has a decomposition, but its gradient has none."""
    for inner in (x for x in module.modules() if isinstance(x, torch.fx.GraphModule)):
        nodes = inner.graph.find_nodes(op="call_function", target=torch.nn.functional.grid_sample)
        for node in nodes:
            node.target = composites.grid_sample
        if nodes:
            inner.recompile()


def _boxed(function: Any) -> Any:
    """Has AOTAutograd pass the arguments as one list."""
    function._boxed_call = True
    return function


@contextlib.contextmanager
def _without_vendor_kernels(inputs: Sequence[Any]) -> Iterator[None]:
    """On a GPU, PyTorch would trace attention and batch norms to cuDNN's ops and the like."""
    with contextlib.ExitStack() as stack:
        if any(isinstance(x, torch.Tensor) and x.is_cuda for x in inputs):
            stack.enter_context(sdpa_kernel(SDPBackend.MATH))
            stack.callback(torch._C._set_cudnn_enabled, torch._C._get_cudnn_enabled())
            torch._C._set_cudnn_enabled(False)
        yield


def _partition(joint: Any, inputs: Any, **options: Any) -> Any:
    """The backward pass is compiled when it first runs, but what it lacks is refused now."""
    joint.graph.eliminate_dead_code()
    check_supported(joint, joint.graph.nodes)
    _recompute_index_patterns(joint.graph)
    with torch._functorch.config.patch(cse=False):  # It would merge two draws of `randn_like`.
        forward, backward = min_cut_rematerialization_partition(joint, inputs, **options)
    for node in backward.graph.nodes:
        if str(node.target) == "run_with_rng_state":  # The partitioner gives it no example.
            examples = torch.fx.map_arg((node.args[2:], node.kwargs), lambda x: x.meta["val"])
            with torch._guards.TracingContext.get().fake_mode:
                node.meta["val"] = node.args[1](*examples[0], **examples[1])
    return forward, backward


def _recompute_index_patterns(graph: Any) -> None:
    """Saved, the indices of an upsampling would be data, and its gradient a scatter."""
    fixed = set[Any]()
    for node in graph.nodes:
        is_plain = node.op == "call_function" and not is_random(node.target)
        if is_plain and fixed.issuperset(node.all_input_nodes):
            fixed.add(node)
    indexing = graph.find_nodes(op="call_function", target=torch.ops.aten._unsafe_index.Tensor)
    pending = {x for node in indexing for x in node.args[1] if x in fixed}
    while pending:
        (node := pending.pop()).meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
        pending.update(node.all_input_nodes)


capturing.install(backend)
