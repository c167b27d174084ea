"""The stock forward pass, edited through hooks: the path for all that `fused.py` doesn't take."""

import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from mixlens.errors import MixlensError
from mixlens.models.forward import fused
from mixlens.models.forward.sites import Edits, Site, Trace
from mixlens.models.forward.stock import follows_config
from mixlens.models.forward.stock import is_stock as is_stock
from mixlens.models.lens import HookedTransformer, has_real_input
from mixlens.models.precision import in_float32

Hook = Callable[[Tensor], Tensor | None]

# Hook points that are silent unless a flag of the config is set.
_FLAGS = {
    **dict.fromkeys(["hook_q_input", "hook_k_input", "hook_v_input"], "use_split_qkv_input"),
    "hook_mlp_in": "use_hook_mlp_in",
    "hook_attn_in": "use_attn_in",
    "hook_result": "use_attn_result",
}


def forward_pass(model: HookedTransformer) -> "fused.FusedPass | HookedPass":
    """The fastest pass that computes what `model(tokens)` does."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    same_dtype = all(value.dtype == model.cfg.dtype for value in parameters.values())
    if is_stock(model) and same_dtype and fused.supports(model.cfg) and follows_config(model):
        with suppress(KeyError):
            if _agrees(fast := fused.FusedPass(parameters, model.cfg), model):
                return fast
    return HookedPass(model)


@torch.no_grad()
def _agrees(fast: fused.FusedPass, model: HookedTransformer) -> bool:
    """A short trial, for edits by hand that act at every position, such as a removed block."""
    places = torch.arange(min(model.cfg.n_ctx, 12), device=model.W_E.device)
    tokens = (places * (places + 1) // 2 % model.cfg.d_vocab)[None]
    if has_real_input(model):
        tokens = (tokens[..., None] + torch.arange(model.cfg.d_vocab, device=tokens.device)).cos()
    logits, expected = fast(tokens), HookedPass(model)(tokens)
    same_shape = logits.shape == expected.shape
    return same_shape and bool((logits - expected).abs().max() <= 1e-4 * expected.abs().max())


def uncompiled() -> AbstractContextManager[object]:
    """Compiled code runs as plain Python, since it would skip the hooks that are added later."""
    nothing_compiled = "torch._dynamo" not in sys.modules  # importing it takes seconds
    return nullcontext() if nothing_compiled else torch.compiler.set_stance("force_eager")


@contextmanager
def eval_mode(module: object) -> Iterator[None]:
    """Evaluate a module for a while; each submodule then gets its own mode back."""
    modules = module.modules() if isinstance(module, torch.nn.Module) else ()
    training = [submodule for submodule in modules if submodule.training]
    try:
        for submodule in training:
            submodule.training = False
        yield
    finally:
        for submodule in training:
            submodule.training = True


@contextmanager
def hooks(model: HookedTransformer, functions: Mapping[str, Hook]) -> Iterator[None]:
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
def stock_pass(model: HookedTransformer, functions: Mapping[str, Hook]) -> Iterator[None]:
    """Within this block the model has these hooks, and runs in eval mode and in float32."""
    with eval_mode(model), uncompiled(), hooks(model, functions), in_float32(model):
        yield


def _substitutes(model: HookedTransformer, name: str, flag: str, function: Hook) -> Iterator[Any]:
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
        own = "_" * (output.shape[2] < model.cfg.n_heads)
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
    """Called like `FusedPass`. A model with hooks of the user's always runs from end to end."""

    def __init__(self, model: HookedTransformer) -> None:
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
