"""A `HookedTransformer`'s back end: the fused pass where that is exact, else its own with hooks.

The fused pass is exact only for a model that the user hasn't changed. A trial on a few tokens would
miss a change that acts at later positions or on other tokens, so the checks here look at the model
itself: at its hooks, its code and its tables.
"""

import inspect
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import cached_property, partial
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.modules import module as torch_module
from torch.utils._device import DeviceContext

from mixlens.errors import MixlensError
from mixlens.models.forward import fused
from mixlens.models.forward.backend import Backend, Edits, Site, Trace, Unembedding
from mixlens.models.forward.fused import FusedPass, takes
from mixlens.models.lens import HookedTransformer, has_real_input
from mixlens.models.precision import Widening, full_precision, in_float32, widened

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


def is_stock(model: HookedTransformer) -> bool:
    """Whether only TransformerLens's code runs: no hook, subclass or patched method."""
    if torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks:
        return False
    # A mode may replace any torch function. That of `set_default_device` only places tensors.
    modes = torch.overrides._get_current_function_mode_stack()
    if not all(isinstance(mode, DeviceContext | Widening) for mode in modes):
        return False
    modules = list(model.modules())
    classes = {cls for kind in set(map(type, modules)) for cls in kind.__mro__ if _of_lens(cls)}
    return all(map(_is_plain, modules)) and not any(map(_is_patched, classes))


def _of_lens(cls: type) -> bool:
    """Our subclass for real tokens counts, since the fused pass embeds as it does."""
    return cls.__module__.startswith(("transformer_lens.", "mixlens.models.real_input"))


def _is_plain(module: torch.nn.Module) -> bool:
    cls = type(module)
    return (
        (_of_lens(cls) or cls in (torch.nn.ModuleList, torch.nn.Identity))
        and not (module._forward_hooks or module._forward_pre_hooks)
        and not (
            any(map(callable, vars(module).values()))  # seldom true, and quick to test
            and any(callable(value) and hasattr(cls, key) for key, value in vars(module).items())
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


def follows_config(model: HookedTransformer) -> bool:
    """Whether the settings and tables of a stock model's blocks are those that its config gives."""
    from transformer_lens.utilities.activation_functions import SUPPORTED_ACTIVATIONS

    cfg = model.cfg
    if any(type(value) is not torch.nn.Parameter for value in model.parameters()):
        return False
    for module in model.modules():
        own = vars(module)
        if own.get("cfg", cfg) is not cfg and vars(own["cfg"]) != vars(cfg):
            return False
        if "act_fn" in own and own["act_fn"] is not SUPPORTED_ACTIVATIONS.get(cfg.act_fn):
            return False
        if own.get("eps", cfg.eps) != cfg.eps:
            return False
        if "attn_type" in own and not _attends_by_config(module, cfg):
            return False
    return True


def _attends_by_config(attention: Any, cfg: Any) -> bool:
    # Some versions of TransformerLens store the causal mask, and others leave it empty.
    mask = attention.mask
    causal = torch.equal(mask, torch.ones_like(mask).tril())
    if attention.attn_type != "global" or not causal or not attention.IGNORE <= -1e5:
        return False
    if cfg.positional_embedding_type != "rotary":
        return True
    stored = attention.rotary_sin, attention.rotary_cos
    tables = attention.calculate_sin_cos_rotary(
        cfg.rotary_dim, len(stored[0]), base=cfg.rotary_base, dtype=cfg.dtype
    )
    return all(
        own.shape == table.shape and torch.allclose(own, table.to(own), rtol=0, atol=1e-6)
        for own, table in zip(stored, tables, strict=True)
    )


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


class LensBackend(Backend):
    """`hooked` keeps to the stock pass, through which gradients reach every edit."""

    def __init__(self, model: HookedTransformer, *, hooked: bool = False) -> None:
        self.model, self.cfg, self.unmodified = model, model.cfg, is_stock(model)
        if hooked:
            self.fastest = self._hooked

    @cached_property
    def fastest(self) -> FusedPass | HookedPass:
        """Made on first use: packing and checking it is slow, and many callers need only `cfg`."""
        with torch.no_grad(), full_precision():
            return forward_pass(self.model)

    @cached_property
    def _hooked(self) -> HookedPass:
        return HookedPass(self.model)

    def __call__(
        self,
        tokens: Tensor,
        select: Tensor | None = None,
        edits: Edits | None = None,
        trace: Trace | None = None,
    ) -> Tensor:
        forward = self.fastest if takes(edits or {}) else self._hooked
        with full_precision():
            return forward(tokens, select, edits, trace)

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
        return Unembedding(getattr(self.model, "ln_final", None), self.model.W_U, self.model.b_U)
