"""What the benchmark runs: each analysis of the catalogue on four models, and the passes it needs.

An analysis that is added to the catalogue is timed without a change here. It is then held against
one forward pass over its own sample.
"""

import inspect
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

import mixlens as ml
from mixlens.catalogue.analyses import ANALYSES
from mixlens.catalogue.entry import Entry
from mixlens.interp.calling import Caller
from mixlens.interp.inputs.batches import as_batch, tokenised

_DISTANCE = Entry("circuit_model_distance", lambda: ml.circuits.circuit_model_distance, heading="")
ENTRIES = ANALYSES | {_DISTANCE.name: _DISTANCE}
PROMPTS = 300
"""A pass of a small model is over this many sequences."""

ON_COINS = ("response", "span", "markov_test")
ON_DYCK = ("grammar", "best_specialization")
ON_A_RUN = ("best_specialization", "grafts", "sharing")
_BRIEFLY = {"steps": 150, "optimizer": "muon"}


def needed_passes(name: str, n_layers: int, n_heads: int) -> float:
    """How often an analysis must run the model on its own sample. A backward pass counts as two."""
    heads = n_layers * n_heads
    parts = heads + n_layers
    # Ablating takes two passes besides its own: one for the means, and the intact one.
    return {
        **dict.fromkeys(["decomposition", "causes", "control", "context_phases", "context"], 2),
        **dict.fromkeys(["knockout", "patch"], heads + 2),
        **dict.fromkeys(["hypothesis", "faithfulness"], 4),
        "attribution": parts + 2,
        "best_specialization": 4 * (n_heads + 2),  # three draws of noise, and the mean
        "circuit_model_distance": 12,
        "clamps": n_layers + 1,
        # Gradients if there are many parts, a run without each part, and the curve.
        "discover": (3 * 8 if parts > 12 else 0) + parts + 16,
        "grafts": parts + 2,
        "grammar": 3,
        "identify": 6,
        "interchange": 12,  # its steps of gradient descent start from recorded activations
        "path_patch": 2,
        "probes": 2,
        "profile": 129,
        "response": 21,
        "screen": 5 + 20,  # it confirms 20
        "specialization": 64 * (heads + 2),  # its sample is of each of 64 chains
    }.get(name, 1)


@dataclass
class Job:
    """One analysis, ready to be called, and a forward pass of which it needs `passes`."""

    call: Callable[[], Any]
    one_pass: Callable[[], Any]
    passes: float


def required_options(name: str) -> dict[str, Any]:
    """The options that have no default."""
    circuit = "0.0 1.0 1.1 mlp0 mlp1"
    return {
        "hypothesis": {"hypothesis": ml.circuits.Faithful(circuit)},
        "faithfulness": {"circuit": circuit},
        "circuit_model_distance": {"scores": {"0.0->1.0.k": 1.0}},
    }.get(name, {})


def _job(name: str, model: Any, options: dict[str, Any], passes: float, one_pass: Any) -> Job:
    entry = ENTRIES[name]
    defaults = {key: value for key, value in entry.defaults.items() if key != "checkpoints"}
    arguments = defaults | required_options(name) | options
    return Job(lambda: entry.function(model=model, **arguments), one_pass, passes)


@dataclass
class Small:
    """Models of one shape, trained for a short while on Markov chains, on coins or on Dyck."""

    folder: Path
    n_chains: int
    n_states: int
    length: int
    shape: dict[str, int]
    recipe: dict[str, Any]
    _subjects: dict[str, tuple[ml.Series, Any, Callable[[], None]]] = field(default_factory=dict)

    def _trained(self, kind: str) -> tuple[ml.Series, Any, Callable[[], None]]:
        """A run's last checkpoint as a series and as a model, and a forward pass of that."""
        if kind not in self._subjects:
            chains = ml.MarkovMixture(self.n_chains, self.n_states, length=self.length)
            task, recipe = {
                "markov": (chains, self.recipe),
                "coins": (ml.CoinMixture(), _BRIEFLY),
                "dyck": (ml.DyckMixture(["()[]", "(){}", "[]{}"]), _BRIEFLY),
            }[kind]
            run = ml.train(task, self.folder / kind, model=self.shape, **recipe).thinned(1)
            model, batch = run.load(run.steps[-1]), task.sample(PROMPTS)
            caller = Caller(model)

            def one_pass() -> None:
                for chunk in caller.chunks(batch, batch.mask):
                    caller(chunk)

            self._subjects[kind] = run, model, one_pass
        return self._subjects[kind]

    def job(self, name: str) -> Job:
        kind = "coins" if name in ON_COINS else "dyck" if name in ON_DYCK else "markov"
        run, model, one_pass = self._trained(kind)
        taken = inspect.signature(ENTRIES[name].function).parameters
        sample = taken.get("n_sequences")
        size = PROMPTS if sample is None else sample.default or PROMPTS
        passes = needed_passes(name, model.cfg.n_layers, model.cfg.n_heads) * size / PROMPTS
        if name in ON_A_RUN:
            return _job(name, run, {}, passes, one_pass)
        data = [key for key in ("task", "data") if key in taken][:1]
        return _job(name, model, dict.fromkeys(data, run.task), passes, one_pass)

    @torch.no_grad()
    def stock_pass(self) -> None:
        """TransformerLens's own, on four prompts at a time."""
        run, model, _ = self._trained("markov")
        for tokens in run.task.sample(PROMPTS).tokens.split(4):
            model(tokens)


class Pretrained:
    """A Hugging Face model on 24 prompts about indirect objects, scored at the last position."""

    def __init__(self, name: str) -> None:
        self._name = name
        people = "Mary", "John", "Tom", "Sarah", "Paul", "Anna"
        names = list(itertools.permutations(people, 2))[:24]
        template = "When {} and {} went to the store, {} gave a drink to"
        self.prompts = [template.format(a, b, b) for a, b in names]
        self.counterfactuals = [template.format(a, b, a) for a, b in names]
        self.answers = [(f" {a}", f" {b}") for a, b in names]

    @cached_property
    def model(self) -> Any:
        return ml.load_checkpoint(self._name)

    @cached_property
    def _tokens(self) -> torch.Tensor:
        return as_batch(tokenised(self.prompts, self.model)).tokens

    @torch.no_grad()
    def one_pass(self) -> None:
        """That of a good loop of hooks."""
        self.model(self._tokens, logits_to_keep=1, use_cache=False)

    def job(self, name: str) -> Job | None:
        """None for an analysis that needs a task."""
        taken = inspect.signature(ENTRIES[name].function).parameters
        if ("task" in taken and name != "probe") or name in (*ON_A_RUN, "kl"):
            return None
        words = self._tokens.unique().tolist()
        given = {"data": self.prompts, "counterfactuals": self.counterfactuals}
        given |= {"answers": self.answers, "donors": self.counterfactuals, "vocabulary": words}
        options = {key: value for key, value in given.items() if key in taken}
        if name == "loss":
            options["positions"] = -2
        if name == "probe":
            options["labels"] = lambda tokens: tokens.roll(1, 1) % 2
        config = self.model.config
        passes = needed_passes(name, config.num_hidden_layers, config.num_attention_heads)
        if name == "screen":
            options["confirm"], passes = 0, 5
        if name == "profile":
            passes = self._tokens.shape[1] + 1
        return _job(name, self.model, options, passes, self.one_pass)


def subjects(folder: Path) -> dict[str, Small | Pretrained]:
    """The models. The small ones are trained into `folder`, once, when first needed."""
    demo = {"steps": 1000, "optimizer": "muon"}
    paper = {"steps": 300, "optimizer": "muon", "batch_size": 8}
    return {
        "demo": Small(folder / "demo", 64, 4, 96, {}, demo),
        "paper": Small(folder / "paper", 64, 10, 512, {"d_model": 64}, paper),
        "paper-2048": Small(folder / "paper-2048", 2048, 10, 512, {"d_model": 64}, paper),
        "distilgpt2": Pretrained("distilbert/distilgpt2"),
    }
