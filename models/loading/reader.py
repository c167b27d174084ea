"""From a path or a name to the model that was saved, or a refusal that says what is missing."""

import copy
import json
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from mixlens.errors import MixlensError, MixlensWarning, brief, first_line, joined
from mixlens.files import PathLike
from mixlens.models.during import Intervention
from mixlens.models.lens import lens_model, version
from mixlens.models.loading import hub, huggingface, markov_runs
from mixlens.models.loading.architecture import UNKNOWN, Built, build
from mixlens.models.loading.configs import (
    Config,
    config_beside,
    given_config,
    is_complete,
    other_configs,
    parse_config,
)
from mixlens.models.loading.contents import Contents, Tensors, unpack
from mixlens.models.loading.hub import Revision
from mixlens.models.loading.layouts import Converted, KeysError, second_names, to_lens
from mixlens.models.loading.origin import Origin, origin_of, remember
from mixlens.models.loading.steps import weight_files
from mixlens.models.loading.stored import USE_A_LOADER, read_stored
from mixlens.tasks.task import Task


def require_settled(file: Path, config: Config, given: Config, built: Built) -> None:
    """`config` is all that was read. The printed one takes the place of the `given` one."""
    normed = built.model.cfg.normalization_type is not None
    doubts = [doubt for doubt in config.doubts if normed or doubt.field != "eps"]
    if not doubts and not built.guessed:
        return
    settled = given.fields | dict.fromkeys(given.nulls()) | built.guessed
    settled |= {doubt.field or doubt.name: doubt.likely for doubt in doubts}

    causes = [f"its config's {d.name} = {d.value!r:.40} {d.reason}" for d in doubts if d.field]
    if unshown := [name for name in built.guessed if all(d.field != name for d in doubts)]:
        causes.append(f"neither its weights nor a config show {joined(unshown)}")
    advice = []
    if causes:
        fill = f"Fill in each {UNKNOWN}, and check" if UNKNOWN in settled.values() else "Check"
        advice.append(f"{fill} each value against the code that trained it")
    if unknown := [f"{d.name} = {d.value!r:.40}" for d in doubts if not d.field]:
        causes.append(f"its config has {joined(unknown)}, which may change the forward pass")
        advice.append(f"Set a key to null only if it has no effect. Otherwise, {USE_A_LOADER}")
    if not config.fields and (nearby := other_configs(file)):
        advice.append(f"If its config is {joined(nearby[:3], 'or')}, give that file")
    raise MixlensError(
        f"{', and '.join(causes)}: settle that with config='{json.dumps(settled)}' (--config). "
        f"{'. '.join(advice)}"
    )


Loader = Callable[[Path], Any]


@dataclass(frozen=True)
class Entry:
    """One of the state dicts in a file that holds several."""

    path: Path
    step: int


@dataclass(frozen=True)
class Loaded:
    """A model, and how it was read. `notes` are warnings, and `left_out` is for `inspect`."""

    model: Any
    layout: str
    config: Config = field(default_factory=Config)
    notes: tuple[str, ...] = ()
    file: Path | None = None
    trained_on: Mapping[str, str] | None = None
    active: tuple[Intervention, ...] = ()
    released: tuple[Intervention, ...] = ()
    revision: Revision | None = None
    n_parameters: int | None = None
    left_out: tuple[str, ...] = ()

    def warnings(self) -> list[str]:
        """For someone who is handed the model itself."""
        return [*self.notes] + [
            f"this checkpoint was trained with {each.label()}, which analyses and interventions "
            "switch on, but calling the model itself does not: for the weights alone, load it from "
            "its series' bare()"
            for each in self.active
        ]

    def model_with_origin(self) -> Any:
        if self.notes or self.trained_on or self.active or self.released or self.revision:
            own = origin_of(self.model)  # a user's loader may have called `load_checkpoint`
            notes, task = self.notes or own.notes, self.trained_on or own.task
            revision = self.revision.record() if self.revision else own.revision
            origin = Origin(notes, task, self.active, self.released, own.grafts, revision)
            remember(self.model, origin)
        return self.model


@contextmanager
def naming(source: object) -> Iterator[None]:
    try:
        yield
    except MixlensError as error:
        raise MixlensError(f"{source}: {error}") from error.__cause__


class Reader:
    """Reads checkpoints with one set of options, and warns of each thing once.

    A `quiet` reader doesn't warn, since its caller shows the notes. An `inspecting` one also opens
    runs whose files don't belong together, so that their problems can be listed.
    """

    def __init__(
        self,
        config: Any = None,
        loader: Loader | None = None,
        *,
        trust: bool = False,
        quiet: bool = False,
        inspecting: bool = False,
    ) -> None:
        if loader is not None and not callable(loader):
            raise MixlensError(f"loader must be a function from a path to a model, not {loader!r}")
        self.config = None if config is None else given_config(config, trust=trust)
        self.loader, self.trust = loader, trust
        self.quiet, self.inspecting = quiet, inspecting
        self._warned: set[str] = set()
        self._history: dict[tuple[Path, int, int], Contents] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_history": {}}

    def for_run(self, config: Path | None) -> "Reader":
        """A reader for one run of a sweep, which doesn't repeat the warnings of the others."""
        reader = copy.copy(self)
        if self.config is None and config is not None:
            reader.config = given_config(config, trust=self.trust)
        return reader

    def pretrained_key(self) -> tuple[object, ...]:
        """Besides its commit, what decides how a model from the hub runs and what is said of it."""
        return self.config and self.config.document, version("transformers")

    def warn(self, notes: Iterable[str]) -> None:
        for note in notes:
            if note not in self._warned and not self.quiet:
                warnings.warn(note, MixlensWarning, stacklevel=callers_level())
                self._warned.add(note)

    def open(self, source: PathLike | Entry | Revision) -> Loaded:
        if isinstance(source, Revision):
            with naming(source):
                if self.loader is None:
                    return self._pretrained(source)
                return replace(self.open(source.whole_folder()), revision=source)
        if isinstance(source, Entry):
            return self._from_file(source.path, source.step)
        if not isinstance(source, str | os.PathLike):
            raise MixlensError(f"expected a path or a pretrained name, not {source!r:.60}")
        path = Path(source).expanduser()
        if self.loader is not None:
            try:
                return Loaded(self.loader(path), "a loader")
            except Exception as error:
                cause = f"{type(error).__name__}: {first_line(error)}"
                raise MixlensError(f"the loader failed on {path} with {cause}") from error
        if not os.path.exists(path):
            return self._named(source)
        if folder := huggingface.folder_of(path):
            with naming(folder):
                return self._pretrained(folder)
        return self._from_file(_only_file(path) if path.is_dir() else path)

    def open_to_train(self, path: PathLike) -> Loaded:
        """As `open`, but a Hugging Face folder is read as the state dict of GPT-2 that it holds."""
        folder = huggingface.folder_of(Path(path).expanduser())
        return self._from_file(_only_file(folder)) if folder else self.open(path)

    def contents(self, path: Path) -> Contents:
        """What the file holds. One with many steps is unpickled once, until it is rewritten."""
        status = path.stat() if os.path.exists(path) else None
        version = (path, status.st_size, status.st_mtime_ns) if status else (path, 0, 0)
        if version in self._history:
            return self._history[version]
        stored = read_stored(path, trust=self.trust)
        with naming(path):
            contents = unpack(stored)
        if contents.history:
            self._history = {version: contents}
        return contents

    def holds_model(self, path: Path) -> bool:
        try:
            return path.is_dir() or bool(self.contents(path))
        except MixlensError:
            return False

    def task_of(self, path: Path) -> Task | None:
        """The task that the config of a checkpoint describes, if it does."""
        config = self.config
        try:
            if config is None or not markov_runs.is_run_config(config.document):
                config = config_beside(path, trust=self.trust)
        except MixlensError:
            return None  # Loading reports it, if that config is needed at all.
        if not markov_runs.is_run_config(config.document):
            return None
        return markov_runs.trained_task(config.document, config.origin)

    def _named(self, name: PathLike) -> Loaded:
        repository, wanted = hub.split_name(name)
        with naming(name):
            if hub.is_pattern(str(name)):
                raise MixlensError("this names several revisions: give it to open_series")
            revision = hub.resolve(repository, wanted)
            files = hub.lens_files(revision)
            loaded = self._pretrained(revision) if files is None else self._lens_model(*files)
        return replace(loaded, notes=loaded.notes + hub.stale_notes([revision]), revision=revision)

    def _lens_model(self, weights: Path, config: Path) -> Loaded:
        """One of TransformerLens's own models. It too ignores the other keys of their configs."""
        own, reader = replace(given_config(config, trust=self.trust), doubts=()), copy.copy(self)
        reader.config = own if self.config is None else self.config.over(own)
        loaded = reader.open(weights)
        if tokenizer := own.document.get("tokenizer_name"):
            model = lens_model(loaded.model)
            notes = huggingface.add_lens_tokenizer(model, tokenizer)
            return replace(loaded, model=model, notes=notes)
        return loaded

    def _pretrained(self, source: Revision | Path) -> Loaded:
        given = {} if self.config is None else self.config.document
        read = huggingface.load_pretrained(source, given, trust=self.trust)
        return Loaded(
            read.model,
            "Hugging Face",
            Config("its own config.json"),
            read.notes,
            revision=source if isinstance(source, Revision) else None,
            n_parameters=read.n_parameters,
        )

    def _from_file(self, path: Path, step: int | None = None) -> Loaded:
        contents = self.contents(path)
        if step is not None and step not in contents.history:
            raise MixlensError(f"{path} no longer holds step {step}: open the series again")
        config = self._config_of(path, contents)
        with naming(path if step is None else f"{path}, step {step}"):
            tensors = _only_weights(contents) if step is None else contents.history[step]
            converted, built, copies = _built(tensors, config.fields)
            require_settled(path, config, self.config or Config(), built)
        digest = contents.task_digest
        return Loaded(
            built.model,
            converted.layout,
            config,
            file=path,
            trained_on={"name": "the task in its file", "digest": digest} if digest else None,
            active=contents.active,
            n_parameters=converted.n_parameters,
            left_out=(*contents.left_out, *copies),
        )

    def _config_of(self, path: Path, contents: Contents) -> Config:
        """The given fields over the config in the file, or else over the one beside it."""
        parsed = (parse_config(stored, f"the config in {path.name}") for stored in contents.configs)
        own, given = next((config for config in parsed if config.fields), None), self.config
        if own is None and given is not None and is_complete(given.fields):
            return given
        own = own or config_beside(path, trust=self.trust)
        if given is None or not own.fields:
            return given or own
        return given.over(own)


def _only_weights(contents: Contents) -> Tensors:
    """The model of a file: the one that stands apart from its steps, or else the last step."""
    if contents.weights is None and contents.numbered_by_place and len(contents.history) > 1:
        raise MixlensError(
            f"it holds {len(contents.history)} state dicts, and no steps that tell which is the "
            "last: choose one with open_series(path).load(index)"
        )
    return contents.weights or contents.history[max(contents.history)]


def _built(tensors: Tensors, fields: Mapping[str, Any]) -> tuple[Converted, Built, list[str]]:
    """The model, and the second name of any tensor that is stored under two."""
    copies: list[str] = []
    while True:
        try:
            converted = to_lens(tensors, fields)
            return converted, build(converted, fields), copies
        except KeysError as error:
            if not (spare := second_names(tensors, error.unexpected)):
                raise
            tensors = {key: value for key, value in tensors.items() if key not in spare}
            copies += [f"{key}, which is {twin}" for key, twin in spare.items()]


def _only_file(folder: Path) -> Path:
    files = weight_files(folder)
    final = [file for file in files if "final" in file.stem.lower()]
    if len(final or files) != 1:
        held = f"holds {brief(file.name for file in files)}" if files else "holds no checkpoint"
        raise MixlensError(f"{folder} {held}: name one file, or give open_series a series' folder")
    return (final or files)[0]


def callers_level() -> int:
    """The `stacklevel` of the first frame outside mixlens and its decorators."""
    frame: Any = sys._getframe(1)
    level = 1
    inside = ("mixlens.", "torch.utils._contextlib")
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(inside):
        frame, level = frame.f_back, level + 1
    return level


def load_checkpoint(path: PathLike, config: Any = None, *, trust: bool = False) -> Any:
    """One model, on the CPU and in eval mode, with its weights neither folded nor centred.

    Half precision is widened to float32. Nothing is guessed: if the activation isn't known, or a
    key of the config may change the forward pass, the error prints the `config` that settles it.

    Args:
        path: a TransformerLens or nanoGPT checkpoint, a Hugging Face folder, or a pretrained name
            such as "gpt2", "hf://OWNER/NAME" or "hf://OWNER/NAME@REVISION".
        config: a JSON, YAML, TOML or pickle file, a dict or its JSON, or a config of
            TransformerLens. By default the one in the checkpoint, else the one beside it.
            Sizes are read from the tensors. A few fields alone correct that config, and a key that
            is null says that the same key there has no effect.
        trust: also open pickles that can run code. Only for files whose author you trust.

    Returns:
        A `HookedTransformer`, or on TransformerLens 4 a bridge. A Hugging Face model comes as
        `transformers` gives it, and its output has `.logits`. A pretrained model has its
        `tokenizer`, and reads the tokens that this gives.

    Example:
        >>> run = ml.train(ml.MarkovMixture(length=16), "run", steps=10)
        >>> ml.load_checkpoint("run/step_000010.safetensors").cfg.n_layers
        2
    """
    reader = Reader(config, trust=trust)
    loaded = reader.open(path)
    reader.warn(loaded.warnings())
    return replace(loaded, model=lens_model(loaded.model)).model_with_origin()
