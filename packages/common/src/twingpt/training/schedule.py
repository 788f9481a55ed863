"""The learning rate of each step."""

import math

from twingpt.config import OptimizerConfig


def learning_rate(config: OptimizerConfig, step: int, steps: int) -> float:
    """For `step` of `steps`, counted from 1. It follows optax's warmup_cosine_decay_schedule."""
    done, warm = step - 1, int(config.warmup * steps)
    if done < warm:
        return config.lr * (config.initial_lr_ratio + (1 - config.initial_lr_ratio) * done / warm)
    if config.schedule == "cosine":
        height = (1 + math.cos(math.pi * (done - warm) / (steps - warm))) / 2
    elif config.schedule == "wsd":
        height = min(1.0, (steps - done) / max(config.cooldown * steps, 1))
    else:
        height = 1.0
    return config.lr * (config.final_lr_ratio + (1 - config.final_lr_ratio) * height)
