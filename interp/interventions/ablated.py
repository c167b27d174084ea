"""A model without some parts, for an analysis that calls it as it would call any predictor."""

from dataclasses import dataclass

from mixlens.interp.stats.groups import Intervals
from mixlens.tasks.task import Predictor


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
