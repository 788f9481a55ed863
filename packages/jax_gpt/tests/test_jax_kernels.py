"""The kernels with written backward passes agree with autodiff through JAX's own attention."""

from functools import partial

import jax
import numpy as np
import pytest

from jax_gpt.attention import attend
from jax_gpt.kernels.attention import attend_in_blocks
from twingpt.backend.comparing import relative_error


@pytest.mark.parametrize(
    ("dtype", "window", "limit"),
    [("float32", 0, 1e-5), ("float16", 0, 3e-3), ("float32", 5, 1e-5), ("float32", 150, 1e-5)],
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
