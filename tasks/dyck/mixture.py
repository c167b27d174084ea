"""A mixture of Dyck languages."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from jaxtyping import Float, Int
from numpy.typing import ArrayLike
from torch import Tensor

from mixlens.errors import MixlensError, require_choice, require_integer
from mixlens.seeds import stream
from mixlens.signatures import Count
from mixlens.tasks.dyck.automaton import (
    NOISES,
    Ints,
    Noise,
    Rules,
    balanced_weights,
    build_rules,
    generate,
    generate_on_device,
    membership,
    uniforms_needed,
)
from mixlens.tasks.dyck.bayes import (
    PAPER_TEMPERATURE,
    WEIGHTINGS,
    Generalist,
    WeightedComponents,
    as_log_probs,
    read_all,
)
from mixlens.tasks.dyck.strings import (
    BRACKETS,
    EOS,
    FIRST,
    OPENERS,
    PAD,
    SOS,
    Alphabet,
    Grammar,
    chance,
    compositionality,
    padded,
    vocabulary_size,
)
from mixlens.tasks.mixture import BuiltInMixture
from mixlens.tasks.sampling import Array, component_prior, draw
from mixlens.tasks.task import IGNORE, Batch, Predictor, require_sample_size, require_size

MAX_BRACKETS = 2048
_BALANCED_LENGTH = 6


class DyckMixture(BuiltInMixture):
    """Each sequence is SOS (0), a nested string over one component's brackets, and EOS (1).

    PAD is 2, and `( ) [ ] { } < >` are 3 to 10. Within a component, types are weighted so that all
    are about equally frequent in the mixture. OOD sequences are whole strings of the nested test
    language, without noise. On a prompt that no component can give, `bayes` raises an error.

    Args:
        components: each one's bracket types, as `["()[]", "(){}", "[]{}"]`.
        prior: the probability of each component; uniform by default.
        test: the types of the OOD language; by default all those of the components.
        max_brackets: the most brackets in a string. Open brackets are closed before the limit.
        close: the probability of closing a bracket, while one is open.
        end: the probability of EOS, once all are closed.
        noise: what a component does with the other types. "uninformative" emits each of their
            tokens at `noise_rate`, without a rule. "informative" opens them at `noise_rate`, pushes
            nine in ten on its stack, and emits a wrong closer at a tenth of the rate.
        noise_rate: by default 0.005, or for "informative" the rate at which nine strings in ten
            obey the rules of the unseen types.
        brackets: the characters of the types, in pairs. The default goes on with aA to zZ.

    Attributes:
        type_weights: `[component, type]`, each type's share of a component's openers.

    Example:
        >>> task = ml.DyckMixture(["()[]", "(){}"], max_brackets=16)
        >>> task.from_text("([").tokens
        tensor([[0, 3, 5]])
    """

    kind = "dyck"
    component_noun = "language"
    about = (
        "Each sequence is a string of balanced brackets from one of several languages, each with "
        "its own selection of the kinds of bracket. The model is then asked to complete strings "
        "that mix brackets which it never saw together."
    )
    papers = (
        "Ujváry et al., “Implicit Bayesian Inference is an Insufficient Explanation of Language "
        "Model Behavior in Compositional Tasks”",
    )
    default_analyses = ("grammar", "specialization")
    stop_token = EOS

    def __init__(
        self,
        components: Sequence[str] = ("()[]", "(){}", "[]{}"),
        prior: ArrayLike | None = None,
        *,
        test: str | None = None,
        max_brackets: Count = 256,
        close: float = 0.5,
        end: float = 0.5,
        noise: Noise = "none",
        noise_rate: float | None = None,
        brackets: str = BRACKETS,
    ) -> None:
        self._alphabet = alphabet = Alphabet(brackets)
        languages = alphabet.components(components)
        require_integer("max_brackets", max_brackets, 2)
        if max_brackets > MAX_BRACKETS:
            raise MixlensError(f"max_brackets is past the limit of {MAX_BRACKETS}: lower it")
        require_choice("noise", noise, NOISES)
        _require_fraction("close", close)
        _require_fraction("end", end)
        if noise_rate is not None:
            _require_fraction("noise_rate", noise_rate)
        trained = tuple(sorted(set().union(*languages)))
        self._test = trained if test is None else alphabet.types(test, "test")
        self._types = tuple(sorted({*trained, *self._test}))
        self.d_vocab = self.d_vocab_out = vocabulary_size(self._types)
        require_size("the components' rules", 16 * len(languages) * self.d_vocab**2)
        self.scored_tokens = (EOS, *range(FIRST, self.d_vocab))
        self.token_names = ("SOS", "EOS", "PAD", *alphabet.pairs[: self.d_vocab - FIRST])
        self.component_names = [alphabet.name(types) for types in languages]
        self.component_grammars = [Grammar(types) for types in languages]
        nested = Grammar(self._test)
        self.test_grammars = {"not nested": replace(nested, nested=False), "nested": nested}
        self.prior = torch.tensor(component_prior(prior, len(languages)))
        self.max_brackets, self.noise = int(max_brackets), noise
        self._noise_rate = None if noise_rate is None else float(noise_rate)
        self._close, self._end, self.length = float(close), float(end), self.max_brackets + 1
        own = membership(languages, self.d_vocab)
        self.type_weights = balanced_weights(own, self.prior.numpy())
        self._rules = self._build_rules(self.type_weights, noise)

    def __repr__(self) -> str:
        noise = "" if self.noise == "none" else f", noise={self.noise!r}"
        return f"DyckMixture({self.component_names}, max_brackets={self.max_brackets}{noise})"

    def from_text(self, texts: str | Sequence[str]) -> Batch:
        """Prompts from text, with SOS put before each.

        Args:
            texts: a string such as "([{", or a list of them. A full stop at the end is EOS.
        """
        return replace(self._alphabet.read(texts, self.d_vocab), scored_tokens=self.scored_tokens)

    def to_text(self, strings: Batch | Int[Tensor, "batch pos"]) -> list[str]:
        """Each row's brackets. EOS is a full stop, and any other token a question mark.

        Args:
            strings: a `Batch`, or tokens `[batch, pos]`.
        """
        if isinstance(strings, Batch):
            strings = strings.tokens.where(strings.mask, PAD)
        rows = torch.atleast_2d(torch.as_tensor(strings)).tolist()
        return [self._alphabet.write(row) for row in rows]

    def generalized(self, noise: str = "uninformative", weighting: str = "posterior") -> Predictor:
        """Bayes over the components with observation `noise`, which is defined on OOD prompts.

        Args:
            noise: "uninformative" or "informative", as in `DyckMixture`.
            weighting: "posterior"; "tempered" at 0.01, which follows the likeliest component and is
                what the paper calls majority voting; or an equal "vote".
        """
        require_choice("noise", noise, NOISES[1:])
        require_choice("weighting", weighting, WEIGHTINGS)
        temperature = {"posterior": 1.0, "tempered": PAPER_TEMPERATURE, "vote": np.inf}[weighting]
        name = f"GeneralizedBayes({noise!r}, {weighting!r})"
        rules = self._build_rules(self.type_weights, noise)
        return WeightedComponents(name, rules, self.prior, self._alphabet, temperature)

    def with_noise(self, noise: Noise) -> Self:
        """The same mixture with another kind of observation noise.

        Args:
            noise: "none", "uninformative" or "informative", as in `DyckMixture`.
        """
        return self._replace(noise=noise)

    def mechanisms(self) -> dict[str, Predictor]:
        """Bayes, the equal vote and the generalist.

        Without noise Bayes is undefined on OOD data, so "noisy bayes" replaces it.
        """
        noise = "uninformative" if self.noise == "none" else self.noise
        return {
            "noisy bayes" if self.noise == "none" else "bayes": self.generalized(noise),
            "vote": self.generalized(noise, "vote"),
            "generalist": Generalist(self._build_rules(self._equal_weights(self._types))),
        }

    @property
    def n_uniforms(self) -> int:
        """How many uniform numbers `sample_from` takes for one sequence."""
        return 1 + uniforms_needed(self._rules)

    def sample_from(self, uniforms: Float[Tensor, "batch uniform"]) -> Batch:
        """Training sequences as a function of random numbers, on their device, without `truth`.

        Args:
            uniforms: `[batch, n_uniforms]`, independent and uniform in [0, 1).
        """
        component = self._pick_components(uniforms[:, 0])
        strings = generate_on_device(self._rules, component, uniforms[:, 1:])
        return self._batch_of(strings, component=component)

    def prompts(self, n: int = 64, *, ood: bool = False, seed: int = 0) -> Batch:
        """Unfinished strings: SOS, three openers and six balanced brackets, without noise.

        Args:
            n: the number of prompts.
            ood: use the test language instead of a training component. The openers then cover its
                types, so there are more than three if it has more.
            seed: the random seed.
        """
        count = max(OPENERS, len(self._test)) if ood else OPENERS
        require_sample_size(n, count + _BALANCED_LENGTH, self.d_vocab)
        if self.max_brackets < 2 * count + _BALANCED_LENGTH:
            raise MixlensError(
                f"max_brackets is {self.max_brackets}, but a completed prompt has "
                f"{2 * count + _BALANCED_LENGTH} brackets: raise it"
            )
        rng = stream(seed, "prompts", ood)
        weights = self._equal_weights(self._test) if ood else self.type_weights
        component = rng.choice(len(weights), n, p=None if ood else self.prior.numpy())
        kinds = draw(weights[component, None].repeat(count, axis=1), rng)
        if ood:
            kinds[:, : len(self._test)] = self._test
        rules = build_rules(weights, limit=_BALANCED_LENGTH, close=0.5, end=0)
        inner, _ = generate(rules, component, rng)
        parts = np.full((n, 1), SOS), FIRST + 2 * rng.permuted(kinds, axis=1), inner[:, 1:-1]
        batch = padded(torch.from_numpy(np.concatenate(parts, axis=1)))
        source = torch.full((n,), -1) if ood else torch.from_numpy(component)
        return replace(batch, component=source, scored_tokens=self.scored_tokens)

    def chance(self, *, nested: bool = True) -> float:
        """The probability that uniform tokens other than PAD complete an OOD prompt correctly.

        Args:
            nested: whether the test language is nested. If not, each type need only balance.
        """
        most = self.max_brackets - (self.prompts(1, ood=True).tokens.shape[1] - 1)
        return chance(self._test, nested=nested, choices=self.d_vocab - 1, most=most)

    def compositionality(self, *, nested: bool = True) -> float:
        """`mixlens.compositionality` of the components and the test language.

        Args:
            nested: whether the test language is nested. If not, each type need only balance.
        """
        names, test = self.component_names, self._alphabet.name(self._test)
        brackets = self._alphabet.pairs
        return compositionality(names, test, nested=nested, brackets=brackets)

    def component_log_probs(
        self, tokens: Int[Tensor, "batch pos"]
    ) -> Float[Tensor, "batch pos component vocab"]:
        # A component skips the tokens that it rules out.
        return as_log_probs(read_all(self._rules, tokens)[0]).transpose(1, 2)

    def log_likelihoods(
        self, tokens: Int[Tensor, "batch pos"]
    ) -> Float[Tensor, "batch pos component"]:
        # These are summed over the stacks that noise hides.
        return read_all(self._rules, tokens, stop_if_impossible=True)[1].transpose(1, 2)

    def to_dict(self) -> dict[str, Any]:
        rate = {} if self._noise_rate is None else {"noise_rate": self._noise_rate}
        return {
            "components": self.component_names,
            "prior": self.prior.tolist(),
            "test": self._alphabet.name(self._test),
            "max_brackets": self.max_brackets,
            "close": self._close,
            "end": self._end,
            "noise": self.noise,
            **rate,
            "brackets": self._alphabet.pairs,
        }

    def _make_bayes(self, temperature: float) -> Predictor:
        name = f"Bayes(temperature={temperature})"
        return WeightedComponents(name, self._rules, self.prior, self._alphabet, temperature)

    def _build_rules(self, weights: Array, noise: str = "none") -> Rules:
        return build_rules(
            weights,
            limit=self.max_brackets,
            close=self._close,
            end=self._end,
            noise=noise,
            rate=self._noise_rate,
            noisy_types=self._types,
        )

    def _equal_weights(self, types: tuple[int, ...]) -> Array:
        return membership([types], self.d_vocab) / len(types)

    def _draw_sequences(self, component: Ints, rng: np.random.Generator) -> Batch:
        return self._draw_from(self._rules, component, rng)

    def _draw_ood(self, n: int, rng: np.random.Generator) -> Batch:
        rules = self._build_rules(self._equal_weights(self._test))
        return self._draw_from(rules, np.zeros(n, dtype=np.int64), rng)

    def _draw_from(self, rules: Rules, component: Ints, rng: np.random.Generator) -> Batch:
        strings, following = map(torch.as_tensor, generate(rules, component, rng))
        return self._batch_of(strings, truth=as_log_probs(following))

    def _batch_of(
        self, strings: Tensor, *, component: Tensor | None = None, truth: Tensor | None = None
    ) -> Batch:
        mask = strings[:, 1:] != PAD
        tokens, targets = strings[:, :-1].where(mask, PAD), strings[:, 1:].where(mask, IGNORE)
        return self._make_batch(tokens, targets, mask=mask, component=component, truth=truth)


def _require_fraction(name: str, value: object) -> None:
    if not isinstance(value, int | float | np.number) or not 0 < float(value) < 1:
        raise MixlensError(f"{name} must be a probability above 0 and below 1, not {value!r}")
