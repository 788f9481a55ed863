"""twingpt's decoder in JAX, with Flax NNX."""

from jax_gpt.model import GPT

__all__ = ["GPT"]
