"""The two decoders compute one function, and it is the function that transformers computes."""

import importlib

import jax
import numpy as np
import pytest
import torch
from flax import nnx

import jax_gpt
import torch_gpt
from support import BACKENDS, FAMILIES, GPT2, LLAMA, QWEN3, placed, random_batch, worst
from twingpt.backend import IGNORE, Batch
from twingpt.backend.comparing import TOLERANCE, enlarged_weights, relative_error
from twingpt.backend.parameters import count, initial_std, initial_weights, parameters
from twingpt.config import ModelConfig, OptimizerConfig
from twingpt.config.loading import load_config
from twingpt.weights.layouts.huggingface_export import family
from twingpt.weights.layouts.native import flax_name
from twingpt.weights.transformers_model import transformers_model

each_backend = pytest.mark.parametrize("backend", BACKENDS)
each_family = pytest.mark.parametrize("config", FAMILIES.values(), ids=FAMILIES)


@pytest.mark.parametrize(
    ("preset", "expected"),
    [
        ("gpt2-124m", 124_439_808),
        ("gpt2-163m", 163_009_536),
        ("gpt2-350m", 354_823_168),
        ("llama-88m", 88_096_512),
        ("llama-22m", 22_025_088),
    ],
)
def test_the_formula_and_both_backends_give_the_published_count(preset, expected):
    config = load_config(preset).model
    with torch.device("meta"):
        in_torch = sum(p.numel() for p in torch_gpt.GPT(config).parameters())
    shapes = nnx.eval_shape(lambda: nnx.state(jax_gpt.GPT(config, rngs=nnx.Rngs(0))))
    in_jax = sum(leaf.size for leaf in jax.tree.leaves(shapes))
    assert (count(config), in_torch, in_jax) == (expected,) * 3


def random_config(seed):
    """Over a few seeds, each switch takes each of its values."""
    rng = np.random.default_rng(seed)

    def pick(*values):
        return values[rng.integers(len(values))]

    def in_turn(*values):
        return values[seed % len(values)]

    norm, tied = in_turn("layernorm", "layernorm_std", "rmsnorm"), in_turn(True, False)
    output = seed % 4 != 1
    return ModelConfig(
        vocab_size=67,
        context=140 if seed % 5 == 0 else 12,  # Past 128, attention takes a second block.
        width=20,
        layers=0 if seed == 7 else pick(1, 2),
        heads=4,
        kv_heads=in_turn(4, 2, 1, 2),
        head_dim=pick(6, 8),
        value_dim=pick(3, 7) if output else 5,
        attention_output=output,
        qk_norm=seed % 3 == 1,
        qk_norm_gain=seed % 6 == 1,
        mlp=in_turn("gelu_tanh", "gelu", "relu2", "swiglu", "none"),
        mlp_width=28,
        positions=("learned", "rope", "none")[seed // 2 % 3],
        rope_base=pick(100.0, 10_000.0),
        norm=norm,
        norm_eps=pick(1e-5, 1e-3),
        block_norms=seed % 4 != 2,
        final_norm=seed % 4 != 3,
        shortcuts=seed != 4,
        qkv_bias=pick(True, False),
        attention_output_bias=pick(True, False),
        mlp_bias=pick(True, False),
        norm_bias=norm != "rmsnorm" and seed < 4,
        tied=tied,
        head_bias=seed % 4 == 1,
        logit_cap=2.0 if seed % 3 == 0 else 0.0,
    )


CONFIGS = [
    *FAMILIES.values(),
    *map(random_config, range(8)),
    *(pytest.param(random_config(seed), marks=pytest.mark.slow) for seed in range(8, 30)),
]


@pytest.mark.parametrize("config", CONFIGS)
def test_logits_loss_and_every_gradient_agree_between_the_backends(config):
    batch = random_batch(config, ragged=True)
    first, second = (placed(backend, config) for backend in BACKENDS)
    logits = [model.logits(batch.inputs) for model in (first, second)]
    errors = (
        relative_error(*logits),
        relative_error(first.score(batch).losses, second.score(batch).losses),
        worst(first.gradients(batch), second.gradients(batch)),
    )
    print(f"logits, losses, gradients: {errors}")
    assert max(errors) < TOLERANCE


@each_backend
@each_family
def test_logits_loss_and_gradients_are_those_of_transformers(backend, config):
    batch, model = random_batch(config, ragged=True), placed(backend, config)
    theirs = transformers_model(config, enlarged_weights(config))
    logits = theirs(torch.from_numpy(batch.inputs).long()).logits
    targets = torch.from_numpy(batch.targets).long()
    loss = torch.nn.functional.cross_entropy(logits.mT, targets, ignore_index=IGNORE)
    loss.backward()
    assert relative_error(model.logits(batch.inputs), logits.detach().numpy()) < TOLERANCE
    assert model.score(batch).losses.sum() / batch.count == pytest.approx(loss.item(), abs=1e-4)
    expected = {name: p.grad.numpy() for name, p in theirs.named_parameters()}
    assert worst(family(config).names.write(config, model.gradients(batch)), expected) < TOLERANCE


@each_backend
def test_any_split_into_micro_batches_gives_one_update(backend):
    batch = random_batch(GPT2, rows=8, ragged=True)
    batch.targets[:2] = IGNORE  # A whole micro-batch without targets.
    moments = []
    for rows in (8, 2, 1):
        trainer = placed(backend, GPT2).trainer(OptimizerConfig(clip=0), None, rows)
        assert np.isfinite(float(trainer.step(batch, 1e-3, 0).loss))
        moments.append(trainer.state().moments["first_moment"])
    assert max(worst(other, moments[0]) for other in moments[1:]) < TOLERANCE


@each_backend
def test_the_loss_in_many_chunks_is_the_loss_in_one(backend, monkeypatch):
    config = GPT2.changed(vocab_size=299, tied=False, head_bias=True, layers=0, logit_cap=3.0)
    batch = random_batch(config, ragged=True)
    module = torch_gpt.GPT(config)
    module.load_state_dict({n: torch.tensor(w) for n, w in enlarged_weights(config).items()})
    logits, targets = module(torch.tensor(batch.inputs)), torch.tensor(batch.targets).long()
    losses = torch.nn.functional.cross_entropy(
        logits.mT, targets, ignore_index=IGNORE, reduction="none"
    )
    (losses.sum() / batch.count).backward()
    monkeypatch.setitem(
        importlib.import_module(f"{backend}_gpt.kernels.loss").CHUNK_LOGITS, "cpu", 299 * 7
    )
    model = placed(backend, config)
    expected = {name: p.grad.numpy() for name, p in module.named_parameters()}
    assert worst(model.gradients(batch), expected) < TOLERANCE
    np.testing.assert_allclose(model.score(batch).losses, losses.detach(), atol=1e-5)


@each_backend
def test_recomputation_changes_no_gradient(backend):
    batch = random_batch(LLAMA, ragged=True)
    found = placed(backend, LLAMA, recompute=True).gradients(batch)
    assert worst(found, placed(backend, LLAMA).gradients(batch)) < 1e-5


@each_backend
def test_bf16_gradients_lie_near_those_of_fp32(backend):
    batch = random_batch(LLAMA, ragged=True)
    found = placed(backend, LLAMA, precision="bf16").gradients(batch)
    assert 1e-4 < worst(found, placed(backend, LLAMA).gradients(batch)) < 0.1


@each_backend
def test_dropout_follows_the_seed_and_acts_only_in_training(backend):
    config = GPT2.changed(dropout=0.3)
    row = random_batch(config, 1)
    batch = Batch(np.repeat(row.inputs, 3, 0), np.repeat(row.targets, 3, 0))
    model = placed(backend, config)
    trainer = model.trainer(OptimizerConfig())
    first, again, other = (float(trainer.step(batch, 0.0, seed).loss) for seed in (1, 1, 2))
    assert first == again != other
    np.testing.assert_allclose(
        model.score(batch).losses, placed(backend, GPT2).score(batch).losses, atol=1e-5
    )


@pytest.mark.parametrize("init", ["gpt2", "torch", "flax", "scaled"])
def test_a_named_init_has_its_spread_in_numpy_and_in_each_native_model(init):
    config = ModelConfig(vocab_size=99, context=99, width=96, layers=1, heads=2, init=init)
    config = config.changed(tied=init != "scaled")
    torch.manual_seed(0)
    in_torch = {name: p.detach().numpy() for name, p in torch_gpt.GPT(config).named_parameters()}
    state = nnx.to_flat_state(nnx.state(jax_gpt.GPT(config, rngs=nnx.Rngs(0))))
    in_jax = {".".join(map(str, path)): np.asarray(value[...]) for path, value in state}
    drawn = initial_weights(config, 0)
    for parameter in parameters(config):
        name, slack = parameter.name, 0.05 if len(parameter.shape) == 2 else 0.25
        for tensor in (drawn[name], in_torch[name], in_jax[flax_name(name)]):
            assert tensor.std() == pytest.approx(initial_std(config, parameter), rel=slack), name


def test_the_scaled_init_starts_queries_and_keys_with_a_bias_in_numpy_and_each_native_model():
    config = QWEN3.changed(layers=1, qkv_bias=True, init="scaled")
    in_torch, in_jax = torch_gpt.GPT(config), jax_gpt.GPT(config, rngs=nnx.Rngs(0))
    for part, expected in {"query": 2, "key": 2, "value": 0}.items():
        native = (getattr(gpt.blocks[0].attention, part).bias[...] for gpt in (in_torch, in_jax))
        for bias in (initial_weights(config, 0)[f"blocks.0.attention.{part}.bias"], *native):
            assert (bias == expected).all()


def test_the_frameworks_inits_are_their_own_defaults():
    config = ModelConfig(vocab_size=99, context=9, width=96, layers=1, heads=2, init="torch")
    torch.manual_seed(0)
    defaults = {
        "torch": (torch.nn.Linear(96, 384).weight.data, torch.nn.Embedding(99, 96).weight.data),
        "flax": (
            nnx.Linear(96, 384, rngs=nnx.Rngs(0)).kernel[...],
            nnx.Embed(99, 96, rngs=nnx.Rngs(0)).embedding[...],
        ),
    }
    for init, (matrix, table) in defaults.items():
        matrix, ours = (
            np.asarray(matrix),
            initial_weights(config.changed(init=init, embedding_init=init), 0),
        )
        up = ours["blocks.0.mlp.up.weight"]
        assert (up.std(), up.max()) == pytest.approx((matrix.std(), matrix.max()), rel=0.03)
        assert ours["token_embedding.weight"].std() == pytest.approx(float(table.std()), rel=0.05)
