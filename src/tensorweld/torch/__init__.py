"""The back end of `torch.compile`, which PyTorch finds by its entry point."""

from tensorweld.torch.backend import backend

__all__ = ["backend"]
