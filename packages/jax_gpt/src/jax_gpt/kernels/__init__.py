"""Faster forms of the model's operations, which the backend puts in from outside.

Their backward passes are written by hand, which forward-mode differentiation cannot follow. So
they stand only in the backend's own copy of the model, and `Model.native` stays plain Flax.
Each replaces only what is still stock, and a stand-alone model gets none.
"""

import jax.numpy as jnp
from flax import nnx

from jax_gpt.attention import Attention, attend, attend_with_cudnn, project
from jax_gpt.kernels import matmul, norm
from jax_gpt.kernels.attention import attend_in_blocks
from jax_gpt.model import GPT


def install(model: GPT, fused_qkv: bool, on_cpu: bool) -> None:
    for _, module in nnx.iter_modules(model):
        if isinstance(module, nnx.Linear) and matmul.is_plain(module):
            module.dot_general = matmul.linear
            if on_cpu and module.bias is not None and module.dtype in (jnp.bfloat16, jnp.float16):
                object.__setattr__(module, "__class__", matmul.Linear)
        if on_cpu and (kind := type(module)) in (nnx.LayerNorm, nnx.RMSNorm):
            object.__setattr__(module, "__class__", norm.FASTER.get(kind.__call__, kind))
        if isinstance(module, Attention):
            if module.attend is attend and module.mask is None:
                module.attend = attend_in_blocks
            if module.attend in (attend_in_blocks, attend_with_cudnn):
                module.attend_in_window = module.attend
            if fused_qkv and module.project is project and _alike(module):
                module.project = matmul.project_together


def _alike(attention: Attention) -> bool:
    """Whether the three projections are still stock layers that one product can stand for."""
    linears = attention.query, attention.key, attention.value
    if not all(map(matmul.is_plain, linears)) or linears[0].dtype is None:
        return False
    return len({(linear.use_bias, linear.dtype) for linear in linears}) == 1
