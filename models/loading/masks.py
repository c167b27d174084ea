"""Stored attention masks, which must let each head see what the config says that it sees."""

import json

import torch
from jaxtyping import Bool
from torch import Tensor

from mixlens.errors import MixlensError
from mixlens.models.lens import HookedTransformer
from mixlens.models.loading.contents import Tensors
from mixlens.models.loading.stored import USE_A_LOADER


def check_masks(model: HookedTransformer, tensors: Tensors) -> None:
    cfg = model.cfg
    stored = {layer: tensors.get(f"blocks.{layer}.attn.mask") for layer in range(cfg.n_layers)}
    masks = {
        layer: _visible(mask)
        for layer, mask in stored.items()
        if mask is not None and mask.ndim == 2 and mask.any()  # some versions store a placeholder
    }
    for layer, mask in masks.items():
        local = cfg.use_local_attn and cfg.attn_types[layer] == "local"
        # TransformerLens stores a causal mask for a bidirectional model too, and doesn't use it.
        unused = cfg.attention_dir == "bidirectional" and mask.all()
        if not unused and not mask.equal(_causal(mask, cfg.window_size if local else None)):
            raise MixlensError(
                f"the stored attention mask of layer {layer} is not the "
                f"{'local' if local else cfg.attention_dir} one that the config gives: "
                f"{_advice(masks, cfg.n_layers)}"
            )


def _visible(mask: Tensor) -> Bool[Tensor, "query key"]:
    """A mask may mark the keys that are seen, or those that are hidden. A query sees itself."""
    return (mask != 0) == (mask[0, 0] != 0)


def _causal(like: Bool[Tensor, "query key"], window: int | None) -> Bool[Tensor, "query key"]:
    return torch.ones_like(like).tril().triu(1 - (window or len(like)))


def _advice(masks: dict[int, Bool[Tensor, "query key"]], n_layers: int) -> str:
    """The fields that describe these masks, if any do."""
    fields: dict[str, object]
    windows = {layer: int(mask[-1].sum()) for layer, mask in masks.items()}
    local = {layer: size for layer, size in windows.items() if size < len(masks[layer])}
    banded = all(mask.equal(_causal(mask, windows[layer])) for layer, mask in masks.items())
    if all(mask.all() for mask in masks.values()):
        fields = {"attention_dir": "bidirectional"}
    elif not banded or len(set(local.values())) > 1:
        return USE_A_LOADER
    elif local:
        kinds = ["local" if layer in local else "global" for layer in range(n_layers)]
        fields = {"use_local_attn": True, "window_size": min(local.values()), "attn_types": kinds}
    else:
        fields = {"use_local_attn": False}
    return f"add {json.dumps(fields)} to the config (--config)"
