"""`torch.export`'s programs as modules."""

import numpy as np
import pytest

import tensorweld as tw
from support.pytorch import assert_close, torch

nn = torch.nn


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 2)
        self.register_buffer("total", torch.zeros(2))

    def forward(self, x, y, power):
        z = self.linear(x + y) ** power
        self.total += z.sum(0)
        return {"z": z}


def test_a_static_program_prints_as_stablehlo_and_keeps_its_weights():
    model, x = nn.Sequential(nn.Linear(3, 4), nn.Softmax(-1)), torch.randn(2, 3)
    module, wanted = tw.parse(torch.export.export(model, (x,))), model(x)
    model[0].reset_parameters()
    for each in module, tw.parse(str(module)):
        assert_close(torch.from_numpy(tw.compile(each)(x)[0]), wanted)


def test_dynamic_sizes_are_checked_and_mutated_buffers_are_passed():
    model, rows = Counter(), torch.export.Dim("rows", max=9)
    shapes, examples = ({0: rows}, {0: rows}, None), (torch.ones(4, 3), torch.ones(4, 3), 2)
    run = tw.compile(tw.parse(torch.export.export(model, examples, dynamic_shapes=shapes)))
    total = np.zeros(2, np.float32)
    for count in 1, 3, 9:
        x = torch.randn(count, 3)
        z, total = run(x, x, total)
        assert_close([*map(torch.from_numpy, (z, total))], [model(x, x, 2)["z"], model.total])
    with pytest.raises(tw.ArgumentError, match="must be from 0 to 9, not 10"):
        run(torch.ones(10, 3), torch.ones(10, 3), total)
    with pytest.raises(tw.ArgumentError, match=r"axis 0 of argument 1 \(y\).* must be 4, not 1"):
        run(torch.ones(4, 3), torch.ones(1, 3), total)


def test_a_saved_file_is_never_unpickled(tmp_path):
    torch.save(nn.Linear(1, 1), tmp_path / "model.pt")
    with pytest.raises(tw.UnsupportedError, match=r"model.pt.*torch.export.load"):
        tw.load(tmp_path / "model.pt")
