"""A model from tensors and a config: sizes come from the tensors, and the config must agree."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mixlens.errors import MixlensError, brief, require_choice
from mixlens.models import bridge
from mixlens.models.forward import fused
from mixlens.models.lens import LensModel, empty_model, filled, parameters_of
from mixlens.models.lens_config import LensConfig
from mixlens.models.loading.configs import is_complete
from mixlens.models.loading.contents import Tensors
from mixlens.models.loading.layouts import (
    BRIDGE,
    BUFFER,
    Converted,
    KeysError,
    check_masks,
    check_rotary,
    key_error,
    read_rotary,
)
from mixlens.models.transformer import Transformer

UNKNOWN = "?"
_DIMENSIONS = {
    "embed.W_E": ("d_vocab", "d_model"),
    "pos_embed.W_pos": ("n_ctx", "d_model"),
    "unembed.W_U": ("d_model", "d_vocab_out"),
    "unembed.b_U": ("d_vocab_out",),
    "attn.W_Q": ("n_heads", "d_model", "d_head"),
    "attn.W_O": ("n_heads", "d_head", "d_model"),
    "attn._W_K": ("n_key_value_heads", "d_model", "d_head"),
    "attn.rotary_sin": (None, "rotary_dim"),
    "mlp.W_in": ("d_model", "d_mlp"),
    "mlp.W_out": ("d_mlp", "d_model"),
}
_NEEDED = {"d_vocab": "embed.W_E", "d_model": "embed.W_E", "d_head": "blocks.0.attn.W_Q"}
_ACTIVATIONS = (
    *("relu", "relu2", "gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh"),
    *("silu", "solu", "solu_ln", "xielu"),
)
_CHOICES: dict[str, dict[str, Any]] = {
    "attention_dir": {"causal": "causal", "bidirectional": "bidirectional"},
    "normalization_type": {n.lower(): n for n in ("LN", "LNPre", "RMS", "RMSPre")} | {"none": None},
    "positional_embedding_type": {
        **{name: name for name in ("standard", "rotary", "shortformer", "alibi")},
        # Each of these is a stored W_pos.
        **dict.fromkeys(("learned", "sinusoidal", "none"), "standard"),
    },
}
_LENS_KEY = re.compile(
    r"embed\.(W_E|ln\.[wb])|pos_embed\.W_pos|unembed\.[Wb]_U|ln_final\.[wb]|blocks\.\d+\.("
    r"ln[12](_post)?\.[wb]|attn\.(_?[Wb]_[QKVO]|[qk]_norm\.w|mask|IGNORE|rotary_(sin|cos))|"
    r"mlp\.([Wb]_(in|out|gate)|ln\.[wb]|W_gate\.weight|experts\..*))"
)


class Built(NamedTuple):
    """`guessed` has each field that is still open, with its usual value or `UNKNOWN`."""

    model: Transformer | LensModel
    guessed: dict[str, Any]


def build(converted: Converted, given: Mapping[str, Any]) -> Built:
    try:
        return _build(converted, given)
    except MixlensError as error:
        # Tensors under unknown names make a correct config seem wrong, so they are the cause.
        unknown = [key for key in converted.tensors if not _LENS_KEY.fullmatch(key)]
        if unknown and not isinstance(error, KeysError):
            raise key_error([], unknown) from None
        raise


def _build(converted: Converted, given: Mapping[str, Any]) -> Built:
    if converted.layout == BRIDGE:
        given = converted.implied | bridge.settings_in_effect(given)
    tensors, fields = converted.tensors, _normalised(given)
    for name, value in _measured(tensors).items():
        if fields.setdefault(name, value) != value:
            raise _disagreement(name, fields[name], value)
    for name, key in _NEEDED.items():
        if name not in fields:
            raise key_error([key], [])
    guessed = _complete(fields, converted, complete=is_complete(given))
    if not converted.shows_heads:
        guessed = {"n_heads": UNKNOWN, **guessed}
    if guessed.get("act_fn") == "relu":  # no more likely than another, so it isn't offered
        guessed["act_fn"] = UNKNOWN
    double = any(v.dtype == torch.float64 for k, v in tensors.items() if not BUFFER.search(k))
    cfg = LensConfig.among(fields | {"dtype": torch.float64 if double else torch.float32})
    model = Transformer(cfg) if fused.supports(cfg) else empty_model(vars(cfg))
    check_rotary(model, cfg, tensors)
    check_masks(cfg, tensors)
    weights = {key: value.detach() for key, value in tensors.items() if not BUFFER.search(key)}
    _require_fitting(parameters_of(model), weights)
    require_finite((key, value.to(cfg.dtype)) for key, value in weights.items())
    return Built(filled(model, cfg, weights), guessed)


def _require_fitting(own: Tensors, stored: Tensors) -> None:
    """Every parameter is stored, and every stored tensor is used."""
    if own.keys() != stored.keys():
        raise key_error([k for k in own if k not in stored], [k for k in stored if k not in own])
    for key, value in stored.items():
        if value.shape != own[key].shape:
            raise MixlensError(
                f"{key} has the shape {list(value.shape)}, but the other tensors and the config "
                f"need {list(own[key].shape)}"
            )
        if not value.is_floating_point() or value.is_meta or value.layout != torch.strided:
            raise MixlensError(f"{key} is quantised, sparse or has no data: save plain weights")


def require_finite(weights: Iterable[tuple[str, Tensor]]) -> None:
    floats = ((key, value) for key, value in weights if value.element_size() > 1)
    if broken := [key for key, value in floats if not value.isfinite().all()]:
        raise MixlensError(
            f"it has NaN or infinite weights, in {brief(broken, 3)}: use another step"
        )


def _disagreement(name: str, given: object, measured: object) -> MixlensError:
    return MixlensError(
        f"the config has {name} = {given!r}, but the tensors have {measured}: correct the config"
    )


def _normalised(given: Mapping[str, Any]) -> dict[str, Any]:
    fields = dict(given)
    for name, choices in _CHOICES.items():
        if name in fields:
            require_choice(name, str(fields[name]).lower(), choices)
            fields[name] = choices[str(fields[name]).lower()]
    if "act_fn" in fields:
        fields["act_fn"] = fields["act_fn"].lower()
        if not fields.get("attn_only"):
            require_choice("act_fn", fields["act_fn"], _ACTIVATIONS)
    for name in ("eps", "n_ctx", "rotary_base", "rotary_dim"):
        if fields.get(name, 1) <= 0 and (name, fields[name]) != ("eps", 0):
            raise MixlensError(f"the config has {name} = {fields[name]}: it must be positive")
    return fields


def _has(tensors: Tensors, pattern: str) -> bool:
    return any(re.search(pattern, key) for key in tensors)


def _measured(tensors: Tensors) -> dict[str, Any]:
    """The fields that follow from the names and shapes of the tensors."""
    layers = {key.split(".")[1] for key in tensors if key.startswith("blocks.")}
    fields: dict[str, Any] = {"n_layers": len(layers), "attn_only": not _has(tensors, r"\.mlp\.")}
    for ending, names in _DIMENSIONS.items():
        for key, value in tensors.items():
            if f".{key}".endswith(f".{ending}") and value.ndim == len(names):
                fields = {n: size for n, size in zip(names, value.shape, strict=True) if n} | fields
    if "rotary_dim" in fields:
        fields["positional_embedding_type"] = "rotary"
    if "d_mlp" in fields:
        fields["gated_mlp"] = _has(tensors, r"mlp\.W_gate$")
    if _has(tensors, r"^embed\.ln\."):
        fields["post_embedding_ln"] = True
    if _has(tensors, r"\.ln[12]\.[wb]$"):
        fields["normalization_type"] = "LN" if _has(tensors, r"\.ln[12]\.b$") else "RMS"
    return fields


def _complete(fields: dict[str, Any], converted: Converted, *, complete: bool) -> dict[str, Any]:
    """Add the fields that neither the config nor the tensors gave, and return the doubtful ones."""
    tensors, guessed = converted.tensors, {}
    lens = converted.layout in ("TransformerLens", BRIDGE)  # with shortformers and partial rotation

    def assume(name: str, value: Any, *, doubtful: bool = True) -> None:
        if name not in fields:
            fields[name] = converted.implied.get(name, value)
            if doubtful and not (complete and name in converted.implied):
                guessed[name] = fields[name]

    if "tie_word_embeddings" in converted.implied:
        assume("tie_word_embeddings", True)
    if not _has(tensors, r"(\.ln[12]|ln_final)\."):
        if fields.get("normalization_type") in ("LN", "RMS"):
            measured = "no gains, as with 'LNPre' or None"
            raise _disagreement("normalization_type", fields["normalization_type"], measured)
        # Folding a LayerNorm away leaves the matrices that read from it centred.
        unembed = tensors.get("unembed.W_U", torch.zeros(1, 1)).float()
        centred = unembed.mean(dim=0).abs().max() < 1e-3 * unembed.abs().mean()
        assume("normalization_type", "LNPre" if centred else None)
    if not fields["attn_only"]:
        assume("act_fn", "solu_ln" if _has(tensors, r"mlp\.ln\.") else "relu")
    assume("attention_dir", "causal", doubtful=not complete)
    if fields.get("positional_embedding_type") == "rotary":
        if "pos_embed.W_pos" in tensors:
            raise _disagreement("positional_embedding_type", "rotary", "'standard' (a W_pos)")
        for name, value in read_rotary(tensors).items():
            assume(name, value, doubtful=False)
        assume("rotary_adjacent_pairs", False, doubtful=not complete)
        assume("rotary_base", 10_000, doubtful=not complete)
        assume("rotary_dim", fields["d_head"], doubtful=lens and not complete)
    assume("positional_embedding_type", "standard", doubtful=lens and not complete)
    stored = tensors.get("blocks.0.attn.rotary_sin")
    assume("n_ctx", len(stored) if stored is not None and stored.ndim else 2048, doubtful=False)
    if fields.get("normalization_type", "LN"):
        assume("eps", 1e-5, doubtful=not complete)
    return guessed
