"""Which files of a folder are the steps of a run, going by their names."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from decimal import Decimal
from pathlib import Path

from mixlens.errors import MixlensError, brief
from mixlens.models.loading.huggingface import is_model_folder
from mixlens.models.loading.stored import WEIGHT_SUFFIXES

_NUMBER = re.compile(r"(\d+(?:\.\d+)?(?:e[-+]?\d\d?(?![\da-z]))?)([kmb](?![a-z]))?")
_SCALES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9}
_STEP_LABELS = (r"steps?", r"iter(ation)?s?|it", r"tokens?", r"epochs?|ep", r"ckpt|checkpoint")
_RUN_LABELS = r"seed|layer|head|rank|fold|shard|run|trial|v|version|n|lr|wd"
_SHARD = re.compile(r"\d-of-\d")
_NOT_MODELS = re.compile(
    r"(?<![a-z])(opt|optim[a-z]*|adamw?|probes?|sched[a-z]*|rng|scaler|sae|args|config|cfg|labels)"
    r"(?![a-z])|^tokens\."
)
_NOT_STEPS = re.compile(r"(?<![a-z])(final|best|last|latest|ema)(?![a-z])")
_CHOOSE = "move each run to its own folder, or give open_series a list of one run's files"
_RERUN = re.compile(r"(.*)-v\d+(\.ckpt)")
_CONTAINERS = re.compile(r"(model_|saved_)?(checkpoints?|ckpts?|models|weights|saves|snapshots)")


def _children(folder: Path) -> list[Path]:
    try:
        return sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    except OSError as error:
        raise MixlensError(f"can't read {folder}: {error.strerror or error}") from error


def _is_weights(path: Path) -> bool:
    return path.suffix.lower() in WEIGHT_SUFFIXES and not path.is_dir()


def weight_files(folder: Path) -> list[Path]:
    """The files directly in `folder` that may be a model."""
    files = filter(_is_weights, _children(folder))
    return [file for file in files if not _NOT_MODELS.search(file.name.lower())]


def _candidates(folder: Path, anything: bool, depth: int = 2) -> Iterator[Path]:
    for path in _children(folder):
        numbered = bool(_NUMBER.search(path.name))
        if not path.is_dir():
            if _is_weights(path) or anything:
                yield path
        elif is_model_folder(path) or (anything and numbered):
            yield path
        elif depth and (numbered or _CONTAINERS.fullmatch(path.name.lower())):
            yield from _candidates(path, anything, depth - 1)


def _stem(name: str) -> str:
    """The name without the suffixes of weights, which may differ within a series."""
    return re.sub(f"({'|'.join(map(re.escape, WEIGHT_SUFFIXES))})+$", "", name.lower())


def steps_in_names(names: Sequence[str]) -> list[int] | None:
    """The step in each of some names of one pattern, or None where they hold none."""
    stems = [_stem(name) for name in names]
    if len({_NUMBER.sub("#", stem) for stem in stems}) > 1 or _SHARD.search(stems[0]):
        return None
    # By rank: the labels in their order, then numbers without a label.
    candidates: list[tuple[int, list[int]]] = []
    bare, runs_differ = len(_STEP_LABELS), False
    for matches in zip(*map(_NUMBER.finditer, stems), strict=True):
        values = [Decimal(match[1]) * _SCALES[match[2] or ""] for match in matches]
        before, after = stems[0][: matches[0].start()], stems[0][matches[0].end() :]
        word, changes = re.split(r"[^a-z]", before.rstrip("_-=. "))[-1], len(set(values)) > 1
        if re.fullmatch(_RUN_LABELS, word):
            runs_differ |= changes
        elif word not in ("loss", "acc") and all(v < 2**63 and v % 1 == 0 for v in values):
            ranks = (rank for rank, label in enumerate(_STEP_LABELS) if re.fullmatch(label, word))
            rank = next(ranks, bare)
            # A number that never changes is a step only where it stands alone: not gpt2's 2.
            if rank < bare or changes or not (before[-1:].isalpha() or after[:1].isalpha()):
                candidates.append((rank, [int(value) for value in values]))
    if not candidates:
        return None
    changing = [(rank, steps) for rank, steps in candidates if len(set(steps)) > 1]
    _, best = min(reversed(changing or candidates), key=lambda pair: pair[0])
    for rank, numbers in changing:
        # In one run, a counter such as the epoch never falls while the step rises.
        in_order = [number for _, number in sorted(zip(best, numbers, strict=True))]
        if in_order != sorted(numbers) or (rank == bare and numbers != best):
            runs_differ = True
    if runs_differ:
        raise MixlensError(
            f"several numbers change in {brief(names, 3)}, so these may be several runs: name "
            "one run's folder, or give a mapping from step to file"
        )
    return best


def scan(
    folder: Path, holds_model: Callable[[Path], bool] | None
) -> tuple[dict[int, Path], list[str]]:
    """The checkpoints by step, and the names of the other files that may be models.

    `holds_model` reads a file, and is asked only where names can't decide. Without it, as with a
    user's loader, files of any kind may be steps.
    """
    for anything in (False, True) if holds_model is None else (False,):
        names = {p.relative_to(folder).as_posix(): p for p in _candidates(folder, anything)}
        patterns = defaultdict(list)
        for name in names:
            patterns[_NUMBER.sub("#", _stem(name))].append(name)
        groups = [group for group in patterns.values() if _is_numbered(group)]
        plain = [group for group in groups if not _NOT_STEPS.search(group[0].lower())]
        groups = plain or [group for group in groups if len(group) > 1]
        likely = [group for group in groups if not _NOT_MODELS.search(group[0].lower())]
        if holds_model is not None and len(likely) != 1:
            read = [g for g in likely or groups if any(holds_model(names[n]) for n in g[-3:])]
            likely = read or likely
        if likely:
            _refuse_reruns(folder, names)
            chosen = _by_step(folder, likely)
            used = {_stem(name) for name in chosen.values()}
            no_models = {name for group in groups if group not in likely for name in group}
            left_out = [
                name
                for name in sorted(names.keys() - no_models)
                if _stem(name) not in used and not _NOT_MODELS.search(name.lower())
            ]
            return {step: names[name] for step, name in chosen.items()}, left_out
    return {}, list(names)


def _refuse_reruns(folder: Path, names: Collection[str]) -> None:
    """Lightning adds -v1 only to names that are taken, so the other files may be of either run."""
    for match in filter(None, map(_RERUN.fullmatch, names)):
        if (first := match[1] + match[2]) in names:
            raise MixlensError(
                f"{folder} holds several runs, as {first} and {match[0]} show: {_CHOOSE}"
            )


def _is_numbered(names: Sequence[str]) -> bool:
    try:
        return steps_in_names(names) is not None
    except MixlensError:
        return True


def _by_step(folder: Path, groups: list[list[str]]) -> dict[int, str]:
    names, *others = sorted(groups, key=len, reverse=True)
    steps = steps_in_names(names) or []
    for other in others:
        if len(other) > 1 or len(names) == 1 or set(steps) & set(steps_in_names(other) or ()):
            raise MixlensError(
                f"{folder} holds two series, {names[0]} and {other[0]}, which may be two runs: "
                f"{_CHOOSE}"
            )
    chosen: dict[int, str] = {}
    pairs = zip(steps, names, strict=True)
    # Of one step in two formats, the safetensors file comes first and is kept.
    for step, name in sorted(pairs, key=lambda pair: (pair[0], "safetensors" not in pair[1])):
        if _stem(first := chosen.setdefault(step, name)) != _stem(name):
            raise MixlensError(f"in {folder}, {first} and {name} are both step {step}: {_CHOOSE}")
    return chosen
