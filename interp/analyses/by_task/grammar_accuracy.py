"""How often completions obey the grammar, for a predictor and for the generalized Bayes models."""

from functools import cache
from typing import Any, cast

import numpy as np
import torch.nn.functional as F
import xarray as xr

from mixlens.errors import MixlensError
from mixlens.interp.analyses.heads.component_scores import N_PROMPTS, completed
from mixlens.interp.decoding.decode import decode
from mixlens.interp.inputs.options import Seed, Sequences
from mixlens.interp.lifting.declaring import analysis
from mixlens.interp.lifting.lift import Analysis, Source, lift, task_or_default
from mixlens.interp.results.provenance import make_result
from mixlens.interp.stats import bootstrap
from mixlens.seeds import derive_seed
from mixlens.signatures import Count
from mixlens.tasks.capabilities import Grammatical
from mixlens.tasks.dyck.bayes import WEIGHTINGS
from mixlens.tasks.dyck.grammars import Grammar
from mixlens.tasks.dyck.rules import NOISES
from mixlens.tasks.storage import describe_task
from mixlens.tasks.task import Batch, Predictor, Task, require_task

ID = "training"


class Examiner:
    """A task's prompts, and the marking of their completions."""

    def __init__(self, task: Task, n: int, seed: int) -> None:
        if not isinstance(require_task(task), Grammatical):
            raise MixlensError(f"a {type(task).__name__} has no grammars: give a Dyck mixture")
        self.task, self._seed = cast(Any, task), seed
        self.languages = [ID, *self.task.test_grammars]
        self.id, self.ood = (self.task.prompts(n, ood=ood, seed=seed) for ood in (False, True))
        self.validation = self.task.prompts(n, seed=derive_seed(seed, "validation"))

    def marks(self, predictor: Predictor, fixed: int | None = None) -> bootstrap.Array:
        """`[prompt, language]`: 1 for a right completion."""
        tested = self._obeyed(predictor, self.ood, list(self.task.test_grammars.values()), fixed)
        return np.column_stack([self.in_training(predictor, self.id, fixed), tested]).astype(float)

    def in_training(self, predictor: Predictor, prompts: Batch, fixed: int | None = None) -> Any:
        return self._obeyed(predictor, prompts, self.task.component_grammars, fixed).any(axis=1)

    def _obeyed(
        self, predictor: Predictor, prompts: Batch, grammars: list[Grammar], fixed: int | None
    ) -> np.ndarray:
        if fixed is None:
            strings = completed(predictor, self.task, prompts, grammars, self._seed)
        else:
            brackets = set(self.task.scored_tokens) - {self.task.stop_token}
            strings = decode(
                predictor, prompts, max_new_tokens=fixed, allowed=brackets, seed=self._seed
            ).tokens
            strings = F.pad(strings, (0, 1), value=self.task.stop_token)
        return np.column_stack([grammar.accepts(strings) for grammar in grammars])


@analysis()
def grammar_accuracy(
    predictor: Source,
    task: Task | None = None,
    *,
    baselines: bool = True,
    bayes_tokens: Count | None = None,
    n_sequences: Sequences = N_PROMPTS,
    seed: Seed = 0,
) -> xr.Dataset:
    """The share of prompts whose greedy completion, up to EOS, obeys the grammar.

    The language "training" has ID prompts, and accepts a string of any component. "not nested" and
    "nested" mark the same completions of OOD prompts. A completion without EOS is wrong.

    Args:
        baselines: also score the generalized Bayes models on these prompts.
        bayes_tokens: score the Bayes models after exactly this many brackets, without EOS. The
            paper has 5.
        n_sequences: the size of each of the ID, the OOD and the validation prompts.

    Returns:
        `accuracy[language]`; `validation`, the accuracy on other ID prompts, for `select_runs`;
        `chance[language]` and `compositionality[language]`; the task's `n_components`,
        `types_per_component` and `training_noise`; and
        `bayes_accuracy[bayes_noise, weighting, language]`, of `task.generalized(noise, weighting)`.

    Example:
        >>> task = ml.DyckMixture(max_brackets=16)
        >>> result = ml.grammar_accuracy(task.generalized(), task, baselines=False, n_sequences=10)
        >>> result["language"].values.tolist()
        ['training', 'not nested', 'nested']
    """

    def prepare(own: Task | None) -> Analysis:
        examiner = Examiner(task_or_default(task, own), n_sequences, seed)
        coords, settings = {"language": examiner.languages}, {"task": describe_task(examiner.task)}
        if baselines:
            room = examiner.task.length - examiner.ood.tokens.shape[1]
            if bayes_tokens is not None and bayes_tokens > room:
                raise MixlensError(
                    f"bayes_tokens is {bayes_tokens}, but a string has room for {room}: lower it"
                )
            coords |= {"bayes_noise": list(NOISES[1:]), "weighting": list(WEIGHTINGS)}

        @cache
        def fixed() -> dict[str, Any]:
            of_bayes = _of_bayes(examiner, bayes_tokens, seed) if baselines else {}
            return _of_the_task(examiner) | of_bayes

        def analyse(model: Any) -> xr.Dataset:
            accuracy = bootstrap.mean(examiner.marks(model), seed=seed)
            variables = accuracy.variables("accuracy", ["language"])
            variables["validation"] = examiner.in_training(model, examiner.validation).mean()
            return make_result("grammar_accuracy", variables | fixed(), coords, settings=settings)

        return analyse

    return lift(predictor, prepare)


def _of_the_task(examiner: Examiner) -> dict[str, Any]:
    task = examiner.task
    nestings = [grammar.nested for grammar in task.test_grammars.values()]
    measures = {"chance": task.chance, "compositionality": task.compositionality}
    variables: dict[str, Any] = {
        name: ("language", [np.nan, *(measure(nested=nested) for nested in nestings)])
        for name, measure in measures.items()
    }
    sizes = [len(grammar.types) for grammar in task.component_grammars]
    variables |= {"n_components": len(sizes), "types_per_component": np.mean(sizes)}
    return variables | {"training_noise": task.noise}


def _of_bayes(examiner: Examiner, fixed: int | None, seed: int) -> dict[str, Any]:
    marks = [
        [examiner.marks(examiner.task.generalized(noise, rule), fixed) for rule in WEIGHTINGS]
        for noise in NOISES[1:]
    ]
    accuracy = bootstrap.mean(np.moveaxis(np.array(marks), 2, 0), seed=seed)
    return accuracy.variables("bayes_accuracy", ["bayes_noise", "weighting", "language"])
