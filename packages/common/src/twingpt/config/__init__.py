"""Settings: their schema, the presets, and loading them from TOML files and `--set`."""

from twingpt.config.model import Init, ModelConfig
from twingpt.config.scaling import Kind, initial_bias, initial_std
from twingpt.config.schema import (
    LENGTHS,
    TRACKERS,
    CodeConfig,
    Config,
    LoraConfig,
    OptimizerConfig,
    Precision,
    ResidualPrecision,
    Sharding,
    Switch,
    TrainConfig,
)
from twingpt.config.section import BelowOne, Fraction, Section, Size

__all__ = [
    "LENGTHS",
    "TRACKERS",
    "BelowOne",
    "CodeConfig",
    "Config",
    "Fraction",
    "Init",
    "Kind",
    "LoraConfig",
    "ModelConfig",
    "OptimizerConfig",
    "Precision",
    "ResidualPrecision",
    "Section",
    "Sharding",
    "Size",
    "Switch",
    "TrainConfig",
    "initial_bias",
    "initial_std",
]
