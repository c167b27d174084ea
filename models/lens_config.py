"""The config of a transformer, in the names of TransformerLens 3, which stored configs use too."""

import math
from dataclasses import dataclass, fields
from typing import Any, Self

import torch

REAL_INPUT = "real_input"
"""The one field that is not `HookedTransformerConfig`'s: tokens are `[batch, pos, d_vocab]`."""

INERT = {
    *("use_attn_result", "use_split_qkv_input", "use_attn_in", "use_hook_mlp_in"),
    *("use_hook_tokens", "device", "model_name", "seed", "n_params", "layer_norm_folding"),
    *("init_mode", "init_weights", "initializer_range", "tie_word_embeddings"),
    *("tokenizer_name", "tokenizer_prepends_bos", "default_prepend_bos", "trust_remote_code"),
    *("from_checkpoint", "checkpoint_index", "checkpoint_label_type", "checkpoint_value"),
}
"""The fields of a `HookedTransformerConfig` that don't change the logits."""


@dataclass
class LensConfig:
    """`HookedTransformerConfig`'s fields, defaults and meanings. A size of -1 is worked out."""

    n_layers: int
    d_model: int
    d_head: int
    n_ctx: int
    d_vocab: int
    d_vocab_out: int = -1
    n_heads: int = -1
    d_mlp: int | None = None
    attn_only: bool = False
    act_fn: str = "relu"
    normalization_type: str | None = "LN"
    eps: float = 1e-5
    attention_dir: str = "causal"
    use_attn_scale: bool = True
    attn_scale: float = -1.0
    scale_attn_by_inverse_layer_idx: bool = False
    positional_embedding_type: str = "standard"
    rotary_dim: int | None = None
    rotary_base: float | int = 10_000
    rotary_adjacent_pairs: bool = False
    original_architecture: str | None = None
    real_input: bool = False
    dtype: torch.dtype = torch.float32

    # These are only passed on to TransformerLens.
    model_name: str = "custom"
    initializer_range: float = -1.0
    tie_word_embeddings: bool = False
    default_prepend_bos: bool = True
    tokenizer_prepends_bos: bool | None = None
    use_attn_result: bool = False
    use_split_qkv_input: bool = False
    use_attn_in: bool = False
    use_hook_mlp_in: bool = False
    use_hook_tokens: bool = False

    # Only TransformerLens can run a model in which one of these is set.
    n_key_value_heads: int | None = None
    ungroup_grouped_query_attention: bool = False
    gated_mlp: bool = False
    parallel_attn_mlp: bool = False
    final_rms: bool = False
    uses_rms_norm: bool = False
    post_embedding_ln: bool = False
    use_normalization_before_and_after: bool = False
    use_qk_norm: bool = False
    clip_qkv: float | None = None
    attn_scores_soft_cap: float = -1.0
    output_logits_soft_cap: float = -1.0
    use_local_attn: bool = False
    window_size: int | None = None
    attn_types: list[Any] | None = None
    use_attention_sinks: bool = False
    use_logn_attn: bool = False
    train_seq_length: int | None = None
    num_experts: int | None = None
    experts_per_token: int | None = None
    norm_topk_prob: bool = False
    relative_attention_max_distance: int | None = None
    relative_attention_num_buckets: int | None = None
    decoder_start_token_id: int | None = None
    rotary_base_local: float | int | None = None
    rotary_scaling_factor: float = 1.0
    use_dynamic_ntk_rope: bool = False
    use_NTK_by_parts_rope: bool = False
    NTK_by_parts_low_freq_factor: float = 1.0
    NTK_by_parts_high_freq_factor: float = 4.0
    NTK_by_parts_factor: float = 8.0
    NTK_original_ctx_len: int = 8192
    use_yarn_rope: bool = False
    yarn_factor: float = 1.0
    yarn_attention_factor: float = 1.0
    yarn_beta_fast: float = 32.0
    yarn_beta_slow: float = 1.0
    yarn_original_max_position_embeddings: int = 4096
    yarn_truncate: bool = True
    yarn_global_attn_only: bool = False

    def __post_init__(self) -> None:
        if self.n_heads == -1:
            self.n_heads = self.d_model // self.d_head
        if self.d_mlp is None:
            self.d_mlp = 4 * self.d_model
        if self.d_vocab_out == -1:
            self.d_vocab_out = self.d_vocab
        if self.positional_embedding_type == "rotary" and self.rotary_dim is None:
            self.rotary_dim = self.d_head
        if self.use_attn_scale and self.attn_scale == -1:
            self.attn_scale = math.sqrt(self.d_head)

    @classmethod
    def among(cls, settings: dict[str, Any]) -> Self:
        """From those of the settings that are its fields."""
        return cls(**{f.name: settings[f.name] for f in fields(cls) if f.name in settings})

    def stated(self) -> dict[str, Any]:
        """The fields that are not at their default."""
        own = vars(self)
        return {f.name: own[f.name] for f in fields(self) if own[f.name] != f.default}


def score_divisor(cfg: LensConfig, layer: int) -> float:
    """What the product of a query and a key is divided by."""
    scale = float(cfg.attn_scale) if cfg.use_attn_scale else 1.0
    return scale * (layer + 1 if cfg.scale_attn_by_inverse_layer_idx else 1)
