"""The decoder. The config picks the parts: GPT-2, Llama and all between are this one class."""

import re
from collections.abc import Callable

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from torch_gpt.attention import Attention, LayerCache, State
from torch_gpt.layers import BUILDER, MLP, Head, Rotation, make_norm, rope_rotation
from twingpt.config import Kind, ModelConfig, initial_bias, initial_std

BUILT_IN = re.compile(
    r"\w+_embedding|head|blocks\.\d+\.(attention\.(query|key|value|output)|mlp\.(gate|up|down))"
)
KINDS: dict[str, Kind] = {"output": "residual_matrix", "down": "residual_matrix", "head": "head"}


class GPT(nn.Module):
    """Its `state_dict` has twingpt's canonical names, so a checkpoint loads as it is.

    `recompute` turns on activation checkpointing. `residual_dtype` is for use under autocast: the
    residual stream is stored in that type, while the norms still compute in fp32. `block` is a
    subclass of `Block` to build the layers from.
    """

    after_block: Callable[[State], None] | None = None
    """In training, this takes the terms of the loss that a block has written to the state."""

    def __init__(
        self,
        config: ModelConfig,
        *,
        block: "type[Block] | None" = None,
        recompute: bool | None = None,
        residual_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.config, builder = config, BUILDER.get()
        self.recompute = builder.recompute if recompute is None else recompute
        self.residual_dtype = residual_dtype or builder.residual_dtype
        self.norm_dtype = torch.float32 if self.residual_dtype else None
        self.token_embedding = nn.Embedding(config.vocab_size, config.width)
        self.position_embedding = (
            nn.Embedding(config.context, config.width) if config.positions == "learned" else None
        )
        self.dropout = nn.Dropout(config.dropout)
        block = block or Block
        blocks = [block(config, self.norm_dtype) for _ in range(config.layers)]
        for layer in config.sliding_layers:
            blocks[layer].attention.window = config.sliding_window
        self.blocks = nn.ModuleList(blocks)
        self.final_norm = make_norm(config) if config.final_norm else nn.Identity()
        self.head = (
            None if config.tied else nn.Linear(config.width, config.vocab_size, config.head_bias)
        )
        builder.initialise(self, self._initialise)

    def forward(self, tokens: Int[Tensor, "batch time"]) -> Float[Tensor, "batch time vocab"]:
        hidden, cap = self.hidden(tokens), self.config.logit_cap
        if self.head is None:
            return self.output_head()(hidden)
        logits: Tensor = self.head(hidden).float()
        return cap * torch.tanh(logits / cap) if cap else logits

    def hidden(
        self,
        tokens: Int[Tensor, "batch time"],
        cache: list[LayerCache] | None = None,
        positions: Int[Tensor, "batch 1"] | None = None,
    ) -> Float[Tensor, "batch time width"]:
        """All but the head. With `positions`, each row adds one token to what `cache` holds."""
        if tokens.shape[1] > self.config.context:
            raise ValueError(f"{tokens.shape[1]} tokens exceed the context, {self.config.context}")
        at = torch.arange(tokens.shape[1], device=tokens.device)[None]
        at = at if positions is None else positions
        x = self.token_embedding(tokens)
        if self.position_embedding is not None:
            x = x + self.position_embedding(at)
        x = self.dropout(x).to(dtype=self.residual_dtype)
        rotation = rope_rotation(self.config, at) if self.config.positions == "rope" else None
        state = State(tokens=tokens)
        for index, block in enumerate(self.blocks):
            if self.recompute and torch.is_grad_enabled():
                x, state = checkpoint(_on_a_copy, block, x, state, rotation, use_reentrant=False)
            else:
                x = block(x, state, rotation, cache[index] if cache else None, positions)
            if self.after_block is not None:
                self.after_block(state)
        normed: Tensor = self.final_norm(x.to(dtype=self.norm_dtype))
        return normed

    def output_head(self) -> Head:
        if self.head is None:
            return Head(self.token_embedding.weight, None, self.config.logit_cap)
        return Head(self.head.weight, self.head.bias, self.config.logit_cap)

    def _initialise(self) -> None:
        """The config's init, from torch's generator. twingpt's own runs load NumPy's draws."""
        config = self.config
        for name, module in self.named_modules():
            if not BUILT_IN.fullmatch(name):  # What a subclass of Block adds keeps its own init.
                continue
            if isinstance(module, nn.Embedding):
                nn.init.normal_(module.weight, std=initial_std(config, "embedding", config.width))
            elif isinstance(module, nn.Linear):
                kind = KINDS.get(name.rpartition(".")[2], "matrix")
                if not (std := initial_std(config, kind, module.in_features)):
                    nn.init.zeros_(module.weight)
                elif config.init == "flax":  # The divisor makes up for what the cut takes away.
                    wide = std / 0.8796256610342398
                    nn.init.trunc_normal_(module.weight, std=wide, a=-2 * wide, b=2 * wide)
                elif config.init != "torch":
                    nn.init.normal_(module.weight, std=std)
                if module.bias is not None and config.init != "torch":
                    nn.init.constant_(module.bias, initial_bias(config, name))


def _on_a_copy(
    block: nn.Module, x: Tensor, state: State, rotation: Rotation | None
) -> tuple[Tensor, State]:
    """The backward pass runs the block again, and it must find the state as it was."""
    state = State(state)
    return block(x, state, rotation, None, None), state


class Block(nn.Module):
    """Its parts may be replaced. A subclass may take `(x, state, *rest)` and pass `rest` on."""

    def __init__(self, config: ModelConfig, norm_dtype: torch.dtype | None = None) -> None:
        super().__init__()
        has_mlp = config.mlp != "none"
        self.shortcuts, self.norm_dtype = config.shortcuts, norm_dtype
        self.attention_norm = make_norm(config) if config.block_norms else nn.Identity()
        self.attention = Attention(config)
        self.mlp_norm = make_norm(config) if config.block_norms and has_mlp else nn.Identity()
        self.mlp = MLP(config) if has_mlp else None
        self.dropout = nn.Dropout(config.dropout)

    def forward(
        self,
        x: Float[Tensor, "batch time width"],
        state: State,
        rotation: Rotation | None,
        cache: LayerCache | None,
        positions: Int[Tensor, "batch 1"] | None,
    ) -> Float[Tensor, "batch time width"]:
        normed = self.attention_norm(x.to(dtype=self.norm_dtype))
        x = self._join(x, self.attention(normed, state, rotation, cache, positions))
        if self.mlp is not None:
            x = self._join(x, self.mlp(self.mlp_norm(x.to(dtype=self.norm_dtype))))
        return x

    def _join(self, x: Tensor, branch: Tensor) -> Tensor:
        # The residual stream keeps its own type when the branch ran in half precision.
        kept: Tensor = self.dropout(branch)
        return x + kept if self.shortcuts else kept.to(x.dtype)
