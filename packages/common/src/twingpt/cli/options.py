"""Arguments that several commands share, and how a command prints its result."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import typer

ModelArgument = Annotated[
    str,
    typer.Argument(
        metavar="MODEL",
        help="A run, a checkpoint, a converted or Hugging Face folder, or a hub name.",
    ),
]
ConfigArgument = Annotated[
    str, typer.Argument(metavar="CONFIG", help="A preset's name or a TOML file.")
]
BackendOption = Annotated[
    str | None, typer.Option(help="torch or jax. Default: the first of them that is installed.")
]
DeviceOption = Annotated[str, typer.Option(help="auto, cpu or gpu.")]
PrecisionOption = Annotated[str, typer.Option(help="auto, fp32, tf32, bf16 or fp16.")]
OutOption = Annotated[Path, typer.Option(help="The folder to write.")]
SetOption = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change one setting. May be repeated."),
]
TokenizerOption = Annotated[
    str | None, typer.Option(help="A tokenizer.json, a folder that holds one, or a hub name.")
]
EncodingOption = Annotated[str, typer.Option(help="The encoding of the input files.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]


def show(as_json: bool, result: Mapping[str, object], text: str) -> None:
    print(json.dumps(result, allow_nan=False) if as_json else text)
