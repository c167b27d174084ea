"""Whether a TransformerLens model is as its config describes it, so that the fused pass is exact.

A trial on a few tokens would miss a change that acts at later positions or on other tokens, so these
checks look at the model itself: at its hooks, its code and its tables.
"""

import inspect
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from torch.utils._device import DeviceContext

from mixlens.models.forward.modules.hooks import is_of_user
from mixlens.models.lens import LensModel, is_native_bridge
from mixlens.models.lens_config import LensConfig
from mixlens.models.precision import Widening
from mixlens.models.transformer import Transformer, rotary_angles

# Besides TransformerLens's own functions and ours, those of the packages whose decorators it uses.
_OWN_CODE = {
    "transformer_lens",
    "mixlens",
    "torch",
    "contextlib",
    "functools",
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
        and not any(map(is_of_user, hooks))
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


def follows_config(model: LensModel, cfg: LensConfig) -> bool:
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
