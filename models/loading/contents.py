"""Where training scripts put the weights, the config and the step in the object that they save."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from mixlens.errors import MixlensError, brief
from mixlens.models.during import Intervention, forward_changes, interventions
from mixlens.models.loading.stored import USE_A_LOADER

Tensors = dict[str, Tensor]

_WEIGHT_KEYS = ("model", "state_dict", "model_state_dict")
_CONFIG_KEYS = ("model_args", "cfg", "model_config", "config", "hyper_parameters", "args")
_STEP_KEYS = ("step", "global_step", "iter_num", "iteration", "iter", "epoch")
_KNOWN_TENSOR = re.compile(
    r"(^|\.)(embed\.W_E|blocks\.\d+\.attn\.(W_[QO]|q\.weight)|wte\.weight|attn\.c_attn\.weight)$"
)


@dataclass
class Contents:
    """What was found in a file. A `history` is the state dicts of several steps."""

    weights: Tensors | None = None
    history: dict[int, Tensors] = field(default_factory=dict)
    configs: list[Any] = field(default_factory=list)
    step: int | None = None
    numbered_by_place: bool = False
    left_out: list[str] = field(default_factory=list)
    task_digest: str | None = None
    active: tuple[Intervention, ...] = ()


def refuse_adapter(keys: Iterable[object]) -> None:
    if any(re.search(r"(^|[._])lora[._]", str(key), re.IGNORECASE) for key in keys):
        raise MixlensError(
            "it holds a LoRA adapter, which is a change to another model: merge the two with "
            "peft's merge_and_unload(), save the merged model, and open that"
        )


def unpack(stored: Any) -> Contents:
    """The contents, with weights or a history: anything else is an error that lists the keys."""
    contents = _search(stored, depth=3)
    refuse_adapter(_tensor_names(stored, depth=3))
    if contents.weights is None and not contents.history:
        inner = stored
        if isinstance(stored, Mapping):
            inner = next((stored[key] for key in _WEIGHT_KEYS if key in stored), stored)
        held = f"the keys {brief(inner)}" if isinstance(inner, Mapping) and inner else "no keys"
        raise MixlensError(
            f"it holds {held}, and none is a weight of TransformerLens (embed.W_E, …) or nanoGPT "
            f"(wte.weight, …): {USE_A_LOADER}"
        )
    if isinstance(stored, Mapping) and isinstance(digest := stored.get("task_digest"), str):
        contents.task_digest = digest
        if stored.get("format_version") in ("2", "3"):
            contents.active = _active(stored)
    return contents


def _tensor_names(stored: Any, depth: int) -> Iterator[str]:
    if not depth or not isinstance(stored, Mapping):
        return
    for key, value in stored.items():
        if isinstance(value, Tensor):
            yield str(key)
        else:
            yield from (f"{key}.{name}" for name in _tensor_names(value, depth - 1))


def _active(header: Mapping[str, Any]) -> tuple[Intervention, ...]:
    """The clamps and knockouts under which a checkpoint of ours was trained."""
    try:
        recipe, step = json.loads(header["settings"])["train"], int(header["step"])
        during = recipe["during"] if header["format_version"] == "2" else recipe.get("during")
        return forward_changes(interventions(during), step)
    except (AttributeError, KeyError, TypeError, ValueError):
        raise MixlensError("its header lacks the interventions of its run: restore it") from None


def _search(stored: Any, depth: int) -> Contents:
    if isinstance(stored, torch.nn.Module):
        configs = [vars(stored)[key] for key in _CONFIG_KEYS if key in vars(stored)]
        return Contents(_search(stored.state_dict(), 1).weights, configs=configs)
    if isinstance(stored, list | tuple) and depth:
        return _history(dict(enumerate(stored)), depth, by_place=True)
    if not isinstance(stored, Mapping) or not depth:
        return Contents()
    if stored and all(_whole_number(key) is not None for key in stored):
        by_step = {_whole_number(key) or 0: item for key, item in stored.items()}
        return _history(by_step, depth, by_place=False)
    tensors = {str(key): value for key, value in stored.items() if isinstance(value, Tensor)}
    is_model = any(map(_KNOWN_TENSOR.search, tensors))
    contents = Contents(tensors) if is_model else _search_values(stored, depth)
    contents.configs += [stored[key] for key in _CONFIG_KEYS if key in stored]
    steps = (_whole_number(stored.get(key)) for key in _STEP_KEYS)
    contents.step = next((step for step in steps if step is not None), contents.step)
    return contents


def _search_values(stored: Mapping[Any, Any], depth: int) -> Contents:
    parts = {key: _search(value, depth - 1) for key, value in stored.items()}
    models = [key for key, part in parts.items() if part.weights]
    histories = [key for key, part in parts.items() if part.history]
    usual = [key for key in _WEIGHT_KEYS if key in models]
    if len(histories) > 1 or (len(models) > 1 and not usual and not histories):
        several = histories if len(histories) > 1 else models
        raise MixlensError(f"it holds several models, under {brief(several)}: save one by itself")
    chosen = (usual or (models if len(models) == 1 else []))[:1]
    contents = parts[chosen[0]] if chosen else Contents()
    contents.left_out += [f"the weights under {key!r}" for key in models if key not in chosen]
    for run in (parts[key] for key in histories):
        contents.history, contents.numbered_by_place = run.history, run.numbered_by_place
        contents.configs += run.configs
        if run.numbered_by_place and (steps := _listed_steps(stored, len(run.history))):
            contents.history = dict(zip(steps, run.history.values(), strict=True))
            contents.numbered_by_place = False
    return contents


def _history(items: Mapping[int, Any], depth: int, *, by_place: bool) -> Contents:
    parts = {
        place: part
        for place, item in items.items()
        if isinstance(item, Mapping | torch.nn.Module) and (part := _search(item, depth)).weights
    }
    if not parts:
        return Contents()
    if len(parts) == 1 and by_place:
        # A pair such as (state_dict, config), or (state_dict, the optimiser's).
        [(place, only)] = parts.items()
        if len(items) > 1:
            only.configs += [item for other, item in items.items() if other != place]
            return only
    own = [part.step for part in parts.values() if part.step is not None]
    numbered = by_place and len(set(own)) == len(parts)
    pairs = zip(own if numbered else parts, parts.values(), strict=True)
    history = {step: part.weights or {} for step, part in pairs}
    configs = next(iter(parts.values())).configs
    return Contents(history=history, configs=configs, numbered_by_place=by_place and not numbered)


def _listed_steps(stored: Mapping[Any, Any], count: int) -> list[int] | None:
    """A list such as `checkpoint_epochs`, with a different whole number for each state dict."""
    for word in ("step", "iter", "epoch"):
        for key, value in stored.items():
            if word not in str(key).lower():
                continue
            listed = value.tolist() if hasattr(value, "tolist") else value
            if isinstance(listed, list | tuple) and len(listed) == count:
                steps = [step for step in map(_whole_number, listed) if step is not None]
                if len(set(steps)) == count:
                    return steps
    return None


def _whole_number(value: object) -> int | None:
    match = isinstance(value, int | float | str) and re.fullmatch(r"(\d{1,18})(\.0)?", str(value))
    return int(match[1]) if match else None
