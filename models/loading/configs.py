"""Finding other people's configs, and translating them to `HookedTransformerConfig`'s names."""

import difflib
import json
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, get_type_hints

import pydantic

from mixlens.errors import MixlensError, brief
from mixlens.files import STRUCTURED_SUFFIXES, parse_structured, read_table
from mixlens.models.bridge import NATIVE
from mixlens.models.lens_config import INERT, LensConfig
from mixlens.models.loading import markov_runs
from mixlens.models.loading.markov_runs import Doubt, all_keys, doubtful_keys, is_training_key
from mixlens.models.loading.stored import WEIGHT_SUFFIXES, read_stored

# These say nothing of the model. With some, TransformerLens would fetch and run code, or reseed.
_DROPPED = {
    *(INERT - get_type_hints(LensConfig).keys()),
    *("n_devices", "dtype", "load_in_4bit", "quantization_method"),
}
# What the config of every native bridge has, besides the fields of a `LensConfig`.
_OF_A_BRIDGE: dict[str, object] = {
    "architecture": NATIVE,
    **dict.fromkeys(("is_audio_model", "is_audio_seq2seq", "is_visual_model"), False),
    **dict.fromkeys(("is_multimodal", "is_stateful", "split_attention_weights"), False),
    **dict.fromkeys(("qk_norm_after_rope", "rotary_interleaved_cos_sin"), False),
    "rmsnorm_uses_offset": False,
}
_SYNONYMS = {
    "n_layers": ("n_layer", "num_layers", "num_hidden_layers"),
    "n_heads": ("n_head", "num_heads", "num_attention_heads"),
    "d_model": ("n_embd",),
    "n_ctx": ("n_positions", "block_size"),
    "d_vocab": ("vocab_size",),
    "act_fn": ("act_type", "activation", "activation_function", "hidden_act"),
    "eps": ("ln_eps", "layer_norm_eps", "layer_norm_epsilon", "rms_norm_eps", "norm_eps"),
    "rotary_base": ("rope_theta", "rope_base"),
    "normalization_type": ("normalization", "normalisation_type"),
    "use_attn_scale": ("scale_attn_weights",),
}
_SWITCHES: dict[str, tuple[str, dict[bool, Any]]] = {
    "shortformer_pos": ("positional_embedding_type", {True: "shortformer"}),
    "use_ln": ("normalization_type", {False: None}),
    "causal": ("attention_dir", {True: "causal", False: "bidirectional"}),
    "bidirectional": ("attention_dir", {True: "bidirectional", False: "causal"}),
}
_ADAM_EPS, _ADAM_KEYS = 1e-8, {"lr", "learning_rate", "betas", "optimizer"}
_CONFIG_FILE = re.compile(r"(config|cfg).*\.(json|ya?ml|toml)$")
_USUAL_NAMES = (
    *("config", "cfg", "model_config", "model_cfg", "model_args", "gpt_config"),
    *("train_config", "training_config", "run_config", "hparams", "args"),
)


@dataclass(frozen=True)
class Config:
    """`fields` are checked and safe to build from; `document` is all that was there."""

    origin: str = "the tensors"
    fields: dict[str, Any] = field(default_factory=dict)
    document: Mapping[str, Any] = field(default_factory=dict)
    ignored: tuple[str, ...] = ()
    doubts: tuple[Doubt, ...] = ()

    def nulls(self) -> list[str]:
        """The unknown keys that are null. In a given config, that says that they have no effect."""
        unset = (name for name, value in all_keys(self.document) if value is None)
        return [name for name in unset if not _field_of(name)]

    def over(self, own: "Config") -> "Config":
        """This given config, with the checkpoint's own for whatever it leaves open."""
        nulls = self.nulls()
        still_open = (d for d in own.doubts if d.name not in nulls and d.field not in self.fields)
        return Config(
            f"{self.origin}, over {own.origin}",
            own.fields | self.fields,
            self.document,
            tuple(dict.fromkeys(self.ignored + own.ignored)),
            (*self.doubts, *still_open),
        )


def is_complete(fields: Mapping[str, Any]) -> bool:
    """Whether this is a full config, in which a missing field has its default value."""
    return {"n_layers", "d_model"} <= fields.keys()


@cache
def _validators() -> dict[str, pydantic.TypeAdapter[Any]]:
    hints = get_type_hints(LensConfig)
    names = hints.keys() - _DROPPED
    finite = pydantic.ConfigDict(allow_inf_nan=False)
    return {name: pydantic.TypeAdapter(hints[name], config=finite) for name in names}


def given_config(config: Any, *, trust: bool) -> Config:
    """A path, a table in JSON, a dict or a config object. The result shares nothing with it."""
    named = isinstance(config, str | os.PathLike)
    if named and str(config).lstrip().startswith("{") and not os.path.exists(config):
        # YAML reads JSON, and also what is left of it where a shell has removed the quotes.
        origin = "the given config"
        content = parse_structured(str(config), "yaml", origin)
    elif named:
        origin, content = str(config), _read(Path(config), trust)
    else:
        origin, content = "the given config", config
    parsed = parse_config(content, origin)
    if not parsed.fields and not parsed.nulls() and content != {}:
        held = f"has only {brief(parsed.ignored)}" if parsed.ignored else "has no settings"
        raise MixlensError(
            f"{origin} {held}: give fields of HookedTransformerConfig, such as act_fn"
        )
    return parsed


def config_beside(file: Path, *, trust: bool) -> Config:
    """The first config that describes a model, in the file's folder or its run's."""
    configs = (parse_config(_read(path, trust), str(path)) for path in _candidates(file))
    return next((config for config in configs if config.fields), Config())


def other_configs(file: Path) -> list[str]:
    """The files nearby that look like a config, although their names don't tie them to `file`."""
    names = (name for folder in _folders(file) for name in sorted(os.listdir(folder)))
    return [name for name in names if _CONFIG_FILE.search(name.lower())]


def _folders(file: Path) -> list[Path]:
    folders = [file.absolute().parent]
    while len(folders) < 3 and re.search(
        r"^\d+$|checkpoint|ckpt|^(models?|weights|saves)$|(step|iter|epoch|model)\D?\d+$",
        folders[-1].name.lower(),
    ):
        folders.append(folders[-1].parent)
    return folders


def _candidates(file: Path) -> Iterator[Path]:
    for folder in _folders(file):
        names = {name.lower(): folder / name for name in sorted(os.listdir(folder))}
        for stem in (*_own_names(file.stem.lower()), *_USUAL_NAMES):
            pickles = WEIGHT_SUFFIXES if re.search("config|cfg", stem) else ()
            for path in (names.get(stem + suffix) for suffix in (*STRUCTURED_SUFFIXES, *pickles)):
                if path is not None and path != file.absolute() and path.is_file():
                    yield path


def _own_names(stem: str) -> Iterator[str]:
    """The names of a config that belongs to one checkpoint, as config_ID does to model_ID."""
    yield from (f"{stem}{end}" for end in ("_config", ".config", "_cfg", "-config", ""))
    for word in ("config", "cfg"):
        yield f"{word}_{stem}"
        yield re.sub(r"(?<![a-z])(model|weights|checkpoint|ckpt|state_dict)(?![a-z])", word, stem)


def _read(path: Path, trust: bool) -> Any:
    if path.suffix.lower() in WEIGHT_SUFFIXES:
        return read_stored(path, trust=trust)
    return read_table(path, with_defaults=True)


def parse_config(content: Any, origin: str) -> Config:
    if isinstance(content, str):
        try:
            content = json.loads(content)
        except (ValueError, RecursionError):
            return Config(origin)
    document = _plain(content, depth=6)
    if not isinstance(document, dict):
        return Config(origin)
    if markov_runs.is_run_config(document):
        fields, doubts = markov_runs.architecture(document, origin)
        return Config(origin, _checked(fields, origin), document, doubts=doubts)
    table = _model_table(document, origin)
    fields, ignored = _translated(table, origin)
    if fields.get("attention_dir") == "casual":  # a misspelling in published configs
        fields["attention_dir"] = "causal"
    doubts = tuple(_doubts(document, fields))
    if table.get("eps") == fields.get("eps") == _ADAM_EPS and table.keys() & _ADAM_KEYS:
        del fields["eps"]
        doubts += (Doubt("eps", _ADAM_EPS, "may be the optimiser's", "eps", 1e-5),)
    return Config(origin, _checked(fields, origin), document, ignored, doubts)


def _plain(value: Any, depth: int) -> Any:
    """Dicts, lists and Python's own scalars; wandb's `key: {value: x}` becomes `key: x`."""
    if hasattr(value, "tolist"):
        return value.tolist() if getattr(value, "ndim", 0) == 0 else None
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list | tuple):
        return [_plain(item, depth - 1) for item in value] if depth else None
    table = value if isinstance(value, Mapping) else getattr(value, "__dict__", None)
    if table is None or callable(value) or not depth:
        return None
    if "value" in table and set(table) <= {"value", "desc"}:
        return _plain(table["value"], depth - 1)
    return {str(key).strip(): _plain(item, depth - 1) for key, item in table.items()}


def _field_of(key: str) -> str | None:
    key = key.lower().replace("-", "_").replace(" ", "_")
    synonym = next((name for name, others in _SYNONYMS.items() if key in others), None)
    return synonym or next((name for name in _validators() if name.lower() == key), None)


def _is_size(name: str | None) -> bool:
    return str(name).startswith(("n_", "d_"))


def _model_table(document: dict[str, Any], origin: str) -> dict[str, Any]:
    """The table with the most model fields, with those that it inherits."""

    def tables(table: dict[str, Any], outer: dict[str, Any], name: str) -> Iterator[Any]:
        own = {key: value for key, value in table.items() if not isinstance(value, dict)}
        # An optimiser has an eps of its own.
        known = {
            key: value
            for key, value in own.items()
            if key != "eps" and (_field_of(key) or key in _SWITCHES)
        }
        yield len(known), name, known, outer | own
        for key, inner in table.items():
            if isinstance(inner, dict):
                yield from tables(inner, outer | known, key)

    candidates = tables(document, {}, "the top level")
    best, *others = sorted(candidates, key=lambda candidate: -candidate[0])
    for count, name, known, _ in others:
        if count == best[0] and any(best[2].get(key, v) != v for key, v in known.items()):
            raise MixlensError(f"{origin} describes two models, in {best[1]} and {name}: keep one")
    return dict(best[3])


def _translated(table: dict[str, Any], origin: str) -> tuple[dict[str, Any], tuple[str, ...]]:
    fields: dict[str, Any] = {}
    ignored = []
    for key, value in table.items():
        name = _field_of(key)
        if key in _SWITCHES and isinstance(value, int) and value in _SWITCHES[key][1]:
            name, value = _SWITCHES[key][0], _SWITCHES[key][1][bool(value)]
        if name is None:
            ignored.append(key)
        elif value is None and name != "normalization_type":
            continue
        elif name == "eps" and key.lower() == "eps" and table.keys() & set(_SYNONYMS[name]):
            ignored.append(key)
        elif _is_size(name) and key != name and name in table:
            ignored.append(key)  # such as the data's vocab_size, beside the model's d_vocab
        elif fields.setdefault(name, value) is not value and fields[name] != value:
            raise MixlensError(
                f"{origin} gives {name} as {fields[name]!r} and, in {key}, as {value!r}: keep one"
            )
    return fields, tuple(ignored)


def _checked(fields: dict[str, Any], origin: str) -> dict[str, Any]:
    checked = {}
    for name, value in fields.items():
        try:
            value = _validators()[name].validate_python(value)
        except pydantic.ValidationError as error:
            reason = error.errors()[0]["msg"].lower()
            raise MixlensError(f"{origin}: {name} can't be {value!r:.60}: {reason}") from None
        # TransformerLens writes -1 for a size that is still to be worked out.
        if value != -1 or name not in ("n_heads", "d_vocab", "d_vocab_out", "d_mlp"):
            checked[name] = value.strip() if isinstance(value, str) else value
    return checked


def _doubts(document: dict[str, Any], fields: dict[str, Any]) -> Iterator[Doubt]:
    """The keys, of any table, that aren't used and aren't known to be training keys."""
    absent = _validators().keys() - fields.keys()
    doubtful = dict(doubtful_keys(document))
    for name, value in all_keys(document):
        table, _, key = name.rpartition(".")
        if value is None or key in _DROPPED or _OF_A_BRIDGE.get(key) == value:
            continue
        meant, setting = _field_of(key), value
        if key in _SWITCHES and value in (True, False):
            if value not in _SWITCHES[key][1]:
                continue
            meant, setting = _SWITCHES[key][0], _SWITCHES[key][1][value]
        if meant is not None:
            optimisers = key == "eps" and (value == _ADAM_EPS or is_training_key(table))
            if meant in absent and not _is_size(meant) and not optimisers:
                yield Doubt(name, value, "is outside the model's table", meant, setting)
        elif near := difflib.get_close_matches(key, absent, n=1, cutoff=0.85):
            yield Doubt(name, value, f"may be a misspelt {near[0]}", near[0], value)
        elif name in doubtful:
            yield Doubt(name, value)
