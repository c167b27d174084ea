"""Searching for the smallest circuit that is faithful enough."""

import itertools
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Literal

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from mixlens.errors import MixlensError
from mixlens.interp.circuits.chance import better_baseline
from mixlens.interp.circuits.circuit import NO_EMBED, Circuit
from mixlens.interp.circuits.gradients import attributions
from mixlens.interp.circuits.trial import Trial
from mixlens.interp.inputs.positions import describe, select, written
from mixlens.interp.interventions.placed import Member
from mixlens.interp.stats.bootstrap import Array
from mixlens.signatures import Checked, Count, Fraction

Method = Literal["auto", "exhaustive", "gradients", "eap-ig"]

_SMALL, _MOST_EXHAUSTIVE = 12, 16
_AT_ONCE = 256
_MOST_CANDIDATES = 10**6


@dataclass
class SearchResult:
    """A circuit; one at each of several sizes; and each candidate's attribution."""

    circuit: Circuit
    by_size: list[Sequence[Member]]
    method: str
    attribution: dict[Member, float] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Discovered(Checked):
    """The circuit that a search finds on the discovery data, to use in a hypothesis.

    Attributes:
        edges: search among edges instead of heads and MLPs.
        by_position: keep or ablate each candidate at each position separately. Or give spans that
            hold each position once, such as `["0:-1", "-1"]`, as prompts of unequal length need.
        embedding: make the embedding, or its edges, candidates too.
        tolerance: how far from 1 the circuit's faithfulness may be, measured from chance if an
            empty circuit that is worse than chance inflates it.
        method: "exhaustive" tries all sets in order of size, and so finds a smallest. "gradients"
            ranks by integrated gradients, then drops one element after another, running each
            circuit, until none can go. "eap-ig" does the same, but integrates along the inputs,
            from each prompt to its counterfactual. "auto" is exhaustive for up to 12 candidates,
            and otherwise "gradients".
        steps: the points at which the gradient is taken.
        budget: the most circuits that pruning runs.

    Example:
        >>> claim = ml.circuits.Faithful(ml.circuits.Discovered(tolerance=0.1))
        >>> claim.circuit.method
        'auto'
    """

    _: KW_ONLY
    edges: bool = False
    by_position: bool | Sequence[str | int] = False
    embedding: bool = False
    tolerance: Fraction = 0.05
    method: Method = "auto"
    steps: Count = 8
    budget: Count = 2000

    def __repr__(self) -> str:
        """Results record this text, so the options for positions and the embedding show only if on."""
        off = [name for name in ("by_position", "embedding") if not getattr(self, name)]
        shown = (f"{name}={value!r}" for name, value in vars(self).items() if name not in off)
        return f"{type(self).__name__}({', '.join(shown)})"

    def __call__(self, trial: Trial) -> Circuit:
        return self.search(trial, curve=False).circuit

    def search(self, trial: Trial, *, curve: bool = True) -> SearchResult:
        trial = trial._with_embedding(self.embedding)
        best = self._search(trial, curve)
        return replace(best, circuit=best.circuit | NO_EMBED * self.embedding)

    def _spans(
        self, mask: Bool[Tensor, "batch pos"]
    ) -> tuple[list[str | None], Int[Tensor, "batch pos"] | None]:
        """The spans of positions, and for each position the number of its span."""
        if not (given := self.by_position):
            return [None], None
        if given is True and mask.sum(dim=1).unique().numel() == 1:
            given = range(int(mask[0].sum()))
        example = 'give by_position spans that hold each position once, such as ["0:-1", "-1"]'
        if not isinstance(given, list | tuple | range):
            cause = "the prompts differ in length" if given is True else f"{given!r} isn't a list"
            raise MixlensError(f"{cause}: {example}")
        spans = [written(str(describe(span)), "a span of by_position") for span in given]
        masks = torch.stack([select(span, mask, "by_position") for span in spans])
        for row, position in (masks.sum(dim=0) != mask).nonzero()[:1].tolist():
            count = int(masks[:, row, position].sum())
            raise MixlensError(
                f"position {position} of prompt {row} is in {count} spans: {example}"
            )
        return spans, masks.int().argmax(dim=0)

    def _search(self, trial: Trial, curve: bool) -> SearchResult:
        at, spans = self._spans(trial.batch.mask)
        count = len(at) * len(trial.candidates(edges=self.edges))
        if spans is not None and count > _MOST_CANDIDATES:
            raise MixlensError(
                f"by position there are {count:,} candidates, past the limit of "
                f"{_MOST_CANDIDATES:,}: give by_position a few spans"
            )
        pool = trial.candidates(edges=self.edges, at=at)
        if self.method == "exhaustive" and len(pool) > _MOST_EXHAUSTIVE:
            raise MixlensError(
                f"an exhaustive search takes up to {_MOST_EXHAUSTIVE} candidates, and there are "
                f"{len(pool):,}: use the method gradients"
            )
        if np.isnan(trial.faithfulness(trial.empty.score)(0.05).value):
            note = (
                "ablating everything leaves the metric as it is, so there is no circuit to find: "
                "use prompts that differ in what the metric depends on"
            )
            return SearchResult(Circuit(), [[]], "none", warnings=[note])
        if self.method == "exhaustive" or (self.method == "auto" and len(pool) <= _SMALL):
            return self._exhaustive(trial, pool, curve)
        on_inputs = self.method == "eap-ig"
        scores = attributions(
            trial, edges=self.edges, steps=self.steps, spans=spans, on_inputs=on_inputs
        )
        return self._pruned(trial, pool, scores)

    def _exhaustive(self, trial: Trial, pool: list[Member], curve: bool) -> SearchResult:
        by_size: list[Sequence[Member]] = []
        for size in range(len(pool) + 1):
            sets = list(itertools.combinations(pool, size))
            errors = _errors(trial, sets)
            by_size.append(sets[errors.argmin()])
            if errors.min() <= self.tolerance:
                break
        circuit = Circuit(by_size[-1])
        while curve and len(last := by_size[-1]) < len(pool):
            larger = [(*last, element) for element in pool if element not in last]
            by_size.append(larger[_errors(trial, larger).argmin()])
        return SearchResult(circuit, by_size, "exhaustive")

    def _pruned(self, trial: Trial, pool: list[Member], scores: Array) -> SearchResult:
        ranked = [pool[index] for index in np.argsort(-abs(scores), kind="stable")]
        runs = 0

        def suffices(elements: list[Member]) -> bool:
            nonlocal runs
            runs += 1
            return bool(_errors(trial, [elements])[0] <= self.tolerance)

        leading = (ranked[:size] for size in _growing_sizes(len(pool)))
        kept = next(filter(suffices, leading), ranked)
        # The weakest go first: in blocks, and then singly until a whole round drops nothing.
        block, settled = max(1, len(kept) // 8), False
        while not settled and runs < self.budget:
            settled = block == 1
            for start in reversed(range(0, len(kept), block)):
                fewer = kept[:start] + kept[start + block :]
                if runs >= self.budget:
                    settled = False
                elif suffices(fewer):
                    kept, settled = fewer, False
            block = max(1, block // 2)
        chosen = set(kept)
        order = kept + [element for element in ranked if element not in chosen]
        sizes = {*_growing_sizes(len(pool)), *range(min(len(kept), _SMALL)), len(kept)}
        by_size: list[Sequence[Member]] = [order[:n] for n in sorted(sizes)]
        note = (
            f"pruning stopped at its budget of {self.budget} runs, so the circuit may not be "
            "minimal: give a larger budget"
        )
        attribution = dict(zip(pool, scores.tolist(), strict=True))
        notes = [] if settled else [note]
        method = "gradients" if self.method == "auto" else self.method
        return SearchResult(Circuit(kept), by_size, method, attribution, notes)


def _growing_sizes(most: int) -> list[int]:
    """Sizes from 0 to `most`, each about half as large again as the last."""
    return sorted({0, most} | {min(most, round(1.5**power)) for power in range(48)})


def _errors(trial: Trial, sets: Sequence[Sequence[Member]]) -> Array:
    """|1 − faithfulness| of each set, from `better_baseline`."""
    groups = (sets[start : start + _AT_ONCE] for start in range(0, len(sets), _AT_ONCE))
    sums = np.concatenate([trial.sizes @ trial.run(map(trial.all_but, g)).score for g in groups])
    full, floor = trial.sizes @ trial.intact.score, trial.sizes @ better_baseline(trial)
    errors: Array = np.nan_to_num(abs((full - sums) / (full - floor)), nan=np.inf)
    return errors
