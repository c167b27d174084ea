"""The variables of a task: what a model may compute on the way to its prediction."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from jaxtyping import Float, Shaped
from torch import Tensor

from mixlens.errors import MixlensError
from mixlens.tasks.capabilities import Mixed
from mixlens.tasks.output import output_of
from mixlens.tasks.sampling import in_chunks
from mixlens.tasks.task import Task

Prompts = Shaped[Tensor, "batch pos ..."]


@dataclass(frozen=True)
class Variable:
    """Something that a prompt determines, and how the prediction depends on it.

    When a prompt gets the variable of a donor, it should predict
    `value(donor) @ predictions(prompt)`. Both functions get prompts of equal length, which end at
    the position that predicts.

    Attributes:
        value: from tokens to `[batch, value]`, the probability of each value of the variable.
        predictions: from tokens to `[batch, value, scored]`, what is predicted under each value: the
            probabilities of the task's `scored_tokens`, or the mean of a real-valued target. If that
            is the same for all prompts, `[value, scored]` will do.

    Example:
        >>> task = ml.MarkovMixture(n_chains=3, length=16)
        >>> posterior, tokens = task.variables()["posterior"], task.sample(5).tokens
        >>> own = posterior.value(tokens)[:, None] @ posterior.predictions(tokens)
        >>> torch.allclose(own[:, 0], task.bayes(tokens)[:, -1].exp(), atol=1e-5)
        True
    """

    value: Callable[[Prompts], Float[Tensor, "batch value"]]
    predictions: Callable[[Prompts], Float[Tensor, "*batch value scored"]]


def variables_of(task: Task) -> dict[str, Variable]:
    """Those that follow from a task's other members, and those that it declares in `variables()`."""
    declared = task.variables() if callable(getattr(task, "variables", None)) else {}  # type: ignore[attr-defined]
    for name, variable in declared.items():
        if not isinstance(variable, Variable):
            raise MixlensError(f"the task's variable {name} must be an ml.Variable")
    return {**derived_variables(task), **declared}


def derived_variables(task: Task) -> dict[str, Variable]:
    """Any task has "answer", its Bayes prediction. A mixture also has "posterior"."""
    answer = {"answer": Variable(partial(_answer, task), partial(_identity, task))}
    if not isinstance(task, Mixed):
        return answer
    posterior = Variable(partial(_posterior, task), partial(_component_predictions, task))
    return {"posterior": posterior, **answer}


def _expected(task: Task, outputs: Float[Tensor, "*shape vocab"]) -> Float[Tensor, "*shape scored"]:
    output = output_of(task)
    return output.expected(output.normalised(outputs, task.scored_tokens))


def _answer(task: Task, tokens: Prompts) -> Float[Tensor, "batch scored"]:
    return _expected(task, task.bayes(tokens)[:, -1])


def _identity(task: Task, tokens: Prompts) -> Float[Tensor, "scored scored"]:
    return torch.eye(len(task.scored_tokens))


def _posterior(task: Mixed, tokens: Prompts) -> Float[Tensor, "batch component"]:
    def at_the_end(rows: Tensor) -> Tensor:
        return (task.log_likelihoods(rows)[:, -1] + task.prior.log()).softmax(dim=1).float()

    return in_chunks(at_the_end, tokens.shape[1] * len(task.prior), tokens)


def _component_predictions(task: Task, tokens: Prompts) -> Float[Tensor, "batch component scored"]:
    assert isinstance(task, Mixed)

    def at_the_end(rows: Tensor) -> Tensor:
        outputs = task.component_log_probs(rows)[:, -1]
        # A component that rules the prompt out has no prediction. It gets the null.
        undefined = ~outputs[..., list(task.scored_tokens)].amax(dim=-1, keepdim=True).isfinite()
        return _expected(task, outputs.masked_fill(undefined, 0))

    return in_chunks(at_the_end, tokens.shape[1] * len(task.prior) * task.d_vocab_out, tokens)
