"""llama.cpp as a baseline for decoding, on the GGUF file that `convert` would write."""

import json
import shutil
import subprocess
import tempfile
from pathlib import Path

from twingpt.backend.parameters import initial_weights
from twingpt.bench.work import Work, decoding
from twingpt.config import Config
from twingpt.data.tokenizers.tokenizer import Tokenizer
from twingpt.system import machine
from twingpt.weights.layouts import gguf_export
from twingpt.weights.layouts.layout import Export, Notes
from twingpt.weights.refit import obstacle, plan, refit

PROGRAM, BYTES_ONLY = "llama-batched-bench", 257


def why_absent(config: Config) -> str | None:
    if not shutil.which(PROGRAM):
        return f"{PROGRAM} is not on the PATH"
    refusal = obstacle(config.model, gguf_export.target(config.model))
    return refusal.reason if refusal else None


def llama_cpp_work(config: Config, scratch: Path) -> Work:
    """It times itself, without loading the file and without choosing tokens."""
    target, folder = gguf_export.target(config.model), Path(tempfile.mkdtemp(dir=scratch))
    fitted = plan(config.model, target).config
    weights = refit(initial_weights(config.model, 0), config.model, fitted)
    dtype = "f16" if config.train.precision in ("bf16", "fp16") else "f32"
    target.write(
        folder, Export(fitted, weights, Notes(), Tokenizer.train(["a"], BYTES_ONLY), dtype)
    )
    prompts, new = decoding(config, "decode")
    rows, length = len(prompts), len(prompts[0])
    options = f"-c {rows * (length + new)} -npp {length} -ntg {new} -ngl 0 -t {machine.cores()}"
    command = [PROGRAM, "-m", str(folder / gguf_export.GGUF_FILE), *options.split()]

    def run(times: int) -> float:
        """The first of its passes only warms up."""
        passes = "-npl", ",".join([str(rows)] * (times + 1)), "--output-format", "jsonl"
        done = subprocess.run([*command, *passes], capture_output=True, text=True, errors="replace")
        results = [line for line in done.stdout.splitlines() if line.startswith("{")]
        if len(results) <= times:
            raise RuntimeError(done.stderr)
        return sum(float(json.loads(line)["t"]) for line in results[1:])

    return Work(run, rows * new, peak_memory=lambda: None)
