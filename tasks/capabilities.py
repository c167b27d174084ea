"""What only some tasks offer. An analysis asks for these protocols, never for a class.

The file ends with `counterfactuals`, which serves the tasks that don't make their own.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from numpy.typing import ArrayLike
from torch import Tensor

from mixlens.errors import MixlensError, require_choice
from mixlens.seeds import derive_seed, stream
from mixlens.tasks.dyck.strings import Grammar
from mixlens.tasks.statistics import Statistic
from mixlens.tasks.task import IGNORE, Batch, Predictor, Task, require_discrete

_CANDIDATES = 1024  # sequences among which a counterfactual is chosen


@runtime_checkable
class Tempered(Protocol):
    """A task whose posterior can be tempered."""

    def tempered(self, temperature: float) -> Predictor:
        """The posterior predictive with likelihoods raised to 1 / temperature."""


@runtime_checkable
class Mixed(Protocol):
    """A task that gives each component's predictions and likelihood."""

    @property
    def component_names(self) -> Sequence[str]:
        """In the order of `batch.component`."""

    @property
    def prior(self) -> Float[Tensor, "component"]:
        """The probability of each component."""

    def component_log_probs(
        self, tokens: Int[Tensor, "batch pos"]
    ) -> Float[Tensor, "batch pos component vocab"]:
        """What each component predicts after each token."""

    def log_likelihoods(
        self, tokens: Int[Tensor, "batch pos"]
    ) -> Float[Tensor, "batch pos component"]:
        """log p(x₀…xₜ | component), up to a term that the components share."""


@runtime_checkable
class Encoded(Protocol):
    """A task whose input tokens are not simply its outputs. Symbol i is `scored_tokens[i]`."""

    def encode(self, states: Int[Tensor, "batch symbol_pos"]) -> Int[Tensor, "batch pos"]:
        """Symbols as the tokens that a predictor reads."""

    def decode(self, tokens: Int[Tensor, "batch pos"]) -> Int[Tensor, "batch symbol_pos"]:
        """The symbols that `tokens` stand for, without a start token."""


@runtime_checkable
class Believing(Protocol):
    """A task with a hidden state. It may name the states in `belief_names`."""

    def belief(self, tokens: Int[Tensor, "batch pos"]) -> Float[Tensor, "batch pos state"]:
        """The posterior over the hidden states after each token."""


@runtime_checkable
class Prompted(Protocol):
    """A task that writes prompts of any length. `Grammatical.prompts` has other arguments."""

    def prompts(self, n: int, length: int, *, seed: int = 0) -> Batch:
        """`n` prompts of `length` symbols."""


@runtime_checkable
class Redrawn(Protocol):
    """A task whose components can be drawn again, which gives a control for memorisation."""

    def with_fresh_components(self, *, seed: int = 0) -> Task:
        """The same task with as many other components, none of which a model was trained on."""


@runtime_checkable
class Summarised(Protocol):
    """A task that names statistics of its contexts, for `statistics_used`."""

    def statistics(self) -> Mapping[str, Statistic | Callable[[Tensor], Tensor]]:
        """By name, the smallest first. A function maps tokens to `[batch, pos, feature]`."""


@runtime_checkable
class Exchangeable(Protocol):
    """A task under which all prompts that share a statistic are equally likely."""

    @property
    def sufficient_statistic(self) -> str:
        """The name of that statistic."""

    def reordered(
        self, tokens: Int[Tensor, "batch pos"], ends: Int[Tensor, "batch"], *, seed: int = 0
    ) -> Int[Tensor, "batch pos"]:
        """Each prompt, drawn again up to its position in `ends` from those with its statistic."""


@runtime_checkable
class DeviceSampled(Protocol):
    """A task that can draw its training data on a GPU."""

    @property
    def n_uniforms(self) -> int:
        """How many uniform numbers one sequence takes."""

    def sample_from(self, uniforms: Float[Tensor, "batch uniform"]) -> Batch:
        """Sequences distributed as those of `sample`, from float32 numbers uniform in [0, 1).

        Each is a function of its own row alone, is padded to `length`, and is on the device of
        `uniforms`. The batch needs no `truth`.
        """


def require_device_sampled(task: object) -> DeviceSampled:
    name = type(task).__name__
    if not isinstance(task, DeviceSampled):
        problem = f"a {name} lacks"
    elif inherits_another_sampler(task):
        problem = f"{name} has its own sample but only inherits"
    else:
        return task
    raise MixlensError(
        f'stream = "device" needs sample_from(uniforms) and n_uniforms, which {problem}: '
        'define them, or use stream = "host"'
    )


def inherits_another_sampler(task: DeviceSampled) -> bool:
    """Whether a subclass changed `sample` alone, so that `sample_from` may draw other data."""
    for owner in (task, *type(task).__mro__):
        if defined := {"sample", "sample_from"} & set(getattr(owner, "__dict__", ())):
            return defined == {"sample"}
    return False


class Roles(NamedTuple):
    """What a task calls its mechanisms and its diversity, from its mapping `roles`.

    The defaults apply to tasks without `roles`, and to results that didn't record them.

    Attributes:
        generalist: names of the mechanism that knows no training component; the first that the
            task has counts.
        diversity: names of the sweep axis that counts the training components.
        retrieval: names of the mechanism that retrieves a training component. A study of a task
            that gives one judges two claims: a threshold in diversity, and transience.
        threshold_paper: who reported the threshold for this task, to be cited with that claim.
        transience_paper: who reported transience.
        overtaking_paper: who reported that retrieval overtakes later with more diversity. That claim
            is judged only if this is given.
    """

    generalist: Sequence[str] = ("generalist", "BICL")
    diversity: Sequence[str] = ("n_chains", "n")
    retrieval: Sequence[str] = ()
    threshold_paper: Sequence[str] = ()
    transience_paper: Sequence[str] = ()
    overtaking_paper: Sequence[str] = ()


def roles_of(task: object) -> Roles:
    roles = getattr(task, "roles", None)
    # A user's class may have an unrelated attribute of this name.
    if not isinstance(roles, Mapping) or roles.keys().isdisjoint(Roles._fields):
        return Roles()
    listed = {role: [names] if isinstance(names, str) else names for role, names in roles.items()}
    for role, names in listed.items():
        require_choice("a key of the task's roles", role, Roles._fields)
        if not isinstance(names, Sequence) or {type(name) for name in names} != {str}:
            raise MixlensError(f"the task's roles[{role!r}] must be a name or names, not {names!r}")
    return Roles(**listed)


def belief_names(task: Believing, count: int) -> list[str]:
    return list(getattr(task, "belief_names", [f"state {index}" for index in range(count)]))


def components_of(task: Task, sample: Batch) -> tuple[list[str], Sequence[float]]:
    """The names and the prior of a task's components, from the task if it has them, or from a sample."""
    if sample.component is None:
        raise MixlensError("this task's batches don't say which component drew each: set component")
    names = [str(name) for name in getattr(task, "component_names", [])]
    names = names or [f"component {index}" for index in range(int(sample.component.max()) + 1)]
    return names, getattr(task, "prior", [1.0] * len(names))


def symbols_of(
    task: Task | None, tokens: Int[Tensor, "batch pos"]
) -> tuple[Int[Tensor, "batch symbol_pos"], Bool[Tensor, "batch symbol_pos"]]:
    """A copy of the prompts to edit, and which entries are scored symbols, not markers."""
    symbols = (task.decode(tokens) if isinstance(task, Encoded) else tokens).clone()
    if task is None or isinstance(task, Encoded):
        return symbols, torch.ones_like(symbols, dtype=torch.bool)
    return symbols, torch.isin(symbols, torch.tensor(task.scored_tokens))


def tokens_of(
    task: Task | None, symbols: Int[Tensor, "batch symbol_pos"]
) -> Int[Tensor, "batch pos"]:
    """The inverse of `symbols_of`."""
    return task.encode(symbols) if isinstance(task, Encoded) else symbols


@runtime_checkable
class Grammatical(Protocol):
    """A task whose completions are right or wrong."""

    @property
    def stop_token(self) -> int:
        """The token that ends a string."""

    @property
    def noise(self) -> str:
        """The kind of observation noise in the training strings, or "none"."""

    @property
    def component_grammars(self) -> Sequence[Grammar]:
        """In the order of `batch.component`."""

    @property
    def test_grammars(self) -> Mapping[str, Grammar]:
        """The grammars that score completions of OOD prompts, by name; the strictest is last."""

    def prompts(self, n: int, *, ood: bool = False, seed: int = 0) -> Batch:
        """Unfinished strings, of a training component or of the test language."""

    def generalized(self, noise: str, weighting: str) -> Predictor:
        """Bayes over the components with observation noise, which is defined on OOD prompts."""

    def chance(self, *, nested: bool = True) -> float:
        """The probability that uniform tokens complete an OOD prompt correctly."""

    def compositionality(self, *, nested: bool = True) -> float:
        """How far the training grammars determine the completion of an OOD prompt."""


@runtime_checkable
class Chains(Task, Encoded, Protocol):
    """A mixture of Markov chains that can draw more matrices."""

    matrices: Float[Tensor, "chain context state"]

    def fresh_matrices(self, n: int, *, seed: int = 0) -> Float[Tensor, "chain context state"]: ...


def order_of(task: object) -> int:
    """How many of the last symbols a mixture of chains depends on. Other tasks give 1."""
    if not isinstance(task, Chains):
        return 1
    _, contexts, k = task.matrices.shape
    return round(math.log(contexts, k))


def require_chains(task: object, analysis: str = "this") -> Chains:
    """First-order chains."""
    if not isinstance(task, Chains):
        raise MixlensError(f"this needs a mixture of Markov chains, not a {type(task).__name__}")
    if (order := order_of(task)) > 1:
        raise MixlensError(
            f"{analysis} is defined for first-order chains, but the task has order = {order}: "
            "use decompose or statistics_used, which take any order"
        )
    return task


@runtime_checkable
class Flips(Task, Mixed, Protocol):
    """A task of two scored tokens that can write prompts of any bias, and of a two-state chain."""

    biases: Float[Tensor, "coin"]

    def prompts(self, n: int, length: int, *, bias: ArrayLike | None, seed: int) -> Batch: ...

    def markov_prompts(
        self, n: int, length: int, *, stay: tuple[float, float], seed: int
    ) -> Batch: ...


def require_flips(task: object) -> Flips:
    if not isinstance(task, Flips):
        raise MixlensError(f"this needs a task of coin flips, not a {type(task).__name__}")
    return task


@runtime_checkable
class IndependentDraws(Task, Protocol):
    """A mixture in which each component draws its symbols independently, as a coin or an urn does."""

    @property
    def distributions(self) -> Float[Tensor, "component symbol"]:
        """Each component's probability of each of the `scored_tokens`."""

    def fresh_distributions(self, n: int, *, seed: int = 0) -> Float[Tensor, "component symbol"]:
        """Those of `n` components outside the mixture."""

    def draws(
        self, n: int, distributions: Float[Tensor, "batch symbol"] | None = None, *, seed: int = 0
    ) -> Int[Tensor, "batch pos"]:
        """`n` prompts of the full length, one from each distribution; by default from fresh ones."""


def counterfactuals(task: Task, batch: Batch, kind: str = "component", *, seed: int = 0) -> Batch:
    """For each prompt, another of the same length that differs from it in one respect.

    A task with a method `counterfactuals(batch, kind, seed=)` makes its own.

    Args:
        task: the task that the prompts belong to.
        batch: the prompts, as from `task.sample`.
        kind: "component" draws it from another component: of a thousand sequences, the one whose
            symbol counts are nearest to the prompt's. "shuffled" permutes the symbols before the
            last, which keeps their counts and destroys their order. Chains of a higher order keep
            their whole last context in place.
        seed: the random seed.

    Returns:
        A `Batch` of the same shape and mask, without targets, components or truth.

    Example:
        >>> task = ml.MarkovMixture(length=12)
        >>> batch = task.sample(4)
        >>> shuffled = ml.counterfactuals(task, batch, "shuffled")
        >>> torch.equal(shuffled.tokens.sort().values, batch.tokens.sort().values)
        True
    """
    if hasattr(task, "counterfactuals"):
        own: Batch = task.counterfactuals(batch, kind, seed=seed)
        return own
    require_choice("the kind of counterfactual", kind, ["component", "shuffled"])
    advice = "give your own pairs, or give the task a method counterfactuals(batch, kind, seed=)"
    require_discrete(f'the counterfactual "{kind}"', batch, advice)
    change = shuffled_tokens if kind == "shuffled" else _of_another_component
    return with_tokens(batch, change(task, batch, seed))


def with_tokens(batch: Batch, tokens: torch.Tensor) -> Batch:
    """The batch with other prompts, whose targets, components and truth are unknown."""
    targets = torch.full_like(tokens, IGNORE)
    return replace(batch, tokens=tokens, targets=targets, component=None, truth=None)


def shuffled_tokens(task: Task, batch: Batch, seed: int) -> torch.Tensor:
    symbols, movable = symbols_of(task, batch.tokens)
    lengths = batch.mask.sum(dim=1) - (batch.tokens.shape[1] - symbols.shape[1])
    kept = order_of(task)
    for row, length in enumerate(lengths.tolist()):
        places = movable[row, : max(0, length - kept)].nonzero()[:, 0]
        order = stream(seed, "shuffle", row).permutation(len(places))
        symbols[row, places] = symbols[row, places[order]]
    return tokens_of(task, symbols)


def _of_another_component(task: Task, batch: Batch, seed: int) -> torch.Tensor:
    if batch.component is None:
        raise MixlensError("plain tokens have no known component: give a task, or your own pairs")
    pool = task.sample(_CANDIDATES, seed=derive_seed(seed, "counterfactuals"))
    assert pool.component is not None
    pool_symbols, symbols = (symbols_of(task, part.tokens)[0].numpy() for part in (pool, batch))
    width = int(max(pool_symbols.max(), symbols.max())) + 1
    offset, chosen = batch.tokens.shape[1] - symbols.shape[1], np.empty(len(batch), dtype=np.int64)
    lengths, pool_lengths = batch.mask.sum(dim=1).numpy(), pool.mask.sum(dim=1).numpy()
    for length in np.unique(lengths):
        prefixes = pool_symbols[:, : length - offset]
        counts = np.stack([np.bincount(prefix, minlength=width) for prefix in prefixes])
        for row in np.flatnonzero(lengths == length):
            distance = abs(counts - np.bincount(symbols[row, : length - offset], minlength=width))
            other = (pool.component != batch.component[row]).numpy()
            if not other.any():
                raise MixlensError('this task has no other component: use "shuffled"')
            # A sequence that is too short is the last resort, and is filled up by repeating it.
            cost = distance.sum(axis=1) + 4 * length * (length - pool_lengths).clip(min=0)
            chosen[row] = np.where(other, cost, np.inf).argmin()
    places = torch.arange(batch.tokens.shape[1]).expand(len(batch), -1)
    period = (torch.from_numpy(pool_lengths[chosen])[:, None] - 1).clamp(min=1)
    places = F.pad(1 + (places[:, 1:] - 1) % period, (1, 0))
    return pool.tokens[chosen].gather(1, places)
