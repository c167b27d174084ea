"""Whether a model is as TransformerLens built it from its config.

A trial on a few tokens can't show a change that acts only at later positions or on other tokens. So
these checks look at the model itself: at its hooks, its code and its tables.
"""

import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.modules import module as torch_module
from torch.utils._device import DeviceContext

from mixlens.models.lens import HookedTransformer
from mixlens.models.precision import Widening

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
