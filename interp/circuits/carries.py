"""The hypothesis that a subspace of the residual stream carries a variable."""

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Any

from mixlens.interp.analyses.interchange import MIN_SCORE, STEPS, Search, Steps, require_one_kind
from mixlens.interp.circuits.circuit import Circuit
from mixlens.interp.circuits.hypotheses import Hypothesis
from mixlens.interp.circuits.trial import Trial
from mixlens.interp.inputs.positions import Positions
from mixlens.interp.interventions.pairs import Split, given_pairs, named_variable, pairs_of_task
from mixlens.interp.interventions.prompts import Prompts
from mixlens.interp.interventions.stream import Vectors, require_depth
from mixlens.interp.interventions.values import frozen_positions, with_digests
from mixlens.interp.verdicts import Criterion
from mixlens.signatures import Count, Fraction
from mixlens.tasks.task import Task
from mixlens.tasks.variables import Variable


@dataclass(frozen=True, repr=False)
class Carries(Hypothesis):
    """At one depth, a subspace of the residual stream carries a variable, as `interchange` tests it.

    Its swap must reach `score`, lead that of random subspaces by 0.1, and its removal must harm
    ordinary predictions. For prompts of your own, give `check` their donors as `reference`, and
    `answers`: each prompt's own, and the one that it should give after the swap.

    Attributes:
        circuit: the parts that wrote last: "embed", all heads of a layer as "1.*", or "mlp1".
        variable: the name of one of the task's, or a `Variable`. By default "belief" where the task
            has it, and else "posterior".
        rank: the dimensions of a subspace that is learnt; by default as in `interchange`.
        subspace: vectors `[d_model, rank]` to test, or "probe". By default it is learnt, on other
            prompts than those that test it.
        at: the positions that are swapped. By default the one that predicts.
        steps: how many steps of gradient descent learn the subspace.
        score: the least score, where 1 is a perfect swap and 0 is ignoring the donor.

    Example:
        >>> task = ml.MarkovMixture(n_chains=3, length=16)
        >>> claim = ml.circuits.Carries("1.*", "posterior", steps=40)
        >>> ml.check(claim, ml.circuits.retrieval_model(task), task)["verdict"].item()
        'supported'
    """

    circuit: str
    variable: str | Variable | None = None
    _: KW_ONLY
    rank: Count | None = None
    subspace: str | Vectors | None = None
    at: Positions = None
    steps: Steps = STEPS
    score: Fraction = MIN_SCORE

    def __post_init__(self) -> None:
        require_depth(self.circuit)
        super().__post_init__()
        object.__setattr__(self, "subspace", Search(self.rank, self.subspace).subspace)
        object.__setattr__(self, "at", frozen_positions(self.at))

    def __repr__(self) -> str:
        return with_digests(self, "subspace")

    def prepare(self, prompts: Prompts) -> tuple[Search, Split]:
        options, source, scoring = prompts.options, prompts.source, prompts.scoring
        search = Search(self.rank, self.subspace, self.steps, options.seed)
        shared: dict[str, Any] = {"at": self.at, "positions": options.positions}
        shared |= {"learns": search.learns, "seed": options.seed}
        # With a task, a reference and answers are there for other hypotheses.
        if isinstance(source, Task):
            variable = named_variable(source, self.variable)[1]
            return search, pairs_of_task(source, variable, n_pairs=options.n_sequences, **shared)
        require_one_kind(source, self.variable, options.reference, scoring.answers, "reference")
        batches = prompts.batch, prompts.reference
        return search, given_pairs(*batches, scoring.answers or [], scoring.chosen, **shared)

    def criteria(self, circuit: Circuit, trial: Trial) -> Iterable[Criterion]:
        search, split = self.prepared(trial.prompts)
        yield from search(trial.model, self.circuit, split).criteria(self.score)
