"""Compiles PyTorch functions. Importing it skips the test module where PyTorch is missing."""

import pytest

torch = pytest.importorskip("torch", reason="it needs the `torch` extra")

from tensorweld.torch import backend  # noqa: E402


def compiled(function, dynamic=False, **options):
    torch._dynamo.reset()
    return torch.compile(
        function, backend=backend, fullgraph=True, dynamic=dynamic, options=options
    )


def assert_close(found, wanted):
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=2e-5)


def with_gradients(function, inputs, parameters=()):
    """The results, and the gradients of the sum of their sines."""
    results = torch.utils._pytree.tree_leaves(function(*inputs))
    leaves = [x for x in (*inputs, *parameters) if getattr(x, "requires_grad", False)]
    return results, torch.autograd.grad(sum(x.sin().sum() for x in results), leaves)
