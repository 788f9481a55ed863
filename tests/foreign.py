"""Other projects' models in NumPy, each in its own names and conventions.

Nothing here comes from twingpt, so a wrong name map cannot agree with it by symmetry.
Each builder returns a config, enlarged weights and the forward pass over them.
"""

import numpy as np
from scipy.special import erf, expit, softmax

VOCAB, CONTEXT, WIDTH, LAYERS, HEADS = 301, 24, 36, 2, 3
BOOK_CONFIG = {
    "vocab_size": VOCAB,
    "context_length": CONTEXT,
    "emb_dim": WIDTH,
    "n_heads": HEADS,
    "n_layers": LAYERS,
    "drop_rate": 0.1,
}


class Drawn(dict):
    """Weights that come into being when the forward pass first asks for them."""

    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __call__(self, name, *shape, std=0.1, mean=0.0):
        return self.setdefault(name, self.rng.normal(mean, std, shape).astype(np.float32))

    def table(self, name, rows):
        return self(name, rows, WIDTH, std=0.02)  # Small, so that the norm's form matters.

    def gain(self, name, *shape):
        return self(name, *shape, WIDTH, std=0.2, mean=1)

    def linear(self, name, x, outputs, bias=True):
        y = x @ self(f"{name}.weight", outputs, x.shape[-1], std=1.3 / x.shape[-1] ** 0.5).T
        return y + self(f"{name}.bias", outputs) if bias else y


def built(config, forward):
    weights = Drawn()
    forward(weights, np.zeros(1, int))
    return config, dict(weights), lambda tokens: forward(weights, tokens)


def attend(q, k, v):
    """All [time, heads, size]."""
    scores = np.einsum("thd,shd->hts", q, k) / np.sqrt(q.shape[-1])
    scores = np.where(np.tri(len(q), dtype=bool), scores, -np.inf)
    return np.einsum("hts,shd->thd", softmax(scores, -1), v).reshape(len(q), -1)


def heads(x, count=HEADS):
    return x.reshape(len(x), count, -1)


def standardised(x):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)


def gelu_tanh(x):
    return 0.5 * x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


def raschka_forward(w, tokens, qkv_bias, tied):
    def norm(name, x):
        return w.gain(f"{name}.scale") * standardised(x) + w(f"{name}.shift", WIDTH)

    table = w.table("tok_emb.weight", VOCAB)
    x = table[tokens] + w.table("pos_emb.weight", CONTEXT)[: len(tokens)]
    for at in (f"trf_blocks.{n}" for n in range(LAYERS)):
        w.setdefault(f"{at}.att.mask", 1 - np.tri(CONTEXT, dtype=np.float32))
        h = norm(f"{at}.norm1", x)
        qkv = (w.linear(f"{at}.att.W_{n}", h, WIDTH, qkv_bias) for n in ("query", "key", "value"))
        x = x + w.linear(f"{at}.att.out_proj", attend(*map(heads, qkv)), WIDTH)
        h = gelu_tanh(w.linear(f"{at}.ff.layers.0", norm(f"{at}.norm2", x), 4 * WIDTH))
        x = x + w.linear(f"{at}.ff.layers.2", h, WIDTH)
    if tied:
        w.setdefault("out_head.weight", table)
    return w.linear("out_head", norm("final_norm", x), VOCAB, bias=False)


def raschka(qkv_bias=False, tied=False):
    config = BOOK_CONFIG | {"qkv_bias": qkv_bias} | ({"tie_weights": True} if tied else {})
    return built(config, lambda w, tokens: raschka_forward(w, tokens, qkv_bias, tied))


def thomas_flax(output_bias=True, d_qk=12, d_v=12):
    def forward(w, tokens):
        def norm(name, x):
            unit = (x - x.mean(-1, keepdims=True)) / (x.std(-1, keepdims=True) + 1e-5)
            return (unit * w.gain(f"{name}.scale", 1, 1) + w(f"{name}.bias", 1, 1, WIDTH))[0]

        def linear(name, x, outputs, bias=False):
            y = x @ w(f"{name}.kernel", x.shape[-1], outputs, std=1.3 / x.shape[-1] ** 0.5)
            return y + w(f"{name}.bias", outputs) if bias else y

        x = w.table("token_embedding.embedding", VOCAB)[tokens]
        x = x + w.table("position_embedding.embedding", CONTEXT)[: len(tokens)]
        for at in (f"transformers_layers.layers.{n}" for n in range(LAYERS)):
            h = norm(f"{at}.attention_norm", x)
            sizes = {"q": d_qk, "k": d_qk, "v": d_v}
            qkv = (linear(f"{at}.attention.W_{n}", h, HEADS * size) for n, size in sizes.items())
            mixed = attend(*map(heads, qkv))
            x = x + linear(f"{at}.attention.output_projection", mixed, WIDTH, output_bias)
            h = gelu_tanh(linear(f"{at}.ffn.layers.0", norm(f"{at}.ffn_norm", x), 4 * WIDTH, True))
            x = x + linear(f"{at}.ffn.layers.2", h, WIDTH, True)
        return linear("output_head", norm("output_norm", x), VOCAB)

    return built(BOOK_CONFIG | {"qkv_bias": False}, forward)


def nanogpt(bias=True, rows=320):
    def forward(w, tokens):
        def norm(name, x):
            scaled = w.gain(f"{name}.weight") * standardised(x)
            return scaled + w(f"{name}.bias", WIDTH) if bias else scaled

        table = w.setdefault("lm_head.weight", w.table("transformer.wte.weight", rows))
        x = table[tokens] + w.table("transformer.wpe.weight", CONTEXT)[: len(tokens)]
        for at in (f"transformer.h.{n}" for n in range(LAYERS)):
            qkv = w.linear(f"{at}.attn.c_attn", norm(f"{at}.ln_1", x), 3 * WIDTH, bias)
            mixed = attend(*map(heads, np.split(qkv, 3, -1)))
            x = x + w.linear(f"{at}.attn.c_proj", mixed, WIDTH, bias)
            h = w.linear(f"{at}.mlp.c_fc", norm(f"{at}.ln_2", x), 4 * WIDTH, bias)
            x = x + w.linear(f"{at}.mlp.c_proj", h * (1 + erf(h / np.sqrt(2))) / 2, WIDTH, bias)
        return norm("transformer.ln_f", x) @ table.T

    sizes = {"n_layer": LAYERS, "n_head": HEADS, "n_embd": WIDTH, "block_size": CONTEXT}
    return built(sizes | {"bias": bias, "vocab_size": rows, "dropout": 0.2}, forward)


def scratch_llama():
    n_head, n_kv_head, size, d_ff, base, eps = 6, 2, 6, 52, 500.0, 1e-4

    def rotated(x):
        """Neighbours are the two parts of a complex number."""
        angles = np.arange(len(x))[:, None, None] * base ** (-np.arange(0, size, 2) / size)
        turned = (x[..., 0::2] + 1j * x[..., 1::2]) * np.exp(1j * angles)
        return np.stack([turned.real, turned.imag], -1).reshape(x.shape)

    def forward(w, tokens):
        def norm(name, x):
            return w.gain(f"{name}.weight") * x / np.sqrt((x**2).mean(-1, keepdims=True) + eps)

        table = w.table("tok_emb.weight", VOCAB)
        x, group = table[tokens], np.arange(n_head) // (n_head // n_kv_head)
        for at in (f"blocks.{n}" for n in range(LAYERS)):
            h = norm(f"{at}.attn_norm", x)
            q, k, v = (
                heads(w.linear(f"{at}.attn.w{name}", h, count * size, False), count)
                for name, count in (("q", n_head), ("k", n_kv_head), ("v", n_kv_head))
            )
            mixed = attend(rotated(q), rotated(k)[:, group], v[:, group])
            x = x + w.linear(f"{at}.attn.wo", mixed, WIDTH, False)
            h = norm(f"{at}.mlp_norm", x)
            gate, up = (w.linear(f"{at}.mlp.{name}", h, d_ff, False) for name in ("gate", "up"))
            x = x + w.linear(f"{at}.mlp.down", gate * expit(gate) * up, WIDTH, False)
        return norm("norm", x) @ table.T

    sizes = {"vocab_size": VOCAB, "d_model": WIDTH, "n_layer": LAYERS, "max_seq_len": CONTEXT}
    parts = {"n_head": n_head, "n_kv_head": n_kv_head, "d_ff": d_ff}
    return built(sizes | parts | {"rope_base": base, "norm_eps": eps}, forward)
