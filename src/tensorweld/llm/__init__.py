"""Generate text with a quantized language model. It needs the extra `llm`."""

from tensorweld.llm.loading import load
from tensorweld.llm.model import Generation, Model

__all__ = ["Generation", "Model", "load"]
