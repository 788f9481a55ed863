"""GGUF exports: what the file says, and what a real llama.cpp makes of it."""

import ast
import json
import random
import shutil
import subprocess
from pathlib import Path

import gguf
import numpy as np
import pytest
import tokenizers
from tokenizers import Regex, decoders, models, normalizers, trainers
from tokenizers import pre_tokenizers as pre

import twingpt
from model_files import ROOMY, checkpoint_of, saved_with, small_tokenizer
from small_runs import book
from support import GPT2, LLAMA, LLAMA3, QWEN2, QWEN3
from token_kinds import like_llama_2, starting
from twingpt.backend.comparing import enlarged_weights, relative_error
from twingpt.backend.loader import load_backend
from twingpt.data.tokenizers.special_tokens import SpecialTokens
from twingpt.data.tokenizers.tokenizer import END_OF_TEXT, Tokenizer
from twingpt.system.errors import UserError
from twingpt.weights.convert import convert
from twingpt.weights.opening import open_model

WORDS = [
    "the",
    "ferry's",
    "We'LL",
    "café",
    "naïve,",
    "1234567",
    "42.",
    "日本語",
    "🙂",
    "👩‍👩‍👧",
    "(x)",
]
WORDS += ["\n", "\n\n", "  ", "\t", "²½", "über", "a_b", "!?\n", "Ωμέγα"]
RANDOM = random.Random(0)
TEXT, UNSEEN = (" ".join(RANDOM.choices(WORDS, k=k)) for k in (2000, 300))
UNSEEN = f"Öl 2024 {UNSEEN} 한국어 🎉 9"
QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
EXACT = ("-fa", "off", "-ctk", "f32", "-ctv", "f32", "-t", "1")
"""llama.cpp keeps its KV cache in f16 unless it is told otherwise."""


def byte_level(*steps, words=True, normalizer=None, **options):
    inner = tokenizers.Tokenizer(models.BPE(**options))
    last = pre.ByteLevel(add_prefix_space=False, use_regex=words)
    inner.pre_tokenizer, inner.normalizer = pre.Sequence([*steps, last]), normalizer
    inner.decoder = decoders.ByteLevel()
    settings = {"special_tokens": [END_OF_TEXT, "<s>"], "initial_alphabet": last.alphabet()}
    settings["show_progress"] = False
    inner.train_from_iterator([TEXT], trainers.BpeTrainer(vocab_size=380, **settings))
    return inner


def split_by(pattern, **options):
    return byte_level(pre.Split(Regex(pattern), "isolated"), words=False, **options)


KINDS = {
    "gpt-2": lambda: Tokenizer.train([TEXT], 380).inner,
    "smollm": lambda: byte_level(pre.Digits(individual_digits=True)),
    "qwen2": lambda: split_by(QWEN_WORDS, normalizer=normalizers.NFC()),
    "llama-bpe": lambda: starting(
        split_by(QWEN_WORDS.replace(r"|\p{N}|", r"|\p{N}{1,3}|"), ignore_merges=True)
    ),
    "default": like_llama_2,
}


def fields(file):
    return {name: field.contents() for name, field in gguf.GGUFReader(file).fields.items()}


@pytest.mark.parametrize("kind", KINDS)
def test_the_file_names_the_tokenizer_that_llama_cpp_must_use(kind, tmp_path):
    tokenizer = Tokenizer(KINDS[kind]())
    convert(saved_with(tokenizer, tmp_path), "gguf", tmp_path / "a.gguf")
    found = fields(tmp_path / "a.gguf")
    assert found["tokenizer.ggml.pre"] == kind
    assert found["tokenizer.ggml.add_bos_token"] == (kind in ("llama-bpe", "default"))
    assert found["tokenizer.ggml.eos_token_id"] == tokenizer.end_of_text
    assert len(set(found["tokenizer.ggml.tokens"])) == ROOMY.vocab_size > tokenizer.vocab_size


def test_the_template_and_every_stop_token_are_in_the_file(tmp_path):
    template = "{% for message in messages %}{{ message.content }}<s>{% endfor %}"
    tokenizer = Tokenizer(byte_level(), specials=SpecialTokens(templates={"default": template}))
    tokenizer = tokenizer.stopping_at(7)
    convert(saved_with(tokenizer, tmp_path), "gguf", tmp_path / "out")
    found = fields(tmp_path / "out/model.gguf")
    assert found["tokenizer.chat_template"] == tokenizer.chat_template
    assert [found[f"tokenizer.ggml.{end}_token_id"] for end in ("eos", "eot", "eom")] == [0, 7, 1]


@pytest.mark.parametrize(
    ("inner", "reason"),
    [
        (lambda: byte_level(normalizer=normalizers.Lowercase()), "Lowercase"),
        (lambda: byte_level(pre.Digits()), "Digits"),
        (lambda: split_by(QWEN_WORDS, ignore_merges=True), "whole words first"),
        (lambda: like_llama_2(byte_fallback=False), "lacks byte fallback"),
        (lambda: tokenizers.Tokenizer(models.WordLevel({"</s>": 0}, "</s>")), "WordLevel"),
    ],
)
def test_a_tokenizer_that_llama_cpp_would_get_wrong_is_refused(inner, reason, tmp_path):
    with pytest.raises(UserError, match=f"cannot be written for llama.cpp.*{reason}"):
        convert(saved_with(Tokenizer(inner()), tmp_path), "gguf", tmp_path / "a.gguf")
    assert [entry.name for entry in tmp_path.iterdir()] == ["source"]


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        (GPT2.changed(mlp="relu2"), "mlp=relu2"),
        (GPT2.changed(mlp="gelu"), "mlp=gelu.*--approximate"),
        (QWEN3.changed(attention_output_bias=True), "attention_output_bias=true"),
        (QWEN3.changed(rope_factor=2), "rope_factor=2"),
        (LLAMA.changed(layers=0), "at least one block"),
    ],
)
def test_a_model_that_llama_cpp_would_get_wrong_is_refused(config, reason, tmp_path):
    with pytest.raises(UserError, match=f"cannot express.*{reason}"):
        convert(saved_with(small_tokenizer(), tmp_path, config), "gguf", tmp_path / "out")


@pytest.mark.parametrize(
    ("dtype", "types", "most"),
    [("f32", {"F32"}, 0), ("f16", {"F32", "F16"}, 2e-3), ("q8_0", {"F32", "F16", "Q8_0"}, 5e-2)],
)
def test_each_type_is_written_and_its_cost_is_shown(dtype, types, most, cli, tmp_path):
    source, out = checkpoint_of(ROOMY.changed(mlp_width=52), tmp_path / "a"), tmp_path / "a.gguf"
    outcome = cli("convert", source, "--to", "gguf", "--dtype", dtype, "--out", out, "--json")
    assert most / 20 <= json.loads(outcome.out)["logit_error"] <= most
    assert {tensor.tensor_type.name for tensor in gguf.GGUFReader(out).tensors} == types
    assert ("written in f16" in outcome.err) == (dtype == "q8_0")


def test_a_type_that_cannot_be_obeyed_is_refused(tmp_path):
    weights = enlarged_weights(LLAMA)
    weights["blocks.1.mlp.up.weight"][3, 4] = 1e5
    saved = open_model(checkpoint_of(LLAMA, tmp_path / "source", weights))
    for to, dtype, message in (
        ("gguf", "f16", "blk.1.ffn_up.weight has values that are too large"),
        ("gguf", "q4_0", "Did you mean q8_0"),
        ("hf", "f16", "needs --to gguf"),
    ):
        with pytest.raises(UserError, match=message):
            convert(saved, to, tmp_path / "out", dtype=dtype)


@pytest.mark.parametrize(("out", "file"), [("a.gguf", "a.gguf"), ("a", "a/model.gguf")])
def test_only_a_file_of_our_own_is_replaced_and_only_when_asked(out, file, tmp_path):
    saved, out, file = saved_with(small_tokenizer(), tmp_path), tmp_path / out, tmp_path / file
    convert(saved, "gguf", out)
    with pytest.raises(UserError, match="--overwrite"):
        convert(saved, "gguf", out)
    convert(saved, "gguf", out, dtype="f16", overwrite=True)
    assert fields(file)["general.file_type"] == gguf.LlamaFileType.MOSTLY_F16
    file.write_bytes(theirs := file.read_bytes().replace(b"twingpt", b"someone"))
    with pytest.raises(UserError, match="twingpt did not write"):
        convert(saved, "gguf", out, overwrite=True)
    assert file.read_bytes() == theirs


@pytest.fixture
def llama_cpp(unavailable, tmp_path):
    """Run one of llama.cpp's programs on a file and a prompt."""
    if not shutil.which("llama-completion"):
        unavailable("needs llama.cpp on the PATH: conda-forge has it")

    def run(program, file, prompt, *options):
        given = ("-m", file, "-p", prompt, "--no-escape", *options)
        done = subprocess.run(
            [f"llama-{program}", *map(str, given)],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=600,
        )
        assert done.returncode == 0, done.stderr.decode(errors="replace")[-2000:]
        return done.stdout.decode(errors="replace")

    return run


def logit_error(llama_cpp, saved, file, prompt):
    """Of the prompt's last position, against twingpt on the source."""
    llama_cpp("debug", file, prompt, *EXACT, "--save-logits", "--logits-output-dir", file.parent)
    theirs = np.fromfile(file.with_name(f"llamacpp-{file.stem}.bin"), np.float32)
    ids = np.array([saved.tokenizer.encode_prompt(prompt)], np.int32)
    ours = load_backend("torch").model(saved.config, saved.weights()).logits(ids)
    error = relative_error(theirs, ours[0, -1])
    print(f"{file.name}: {ids.size} tokens, logit error {error:.1e}")
    return error


@pytest.mark.slow
@pytest.mark.parametrize("kind", [*KINDS, "no merges"])
def test_llama_cpp_gives_our_token_ids(kind, llama_cpp, tmp_path):
    tokenizer = Tokenizer(KINDS[kind]()) if kind in KINDS else Tokenizer.train([TEXT], 257)
    convert(saved_with(tokenizer, tmp_path), "gguf", file := tmp_path / "a.gguf")
    text = f"{UNSEEN}{tokenizer.name(tokenizer.end_of_text)}the end"
    theirs = ast.literal_eval(llama_cpp("tokenize", file, text, "--ids", "--log-disable"))
    assert theirs == tokenizer.encode_prompt(text)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "architecture", "dtype", "most"),
    [
        # llama.cpp looks GELU up in a table of f16 values.
        (GPT2, "gpt2", "f32", 2e-3),
        (GPT2.changed(kv_heads=1, qkv_bias=False, tied=False), "gpt2", "f32", 2e-3),
        (LLAMA.changed(heads=8, norm_eps=1e-3), "llama", "f32", 1e-5),
        (
            LLAMA.changed(attention_output_bias=True, mlp_bias=True, tied=False),
            "llama",
            "f32",
            1e-5,
        ),
        (LLAMA3, "llama", "f32", 1e-5),
        (QWEN2, "llama", "f32", 1e-5),
        (QWEN2.changed(width=40), "qwen2", "f32", 1e-5),
        (QWEN3, "qwen3", "f32", 1e-5),
        (QWEN3.changed(qkv_bias=True), "qwen3", "f32", 1e-5),
        (ROOMY.changed(qk_norm=True), "qwen3", "f16", 3e-3),
        (ROOMY, "llama", "q8_0", 5e-2),
        (GPT2.changed(width=96, head_dim=32, value_dim=32), "gpt2", "q8_0", 5e-2),
    ],
)
def test_llama_cpp_gives_our_logits(config, architecture, dtype, most, llama_cpp, tmp_path):
    saved, file = saved_with(small_tokenizer(), tmp_path, config), tmp_path / "a.gguf"
    convert(saved, "gguf", file, dtype=dtype)
    assert fields(file)["general.architecture"] == architecture
    assert logit_error(llama_cpp, saved, file, "Every effort moves the ferry, 42 times over") < most


@pytest.mark.slow
def test_a_model_trained_in_jax_and_tuned_gives_one_reply_everywhere(llama_cpp, cli, tmp_path):
    import transformers

    def run(*command):
        outcome = cli(*command, "--json")
        assert outcome.code == 0, outcome.err
        return json.loads(outcome.out)

    data, base, tuned, hf, file = (tmp_path / n for n in ("data", "base", "tuned", "hf", "a.gguf"))
    (text := tmp_path / "text.txt").write_text(book() + TEXT)
    run("prepare", text, "--vocab-size", 500, "--out", data)
    sizes = "train.steps=20", "train.eval_every=0", "model.layers=1", "model.context=256"
    small = [word for setting in (*sizes, "train.batch_size=4") for word in ("--set", setting)]
    run("train", "fast", "--backend", "jax", "--data", data, "--out", base, *small)
    replies = {f"Who left at {n}?": "The ferry left the café at 6 🙂" for n in range(40)}
    rows = [{"instruction": question, "output": reply} for question, reply in replies.items()]
    (instructions := tmp_path / "rows.json").write_text(json.dumps(rows))
    eager = ("--max-epochs", 6, "--max-new-tokens", 2, "--set", "optimizer.lr=3e-3")
    run("ift", base, "--backend", "jax", "--data", instructions, "--out", tuned, *eager)
    run("convert", tuned, "--to", "hf", "--out", hf)
    run("convert", tuned, "--to", "gguf", "--out", file)

    question = "Who left the café at 17? 🎉"
    ours = run("chat", tuned, "--backend", "jax", "--prompt", question)["text"]
    assert ours.startswith("The ferry") and len(ours) < 50  # It has learned to reply and to stop.
    tokenizer = transformers.AutoTokenizer.from_pretrained(hf)
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": question}], add_generation_prompt=True, return_tensors="pt"
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(hf)
    ids = model.generate(**inputs, max_new_tokens=50)[0, inputs.input_ids.shape[1] :]
    assert tokenizer.decode(ids, skip_special_tokens=True) == ours
    chat = ("--jinja", "-cnv", "-st", "--no-display-prompt", "--temp", 0, "-n", 50, "--simple-io")
    printed = llama_cpp("completion", file, question, *chat, *EXACT)
    assert printed.replace("[end of text]", "").strip() == ours
    prompt = tokenizer.decode(inputs.input_ids[0])
    assert logit_error(llama_cpp, open_model(tuned), file, prompt) < 1e-5


@pytest.mark.slow
@pytest.mark.hub
def test_a_real_model_tuned_with_lora_gives_one_reply_everywhere(
    llama_cpp, from_hub, real_data, tmp_path
):
    import peft
    import transformers

    name, question = (
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "Name three things that a ferry carries.",
    )
    from_hub(open_model, name)
    data, run, adapter, file = (tmp_path / n for n in ("rows.json", "run", "adapter", "a.gguf"))
    data.write_text(json.dumps(json.loads(real_data("instruction-data.json").read_bytes())[:50]))
    settings = {"lora.rank": 8}
    done = twingpt.ift(name, data=data, out=run, settings=settings, max_epochs=1, max_new_tokens=2)
    assert done.epoch == 1
    twingpt.convert(run, "peft", adapter)
    twingpt.convert(run, "gguf", file)

    def reply(model, backend):
        return twingpt.load(model, backend=backend).chat(question, max_new_tokens=24).text

    ours = reply(run, "torch")
    print(repr(ours))
    assert reply(name, "torch") != ours == reply(run, "jax")
    tokenizer = transformers.AutoTokenizer.from_pretrained(adapter)
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": question}], add_generation_prompt=True, return_tensors="pt"
    )
    model = peft.AutoPeftModelForCausalLM.from_pretrained(adapter, dtype="float32")
    ids = model.generate(**inputs, max_new_tokens=24)[0, inputs.input_ids.shape[1] :]
    assert tokenizer.decode(ids, skip_special_tokens=True) == ours
    chat = ("--jinja", "-cnv", "-st", "--no-display-prompt", "--temp", 0, "-n", 24, "--simple-io")
    printed = llama_cpp("completion", file, question, *chat, "-c", 256, *EXACT)
    assert printed.replace("[end of text]", "").strip() == ours.strip()


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_a_hub_model_is_the_same_model_in_llama_cpp(name, llama_cpp, from_hub, tmp_path):
    saved, file = from_hub(open_model, name), tmp_path / f"{Path(name).name}.gguf"
    convert(saved, "gguf", file)
    theirs = ast.literal_eval(llama_cpp("tokenize", file, UNSEEN, "--ids", "--log-disable"))
    assert theirs == saved.tokenizer.encode_prompt(UNSEEN)
    assert logit_error(llama_cpp, saved, file, "Every effort moves you, in 2024") < 1e-3
