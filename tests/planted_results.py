"""Results of sweeps, written down directly, on which the papers' claims hold or fail."""

import numpy as np
import xarray as xr

from mixlens.interp.results import with_provenance
from mixlens.tasks.markov_mechanisms import roles_at

SEEDS = xr.DataArray([-0.002, 0.0, 0.002], {"seed": [0, 1, 2]})
"""What each seed adds to a planted value."""
STEPS = [0, 20, 100, 200, 800, 2000]
MECHANISMS = {"u": "ULBA", "R": "BLBA", "c": "UICL", "L": "BICL", ".": "uniform"}
PAPER = {4: ".uuRRR", 32: ".uuLLR", 512: ".ccLLL"}
"""The leader at each of `STEPS`, by the number of chains: R retrieves and L learns."""


def sweep(variables, *axes):
    """Every variable gets every axis, and the seeds."""
    result = xr.Dataset(variables).assign_coords(seed=SEEDS["seed"])
    names = [*axes, "seed"]
    result = result.map(
        lambda v: v.expand_dims({a: result[a].values for a in names if a not in v.dims}).copy()
    )
    done = xr.DataArray("finished").expand_dims({a: result[a].values for a in names}).copy()
    return with_provenance(result.assign(run_status=done), axes=names)


def along(axis, results):
    """Sweeps, by their value on a further axis."""
    first = next(iter(results.values()))
    joined = xr.concat(list(results.values()), axis, data_vars="all")
    joined = joined.assign_coords({axis: list(results)})
    others = [dim for dim in first["run_status"].dims if dim != axis]
    return with_provenance(joined, axes=[axis, *others])


def by(dim, values):
    """A dictionary of numbers or arrays as one array."""
    arrays = xr.broadcast(*map(xr.DataArray, values.values()))
    return xr.concat(arrays, dim).assign_coords({dim: list(values)})


def phases(diagram=PAPER, *, error=0.01, r2=0.95, names=MECHANISMS):
    """A decomposition in which each leader has a weight of 0.92."""
    coords = {"n_chains": list(diagram), "step": STEPS}
    leader = xr.DataArray([[names[x] for x in row] for row in diagram.values()], coords)
    weight = by("mechanism", {name: 0.02 + 0.9 * (leader == name) for name in names.values()})
    kl = xr.where(leader == names["L"], 0.1, 0.4) + SEEDS
    fit = xr.ones_like(kl) * r2
    variables = {"weight": weight, "leader": leader, "r2": fit, "explained": fit >= 0.8}
    variables |= {"ood_kl": kl, "predicted_ood_kl": kl - error}
    return sweep(variables, "n_chains").assign_coords(space="probability")


def of_regression(diagram):
    """`phases` of a task with its own axis and mechanisms, which it names in its roles."""
    result = phases(diagram, names=MECHANISMS | {"R": "dMMSE", "L": "ridge"}).rename(
        n_chains="n_tasks"
    )
    roles = {"generalist": ["ridge"], "retrieval": ["dMMSE"], "diversity": ["n_tasks"]}
    roles |= {"threshold_paper": ["A 2023"], "transience_paper": ["B {2025}"]}
    return with_provenance(result, axes=["n_tasks", "seed"], roles=roles)


def of_order_2(diagram):
    """R and L now use trigrams, and r and b use bigrams."""
    names = MECHANISMS | {"R": "TLBA", "L": "TICL", "r": "BLBA", "b": "BICL"}
    return with_provenance(phases(diagram, names=names), roles=roles_at(2))


def variants(name, diagram):
    return along("variant", {"base": phases(), name: phases(diagram)})


def patterns(diagram=PAPER, *, induction=0.9, diagonal=0.3):
    """Head 1.0 is an induction head in both bigram phases, and attends to itself under BLBA."""
    fit = phases(diagram)
    head = xr.DataArray([[0, 0], [1, 0]], {"layer": [0, 1], "head": [0, 1]})
    scores = {"induction": induction * fit["leader"].isin(["BICL", "BLBA"])}
    scores["current_token"] = diagonal * (fit["leader"] == "BLBA")
    return fit.assign(score=by("pattern", scores) * head)


def trainings(case, control, *rows):
    """The leaders in plain training, in `case` and in its `control`."""
    runs = (phases({32: row}) for row in rows)
    return along("training", dict(zip(("plain", case, control), runs, strict=True)))


def clamps(leaders="LR", *, blba=0.95, bicl=0.1):
    """With the last layer uniform each mechanism keeps this share, and with the first nothing."""
    learning = by(
        "step", {s: 0.2 + 0.6 * (x == "L") for s, x in zip((200, 2000), leaders, strict=True)}
    )
    weight = by("mechanism", {"BLBA": 1 - learning, "BICL": learning})
    kept = by("layer", {0: 0.01, 1: by("mechanism", {"BLBA": blba, "BICL": bicl})}) + SEEDS
    fits = {"r2": 0.95 + 0 * learning, "r2_after": 0.95 + 0 * kept.sum("mechanism")}
    return sweep({"weight": weight, "kept": kept} | fits).assign_coords(pattern="uniform")


def interchange(*, score=0.9, random=-1.0):
    result = sweep({"score": score + SEEDS, "score_random": random + SEEDS, "cost": 0.2 + SEEDS})
    settings = {"variable": "posterior", "task": {"name": "MarkovMixture()"}}
    return with_provenance(result.assign_coords(after="1.*"), settings=settings)


def grafts(*, before=0.25, other=0.0):
    """The last MLP of step 200 moves 0.4 of weight to BICL, and the first moves `other`."""
    weight = by("mechanism", {"BLBA": 1 - before, "BICL": before})
    gain = by("step", {200: by("part", {"mlp0": other, "mlp1": 0.4}), 2000: 0.0}) + SEEDS
    change = gain * by("mechanism", {"BLBA": -1, "BICL": 1})
    fits = {"r2_after": 0.9 + 0 * gain, "poor_fit": gain > 1}
    after = {"weight_after": weight + change, "weight_change": change, "excess": change}
    return sweep({"weight": weight} | after | fits)


def proximity(few):
    near = by("n_chains", {4: few, 512: 0.5}) + 10 * SEEDS
    return sweep({"retrieval_proximity": near, "bigram_utilisation": 0.5}, "n_chains")


def context(*, rise=0.05, fall=0.0, possible=0.05, kl=0.05):
    changes = {"kl": kl, "early_rise": rise, "late_fall": fall}
    variables = {k: by("data", dict.fromkeys(("id", "ood"), v + SEEDS)) for k, v in changes.items()}
    variables["mechanism_kl"] = by("mechanism", {"BICL": 0.1, "uniform": 0.3})
    variables["mechanism_late_fall"] = by("mechanism", {"BICL": possible, "uniform": 0.0})
    return sweep(variables)


def context_phases(short, long, r2=0.95):
    learning = by("context", {8: short, 64: long}) + SEEDS
    weights = {"ULBA": 0.0, "BLBA": 1 - learning, "UICL": 0.0, "BICL": learning}
    r2 = r2 * xr.ones_like(learning)
    fit = {"weight": by("mechanism", weights), "r2": r2, "explained": r2 >= 0.8}
    return sweep(fit).assign_coords(space="probability")


def probe(first, last):
    r2 = by("step", {0: first, 100: last}) + SEEDS / 10
    return sweep({"r2": r2, "r2_control": 0 * r2})


def response(inside, outside, bayes_error=0.1, slope=1.0):
    gain = by("length", {100: by("region", {"inside": inside, "outside": outside})}) + SEEDS
    errors = {"error": bayes_error - gain, "bayes_error": 0 * gain + bayes_error}
    bayes = by("bias", {0.0: 0.1, 1.0: 0.6})
    return sweep({"advantage": gain, "bayes": bayes, "p_heads": slope * bayes} | errors)


def markov_test(learnt, chain=0.5, nll=0.6):
    value = by("predictor", {"model": learnt * chain + SEEDS, "chain": chain, "bayes": 0.0})
    ends = {"dependence_low": value - 0.01, "dependence_high": value + 0.01}
    losses = by("predictor", {"model": nll, "chain": 0.5, "bayes": 0.6})
    return sweep({"dependence": value, "nll": losses} | ends)


def span(*, gain=0.05, after=10.0, explanation="windowed", before=50.0):
    window = by("length", {100: by("part", {"intact": before, "*.0": after})}) * (1 + 0 * SEEDS)
    fits = {"span": window, "temperature": 100 / window, "tempering_gain": gain + SEEDS}
    fits |= {"rmse_bayes": 0.1, "rmse_tempered": 0.1 - gain}
    return sweep(fits | {"explanation": xr.DataArray(explanation).broadcast_like(window)})


def dyck(nested, *, bayes=0.0, training=1.0, noise="none", mixture=(3, 2, 1.0)):
    """`mixture` is the number of components, the types in each, and the compositionality."""
    nested = xr.DataArray(np.broadcast_to(nested, 3), SEEDS.coords)
    accuracy = by("language", {"training": training, "nested": nested})
    kinds = {"bayes_noise": ["uninformative", "informative"]}
    kinds["weighting"] = ["posterior", "tempered", "vote"]
    facts = dict(zip(["n_components", "types_per_component"], mixture, strict=False))
    facts["compositionality"] = by("language", {"training": np.nan, "nested": mixture[2]})
    variables = {"accuracy": accuracy, "validation": training, "training_noise": noise}
    variables["bayes_accuracy"] = xr.full_like(accuracy, bayes).expand_dims(kinds)
    return sweep(variables | facts)


def knockouts(*, specialized=True, harm=0.5):
    harms = by("part", {"intact": 0.0, "*.0": by("component", {"a": harm, "b": 0.1})})
    flag = by("part", {"intact": False, "*.0": specialized})
    index = 0.4 * flag
    variables = {"score": 1 - harms, "harm": harms, "specialization": index}
    variables["specialization_high"] = index + 0.02
    variables |= {"harm_low": harms - 0.02, "harm_high": harms + 0.02}
    return sweep(variables | {"specialized": flag, "serves": xr.where(flag, "a", "")})
