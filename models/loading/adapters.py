"""LoRA adapters as peft saves them, and the models that they change."""

import dataclasses
import importlib
import importlib.util
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mixlens.errors import MixlensError, brief
from mixlens.files import read_table
from mixlens.models.loading import hub
from mixlens.models.loading.hub import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Revision, has_weights
from mixlens.models.loading.stored import USE_A_LOADER, require_safe_pickles

# The first two work only inside peft's own forward pass. The third imports a module that it names.
_NOT_PLAIN = ("alora_invocation_tokens", "arrow_config", "megatron_config")


def has_adapter(folder: Path) -> bool:
    return any((folder / name).is_file() for name in ADAPTER_WEIGHTS)


def require_plain_lora(adapter: Path, trust: bool) -> None:
    """Refuse an adapter that would not act in full once its layers are in the model."""
    settings = read_table(adapter / ADAPTER_CONFIG)
    if not importlib.util.find_spec("peft"):
        raise MixlensError("it holds an adapter, which needs peft: pip install peft")
    if not (adapter / ADAPTER_WEIGHTS[0]).is_file():
        require_safe_pickles(adapter / ADAPTER_WEIGHTS[1], trust)
    special = [key for key in _NOT_PLAIN if settings.get(key)]
    for key, plain in (("peft_type", "LORA"), ("task_type", "CAUSAL_LM")):
        if settings.get(key) not in (plain, None):
            special.append(f"{key} = {settings[key]}")
    if special:
        raise MixlensError(
            f"its adapter isn't a plain LoRA for a language model, since it has {brief(special)}: "
            f"{USE_A_LOADER}"
        )
    known = {field.name for field in dataclasses.fields(importlib.import_module("peft").LoraConfig)}
    if newer := [key for key, value in settings.items() if value and key not in known]:
        raise MixlensError(
            f"its {ADAPTER_CONFIG} has {brief(newer)}, which the installed peft would ignore: "
            "upgrade peft, or delete what has no effect"
        )


def base_of(adapter: Path) -> Revision | Path:
    """The model that an adapter changes."""
    settings = read_table(adapter / ADAPTER_CONFIG)
    name = settings.get("base_model_name_or_path")
    advice = f"set base_model_name_or_path in its {ADAPTER_CONFIG} to that model's folder or name"
    if not name or not isinstance(name, str):
        raise MixlensError(f"it holds a LoRA adapter, and doesn't say for which model: {advice}")
    if has_weights(Path(name)):
        return Path(name)
    if name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise MixlensError(f"it holds a LoRA adapter for {name}, where there is no model: {advice}")
    try:
        return hub.resolve(hub.split_name(hub.SCHEME + name)[0], settings.get("revision"))
    except MixlensError as error:
        raise MixlensError(f"it holds a LoRA adapter for {name} ({error}): {advice}") from error


def with_adapter(base: Any, adapter: Path) -> Any:
    """The model with LoRA's layers in it, unmerged, and with the tokens that the adapter added."""
    peft = importlib.import_module("peft")
    stored = peft.load_peft_weights(str(adapter), device="cpu")
    before = len(base.get_input_embeddings().weight)
    if (size := _vocabulary(base, stored) or before) != before:
        base.resize_token_embeddings(size, mean_resizing=False)
        for layer in (base.get_input_embeddings(), base.get_output_embeddings()):
            layer.weight[before:] = torch.nan  # to see below whether the adapter fills these
    with warnings.catch_warnings(action="ignore"):  # of missing tensors, which are an error below
        adapted = peft.PeftModel.from_pretrained(base, str(adapter), torch_device="cpu")
    needed = peft.get_peft_model_state_dict(adapted, save_embedding_layers=False)
    if differing := sorted(key for key in needed.keys() ^ stored.keys() if "lora_" in key):
        raise MixlensError(
            f"its tensors and its {ADAPTER_CONFIG} disagree about {brief(differing, 2)}: check "
            "target_modules there, and the model that it names"
        )
    model = adapted.get_base_model().eval()
    if size > before:
        if model(torch.tensor([[size - 1]])).logits.isnan().any():
            raise MixlensError(
                f"its adapter has a vocabulary of {size} tokens and its base model of {before}, but "
                "it lacks weights for the added tokens: save it with save_embedding_layers=True"
            )
        for weight in model.parameters():  # peft keeps the layers that it replaced
            weight.nan_to_num_()
    return model


def _vocabulary(base: Any, stored: Mapping[str, Tensor]) -> int | None:
    """The number of tokens, if the adapter stores an embedding or an unembedding for `base`."""
    ends = base.get_input_embeddings(), base.get_output_embeddings()
    for name in (name for name, module in base.named_modules() if module in ends):
        for part, axis in (("weight", 0), ("base_layer.weight", 0), ("lora_embedding_A", 1)):
            if (tensor := stored.get(f"base_model.model.{name}.{part}")) is not None:
                return tensor.shape[axis]
    return None
