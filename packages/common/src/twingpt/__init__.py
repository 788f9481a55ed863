"""GPT-2 and Llama-style language models in PyTorch and JAX, on one harness."""

from twingpt.errors import UserError
from twingpt.version import __version__

__all__ = ["UserError", "__version__"]
