"""The choices that depend on the device, as far as a CPU can take them."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from support import FAMILIES, LLAMA, placed, random_batch
from torch_gpt import attention
from torch_gpt.device import Runtime

CONFIG = LLAMA.changed(head_dim=16, value_dim=16)


@pytest.mark.unchecked_shapes
def test_the_blocks_compile_to_one_graph_with_the_fused_attention():
    graphs = []

    def keep(graph, _inputs):
        graphs.append(graph.code)
        return graph

    module = placed("torch", CONFIG, precision="bf16", residual_precision="bf16").native
    for block in module.blocks:
        block.compile(backend=keep, fullgraph=True)
    with torch.autocast("cpu", torch.bfloat16):
        module(torch.tensor(random_batch(CONFIG).inputs))
    (code,) = graphs
    assert "scaled_dot_product_attention" in code and "is_causal = True" in code


@pytest.mark.unchecked_shapes
def test_compiled_decoding_is_one_graph_and_gives_the_eager_tokens(monkeypatch):
    from torch_gpt import decode

    graphs = []
    step = torch.compile(
        decode._step, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True
    )
    monkeypatch.setattr(decode, "_compiled_step", lambda: step)
    model, made = placed("torch", CONFIG.changed(tied=False), precision="bf16"), []
    for compiled in (False, True, True):
        decoder = model.decoder(1, 16)
        decoder.compiled = compiled
        decoder.prefill(np.int32([[3, 4]]), np.int32([2]))
        made.append(decoder.greedy(np.int32([5]), np.int32([2]), 6, 301).tolist())
    assert len(graphs) == 1 and made[0] == made[1] == made[2]


@pytest.mark.parametrize("config", FAMILIES.values(), ids=FAMILIES)
def test_decoding_casts_no_weight_and_never_waits_between_tokens(config):
    seen = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, _types, args=(), kwargs=None):
            seen.append((operator, args))
            return operator(*args, **kwargs or {})

    model = placed("torch", config, precision="bf16")
    decoder = model.decoder(1, 16)
    with Watch():
        decoder.greedy(np.int32([5]), np.int32([0]), 3, 301)
    cast = [
        args[0].numel() for operator, args in seen if operator is torch.ops.aten._to_copy.default
    ]
    assert max(cast) == config.vocab_size  # The logits. Every matrix is larger.
    assert torch.ops.aten._local_scalar_dense.default not in dict(seen)
    assert {parameter.dtype for parameter in model.native.parameters()} == {torch.float32}


@pytest.mark.parametrize(
    ("capability", "precision", "kernel"),
    [((9, 0), "bf16", "cuDNN"), ((8, 0), "bf16", "flash"), ((7, 5), "fp16", "memory-efficient")],
)
def test_the_attention_kernel_suits_the_card(capability, precision, kernel, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    runtime = Runtime(torch.device("cuda"), precision, compile=False, recompute=False)
    with runtime.attention_kernels():
        first = torch._C._get_sdp_priority_order()[0]
    assert runtime.attention.startswith(kernel)
    assert (first == int(torch.nn.attention.SDPBackend.CUDNN_ATTENTION)) == (kernel == "cuDNN")


@pytest.mark.parametrize(
    ("major", "dtype", "masked", "value_dim", "grouped"),
    [
        (8, torch.bfloat16, False, 16, True),
        (7, torch.float16, False, 16, False),  # A T4.
        (9, torch.bfloat16, True, 16, False),
        (9, torch.bfloat16, False, 8, False),
        (9, torch.float32, False, 16, False),
    ],
)
def test_only_flash_attention_is_given_groups_and_cudnn_no_mask(
    major, dtype, masked, value_dim, grouped, monkeypatch
):
    """Anything else would fall to the kernel that stores every score."""
    seen = []

    def attend(q, k, v, *_, enable_gqa, **__):
        seen.append((k.shape[1], v.shape[1], enable_gqa, torch.backends.cuda.cudnn_sdp_enabled()))
        return q.new_zeros(*q.shape[:-1], v.shape[-1])

    monkeypatch.setattr(attention.F, "scaled_dot_product_attention", attend)
    monkeypatch.setattr(attention.sys, "platform", "linux")
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(major=major))
    q, k, v = (torch.zeros(1, n, 3, d, dtype=dtype) for n, d in ((4, 16), (2, 16), (2, value_dim)))
    attention.attend(q, k, v, 0.0, torch.zeros(1, 1, 3, 3) if masked else None)
    assert seen == [(2, 2, True, True) if grouped else (4, 4, False, not masked)]


CUDA, CPU = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul


def tf32_settings():
    def read(get):
        try:
            return get()
        except RuntimeError:
            return "mixed"

    older = read(lambda: CUDA.allow_tf32), read(torch.get_float32_matmul_precision)
    return *older, CUDA.fp32_precision, CPU.fp32_precision


@pytest.mark.parametrize("precision", ["fp32", "tf32"])
@pytest.mark.parametrize(
    "callers",
    [
        lambda: setattr(CUDA, "fp32_precision", "tf32"),
        lambda: setattr(CUDA, "allow_tf32", True),
        lambda: torch.set_float32_matmul_precision("medium"),
        lambda: None,
    ],
)
def test_a_callers_tf32_setting_in_any_form_is_overridden_then_restored(callers, precision):
    runtime = Runtime(torch.device("cpu"), precision, compile=False, recompute=False)
    try:
        callers()
        before = tf32_settings()
        with runtime.matmuls():
            assert CUDA.allow_tf32 == (precision == "tf32") and CPU.fp32_precision != "bf16"
        assert tf32_settings() == before
    finally:
        torch.set_float32_matmul_precision("highest")
        CUDA.fp32_precision = CPU.fp32_precision = "none"
