"""Hugging Face folders and pretrained names. No code that a repository ships is ever run."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from mixlens.errors import MixlensError, first_line
from mixlens.files import read_table
from mixlens.models.lens import HookedTransformer, empty_model, transformer_lens
from mixlens.models.loading.architecture import build, fill
from mixlens.models.loading.configs import parse_config
from mixlens.models.loading.layouts import key_error, to_lens
from mixlens.models.loading.stored import USE_A_LOADER, pickles_are_safe, require_safe_pickles

SCHEME = "hf://"
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "vocab.json", "tokenizer.model")
# TransformerLens knows these by the names that they had before they moved.
_MOVED = {"distilgpt2": "distilbert/distilgpt2"} | {
    f"gpt2{size}": f"openai-community/gpt2{size}" for size in ("", "-medium", "-large", "-xl")
}
# These repositories hold a TransformerLens state dict and its config.
_LENS_AUTHORS = ("NeelNanda/", "ArthurConmy/")


def is_model_folder(folder: Path) -> bool:
    """Whether `save_pretrained` wrote this folder."""
    files = (folder / f"{name}{end}" for name in _WEIGHTS for end in ("", ".index.json"))
    if not any(file.is_file() for file in files):
        return False
    try:
        return {"model_type", "architectures"} <= read_table(folder / "config.json").keys()
    except MixlensError:
        return False


def folder_of(path: Path) -> Path | None:
    """The Hugging Face folder that `path` is, or whose weights it is."""
    folder = path.parent if path.name in _WEIGHTS else path
    return folder if is_model_folder(folder) else None


def repository(name: object) -> str:
    """The repository of a pretrained name. A mistyped path is never looked up on the hub."""
    if isinstance(name, str) and name.startswith(SCHEME):
        return name.removeprefix(SCHEME)
    if isinstance(name, str) and name in _MOVED.values():
        return name
    if not isinstance(name, str) or os.path.isabs(name) or name.count("/") > 1:
        raise MixlensError(f"{name} doesn't exist")
    with transformer_lens() as lens:
        official = lens.loading.make_model_alias_map().get(name.lower())
    if official is None:
        raise MixlensError(
            f"{name} doesn't exist, and is no pretrained model that TransformerLens knows: "
            f"check the path, or write {SCHEME}OWNER/NAME"
        )
    return str(_MOVED.get(official, official))


@contextmanager
def _transformers(what: str = "a language model") -> Iterator[Any]:
    """The package, quiet, with whatever it raises for a bad or absent model as our error."""
    with transformer_lens():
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
            raise MixlensError(f"it can't be opened as {what}: {first_line(error)}") from error
        finally:
            logging.set_verbosity(level)
            if bars:
                logging.enable_progress_bar()


def download_lens_files(name: str) -> tuple[Path, Path] | None:
    """The weights and the config, where the repository is in TransformerLens's own format."""
    if not name.startswith(_LENS_AUTHORS):
        return None
    with _transformers():
        import huggingface_hub as hub

        final = [file for file in hub.list_repo_files(name) if file.endswith("final.pth")]
        if not final:
            raise MixlensError("it has no final.pth: download the file you want, and open that")
        weights = hub.hf_hub_download(name, final[0])
        return Path(weights), Path(hub.hf_hub_download(name, "config.json"))


def add_tokenizer(model: HookedTransformer, source: str | Path) -> tuple[str, ...]:
    """A model is useful without its tokenizer, so a failure is returned as a note."""
    try:
        with _transformers("a tokenizer") as transformers:
            options = {"trust_remote_code": False, "add_bos_token": True}
            model.set_tokenizer(transformers.AutoTokenizer.from_pretrained(source, **options))
    except MixlensError as error:
        return (f"left out the tokenizer: {error}",)
    return ()


def load_pretrained(
    source: str | Path, *, trust: bool = False
) -> tuple[HookedTransformer, tuple[str, ...]]:
    """A repository or a folder, with its tokenizer, checked against the original's logits."""
    pickles = trust or pickles_are_safe()
    if isinstance(source, Path) and not any(source.glob("model*.safetensors")):
        require_safe_pickles(source / "pytorch_model.bin", trust)
    with _transformers() as transformers, torch.no_grad():
        original, report = transformers.AutoModelForCausalLM.from_pretrained(
            source,
            dtype=torch.float32,  # by default the config's, which may round the stored weights
            trust_remote_code=False,
            weights_only=True,
            output_loading_info=True,
            use_safetensors=None if pickles else True,
        )
        unused = sorted(key for key in report["unexpected_keys"] if not key.endswith("bias"))
        if report["missing_keys"] or unused:
            raise key_error(sorted(report["missing_keys"]), unused)
        original = original.float().eval()
        # Early TransformerLens 3 reads GPT-NeoX's output layer by a name that transformers dropped.
        vars(original).setdefault("embed_out", original.get_output_embeddings())
        model = _convert(original, source)
        _require_same_logits(model, original)
    notes: tuple[str, ...] = ()
    if getattr(original.config, "auto_map", None):
        notes = (f"left out its own code, and read it as a plain {type(original).__name__}",)
    if not isinstance(source, Path):
        return model, notes + add_tokenizer(model, source)
    if (source / "adapter_config.json").is_file():
        notes += ("left out the adapter beside the weights: to use it, merge it in with peft",)
    # A trainer often saves the tokenizer once, above its checkpoint-N folders.
    for folder in [source, source.parent] if source.name.startswith("checkpoint-") else [source]:
        if any((folder / name).is_file() for name in _TOKENIZER_FILES):
            return model, notes + add_tokenizer(model, folder)
    return model, notes


def _convert(original: Any, source: str | Path) -> HookedTransformer:
    if original.config.model_type == "gpt2":
        # TransformerLens's converter needs n_ctx, which newer configs lack, and ignores n_inner.
        settings = {k: v for k, v in original.config.to_dict().items() if k != "n_ctx"}
        fields = parse_config(settings, "its config").fields
        return build(to_lens(original.state_dict(), fields), fields)[0]
    # TransformerLens guesses the family from words in a path, so it is shown a neutral one.
    with transformer_lens() as lens, tempfile.TemporaryDirectory() as neutral:
        original.config.architectures = [type(original).__name__]
        original.config.save_pretrained(neutral)
        name = source if source in lens.loading.OFFICIAL_MODEL_NAMES else neutral
        settings = lens.loading.convert_hf_model_config(name, trust_remote_code=False)
        settings = settings | {"d_vocab": original.get_input_embeddings().num_embeddings}
        model = empty_model(parse_config(settings, "its config").fields)
        tensors = lens.loading.get_pretrained_state_dict(neutral, model.cfg, original)
    # Converters leave out the biases that a family lacks; the check of the logits covers them.
    own = model.state_dict()
    biases = [key for key in own if key.split(".")[-1].lstrip("_")[0] == "b"]
    zeros = {k: torch.zeros_like(v) for k, v in own.items() if k in (*biases, "pos_embed.W_pos")}
    fill(model, zeros | {key: value for key, value in tensors.items() if key in own})
    return model


def _require_same_logits(model: HookedTransformer, original: Any) -> None:
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(model.cfg.d_vocab, (1, min(64, model.cfg.n_ctx)), generator=generator)
    expected = original(tokens).logits.log_softmax(dim=-1)
    gap = float((model(tokens).log_softmax(dim=-1) - expected).abs().max())
    if not gap <= 1e-4 + 5e-3 * float(expected.std()):
        raise MixlensError(
            f"as a HookedTransformer its log-probabilities are off by {gap:.2g}, so TransformerLens "
            f"lacks some part of this architecture: {USE_A_LOADER}"
        )
