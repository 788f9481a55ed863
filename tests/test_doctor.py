"""`twingpt doctor`, with a stand-in for the NVIDIA driver's tool."""

import json
import os
import sys

import pytest
from torch.cpu import _is_avx512_bf16_supported

from support import fake_workers


@pytest.fixture
def diagnose(cli, tmp_path, monkeypatch):
    fake_workers(monkeypatch)

    def run(nvidia_smi=None, packages=()):
        monkeypatch.setenv("PATH", str(tmp_path) if nvidia_smi else os.devnull)
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{nvidia_smi}\n")
        (tmp_path / "nvidia-smi").chmod(0o755)
        for name in packages:
            (folder := tmp_path / f"{name.replace('-', '_')}-1.dist-info").mkdir()
            (folder / "METADATA").write_text(f"Name: {name}\nVersion: 1\n")
        monkeypatch.syspath_prepend(tmp_path)
        found = json.loads(cli("doctor", "--json").out)
        if any(backend["on_gpu"] for backend in found["backends"]):
            pytest.skip("needs a machine without a GPU")
        return cli("doctor")

    return run


def test_a_sound_machine_shows_each_backends_kernel_and_precision(diagnose):
    outcome = diagnose()
    assert outcome.code == 0 and "No problems found." in outcome.out
    precision = "bf16" if sys.platform == "linux" and _is_avx512_bf16_supported() else "fp32"
    assert f"in {precision}; blocked causal (XLA) attention" in outcome.out


@pytest.mark.parametrize(("driver", "extra"), [("550.54.15", "cuda12"), ("580.65", "cuda13")])
def test_a_gpu_that_the_backends_cannot_see_gets_the_build_for_its_driver(driver, extra, diagnose):
    outcome = diagnose(f"echo 'NVIDIA H200, {driver}'")
    assert outcome.code == 1 and f'pip install ".[{extra}]"' in outcome.out
    assert "torch cannot see it" in outcome.out and "jax cannot see it" in outcome.out


def test_a_broken_driver_is_named(diagnose):
    assert "no working driver" in diagnose("echo 'Failed to initialize NVML'; exit 9").out


def test_cuda_libraries_that_collide_are_named_once(diagnose):
    outcome = diagnose(packages=["nvidia-cudnn-cu12", "nvidia-cudnn-cu13"])
    assert outcome.out.count("collide: nvidia-cudnn-cu12, nvidia-cudnn-cu13") == 1
    assert "nox -s train_torch train_jax" in outcome.out


def test_a_backend_that_crashes_is_a_finding(cli, tmp_path):
    (crashing := tmp_path / "python").write_text("#!/bin/sh\nexit 139\n")
    crashing.chmod(0o755)
    outcome = cli("doctor", "--python", f"jax={crashing}", "--python", f"torch={crashing}")
    assert outcome.code == 1 and "jax does not start" in outcome.out and "139" in outcome.out
