"""`nox -s gpu`, or `pytest -m gpu`. Each command is a process of its own, as a user's would be.

A backend that finds no GPU is skipped. TWINGPT_TEST_JAX_PYTHON names JAX's interpreter where that
has its own environment, and TWINGPT_TEST_DEVICE=cpu rehearses the tests without a GPU.
"""

import json
import os
import subprocess
import sys
from functools import cache

import numpy as np
import pytest

from small_runs import CALM, command, gap, latest, losses
from support import BACKENDS

pytestmark = pytest.mark.gpu

GPU = os.environ.get("TWINGPT_TEST_DEVICE", "gpu")
PYTHONS = {
    "torch": sys.executable,
    "jax": os.environ.get("TWINGPT_TEST_JAX_PYTHON", sys.executable),
}
# The tests share the card, and use the XLA flags that users get, not those of the CPU's tests.
ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "XLA_FLAGS"}
ENVIRONMENT["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
BF16 = "train.precision=bf16"
PLAIN = tuple(f"train.{key}=false" for key in ("cuda_graph", "fused_loss", "fused_qkv", "compile"))
KERNELS = """
import pathlib, sys
from twingpt.bench.work import model_work
from twingpt.config.loading import load_config, parse_settings
settings = ["train.precision=bf16", "train.batch_size=2", "model.layers=1"]
settings.append("train.cuda_graph=false")
work = model_work("train", load_config("llama-22m", parse_settings(settings)), sys.argv[1], "gpu")
work.run(2)
with work.profile(pathlib.Path(sys.argv[2])):
    work.run(1)
"""


def python(backend, *arguments):
    words = [PYTHONS[backend], *map(str, arguments)]
    return subprocess.run(words, capture_output=True, text=True, env=ENVIRONMENT)


def twingpt(backend, *arguments):
    ended = python(backend, "-m", "twingpt", *arguments, "--json")
    assert ended.stdout, ended.stderr
    return json.loads(ended.stdout), ended.stderr


@cache
def has_gpu(backend):
    found = twingpt(backend, "doctor")[0]["backends"] if GPU == "gpu" else None
    return found is None or any(one["name"] == backend and one["on_gpu"] for one in found)


@pytest.fixture(params=BACKENDS)
def backend(request):
    if not has_gpu(request.param):
        pytest.skip(f"{request.param} finds no GPU")
    return request.param


def trained(out, backend, device, *settings, stop_at=50, may_fall_back=False):
    """A path that fell back would pass every test of its results, so that is a failure here."""
    asked = *command(out, backend, *CALM, *settings), "--device", device, "--stop-at", stop_at
    notes = twingpt(backend, *asked)[1]
    assert may_fall_back or "Running without" not in notes, notes
    return out


@pytest.mark.parametrize(
    ("precision", "limit"), [("bf16", 0.02), ("fp32", 1e-3), ("fp16", 0.02), ("tf32", 0.02)]
)
def test_training_follows_the_cpus_curve(backend, precision, limit, tmp_path):
    run = trained(tmp_path / "gpu", backend, GPU, f"train.precision={precision}")
    used = latest(run).progress.segments[0].backend.precision
    assert used == precision or (GPU, precision) == ("cpu", "tf32")
    assert gap(run, trained(tmp_path / "cpu", backend, "cpu")) < limit


def test_the_tuned_paths_follow_the_plain_one_with_a_head_bias_and_a_cap(backend, tmp_path):
    settings = BF16, "model.tied=false", "model.head_bias=true", "model.logit_cap=5"
    tuned = trained(tmp_path / "tuned", backend, GPU, *settings, "train.residual_precision=bf16")
    assert gap(tuned, trained(tmp_path / "plain", backend, GPU, *settings, *PLAIN)) < 0.02


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_the_recipes_parts_and_a_window_follow_the_cpus_curve(backend, precision, tmp_path):
    model = "mlp=swiglu", "positions=rope", "norm=rmsnorm", "qk_norm=true", "sliding_window=32"
    optimizer = "name=muon", "muon_head=true", "normuon=true"
    settings = *(f"model.{one}" for one in model), *(f"optimizer.{one}" for one in optimizer)
    run = trained(tmp_path / "gpu", backend, GPU, *settings, f"train.precision={precision}")
    assert gap(run, trained(tmp_path / "cpu", backend, "cpu", *settings)) < 0.02


def test_check_and_parity_pass(backend):
    assert twingpt(backend, "check", "tiny", "--backend", backend, "--device", GPU)[0]["passed"]
    if backend == "torch" and has_gpu("jax"):
        other = "--python", f"jax={PYTHONS['jax']}"
        assert twingpt(backend, "parity", "llama-22m", "--device", GPU, *other)[0]["passed"]


def test_a_run_moves_from_the_gpu_to_the_cpu_and_back(backend, tmp_path):
    for device, stop_at in ((GPU, 17), ("cpu", 33), (GPU, 50)):
        run = trained(tmp_path / "moved", backend, device, stop_at=stop_at)
    assert gap(run, trained(tmp_path / "unbroken", backend, GPU)) < 1e-3


def test_muon_and_dropout_train_in_bf16(backend, tmp_path):
    settings = (BF16, "optimizer.name=muon", "model.dropout=0.1")
    curve = losses(trained(tmp_path, backend, GPU, *settings, may_fall_back=True))
    assert np.isfinite(curve).all() and curve[-1] < curve[0] - 0.5


@pytest.mark.parametrize("flags", [[], ["--compile"]])
def test_decoding_gives_the_cpus_tokens(backend, flags, tmp_path):
    asked = ["generate", trained(tmp_path, backend, "cpu"), "--backend", backend]
    asked += ["--prompt", "The ferry", "--prompt", "A", "--max-new-tokens", 60]
    found = twingpt(backend, *asked, "--device", GPU, *flags)[0]
    assert found == twingpt(backend, *asked, "--device", "cpu")[0]


@pytest.mark.skipif(GPU != "gpu", reason="a CPU has no such kernels")
def test_the_fused_kernels_are_the_ones_that_run(backend, tmp_path):
    ended = python(backend, "-c", KERNELS, backend, tmp_path)
    assert ended.returncode == 0, ended.stderr
    traces = b"".join(file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
    # Names of kernels on the device, forward and backward: cuDNN's, or else flash attention's.
    assert b"flash_fprop" in traces or b"flash_fwd" in traces
    assert b"flash_bprop" in traces or b"flash_bwd" in traces
    assert backend != "torch" or b"loss_and_gradient" in traces
