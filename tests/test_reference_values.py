"""Published models give, in both backends, what transformers gives in fp32."""

import json

import pytest

from support import BACKENDS
from twingpt.errors import UserError
from twingpt.weights.opening import open_model

pytestmark = [pytest.mark.slow, pytest.mark.hub]

# The loss on the first 8,192 predicted tokens of WikiText-2's test text, and 20 greedy tokens.
REFERENCES = {
    "openai-community/gpt2": (
        3.515585,
        " forward.\n\nThe first step is to understand the importance of your work.\n\nThe second",
    ),
    "openai-community/gpt2-medium": (
        3.214858,
        " forward, but you must be careful. You must not let your guard down. You must not let",
    ),
    "HuggingFaceTB/SmolLM2-135M": (
        2.998754,
        " forward.\n\nThe first step is to get a good night's sleep. If you're not",
    ),
}


@pytest.fixture
def run(cli, capsys):
    def command(name, model, *arguments):
        try:
            open_model(model)
        except UserError as error:
            pytest.skip(str(error))
        outcome = cli(name, model, *arguments, "--json")
        assert outcome.code == 0, outcome.err
        with capsys.disabled():  # The figures in docs/verifying.md.
            print("\n", name, model, *arguments[:2], outcome.out)
        return json.loads(outcome.out)

    return command


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("model", REFERENCES)
def test_a_published_model_gives_its_loss_and_its_greedy_text(model, backend, run, real_data):
    loss, text = REFERENCES[model]
    data = real_data("wikitext2-test.txt")
    scored = run("loss", model, "--backend", backend, "--data", data, "--max-tokens", 8192)
    assert scored["loss"] == pytest.approx(loss, abs=1e-4)
    prompt = ("--prompt", "Every effort moves you", "--max-new-tokens", 20)
    assert run("generate", model, "--backend", backend, *prompt)["text"] == text


def test_gpt2_gives_its_published_perplexity_on_wikitext2(run, real_data):
    data = real_data("wikitext2-test.txt")
    scored = run("loss", "openai-community/gpt2", "--backend", "torch", "--data", data)
    assert scored["tokens"] == 287_643
    assert round(scored["perplexity"], 2) == 29.94
