"""The table `[task]`: the arguments of each kind of task."""

import inspect
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import ConfigDict, Field

from mixlens.errors import MixlensError, first_line, require_choice, suggest
from mixlens.models.config import Count, Positive
from mixlens.settings import Settings
from mixlens.studies.imports import imported
from mixlens.tasks.coins import CoinMixture
from mixlens.tasks.conformance import check_task
from mixlens.tasks.dyck.brackets import BRACKETS
from mixlens.tasks.dyck.mixture import DyckMixture
from mixlens.tasks.dyck.rules import Noise
from mixlens.tasks.hidden_markov import HiddenMarkovMixture
from mixlens.tasks.markov.mixture import MarkovMixture
from mixlens.tasks.task import Task, require_task

Token = Annotated[int, Field(ge=0)]
ArrayOrFile = list[Any] | str | None


class TaskSpec(Settings):
    """The arguments of one kind of task."""

    default_analyses: ClassVar[tuple[str, ...]] = ("decomposition", "context")
    array_fields: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def field_names(cls, table: Mapping[str, Any]) -> list[str]:
        return list(cls.model_fields)

    def build(self) -> Task:
        raise NotImplementedError

    def written(self) -> dict[str, Any]:
        """The table that gives this task again."""
        return self.model_dump(exclude_none=True)


class MarkovSpec(TaskSpec):
    array_fields = ("matrices", "prior", "initial", "ood")

    kind: Literal["markov"] = "markov"
    n_chains: Count = 64
    n_states: Annotated[int, Field(ge=2)] = 4
    length: Annotated[int, Field(ge=2)] = 96
    seed: Annotated[int, Field(ge=0)] = 0
    alpha: Positive = 1.0
    transition_tokens: bool = False
    matrices: ArrayOrFile = None
    prior: ArrayOrFile = None
    initial: ArrayOrFile = None
    ood: ArrayOrFile = None
    token_ids: list[Token] | None = None
    bos: Token | None = None

    _DRAWN: ClassVar[set[str]] = {"n_chains", "n_states", "seed"}

    def build(self) -> Task:
        if self.matrices is None:
            return MarkovMixture(**self.model_dump(exclude={"kind", "matrices"}))
        task = MarkovMixture.from_matrices(**self.model_dump(exclude={"kind", *self._DRAWN}))
        for key in sorted(self.model_fields_set & {"n_chains", "n_states"}):
            if getattr(self, key) != getattr(task, key):
                raise MixlensError(
                    f"{key} is {getattr(self, key)}, but the matrices have {getattr(task, key)}: "
                    "leave it out"
                )
        return task

    def written(self) -> dict[str, Any]:
        unused = set() if self.matrices is None else self._DRAWN
        return self.model_dump(exclude_none=True, exclude=unused)


class CoinSpec(TaskSpec):
    default_analyses = ("response", "span", "markov_test")
    array_fields = ("prior",)

    kind: Literal["coins"] = "coins"
    biases: list[float] = [0.1, 0.6]  # noqa: RUF012
    prior: ArrayOrFile = None
    min_flips: Count = 1
    max_flips: Count = 256

    def build(self) -> Task:
        return CoinMixture(**self.model_dump(exclude={"kind"}))


class DyckSpec(TaskSpec):
    default_analyses = ("grammar", "specialization")
    array_fields = ("prior",)

    kind: Literal["dyck"] = "dyck"
    components: list[str] = ["()[]", "(){}", "[]{}"]  # noqa: RUF012
    prior: ArrayOrFile = None
    test: str | None = None
    max_brackets: Count = 256
    close: float = 0.5
    end: float = 0.5
    noise: Noise = "none"
    noise_rate: float | None = None
    brackets: str = BRACKETS

    def build(self) -> Task:
        return DyckMixture(**self.model_dump(exclude={"kind"}))


class _HiddenSpec(TaskSpec):
    default_analyses = ("probe", "decomposition")
    array_fields = ("processes", "prior", "initial", "ood")

    prior: ArrayOrFile = None
    length: Annotated[int, Field(ge=2)] = 32
    initial: ArrayOrFile = None
    ood: ArrayOrFile = None


class HiddenMarkovSpec(_HiddenSpec):
    kind: Literal["hmm"] = "hmm"
    processes: list[Any] | str

    def build(self) -> Task:
        return HiddenMarkovMixture(**self.model_dump(exclude={"kind"}))


class Mess3Spec(_HiddenSpec):
    kind: Literal["mess3"] = "mess3"
    x: float | list[float] = 0.05
    alpha: float | list[float] = 0.85

    def build(self) -> Task:
        return HiddenMarkovMixture.mess3(**self.model_dump(exclude={"kind"}))


class OwnSpec(TaskSpec):
    """`kind` is the import path of a user's class, and the other keys are its arguments."""

    model_config = ConfigDict(extra="allow")

    kind: str

    @classmethod
    def field_names(cls, table: Mapping[str, Any]) -> list[str]:
        parameters = inspect.signature(imported(table["kind"])).parameters.values()
        named = [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        open_ended = any(p.kind == p.VAR_KEYWORD for p in parameters)
        return list(dict.fromkeys(["kind", *named, *(table if open_ended else ())]))

    def build(self) -> Task:
        table = self.model_dump()
        for key in (key for key in table if key not in self.field_names(table)):
            raise MixlensError(
                f"{self.kind} takes no {key}: {suggest(key, self.field_names(table))}"
            )
        try:
            task = require_task(imported(table.pop("kind"))(**table))
        except (TypeError, ValueError) as error:
            raise MixlensError(f"{self.kind} refused its arguments: {first_line(error)}") from error
        check_task(task, n_sequences=200)
        return task


KINDS: dict[str, type[TaskSpec]] = {
    "markov": MarkovSpec,
    "coins": CoinSpec,
    "dyck": DyckSpec,
    "hmm": HiddenMarkovSpec,
    "mess3": Mess3Spec,
}


def names_a_class(table: object) -> bool:
    return isinstance(table, Mapping) and ":" in str(table.get("kind"))


def spec_class(table: Mapping[str, Any]) -> type[TaskSpec]:
    if names_a_class(table):
        return OwnSpec
    kind = table.get("kind", "markov")
    require_choice("task.kind", kind, KINDS)
    return KINDS[kind]


def parse_task(table: Mapping[str, Any]) -> TaskSpec:
    return spec_class(table).parse(table, "task")


def build_task(spec: TaskSpec) -> Task:
    try:
        return spec.build()
    except MixlensError as error:
        starts_with_key = str(error).replace("[", " ").split()[0] in type(spec).model_fields
        raise MixlensError(f"task{'.' if starts_with_key else ': '}{error}") from None
