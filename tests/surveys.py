"""What the tests of several devices run in each process. Children import it by name."""

import math
import re

from small_runs import MUON, plan_of, train
from support import GPT2, random_batch
from twingpt.backend.comparing import enlarged_weights
from twingpt.training.placement import Placement

SHARDINGS = ("replicated", "fsdp")
# Seven rows fill no number of devices evenly, and each has another count of targets.
RAGGED = random_batch(GPT2, rows=7, ragged=True)
SHORT = ("train.steps=16", "train.eval_every=8")
DIAGNOSED = "train.diagnostics_every=8"
SHORT_MUON = (MUON, "optimizer.normuon=true", "train.steps=8", "train.recompute=true")


def survey(backend, devices, folder, data):
    """Train under each sharding, and look at a ragged gradient, the arrays and the traffic."""
    found = {}
    for sharding in SHARDINGS:
        setting = f"train.sharding={sharding}"
        train(folder / sharding, backend, setting, *SHORT, DIAGNOSED, data=[data], devices=devices)
        plan = plan_of(setting, data=[data])
        started = Placement(backend, "cpu", devices).start(plan.config.train)
        model = started.model(GPT2, enlarged_weights(GPT2))
        gradients, scores = model.gradients(RAGGED), model.score(RAGGED)
        trainer, batch = model.trainer(plan.config.optimizer, None, 2), plan.spec().batch_at(1)
        held, reduced = {"torch": _torch_step, "jax": _jax_step}[backend](trainer, batch)
        found[sharding] = {
            "gradients": gradients,
            "scores": scores,
            "held": held,
            "reduced": reduced,
        }
    # In two parts, so that Muon's momentum is cut into shares again.
    for stop_at in (3, None):
        settings = (*SHORT_MUON, "train.sharding=fsdp")
        train(folder / "muon", backend, *settings, data=[data], devices=devices, stop_at=stop_at)
    return found


def _torch_step(trainer, batch):
    """The numbers that this process holds after a step, and those that gloo reduced in it."""
    import torch

    with torch.profiler.profile(record_shapes=True) as profile:
        trainer.step(batch, 1e-3, 0)
    # gloo scatters by reducing the whole, so this one event covers DDP and FSDP.
    events = [event for event in profile.events() if event.name == "gloo:all_reduce"]
    (adamw,) = trainer.optimizer.rules
    held = [
        sum(getattr(tensor, "_local_tensor", tensor).numel() for tensor in tensors.values())
        for tensors in (dict(trainer.model.named_parameters()), *adamw.moments.of.values())
    ]
    return held, sum(math.prod(event.input_shapes[0]) for event in events)


def _jax_step(trainer, batch):
    """The same, from each device's buffers and from the program that XLA has compiled."""
    from unittest import mock

    from jax_gpt import step

    programs, jitted = [], step.train_step

    def recorded(*arguments):
        programs.append(jitted.lower(*arguments).compile().as_text())
        return jitted(*arguments)

    with mock.patch.object(step, "train_step", recorded):
        float(trainer.step(batch, 1e-3, 0).loss)
    loops, _, entry = programs[0].partition("\nENTRY ")
    reduction = r"= (.*) (?:all-reduce|all-reduce-start|reduce-scatter)\("
    assert not re.search(reduction, loops), "A reduction lies inside the micro-batches' loop."
    shapes = re.findall(r"f32\[([\d,]*)\]", " ".join(re.findall(reduction, entry)))
    reduced = sum(math.prod(map(int, filter(None, shape.split(",")))) for shape in shapes)
    held = [
        sum(array.addressable_shards[index].data.size for array in arrays.values())
        for arrays in (trainer.weights, *trainer.slots.moments.values())
        for index in range(len(trainer.plan.world.mesh.local_devices))
    ]
    return held, reduced
