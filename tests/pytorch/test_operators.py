"""A fixed sample of PyTorch's `op_db`, with an operator or two for each family of importers."""

import pytest

from support.pytorch import torch

pytest.importorskip("expecttest", reason="PyTorch's `op_db` imports it")

from conformance import torch_ops

FORWARD = """
    div.floor_rounding pow logaddexp erfinv special.i1 special.zeta
    arange as_strided diagonal_scatter unfold
    slice_scatter var_mean cummax argmin sort topk nanmedian searchsorted __getitem__ index_put
    scatter_reduce.mean nonzero addbmm einsum fft.irfft2 linalg.solve linalg.svd matrix_exp
    nn.functional.adaptive_max_pool2d nn.functional.interpolate.bicubic multinomial
"""
WITH_GRADIENTS = """
    nn.functional.conv_transpose2d nn.functional.embedding_bag nn.functional.cross_entropy
    nn.functional.max_pool3d nn.functional.pad.replicate
"""
OPERATORS = torch_ops.operators(torch.float32)


@pytest.mark.parametrize("name", [*FORWARD.split(), *WITH_GRADIENTS.split()])
def test_an_operator_agrees_with_eager_mode(name):
    gradients = name in WITH_GRADIENTS.split()
    assert torch_ops.check(OPERATORS[name], 2, gradients=gradients) == ("right", "")


def test_a_wrong_importer_is_found(monkeypatch):
    from tensorweld.frontends.torch.table import HANDLERS

    monkeypatch.setitem(HANDLERS, "sin", HANDLERS["tan"])
    assert torch_ops.check(OPERATORS["sin"], 1)[0] == "wrong"
