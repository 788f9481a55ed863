"""The ckpt.pt of Andrej Karpathy's nanoGPT."""

from twingpt.config import Size
from twingpt.weights.layouts.huggingface import GPT2, gpt2_names
from twingpt.weights.layouts.layout import Layout, Settings, Table
from twingpt.weights.mapping import Form, Shapes


class NanoGPTSettings(Settings):
    """`model_args`."""

    vocab_size: int
    """Often 50,304 for 50,257 tokens. The extra rows took part in its softmax, so they stay."""
    block_size: Size
    n_embd: Size
    n_layer: int
    n_head: Size
    bias: bool = True

    def describe(self, stored: Shapes) -> Table:
        return {
            "vocab_size": self.vocab_size,
            "context": self.block_size,
            "width": self.n_embd,
            "layers": self.n_layer,
            "heads": self.n_head,
            "mlp": "gelu",
            "bias": self.bias,
        }


NANOGPT = Layout("nanogpt", GPT2.signature, gpt2_names(Form()), NanoGPTSettings)
