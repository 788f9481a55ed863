"""Each kernel, and each combination of switches, gives the gradients of the plain model."""

import os
import subprocess
import sys
from dataclasses import replace
from importlib.util import find_spec
from itertools import product

import pytest
import torch

from support import GPT2, LLAMA, placed, plain_gradients, random_batch, worst
from torch_gpt import rules
from torch_gpt.kernels import attention, loss, matmul
from twingpt.backend import IGNORE
from twingpt.backend.comparing import TOLERANCE
from twingpt.config import OptimizerConfig

CAPPED = LLAMA.changed(tied=False, head_bias=True, logit_cap=2.0)
needs_triton = pytest.mark.skipif(
    not find_spec("triton"), reason="needs Triton, which is for Linux"
)


def stepped_gradients(model, batch):
    """Through the trainer: with a beta of 0, the first moment is the gradient."""
    trainer = model.trainer(OptimizerConfig(clip=0, betas=(0.0, 0.9)), None, 2)
    assert 0 < float(trainer.step(batch, 0.0, 0).grad_norm) < torch.inf
    return trainer.state().moments["first_moment"]


@pytest.mark.parametrize("config", [GPT2, CAPPED], ids=["tied", "capped"])
@pytest.mark.parametrize(("onednn", "recompute"), list(product([False, True], repeat=2)))
@pytest.mark.parametrize(
    ("precision", "residual", "limit"),
    [("fp32", "fp32", TOLERANCE), ("bf16", "fp32", 0.1), ("bf16", "bf16", 0.15)],
)
def test_the_switches_in_combination(
    config, onednn, recompute, precision, residual, limit, monkeypatch
):
    monkeypatch.setattr(matmul, "PREFER_ONEDNN", onednn and torch.backends.mkldnn.is_available())
    monkeypatch.setitem(loss.CHUNK_LOGITS, "cpu", config.vocab_size * 7)
    batch = random_batch(config, rows=4, ragged=True)
    batch.targets[:2] = IGNORE  # A whole micro-batch without targets.
    options = {"precision": precision, "residual_precision": residual, "recompute": recompute}
    found = stepped_gradients(placed("torch", config, **options), batch)
    assert worst(found, plain_gradients(config, batch)) < limit


@pytest.mark.parametrize("kernel", [attention.attend_in_blocks, attention.attend_in_window])
@pytest.mark.parametrize("window", [1, 5, 127, 128, 129, 200, 256, 299, 300, 999])
def test_a_window_over_three_uneven_blocks_with_shared_keys(kernel, window):
    generator = torch.Generator().manual_seed(window)
    *qkv, d_output = (torch.randn(1, n, 300, 8, generator=generator) for n in (4, 2, 2, 4))
    qkv = [one.requires_grad_() for one in qkv]
    visible = torch.ones(300, 300, dtype=torch.bool).tril().triu(1 - window)
    plain = torch.nn.functional.scaled_dot_product_attention(*qkv, visible, enable_gqa=True)
    found, expected = (
        (output, *torch.autograd.grad(output, qkv, d_output))
        for output in (kernel(*qkv, 0.0, window=window), plain)
    )
    torch.testing.assert_close(found, expected)


@pytest.mark.unchecked_shapes
def test_inductor_compiles_the_route_that_amd_processors_take(monkeypatch):
    monkeypatch.setattr(matmul, "PREFER_ONEDNN", torch.backends.mkldnn.is_available())
    monkeypatch.setattr("torch._inductor.config.cpp.vec_isa_ok", False)  # Its probes take long.
    layer, x = matmul.Linear(6, 4, bias=False), torch.randn(4, 6, requires_grad=True)
    found, expected = (
        torch.autograd.grad(output, (x, layer.weight), output.detach())
        for output in (torch.compile(layer, fullgraph=True)(x), x @ layer.weight.T)
    )
    torch.testing.assert_close(found, expected)


@pytest.mark.slow
@pytest.mark.unchecked_shapes
@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize(
    ("onednn", "options", "limit"),
    [
        (True, {}, TOLERANCE),
        (False, {}, TOLERANCE),
        (True, {"precision": "bf16", "residual_precision": "bf16"}, 0.15),
    ],
)
def test_the_switches_under_torch_compile(recompute, onednn, options, limit, monkeypatch):
    options = options | {"recompute": recompute}
    monkeypatch.setattr(matmul, "PREFER_ONEDNN", onednn and torch.backends.mkldnn.is_available())
    torch.compiler.reset()
    config = GPT2.changed(layers=1)
    model, batch = placed("torch", config, compile=True, **options), random_batch(config, rows=2)
    assert worst(stepped_gradients(model, batch), plain_gradients(config, batch)) < limit


@needs_triton
def test_the_triton_loss_in_its_interpreter():
    """Triton reads the variable as it is imported, so those tests get a process of their own."""
    tests = __file__.replace("test_torch_kernels", "interpreted_loss")
    ended = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--noconftest", tests],
        env=os.environ | {"TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
    )
    assert ended.returncode == 0 and "skipped" not in ended.stdout, ended.stdout + ended.stderr


@needs_triton
@pytest.mark.parametrize(
    ("dtype", "bias", "cap", "card"), [("bf16", False, 0.0, 90), ("fp16", True, 15.0, 80)]
)
def test_the_triton_loss_compiles_for_a_gpu(dtype, bias, cap, card, monkeypatch, tmp_path):
    import triton
    from triton.backends.compiler import GPUTarget

    from torch_gpt.kernels.fused_loss import MAX_BLOCK, VALUES_A_WARP, loss_and_gradient

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    types = [f"*{dtype}", "*fp32" if bias else "constexpr", "*i64", *["*fp32"] * 3]
    types += ["*fp32" if bias else "constexpr"]  # The z-loss's scale.
    constants = {"VOCAB": 50_257, "PADDED": 50_304, "CAP": cap, "BLOCK": MAX_BLOCK}
    source = triton.compiler.ASTSource(
        loss_and_gradient,
        dict(zip(loss_and_gradient.arg_names, types + ["constexpr"] * 4, strict=True)),
        constants | ({} if bias else {"bias": None, "z_scale": None}),
        {(0,): [["tt.divisibility", 16]]},
    )
    options = {"num_warps": MAX_BLOCK // VALUES_A_WARP}
    built = triton.compile(source, GPUTarget("cuda", card, 32), options)
    assert built.asm["cubin"] and "st.global.v4" in built.asm["ptx"]  # Its stores are vectorised.


def test_a_fused_loss_that_cannot_run_falls_back_with_a_note(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "torch_gpt.kernels.fused_loss", None)
    model, batch = placed("torch", CAPPED), random_batch(CAPPED, ragged=True)
    model.runtime = replace(model.runtime, fused_loss=True)
    assert worst(model.gradients(batch), plain_gradients(CAPPED, batch)) < TOLERANCE
    assert "Running without train.fused_loss" in capsys.readouterr().err


def test_clipping_and_skipping_hold_where_fused_adamw_ignores_them(monkeypatch):
    """As on Apple's GPU before torch 2.13."""

    def updated():
        model = placed("torch", GPT2)
        gradients = model.gradients(random_batch(GPT2))
        trainer = model.trainer(OptimizerConfig(clip=0.01))
        for factor in (1.0, torch.nan, 3.0):
            trainer.apply({name: factor * array for name, array in gradients.items()}, 0.01)
        assert trainer.state().updates == 2
        return trainer.state().moments["first_moment"]

    expected, adamw = updated(), rules.adamw
    ignored = {"grad_scale": None, "found_inf": None}
    monkeypatch.setattr(rules, "adamw", lambda *given, **named: adamw(*given, **named | ignored))
    monkeypatch.setattr(rules, "CANNOT_SCALE_OR_SKIP", {"cpu"})
    assert worst(updated(), expected) < TOLERANCE
