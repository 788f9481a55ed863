"""The code that only a GPU runs, as far as a CPU can take it."""

import re
from dataclasses import replace

import jax
import numpy as np
import pytest

from jax_gpt import optim, step
from jax_gpt.backend import JaxModel
from jax_gpt.device import GPU_FLAGS, MEMORY_VARIABLES, prepare_process
from jax_gpt.kernels import loss
from jax_gpt.network import built_in
from jax_gpt.sharding import bind_address
from support import GPT2, LLAMA, placed, plain_gradients, random_batch, worst
from twingpt.backend import BackendOptions, OptimizerState
from twingpt.backend.comparing import TOLERANCE
from twingpt.config import OptimizerConfig
from twingpt.system import machine

CONFIG = LLAMA.changed(
    layers=1, head_dim=16, value_dim=16, qkv_bias=True, tied=False, head_bias=True, logit_cap=2.0
)
BATCH = random_batch(CONFIG, rows=4, ragged=True)
FUSED = {"fused_loss": True, "fused_qkv": True}


def as_on_a_gpu(config=CONFIG, **runtime):
    model = placed("jax", config)
    on_gpu = replace(model.plan.runtime, platform="gpu", **runtime)
    plan = replace(model.plan, runtime=on_gpu, network=built_in(config, on_gpu))
    return JaxModel(plan, model.held)


@pytest.mark.parametrize(
    ("config", "switches", "limit"),
    [
        (CONFIG, {}, TOLERANCE),
        (CONFIG, FUSED, TOLERANCE),
        (GPT2.changed(layers=1), FUSED | {"precision": "fp16"}, 0.02),
        (
            CONFIG,
            FUSED | {"precision": "bf16", "residual_precision": "bf16", "recompute": True},
            0.15,
        ),
    ],
)
def test_the_switches_in_combination_give_the_plain_gradients(config, switches, limit, monkeypatch):
    monkeypatch.setattr(loss, "fused_loss_rows", lambda *_: 40)
    found = as_on_a_gpu(config, **switches).gradients(BATCH)
    assert worst(found, plain_gradients(config, BATCH)) < limit


@pytest.mark.parametrize(("precision", "cudnn"), [("bf16", True), ("fp32", False)])
def test_the_step_lowers_for_cuda(precision, cudnn, monkeypatch):
    # Only the checks for a card and its library are stood in for.
    fused = "jax._src.cudnn.fused_attention_stablehlo"
    monkeypatch.setattr(f"{fused}.check_cudnn_version", lambda: 91500)
    monkeypatch.setattr(f"{fused}.check_compute_capability", lambda *_: True)
    monkeypatch.setattr(f"{fused}.is_cuda_compute_capability_equal", lambda *_: True)
    windowed, config = CONFIG.changed(sliding_window=5, sliding_layers=(0,)), OptimizerConfig()
    model = as_on_a_gpu(windowed, precision=precision, cudnn=cudnn, **FUSED)
    plan, scalars = model.plan, (np.float32(1e-3), np.uint32(0))
    slots = optim.put_state(plan, config, model.held, OptimizerState({}))
    batch = step.put_batch(plan, BATCH, 2)
    with plan.runtime.matmuls():
        traced = step.train_step.trace(plan, config, model.held, slots, batch, *scalars)
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert ("__cudnn$fmhaSoftmax" in text) == ("__cudnn$fmhaSoftmaxBackward" in text) == cudnn
    assert bool(re.search(r"sliding_window_length\\22: 5\b", text)) == cudnn
    assert ("HIGHEST" in text) == (precision == "fp32")  # fp32 does not quietly become TF32.
    assert "384x36" in text and "callback" not in text  # 301 rows are padded; no call to the host.
    assert "36x128" in text  # The query, key and value kernels are one.
    # What the barriers hold in memory: the logits and their gradient, in the products' precision.
    held = re.findall(r"optimization_barrier .*?tensor<48x384x(\w+)>", text)
    assert held == [precision.replace("fp", "f")] * 3
    donated = text.count("tf.aliasing_output") + text.count("jax.buffer_donor")
    assert donated == len(jax.tree.leaves((model.held, slots)))


@pytest.mark.parametrize("own", [{}, {MEMORY_VARIABLES[0]: ".5", "XLA_FLAGS": "--mine"}])
def test_the_users_own_memory_share_and_flags_win(own, monkeypatch):
    monkeypatch.setattr("os.environ", environment := dict(own))
    monkeypatch.setattr(machine, "has_nvidia_driver", lambda: True)
    prepare_process(BackendOptions())
    assert environment == (own or {MEMORY_VARIABLES[0]: "0.92", "XLA_FLAGS": GPU_FLAGS})


@pytest.mark.parametrize(
    ("advertised", "chosen", "expected"),
    [
        ("node0.cluster:1234", None, "node0.cluster:1234"),
        ("127.0.0.1:1234", None, "127.0.0.1:1234"),
        ("node0.cluster:1234", "10.0.0.5:1234", "10.0.0.5:1234"),
    ],
)
def test_where_the_coordinator_listens(advertised, chosen, expected, monkeypatch):
    monkeypatch.setattr("os.environ", {"JAX_COORDINATOR_BIND_ADDRESS": chosen} if chosen else {})
    assert bind_address(advertised) == expected
