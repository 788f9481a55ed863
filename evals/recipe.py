"""Measure the preset `scalable`, as docs/recipe.md shows it.

    python evals/recipe.py {nanochat,widths,transfer,decay,export} --data DATA --out FILE

DATA is a folder that `twingpt prepare` wrote. Each run's result is added to FILE as it ends, and a
run that FILE already holds is not repeated. The record's `tables` follow from its `runs`.
`export` needs transformers, and llama.cpp's programs on the PATH.
"""

import argparse
import json
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from transformers import AutoModelForCausalLM

import twingpt
from twingpt.api.signals import pass_on
from twingpt.backend import Batch, Model
from twingpt.backend.comparing import relative_error
from twingpt.backend.loader import load_backend
from twingpt.backend.parameters import forward_flops
from twingpt.config.loading import config_table
from twingpt.data.shards.dataset import Split, open_dataset
from twingpt.experiments.source import code_hash
from twingpt.system.console import quiet
from twingpt.system.files import write_text
from twingpt.training.placement import Placement
from twingpt.training.pretrain import Pretraining, pretrain
from twingpt.training.schedule import Schedule

Row = dict[str, Any]
CONTEXT, WINDOWS = 128, 1024
COMMON = {
    "train.checkpoint_every": 0,
    "model.context": CONTEXT,
    "train.precision": "bf16",
    "train.eval_every": 0,
}
NANOCHAT = {
    64: (1_228_800, 3.15, 4.686),
    128: (1_228_800, 8.65, 4.537),
    192: (2_457_600, 16.5, 4.184),
}
"""By width: the tokens, millions of FLOPs a token, and test loss of nanochat at commit 92d63d4."""
SHAPE_KEYS = "model.width", "model.layers", "model.heads", "model.mlp_width"
SHAPES = {(64, 4, 2, 160): 64, (80, 2, 3, 160): 64, (144, 3, 5, 320): 128, (208, 3, 8, 544): 192}
"""Ours, with the width of the nanochat whose FLOPs they fit. The first is that model's shape."""
WIDTHS, FACTORS = (32, 96, 256), (0.5, 1, 2)
PROMPTS, NEW_TOKENS = ("The city was", "In 1950, she", "Water is", "He said that", "A"), 40
PARTS = {
    "Embedding": "token_embedding",
    "Attention": "blocks.1.attention",
    "MLP": "blocks.1.mlp",
    "Logits": "",
}


def windows(plan: Pretraining, split: Split, count: int) -> Batch:
    """The split's first, one after the other, with nothing left out."""
    ids = plan.datasets[0].splits[split].read(0, count * CONTEXT + 1).astype(np.int32)
    return Batch(ids[:-1].reshape(-1, CONTEXT), ids[1:].reshape(-1, CONTEXT))


def trained(plan: Pretraining, out: Path) -> int:
    """The number of tokens. Ctrl-C ends the script, so that no unfinished run is recorded."""
    outcome = pretrain(plan, out, Placement("torch", "cpu"))
    pass_on(outcome.signal)
    return outcome.progress.tokens


def trained_loss(plan: Pretraining, split: Split, count: int) -> Row:
    config, batch = plan.config, windows(plan, split, count)
    with tempfile.TemporaryDirectory() as out:
        tokens = trained(plan, Path(out))
        model = plan.trained(load_backend("torch", device="cpu", precision="fp32"), Path(out))
    parts = zip(np.array_split(batch.inputs, 64), np.array_split(batch.targets, 64), strict=True)
    total = sum(float(model.score(Batch(*part)).losses.sum()) for part in parts)
    flops = 3 * forward_flops(config.model, CONTEXT)
    return {"loss": round(total / batch.count, 4), "tokens": tokens, "flops": flops}


def outputs(model: Model, batch: Batch) -> dict[str, Any]:
    found = {call.module: call.output for call in model.calls(batch.inputs)}
    return {part: found[module] for part, module in PARTS.items()}


def output_sizes(plan: Pretraining) -> Row:
    """The root mean square of each part's output after ten steps, and of the tenth's change."""
    config, spec, batch = plan.config, plan.spec(), windows(plan, "val", 4)
    model = spec.model(load_backend("torch", device="cpu", precision="bf16"))
    trainer, schedule = model.trainer(config.optimizer), Schedule(config.optimizer, spec.steps)
    for step in range(1, 11):
        before = outputs(model, batch) if step == 10 else {}
        trainer.step(spec.batch_at(step), schedule.rate(step), step)
    return {
        part: [float(f"{np.sqrt(np.mean(x**2)):.3g}") for x in (after, after - before[part])]
        for part, after in outputs(model, batch).items()
    }


def exported(plan: Pretraining) -> Row:
    """Each program reads the files that `convert` wrote."""
    with tempfile.TemporaryDirectory() as folder:
        run, hf, gguf = (Path(folder, name) for name in ("run", "hf", "model.gguf"))
        trained(plan, run)
        twingpt.convert(run, "hf", hf)
        ours, ids = twingpt.load(run, backend="torch"), windows(plan, "val", 4).inputs
        with torch.no_grad():
            models = AutoModelForCausalLM.from_pretrained(hf), ours.native
            theirs, own = (model(torch.from_numpy(ids).long()) for model in models)
        found: Row = {
            "logit_error": float(f"{relative_error(theirs.logits.numpy(), own.numpy()):.2g}")
        }
        if plan.config.model.sliding_window:
            return found
        twingpt.convert(run, "gguf", gguf)
        texts = [ours.generate(prompt, max_new_tokens=NEW_TOKENS).text for prompt in PROMPTS]
        same = [llama_cpp(gguf, p) == text.strip() for p, text in zip(PROMPTS, texts, strict=True)]
        return found | {"same_texts": sum(same), "texts": texts}


def llama_cpp(file: Path, prompt: str) -> str:
    """The greedy text, with the KV cache in fp32 as ours is."""
    options = f"-n {NEW_TOKENS} --temp 0 -no-cnv --no-display-prompt -fa off -ctk f32 -ctv f32 -t 1"
    command = ["llama-completion", "-m", str(file), "-p", prompt, *options.split()]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=True)
    return done.stdout.decode(errors="replace").replace("[end of text]", "").strip()


def export_runs() -> Iterator[Row]:
    for window in (0, 32):
        yield {"model.width": 64, "train.tokens": 204_800, "model.sliding_window": window}


def export_table(runs: pd.DataFrame) -> Iterator[Row]:
    for run in runs.to_dict("records"):
        window = run["model.sliding_window"]
        yield {
            "Sliding window": str(window or "none"),
            "Relative error of transformers' logits": f"{run['logit_error']:.1g}",
            "Same greedy text in llama.cpp": (
                "not exported" if window else f"{run['same_texts']:.0f} of {len(PROMPTS)} prompts"
            ),
        }


def nanochat_runs() -> Iterator[Row]:
    for seed in (1, 2, 3):
        for sizes, width in SHAPES.items():
            shape = dict(zip(SHAPE_KEYS, sizes, strict=True)) | {"model.head_dim": 32}
            length = {"train.tokens": NANOCHAT[width][0], "train.batch_size": 12}
            yield shape | length | {"train.compile": True, "train.seed": seed}


def widths_runs() -> Iterator[Row]:
    for width in (64, 256, 1024):
        yield {"model.width": width, "train.steps": 100, "train.batch_size": 8}


def transfer_runs() -> Iterator[Row]:
    default = config_table("scalable")["optimizer"]["lr"]
    for width in WIDTHS:
        for factor in FACTORS:
            yield {"model.width": width, "train.tokens": 204_800, "optimizer.lr": default * factor}


def decay_runs() -> Iterator[Row]:
    for seed in (1, 2):
        for steps in (400, 4000):
            for decay in ("auto", 0.0):
                size = {"model.width": 32, "train.batch_size": 8, "train.steps": steps}
                yield size | {"optimizer.weight_decay": decay, "train.seed": seed}


def decay_table(runs: pd.DataFrame) -> Iterator[Row]:
    for steps, own in runs.groupby("train.steps"):
        decays = own["optimizer.weight_decay"] == "auto"
        both = {"With weight decay": own["loss"][decays], "Without": own["loss"][~decays]}
        yield {"Steps": steps} | {k: ", ".join(f"{x:.3f}" for x in v) for k, v in both.items()}


def nanochat_table(runs: pd.DataFrame) -> Iterator[Row]:
    for sizes, width in SHAPES.items():
        (tokens, flops, loss), own = NANOCHAT[width], runs[runs["model.width"] == sizes[0]]
        assert (own["tokens"] == tokens).all() and (own["flops"] <= flops * 1e6).all()
        yield {
            "Tokens": f"{tokens:,}",
            "nanochat's width": width,
            "Its FLOPs a token": f"{flops}M",
            "Its loss": f"{loss:.3f}",
            "Our width, layers, heads, MLP": ", ".join(map(str, sizes)),
            "Our FLOPs": f"{own['flops'].max() / 1e6:.2f}M",
            "Our loss by seed": ", ".join(f"{one:.3f}" for one in own["loss"]),
            "Mean": f"{own['loss'].mean():.3f}",
        }


def widths_table(runs: pd.DataFrame) -> Iterator[Row]:
    for run in runs.to_dict("records"):
        sizes = {part: "{:.3g} ({:.3g})".format(*run[part]) for part in PARTS}
        yield {"Width": run["model.width"], **sizes}


def transfer_table(runs: pd.DataFrame) -> Iterator[Row]:
    for (data, width), own in runs.groupby(["data", "model.width"], sort=False):
        losses = dict(zip(FACTORS, own.sort_values("optimizer.lr")["loss"], strict=False))
        behind = losses.get(1, np.nan) - min(losses.values())
        shown = {f"{factor:g} x": f"{loss:.3f}" for factor, loss in losses.items()}
        yield {"Text": data, "Width": width, **shown, "Default minus best": f"{behind:.3f}"}


MEASURES: dict[str, tuple[Callable[[], Iterator[Row]], Callable[..., Row], Callable[..., Any]]] = {
    "nanochat": (nanochat_runs, lambda plan: trained_loss(plan, "test", WINDOWS), nanochat_table),
    "widths": (widths_runs, output_sizes, widths_table),
    "transfer": (transfer_runs, lambda plan: trained_loss(plan, "val", 192), transfer_table),
    "decay": (decay_runs, lambda plan: trained_loss(plan, "val", WINDOWS), decay_table),
    "export": (export_runs, exported, export_table),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=MEASURES)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--minutes", type=float, default=np.inf, help="Then start no further run.")
    asked, began = parser.parse_args(), time.monotonic()
    record = (
        json.loads(asked.out.read_bytes()) if asked.out.exists() else {"tables": {}, "runs": {}}
    )
    wanted, measure, table = MEASURES[asked.measure]
    runs = record["runs"].setdefault(asked.measure, [])
    data = {"data": asked.data.name, "data_sha256": open_dataset(asked.data).summary.sha256}
    for settings in wanted():
        if any(run.items() >= (data | settings).items() for run in runs):
            continue
        if time.monotonic() - began > 60 * asked.minutes:
            return
        torch.compiler.reset()  # Or it would compile for shapes of any size, which is slower.
        with quiet():
            found = measure(Pretraining.of("scalable", [asked.data], COMMON | settings))
        runs.append(data | settings | found | {"code": code_hash(pretrain.__module__, "torch")})
        print(runs[-1], flush=True)
        record["tables"][asked.measure] = list(table(pd.DataFrame(runs)))
        write_text(asked.out, json.dumps(record, indent=1) + "\n")


if __name__ == "__main__":
    main()
