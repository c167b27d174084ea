"""Repositories on the Hugging Face hub: their names, their revisions and their files."""

import fnmatch
import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.client import responses
from pathlib import Path
from typing import Any

from mixlens.errors import MixlensError, brief, first_line
from mixlens.files import read_table, write_bytes
from mixlens.models.lens import transformer_lens

SCHEME = "hf://"
WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_WEIGHT_FILES = tuple(name + end for name in WEIGHTS for end in ("", ".index.json"))
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
ADAPTER_CONFIG = "adapter_config.json"
_CONFIGS = ("config.json", ADAPTER_CONFIG)
# TransformerLens knows these by the names that they had before they moved.
_MOVED = {"distilgpt2": "distilbert/distilgpt2"} | {
    f"gpt2{size}": f"openai-community/gpt2{size}" for size in ("", "-medium", "-large", "-xl")
}
# These repositories hold a TransformerLens state dict and its config.
_LENS_AUTHORS = ("NeelNanda/", "ArthurConmy/")
_STEP = re.compile(
    r"(.*?(?<![a-z])(?:steps?|checkpoint|ckpt|iter|iteration)[-_=]?)(\d+)(k?)(?![a-z\d]|\.\d)(.*)",
    re.IGNORECASE,
)
_TOKENS = re.compile(r"(tokens?[-_=]?)[\d.]+[kmbt]?|[\d.]+[kmbt](?![a-z])", re.IGNORECASE)
_OFFLINE = "HF_HUB_OFFLINE is set, and it is not in the cache"
_REFUSALS = {
    "GatedRepoError": "it is gated: accept its terms on the hub, and set HF_TOKEN",
    "RepositoryNotFoundError": "the hub has no such repository: check the name, or set HF_TOKEN "
    "if it is private",
    "RevisionNotFoundError": "the repository has no such branch, tag or commit: check the name "
    "after the @",
}


class _Unavailable(MixlensError):
    """The hub gave no answer about a repository. `cause` is None for one who is offline by choice."""

    def __init__(self, message: str, cause: str | None = None) -> None:
        super().__init__(message)
        self.cause = cause


def has_weights(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _WEIGHT_FILES)


def _status(error: BaseException | None) -> int | None:
    """The HTTP status of a refused request that lies behind this error. Libraries wrap those."""
    while error is not None:
        if code := getattr(getattr(error, "response", None), "status_code", None):
            return int(code)
        error = error.__cause__
    return None


def failure(error: BaseException) -> str | None:
    """What the hub answered, if that caused this error."""
    code = _status(error)
    return None if code is None else f"the hub answered {code} {responses.get(code, 'Error')}"


@contextmanager
def _unless_absent() -> Iterator[None]:
    """Pass over a file that a repository lacks. A mirror says so by a plain 404."""
    try:
        yield
    except Exception as error:
        if _status(error) != 404 or type(error).__name__ in _REFUSALS:
            raise


@contextmanager
def _client() -> Iterator[Any]:
    """The hub's package without progress bars, and with its failures as our errors."""
    import huggingface_hub as hub
    from huggingface_hub import utils

    quiet: Any = utils
    bars = not quiet.are_progress_bars_disabled()
    if bars:
        quiet.disable_progress_bars()
    try:
        yield hub
    except MixlensError:
        raise
    except Exception as error:
        if refusal := _REFUSALS.get(type(error).__name__):
            raise MixlensError(refusal) from error
        if hub.constants.HF_HUB_OFFLINE:
            raise _Unavailable(_OFFLINE) from error
        cause = failure(error) or f"it can't be fetched ({first_line(error.__cause__ or error)})"
        raise _Unavailable(f"{cause}: try again later", cause) from error
    finally:
        if bars:
            quiet.enable_progress_bars()


@dataclass(frozen=True)
class Revision:
    """A branch, a tag or a commit, fixed to the `commit` that it stood for when it was opened."""

    repository: str
    name: str
    commit: str
    stale: str | None = field(default=None, compare=False)
    """Why the commit is the one that the cache last saw, and not the hub's."""

    def __str__(self) -> str:
        return f"{SCHEME}{self.repository}@{self.name}"

    def record(self) -> dict[str, str]:
        return {"repository": self.repository, "revision": self.name, "commit": self.commit}

    def cached(self, name: str) -> object:
        """The file's path, or a mark that this commit lacks it. None if the cache doesn't know."""
        with _client() as hub:
            return hub.try_to_load_from_cache(self.repository, name, revision=self.commit)

    def file(self, *names: str) -> Path | None:
        """One of these files: from the cache, or else the first that the commit has."""
        cached = {name: self.cached(name) for name in names}
        if path := next((path for path in cached.values() if isinstance(path, str)), None):
            return Path(path)
        if self._cache_only():
            return None
        with _client() as hub:
            for name in (name for name in names if cached[name] is None):
                with _unless_absent():
                    return Path(hub.hf_hub_download(self.repository, name, revision=self.commit))
        return None

    def _cache_only(self) -> str | None:
        """Why the hub isn't asked for further files, if it isn't."""
        with _client() as hub:
            if hub.constants.HF_HUB_OFFLINE:
                return _OFFLINE
        if self.stale and any(isinstance(self.cached(name), str) for name in _CONFIGS):
            return f"{self.stale}, and only a part of it is in the cache"
        return None

    def model_folder(self) -> Path:
        """The cache's folder for this commit, with its config, its weights and any adapter."""
        adapter = self.file(ADAPTER_CONFIG) and self.required(*ADAPTER_WEIGHTS)
        if adapter and not (self.file("config.json") and self.file(*_WEIGHT_FILES)):
            return adapter.parent
        self.required("config.json")
        if (weights := self.required(*_WEIGHT_FILES)).suffix == ".json":
            for shard in sorted(set(read_table(weights).get("weight_map", {}).values())):
                self.required(shard)
        return weights.parent

    def required(self, *names: str) -> Path:
        if (path := self.file(*names)) is None:
            raise MixlensError(self._cache_only() or f"it has no {names[0]}")
        return path

    def whole_folder(self) -> Path:
        """The cache's folder for this commit, with every file."""
        with _client() as hub:
            return Path(hub.snapshot_download(self.repository, revision=self.commit))


def is_hub_name(name: object) -> bool:
    return isinstance(name, str) and name.startswith(SCHEME)


def is_pattern(name: str) -> bool:
    """Whether this names several revisions, as hf://OWNER/NAME@step* does."""
    return is_hub_name(name) and bool(re.search(r"@.*[*?\[]", name))


def split_name(name: object) -> tuple[str, str | None]:
    """A pretrained name's repository and revision. A mistyped path is never looked up on the hub."""
    if isinstance(name, str) and is_hub_name(name):
        match = re.fullmatch(r"((?:\w[\w.-]*/)?\w[\w.-]*)(?:@(\S+))?", name.removeprefix(SCHEME))
        if match is None or ".." in name:
            raise MixlensError(f"{name} is neither {SCHEME}OWNER/NAME nor that with @REVISION")
        return match[1], match[2]
    if isinstance(name, str) and name in (*_MOVED, *_MOVED.values()):
        return _MOVED.get(name, name), None
    if not isinstance(name, str) or os.path.isabs(name) or name.count("/") > 1:
        raise MixlensError(f"{name} doesn't exist")
    official = _lens_names().get(name.lower())
    if official is None:
        raise MixlensError(
            f"{name} doesn't exist, and is no pretrained model that TransformerLens knows: "
            f"check the path, or write {SCHEME}OWNER/NAME"
        )
    return str(_MOVED.get(official, official)), None


def _lens_names() -> dict[str, str]:
    """The repository for each name that TransformerLens knows, in lower case."""
    with transformer_lens():
        from transformer_lens.supported_models import MODEL_ALIASES, OFFICIAL_MODEL_NAMES
    return {
        alias.lower(): name
        for name in OFFICIAL_MODEL_NAMES
        for alias in (*MODEL_ALIASES.get(name, ()), name)
    }


def resolve(repository: str, revision: str | None) -> Revision:
    """Find the commit of a revision: on the hub, or else as it was when it was last seen."""
    name = revision or "main"
    if re.fullmatch(r"[0-9a-f]{40}", name):
        return Revision(repository, name, name)
    try:
        with _client() as hub:
            for file in _CONFIGS:
                with _unless_absent():
                    # Ask first, since a download hides a failure if it has an old copy.
                    hub.get_hf_file_metadata(hub.hf_hub_url(repository, file, revision=name))
                    break
            else:
                raise MixlensError("the hub has no config.json for it, so it is no model")
            path = hub.hf_hub_download(repository, file, revision=name)
    except _Unavailable as error:
        if commit := (_last_listing(repository) | _cached_revisions(repository)).get(name):
            return Revision(repository, name, commit, error.cause)
        raise
    return Revision(repository, name, Path(path).parent.name)


def main_branch(revision: Revision) -> Revision | None:
    """None if it holds no model, or if only the cache is used and that has never seen it."""
    try:
        return resolve(revision.repository, None)
    except MixlensError as error:
        if isinstance(error, _Unavailable) and error.cause and not revision.stale:
            raise
        return None


def stale_notes(sources: Iterable[object]) -> tuple[str, ...]:
    """A warning for each repository whose revisions the hub didn't confirm."""
    stale = {r.repository: r.stale for r in sources if isinstance(r, Revision) and r.stale}
    return tuple(
        f"the revisions of {repository} are those last seen, and may be out of date, since {cause}: "
        "try again later, or set HF_HUB_OFFLINE=1 to work from the cache"
        for repository, cause in stale.items()
    )


def lens_files(revision: Revision) -> tuple[Path, Path] | None:
    """The weights and the config, where the repository is in TransformerLens's own format."""
    if not revision.repository.startswith(_LENS_AUTHORS):
        return None
    config = revision.required("config.json")
    if final := sorted(config.parent.rglob("*final.pth")):
        return final[0], config
    with _client() as hub:
        files = hub.list_repo_files(revision.repository, revision=revision.commit)
    if not (names := [name for name in files if name.endswith("final.pth")]):
        raise MixlensError("it has no final.pth: download the file you want, and open that")
    return revision.required(names[0]), config


def own_folder(repository: str) -> Path:
    """Where mixlens keeps the list of a repository's revisions, and its cached results."""
    with _client() as hub:
        return Path(hub.constants.HF_ASSETS_CACHE, "mixlens", repository)


def _last_listing(repository: str) -> dict[str, str]:
    with suppress(MixlensError):
        return dict(read_table(own_folder(repository) / "revisions.json"))
    return {}


def _cached_revisions(repository: str) -> dict[str, str]:
    """The commit of each branch and tag that any program has downloaded."""
    with _client() as hub:
        folder = Path(hub.constants.HF_HUB_CACHE, f"models/{repository}".replace("/", "--"), "refs")
    return {
        file.name: file.read_text(encoding="utf-8")
        for file in folder.glob("[!.]*")
        if file.is_file()
    }


def _listing(repository: str) -> dict[str, Revision]:
    """Each branch and tag: from the hub, or else as they were last seen."""
    stale = None
    try:
        with _client() as hub:
            refs = hub.list_repo_refs(repository)
    except _Unavailable as error:
        commits, stale = _last_listing(repository), error.cause
        if not commits:
            commits = _cached_revisions(repository)
            stale = stale or "they were never listed, and only some may be in the cache"
        if not commits:
            raise
    else:
        commits = {ref.name: ref.target_commit for ref in (*refs.tags, *refs.branches)}
        with suppress(MixlensError):
            write_bytes(own_folder(repository) / "revisions.json", json.dumps(commits).encode())
    return {name: Revision(repository, name, commit, stale) for name, commit in commits.items()}


def step_in(revision: str) -> tuple[str, int] | None:
    """The pattern of a revision's name, such as stage1-step*-tokens*, and its step."""
    if (match := _STEP.fullmatch(revision)) is None:
        return None
    ending = _TOKENS.sub(lambda tokens: f"{tokens[1] or ''}*", match[4])
    return f"{match[1]}*{ending}", int(match[2]) * (1000 if match[3] else 1)


def step_revisions(repository: str, wanted: str | None) -> tuple[dict[int, Revision], list[str]]:
    """The revisions by step, and the names of those without a step of their own.

    Steps may restart in each stage of training, so names of two patterns never form one series.
    """
    revisions = _listing(repository)
    matching = [name for name in sorted(revisions) if fnmatch.fnmatchcase(name, wanted or "*")]
    stages = _stages(matching)
    if not stages:
        if wanted is None:
            return {}, []
        held = _described(_stages(list(revisions))) or f"its revisions {brief(sorted(revisions))}"
        raise MixlensError(f"no branch or tag with a step in its name matches: it has {held}")
    longest = max(stages, key=lambda pattern: len(stages[pattern]))
    if len(stages) > 1 and wanted not in stages:
        raise MixlensError(
            f"it holds several series, {_described(stages)}: name one after an @, as in "
            f"{SCHEME}{repository}@{longest}"
        )
    steps = stages[wanted if wanted in stages else longest]
    counts = Counter(steps.values())
    repeated = [name for name, step in steps.items() if counts[step] > 1]
    if len(repeated) == len(steps):
        raise MixlensError(
            f"it has only {brief(repeated)}, which share a step: give a mapping from step to revision"
        )
    unnumbered = [name for name in matching if name != "main" and not step_in(name)]
    kept = {step: revisions[name] for name, step in steps.items() if counts[step] == 1}
    return kept, repeated + unnumbered


def _stages(names: Sequence[str]) -> dict[str, dict[str, int]]:
    """For each pattern, the step of each name."""
    stages: dict[str, dict[str, int]] = defaultdict(dict)
    for name in names:
        if numbered := step_in(name):
            stages[numbered[0]][name] = numbered[1]
    return dict(stages)


def _described(stages: dict[str, dict[str, int]]) -> str:
    return brief(f"{pattern} ({len(steps)} revisions)" for pattern, steps in stages.items())
