"""The ablation experiment: one model, run on each chunk of prompts × each removal × each draw.

`Experiment.run` is the loop. A `Removal` says which parts are ablated, `Replacements` gives what
takes their place, and together they make the `Edits` of a forward pass, which `Caller` runs. Every
analysis that ablates sums up the logits of that loop, or calls `Experiment.predictors`.

Means and donors come from a sample, the reference. To find their error, the loop is repeated with
each prompt taking them from its own group of the reference: see `repeats`, and `interp.groups`.
`effects` skips that for the knockouts whose error has a bound: see `slight.py`.
"""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float, Int, Shaped
from numpy.typing import ArrayLike
from torch import Tensor

from mixlens.bars import Bar, bar
from mixlens.errors import MixlensError, MixlensWarning, brief, require_integer
from mixlens.interp import bootstrap
from mixlens.interp.calling import Caller, Chunk, EditedModel, LayeredModel
from mixlens.interp.groups import Intervals
from mixlens.interp.inputs.batches import count_distinct, tokenised
from mixlens.interp.inputs.positions import select
from mixlens.interp.interventions.cutting import PositionMasks, Removal
from mixlens.interp.interventions.edges import Graph
from mixlens.interp.interventions.prompts import AblationOptions
from mixlens.interp.interventions.replacements import (
    FROM_A_SAMPLE,
    RANDOM,
    Replacements,
    Values,
)
from mixlens.interp.interventions.slight import Distances, with_bound
from mixlens.interp.interventions.stacking import copies_that_fit, edited_logits
from mixlens.interp.interventions.values import Ablated
from mixlens.interp.scoring import Scoring
from mixlens.models.forward.backend import Edits, Shape, Site, Trace
from mixlens.models.loading.reader import callers_level
from mixlens.seeds import derive_seed
from mixlens.tasks.task import Batch, Predictor, require_size

_CACHED_FLOATS = 2**27 + 2**26


class Pass(NamedTuple):
    """A chunk's intact pass. `values(draw, grouped)` is `Replacements.values` for that chunk."""

    chunk: Chunk
    logits: Tensor
    trace: Trace
    values: Callable[[int, bool], Values]


class Experiment:
    """One model under one kind of ablation.

    Args:
        reference: the sequences that means and donors come from.
        removals: all that will be run, if known. Only their sites then get means and donors.
        sites: further sites that need means and donors, such as those of neurons.
        reuse: keep the intact passes of small data, for an experiment that is run many times.
        donor: the model whose activations on the reference are used, if not `model` itself.
        units: for the prompts of `run`, as in `Replacements.values`.
        intervals: without them, the means of groups aren't kept.
        subsets: whether effects will also be averaged over subsets of the prompts.
    """

    def __init__(
        self,
        model: Any,
        options: AblationOptions,
        reference: Batch | None,
        removals: Sequence[Removal] | None = None,
        *,
        sites: Iterable[Site] = (),
        reuse: bool = False,
        donor: Any = None,
        units: Int[Tensor, "row"] | None = None,
        intervals: bool = True,
        subsets: bool = False,
    ) -> None:
        self.model, self.options, self.reference = model, options, reference
        self.caller, self._reuse = Caller(model), reuse
        self._donor = self.caller if donor is None or donor is model else Caller(donor)
        self.graph = Graph(self.caller.backend.cfg)
        self.draws = range(options.draws if options.ablation in RANDOM else 1)
        self._sites, self._for_circuits = list(self.graph.writers), True
        if removals is not None and all(removal.edges is None for removal in removals):
            self._sites = [part.site for removal in removals for part in removal.parts]
            self._for_circuits = False
        self._sites += sites
        self._units, self._intervals, self._subsets = units, intervals, subsets
        self._passes: dict[tuple[Tensor, int], list[Pass]] = {}

    @cached_property
    def replacements(self) -> Replacements:
        ablation, seed = self.options.ablation, self.options.seed
        own = Replacements(
            self._donor, ablation, self.reference, self._sites, seed, intervals=self._intervals
        )
        if self._for_circuits:
            own.note(*_never_ablated(self.graph.cfg))
        return own

    @cached_property
    def only_reference(self) -> Batch | None:
        """The sequence that all means or donors come from, if the reference holds no other."""
        if self.reference is None or self.options.ablation not in FROM_A_SAMPLE:
            return None
        tokens, mask = self.reference.tokens, self.reference.mask
        alike = (tokens == tokens[0])[mask].all() and (mask == mask[0]).all()
        return self.reference[:1] if alike and self._donor is self.caller else None

    def predictors(
        self, removal: Removal, *, grouped: bool = False, units: Int[Tensor, "row"] | None = None
    ) -> list[Predictor]:
        """The model after `removal`, once for each draw. `Replacements.values` explains the rest."""
        return [
            AblatedModel(self, removal, draw, grouped=grouped, units=units) for draw in self.draws
        ]

    def ablated(self, removal: Removal, units: Int[Tensor, "row"] | None = None) -> Ablated:
        """`predictors` for each of the `repeats`, with the means to put intervals on their scores."""
        repeats = [self.predictors(removal, grouped=each, units=units) for each in self.repeats]
        return Ablated(self.replacements.groups, self.options.seed, repeats)

    @property
    def intervals(self) -> Intervals:
        return Intervals(self.replacements.groups, self.options.seed)

    @property
    def repeats(self) -> tuple[bool, ...]:
        """For each repeat that an interval needs, whether its means or donors are `grouped`."""
        groups = self.replacements.groups
        return (False, True) if groups is not None and groups.number > 1 else (False,)

    def repeat_weights(self, chosen: Bool[Tensor, "batch pos"]) -> Float[Tensor, "batch"]:
        """For how many prompts each one stands in the repeat within groups. Those with 0 are left out.

        Means are shrunk, so the response to them is small, and a sample adds little noise to it.
        """
        weights, groups = chosen.any(dim=1).double(), self.replacements.groups
        if groups is not None and groups.shrunk_by > 1:
            rows = weights.nonzero()[:, 0]
            weights[rows] = torch.from_numpy(
                groups.sample(rows if self._units is None else self._units[rows])
            )
        return weights

    def mean(self, sums: bootstrap.Array, sizes: ArrayLike) -> bootstrap.Estimate:
        """The mean of `sums[batch, repeat, ...]`. Its interval includes the error of the means."""
        estimate = self.intervals.mean([sums[:, turn] for turn in range(sums.shape[1])], sizes)
        if sums.shape[1] == 1 or self.reference is None:
            return estimate
        n_prompts = int(np.asarray(sizes).reshape(len(sums), -1).any(axis=1).sum())
        not_repeated = (sums[:, 0] == sums[:, 1]).all(axis=0)
        return with_bound(estimate, n_prompts, len(self.reference), not_repeated)

    def passes(self, batch: Batch, chosen: Bool[Tensor, "batch pos"], room: int) -> Iterable[Pass]:
        """Each chunk's intact pass, with `room` for edits of that many floats a token."""
        cfg, keep = self.graph.cfg, self._reuse and self._fits_in_memory(chosen)
        sizer = Caller(self.model, floats_per_token=room) if room else self.caller

        def intact(chunk: Chunk) -> Pass:
            values, trace = partial(self.replacements.values, chunk, units=self._units), Trace()
            if room:  # cutting an edge needs what its source wrote
                starts = (Site("resid_pre", layer) for layer in range(cfg.n_layers))
                logits, trace = self.caller.recorded(chunk, [*self.graph.writers, *starts])
            else:
                logits = self.caller(chunk, trace=trace)
            return Pass(chunk, logits, trace, cache(values) if keep else values)

        passes = map(intact, sizer.chunks(batch, chosen, self.options.batch_size))
        if keep and (chosen, room) not in self._passes:
            self._passes[chosen, room] = list(passes)
        return self._passes.get((chosen, room), passes)

    def _fits_in_memory(self, chosen: Bool[Tensor, "batch pos"]) -> bool:
        """Whether the intact activations, the logits and all replacements are few enough to keep."""
        cfg, tokens = self.graph.cfg, int(chosen.any(dim=1).sum()) * chosen.shape[1]
        width = cfg.n_layers * (2 * cfg.d_model + cfg.n_heads * cfg.d_head)
        shared = self.options.ablation in ("mean", "zero")  # by all prompts of a chunk
        copies = 1 + len(self.draws) * (len(self.repeats) - shared)
        return bool(tokens * width * copies + chosen.sum() * cfg.d_vocab_out <= _CACHED_FLOATS)

    def run(
        self,
        batch: Batch,
        chosen: Bool[Tensor, "batch pos"],
        removals: Sequence[Removal],
        repeats: Sequence[bool] = (False,),
    ) -> Iterator[tuple[Pass, Iterator[tuple[int, int, Tensor]]]]:
        """Each chunk's intact pass, and with it each (index of the removal, draw, logits).

        An ablated pass starts from the intact one, at the first layer that it changes. With several
        `repeats`, the index runs through the removals once for each.
        """
        if not all(repeats):
            self.check(batch, chosen)
        for at in sorted({at for removal in removals for at in removal.places}):
            select(at, batch.mask, "the positions after @")  # checks them

        def ablated(intact: Pass, progress: Bar) -> Iterator[tuple[int, int, Tensor]]:
            chunk, logits, trace, _ = intact
            backend, masks = self.caller.backend, PositionMasks(chunk)
            edited = isinstance(self.model, EditedModel)
            known, most = None if edited else trace, 1
            if backend.unmodified and not edited:  # a user's hook may count on the prompts' rows
                most = copies_that_fit(chunk, logits, self.options.batch_size)
            draws = self.draws if removals else ()
            for draw, (repeat, grouped) in product(draws, enumerate(repeats)):
                values = intact.values(draw, grouped)
                edits = (each.edits(backend, self.graph, values, masks, known) for each in removals)
                passes = edited_logits(self.caller, chunk, logits, trace, edits, most)
                for index, after in enumerate(passes, start=repeat * len(removals)):
                    yield index, draw, after
                    progress.advance(len(chunk.rows))

        cuts_edges = any(removal.edges is not None for removal in removals)
        room = self.graph.floats_per_token if cuts_edges else 0
        total = int(chosen.any(dim=1).sum()) * len(removals) * len(repeats) * len(self.draws)
        with bar("ablated prompts", total) as progress:
            for intact in self.passes(batch, chosen, room):
                yield intact, ablated(intact, progress)

    def check(self, batch: Batch, chosen: Bool[Tensor, "batch pos"]) -> None:
        """Refuse a reference that is too like the prompts, and warn of a small one."""
        self.require_contrast(batch, chosen)
        self.replacements.check_sample_sizes(chosen)

    def require_contrast(self, batch: Batch, chosen: Bool[Tensor, "batch pos"]) -> None:
        ablation = self.options.ablation
        if (
            self.reference is None
            or ablation in ("noise", "zero")
            or self._donor is not self.caller
        ):
            return
        seen = chosen if self.graph.cfg.attention_dir == "causal" else batch.mask
        if seen.any():
            n_positions = int(seen.any(dim=0).nonzero().max()) + 1
            require_contrast(ablation, batch, self.reference, n_positions)
        if ablation in FROM_A_SAMPLE and self.reference is batch and count_distinct(batch, 3) == 2:
            raise MixlensError(
                f"{ablation} ablation would take its values from the prompts themselves, of which "
                "only 2 differ, so effects would come out far too small: give more different "
                "prompts, or a reference of other prompts"
            )

    def effects(
        self,
        batch: Batch,
        metric: Scoring,
        removals: Sequence[Removal],
        repeats: Sequence[bool],
        columns: Int[Tensor, "batch pos"] | None = None,
    ) -> tuple[Float[Tensor, "batch column"], Float[Tensor, "batch repeat removal column"]]:
        """The intact metric, and its change under each removal, averaged over the draws.

        Both are summed over the scored positions that have the same number in `columns`. By default
        there is one column for all of them. The second repeat is an estimate, for `mean` alone: it
        is measured on a sample of the prompts, and not at all for a slight removal.
        """
        n_columns = 1 if columns is None else int(columns.max()) + 1
        size = 2 * len(repeats) * len(removals) * len(batch) * n_columns
        require_size("the effects on each prompt", size)
        if len(repeats) == 1:
            baseline, changes = self._changes(batch, metric, removals, repeats[0], columns)
            return baseline, changes[:, None]

        distances = None
        if self.reference is batch and not self._subsets:
            distances = Distances(batch, metric.chosen, len(removals), self.options.seed)
        baseline, changes = self._changes(batch, metric, removals, False, columns, distances)
        repeated = changes.clone()
        if strong := distances.strong if distances else list(range(len(removals))):
            weights = self.repeat_weights(metric.chosen)
            sample = replace(metric, chosen=metric.chosen & (weights > 0)[:, None])
            _, again = self._changes(batch, sample, [removals[i] for i in strong], True, columns)
            repeated[:, strong] += weights[:, None, None] * (again - changes[:, strong])
        return baseline, torch.stack([changes, repeated], dim=1)

    def _changes(
        self,
        batch: Batch,
        metric: Scoring,
        removals: Sequence[Removal],
        grouped: bool,
        columns: Int[Tensor, "batch pos"] | None,
        distances: Distances | None = None,
    ) -> tuple[Float[Tensor, "batch column"], Float[Tensor, "batch removal column"]]:
        """`effects` for one repeat."""
        n_columns, n_draws = 1 if columns is None else int(columns.max()) + 1, len(self.draws)
        baseline = torch.zeros(len(batch) * n_columns, dtype=torch.float64)
        changes = baseline.new_zeros(len(removals), len(baseline))
        for intact, ablated in self.run(batch, metric.chosen, removals, [grouped]):
            score, cells = metric.for_chunk(intact.chunk, intact.logits), intact.chunk.places()[0]
            count = distances and distances.for_chunk(intact.chunk, intact.logits)
            if columns is not None:
                cells = n_columns * cells + intact.chunk.take(columns)
            before = score(intact.logits).double()
            baseline.index_add_(0, cells, before)
            for index, _, logits in ablated:
                change = score(logits).double() - before
                changes[index].index_add_(0, cells, change, alpha=1 / n_draws)
                if count:
                    count(index, logits)
        changes = changes.view(len(removals), len(batch), n_columns)
        return baseline.view(len(batch), n_columns), changes.transpose(0, 1)

    def sums(
        self, batch: Batch, metric: Scoring, removals: Sequence[Removal]
    ) -> tuple[Float[Tensor, "batch"], Float[Tensor, "batch removal"]]:
        """`effects` summed over all scored positions, with no repeat."""
        baseline, changes = self.effects(batch, metric, removals, [False])
        return baseline[:, 0], changes.flatten(1)


def require_contrast(
    ablation: str, prompts: Batch | Chunk, reference: Batch, n_positions: int
) -> None:
    """The reference must differ from the prompts somewhere in their first `n_positions`."""
    if n_positions > reference.mask.shape[1]:
        return
    own, others = (each.tokens[:, :n_positions] for each in (prompts, reference))
    masks = [each.mask[:, :n_positions] for each in (prompts, reference)]
    if ablation == "counterfactual":
        if own.shape == others.shape and _equal(own, others, masks[0]):
            raise MixlensError(
                "each counterfactual equals its prompt in all that the scored positions can see, so "
                "every effect would be 0: give a reference that differs from the prompts"
            )
        return
    tokens, mask = torch.cat([own, others]), torch.cat(masks)
    if _equal(tokens, tokens[mask.sum(dim=1).argmax()], mask):
        raise MixlensError(
            f"{ablation} ablation would replace each output by itself, and every effect would be 0, "
            "since the prompts and the reference are one and the same sequence in all that the scored "
            "positions can see: give several different prompts, or a reference of other prompts"
        )


def _equal(
    first: Shaped[Tensor, "batch pos *width"],
    second: Shaped[Tensor, "..."],
    mask: Bool[Tensor, "batch pos"],
) -> bool:
    return bool((first == second)[mask].all())


def _never_ablated(cfg: Any) -> list[str]:
    """A warning for a circuit in a model that has more than heads and MLPs that can be reached."""
    if not isinstance(cfg, Shape) or not cfg.not_additive:
        return []
    notes = []
    if cfg.no_mlps:
        notes.append(
            f"this model's MLPs can't be ablated ({cfg.no_mlps}), so every circuit has them all: "
            "read a circuit as the heads that are needed besides them"
        )
    if bare := [layer for layer, n_heads in enumerate(cfg.heads_by_layer) if not n_heads]:
        notes.append(
            f"layers {brief(bare)} have no attention, and every circuit has what replaces it there: "
            "read a circuit as the parts that are needed besides those layers"
        )
    return notes


class AblatedModel(LayeredModel):
    """A predictor: an experiment's model, itself perhaps edited, after one removal in one draw.

    Attributes:
        prompts: the only prompts that it takes, if its counterfactuals were made for them.
    """

    def __init__(
        self,
        experiment: Experiment,
        removal: Removal,
        draw: int,
        name: str = "an ablation",
        *,
        grouped: bool = False,
        units: Int[Tensor, "row"] | None = None,
    ) -> None:
        super().__init__(experiment.model, name)
        self.removal, self.replacements, self._draw = removal, experiment.replacements, draw
        self._graph, self._grouped, self._units = experiment.graph, grouped, units
        self._backend = experiment.caller.backend
        self.floats_per_token = 0 if removal.edges is None else self._graph.floats_per_token
        self.prompts: Batch | None = None
        self._only_reference = experiment.only_reference

    def own_edits(self, chunk: Chunk) -> Edits:
        only = self._only_reference
        if only is not None and (chunk.lengths == only.mask.sum()).all():
            require_contrast(self.replacements.ablation, chunk, only, chunk.tokens.shape[1])
        values = self.replacements.values(chunk, self._draw, self._grouped, self._units)
        if self.prompts is not None:
            expected = self.prompts.tokens[chunk.rows, : chunk.tokens.shape[1]]
            if (expected != chunk.tokens)[chunk.mask].any():
                raise MixlensError(
                    "the counterfactuals were made for other prompts than these: run the model on "
                    "the data that it was applied with, with the same seed and n_sequences"
                )
        return self.removal.edits(self._backend, self._graph, values, PositionMasks(chunk))


def applied(
    model: Any, removal: Removal, options: AblationOptions, data: Any, draw: int, name: str
) -> Predictor:
    """What `Knockout.apply` and `Circuit.apply` return. The reference is by default `data`."""
    require_integer("draw", draw, 0)
    sampling, batch, reference = options.tokenised(model), None, None
    source = sampling.reference if data is None else tokenised(data, model)
    if source is not None:
        # Means and donors come from a sample of their own. Counterfactuals belong to the prompts
        # that an analysis samples with this seed.
        if options.ablation != "counterfactual":
            sampling = replace(sampling, seed=derive_seed(options.seed, "reference"))
        batch = sampling.batch(source)
        reference = sampling.reference_for(batch)
    experiment = Experiment(model, options, reference, [removal], intervals=False)
    predictor = AblatedModel(experiment, removal, draw, name)
    if batch is not None and sampling.makes_counterfactuals(batch):
        predictor.prompts = batch
    for message in predictor.replacements.warnings():
        warnings.warn(message, MixlensWarning, stacklevel=callers_level())
    return predictor
