"""What `Knockout`, `Clamp`, `Steer` and `Swap` share; a model after a knockout; and `Freeze`."""

import hashlib
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

from mixlens.errors import MixlensError
from mixlens.interp.groups import Intervals
from mixlens.interp.inputs.parts import PartSet, as_text, split_ends
from mixlens.interp.inputs.positions import Positions, describe
from mixlens.models.during import Steps, as_steps
from mixlens.models.series import Applied, Series
from mixlens.models.sweep import Sweep
from mixlens.tasks.task import Predictor, Task


def as_tuples(value: Any) -> Any:
    """Arrays and nested lists in a form that can be hashed and compared."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return tuple(map(as_tuples, value)) if isinstance(value, list | tuple) else value


def frozen_positions(at: Positions) -> Any:
    return as_tuples(describe(at))


def digest_of(value: Any) -> Any:
    """A short text for what `as_tuples` made of an array. Anything else stays as it is."""
    if not isinstance(value, tuple):
        return value
    return f"<{hashlib.sha256(repr(value).encode()).hexdigest()[:16]}>"


def with_digests(value: Any, *long: str) -> str:
    """A dataclass's `repr`, in which the `long` fields are shown by their digests."""
    fields = {name: digest_of(x) if name in long else x for name, x in vars(value).items()}
    return f"{type(value).__name__}({', '.join(f'{k}={v!r}' for k, v in fields.items())})"


def apply_to(
    source: Any, edit: Callable[[Any, Task | None], Predictor], name: str, *, cacheable: bool
) -> Any:
    """`edit` a model now. A series or a sweep does so whenever it loads one, and gives it its task.

    Args:
        cacheable: whether `name` says all that the edit does, so that results may be kept under it.
    """
    if isinstance(source, Series | Sweep):
        return source.with_edit(Applied(edit, name, cacheable))
    return edit(source, None)


@dataclass(frozen=True)
class Ablated(Intervals):
    """Measure each of the `repeats` alike, and give all the measurements to `mean` or `estimate`.

    Attributes:
        repeats: a predictor for each draw; and, if means or donors have a sampling error, the same
            again with each row's taken from its own group of the reference.
    """

    repeats: list[list[Predictor]]

    @property
    def draws(self) -> list[Predictor]:
        """The predictors that an estimate's value comes from."""
        return self.repeats[0]


@dataclass(frozen=True)
class Freeze:
    """Hold the weights of some parts, bit for bit, in `train(during=...)`.

    They get no update and no weight decay, and their gradients count neither in clipping nor in
    Muon's orthogonalisation. Their moments and AdamW's count of their steps wait, as those of a
    torch parameter without `requires_grad` do. Gradients still flow through them to earlier parts.

    Attributes:
        parts: heads and MLPs, such as "0.1 1.* mlp1"; "embed", with the positions; and "unembed".
            "all but mlp1" is every other weight. A part comes with the norm that only it reads. A
            layer's attention norm and `b_O` are held only while all its heads are.
        steps: (start, stop): the weights stay from step `start` to step `stop` as they were at
            `start`. A `stop` of None is never reached. By default they are always held.

    Example:
        >>> run = ml.train(ml.MarkovMixture(length=16), "run", steps=10, during=[ml.Freeze("mlp1")])
        >>> run.load(10).W_in[1].equal(run.load(0).W_in[1])
        True
    """

    parts: PartSet
    _: KW_ONLY
    steps: Steps = None

    def __post_init__(self) -> None:
        ends, rest = split_ends(self.parts)
        if isinstance(self.parts, str):
            as_text(rest.removeprefix("all but"))  # checks the spelling
            text = self.parts.lower().replace(",", " ")
        else:
            text = " ".join([as_text(rest), *ends])
            if ends and text.startswith("all but"):
                raise MixlensError(
                    f'write "all but" and {ends[0]} in one text, or freeze each apart'
                )
        object.__setattr__(self, "parts", " ".join(text.split()))
        object.__setattr__(self, "steps", as_steps(self.steps))

    def as_table(self) -> dict[str, Any]:
        """As a study file and a run's record hold it."""
        return {"freeze": self.parts, "steps": self.steps}
