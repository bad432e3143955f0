"""Runs PyTorch's own operator samples, `op_db`, through `torch.compile`, beside eager mode.

    python tests/conformance/torch_ops.py [--samples 4] [--gradients] [--dynamic] [NAME ...]

An operator's samples are spread evenly over its list, and compiled as one graph with no graph
break. The exit status is 1 if any result is wrong, or any refusal is not a clear one.
"""

import argparse
import collections
import sys
import traceback
import warnings
from unittest import mock

import torch
from torch.testing._internal import common_methods_invocations as catalogue
from torch.utils import _pytree as pytree

import tensorweld as tw
from tensorweld.torch import backend

TOLERANCES = {torch.float64: 1e-9, torch.float16: 4e-3, torch.bfloat16: 3e-2}
TOLERANCE = 5e-5
"""Relative to each element, and a fifth of that relative to the largest."""
UNINITIALIZED = "empty", "new_empty", "resize_"
RANDOM = (
    "bernoulli", "cauchy", "exponential", "geometric", "log_normal", "multinomial", "normal",
    "rand", "uniform", "svd_lowrank", "pca_lowrank", "nn.functional.fractional_max_pool",
)  # fmt: skip
"""Of these, only shapes and types can be compared."""
UP_TO_SIGNS = "svd", "linalg.svd", "linalg.eigh"


def operators(dtype=torch.float32):
    return {op.full_name: op for op in catalogue.op_db if dtype in op.supported_dtypes("cpu")}


def _samples(op, dtype, count, gradients):
    torch.manual_seed(0)
    found = list(op.sample_inputs("cpu", dtype, requires_grad=gradients))
    count = min(count, len(found))
    return [found[(2 * at + 1) * len(found) // (2 * count)] for at in range(count)]


def _run(function, leaves, gradients):
    """The results, and the gradients of a weighted sum of them."""
    results = pytree.tree_leaves(function(*leaves))
    losses = [x for x in results if gradients and getattr(x, "requires_grad", False)]
    if not losses:
        return results
    generator = torch.Generator().manual_seed(1)
    weights = [torch.randn(x.shape, dtype=x.dtype, generator=generator) for x in losses]
    inputs = [x for x in leaves if x.requires_grad]
    return [*results, *torch.autograd.grad(losses, inputs, weights, materialize_grads=True)]


def _compare(name, found, wanted, is_random):
    if not isinstance(wanted, torch.Tensor):
        assert found == wanted or abs(found - wanted) <= TOLERANCE * abs(wanted), (found, wanted)
        return
    assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype), (found, wanted)
    if is_random or name.startswith(UNINITIALIZED):
        return
    if name in UP_TO_SIGNS:
        found, wanted = found.abs(), wanted.abs()
    tolerance = largest = 0
    if wanted.numel() and (wanted.is_floating_point() or wanted.is_complex()):
        tolerance = TOLERANCES.get(wanted.real.dtype, TOLERANCE)
        largest = max(float(wanted.detach().abs().nan_to_num(0, 0, 0).max()), 1)
    torch.testing.assert_close(
        found, wanted, rtol=tolerance, atol=tolerance * largest / 5, equal_nan=True
    )


def _is_traced(run, function, dynamic):
    """Whether PyTorch's own reference back end runs it."""
    torch._dynamo.reset()
    try:
        run(torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=dynamic))
    except Exception:
        return False
    return True


def check(op, count, dtype=torch.float32, gradients=False, dynamic=False, **options):
    """The outcome, and its cause: right, wrong, refused, crashed, or untraced by PyTorch itself."""
    samples = _samples(op, dtype, count, gradients and op.supports_autograd)
    leaves, tree = pytree.tree_flatten([(x.input, x.args, x.kwargs) for x in samples])
    places = [at for at, x in enumerate(leaves) if isinstance(x, torch.Tensor)]
    function = op.get_op()

    def run_all(*tensors):
        given = list(leaves)
        for at, tensor in zip(places, tensors):
            given[at] = tensor
        return [
            function(x, *args, **kwargs) for x, args, kwargs in pytree.tree_unflatten(given, tree)
        ]

    def run(function):
        memo = {}  # Some operators write their inputs.
        tensors = [leaves[at] if gradients else leaves[at].__deepcopy__(memo) for at in places]
        return _run(function, tensors, gradients)

    torch._dynamo.reset()
    with (
        warnings.catch_warnings(action="ignore"),
        mock.patch.object(catalogue, "wrapper_set_seed", lambda f, *xs, **named: f(*xs, **named)),
    ):
        try:
            wanted, again = run(run_all), run(run_all)
        except Exception as error:
            return "untraced", f"eager mode fails: {error}"
        try:
            settings = {
                "backend": backend,
                "fullgraph": True,
                "dynamic": dynamic,
                "options": options,
            }
            found = run(torch.compile(run_all, **settings))
        except Exception as error:
            cause = getattr(error, "inner_exception", error)
            frames = traceback.extract_tb(cause.__traceback__)
            if isinstance(cause, tw.UnsupportedError):
                return "refused", str(cause)
            is_ours = _is_traced(run, run_all, dynamic)
            place = " < ".join(f"{x.name}:{x.lineno}" for x in frames[:-4:-1])
            return "crashed" if is_ours else "untraced", f"{cause!r:.300} in {place}"
    try:
        assert len(found) == len(wanted)
        for ours, theirs, repeated in zip(found, wanted, again):
            differs = torch.is_tensor(theirs) and not torch.equal(
                theirs.detach().nan_to_num(), repeated.detach().nan_to_num()
            )
            is_random = op.full_name.startswith(RANDOM) or "dropout" in op.full_name or differs
            _compare(op.full_name, ours, theirs, is_random)
    except AssertionError as error:
        return "wrong", str(error)
    return "right", ""


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", help="by default, all")
    parser.add_argument("--samples", type=int, default=4, help="the most for one operator")
    parser.add_argument("--dtype", default="float32", type=lambda name: getattr(torch, name))
    parser.add_argument("--gradients", action="store_true")
    parser.add_argument("--dynamic", action="store_true")
    parser.add_argument("--target", default="cpu")
    settings = vars(parser.parse_args())
    known, count = operators(settings["dtype"]), settings.pop("samples")
    counts = collections.Counter()
    for name in settings.pop("names") or known:
        outcome, cause = check(known[name], count, **settings)
        counts[outcome] += 1
        print(name, outcome, " ".join(cause.split())[:400], flush=True)
    print(dict(counts), f"{counts['right'] / counts.total():.1%} accepted")
    return int(bool(counts["wrong"] or counts["crashed"]))


if __name__ == "__main__":
    sys.exit(main())
