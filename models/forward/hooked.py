"""The back end of our own model and TransformerLens's: the fused pass, or else the model's own.

The fused pass is exact only for a model that the user hasn't changed. A trial on a few tokens would
miss a change that acts at later positions or on other tokens, so the checks here look at the model
itself: at its hooks, its code and its tables.
"""

import copy
import inspect
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from torch.utils._device import DeviceContext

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
from mixlens.models.forward.modules.backend import ModuleBackend
from mixlens.models.forward.modules.probing import running
from mixlens.models.lens import (
    LensModel,
    config_of,
    is_native_bridge,
    parameters_of,
    set_parameters,
)
from mixlens.models.lens_config import LensConfig
from mixlens.models.precision import Widening, full_precision, widened
from mixlens.models.transformer import Transformer, rotary_angles

# Besides TransformerLens's own functions and ours, those of the packages whose decorators it uses.
_OWN_CODE = {
    "transformer_lens",
    "mixlens",
    "torch",
    "contextlib",
    "jaxtyping",
    "beartype",
    "typeguard",
}


_TORCH_MODULES = (nn.ModuleList, nn.Identity, nn.Linear, nn.Embedding, nn.LayerNorm)


def is_stock(model: Transformer | LensModel) -> bool:
    """Whether only TransformerLens's code runs: no hook, subclass or patched method."""
    if isinstance(model, Transformer):
        return True
    if torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks:
        return False
    # A mode may replace any torch function. That of `set_default_device` only places tensors.
    modes = torch.overrides._get_current_function_mode_stack()
    if not all(isinstance(mode, DeviceContext | Widening) for mode in modes):
        return False
    modules = _modules(model)
    classes = {cls for kind in set(map(type, modules)) for cls in kind.__mro__ if _of_lens(cls)}
    return all(map(_is_plain, modules)) and not any(map(_is_patched, classes))


def _modules(model: LensModel) -> list[nn.Module]:
    return [*model.modules(), *([model.original_model] if is_native_bridge(model) else [])]


def _of_lens(cls: type) -> bool:
    """Our subclass for real tokens counts, since the fused pass embeds as it does."""
    return cls.__module__.startswith(("transformer_lens.", "mixlens.models.real_input"))


def _is_plain(module: nn.Module) -> bool:
    cls, own = type(module), vars(module)
    hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    return (
        (_of_lens(cls) or cls in _TORCH_MODULES)
        # The blocks of a bridge have hooks of their own, which are their methods.
        and all(_of_lens(type(getattr(hook, "__self__", None))) for hook in hooks)
        and not any(
            callable(own[key]) and inspect.isroutine(getattr(cls, key, None)) for key in own
        )
    )


def _is_patched(cls: type) -> bool:
    methods = (
        getattr(value, "__func__", value)
        for name, value in vars(cls).items()
        if name == "__call__" or not name.startswith("__")
    )
    return any(
        package not in _OWN_CODE
        for method in methods
        if callable(method) and not isinstance(method, type)
        for package in _packages(method)
    )


def _packages(function: Any) -> Iterator[str]:
    """Where a function and those that it wraps were written. `functools.wraps` can't hide that."""
    while function is not None:
        written = function.__globals__ if inspect.isfunction(function) else {}
        yield written.get("__name__", type(function).__module__).partition(".")[0]
        function = vars(function).get("__wrapped__") if hasattr(function, "__dict__") else None


def _follows_config(model: LensModel, cfg: LensConfig) -> bool:
    """Whether the settings and tables of a stock model's blocks are those that its config gives."""
    if any(type(x) is not nn.Parameter or x.dtype != cfg.dtype for x in model.parameters()):
        return False
    follows = _follows_in_bridge if is_native_bridge(model) else _follows_in_hooked_transformer
    return all(
        vars(module).get("eps", cfg.eps) == cfg.eps and follows(module, model.cfg, cfg)
        for module in _modules(model)
    )


def _follows_in_hooked_transformer(module: Any, stated: Any, cfg: LensConfig) -> bool:
    from transformer_lens.utilities.activation_functions import SUPPORTED_ACTIVATIONS

    own = vars(module)
    if own.get("cfg", stated) is not stated and vars(own["cfg"]) != vars(stated):
        return False
    if "act_fn" in own and own["act_fn"] is not SUPPORTED_ACTIVATIONS.get(cfg.act_fn):
        return False
    if "attn_type" not in own:
        return True
    # Some versions of TransformerLens store the causal mask, and others leave it empty.
    causal = torch.equal(module.mask, torch.ones_like(module.mask).tril())
    if module.attn_type != "global" or not causal or not module.IGNORE <= -1e5:
        return False
    rotary = cfg.positional_embedding_type == "rotary"
    return not rotary or _turns_by(cfg, module.rotary_sin, module.rotary_cos)


def _follows_in_bridge(module: Any, stated: Any, cfg: LensConfig) -> bool:
    from transformer_lens.model_bridge.sources.native.model import _ACTIVATIONS

    own, tables = vars(module), module._buffers
    if "act" in own and own["act"] is not _ACTIVATIONS.get(stated.act_fn.lower()):
        return False
    if "causal_mask" in tables:
        return torch.equal(module.causal_mask, torch.ones_like(module.causal_mask).triu(1))
    adjacent = replace(cfg, rotary_adjacent_pairs=True)
    return "sin_cached" not in tables or _turns_by(adjacent, module.sin_cached, module.cos_cached)


def _turns_by(cfg: LensConfig, sin: Tensor, cos: Tensor) -> bool:
    angles = rotary_angles(cfg, len(sin))
    if not sin.shape == cos.shape == angles.shape:
        return False
    gap = torch.hypot(sin.cpu() - angles.sin(), cos.cpu() - angles.cos())
    return bool((gap <= 1e-6 * (1 + angles)).all())  # an angle's rounding grows with it


Hook = Callable[[Tensor], Tensor | None]

# Hook points that are silent unless a flag of the config is set.
_FLAGS = {
    **dict.fromkeys(["hook_q_input", "hook_k_input", "hook_v_input"], "use_split_qkv_input"),
    "hook_mlp_in": "use_hook_mlp_in",
    "hook_attn_in": "use_attn_in",
    "hook_result": "use_attn_result",
}


def forward_pass(model: Transformer | LensModel) -> "FusedPass | HookedPass | ModuleBackend":
    """The fastest pass that computes what `model(tokens)` does."""
    cfg, bridge = config_of(model), is_native_bridge(model)
    if isinstance(model, Transformer):
        return FusedPass(parameters_of(model), cfg)
    # A later `HookedTransformerConfig` may have fields that ours lacks.
    supported = fused.supports(cfg if bridge else model.cfg)
    if supported and is_stock(model) and _follows_config(model, cfg):
        with suppress(KeyError):
            if _agrees(fast := FusedPass(parameters_of(model), cfg), model, cfg):
                return fast
    # Several hook points of a bridge are silent, or show the stream without changing it.
    return ModuleBackend(model) if bridge else HookedPass(model)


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
def hooks(model: LensModel, functions: Mapping[str, Hook]) -> Iterator[None]:
    """Hooks by name that run after the user's own, and are gone afterwards whatever happens.

    Those on the inputs of q, k, v and an MLP work whether or not the config turns them on.
    """
    with ExitStack() as stack:
        for name, function in functions.items():
            if name not in model.hook_dict:
                raise MixlensError(f"this model has no hook point {name}")
            flag = _FLAGS.get(name.rpartition(".")[2])
            if flag is not None and not getattr(model.cfg, flag):
                for substitute in _substitutes(model, name, flag, function):
                    stack.callback(substitute.remove)
                continue
            handle = model.hook_dict[name].register_forward_hook(
                lambda _module, _inputs, output, function=function: function(output)
            )
            stack.callback(handle.remove)
        yield


@contextmanager
def stock_pass(model: LensModel, functions: Mapping[str, Hook]) -> Iterator[None]:
    """Within this block the model has these hooks, and runs in eval mode and in float32."""
    with running(model), hooks(model, functions):
        yield


def _substitutes(model: LensModel, name: str, flag: str, function: Hook) -> Iterator[Any]:
    """Handles of hooks that do the work of one that is turned off. The config stays as it is."""
    match = re.fullmatch(r"blocks\.(\d+)\.hook_(?:([qkv])_input|mlp_in)", name)
    if match is None:
        raise MixlensError(f"the hook point {name} is off: set {flag} in the model's config")
    block, letter = model.blocks[int(match[1])], match[2]
    if letter is None:
        yield block.ln2.register_forward_pre_hook(lambda _module, inputs: function(inputs[0]))
        return
    seen: dict[str, Tensor] = {}

    def project(_module: object, _inputs: object, output: Tensor) -> Tensor | None:
        resid = seen["resid"] if seen["resid"].ndim == 4 else seen["resid"][:, :, None]
        edited = function(resid.expand(-1, -1, output.shape[2], -1))
        if edited is None:
            return None
        normed = block.ln1.forward(edited)
        if "positions" in seen:
            normed = normed + seen["positions"][:, :, None]
        # Where heads share keys and values, `W_K` repeats `_W_K` for each head.
        own = "_" if output.shape[2] < model.cfg.n_heads else ""
        weight, bias = (getattr(block.attn, f"{own}{kind}_{letter.upper()}") for kind in "Wb")
        projected: Tensor = torch.einsum("bphd,hde->bphe", normed, weight) + bias
        return projected

    def see_block(_module: object, _inputs: object, options: dict[str, Any]) -> None:
        if letter != "v" and options.get("shortformer_pos_embed") is not None:
            seen["positions"] = options["shortformer_pos_embed"]

    yield block.register_forward_pre_hook(see_block, with_kwargs=True)
    yield block.ln1.register_forward_pre_hook(lambda _module, inputs: seen.update(resid=inputs[0]))
    # A user's hook on q, k or v lies downstream of their input, so it must come second.
    yield getattr(block.attn, f"hook_{letter}").register_forward_hook(project, prepend=True)


class HookedPass:
    """A `HookedTransformer`'s own pass, called like `FusedPass`.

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
        functions: dict[str, Hook] = {site.hook_name: edit for site, edit in (edits or {}).items()}
        # Without a mask, a tokenizer that pads on the left would hide tokens that it takes for pads.
        masked = getattr(model.tokenizer, "padding_side", None) == "left"
        options: dict[str, Any] = {"attention_mask": torch.ones_like(tokens)} if masked else {}
        resumable = self._stock and cfg.positional_embedding_type != "shortformer"
        start = tokens
        if resumable and edits and trace:
            first = min(site.layer for site in edits)
            start, options = trace[Site("resid_pre", first)], options | {"start_at_layer": first}
        elif resumable and not edits and trace is not None:
            for site in (Site("resid_pre", layer) for layer in range(cfg.n_layers)):
                functions[site.hook_name] = partial(trace.__setitem__, site)
        with stock_pass(model, functions), ExitStack() as stack:
            if not self._stock:
                logits: Tensor = model(start, **options)[select]
                return logits
            unembed_only_selected = model.unembed.register_forward_pre_hook(
                lambda _module, inputs: (inputs[0][select][None],)
            )
            stack.callback(unembed_only_selected.remove)
            logits = model(start, **options)[0]
            return logits


class LensBackend(Backend):
    """For our own `Transformer`, a `HookedTransformer` and a native bridge."""

    def __init__(self, model: Transformer | LensModel) -> None:
        self.model, self.cfg, self.unmodified = model, config_of(model), is_stock(model)

    @cached_property
    def fastest(self) -> FusedPass | HookedPass | ModuleBackend:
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
