"""Does a subspace of the residual stream carry a variable? (Geiger et al. 2024, arXiv 2303.02536)"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any

import numpy as np
import xarray as xr
from annotated_types import Ge, Le
from torch import Tensor

from mixlens.errors import MixlensError, require_choice
from mixlens.interp.analyses.subspaces import Errors, Swapper
from mixlens.interp.bootstrap import LEVEL, MIN_SEQUENCES, Array
from mixlens.interp.calling import Caller
from mixlens.interp.declaring import analysis
from mixlens.interp.inputs.batches import Data, Tokens, as_batch, describe_data, tokenised
from mixlens.interp.inputs.options import N_SEQUENCES, Seed, SeveralSequences, Token
from mixlens.interp.inputs.positions import Positions, select
from mixlens.interp.inputs.text import answer_tokens, language_if
from mixlens.interp.interventions.pairs import (
    Numbers,
    Pairs,
    Split,
    given_pairs,
    named_variable,
    pairs_of_task,
)
from mixlens.interp.interventions.stream import (
    Basis,
    depths,
    frozen_subspace,
    require_depth,
    site_after,
    span,
)
from mixlens.interp.interventions.values import digest_of
from mixlens.interp.lift import Analysis, Source, lift, task_or_default
from mixlens.interp.results import make_result, stack
from mixlens.interp.verdicts import Criterion, Measured, Verdict, all_of, jackknife
from mixlens.settings import plain
from mixlens.signatures import Count
from mixlens.tasks.storage import describe_task
from mixlens.tasks.task import Task
from mixlens.tasks.variables import Variable

Steps = Annotated[int, Ge(1), Le(10**6)]
STEPS = 200
MIN_SCORE, MIN_LEAD = 0.5, 0.1
"""The margins of a verdict: for the score, and for its lead over a random subspace."""
PROBE = "probe"


@dataclass(frozen=True)
class Interchange:
    """One subspace, and what swapping it did on the held-out pairs."""

    basis: Basis
    errors: Errors
    pairs: Pairs

    @cached_property
    def _units(self) -> Numbers:
        return self.pairs.units(MIN_SEQUENCES)

    @property
    def n_units(self) -> int:
        """How many independent pairs, or groups of pairs, the intervals rest on."""
        count, (first, second) = int(self._units.max()) + 1, self._units.T
        return count if (first == second).all() else count // 2

    def ratio(self, values: Array, of: Array | None = None) -> Measured:
        """Σ values / Σ of, by default the mean. The jackknife leaves out all pairs of a unit."""
        first, second = self._units.T
        whole = np.ones_like(values) if of is None else of

        def statistic(counts: Array) -> Array:
            kept = counts[:, first] * counts[:, second]
            return (kept @ values) / (kept @ whole)

        return jackknife(statistic, int(self._units.max()) + 1)

    def score(self, kl: Array) -> Measured:
        return self.ratio(self.errors.blind - kl, self.errors.blind)

    def criteria(self, margin: float = MIN_SCORE) -> list[Criterion]:
        """What must hold for the subspace to carry the variable."""
        errors, (d_model, rank) = self.errors, self.basis.shape
        # A random subspace that is the whole stream would be the same one.
        control = errors.random if rank < d_model else errors.unswapped
        measured = [
            self.score(errors.swapped),
            self.ratio(control - errors.swapped, errors.blind),
            self.ratio(errors.removed - errors.intact),
        ]
        note = f"rank {rank}, on {len(self.pairs)} held-out pairs"
        if self.n_units < MIN_SEQUENCES:
            measured = [_unbounded(each) for each in measured]
            note += f", where a verdict needs {MIN_SEQUENCES} that are independent"
        return [
            Criterion("interchange score", measured[0], above=margin, note=note),
            Criterion("lead over a random subspace", measured[1], above=MIN_LEAD),
            Criterion("cost of removing it", measured[2], above=0),
        ]

    @property
    def verdict(self) -> Verdict:
        return all_of(each.judge(each.measured(1 - LEVEL)) for each in self.criteria())

    def as_dataset(self) -> xr.Dataset:
        errors = self.errors
        measured = {
            "score": self.score(errors.swapped),
            "score_random": self.score(errors.random),
            "cost": self.ratio(errors.removed - errors.intact),
        }
        variables: dict[str, Any] = {"verdict": self.verdict}
        for name, each in measured.items():
            variables |= each(1 - LEVEL).variables(name)
        variables["cost_random"] = (errors.random_removed - errors.intact).mean()
        variables["score_unswapped"] = 1 - errors.unswapped.sum() / errors.blind.sum()
        variables["score_own"] = 1 - errors.intact.sum() / errors.blind.sum()
        variables["kl_blind"] = errors.blind.mean()
        if not self.pairs.output.real:
            variables["accuracy"] = errors.right.mean()
        variables["basis"] = ("d_model", "rank"), self.basis.numpy()
        d_model, rank = map(np.arange, self.basis.shape)
        return xr.Dataset(variables, {"d_model": d_model, "rank": rank})


def _unbounded(measured: Measured) -> Measured:
    return lambda alpha: measured(alpha)._replace(low=np.array(-np.inf), high=np.array(np.inf))


@dataclass(frozen=True)
class Search:
    """How the subspace is found. `subspace` is "probe", frozen vectors, or None to learn it."""

    rank: int | None = None
    subspace: Any = None
    steps: int = STEPS
    seed: int = 0

    def __post_init__(self) -> None:
        if isinstance(self.subspace, str):
            require_choice("subspace", self.subspace, [PROBE])
        elif self.subspace is not None:
            object.__setattr__(self, "subspace", frozen_subspace("subspace", self.subspace))
            if self.rank is not None:
                raise MixlensError("a subspace that is given has its own rank: leave rank out")

    @property
    def learns(self) -> bool:
        """Whether some pairs are needed to find the subspace."""
        return self.subspace in (None, PROBE)

    def __call__(self, model: Any, after: str, split: Split) -> Interchange:
        backend = Caller(model).backend
        site, d_model = site_after(after, backend.cfg), backend.cfg.d_model
        backend.require(site)
        if (self.rank or 0) > d_model:
            raise MixlensError(
                f"rank is {self.rank}, but the model's d_model is {d_model}: lower it"
            )
        if split.learning is None:
            basis = span("subspace", self.subspace, d_model)
        else:
            values = split.learning.values.shape[1] if split.learning.answers is None else 1
            rank = self.rank or max(1, min(values, d_model // 2))
            swapper = Swapper(model, site, split.learning)
            learnt = self.subspace is None
            basis = swapper.learnt(rank, self.steps, self.seed) if learnt else swapper.probed(rank)
        errors = Swapper(model, site, split.held_out).errors(basis, self.seed)
        return Interchange(basis, errors, split.held_out)


def default_depth(model: Any) -> str:
    """After the last layer's heads; or before that layer, if the stream can't be edited there."""
    backend = Caller(model).backend
    names, last = list(depths(backend)), f"{backend.cfg.n_layers - 1}.*"
    return last if last in names else names[-2]


@analysis()
def interchange(
    model: Source,
    data: Data | None = None,
    *,
    variable: str | Variable | None = None,
    donors: Tokens | None = None,
    answers: Tokens | None = None,
    after: str | Sequence[str] | None = None,
    at: Positions = None,
    positions: Positions = None,
    rank: Count | None = None,
    subspace: str | Tensor | np.ndarray | xr.DataArray | None = None,
    steps: Steps = STEPS,
    pad_token: Token | None = None,
    bos: bool | None = None,
    n_sequences: SeveralSequences = N_SEQUENCES,
    seed: Seed = 0,
) -> xr.Dataset:
    """Test whether a subspace of the residual stream carries a variable, by swapping it.

    Each prompt is run with its coordinates in the subspace taken from another prompt, its donor, as
    `Swap` does. If the subspace carries the variable, the model then predicts what follows from the
    donor's value of it and the rest of its own prompt: the target. The score is

        1 − KL(target ‖ swapped model) / KL(target ‖ the best prediction that ignores the donor)

    on pairs that had no part in finding the subspace. It is 1 for a perfect swap, and at most 0 for
    one that only erases the model's own answer.

    Args:
        model: a model with heads, perhaps with interventions applied; or a `Series` or a `Sweep`,
            which add the dimension `step` and the sweep's axes.
        data: a task, by default a series' own. Or prompts, as tokens or text, with `donors` and
            `answers`.
        variable: one of the task's `variables()`: the "posterior" over components, Bayes's own
            "answer", or the "belief" over hidden states. Or a `Variable` of your own. By default
            "belief" where the task has it, and else "posterior".
        donors: for prompts of your own, one donor for each. Swap in both directions.
        answers: for each of your prompts the pair (its own answer, the answer that it should give
            after the swap). Each is a token, a word, or a list of them. Only these two compete.
        after: the depth: "embed", "1.*" for the stream after the heads of layer 1, or "mlp1". A list
            or "all" gives the dimension `after`. By default after the last layer's heads.
        at: the positions that are swapped, such as 1, "-3:" or ":". Prompts and donors must have
            equally many. By default the position that predicts.
        positions: the last of these predicts. By default a prompt's last, and for a task the last
            that has a target.
        rank: the dimensions of the subspace. By default as many as the variable has values, up to
            half of the stream's; for prompts of your own, 1.
        subspace: by default it is learnt, by gradient descent on the KL. "probe" takes the directions
            of a linear probe for the variable, or for the expected answers. Or give vectors
            `[d_model, rank]`, such as an earlier `basis` or the `direction` of `probe` at one depth.
            All your pairs are then scored.
        steps: how many steps of gradient descent learn the subspace.
        pad_token: padding to remove from the prompts; -1 for none. By default the tokenizer's own.
        bos: whether text gets the tokenizer's start token. By default as the tokenizer does.
        n_sequences: how many pairs of a task are scored. Three times as many other sequences find
            the subspace. Of your own prompts, half find it and half score it.
        seed: seeds the sampled data, the split, and the random subspaces.

    Returns:
        `score`, with a 95% interval; `score_random`, of random subspaces of the same rank;
        `score_unswapped`; and `score_own`, of the intact model for its prompts' own answers, which a
        swap seldom beats. `cost`, by how many nats the KL from the right answer on ordinary prompts
        rises when the subspace is held at its mean, beside `cost_random`. `verdict`, which is
        "supported" if the intervals show a score above 0.5, a lead of 0.1 over the random subspaces
        and a cost above 0; under 20 independent pairs are "inconclusive". `basis[d_model, rank]`,
        with orthonormal columns. `accuracy`, the share of pairs on which the likeliest output is the
        target's; `kl_blind`, the denominator of the score; and `n_pairs`, how many were scored.

    Example:
        >>> task = ml.MarkovMixture(n_chains=3, length=16)
        >>> model = ml.circuits.retrieval_model(task)
        >>> result = ml.interchange(model, task, after="1.*", steps=40, n_sequences=60)
        >>> result["verdict"].item(), result["basis"].dims
        ('supported', ('d_model', 'rank'))
    """
    after = plain(after)
    search, asked = Search(rank, subspace, steps, seed), _asked_depths(after)
    data, donors = tokenised(data, model), tokenised(donors, model)
    language = language_if(model, answers)
    shared: dict[str, Any] = {"at": at, "learns": search.learns, "seed": seed}

    def prepare(own: Task | None) -> Analysis:
        source = task_or_default(data, own, "a task or prompts")
        settings = {"subspace": digest_of(search.subspace)}
        require_one_kind(source, variable, donors, answers, "donors")
        if isinstance(source, Task):
            name, chosen = named_variable(source, variable)
            split = pairs_of_task(
                source, chosen, positions=positions, n_pairs=n_sequences, **shared
            )
            settings |= {"variable": name, "task": describe_task(source)}
        else:
            prompts, others = (
                as_batch(each, pad_token=pad_token, bos=bos, language=language)
                for each in (source, donors)
            )
            read = select(-1 if positions is None else positions, prompts.mask)
            tokens = answer_tokens(answers, prompts, read, language)
            split = given_pairs(prompts, others, tokens, read, positions=positions, **shared)
            settings |= {"data": describe_data(source, prompts), "answers": tokens}
            settings |= {"donors": describe_data(donors, others)}

        def analyse(predictor: Any) -> xr.Dataset:
            every = depths(Caller(predictor).backend) if asked == ["all"] else asked
            names = list(every or [default_depth(predictor)])
            by_depth = {name: search(predictor, name, split).as_dataset() for name in names}
            result = stack(by_depth, "after", names).assign(n_pairs=len(split.held_out))
            variables = {str(name): array for name, array in result.items()}
            return make_result("interchange", variables, settings=settings)

        return analyse

    result = lift(model, prepare)
    one_depth = after is None or (isinstance(after, str) and after != "all")
    return result.squeeze("after") if one_depth and result.sizes.get("after") == 1 else result


def _asked_depths(after: Any) -> list[str]:
    if after is None:
        return []
    names = list(after) if isinstance(after, list | tuple) and after else [after]
    if names != ["all"]:
        for name in names:
            require_depth(name)
    return list(dict.fromkeys(names))


def require_one_kind(source: Any, variable: Any, donors: Any, answers: Any, option: str) -> None:
    """A task with a variable, or prompts with donors and answers. `option` takes the donors."""
    if isinstance(source, Task):
        if donors is not None or answers is not None:
            raise MixlensError(
                f"a task makes its own pairs: give prompts as the data, or leave out {option} and "
                "answers"
            )
    elif donors is None or answers is None or variable is not None:
        raise MixlensError(
            f"prompts of your own need {option} and answers, and no variable: give each a donor, and "
            "the pair (its own answer, the answer after the swap). Or give a task as the data"
        )
