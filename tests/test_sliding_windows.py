"""Sliding windows, against transformers' Qwen3: in training, in decoding and through its files."""

import json

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM, Qwen3Config

from jax_gpt.step import accumulate, put_batch
from support import BACKENDS, LLAMA, QWEN3, placed, random_batch, worst
from twingpt.backend.comparing import TOLERANCE, enlarged_weights, relative_error
from twingpt.config.loading import load_config
from twingpt.system.errors import UserError
from twingpt.weights.layouts import gguf_export
from twingpt.weights.layouts.huggingface_export import family, why_inexpressible
from twingpt.weights.opening import open_model
from twingpt.weights.refit import obstacle
from twingpt.weights.transformers_model import transformers_model

WINDOWED = QWEN3.changed(sliding_window=5, sliding_layers=(0,))
BATCH = random_batch(WINDOWED)
each_backend = pytest.mark.parametrize("backend", BACKENDS)


@each_backend
def test_logits_and_gradients_are_those_of_transformers(backend):
    model = placed(backend, WINDOWED)
    theirs = transformers_model(WINDOWED, enlarged_weights(WINDOWED))
    logits = theirs(torch.from_numpy(BATCH.inputs).long()).logits
    torch.nn.functional.cross_entropy(logits.mT, torch.from_numpy(BATCH.targets).long()).backward()
    expected = {name: p.grad.numpy() for name, p in theirs.named_parameters()}
    found = family(WINDOWED).names.write(WINDOWED, model.gradients(BATCH))
    assert worst(found, expected) < TOLERANCE
    ours, full = model.logits(BATCH.inputs), placed("torch", QWEN3).logits(BATCH.inputs)
    assert relative_error(ours, logits.detach().numpy()) < TOLERANCE
    assert relative_error(ours[:, :5], full[:, :5]) < TOLERANCE
    assert relative_error(ours[:, 5], full[:, 5]) > 0.01


@each_backend
def test_a_window_skips_the_work_that_it_masks(backend):
    def flops(**window):
        config = QWEN3.changed(layers=1, context=1024, **window)
        model, batch = placed(backend, config), random_batch(config, 1, 1024)
        if backend == "jax":
            given = model.plan, model.held, put_batch(model.plan, batch, None), None
            return accumulate.lower(*given).cost_analysis()["flops"]
        with FlopCounterMode(display=False) as counter:
            model.gradients(batch)
        return counter.get_total_flops()

    assert flops(sliding_window=16, sliding_layers=(0,)) < 0.7 * flops()


@each_backend
def test_the_cache_keeps_to_the_window(backend):
    model, lengths = placed(backend, WINDOWED), np.array([3, 9, 12], np.int32)
    expected, rows = model.logits(BATCH.inputs), np.arange(3)
    decoder = model.decoder(3, WINDOWED.context)
    decoder.prefill(BATCH.inputs[:, :12], lengths)
    for at in (lengths + step for step in range(6)):
        logits = decoder.step(BATCH.inputs[rows, at], at)
        assert relative_error(logits, expected[rows, at]) < TOLERANCE


@pytest.mark.parametrize("listed", [True, False])
def test_a_qwen3_of_transformers_opens_with_its_windows(listed, tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 8, "head_dim": 8, "num_hidden_layers": 3}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    windows = {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}
    config = Qwen3Config(vocab_size=301, initializer_range=0.5, **sizes, **heads, **windows)
    theirs = AutoModelForCausalLM.from_config(config).eval()
    theirs.save_pretrained(tmp_path)
    if not listed:  # Older files have only max_window_layers.
        table = json.loads((tmp_path / "config.json").read_text())
        del table["layer_types"]
        (tmp_path / "config.json").write_text(json.dumps(table))
    saved = open_model(tmp_path)
    assert (saved.config.sliding_window, saved.config.sliding_layers) == (4, (1, 2))
    inputs = torch.from_numpy(BATCH.inputs).long()
    again = transformers_model(saved.config, saved.weights())
    torch.testing.assert_close(again(inputs).logits, theirs(inputs).logits)


def test_a_layout_without_windows_refuses_them():
    assert "model.sliding_window=5" in obstacle(WINDOWED, gguf_export.target(WINDOWED)).reason
    llama = LLAMA.changed(sliding_window=5, sliding_layers=(0,))
    assert "model.sliding_window=5" in why_inexpressible(llama)


def test_three_layers_of_four_slide_and_never_the_last():
    config = load_config("tiny", {"model.layers": 6, "model.sliding_window": 8}, vocab_size=9)
    assert config.model.sliding_layers == (0, 2, 3, 4)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sliding_layers": [0]}, "needs a window"),
        ({"sliding_window": 8, "layers": 1}, "applies to no layer"),
        ({"sliding_window": 8, "sliding_layers": [2]}, "from 0 to 1"),
    ],
)
def test_a_window_that_would_do_nothing_is_refused(settings, message):
    with pytest.raises(UserError, match=message):
        load_config("tiny", {"model": settings}, vocab_size=9)
