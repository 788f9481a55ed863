"""Greedy answers to the test rows, in batches."""

import math

from twingpt.backend import Backend, Model
from twingpt.console import progress
from twingpt.data.tokenizer import Tokenizer
from twingpt.generation import Sampling, generate

# A row's cache is 75 MB for gpt2-medium, and a batch goes on until its longest answer ends.
CPU_ROWS, GPU_ROWS = 16, 32


def answer_prompts(
    backend: Backend, model: Model, tokenizer: Tokenizer, prompts: list[list[int]], new_tokens: int
) -> list[tuple[str, bool]]:
    """Each prompt's answer, and whether the model ended it."""
    order = sorted(range(len(prompts)), key=lambda index: -len(prompts[index]))
    most = CPU_ROWS if backend.memory is None else GPU_ROWS
    rows, answers = math.ceil(len(order) / math.ceil(len(order) / most)), {}
    with progress("Answering", len(order)) as advance:
        for start in range(0, len(order), rows):
            chosen = order[start : start + rows]
            batch = [prompts[index] for index in chosen]
            # Repeats fill the last batch, so that all have one shape.
            batch += batch[-1:] * (rows - len(batch))
            answers.update(zip(chosen, _answers(model, tokenizer, batch, new_tokens), strict=False))
            advance(len(chosen))
    return [answers[index] for index in range(len(prompts))]


def _answers(
    model: Model, tokenizer: Tokenizer, prompts: list[list[int]], new_tokens: int
) -> list[tuple[str, bool]]:
    # An answer stops where the context does: beyond it, the model would lose sight of the prompt.
    left = [min(new_tokens, model.config.context + 1 - len(prompt)) for prompt in prompts]

    def is_full(row: int, _token: int) -> bool:
        left[row] -= 1
        return not left[row]

    generated = generate(
        model,
        prompts,
        Sampling(max_new_tokens=new_tokens),
        stop=tokenizer.end_of_text,
        vocab_size=tokenizer.vocab_size,
        on_token=is_full,
    )
    return [(tokenizer.decode(ids), room > 0) for ids, room in zip(generated, left, strict=True)]
