"""One model on one set of prompts, on which circuits are run and scored."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mixlens.interp.circuits.circuit import CircuitLike, elements_of, spared
from mixlens.interp.circuits.prompts import Prompts
from mixlens.interp.interventions.cutting import CutModel, cut_edits, intact_pass, needs_edges
from mixlens.interp.interventions.edges import Cut, Element, Graph
from mixlens.interp.interventions.replacements import RANDOM, Replacements, Values
from mixlens.interp.predictors.calling import Caller, Chunk, normalised
from mixlens.interp.predictors.scoring import divergence
from mixlens.interp.stats.bootstrap import Array, Estimate, weighted_sums
from mixlens.interp.stats.jackknife import Measured, jackknife
from mixlens.models.forward.sites import Trace
from mixlens.tasks.task import Predictor, require_size

_CACHED_FLOATS = 2**27
# A change in a score below this is rounding.
_NOTHING = 1e-7


class Scores(NamedTuple):
    """For each prompt, means over its scored positions and over the draws of the ablation.

    Attributes:
        score: the metric.
        distance: |metric − the intact model's|.
        kl: KL(intact model ‖ this one), in nats.
    """

    score: Array
    distance: Array
    kl: Array


class Pass(NamedTuple):
    """A chunk's intact pass, and the stand-ins of each draw."""

    chunk: Chunk
    logits: Tensor
    trace: Trace
    values: list[Values]


class Trial:
    """What a hypothesis measures with: it runs circuits, and puts intervals on their scores.

    Attributes:
        model: the intact model.
        task: the task, if one is known.
        batch: the prompts.
    """

    def __init__(self, model: Any, prompts: Prompts) -> None:
        self.model, self.task, self.batch, self.prompts = (
            model,
            prompts.task,
            prompts.batch,
            prompts,
        )
        self.caller, setup = Caller(model), prompts.setup
        self.graph = Graph(self.caller.transformer.cfg)
        self.spared = self.graph.cut(spared(setup.keep, self.graph.cfg))
        self.sizes = prompts.scoring.chosen.sum(dim=1)[prompts.rows].numpy()
        self.draws = range(setup.draws if setup.ablation in RANDOM else 1)
        self._passes: dict[int, list[Pass]] = {}

    def alone(self, circuit: CircuitLike) -> Scores:
        """The scores with all else ablated."""
        return Scores(*(array[:, 0] for array in self.run([self.all_but(circuit)])))

    def without(self, circuit: CircuitLike) -> Scores:
        """The scores with the circuit ablated, and nothing else."""
        return Scores(*(array[:, 0] for array in self.run([self.cut(circuit)])))

    @cached_property
    def intact(self) -> Scores:
        """The scores of the model itself."""
        return self.without("")

    @cached_property
    def empty(self) -> Scores:
        """The scores of the empty circuit."""
        return self.alone("")

    def mean(self, values: Array) -> Measured:
        """The mean of a value for each prompt, in which each scored position counts once."""
        sums, sizes = self._weighted(values), self._weighted(np.ones(np.shape(values)))
        return jackknife(lambda c: weighted_sums(c, sums) / weighted_sums(c, sizes), len(sums))

    def share(self, values: Array, of: Array) -> Measured:
        """A ratio of means. Its interval is unbounded if the mean of `of` may be zero."""
        sums, whole = self._weighted(values), self._weighted(of)
        whole = whole.reshape(-1, *[1] * (sums.ndim - 1))
        ratio = jackknife(lambda c: weighted_sums(c, sums) / weighted_sums(c, whole), len(sums))
        denominator = self.mean(of)

        def at(alpha: float) -> Estimate:
            found, below = ratio(alpha), denominator(alpha)
            if below.low > _NOTHING or below.high < -_NOTHING:
                return found
            value = found.value if abs(below.value) > _NOTHING else found.value * np.nan
            return Estimate(value, np.full_like(value, -np.inf), np.full_like(value, np.inf))

        return at

    def faithfulness(self, score: Array) -> Measured:
        """(score − the empty circuit's) / (the model's − the empty circuit's), of their means."""
        floor = self.empty.score
        return self.share((score.T - floor).T, self.intact.score - floor)

    def _weighted(self, values: Array) -> Array:
        weighted: Array = (np.asarray(values, dtype=np.float64).T * self.sizes).T
        return weighted

    def cut(self, circuit: CircuitLike) -> Cut:
        return self.graph.cut(elements_of(circuit, self.graph.cfg))

    def all_but(self, circuit: CircuitLike) -> Cut:
        return self.graph.outside(self.cut(circuit) | self.spared)

    def candidates(self, *, edges: bool) -> list[Element]:
        """What a circuit may or may not hold."""
        free = self.graph.outside(self.spared)
        if edges:
            return list(self.graph.edges(free))
        return [part for part in self.graph.parts if free[self.graph.row(part)].any()]

    def predictors(self, cut: Cut) -> list[Predictor]:
        """The model without `cut`, once for each draw."""
        options = self.model, self.graph, cut, self.replacements
        return [CutModel(*options, draw) for draw in self.draws]

    @cached_property
    def replacements(self) -> Replacements:
        prompts, sites = self.prompts, [part.site for part in self.graph.parts]
        ablation = prompts.setup.ablation
        return Replacements(self.caller, ablation, prompts.reference, sites, prompts.seed)

    def passes(self, floats_per_token: int = 0) -> Iterable[Pass]:
        """Each chunk, with room for edits of this size. Those of small data are computed once."""
        cfg, chosen = self.graph.cfg, self.prompts.scoring.chosen
        tokens = len(self.sizes) * chosen.shape[1]
        width = cfg.n_layers * (2 * cfg.d_model + cfg.n_heads * cfg.d_head) * (1 + len(self.draws))
        if tokens * width + int(chosen.sum()) * cfg.d_vocab_out > _CACHED_FLOATS:
            return self._fresh_passes(floats_per_token)
        if floats_per_token not in self._passes:
            self._passes[floats_per_token] = list(self._fresh_passes(floats_per_token))
        return self._passes[floats_per_token]

    def _fresh_passes(self, floats_per_token: int) -> Iterator[Pass]:
        sizer, prompts = Caller(self.model, floats_per_token=floats_per_token), self.prompts
        for chunk in sizer.chunks(self.batch, prompts.scoring.chosen, prompts.setup.batch_size):
            values = [self.replacements.values(chunk, draw) for draw in self.draws]
            yield Pass(chunk, *intact_pass(self.caller, self.graph, chunk), values)

    def run(self, cuts: Iterable[Cut]) -> Scores:
        """The scores `[prompt, cut]` with each of `cuts` ablated in turn."""
        cuts, graph, scored = list(cuts), self.graph, self.batch.scored_tokens
        require_size("the scores of each circuit", 6 * len(cuts) * len(self.batch))
        sums = torch.zeros(len(cuts), len(self.batch), 3, dtype=torch.float64)
        room = graph.floats_per_token * any(needs_edges(graph, cut) for cut in cuts)
        for chunk, intact, trace, draws in self.passes(room):
            score, rows = self.prompts.scoring.for_chunk(chunk, intact), chunk.places()[0]
            before, expected = score(intact).double(), normalised(intact, scored)
            for cut, into in zip(cuts, sums, strict=True):
                for values in draws:
                    edits = cut_edits(self.model, graph, cut, values, intact=trace)
                    logits = self.caller(chunk, edits, trace) if edits else intact
                    after, kl = (
                        score(logits).double(),
                        divergence(expected, normalised(logits, scored)),
                    )
                    into.index_add_(0, rows, torch.stack([after, (after - before).abs(), kl], 1))
        means = sums[:, self.prompts.rows].numpy() / (self.sizes[:, None] * len(self.draws))
        return Scores(*means.T)
