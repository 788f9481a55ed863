"""The kernels with written backward passes agree with autodiff through JAX's own operations."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jax_gpt import kernels
from jax_gpt.attention import attend
from jax_gpt.kernels import matmul
from jax_gpt.kernels.attention import attend_in_blocks
from support import GPT2, placed, random_batch
from twingpt.backend.comparing import relative_error
from twingpt.config import OptimizerConfig


@pytest.mark.parametrize(
    ("dtype", "window", "limit"),
    [("float32", 0, 1e-5), ("bfloat16", 0, 2e-2), ("float32", 5, 1e-5), ("float32", 150, 1e-5)],
)
def test_attention_in_three_uneven_blocks_with_shared_keys(dtype, window, limit):
    rng = np.random.default_rng(0)
    q, k, v, d_output = (rng.normal(size=(2, 300, heads, 8)) for heads in (4, 2, 2, 4))

    def passes(function, dtype):
        def both(*arrays):
            output, backward = jax.vjp(function, *arrays[:3])
            return output, *backward(arrays[3])

        found = jax.jit(both)(*(array.astype(dtype) for array in (q, k, v, d_output)))
        return [np.asarray(array, "float32") for array in found]

    before = (window - 1, 0) if window else None
    theirs = partial(jax.nn.dot_product_attention, is_causal=True, local_window_size=before)
    expected = passes(theirs, "float32")
    for kernel in attend_in_blocks, attend:
        found = passes(partial(kernel, rate=0.0, key=None, window=window), dtype)
        assert max(map(relative_error, found, expected)) < limit


@pytest.mark.parametrize(
    ("dtype", "first"), [("float32", False), ("float32", True), ("bfloat16", False)]
)
@pytest.mark.parametrize("width", [3, 40])
def test_the_transposed_product_on_any_make_of_processor(dtype, first, width, monkeypatch):
    monkeypatch.setattr(matmul, "TRANSPOSE_FIRST", first)
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-9, 9, (2, 33, columns)) for columns in (width, 20))
    multiply = jax.jit(lambda a, b: matmul.wide_product(a, b, matmul.TRANSPOSED))
    np.testing.assert_array_equal(multiply(a.astype(dtype), b.astype(dtype)), a.mT @ b)


class Layers(nnx.Module):
    def __init__(self, layer):
        self.layer = layer


@pytest.mark.unchecked_shapes
@pytest.mark.parametrize(
    ("kind", "options", "limit"),
    [
        (nnx.LayerNorm, {"epsilon": 0.5}, 1e-5),
        (nnx.LayerNorm, {"use_bias": False}, 1e-5),
        (nnx.LayerNorm, {"reduction_axes": (1, 2)}, 1e-5),
        (nnx.RMSNorm, {"epsilon": 0.5}, 1e-5),
        (nnx.RMSNorm, {"use_scale": False}, 1e-5),
        (nnx.Linear, {"out_features": 12, "dtype": jnp.bfloat16}, 2e-2),
    ],
)
def test_a_cpus_layers_give_the_output_and_the_gradients_of_flaxs(kind, options, limit):
    rng = np.random.default_rng(0)
    graph, state = nnx.split(Layers(kind(12, **options, rngs=nnx.Rngs(0))))
    state = jax.tree.map(lambda one: rng.normal(size=one.shape).astype("float32"), state)
    x, weights = 1 + rng.normal(size=(2, 3, 5, 12)).astype("float32")

    def total(state, x, faster):
        model = nnx.merge(graph, state)
        if faster:
            kernels.install(model, fused_qkv=False, on_cpu=True)
        assert (type(model.layer) is not kind) == faster
        return ((output := model.layer(x)) * weights).sum(), output.astype(jnp.float32)

    passes = jax.jit(jax.grad(total, (0, 1), has_aux=True), static_argnums=2)
    found, expected = (jax.tree.leaves(passes(state, x, faster)) for faster in (True, False))
    assert max(map(relative_error, found, expected)) < limit


def test_gradient_accumulation_in_bf16_gives_the_gradient_of_fp32():
    """XLA chooses its bf16 kernel only for large products, and fails if it then transposes one."""
    config = GPT2.changed(layers=1, width=96, context=64)
    batch, norms = random_batch(config, rows=4), []
    for precision in ("bf16", "fp32"):
        trainer = placed("jax", config, precision=precision).trainer(OptimizerConfig(), None, 2)
        norms.append(float(trainer.step(batch, 0.0, 0).grad_norm))
    assert norms[0] == pytest.approx(norms[1], rel=0.05)
