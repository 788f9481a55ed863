"""Sampling, over either backend's decoder: one seed gives one text in both."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Annotated

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveFloat

from twingpt.backend import NOT_FINITE, Floats, Ids, Model
from twingpt.config import Section
from twingpt.data.shards.dataset import checked_ids
from twingpt.data.tokenizers.tokenizer import Skip, Tokenizer
from twingpt.system.errors import UserError


class Sampling(Section):
    max_new_tokens: Annotated[int, Field(ge=0, le=2**20)] = 100
    temperature: Annotated[float, Field(ge=0)] = 0.0
    """0 is greedy."""
    top_k: NonNegativeInt = 0
    """Keep the k likeliest tokens; 0 keeps all."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Then keep the fewest tokens that hold this share of the probability."""
    min_p: Annotated[float, Field(ge=0, le=1)] = 0.0
    """Then keep the tokens that are at least this share as likely as the likeliest."""
    repetition_penalty: PositiveFloat = 1.0
    """First of all, and also when greedy: it lowers the logits of the tokens seen so far."""
    seed: NonNegativeInt = 0


class NotFiniteError(UserError):
    """No token can be chosen."""


@dataclass(frozen=True)
class Completion:
    """The new part alone, without the stop token that may have ended it."""

    text: str
    token_ids: list[int]


OnText = Callable[[int, str], bool | None]
"""It gets a row's index and its next whole characters, and ends that row by returning True."""


class TextStream:
    """The text of new tokens. What `add` has given out is never changed by a later token."""

    def __init__(
        self, tokenizer: Tokenizer, prompt: Sequence[int] = (), *, skip: Skip = False
    ) -> None:
        """Without a `prompt` the tokens start a text. `skip` leaves special tokens out of it."""
        self.tokenizer, self.skip, self.shown = tokenizer, skip, 0
        self.ids: list[int] = []
        # Some tokenizers drop the space that opens a text, so decode behind a token of the prompt.
        # It must be whole characters: one stray byte spoils all the bytes after it.
        whole = (n for n in reversed(prompt) if not self._is_byte(n) and self._is_whole(n))
        self.lead = list(islice(whole, 1))

    def decode(self, ids: list[int]) -> str:
        decode = partial(self.tokenizer.decode, skip=self.skip)
        return decode(self.lead + ids)[len(decode(self.lead)) :]

    def add(self, token: int) -> str:
        """What the token adds, less any bytes that the next tokens may turn into other text."""
        self.ids.append(token)
        # SentencePiece's lone bytes are decoded as a run, and one bad byte spoils the whole run.
        # A token that is skipped does not end it.
        if self._is_byte(token) or (
            self.skip and not self.tokenizer.decode([token], skip=self.skip)
        ):
            return ""
        fresh = self.decode(self.ids).rstrip("\ufffd")[self.shown :]
        self.shown += len(fresh)
        return fresh

    def _is_byte(self, token: int) -> bool:
        return bool(re.fullmatch(r"<0x\w\w>", self.tokenizer.name(token)))

    def _is_whole(self, token: int) -> bool:
        return "\ufffd" not in self.tokenizer.decode([token])


def complete(
    model: Model,
    tokenizer: Tokenizer,
    prompts: Sequence[str],
    sampling: Sampling,
    on_text: OnText | None = None,
) -> list[Completion]:
    """Continue each prompt. An empty one starts as a new document does."""
    encoded = [
        tokenizer.encode_prompt(prompt) or [tokenizer.require_end_of_text()] for prompt in prompts
    ]
    texts = [
        TextStream(tokenizer, ids if prompt else ())
        for prompt, ids in zip(prompts, encoded, strict=True)
    ]
    return stream(model, encoded, texts, sampling, tokenizer.stops, on_text)


def sample_text(model: Model, tokenizer: Tokenizer, prompt: str, tokens: int) -> str:
    """A greedy sample of a model in training, which may be in any state."""
    try:
        (made,) = complete(model, tokenizer, [prompt], Sampling(max_new_tokens=tokens))
    except NotFiniteError:
        return f"{prompt}[the logits are not finite]"
    return prompt + made.text


def stream(
    model: Model,
    prompts: Sequence[Sequence[int]],
    texts: Sequence[TextStream],
    sampling: Sampling,
    stops: Collection[int],
    on_text: OnText | None = None,
) -> list[Completion]:
    """Continue each row of tokens, into its own stream of text."""

    def on_token(row: int, token: int) -> bool:
        text = texts[row].add(token)
        return bool(text and on_text and on_text(row, text))

    generated = generate(
        model,
        prompts,
        sampling,
        stop=stops,
        vocab_size=texts[0].tokenizer.vocab_size if texts else None,
        on_token=on_token if on_text else None,
    )
    completions = []
    for row, (own, ids) in enumerate(zip(texts, generated, strict=True)):
        text = own.decode(ids)
        if on_text and (rest := text[own.shown :]):
            on_text(row, rest)
        completions.append(Completion(text, ids))
    return completions


def generate(
    model: Model,
    prompts: Sequence[Sequence[int]],
    sampling: Sampling,
    *,
    stop: int | Collection[int] = (),
    vocab_size: int | None = None,
    on_token: Callable[[int, int], bool | None] | None = None,
) -> list[list[int]]:
    """Each row's new tokens. Ids from `vocab_size` on pad the table, and are never chosen.

    A row that outgrows the context sees its last `context` tokens. That shifts every position,
    so each such token costs a whole forward pass.
    """
    if not prompts or not sampling.max_new_tokens:
        return [[] for _ in prompts]
    context, rows = model.config.context, [list(prompt) for prompt in prompts]
    checked_ids(np.concatenate(rows), model.config.vocab_size, "The prompt")
    longest = max(map(len, rows)) + sampling.max_new_tokens - 1
    decoder = model.decoder(len(rows), min(bucket(longest), context))
    # Keyed on the prompt, so that a row's text does not depend on the rest of its batch.
    generators = [np.random.default_rng([sampling.seed, *row]) for row in rows]
    active = set(range(len(rows)))
    made, allowed = 0, min(vocab_size or model.config.vocab_size, model.config.vocab_size)
    stops = {stop} if isinstance(stop, int) else set(stop)

    def chosen(logits: Floats) -> list[list[int]]:
        return [
            [choose(_penalised(scores, rows[number], sampling)[:allowed], sampling, generator)]
            if number in active and np.isfinite(scores.max())
            else [NOT_FINITE]
            for number, (scores, generator) in enumerate(zip(logits, generators, strict=True))
        ]

    while active and made < sampling.max_new_tokens:
        seen = [row[-context:] if number in active else [0] for number, row in enumerate(rows)]
        last, lengths = (np.array(x, np.int32) for x in ([r[-1] for r in seen], [*map(len, seen)]))
        room = context + 1 - max(len(rows[number]) for number in active)
        if made == 0 or room < 1:
            tokens = chosen(decoder.prefill(_padded(seen, context), lengths))
        elif sampling.temperature or sampling.repetition_penalty != 1:
            tokens = chosen(decoder.step(last, lengths - 1))
        else:
            # Tokens past a text's end are wasted, so the runs grow with the text.
            count = min(decoder.greedy_run, 1 + made // 8, sampling.max_new_tokens - made, room)
            tokens = decoder.greedy(last, lengths - 1, count, allowed).tolist()
        for column in zip(*tokens, strict=True):
            made += 1
            for number in sorted(active):
                if (token := column[number]) == NOT_FINITE:
                    raise NotFiniteError(
                        "The model's logits are not finite. Its weights hold NaN, or the precision "
                        "overflows: try --precision fp32."
                    )
                if token not in stops:
                    rows[number].append(token)
                if token in stops or (on_token and on_token(number, token)):
                    active.remove(number)
    return [row[len(prompt) :] for row, prompt in zip(rows, prompts, strict=True)]


def _penalised(logits: Floats, seen: list[int], sampling: Sampling) -> Floats:
    """By transformers' rule, which counts the prompt too."""
    if (penalty := sampling.repetition_penalty) != 1:
        logits, own = logits.copy(), logits[seen]
        logits[seen] = np.where(own < 0, own * penalty, own / penalty)
    return logits


def choose(logits: Floats, sampling: Sampling, generator: np.random.Generator) -> int:
    if not sampling.temperature:
        return int(logits.argmax())
    scores = logits.astype(np.float64)
    weights = np.exp((scores - scores.max()) / sampling.temperature)
    if sampling.top_k or sampling.top_p < 1:
        ranked = np.argsort(-scores, kind="stable")[: sampling.top_k or None]
        mass = np.cumsum(weights[ranked])
        kept = np.zeros(len(weights), bool)
        kept[ranked[: np.searchsorted(mass, sampling.top_p * mass[-1]) + 1]] = True
        weights *= kept
    weights[weights < sampling.min_p] = 0  # The likeliest token has weight 1.
    # In the order of ids, not of rank: rounding that swaps two ranks must not change the draw.
    mass = np.cumsum(weights)
    return int(np.searchsorted(mass, generator.random() * mass[-1], side="right"))


def bucket(length: int) -> int:
    """The next of 32, 64, 128, 256, 384, 512, 768, 1024...: few shapes mean few compilations."""
    power = max(32, 1 << (length - 1).bit_length())
    return power * 3 // 4 if power > 256 and length <= power * 3 // 4 else power


def _padded(rows: Sequence[Sequence[int]], context: int) -> Ids:
    tokens = np.zeros((len(rows), min(bucket(max(map(len, rows))), context)), np.int32)
    for number, row in enumerate(rows):
        tokens[number, : len(row)] = row
    return tokens
