"""DATA_OR_FILE, as tokens of the model that is to be scored."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from twingpt.console import note
from twingpt.data.dataset import SPLITS, Dataset, Tokens, open_dataset
from twingpt.data.sources import read_documents
from twingpt.data.token_files import token_shard
from twingpt.data.tokenizer import Tokenizer
from twingpt.errors import UserError, suggestion
from twingpt.evals.heldout import InMemory, Passage

READ = 2**20


def open_passage(
    path: Path,
    tokenizer: Tokenizer,
    *,
    split: str | None = None,
    offset: int = 0,
    limit: int | None = None,
    text_field: str = "text",
    encoding: str = "utf-8",
) -> Passage:
    """From prepared data, a token file or a text file. Nothing is put before a lone document."""
    name = str(path)
    if path.is_dir():
        data = open_dataset(path)
        tokens = held_out_split(data, split)
        if data.tokenizer.fingerprint == tokenizer.fingerprint:
            return Passage.of(name, tokens, offset, limit)
        note(f"{path} was prepared with another tokenizer; its text is encoded with the model's.")
        documents = decoded_documents(data, tokens)
    elif not path.exists():
        raise UserError(f"{path} does not exist. Give prepared data, a text file or a token file.")
    elif shard := token_shard(path):
        return Passage.of(name, Tokens([shard]), offset, limit)
    else:
        documents = read_documents(path, text_field=text_field, encoding=encoding)
    parts: list[np.ndarray] = [np.empty(0, np.int64)]
    total = 0
    for document in documents:
        if len(parts) > 1:
            parts.append(np.array([tokenizer.require_end_of_text()]))
        parts.append(np.array(tokenizer.encode(document), np.int64))
        total += len(parts[-1])
        if limit and total > offset + limit:
            break
    return Passage.of(name, InMemory(np.concatenate(parts)), offset, limit)


def held_out_split(data: Dataset, split: str | None) -> Tokens:
    if split is None and not len(data.splits["test"]) and len(data.splits["val"]):
        note(f"{data.path} has no test split; using its validation split.")
        return data.splits["val"]
    for known in SPLITS:
        if known == (split or "test"):
            return data.splits[known]
    raise UserError(f"There is no split '{split}'. {suggestion(str(split), SPLITS)}")


def decoded_documents(data: Dataset, tokens: Tokens) -> Iterator[str]:
    """The text that the tokens stand for, parted where the separators were."""
    rest = np.empty(0, np.int64)
    for start in range(0, len(tokens), READ):
        ids = np.concatenate([rest, tokens.read(start, start + READ)])
        *whole, rest = np.split(ids, np.flatnonzero(ids == data.manifest.end_of_text) + 1)
        yield from (data.tokenizer.decode(part[:-1]) for part in whole if len(part) > 1)
    if len(rest):
        yield data.tokenizer.decode(rest)
