"""`twingpt prepare`."""

from typing import Annotated

import typer

from twingpt.cli.options import JsonOption, OutOption, TokenizerOption, show


def prepare(
    out: OutOption,
    inputs: Annotated[list[str] | None, typer.Argument(metavar="[INPUT]...")] = None,
    tokenizer: TokenizerOption = None,
    vocab_size: Annotated[int | None, typer.Option(help="Train a BPE of this size.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Turn text into tokens for training, validation and test."""
    from twingpt.data import prepare as work

    settings = work.PrepareSettings(tokenizer=tokenizer, vocab_size=vocab_size)
    data = work.prepare(inputs or [], out, settings)
    tokens = data.summary.tokens
    show(as_json, {"documents": data.manifest.documents, "tokens": sum(tokens.values())}, str(tokens))
