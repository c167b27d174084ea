"""The back end of our own model and TransformerLens's: the fused pass, or else the model's own."""

import copy
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property, partial
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from mixlens.errors import MixlensError
from mixlens.models.during import part_weights
from mixlens.models.forward import fused, lens_weights
from mixlens.models.forward.backend import (
    Backend,
    Edits,
    HeadInputs,
    PartKey,
    Site,
    Trace,
    Unembedding,
)
from mixlens.models.forward.fused import FusedPass
from mixlens.models.forward.modules.probing import running
from mixlens.models.forward.patterns import Tap
from mixlens.models.forward.stock import follows_config, is_stock
from mixlens.models.lens import (
    LensModel,
    config_of,
    is_native_bridge,
    parameters_of,
    set_parameters,
)
from mixlens.models.lens_config import LensConfig
from mixlens.models.precision import full_precision, widened
from mixlens.models.transformer import Transformer

Edit = Callable[[Tensor], Tensor]

# The hook points of a `HookedTransformer` that are silent unless a flag of its config is set.
_FLAGS = {
    **dict.fromkeys(["q_input", "k_input", "v_input"], "use_split_qkv_input"),
    "mlp_in": "use_hook_mlp_in",
}


def forward_pass(model: Transformer | LensModel) -> "FusedPass | HookedPass":
    """The fastest pass that computes what `model(tokens)` does."""
    cfg, bridge = config_of(model), is_native_bridge(model)
    if isinstance(model, Transformer):
        return FusedPass(parameters_of(model), cfg)
    # A later `HookedTransformerConfig` may have fields that ours lacks.
    supported = fused.supports(cfg if bridge else model.cfg)
    if supported and is_stock(model) and follows_config(model, cfg):
        with suppress(KeyError):
            if _agrees(fast := FusedPass(parameters_of(model), cfg), model, cfg):
                return fast
    return HookedPass(model)


@torch.no_grad()
def _agrees(fast: FusedPass, model: LensModel, cfg: LensConfig) -> bool:
    """A short trial, for edits by hand that act at every position, such as a removed block."""
    places = torch.arange(min(cfg.n_ctx, 12), device=model.W_E.device)
    tokens = (places * (places + 1) // 2 % cfg.d_vocab)[None]
    if cfg.real_input:
        tokens = (tokens[..., None] + torch.arange(cfg.d_vocab, device=tokens.device)).cos()
    with stock_pass(model, {}):
        mask = torch.ones(tokens.shape[:2], dtype=torch.long, device=tokens.device)
        logits, expected = fast(tokens), model(tokens, attention_mask=mask)[0]
    same_shape = logits.shape == expected.shape
    return same_shape and bool((logits - expected).abs().max() <= 1e-4 * expected.abs().max())


@contextmanager
def stock_pass(model: LensModel, edits: Edits) -> Iterator[ExitStack]:
    """Within this block the model runs in eval mode and in float32, and makes these edits.

    They come after the user's own hooks, and are gone afterwards whatever happens.
    """
    with running(model) as stack:
        for site, edit in edits.items():
            for handle in _hooks(model, site, edit):
                stack.enter_context(handle)
        yield stack


def _hooks(model: LensModel, site: Site, edit: Edit) -> Iterator[RemovableHandle]:
    if site.hook_name not in model.hook_dict:
        raise MixlensError(f"this model has no hook point {site.hook_name}")
    block, point = model.blocks[site.layer], model.hook_dict[site.hook_name]
    bridge, flag = is_native_bridge(model), _FLAGS.get(site.kind)
    silent = flag is not None and (bridge or not getattr(model.cfg, flag))
    if silent and site.kind == "mlp_in":
        yield block.ln2.register_forward_pre_hook(lambda _, inputs: edit(inputs[0]))
    elif silent:
        yield from _projecting_again(model, block, site.kind[0], edit)
    elif bridge and site.kind == "resid_mid":
        yield from _through_attention(block, edit)
    elif bridge and site.kind == "z":  # a bridge has the heads side by side
        shape = -1, model.cfg.d_head
        yield point.register_forward_hook(lambda _, __, z: edit(z.unflatten(2, shape)).flatten(2))
    else:
        yield point.register_forward_hook(lambda _, __, activation: edit(activation))


def _projecting_again(
    model: LensModel, block: Any, letter: str, edit: Edit
) -> Iterator[RemovableHandle]:
    """Replace the queries, keys or values by those of the edited input. The config stays as it is."""
    seen: dict[str, Tensor] = {}
    cfg = model.cfg

    def see_block(_module: object, _inputs: object, options: dict[str, Any]) -> None:
        if letter != "v" and options.get("shortformer_pos_embed") is not None:
            seen["positions"] = options["shortformer_pos_embed"]

    def project(_module: object, _inputs: object, output: Tensor) -> Tensor:
        heads = output[0, 0].numel() // cfg.d_head
        resid = seen["resid"] if seen["resid"].ndim == 4 else seen["resid"][:, :, None]
        normed = block.ln1.forward(edit(resid.expand(-1, -1, heads, -1)))
        if "positions" in seen:
            normed = normed + seen["positions"][:, :, None]
        if is_native_bridge(model):
            linear = getattr(block.attn, letter)
            weight, bias = linear.weight.unflatten(0, (heads, -1)).mT, linear.bias.view(heads, -1)
        else:
            # Where heads share keys and values, `W_K` repeats `_W_K` for each head.
            own = "_" if heads < cfg.n_heads else ""
            weight, bias = (getattr(block.attn, f"{own}{kind}_{letter.upper()}") for kind in "Wb")
        projected: Tensor = torch.einsum("bphd,hde->bphe", normed, weight) + bias
        return projected.reshape(output.shape)

    yield block.register_forward_pre_hook(see_block, with_kwargs=True)
    yield block.ln1.register_forward_pre_hook(lambda _, inputs: seen.update(resid=inputs[0]))
    # A user's hook on q, k or v lies downstream of their input, so it must come second.
    yield getattr(block.attn, f"hook_{letter}").register_forward_hook(project, prepend=True)


def _through_attention(block: Any, edit: Edit) -> Iterator[RemovableHandle]:
    """A bridge's `hook_resid_mid` is only the MLP's input, so the attention adds the change."""
    seen: dict[str, Tensor] = {}

    def add_change(_module: object, _inputs: object, output: tuple[Tensor, ...]) -> Any:
        resid = seen["resid"] + output[0]
        return output[0] + (edit(resid) - resid), *output[1:]

    yield block.ln1.register_forward_pre_hook(lambda _, inputs: seen.update(resid=inputs[0]))
    yield block.attn.register_forward_hook(add_change)


class HookedPass:
    """A TransformerLens model's own pass, called like `FusedPass`.

    A model with hooks of the user's always runs from end to end.
    """

    def __init__(self, model: LensModel) -> None:
        self._model, self._stock = model, is_stock(model)

    def __call__(
        self,
        tokens: Int[Tensor, "batch pos"],
        select: Bool[Tensor, "batch pos"] | None = None,
        edits: Edits | None = None,
        trace: Trace | None = None,
    ) -> Float[Tensor, "selected vocab"]:
        model, cfg = self._model, self._model.cfg
        select = tokens.new_ones(tokens.shape[:2], dtype=torch.bool) if select is None else select
        edits = edits or {}
        # Without a mask, a tokenizer that pads on the left would hide tokens that it takes for pads.
        masked = getattr(model.tokenizer, "padding_side", None) == "left"
        options: dict[str, Any] = {"attention_mask": torch.ones_like(tokens)} if masked else {}
        resumable = self._stock and cfg.positional_embedding_type != "shortformer"
        start = tokens
        if resumable and edits and trace:
            first = min(site.layer for site in edits)
            start, options = trace[Site("resid_pre", first)], options | {"start_at_layer": first}
        elif resumable and not edits and trace is not None:
            sites = (Site("resid_pre", layer) for layer in range(cfg.n_layers))
            edits = {site: Tap(partial(trace.__setitem__, site)) for site in sites}
        with stock_pass(model, edits) as stack:
            if not self._stock:
                logits: Tensor = model(start, **options)[select]
                return logits
            stack.enter_context(
                model.unembed.register_forward_pre_hook(lambda _, inputs: inputs[0][select][None])
            )
            selected: Tensor = model(start, **options)[0]
            return selected


class LensBackend(Backend):
    """For our own `Transformer`, a `HookedTransformer` and a native bridge."""

    def __init__(self, model: Transformer | LensModel) -> None:
        self.model, self.cfg, self.unmodified = model, config_of(model), is_stock(model)

    @cached_property
    def fastest(self) -> FusedPass | HookedPass:
        """Made on first use: packing and checking it is slow, and many callers need only `cfg`."""
        with torch.no_grad(), full_precision():
            return forward_pass(self.model)

    def __call__(
        self,
        tokens: Tensor,
        select: Tensor | None = None,
        edits: Edits | None = None,
        trace: Trace | None = None,
    ) -> Tensor:
        with full_precision():
            return self.fastest(tokens, select, edits, trace)

    def parameters(self) -> dict[str, Tensor]:
        """The weights under a `HookedTransformer`'s names, as `cfg` describes them."""
        return parameters_of(self.model)

    @torch.inference_mode(False)
    def with_parameters(self, changed: Mapping[str, Tensor]) -> Transformer | LensModel:
        """A copy of the model, with its hooks, in which some of `parameters()` are replaced."""
        tokenizer = getattr(self.model, "tokenizer", None)
        model = copy.deepcopy(self.model, {id(tokenizer): tokenizer})
        vars(model).pop("planted", None)  # the known answer of a planted model no longer holds
        set_parameters(model, changed)
        return model

    def may_cut(self, prompt: Tensor, lengths: Tensor) -> bool:
        # A user's hook may read "the last position", so it never sees padding either.
        return self.cfg.attention_dir == "causal" and self.unmodified

    def floats_per_token(self, length: int, *, edited: bool) -> int:
        cfg = self.cfg
        floats = 2 * (cfg.d_mlp or 0) + (8 + 2 * cfg.n_layers) * cfg.d_model
        if edited or not isinstance(self.fastest, FusedPass):
            results = cfg.d_head * cfg.d_model * cfg.use_attn_result
            floats += cfg.n_heads * ((4 + 2 * cfg.n_layers) * length + results)
        return int(floats)

    def W_O(self, layer: int) -> Tensor:
        return torch.detach(widened(self.model.blocks[layer].attn.W_O))

    def b_O(self, layer: int) -> Tensor:
        return torch.detach(widened(self.model.blocks[layer].attn.b_O))

    def unembedding(self) -> Unembedding:
        own = self.parameters()
        norm = lens_weights.norm_of(own, self.cfg, "ln_final")
        return Unembedding(norm, own["unembed.W_U"], own["unembed.b_U"])

    def W_pos(self, place: int) -> Tensor:
        table = self.parameters().get("pos_embed.W_pos")
        return torch.zeros_like(self.b_O(0)) if table is None else table[place].detach()

    def head_inputs(self, layer: int) -> HeadInputs:
        return lens_weights.head_inputs(self.parameters(), self.cfg, layer)

    def score_matrices(self, layer: int, query: int, keys: Sequence[int]) -> Tensor:
        return lens_weights.score_matrices(self.model, self.cfg, layer, query, keys)

    def weights_of(self, parts: Collection[PartKey]) -> dict[str, Any]:
        return part_weights(parts, self.parameters(), self.cfg)
