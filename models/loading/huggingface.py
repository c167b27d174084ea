"""Hugging Face folders, pretrained names and LoRA adapters. No code that they ship is ever run."""

import dataclasses
import importlib
import importlib.util
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mixlens.bars import bar
from mixlens.errors import MixlensError, brief, first_line
from mixlens.files import read_table
from mixlens.models.forward.modules.probing import with_inexact_kernels
from mixlens.models.lens import LensModel, is_hooked_transformer
from mixlens.models.loading import hub
from mixlens.models.loading.architecture import require_finite
from mixlens.models.loading.hub import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    WEIGHTS,
    Revision,
    has_weights,
)
from mixlens.models.loading.layouts import key_error
from mixlens.models.loading.stored import USE_A_LOADER, pickles_are_safe, require_safe_pickles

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


_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "vocab.json", "tokenizer.model")
_OLD_BUFFER = re.compile(r"(attn|attention)\.(masked_)?bias$")
_OWN_CODE = ("auto_map", "architectures")
"""The keys that can name a model's own code. A given config may set them to null."""


def is_model_folder(folder: Path) -> bool:
    """Whether `save_pretrained` wrote this folder, for a model or for an adapter."""
    if not has_weights(folder):
        return has_adapter(folder) and (folder / ADAPTER_CONFIG).is_file()
    try:
        return {"model_type", "architectures"} <= read_table(folder / "config.json").keys()
    except MixlensError:
        return False


def folder_of(path: Path) -> Path | None:
    """The Hugging Face folder that `path` is, or whose weights it is."""
    folder = path.parent if path.name in (*WEIGHTS, *ADAPTER_WEIGHTS) else path
    return folder if is_model_folder(folder) else None


@contextmanager
def _transformers(what: str = "a language model") -> Iterator[Any]:
    """The package, quiet, with whatever it raises for a bad or absent model as our error."""
    with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
        import transformers

        logging = transformers.utils.logging
        level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
        logging.set_verbosity_error()
        logging.disable_progress_bar()
        try:
            yield transformers
        except MixlensError:
            raise
        except Exception as error:
            if "trust_remote_code" in str(error):
                raise MixlensError(
                    f"it needs code of its own, which mixlens never runs: {USE_A_LOADER}"
                ) from error
            cause = hub.failure(error) or first_line(error)
            raise MixlensError(f"it can't be opened as {what}: {cause}") from error
        finally:
            logging.set_verbosity(level)
            if bars:
                logging.enable_progress_bar()


class Pretrained(NamedTuple):
    """A Hugging Face model, and the warnings of its reading."""

    model: Any
    n_parameters: int
    notes: tuple[str, ...]


@torch.inference_mode(False)  # a model's parts are found from its backward graph
def load_pretrained(
    source: Revision | Path, given: Mapping[str, Any], *, trust: bool
) -> Pretrained:
    """The model of a revision or a folder, in float32, with the attribute `tokenizer`."""
    with bar(f"loading {source}"):
        folder = base = _folder(source)
        sources = [source]
        if has_adapter(folder):
            require_plain_lora(folder, trust)
        if not has_weights(folder):
            sources.append(base_of(folder))
            base = _folder(sources[1])
        with _transformers() as transformers, torch.no_grad():
            # transformers itself applies an adapter that lies beside the whole weights.
            model = _original(transformers, base, _config(transformers, base, given, trust))
            if base != folder:
                model = with_adapter(model, folder)
            require_finite(model.named_parameters())
        notes = hub.stale_notes(sources[1:])
        if (saved := _tokenizer_folder(sources)) is not None:
            try:
                model.tokenizer = _tokenizer(saved, own_code="auto_map" not in given)
            except MixlensError as error:
                notes += (_without_tokenizer(error),)
    return Pretrained(model, model.num_parameters(), notes)


def _folder(source: Revision | Path) -> Path:
    return source.model_folder() if isinstance(source, Revision) else source


def _config(transformers: Any, folder: Path, given: Mapping[str, Any], trust: bool) -> Any:
    if not any(folder.glob("model*.safetensors")):
        require_safe_pickles(folder / WEIGHTS[1], trust)
    own = read_table(folder / "config.json")
    changes = {key: value for key, value in given.items() if value != own.get(key)}
    if unused := [k for k, value in changes.items() if k not in _OWN_CODE or value is not None]:
        raise MixlensError(
            f"a Hugging Face model has its own config, and the given one differs in {brief(unused)}: "
            "leave it out, or change config.json"
        )
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    if any(name.endswith("ForMaskedLM") for name in config.architectures or ()):
        raise MixlensError(f"it is a masked language model, not a causal one: {USE_A_LOADER}")
    _refuse_own_code(transformers, own | changes)
    return config


def _refuse_own_code(transformers: Any, settings: Mapping[str, Any]) -> None:
    """transformers would run its own class for this `model_type`, whatever the author changed."""
    shipped = settings.get("auto_map") or {}
    names = [shipped[key] for key in ("AutoModelForCausalLM", "AutoModel") if key in shipped]
    keys = ["auto_map"] if names else []
    known = {name.lower() for name in dir(transformers)}
    classes = settings.get("architectures") or ()
    if foreign := [name for name in classes if name.removeprefix("FSDP").lower() not in known]:
        names, keys = names + foreign, [*keys, "architectures"]
    if names:
        settled = ", ".join(f'"{key}": null' for key in keys)
        raise MixlensError(
            f"it has code of its own, {names[0]}, which mixlens never runs: {USE_A_LOADER}. If "
            f"transformers' {settings['model_type']} is the same model, say so with "
            f"config='{{{settled}}}' (--config)"
        )


def _original(transformers: Any, folder: Path, config: Any) -> Any:
    """The model with all of its weights, in float32."""
    config.dtype = None  # the config's precision may round the stored weights
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder,
        config=config,
        dtype=torch.float32,
        trust_remote_code=False,
        weights_only=True,
        output_loading_info=True,
        ignore_mismatched_sizes=True,  # so that the report names them
        use_safetensors=None if pickles_are_safe() else any(folder.glob("model*.safetensors")),
    )
    if misshapen := sorted(map(str, report["mismatched_keys"])):
        raise MixlensError(f"its config and its tensors disagree in shape: {brief(misshapen, 2)}")
    unused = sorted(key for key in report["unexpected_keys"] if not _OLD_BUFFER.search(key))
    if report["missing_keys"] or unused:
        raise key_error(sorted(report["missing_keys"]), unused)
    if any(with_inexact_kernels(model)):
        model.set_attn_implementation("eager")
    return (model if getattr(model, "is_quantized", False) else model.float()).eval()


def _tokenizer(folder: Path, *, own_code: bool) -> Any:
    settings = folder / "tokenizer_config.json"
    if own_code and settings.is_file() and read_table(settings).get("auto_map"):
        raise MixlensError("it needs code of its own, which mixlens never runs")
    with _transformers("a tokenizer") as transformers:
        return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


def add_lens_tokenizer(model: LensModel, name: str) -> tuple[str, ...]:
    """For TransformerLens's own models, which were trained with a start token. Gives warnings."""
    try:
        with _transformers("a tokenizer") as transformers:
            load = transformers.AutoTokenizer.from_pretrained
            tokenizer = load(name, trust_remote_code=False, add_bos_token=True)
            if is_hooked_transformer(model):
                model.set_tokenizer(tokenizer)
            else:
                tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token  # for `to_tokens`
                model.tokenizer = tokenizer
    except MixlensError as error:
        return (_without_tokenizer(error),)
    return ()


def _without_tokenizer(error: MixlensError) -> str:
    return f"the model's tokenizer didn't load ({error}): give the model tokens, and not text"


def _tokenizer_folder(sources: list[Revision | Path]) -> Path | None:
    folders = (folder for source in sources for folder in _tokenizer_places(source))
    return next((f for f in folders if any((f / n).is_file() for n in _TOKENIZER_FILES)), None)


def _tokenizer_places(source: Revision | Path) -> Iterator[Path]:
    """Where the tokenizer may be. It is often saved once: above checkpoint-N folders, or on main."""
    if isinstance(source, Path):
        yield source
        if source.name.startswith("checkpoint-"):
            yield source.parent
    elif file := source.file(*_TOKENIZER_FILES):
        usual = (*_TOKENIZER_FILES[:2], "special_tokens_map.json")
        if not all(map(source.cached, usual)):
            _download_tokenizer(source)
        yield file.parent
    elif source.name != "main" and (main := hub.main_branch(source)):
        configs = [revision.file("config.json") for revision in (source, main)]
        if len({config and read_table(config).get("vocab_size") for config in configs}) == 1:
            yield from _tokenizer_places(main)


def _download_tokenizer(revision: Revision) -> None:
    """Only transformers knows which further files a tokenizer has."""
    try:
        with _transformers("a tokenizer") as transformers:
            options = {"revision": revision.commit, "trust_remote_code": False}
            transformers.AutoTokenizer.from_pretrained(revision.repository, **options)
    except MixlensError as error:
        if hub.failure(error) and not revision.stale:  # other causes recur when the folder is read
            raise
