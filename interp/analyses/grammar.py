"""How often completions obey the grammar, for a predictor and for the generalized Bayes models."""

from functools import cache
from typing import Annotated, Any, Literal, cast

import numpy as np
import torch.nn.functional as F
import xarray as xr
from annotated_types import Ge, Lt

from mixlens.errors import MixlensError
from mixlens.interp import bootstrap
from mixlens.interp.analyses.component_scores import N_PROMPTS, completed
from mixlens.interp.axes import require, seed_axes
from mixlens.interp.declaring import analysis
from mixlens.interp.decoding import decode
from mixlens.interp.inputs.options import Seed, Sequences
from mixlens.interp.lift import Analysis, Source, lift, task_or_default
from mixlens.interp.results import make_result, provenance, with_provenance
from mixlens.seeds import derive_seed
from mixlens.signatures import Count
from mixlens.tasks.capabilities import Grammatical
from mixlens.tasks.dyck.automaton import NOISES
from mixlens.tasks.dyck.bayes import WEIGHTINGS
from mixlens.tasks.dyck.strings import Grammar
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
    model: Source,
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
        model: a model or any function from tokens to logits; or a `Series` or a `Sweep`, which add
            the dimension `step` and the sweep's axes.
        task: the task that the model was trained on. A series or a sweep knows its own.
        baselines: also score the generalized Bayes models on these prompts.
        bayes_tokens: score the Bayes models after exactly this many brackets, without EOS. The
            paper has 5.
        n_sequences: the size of each of the ID, the OOD and the validation prompts.
        seed: seeds the sampled data, any noise, and the resampling behind the intervals.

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

        def analyse(predictor: Any) -> xr.Dataset:
            accuracy = bootstrap.mean(examiner.marks(predictor), seed=seed)
            variables = accuracy.variables("accuracy", ["language"])
            variables["validation"] = examiner.in_training(predictor, examiner.validation).mean()
            return make_result("grammar_accuracy", variables | fixed(), coords, settings=settings)

        return analyse

    return lift(model, prepare)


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


Rule = Literal["id", "ood", "last"]
Threshold = Annotated[float, Ge(0), Lt(1)]
THRESHOLD = 0.8
TRANSFORMER = "transformer"
_RULES = {
    "id": "the latest checkpoint with the best ID validation accuracy",
    "ood": "the latest checkpoint with the best nested OOD test accuracy, which leaks the test",
    "last": "the last checkpoint",
}


@analysis()
def select_runs(
    result: xr.Dataset, *, rule: Rule = "id", threshold: Threshold = THRESHOLD
) -> xr.Dataset:
    """Choose one checkpoint of each run, and mark the runs that learned their training data.

    Args:
        result: a result of `grammar_accuracy`.
        rule: "id" takes the best ID validation accuracy, and of equals the latest. "ood" is the
            paper's: the best nested OOD accuracy, which is then an overestimate. Or "last".
        threshold: a run is `kept` if that checkpoint's ID validation accuracy is above this.

    Returns:
        The result without the dimension `step`, and with `selected_step`, `kept`, and `rule`, a
        sentence that says how they were chosen.

    Example:
        >>> task = ml.DyckMixture(max_brackets=16)
        >>> result = ml.grammar_accuracy(task.generalized(), task, baselines=False, n_sequences=10)
        >>> ml.select_runs(result, threshold=0.5)["kept"].item()
        True
    """
    require(result, "validation", "grammar_accuracy")
    if "kept" in result:
        raise MixlensError("this result is already a selection: give that of grammar_accuracy")
    chosen, how = result, "the given checkpoint"
    if "step" in result.dims:
        merit = {
            "id": result["validation"],
            "ood": result["accuracy"].isel(language=-1, drop=True),
            "last": 0 * result["validation"],
        }[rule]
        order = xr.DataArray(np.arange(len(merit["step"])), dims="step")
        best = (merit == merit.max("step")) * order
        chosen, how = result.isel(step=best.argmax(["step"])["step"]), _RULES[rule]
        step, chosen = chosen["step"].drop_vars("step"), chosen.drop_vars("step")
        chosen = chosen.assign(selected_step=step.where(chosen["validation"].notnull()))
    sentence = f"{how}; runs with an ID validation accuracy of {threshold} or less are left out"
    chosen = chosen.assign(kept=chosen["validation"] > threshold, rule=sentence)
    return with_provenance(chosen, selection={"rule": rule, "threshold": threshold})


@analysis()
def accuracy_table(
    result: xr.Dataset,
    *,
    rule: Rule = "id",
    threshold: Threshold = THRESHOLD,
) -> xr.Dataset:
    """Figures 5 and 10 of the Bayes paper, from a result of `grammar_accuracy`.

    Checkpoints are chosen by `select_runs`. A sweep's axis `noise` becomes a kind of transformer.

    Args:
        result: a result of `grammar_accuracy`.
        rule: "id" takes the best ID validation accuracy, and of equals the latest. "ood" is the
            paper's: the best nested OOD accuracy, which is then an overestimate. Or "last".
        threshold: a run is `kept` if that checkpoint's ID validation accuracy is above this.

    Returns:
        `accuracy[model, <axes>, language]`, the mean over the seeds that are kept, and `spread`,
        their sample standard deviation; `n_kept` and `n_left_out`; `chance`, `compositionality` and
        `rule`. The Bayes models have no seeds, and so no spread.

    Example:
        >>> task = ml.DyckMixture(max_brackets=16)
        >>> result = ml.grammar_accuracy(task.generalized(), task, baselines=False, n_sequences=10)
        >>> ml.accuracy_table(result)["accuracy"].dims
        ('model', 'language')
    """
    runs = select_runs(result, rule=rule, threshold=threshold)
    runs = runs if seed_axes(runs) else runs.expand_dims(seed=[0])
    seeds, kept = seed_axes(runs), runs["accuracy"].where(runs["kept"])
    count = runs["kept"].sum(seeds)
    present = (
        runs["run_status"] != "missing" if "run_status" in runs else xr.ones_like(runs["kept"])
    )
    variance = ((kept - kept.mean(seeds)) ** 2).sum(seeds) / (count - 1).where(count > 1)
    trained = xr.Dataset({"accuracy": kept.mean(seeds), "spread": variance**0.5, "n_kept": count})
    trained["n_left_out"] = (present & ~runs["kept"]).sum(seeds)
    models = {TRANSFORMER: trained}
    if "noise" in trained.dims:
        noises = trained["noise"].values
        models = {model_name(noise): trained.sel(noise=noise, drop=True) for noise in noises}
    shared = [dim for dim in (*seeds, "noise") if dim in runs.dims]
    if "bayes_accuracy" in runs:
        bayes = runs["bayes_accuracy"].mean(shared)
        for noise, weighting in np.ndindex(bayes.sizes["bayes_noise"], bayes.sizes["weighting"]):
            one = bayes.isel(bayes_noise=noise, weighting=weighting)
            name = model_name(one["bayes_noise"].item(), one["weighting"].item())
            models[name] = one.reset_coords(drop=True).to_dataset(name="accuracy")
    table = xr.concat(list(models.values()), "model", data_vars="all")
    table = table.assign_coords(model=list(models))
    table = table.assign({name: runs[name].mean(shared) for name in ("chance", "compositionality")})
    table = table.assign(rule=runs["rule"].values.flat[0]).transpose("model", ..., "language")
    return with_provenance(table, **provenance(runs) | {"analysis": "accuracy_table"})


def model_name(noise: str, weighting: str | None = None) -> str:
    kind = TRANSFORMER if weighting is None else f"Bayes ({weighting})"
    return kind if noise == "none" else f"{kind}, {noise} noise"
