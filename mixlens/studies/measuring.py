"""An analysis with its options chosen: checking it before training, and running it afterwards."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import xarray as xr

from mixlens.catalogue.entry import Entry
from mixlens.catalogue.options import options_model
from mixlens.errors import MixlensError
from mixlens.interp.cache import Cache
from mixlens.interp.computing import adjusted, current, on_device
from mixlens.interp.declaring import collecting
from mixlens.interp.lengths import Limit, shortened
from mixlens.interp.lift import UntrainedRun
from mixlens.interp.scoring import as_lengths, prompts_of
from mixlens.models.config import ModelConfig, resolve
from mixlens.models.series import Series
from mixlens.models.sweep import Point, Sweep
from mixlens.signatures import parameters
from mixlens.tasks.task import Predictor, Task, require_sample_size
from mixlens.tasks.task_files import imported

_CHECKED_SEQUENCES = 16
_NAMING_PARTS = ("parts", "knockouts", "heads", "through")
_SAMPLING_OPTIONS = ("completion", "n_sequences", "seed")
STEP, LAST = "step", "last"


@dataclass(frozen=True)
class Measurement:
    """An entry of the catalogue, and a value for each of its options.

    Attributes:
        optional: whether a study goes on without it, if it doesn't suit the task.
        only: the values of a study's axes, and of `step`, to which the analysis is limited.
    """

    entry: Entry
    options: Mapping[str, Any]
    optional: bool = False
    only: Mapping[str, list[Any]] = field(default_factory=dict)

    @classmethod
    def parse(cls, entry: Entry, values: Any, table: str | None = None) -> "Measurement":
        """Check `values`, and add the defaults. Errors name `table.key`, or the key alone."""
        settings = options_model(entry)
        checked = settings(**values) if table is None else settings.parse(values, table)
        return cls(entry, checked.model_dump())

    def fitted(self, limits: Iterable[Limit]) -> "Measurement":
        """With a default length chosen now, as one that fits all these tasks and models."""
        if self.entry.default_length is None or self.options["length"] is not None:
            return self
        sampling = {k: v for k, v in self.options.items() if k in _SAMPLING_OPTIONS}
        length = shortened(self.entry.default_length(), limits, **sampling)
        return replace(self, options={**self.options, "length": length})

    def in_study(self) -> "Measurement":
        """With the options that a study changes in order to draw more."""
        changes = self.entry.in_study(self.options) if self.entry.in_study else {}
        return replace(self, options={**self.options, **changes})

    def covers(self, point: Point) -> bool:
        """Whether the run at this point of a sweep is analysed."""
        return all(value in self.only.get(axis, [value]) for axis, value in point.items())

    def count(self, available: int) -> int:
        """How many checkpoints of a run are analysed, at most."""
        chosen = len(self.only.get(STEP, ())) or available
        return min(available, chosen, self.options["checkpoints"] or available)

    def with_sequences(self, most: int) -> "Measurement":
        if (self.options.get("n_sequences") or 0) <= most:
            return self
        return replace(self, options={**self.options, "n_sequences": most})

    @property
    def is_ours(self) -> bool:
        return self.entry.function.__module__.startswith("mixlens.")

    @property
    def is_cacheable(self) -> bool:
        """A cached result is keyed by its options and by our own code, and knows of nothing else."""
        return self.is_ours and not self.options.get("extra")

    def run(self, source: Any, **inputs: Any) -> xr.Dataset:
        """Analyse a model, a series or a sweep. `inputs` are what was read from a user's files."""
        if STEP in self.only and isinstance(source, Series):
            source = source.at(source.steps[-1] if s == LAST else s for s in self.only[STEP])
        if not isinstance(source, Series | Sweep):
            source = on_device(source, current.get().device)
        elif (count := self.options["checkpoints"]) is not None:
            source = source.thinned(count)
        function = self.entry.function  # as catalogue/analyses.py names it
        stated = self._options_for(self.entry.stating()) if self.entry.stating else {}
        key = function.__module__, function.__name__, self._options_for(function) | stated
        cache = Cache(*key) if self.is_cacheable and not inputs else None
        with adjusted(cache=cache), collecting():  # commands and studies show the warnings
            result = function(model=source, **self._arguments() | inputs)
        if self.entry.reading:
            reading = self.entry.reading()
            return reading(result, **self._options_for(reading))
        return result

    def check(self, task: Task, model: ModelConfig) -> None:
        """Raise, before any training, what `run` would raise after it."""
        options, shape = self.options, resolve(model, task)
        require_sample_size(options.get("n_sequences") or 1, task.length, 16 * task.d_vocab_out)
        if self.is_ours:
            try:
                self.with_sequences(_CHECKED_SEQUENCES)._prepare(task)
            except MixlensError:  # perhaps only because so few sequences miss a late position
                self._prepare(task)
        for name in _NAMING_PARTS:
            if options.get(name):
                self.entry.read_parts()(options[name], shape)
        if isinstance(options.get("circuit"), str):
            from mixlens.interp.circuits.circuit import elements_of

            list(elements_of(options["circuit"], shape))
        if options.get("length") and self.entry.length_is_of_prompts:
            length = max(as_lengths(options["length"])) + options.get("completion", 0)
            needed = prompts_of(task, _CHECKED_SEQUENCES, length, 0).tokens.shape[1]
            if needed > (shape.n_ctx or 0):
                raise MixlensError(
                    f"a prompt has {needed} tokens, but model.n_ctx is {shape.n_ctx}: raise that"
                )

    def _prepare(self, task: Task) -> None:
        """Do all of the analysis that needs no model, such as sampling and choosing positions."""
        with collecting():
            self.entry.function(model=UntrainedRun(task), **self._arguments())

    def _options_for(self, function: Callable[..., object]) -> dict[str, Any]:
        taken = parameters(function)
        return {name: value for name, value in self.options.items() if name in taken}

    def _arguments(self) -> dict[str, Any]:
        arguments = self._options_for(self.entry.function)
        if self.entry.stating:
            stating = self.entry.stating()
            arguments |= stating(**self._options_for(stating))
        if self.options.get("extra"):
            arguments["mechanisms"] = self._with_extra
        return arguments

    def _with_extra(self, task: Task) -> dict[str, Predictor]:
        from mixlens.interp.analyses.mechanisms import named_mechanisms

        own = {name: imported(path)(task) for name, path in self.options["extra"].items()}
        return named_mechanisms(task, self.options["mechanisms"]) | own
