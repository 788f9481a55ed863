"""Prepared data: its manifest, and each split as one long array of tokens that stays on disk."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal, get_args

import numpy as np
from numpy.typing import NDArray
from pydantic import NonNegativeInt

from twingpt.data.tokenizer import TOKENIZER_FILE, Tokenizer
from twingpt.errors import UserError
from twingpt.files import sha256_file, sha256_text
from twingpt.records import Record, StoredRecord

MANIFEST_FILE = "manifest.json"
Split = Literal["train", "val", "test"]
SPLITS: tuple[Split, ...] = get_args(Split)
Separator = Literal["before", "after"]


class Shard(Record):
    """Little-endian tokens in any file, so that a foreign one is used in place."""

    path: str
    """Relative to the data's folder, or absolute."""
    offset: NonNegativeInt = 0
    dtype: Literal["uint16", "uint32"]
    count: NonNegativeInt
    sha256: str
    """Of the tokens. For a large foreign file: of its count and of samples spread through it."""


class Source(Record):
    name: str
    sha256: str | None
    """None for a stream."""


class Manifest(StoredRecord):
    sources: list[Source]
    documents: NonNegativeInt
    vocab_size: NonNegativeInt
    tokenizer_sha256: str
    end_of_text: NonNegativeInt | None
    separator: Separator
    shards: dict[Split, list[Shard]]
    recipe: str = ""
    """A hash of the sources and settings, by which `prepare` knows that its work is done."""

    def tokens(self, split: Split) -> int:
        return sum(shard.count for shard in self.shards.get(split, ()))


class DataSummary(Record):
    """How runs and results name their data."""

    sources: list[Source]
    sha256: str
    """Of the tokens of all splits: the same wherever the data lies."""
    vocab_size: int
    tokens: dict[Split, int]

    def __str__(self) -> str:
        names = [source.name for source in self.sources]
        shown = ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
        return (
            f"{shown} ({self.tokens['train']:,} training tokens, vocabulary {self.vocab_size:,}, "
            f"hash {self.sha256[:10]})"
        )


class Tokens:
    """Shards end to end. They are read, not mapped, so that memory stays flat on any size."""

    def __init__(self, shards: Sequence[Shard], folder: Path = Path()) -> None:
        self.shards, self.folder = list(shards), folder
        self.starts = np.cumsum([0, *(shard.count for shard in shards)], dtype=object).tolist()
        for shard in shards:
            path, needed = folder / shard.path, shard.offset + shard.count * _dtype(shard).itemsize
            if not path.is_file():
                raise UserError(f"The shard {path} is missing. Restore it, or prepare again.")
            if (size := path.stat().st_size) < needed:
                raise UserError(
                    f"The shard {path} is truncated: it has {size:,} of {needed:,} bytes. "
                    "Restore it, or prepare again."
                )

    def __len__(self) -> int:
        return int(self.starts[-1])

    def read(self, start: int = 0, stop: int | None = None) -> NDArray[np.int64]:
        stop = len(self) if stop is None else min(stop, len(self))
        parts = [np.empty(0, np.int64)]
        for shard, first in zip(self.shards, self.starts, strict=False):
            low, high = max(start - first, 0), min(stop - first, shard.count)
            if low < high:
                offset = shard.offset + low * _dtype(shard).itemsize
                parts.append(
                    np.fromfile(self.folder / shard.path, _dtype(shard), high - low, offset=offset)
                )
        return np.concatenate(parts)


@dataclass(frozen=True)
class Dataset:
    path: Path
    manifest: Manifest
    splits: dict[Split, Tokens]

    @cached_property
    def tokenizer(self) -> Tokenizer:
        file = self.path / TOKENIZER_FILE
        if not file.is_file() or sha256_file(file) != self.manifest.tokenizer_sha256:
            raise UserError(f"{file} is missing or has changed. Restore it, or prepare again.")
        return Tokenizer.load(file, self.manifest.end_of_text)

    @cached_property
    def summary(self) -> DataSummary:
        manifest = self.manifest
        hashes = [[shard.sha256 for shard in manifest.shards.get(split, ())] for split in SPLITS]
        return DataSummary(
            sources=manifest.sources,
            sha256=sha256_text(repr(hashes)),
            vocab_size=manifest.vocab_size,
            tokens={split: manifest.tokens(split) for split in SPLITS},
        )


def open_dataset(path: str | Path) -> Dataset:
    path = Path(path)
    if not (path / MANIFEST_FILE).is_file():
        problem = f"has no {MANIFEST_FILE}" if path.exists() else "does not exist"
        raise UserError(
            f"{path} {problem}, so it is not prepared data. Make some with: "
            "twingpt prepare INPUT --out DATA"
        )
    manifest = Manifest.read(path / MANIFEST_FILE)
    return Dataset(path, manifest, {s: Tokens(manifest.shards.get(s, []), path) for s in SPLITS})


def checked_ids(tokens: NDArray[np.integer], vocab_size: int, origin: object) -> NDArray[np.int32]:
    """A table lookup out of range gives NaN in JAX and a device assert in torch."""
    if tokens.size and (largest := int(tokens.max())) >= vocab_size:
        raise UserError(
            f"{origin} holds the token id {largest:,}, but the model's vocabulary ends at "
            f"{vocab_size - 1:,}. Use the model's own tokenizer, or raise model.vocab_size."
        )
    return tokens.astype(np.int32)


def _dtype(shard: Shard) -> np.dtype[np.unsignedinteger]:
    return np.dtype(shard.dtype).newbyteorder("<")
