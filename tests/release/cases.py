"""Every public analysis on small fixed inputs, through the public API alone.

`python tests/release/cases.py FILE` records what the mixlens that it imports gives. Record a
release once, into `tests/fixtures/vN/numbers.json`. A case that is recorded must not change.
"""

import json
import sys
import tempfile
import warnings
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
import xarray as xr

import mixlens as ml

FIXTURES = Path(__file__).resolve().parent.parent / "fixtures" / "v1"
PROSE = ("warnings", "reason", "note")
ABLATIONS = ("noise", "zero", "mean", "resample", "counterfactual")
TINY = {"n_layers": 2, "d_model": 8, "n_heads": 2, "d_mlp": 8}
FEW = {"n_sequences": 24}

circuits = ml.circuits
markov = ml.MarkovMixture(3, 3, length=10)
long_markov = ml.MarkovMixture(16, 3, length=24)
coins = ml.CoinMixture(max_flips=12)
dyck = ml.DyckMixture(max_brackets=12)
mess3 = ml.HiddenMarkovMixture.mess3(length=4)
TASKS = {"markov": markov, "coins": coins, "dyck": dyck, "mess3": mess3}

tokens = torch.from_numpy(np.random.default_rng(0).integers(3, size=(24, 8)))
others = torch.from_numpy(np.random.default_rng(1).integers(3, size=(24, 8)))
ragged = [row[: 4 + 2 * (index % 3)].tolist() for index, row in enumerate(tokens)]


@cache
def model(task="markov"):
    """A model in which every parameter, biases and gains too, matters."""
    built = ml.build_model(TASKS[task], ml.ModelConfig(**TINY, n_ctx=24))
    rng = np.random.default_rng(0)
    with torch.no_grad():
        for name, parameter in sorted(built.named_parameters()):
            mean = float(name.endswith(".w"))
            parameter.copy_(torch.from_numpy(rng.normal(mean, 0.4, parameter.shape)))
    return built


@cache
def induction(**options):
    return circuits.induction_model(3, length=24, **options)


@cache
def sweep(name="markov"):
    return ml.open_sweep(FIXTURES / "sweeps" / name)


def series():
    return sweep().series(n_chains=16, seed=0)


def train_sweeps():
    """Write the stored runs that the cases read."""
    recipe = {"optimizer": "muon", "lr": 0.01, "muon_lr": 0.03, "checkpoints_per_decade": 1}
    recipe |= {"model": TINY | {"n_ctx": 24}, "steps": 200, "first_checkpoint": 20}
    for seed in (0, 1):
        runs = {f"markov/n_chains={n},": ml.MarkovMixture(n, 3, length=24) for n in (2, 16)}
        for name, task in (runs | {"dyck/": dyck}).items():
            out = FIXTURES / "sweeps" / f"{name}seed={seed}"
            ml.train(task, out, seed=seed, **recipe)


def arrays(**values):
    """Tensors and numbers as a result."""
    values = {name: torch.as_tensor(value).detach().numpy() for name, value in values.items()}
    return xr.Dataset(
        {name: ([f"{name}_{i}" for i in range(v.ndim)], v) for name, v in values.items()}
    )


def logits(predictor, prompts=tokens):
    with torch.no_grad():
        return arrays(logits=predictor(prompts)[:4])


def batch(sequences):
    return arrays(tokens=sequences.tokens, targets=sequences.targets, mask=sequences.mask)


def task_numbers(task):
    sample = task.sample(3, seed=1)
    outputs = {name: predict(sample.tokens) for name, predict in task.mechanisms().items()}
    outputs["truth"] = sample.truth
    scored = {name: output.softmax(-1)[sample.mask] for name, output in outputs.items()}
    return arrays(tokens=sample.tokens, ood=task.sample_ood(3, seed=1).tokens, **scored)


def trained(task="markov", architecture=None, **recipe):
    """The predictions before and after a few steps. Single weights can drift without any effect."""
    with tempfile.TemporaryDirectory() as out:
        run = ml.train(TASKS[task], out, model=TINY | (architecture or {}), steps=4, **recipe)
        prompts = TASKS[task].sample(2, seed=5).tokens
        with torch.no_grad():
            first, last = (run.load(step)(prompts).softmax(-1) for step in (0, 4))
        return arrays(steps=list(run.steps), first=first, last=last)


@cache
def diagram():
    return ml.phase_diagram(sweep(), space="probability", positions="50%:", **FEW)


@cache
def accuracies():
    return ml.grammar_accuracy(sweep("dyck"), baselines=False, n_sequences=8)


@cache
def checked_sweep():
    return ml.check(circuits.Faithful("0.0 0.1 mlp0 mlp1"), sweep().thinned(1), **FEW)


def on(analysis, task, *arguments, **options):
    """The case of an analysis of the random model of a task, on that task."""
    return lambda: analysis(model(task), TASKS[task], *arguments, **FEW | options)


def on_tokens(analysis, prompts, *arguments, **options):
    return lambda: analysis(model(), prompts, *arguments, **options)


def planted(analysis, *arguments, **options):
    return lambda: analysis(induction(inert=1), long_markov, *arguments, **FEW | options)


def knocked_out(ablation, **options):
    knockout = ml.Knockout("0.1 mlp1", ablation=ablation, **options)
    return logits(knockout.apply(model(), others))


def circuit_alone(elements, ablation, **options):
    circuit = ml.Circuit(elements)
    return logits(circuit.apply(model(), tokens, ablation=ablation, reference=others, **options))


def sharing_bound():
    result = ml.sharing_bound([0.5, 0.3, 0.2], [[0.7, 0.2, 0.1], [0.1, 0.3, 0.6]], [0.4, 0.6])
    return arrays(**{name: getattr(result, name) for name in ("kl", "bound", "best", "sharing")})


def top_probability(output, targets):
    return output.softmax(-1).max(-1).values


PARTS = ["0.1", "1.0 mlp0"]
EDGES = "0.0->mlp0 0.0->1.1.k mlp0->1.1.v 1.1->mlp1 mlp1->logits 0.0->logits"
INDUCTION = "0.0 1.0 mlp1"
HYPOTHESES = {
    "faithful": circuits.Faithful(INDUCTION),
    "unfaithful": circuits.Faithful("1.0 mlp1"),
    "equivalence": circuits.Equivalence(INDUCTION),
    "independence": circuits.Independence("1.0"),
    "sufficiency": circuits.Sufficiency(INDUCTION, n_random=8),
    "necessity": circuits.Necessity("1.0", n_random=8),
    "minimality": circuits.Minimality(INDUCTION, n_random=8),
    "implements": circuits.Implements(INDUCTION, "BICL"),
    "attends": circuits.Attends("0.0", "previous_token"),
    "role": circuits.Faithful(circuits.Role(threshold=0.1, plus="mlp1")),
    "discovered": circuits.Faithful(circuits.Discovered()),
}

CASES = {
    **{f"task-{name}": partial(task_numbers, task) for name, task in TASKS.items()},
    **{f"loss-{name}": on(ml.loss, name) for name in TASKS},
    "loss-ragged": on_tokens(ml.loss, ragged, positions="2:"),
    "loss-labels": on_tokens(ml.loss, tokens, labels=others[:, 0], positions=-1),
    "loss-series": lambda: ml.loss(series(), positions=-1, **FEW),
    "kl": on(ml.kl, "markov"),
    "kl-bayes": on(ml.kl, "coins", reference="bayes", reverse=True, ood=True, seed=3),
    "decompose-logit": on(ml.decompose, "markov"),
    "decompose-both": lambda: ml.decompose(series().load(), long_markov, space="both", **FEW),
    "decompose-tempered": on(ml.decompose, "coins", tempered=4.0, space="probability"),
    "decompose-options": planted(
        ml.decompose, mechanisms=["UICL", "BICL"], positions="50%:", epsilon=0.01, reverse=True
    ),
    "phase_diagram": diagram,
    "phase_boundaries": lambda: ml.phase_boundaries(diagram()),
    "phase_boundaries-BLBA": lambda: ml.phase_boundaries(diagram(), mechanism="BLBA"),
    "decompose_by_context": planted(ml.decompose_by_context, mechanisms=["BLBA", "BICL"]),
    "kl_by_context": planted(ml.kl_by_context, mechanisms=["BLBA", "BICL"]),
    "residuals": on(ml.residuals, "markov"),
    **{f"attribute-{a}": on(ml.attribute, "markov", ablation=a) for a in ABLATIONS[:4]},
    "attribute-shapley": planted(ml.attribute, shapley=True, space="probability"),
    **{f"ablate-{a}": on(ml.ablate, "markov", PARTS, ablation=a) for a in ABLATIONS},
    **{
        f"ablate-{metric}": on(ml.ablate, "markov", PARTS, metric=metric, ablation="zero")
        for metric in ("kl", "kl_truth", "accuracy")
    },
    "ablate-logit_diff": on_tokens(ml.ablate, tokens, PARTS, metric="logit_diff", answers=[0, 2]),
    "ablate-function": on_tokens(ml.ablate, tokens, PARTS, metric=top_probability),
    "ablate-at": on_tokens(ml.ablate, tokens, PARTS, at="2:5", positions="4:", draws=2, seed=7),
    "ablate-pairs": on(ml.ablate, "markov", "pairs", ablation="zero", n_sequences=12),
    "ablate-families": on(
        ml.ablate, "coins", ["layers", "indices", "all-but-one-index", "mlps"], n_sequences=12
    ),
    "ablate-labels": on_tokens(ml.ablate, tokens, PARTS, labels=others, batch_size=5),
    "ablate-shuffled": on(
        ml.ablate, "markov", PARTS, ablation="counterfactual", reference="shuffled"
    ),
    **{
        f"ablate-ragged-{a}": on_tokens(ml.ablate, ragged, PARTS, ablation=a) for a in ABLATIONS[:4]
    },
    **{
        f"ablate-reference-{a}": on_tokens(ml.ablate, tokens, PARTS, ablation=a, reference=others)
        for a in ABLATIONS[2:]
    },
    "ablate-series": lambda: ml.ablate(series(), parts=["mlp0"], ablation="zero", **FEW),
    "knockout": on(ml.knockout, "dyck"),
    "knockout-planted": planted(ml.knockout, ablation="mean"),
    **{f"Knockout-{a}": partial(knocked_out, a) for a in ABLATIONS},
    "Knockout-at": partial(knocked_out, "noise", at=[1, 3], seed=2, draw=1),
    **{
        f"Knockout-task-{a}": lambda a=a: logits(
            ml.Knockout("1.*", ablation=a).apply(model(), markov)
        )
        for a in ("mean", "resample")
    },
    **{f"Circuit-parts-{a}": partial(circuit_alone, "0.0 1.1 mlp1", a) for a in ABLATIONS},
    **{f"Circuit-edges-{a}": partial(circuit_alone, EDGES, a) for a in ABLATIONS},
    "Circuit-keep": partial(circuit_alone, "0.0", "resample", keep="mlps", seed=2, draw=1),
    "Circuit-task": lambda: logits(ml.Circuit("0.0 mlp1").apply(model(), markov)),
    "pattern_scores": on(ml.pattern_scores, "markov"),
    "pattern_scores-planted": planted(ml.pattern_scores, positions="50%:"),
    "attention_maps": lambda: ml.attention_maps(model(), markov, length=5),
    "markov_probes": on(ml.markov_probes, "markov"),
    "probe-belief": on(ml.probe, "mess3", positions=-1, n_sequences=100),
    "probe-posterior": on(ml.probe, "markov", positions=-1, n_sequences=100),
    "causal_profile": on(ml.causal_profile, "markov"),
    "causal_profile-knockouts": on(ml.causal_profile, "coins", length=8, knockouts=PARTS, draws=2),
    "attention_span": lambda: ml.attention_span(coins.windowed(4), coins, length=10, **FEW),
    "attention_span-tempered": lambda: ml.attention_span(
        coins.tempered(3), coins, length=10, **FEW
    ),
    "attention_span-knockouts": on(
        ml.attention_span, "coins", length=8, knockouts=["0.1"], draws=2
    ),
    "response_curve": on(ml.response_curve, "coins", length=[4, 8], biases=[0, 0.3, 0.5, 0.9]),
    "response_curve-knockouts": on(
        ml.response_curve, "coins", length=8, biases=[0.2, 0.8], knockouts=PARTS, ablation="mean"
    ),
    "response_curve-completion": on(
        ml.response_curve, "coins", length=4, biases=[0.2, 0.8], completion=3
    ),
    "markov_test": on(ml.markov_test, "coins", length=10),
    "grammar_accuracy": lambda: ml.grammar_accuracy(
        sweep("dyck").series(seed=0).load(), dyck, n_sequences=8
    ),
    "grammar_accuracy-sweep": accuracies,
    **{
        f"select_runs-{rule}": lambda rule=rule: ml.select_runs(accuracies(), rule=rule)
        for rule in ("id", "ood", "last")
    },
    "accuracy_table": lambda: ml.accuracy_table(accuracies(), threshold=0.05),
    "specialization-grammar": lambda: ml.specialization(
        sweep("dyck").series(seed=0).load(), dyck, parts="indices", draws=1, n_sequences=12
    ),
    "specialization-kl": lambda: ml.specialization(
        sweep().series(n_chains=2, seed=0).thinned(1), ablation="mean", **FEW
    ),
    "behaviour-markov": on(ml.behaviour, "markov", n_sequences=12),
    "behaviour-dyck": on(ml.behaviour, "dyck", n_sequences=12),
    "information_sharing": lambda: ml.information_sharing(markov, temperature=2.0, **FEW),
    "information_sharing-dyck": lambda: ml.information_sharing(
        dyck.with_noise("informative"), n_sequences=12
    ),
    "sharing_bound": sharing_bound,
    "compositionality": lambda: arrays(
        nested=ml.compositionality(["()[]", "(){}"], "()[]{}"),
        not_nested=ml.compositionality(["()", "[]"], "()[]", nested=False),
        pooled=ml.compositionality(["()[]", "(){}"], "()[]{}", pooled=True),
    ),
    **{
        f"counterfactuals-{name}-{kind}": lambda task=TASKS[name], kind=kind: arrays(
            tokens=ml.counterfactuals(task, task.sample(4), kind, seed=1).tokens
        )
        for name in ("markov", "coins")
        for kind in ("component", "shuffled")
    },
    "decode-greedy": lambda: batch(ml.decode(model(), ragged[:4], max_new_tokens=5)),
    "decode-sampled": lambda: batch(
        ml.decode(model("dyck"), dyck.prompts(4), max_new_tokens=6, sample=True, stop=1, seed=2)
    ),
    "patch": on(circuits.patch, "markov", direction="both"),
    "patch-by_position": on_tokens(
        circuits.patch, tokens, others, parts=PARTS, at="5:", by_position=True, answers=[0, 2]
    ),
    "path_patch": on(circuits.path_patch, "markov", "shuffled"),
    "path_patch-receivers": on_tokens(
        circuits.path_patch, tokens, others, receivers="1.0.k 1.1.v mlp1", direction="denoising"
    ),
    "logit_attribution": on(circuits.logit_attribution, "markov"),
    "logit_attribution-answers": on_tokens(circuits.logit_attribution, ragged, answers=[0, 2]),
    **{
        f"faithfulness-{a}": on(
            partial(circuits.faithfulness, "0.0 1.1 mlp0"), "markov", ablation=a
        )
        for a in ABLATIONS
    },
    "faithfulness-edges": on(partial(circuits.faithfulness, EDGES), "markov", metric="loss"),
    **{
        f"discover-{method}": on(circuits.discover, "markov", method=method, tolerance=0.2)
        for method in ("exhaustive", "gradients")
    },
    "discover-planted": planted(circuits.discover),
    "discover-edges": on(circuits.discover, "markov", edges=True, steps=2, budget=20),
    **{
        f"check-{name}": planted(partial(ml.check, claim), metric="kl_truth", positions="50%:")
        for name, claim in HYPOTHESES.items()
    },
    "check-specializes": lambda: ml.check(
        circuits.Specializes("mlp0", 0, n_sequences=24),
        sweep().series(n_chains=2, seed=0).thinned(1),
        **FEW,
    ),
    "check-several": on(
        partial(ml.check, [circuits.Faithful("0.0 mlp0"), circuits.Necessity("mlp0", n_random=4)]),
        "markov",
        ablation="resample",
    ),
    "check-sweep": checked_sweep,
    "across_seeds": lambda: circuits.across_seeds(checked_sweep()),
    "induction_model": lambda: logits(induction(redundant=True)),
    "unigram_model": lambda: logits(circuits.unigram_model(3, length=24, inert=1)),
    "train-adamw": trained,
    "train-muon": partial(trained, optimizer="muon", weight_decay=0.1, seed=1),
    "train-sampled": partial(
        trained,
        "coins",
        {"positional_embedding_type": "sinusoidal", "heads": "averaged"},
        targets="sampled",
        dropout=0.1,
        schedule="cosine",
        horizon=6,
        warmup_steps=2,
    ),
}


def plain(array):
    """An array's dimensions and its values in order, to six digits."""
    values = np.asarray(array.values).ravel().tolist()
    rounded = [float(f"{round(v, 7):.6g}") if isinstance(v, float) else v for v in values]
    return {"dims": list(array.dims), "shape": list(array.shape), "values": rounded}


def described(result):
    """A result as JSON: its coordinates, its variables and its settings."""
    variables = {name: plain(array) for name, array in result.variables.items()}
    for name in variables.keys() & PROSE:
        del variables[name]["values"]
    return {"variables": variables, "settings": ml.provenance(result).get("settings", {})}


@cache
def computed(case):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ml.MixlensWarning)
        return described(CASES[case]())


if __name__ == "__main__":
    if not (FIXTURES / "sweeps").exists():
        train_sweeps()
    lines = [f'"{case}":{json.dumps(computed(case), separators=(",", ":"))}' for case in CASES]
    Path(sys.argv[1]).write_text("{\n" + ",\n".join(lines) + "\n}\n")
