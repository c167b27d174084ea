"""A Hugging Face model as a HookedTransformer, where the two differ only by rounding.

Their logits are compared on a short prompt. What a short prompt can't show is compared directly:
the windows of attention, the rotary frequencies, and the lengths at which those change.
"""

import copy
import inspect
import tempfile
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from mixlens.errors import first_line
from mixlens.models.lens import HookedTransformer, empty_model, transformer_lens
from mixlens.models.loading.architecture import build, fill
from mixlens.models.loading.configs import parse_config
from mixlens.models.loading.hub import Revision
from mixlens.models.loading.layouts import to_lens
from mixlens.models.precision import full_precision

_PROBE_LENGTH = 64
# These have the same frequencies for prompts of any length.
_FIXED_ROPE = ("default", "linear", "yarn", "llama3")


class Inexact(Exception):
    """Why a model has no exact conversion."""


def exactly(original: Any, revision: Revision | None) -> HookedTransformer:
    """A HookedTransformer with the logits of `original` on every prompt that fits its context."""
    try:
        model = _converted(original, _lens_fields(original.config, revision))
        _require_same_on_long_prompts(model, original)
        _require_same_logits(model, original)
    except (Inexact, MemoryError):
        raise
    except Exception as error:  # TransformerLens raises many kinds for what it doesn't know
        cause = f"TransformerLens can't convert this {original.config.model_type} model"
        raise Inexact(f"{cause} ({first_line(error)})") from error
    return model


def _lens_fields(config: Any, revision: Revision | None) -> dict[str, Any]:
    """The HookedTransformerConfig for a Hugging Face config. It raises for an unknown family."""
    if config.model_type == "gpt2":
        # TransformerLens's converter needs n_ctx, which newer configs lack, and ignores n_inner.
        settings = {k: v for k, v in config.to_dict().items() if k != "n_ctx"}
        return parse_config(settings, "its config").fields
    # TransformerLens guesses the family from words in a path, so it is shown a neutral one.
    with transformer_lens() as lens, tempfile.TemporaryDirectory() as name:
        config.save_pretrained(name)
        options: dict[str, Any] = {"trust_remote_code": False}
        if revision and revision.repository in lens.loading.OFFICIAL_MODEL_NAMES:
            name, options["revision"] = revision.repository, revision.commit
        settings = lens.loading.convert_hf_model_config(name, **options)
    text = config.get_text_config()
    if "sliding_attention" in (kinds := _declared(text, "layer_types") or ()):
        local = ["local" if kind == "sliding_attention" else "global" for kind in kinds]
        settings |= {"use_local_attn": True, "attn_types": local}
        settings |= {"window_size": text.sliding_window}
    return parse_config(settings | {"d_vocab": text.vocab_size}, "its config").fields


def _declared(config: Any, name: str) -> Any:
    """A setting of the model's family. Any other key in config.json has no effect."""
    known = name in inspect.signature(type(config).__init__).parameters
    return getattr(config, name, None) if known else None


def _converted(original: Any, fields: dict[str, Any]) -> HookedTransformer:
    if original.config.model_type == "gpt2":
        return build(to_lens(original.state_dict(), fields), fields).model
    # Early TransformerLens 3 reads GPT-NeoX's output layer by a name that transformers dropped.
    original = copy.copy(original)
    vars(original).setdefault("embed_out", original.get_output_embeddings())
    model = empty_model(fields)
    with transformer_lens() as lens, tempfile.TemporaryDirectory() as neutral:
        tensors = lens.loading.get_pretrained_state_dict(neutral, model.cfg, original)
    # Converters leave out the biases that a family lacks; the check of the logits covers them.
    own = model.state_dict()
    biases = [key for key in own if key.split(".")[-1].lstrip("_")[0] == "b"]
    zeros = {k: torch.zeros_like(v) for k, v in own.items() if k in (*biases, "pos_embed.W_pos")}
    fill(model, zeros | {key: value for key, value in tensors.items() if key in own})
    # TransformerLens shortens some contexts, which only its versions with a stored mask need.
    if model.cfg.positional_embedding_type == "rotary" and not model.blocks[0].attn.mask.numel():
        model.cfg.n_ctx = max(model.cfg.n_ctx, _context(original))
    return model


def _context(original: Any) -> int:
    return int(getattr(original.config.get_text_config(), "max_position_embeddings", 0))


def _require_same_on_long_prompts(model: HookedTransformer, original: Any) -> None:
    cfg, config = model.cfg, original.config.get_text_config()
    context = max(_context(original), cfg.n_ctx)
    window = _declared(config, "sliding_window")
    windowed = window and window < context and getattr(config, "use_sliding_window", True)
    all_local = cfg.use_local_attn and set(cfg.attn_types) == {"local"}
    copied = _declared(config, "layer_types") or (all_local and cfg.window_size == window)
    if windowed and not copied:
        raise Inexact(f"TransformerLens lacks its sliding window of {window} tokens")
    if cfg.positional_embedding_type != "rotary":
        return
    if cfg.n_ctx < context:
        raise Inexact(f"TransformerLens ends its context at {cfg.n_ctx} tokens")
    rope = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    for table in [table for table in rope.values() if isinstance(table, dict)] or [rope]:
        if (kind := table.get("rope_type", table.get("type", "default"))) not in _FIXED_ROPE:
            raise Inexact(f"its rotary frequencies change with a prompt's length ({kind})")
    if not _same_frequencies(model, original):
        raise Inexact("TransformerLens gives it other rotary frequencies")


def _same_frequencies(model: HookedTransformer, original: Any) -> bool:
    """Whether each layer turns by angles that the original has. GPT-J's are fixed, and not stored."""
    buffers = original.named_buffers()
    theirs = [v.float() for k, v in buffers if k.endswith("inv_freq") and "original" not in k]
    if not theirs or model.cfg.n_ctx <= 1:
        return True
    for block in model.blocks:
        angles = torch.atan2(block.attn.rotary_sin[1], block.attn.rotary_cos[1])
        own = angles.sort(descending=True).values[::2]
        if not any(own.shape == t.shape and torch.allclose(own, t, 1e-5, 0) for t in theirs):
            return False
    return True


@full_precision()
def _require_same_logits(model: HookedTransformer, original: Any) -> None:
    generator = torch.Generator().manual_seed(0)
    length = min(_PROBE_LENGTH, model.cfg.n_ctx)
    tokens = torch.randint(model.cfg.d_vocab, (1, length), generator=generator)

    def gap_from(logits: Float[Tensor, "1 pos vocab"]) -> float:
        return float((model(tokens).log_softmax(dim=-1) - logits.log_softmax(dim=-1)).abs().max())

    logits = original(tokens).logits
    rounding = 1e-5 * max(5.0, float(logits.abs().max()))
    if (gap := gap_from(logits)) <= rounding:
        return
    # Some models, such as Pythia, amplify float32's rounding. A true difference stays in float64.
    try:
        model.to(torch.float64, print_details=False)
        same = gap_from(original.double()(tokens).logits) <= rounding
    finally:
        original.float()
    if not same:
        raise Inexact(f"as a HookedTransformer its log-probabilities are off by {gap:.2g}")
    model.to(torch.float32, print_details=False)
