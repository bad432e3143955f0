"""Parameters as weights, which are prepacked once, for as long as nothing writes them.

A tensor's version counter misses writes through `.data`. So the write barrier is PyTorch's
copy-on-write storage: we hold a lazy clone, and whoever asks for the parameter's memory in order
to write it gets a copy. The address then differs, and our bytes stay as they were.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from tensorweld.frontends.declared import is_static
from tensorweld.frontends.torch.program import Port
from tensorweld.frontends.torch.tensors import borrowed
from tensorweld.ir import ops
from tensorweld.ir.node import Value

_OWN_USES = 2
"""Of a storage: by its one tensor, and by the Python object that is asking."""
_MOST_MOVES = 4
"""With no change. Each costs a copy and a comparison."""
_address = torch.Tensor.const_data_ptr


def _lazy_clone(tensor: Any) -> Any | None:
    """Unless something else may hold a pointer: a view, NumPy, DLPack, a file or a process."""
    storage = tensor.untyped_storage()
    if not storage.resizable() or storage.is_shared() or tensor.device.type != "cpu":
        return None
    if torch._C._storage_Use_Count(storage._cdata) > _OWN_USES:
        return None
    try:
        return tensor.detach()._lazy_clone()
    except RuntimeError:  # It has an allocator of its own.
        return None


def _bytes(tensor: Any, port: Port) -> Any:
    return tensor.detach().permute(port.order).reshape(-1).view(torch.uint8)


class Frozen:
    """Those of some inputs that can be frozen, by position."""

    def __init__(self, ports: Mapping[int, Port], inputs: Sequence[Any]) -> None:
        self.ports: dict[int, Port] = {}
        self.weights: dict[Port, Value] = {}
        self._snapshots: dict[int, Any] = {}
        for at, port in ports.items():
            tensor, type_ = inputs[at], port.type
            if not (port.order and is_static(type_) and type_.size) or type_.dtype.is_complex:
                continue
            is_dense = tensor.permute(port.order).is_contiguous() and not tensor.is_neg()
            if is_dense and (clone := _lazy_clone(tensor)) is not None:
                array = borrowed(clone.permute(port.order), type_.dtype.numpy)
                array.base.tensor = clone  # type: ignore[union-attr]
                self.ports[at], self._snapshots[at] = port, clone
                self.weights[port] = ops.Weight(port.node.name, ops.Literal(array))
        self._guards, self._moves = dict(self._snapshots), 0
        self._addresses = [*map(_address, self._guards.values())]

    def changed(self, inputs: Sequence[Any]) -> list[int]:
        """Memory may also have been asked for and left as it was. It is then watched again."""
        if [_address(inputs[at]) for at in self._guards] == self._addresses:
            return []
        changed, self._moves = [], self._moves + 1
        for at, port in self.ports.items():
            if _address(tensor := inputs[at]) != _address(self._guards[at]):
                is_same = torch.equal(_bytes(tensor, port), _bytes(self._snapshots[at], port))
                if (
                    is_same
                    and self._moves <= _MOST_MOVES
                    and (clone := _lazy_clone(tensor)) is not None
                ):
                    self._guards[at] = clone
                else:
                    changed.append(at)
        self._addresses = [*map(_address, self._guards.values())]
        return changed
