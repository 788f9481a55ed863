"""twingpt's decoder in PyTorch."""

from torch_gpt.model import GPT

__all__ = ["GPT"]
