"""TransformerLens's models: a `HookedTransformer` on version 3, and a bridge on version 4.

This is the one place that imports the package, which takes seconds and so is done on first use.
"""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from importlib import metadata
from typing import Any

import torch
from torch import Tensor

from mixlens.errors import MixlensError, first_line
from mixlens.models import bridge
from mixlens.models.lens_config import REAL_INPUT, LensConfig
from mixlens.models.transformer import Transformer
from mixlens.tasks.task import require_size

LensModel = Any
"""A `HookedTransformer`, or a bridge from `TransformerBridge.boot_native`."""

version = cache(metadata.version)  # reads the disk, and is asked for each model that is loaded

# Marks a bridge whose weights we reordered, so that they come back in their checkpoint's order.
_FROM_HALVES = "_mixlens_rotated_halves"


def has_hooked_transformer() -> bool:
    return version("transformer-lens").startswith("3.")


@contextmanager
def transformer_lens() -> Iterator[Any]:
    """The package, with its deprecation warnings silenced and torch's random state protected."""
    with warnings.catch_warnings(), torch.random.fork_rng(devices=[]):
        warnings.simplefilter("ignore", DeprecationWarning)
        warnings.simplefilter("ignore", FutureWarning)
        warnings.filterwarnings("ignore", "IProgress not found")
        import transformer_lens

        yield transformer_lens


def _is_a(predictor: object, name: str) -> bool:
    classes = (cls for cls in type(predictor).__mro__ if cls.__name__ == name)
    return any(cls.__module__.startswith("transformer_lens.") for cls in classes)


def is_hooked_transformer(predictor: object) -> bool:
    return _is_a(predictor, "HookedTransformer")


def is_native_bridge(predictor: Any) -> bool:
    return _is_a(predictor, "TransformerBridge") and _is_a(predictor.original_model, "NativeModel")


def is_lens_model(predictor: object) -> bool:
    return is_hooked_transformer(predictor) or is_native_bridge(predictor)


def is_transformer(predictor: object) -> bool:
    """Whether it is our own model or a `LensModel`, so that it has a `LensConfig`."""
    return isinstance(predictor, Transformer) or is_lens_model(predictor)


def has_real_input(model: object) -> bool:
    """Whether its tokens are `[batch, pos, d_vocab]`."""
    return getattr(model, REAL_INPUT, False) is True


def config_of(model: Transformer | LensModel) -> LensConfig:
    settings = vars(model.cfg) | {REAL_INPUT: has_real_input(model)}
    if is_native_bridge(model):
        settings = bridge.settings_in_effect(settings)
        rotary = settings["positional_embedding_type"] == "rotary"
        settings["rotary_adjacent_pairs"] = rotary and _FROM_HALVES not in vars(model)
    return LensConfig.among(settings)


def parameters_of(model: Transformer | LensModel) -> dict[str, Tensor]:
    """The weights under a `HookedTransformer`'s names. A tied one is there under both."""
    if is_native_bridge(model):
        return bridge.from_bridge(model.state_dict(keep_vars=True), config_of(model))
    return dict(model.named_parameters(remove_duplicate=False))


@torch.no_grad()
def set_parameters(model: Transformer | LensModel, weights: Mapping[str, Tensor]) -> None:
    """Write these, which may be only some of `parameters_of(model)`, into the model."""
    if is_native_bridge(model):
        own, weights = model.state_dict(), bridge.to_bridge(weights, config_of(model))
    else:
        own = parameters_of(model)
    for name, value in weights.items():
        own[name].copy_(value)


def lens_model(model: Any) -> Any:
    """Our own model as a `LensModel` with the same logits. Any other predictor stays as it is."""
    if not isinstance(model, Transformer):
        return model
    return filled(empty_model(vars(model.cfg)), model.cfg, parameters_of(model))


def filled(
    model: Transformer | LensModel, cfg: LensConfig, weights: Mapping[str, Tensor]
) -> Transformer | LensModel:
    """The empty model for `cfg`, with all its weights."""
    if is_native_bridge(model):
        weights = bridge.with_scale_of(config_of(model), cfg, weights)
    set_parameters(model, weights)
    return model


def empty_model(fields: Mapping[str, Any]) -> LensModel:
    """For the fields of a `LensConfig`: on the CPU, in eval mode, and with weights yet to be set."""
    build = _hooked_transformer if has_hooked_transformer() else _bridge
    with transformer_lens() as lens:
        try:
            return build(lens, LensConfig(**fields)).eval()
        except MixlensError:
            raise
        except (AssertionError, ValueError, TypeError, LookupError, RuntimeError) as error:
            cause = first_line(error)
            raise MixlensError(f"TransformerLens refuses the config: {cause}") from error


def _hooked_transformer(lens: Any, cfg: LensConfig) -> LensModel:
    from mixlens.models.real_input import RealInputTransformer

    settings = cfg.stated()
    cls = RealInputTransformer if settings.pop(REAL_INPUT, False) else lens.HookedTransformer
    config = lens.HookedTransformerConfig(**settings, device="cpu", init_weights=False)
    return cls(config, move_to_device=False)


def _bridge(lens: Any, cfg: LensConfig) -> LensModel:
    from mixlens.models.real_input import RealInputBridge

    settings = bridge.bridge_settings(cfg)
    require_size(f"a bridge's masks for n_ctx = {cfg.n_ctx}", cfg.n_layers * cfg.n_ctx**2)
    config = lens.TransformerBridgeConfig(**settings, device="cpu", init_weights=False)
    model = lens.TransformerBridge.boot_native(config, dtype=cfg.dtype)
    head = model.unembed.original_component
    head.bias = torch.nn.Parameter(head.bias)  # as a buffer, a user's optimiser wouldn't train it
    if cfg.real_input:
        model.__class__ = RealInputBridge  # `boot_native` builds no subclass
    if cfg.positional_embedding_type == "rotary" and not cfg.rotary_adjacent_pairs:
        vars(model)[_FROM_HALVES] = True
    return model
