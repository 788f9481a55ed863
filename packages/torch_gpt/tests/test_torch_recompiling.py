"""What is compiled and when, and the way back when compiling fails."""

from functools import partialmethod
from itertools import groupby

import numpy as np
import pytest
import torch
from torch._dynamo.backends.common import aot_autograd

from small_runs import losses, train, unbroken
from support import GPT2, LLAMA, placed, random_batch
from torch_gpt import compiling, decode
from twingpt.backend.loader import load_backend
from twingpt.config import OptimizerConfig
from twingpt.scoring.generation import Sampling, generate

COMPILE = torch.nn.Module.compile
SMALL = GPT2.changed(layers=1, mlp="none", block_norms=False)


@pytest.fixture
def graphs(monkeypatch):
    """The graphs that have run. Dynamo traces them, and no compiler is needed."""
    ran = []

    def backend(graph, _):
        return lambda *inputs: ran.append(graph) or graph(*inputs)

    counted = partialmethod(torch.nn.Module.compile, backend=backend)
    monkeypatch.setattr(torch.nn.Module, "compile", counted)
    monkeypatch.setattr("torch_gpt.device._compile", lambda options, _: options.compile)
    monkeypatch.setattr(decode, "_compiled_step", lambda: step)
    step = torch.compile(decode._step, backend=backend, dynamic=False)
    with torch._dynamo.config.patch(recompile_limit=8):
        yield ran
    compiling.forget_failures()
    torch.compiler.reset()


@pytest.mark.unchecked_shapes
def test_each_new_model_is_compiled_and_a_fall_back_is_known(graphs):
    backend = load_backend("torch", device="cpu", compile=True)
    for _ in range(2):
        trainer = placed("torch", SMALL, compile=True).trainer(OptimizerConfig())
        torch._dynamo.config.recompile_limit, graphs[:] = 1, []
        trainer.step(random_batch(SMALL), 0.0, 0)
        assert graphs and backend.compiles
        trainer.step(random_batch(SMALL, time=5), 0.0, 1)
        assert not backend.compiles


@pytest.mark.unchecked_shapes
def test_each_phase_is_compiled_once_for_its_own_shape_and_diagnostics_add_nothing(
    graphs, monkeypatch, tmp_path
):
    monkeypatch.setattr("torch_gpt.compiling.RECOMPILES", 0)  # So two forms are the limit.
    shapes = [(2, 24), (3, 24), (3, 12), (4, 6)]
    phases = [
        f"{{until={n / 4}, batch_size={b}, window={w}}}" for n, (b, w) in enumerate(shapes, 1)
    ]
    small = "model.layers=1", "model.mlp=none", "model.block_norms=false", "train.steps=12"
    settings = *small, f"train.phases=[{', '.join(phases)}]", "train.micro_batch_size=4"
    train(tmp_path, "torch", *settings, "train.compile=true", "train.diagnostics_every=2")
    assert [len(list(calls)) for _, calls in groupby(graphs)] == [3] * 4
    inputs = (
        node.meta["example_value"]
        for graph in graphs
        for node in graph.graph.find_nodes(op="placeholder")
    )
    assert not any(isinstance(one, torch.SymInt) for one in inputs)
    assert losses(tmp_path) == losses(unbroken("torch", *settings))


def failing(*_):
    raise OSError("no Python.h\nand pages of output")


@pytest.mark.unchecked_shapes
@pytest.mark.parametrize("part", ["fw_compiler", "bw_compiler"])
def test_a_run_whose_compiler_fails_is_the_eager_run_and_says_so_once(
    part, graphs, monkeypatch, tmp_path, capsys, caplog
):
    backend = aot_autograd(**{"fw_compiler": lambda graph, _: graph, part: failing})
    broken = partialmethod(COMPILE, backend=backend)
    monkeypatch.setattr(torch.nn.Module, "compile", broken)
    settings = "model.layers=1", "model.dropout=0.1", "train.steps=3"
    train(tmp_path, "torch", *settings, "train.compile=true")
    said = capsys.readouterr().err
    assert said.count("torch.compile") == 1 and "(OSError: no Python.h); running eagerly" in said
    assert "WON'T CONVERT" not in said + caplog.text
    assert not load_backend("torch", device="cpu", compile=True).compiles
    assert not torch._dynamo.config.disable and not torch._dynamo.config.suppress_errors
    assert losses(tmp_path) == losses(unbroken("torch", *settings))


@pytest.mark.unchecked_shapes
def test_decoding_goes_on_when_its_compiler_fails(graphs, monkeypatch, capsys):
    step = torch.compile(decode._step, backend=failing)
    monkeypatch.setattr(decode, "_compiled_step", lambda: step)
    models = (placed("torch", SMALL, compile=on) for on in (True, False))
    made, expected = (generate(one, [[1, 2]], Sampling(max_new_tokens=5)) for one in models)
    assert made == expected and capsys.readouterr().err.count("running eagerly") == 1


@pytest.mark.unchecked_shapes
def test_a_growing_chat_compiles_once_and_its_tensors_never_move(graphs):
    config = LLAMA.changed(layers=1, context=700)
    model, eager = (placed("torch", config, precision="bf16", compile=on) for on in (True, False))
    sampling, places = Sampling(max_new_tokens=4), set()
    for length in (3, 140, 300, 600):
        prompts = [[n % 300 for n in range(length)]]
        assert generate(model, prompts, sampling) == generate(eager, prompts, sampling)
        ((cache, cast),) = model._spare
        places.add(tuple(one.data_ptr() for one in (*cache[0], *cast.values())))
        cache[0].values.fill_(torch.nan)
        for one in model, eager:
            one.assign({name: -tensor for name, tensor in one.weights().items()})
    assert len(set(graphs)) == len(places) == 1


@pytest.mark.unchecked_shapes
def test_two_compiled_decoders_at_once_share_no_cache(graphs):
    model = placed("torch", SMALL, compile=True)
    model.decoder(1, 8).prefill(np.int32([[3]]), np.int32([1]))
    first, second = model.decoder(1, 8), model.decoder(1, 8)
    assert first.cache[0].keys.data_ptr() != second.cache[0].keys.data_ptr()
