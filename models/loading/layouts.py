"""State dicts of other code bases, under the names and in the shapes of TransformerLens."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mixlens.errors import MixlensError, brief
from mixlens.models import bridge
from mixlens.models.lens_config import LensConfig
from mixlens.models.loading.contents import Tensors, refuse_adapter
from mixlens.models.loading.stored import USE_A_LOADER

_LENS_ROOT = re.compile(r"(.*\.|)(?:embed\.W_E|blocks\.\d+\.attn\.(?:W_[QO]|q\.weight))")
_GPT_ROOT = re.compile(r"(?:.*\.|)((?:wte|wpe|ln_f|lm_head)\.\w+|h\.\d+\..*)")
_GPT_UNUSED = re.compile(r"(^|\.)(lin\.\w+|attn\.masked_bias)$")
_PLACE = re.compile(r"(?:.*\.|)((?:blocks|h)\.\d+\..*|(?:ln_final|ln_f|unembed|lm_head)\.\w+)")
_EMBEDDING = re.compile(r"(W_E|W_U|W_pos|(wte|wpe|lm_head|embed)\.weight)$")
# The model makes these from its config. Their size and value differ between versions.
BUFFER = re.compile(r"\.attn\.(mask|IGNORE|rotary_sin|rotary_cos)$")
BRIDGE = "TransformerBridge"


@dataclass(frozen=True)
class Converted:
    """`implied` are the defaults of the layout's own code, for a whole config that is silent.

    `n_parameters` counts tied weights once, and none of the zeros that stand for absent biases.
    """

    layout: str
    tensors: Tensors
    n_parameters: int
    implied: dict[str, Any] = field(default_factory=dict)
    shows_heads: bool = True


class KeysError(MixlensError):
    """Tensors are missing, or else `unexpected`."""

    unexpected: tuple[str, ...] = ()


def key_error(missing: list[str], unexpected: list[str]) -> KeysError:
    refuse_adapter(unexpected)
    parts = [f"it lacks {brief(missing, 12)}"] if missing else []
    if unexpected:
        parts.append(f"it has {brief(unexpected, 12)}, which the model has no place for")
    fix = "check that the file holds the whole model"
    if unexpected:
        fix = f"remove tensors that the forward pass doesn't use, or else, {USE_A_LOADER}"
    error = KeysError(f"{', and '.join(parts)}: {fix}")
    error.unexpected = tuple(unexpected)
    return error


def second_names(stored: Tensors, unexpected: Iterable[str]) -> dict[str, str]:
    """Those of the `unexpected` tensors that the file also holds under a name that is used.

    That is an embedding under any name, or the same place in the model under another prefix. Any
    other copy may be a further layer. The unexpected names may have lost a prefix, and both names
    of the result are as they are stored.
    """
    whole = {f".{key}".replace("_orig_mod.", ""): key for key in sorted(stored, key=len)}
    spare = [
        next((key for name, key in whole.items() if name.endswith(f".{short}")), None)
        for short in unexpected
    ]
    used = {k: v for k, v in stored.items() if k not in spare and not v.is_meta}
    names = {}
    for key in filter(None, spare):
        value = stored[key]
        for other, twin in used.items():
            places = {match and match[1] for match in map(_PLACE.fullmatch, (key, other))}
            related = _EMBEDDING.search(other) or (len(places) == 1 and None not in places)
            if related and twin.dtype == value.dtype and torch.equal(twin, value):
                names[key] = other
    return names


def _n_parameters(tensors: Tensors, embedding: str, unembedding: str) -> int:
    total = sum(value.numel() for key, value in tensors.items() if not BUFFER.search(key))
    first, last = tensors.get(embedding), tensors.get(unembedding)
    if first is None or last is None or first.is_meta or last.ndim != 2:
        return total
    return total - last.numel() if first.equal(last) or first.equal(last.T) else total


def to_lens(stored: Tensors, fields: Mapping[str, Any]) -> Converted:
    # torch.compile may have wrapped the whole model, or each block.
    tensors = {key.replace("_orig_mod.", ""): value for key, value in stored.items()}
    prefixes = Counter(match[1] for key in tensors if (match := _LENS_ROOT.fullmatch(key)))
    if not prefixes:
        return _from_gpt(tensors, fields)
    [(prefix, _)] = prefixes.most_common(1)
    if outside := [key for key in tensors if not key.startswith(prefix)]:
        raise key_error([], outside)
    tensors = {key.removeprefix(prefix): value for key, value in tensors.items()}
    if "blocks.0.attn.q.weight" in tensors:
        return _from_bridge(tensors, fields)
    query, output = (tensors.get(f"blocks.0.attn.W_{name}", torch.empty(0)) for name in "QO")
    n_parameters = _n_parameters(tensors, "embed.W_E", "unembed.W_U")
    if query.ndim == 3 and output.ndim == 2:
        implied = {"normalization_type": None}
        return Converted("grokking", _from_grokking(tensors), n_parameters, implied)
    return Converted("TransformerLens", tensors, n_parameters)


def _from_bridge(stored: Tensors, fields: Mapping[str, Any]) -> Converted:
    """The state dict of a native bridge, whose flat matrices don't show the number of heads."""
    names = ("embed.weight", "blocks.0.attn.q.weight", "blocks.0.attn.k.weight")
    if missing := [name for name in names if name not in stored]:
        raise key_error(missing, [])
    d_vocab, queries, keys = (len(stored[name]) for name in names)
    d_head = fields.get("d_head") or queries // max(1, fields.get("n_heads", 1))
    groups = fields.get("n_key_value_heads") or (None if keys == queries else keys // d_head)
    layers = {key.split(".")[1] for key in stored if key.startswith("blocks.")}
    cfg = LensConfig(len(layers), queries, d_head, 0, d_vocab, n_key_value_heads=groups)
    cfg.gated_mlp = "blocks.0.mlp.gate.weight" in stored
    try:
        tensors = bridge.from_bridge(stored, cfg)
    except (RuntimeError, IndexError):
        raise MixlensError(
            f"its attention has {queries} queries and {keys} keys in a layer, which don't make heads "
            f"of the width {d_head}: correct the config's n_heads or d_head"
        ) from None
    rotary = "pos_embed.weight" not in stored
    return Converted(
        BRIDGE,
        tensors,
        _n_parameters(stored, "embed.weight", "unembed.weight"),
        {"positional_embedding_type": "rotary"} if rotary else {},
        bool(fields.keys() & {"n_heads", "d_head"}),
    )


def _from_grokking(stored: Tensors) -> Tensors:
    """The modular-addition code of Nanda et al.: matrices face left, and only MLPs have biases."""
    n_heads, d_head, d_model = stored["blocks.0.attn.W_Q"].shape
    tensors = {}
    for key, value in stored.items():
        if key.endswith("attn.W_O") and value.shape == (d_model, n_heads * d_head):
            value = value.T.reshape(n_heads, d_head, d_model)
            tensors[key.replace("W_O", "b_O")] = torch.zeros(d_model)
            tensors |= {key.replace("W_O", f"b_{x}"): torch.zeros(n_heads, d_head) for x in "QKV"}
        elif key == "unembed.W_U":
            tensors["unembed.b_U"] = torch.zeros(value.shape[-1:])
        elif re.search(r"\.W_(E|Q|K|V|in|out)$", key) and value.ndim > 1:
            value = value.mT
        tensors[key] = value
    return tensors


class _Taker:
    """Hands out each tensor once, so that what is missing or left over can be listed."""

    def __init__(self, tensors: Tensors) -> None:
        self.left, self.missing = dict(tensors), list[str]()
        self.taken: Tensors = {}

    def __call__(self, key: str, *shape: int, stored: bool = True) -> Tensor:
        """The tensor, which must have this shape; zeros where the layout doesn't store it."""
        if not stored:
            return torch.zeros(shape)
        if key not in self.left:
            self.missing.append(key)
            return torch.zeros(shape)
        if (value := self.left.pop(key)).shape != shape:
            raise MixlensError(f"{key} has the shape {list(value.shape)}, not {list(shape)}")
        self.taken[key] = value
        return value


def _from_gpt(stored: Tensors, fields: Mapping[str, Any]) -> Converted:
    """nanoGPT, its descendants and Hugging Face's GPT-2, which share their names."""
    named = {}
    # Of two names for one place, the shorter is used and the other is left over.
    for key, value in sorted(stored.items(), key=lambda item: len(item[0])):
        if not _GPT_UNUSED.search(key):
            short = match[1] if (match := _GPT_ROOT.fullmatch(key)) else key
            named[key if short in named else short] = value
    implied: dict[str, Any] = {}
    tied = [key for key in ("wte.weight", "lm_head.weight") if key in named]
    if len(tied) == 1 and fields.get("tie_word_embeddings", True):
        # safetensors stores a tied matrix once.
        named["wte.weight"] = named["lm_head.weight"] = named[tied[0]]
        implied["tie_word_embeddings"] = True

    def shape(pattern: str) -> tuple[int, ...] | None:
        matrices = (v for k, v in named.items() if re.search(pattern, k) and v.ndim == 2)
        return next((tuple(matrix.shape) for matrix in matrices), None)

    embedding, packed = shape(r"^wte\.weight"), shape(r"c_attn\.weight")
    if embedding is None or packed is None:
        raise key_error(["wte.weight" if embedding is None else "h.0.attn.c_attn.weight"], [])
    # The shapes don't show the number of heads. `build` asks for it, with whatever else is open.
    d_vocab, d_model = embedding
    n_heads = fields.get("n_heads", d_model // (fields.get("d_head") or d_model))
    if n_heads < 1 or d_model % n_heads:
        raise MixlensError(f"the config has n_heads = {n_heads}, which doesn't divide {d_model}")
    faces_right = packed == (d_model, 3 * d_model)
    hidden = shape(r"mlp\.c_fc\.weight")
    biased = any(re.search(r"(c_attn|c_proj|c_fc)\.bias", key) for key in named)
    normed = any("ln_" in key for key in named) or fields.get("normalization_type", "LN") == "LN"
    shifted = any(re.search(r"ln_\w\.bias", key) for key in named)
    take, out = _Taker(named), dict[str, Tensor]()

    def linear(name: str, d_in: int, d_out: int) -> tuple[Tensor, Tensor]:
        key = f"{name}.weight"
        weight = take(key, d_in, d_out) if faces_right else take(key, d_out, d_in).T
        return weight, take(f"{name}.bias", d_out, stored=biased)

    def norm(name: str, to: str) -> None:
        if normed:
            out[f"{to}.w"] = take(f"{name}.weight", d_model)
        if normed and (shifted or fields.get("normalization_type") != "RMS"):
            out[f"{to}.b"] = take(f"{name}.bias", d_model, stored=shifted)

    out["embed.W_E"] = take("wte.weight", d_vocab, d_model)
    positions = fields.get("positional_embedding_type", "standard")
    if positions in ("rotary", "none"):
        take.left.pop("wpe.weight", None)
    if positions != "rotary":
        n_ctx = (shape(r"^wpe\.weight") or (min(fields.get("n_ctx", 1024), 2**16),))[0]
        out["pos_embed.W_pos"] = take("wpe.weight", n_ctx, d_model, stored=positions != "none")
    for layer in range(len({key.split(".")[1] for key in named if key.startswith("h.")})):
        old, new = f"h.{layer}", f"blocks.{layer}"
        norm(f"{old}.ln_1", f"{new}.ln1")
        if (mask := take.left.pop(f"{old}.attn.bias", None)) is not None:
            out[f"{new}.attn.mask"] = mask.squeeze()
        weight, bias = linear(f"{old}.attn.c_attn", d_model, 3 * d_model)
        for x, w, b in zip("QKV", weight.chunk(3, dim=1), bias.chunk(3), strict=True):
            out[f"{new}.attn.W_{x}"] = w.reshape(d_model, n_heads, -1).transpose(0, 1)
            out[f"{new}.attn.b_{x}"] = b.reshape(n_heads, -1)
        weight, out[f"{new}.attn.b_O"] = linear(f"{old}.attn.c_proj", d_model, d_model)
        out[f"{new}.attn.W_O"] = weight.reshape(n_heads, -1, d_model)
        if hidden is None:
            take.left = {k: v for k, v in take.left.items() if not k.startswith(f"{old}.ln_2.")}
            continue
        d_mlp, mlp = hidden[faces_right], f"{new}.mlp"
        norm(f"{old}.ln_2", f"{new}.ln2")
        out[f"{mlp}.W_in"], out[f"{mlp}.b_in"] = linear(f"{old}.mlp.c_fc", d_model, d_mlp)
        out[f"{mlp}.W_out"], out[f"{mlp}.b_out"] = linear(f"{old}.mlp.c_proj", d_mlp, d_model)
    norm("ln_f", "ln_final")
    d_out = (shape(r"^lm_head\.weight") or embedding)[0]
    out["unembed.W_U"] = take("lm_head.weight", d_out, d_model).T
    out["unembed.b_U"] = take("lm_head.bias", d_out, stored="lm_head.bias" in named)
    if take.missing or take.left:
        raise key_error(take.missing, list(take.left))
    layout, implied["act_fn"] = ("GPT-2", "gelu_new") if faces_right else ("nanoGPT", "gelu")
    n_parameters = _n_parameters(take.taken, "wte.weight", "lm_head.weight")
    return Converted(
        layout, out, n_parameters, implied, bool(fields.keys() & {"n_heads", "d_head"})
    )


def check_masks(cfg: LensConfig, tensors: Tensors) -> None:
    stored = {layer: tensors.get(f"blocks.{layer}.attn.mask") for layer in range(cfg.n_layers)}
    masks = {
        layer: _visible(mask)
        for layer, mask in stored.items()
        if mask is not None and mask.ndim == 2 and mask.any()  # some versions store a placeholder
    }
    for layer, mask in masks.items():
        local = cfg.use_local_attn and (cfg.attn_types or [])[layer : layer + 1] == ["local"]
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


def _tolerance(table: Float[Tensor, "pos dim"]) -> float:
    """Rounding, by the coarsest type that the table has been through, and that of the angles."""
    halves = torch.bfloat16, torch.float16
    exact = (dtype for dtype in halves if torch.equal(table.to(dtype).to(table), table))
    return torch.finfo(next(exact, torch.float32)).eps + 1e-5 + 1e-6 * len(table)


def read_rotary(tensors: Tensors) -> dict[str, Any]:
    """The pairing and the base, as far as the tables show them."""
    sin = tensors.get("blocks.0.attn.rotary_sin")
    if sin is None or sin.ndim != 2 or len(sin) < 2 or sin.shape[1] < 2 or sin.shape[1] % 2:
        return {}
    dim, tolerance = sin.shape[1], _tolerance(sin)
    if dim == 2:
        return {"rotary_adjacent_pairs": False, "rotary_base": 10_000}  # neither has any effect
    adjacent = bool(sin[1, 0] == sin[1, 1])
    pairs = (sin[:, ::2] if adjacent else sin[:, : dim // 2]).double()
    # Pair j turns by base^(-2j / dim) a position; the slowest pair gives the best estimate.
    estimate = float(pairs[1, -1].asin() ** (-dim / (dim - 2)))
    for digits in range(1, 8):
        base = float(f"{estimate:.{digits}g}")
        rates = torch.tensor(base, dtype=torch.float64) ** (-torch.arange(0, dim, 2) / dim)
        table = (torch.arange(len(sin))[:, None] * rates).sin()
        close = abs(base / estimate - 1) < 4 * tolerance if estimate > 0 else False
        if close and (table - pairs).abs().max() <= tolerance:
            whole = int(base) if base.is_integer() else base
            return {"rotary_adjacent_pairs": adjacent, "rotary_base": whole}
    return {"rotary_adjacent_pairs": adjacent}


def check_rotary(model: torch.nn.Module, cfg: LensConfig, tensors: Tensors) -> None:
    """TransformerLens would prefer the stored tables to the config, until a prompt outgrows them."""
    for key, own in model.named_buffers():
        if ".rotary_" not in key or (stored := tensors.get(key)) is None:
            continue
        if stored.ndim == 2 and stored.shape[1] == own.shape[1]:
            rows = min(len(own), len(stored))
            if ((stored[:rows] - own[:rows]).abs() <= _tolerance(stored)).all():
                continue
        for name, value in read_rotary(tensors).items():
            if (given := getattr(cfg, name)) != value:
                raise MixlensError(
                    f"the config has {name} = {given}, but the stored rotary_sin and rotary_cos "
                    f"have {value}: correct the config"
                )
        raise MixlensError(
            f"the stored {key} doesn't follow from rotary_base = {cfg.rotary_base} and the "
            "config's other rotary fields: give the config that it was trained with"
        )
