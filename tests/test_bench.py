"""The benchmark's plumbing and arithmetic. Nothing here asserts a speed."""

import json
import shutil
import subprocess
import sys

import pytest
import torch

from small_runs import assert_one_error, book
from support import GPT2, LLAMA, fake_workers, placed, random_batch
from twingpt.backend.comparing import TOLERANCE, enlarged_weights, relative_error
from twingpt.backend.parameters import forward_flops
from twingpt.bench import llama_cpp, running, timing
from twingpt.bench.nanogpt_style import NanoStyleGPT
from twingpt.bench.results import BENCH_FILE, LIMIT, Bench, SpeedComparison, Timing
from twingpt.config.loading import load_config


@pytest.mark.slow
def test_a_comparison_gives_a_record_a_table_a_chart_and_traces(cli, tmp_path):
    options = ["--task", "train", "--rounds", 1, "--no-compiled-peer", "--profile", "--json"]
    outcome = cli("bench", "tiny", *options, "--device", "cpu", "--out", tmp_path)
    assert outcome.code == 0, outcome.err
    rows = json.loads(outcome.out)["sections"][0]["train"]
    assert [row["Contender"].split(",")[0] for row in rows] == [
        "torch",
        "jax",
        *["transformers"] * 2,
        "nanoGPT-style",
    ]
    assert max(row["Speed"] for row in rows[2:]) == 1 and all(row["Of matmul"] for row in rows)
    assert Bench.read(tmp_path / BENCH_FILE).versions.keys() >= {"torch", "jax", "transformers"}
    (traces,) = (tmp_path / "traces").iterdir()
    assert any(traces.glob("torch/*.json")) and any(traces.glob("jax/**/*.xplane.pb"))
    assert (tmp_path / "report/speed.png").is_file()


def test_every_task_runs(cli, tmp_path, monkeypatch):
    """In this process, and so with one implementation at a time."""

    def one_by_one(implementations, *options):
        found = [timing.measure([one], *options) for one in implementations]
        return timing.Measurements([one.timings[0] for one in found])

    monkeypatch.setattr(running, "measure", one_by_one)
    monkeypatch.setattr(timing, "ROUND_SECONDS", 0)
    monkeypatch.setattr(timing, "_matmul_flops", lambda: 0.0)
    fake_workers(monkeypatch)
    (text := tmp_path / "book.txt").write_text(book())
    options = ["--rounds", 1, "--data", text, "--out", tmp_path / "out", "--json"]
    options += ["--backend", "torch", "--no-compiled-peer", "--device", "cpu"]
    outcome = cli("bench", "tiny", *options)
    tables = json.loads(outcome.out)["sections"][0]
    assert all(tables[task] for task in ("train", "score", "decode", "cache", "loop", "prepare"))
    assert tables["train"][-1]["Contender"] == "nanoGPT-style"
    assert all(row["After pause"] > 0 for row in tables["train"])
    ours, limits = ([r for r in tables["decode"] if r["Contender"] == n] for n in ("torch", LIMIT))
    for row, limit in zip(ours, limits, strict=True):
        assert row["Of limit"] == pytest.approx(row["Tokens/s"] / limit["Tokens/s"])
    assert [row["Batch"].split()[0] for row in ours] == ["1", "8"]
    has_llama_cpp = any(row["Contender"] == "llama.cpp" for row in tables["decode"])
    assert has_llama_cpp == bool(shutil.which(llama_cpp.PROGRAM))


@pytest.mark.parametrize("changes", [{}, {"tied": False, "qkv_bias": False, "mlp": "gelu"}])
def test_the_nanogpt_style_baseline_is_the_same_model_and_compiles_whole(changes):
    config = GPT2.changed(**changes)
    tokens, theirs = random_batch(config).inputs, NanoStyleGPT(config, enlarged_weights(config))
    logits = torch.compile(theirs.logits, backend="eager", fullgraph=True)(torch.tensor(tokens))
    expected = placed("torch", config).logits(tokens)
    assert running.fits_nanogpt(config) and logits.shape[-1] == 320
    assert relative_error(logits[..., :301].detach().numpy(), expected) < TOLERANCE
    others = (
        LLAMA,
        config.changed(kv_heads=1),
        config.changed(logit_cap=9),
        config.changed(mlp="relu2"),
    )
    assert not any(map(running.fits_nanogpt, others))


@pytest.mark.parametrize(("gigabytes", "kept"), [(32, 5), (16, 2), (4, 1)])
def test_baselines_that_do_not_fit_are_left_out_and_the_compiled_ones_last(
    gigabytes, kept, monkeypatch, capsys, tmp_path
):
    monkeypatch.setattr(running.machine, "total_memory", lambda: gigabytes * 10**9)
    request = running.Request(["gpt2-124m"], ["train"], ["torch", "jax"])
    planned = running._Comparisons(request, {"torch": "fp32", "jax": "fp32"}, False, tmp_path)
    ((_, implementations),) = planned.entries()
    names = [one.name for one in implementations if one.is_baseline]
    assert len(names) == kept == 5 - capsys.readouterr().err.count("Leaving out")
    assert sum("compiled" in name for name in names) == min(kept, 2)


def test_gpt2_costs_what_llm_c_counts():
    assert 3 * forward_flops(load_config("gpt2-124m").model, 1024) == pytest.approx(855e6, rel=2e-3)


@pytest.mark.parametrize(("device", "mfu"), [("NVIDIA H100 80GB HBM3", 0.4), ("NVIDIA H900", None)])
def test_ratios_are_over_the_fastest_baseline_and_only_a_known_card_has_an_mfu(
    device, mfu, cli, tmp_path
):
    timings = [
        Timing(
            contender=name, is_peer=name != "ours", rates=rates, compile_seconds=0, peak_memory=size
        )
        for name, rates, size in [
            ("ours", [1, 400, 900], 5),
            ("slow", [50], 8),
            ("fast", [200], 10),
        ]
    ]
    race = SpeedComparison(
        task="train", subject="x", precision="bf16", flops_per_token=989e9, timings=timings
    )
    bench = Bench(device=device, processor="", versions={}, help_seconds=0, races=[race])
    bench.write(tmp_path / BENCH_FILE)
    ours = json.loads(cli("report", tmp_path, "--json").out)["sections"][0]["train"][0]
    assert (ours["Speed"], ours["Memory"], ours.get("MFU")) == (2, 0.5, mfu)


def test_a_misspelt_task_is_suggested(cli, tmp_path):
    assert_one_error(cli("bench", "--task", "trian", "--out", tmp_path), "Did you mean train?")


def test_the_help_imports_nothing_heavy():
    script = "import sys, twingpt.cli; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert not loaded & {"numpy", "pydantic", "torch", "jax", "pandas", "scipy", "tokenizers"}
