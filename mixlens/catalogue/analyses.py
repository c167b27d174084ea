"""Every analysis that a study file can name and a command can run, and `summary` of any result."""

from collections.abc import Mapping
from functools import partial

import xarray as xr

import mixlens as ml
from mixlens.catalogue import algorithms, causes, coins, decomposition, dyck, heads, hypotheses
from mixlens.catalogue.comparing import COMPARISON
from mixlens.catalogue.entry import Entry, generic_summary
from mixlens.catalogue.layout import Panels
from mixlens.catalogue.summary import Summary
from mixlens.claims import bayes as bayes_claims
from mixlens.claims import beliefs, markov
from mixlens.claims import causes as cause_claims
from mixlens.errors import MixlensError
from mixlens.interp import circuits, plots
from mixlens.interp.analyses.specialization import best_specialization
from mixlens.interp.results import provenance

# In the order of the report, whose main finding is that of the first one in a study.
_ENTRIES = [
    Entry(
        ml.decompose,
        "Which mechanism does the model run, and when?",
        decomposition.decomposition_summary,
        [decomposition.decomposition_figures],
        markov.decomposition_findings,
        name="decomposition",
        command="decompose",
        main="weight",
        tables=decomposition.tables_with_boundaries,
    ),
    Entry(
        ml.identify,
        "Which algorithm is it, in words?",
        algorithms.identify_summary,
        [],
        main="answer",
        defaults={"checkpoints": 6},
    ),
    Entry(
        ml.statistics_used,
        "What does the model read from its context?",
        algorithms.statistics_summary,
        [algorithms.statistics_figures],
        name="statistics",
        command="statistics-used",
        main="r2",
    ),
    Entry(
        ml.implicit_prior,
        "Which components has the model memorised?",
        algorithms.prior_summary,
        [algorithms.prior_figures],
        name="prior",
        command="implicit-prior",
        main="distance",
    ),
    Entry(
        ml.attribute,
        "Which parts carry which mechanism?",
        decomposition.attribution_summary,
        [decomposition.attribution_figures],
        name="attribution",
        command="attribute",
        main="weight_change",
    ),
    Entry(
        ml.response_curve,
        "How does the model respond to new coins?",
        coins.response_summary,
        [coins.response_figures],
        bayes_claims.response_findings,
        name="response",
        main="p_heads",
        details={"region": "error"},
    ),
    Entry(
        ml.attention_span,
        "Does it weaken evidence, or forget it?",
        coins.span_summary,
        [coins.span_figures],
        bayes_claims.span_findings,
        name="span",
        main="span",
        details={"layer": "head_distance", "head": "head_distance", "distance": "influence"},
    ),
    Entry(
        ml.grammar_accuracy,
        "Does it compose the languages?",
        dyck.grammar_summary,
        [dyck.grammar_figures],
        dyck.grammar_claims,
        name="grammar",
        main="accuracy",
        tables=dyck.grammar_tables,
        reading=dyck.with_selection,
        details={"weighting": "bayes_accuracy", "bayes_noise": "bayes_accuracy"},
    ),
    Entry(
        ml.specialization,
        "Do heads specialize in components?",
        dyck.specialization_summary,
        [dyck.specialization_figures],
        bayes_claims.specialization_findings,
        main="score",
    ),
    Entry(
        best_specialization,
        "Do heads specialize, at the best checkpoint?",
        dyck.specialization_summary,
        [dyck.best_specialization_figures],
        bayes_claims.specialization_findings,
        main="score",
    ),
    Entry(
        ml.probe,
        "What can be decoded from the activations?",
        heads.probe_summary,
        [Panels("probe", [plots.probe], size=(4.8, 3.4)), heads.simplex_figures],
        beliefs.probe_findings,
        main="r2",
    ),
    Entry(
        ml.behaviour,
        "Is it Bayes, a reweighting or a generalist?",
        algorithms.behaviour_summary,
        [],
        main="distance",
        details={"behaviour": "distance"},
    ),
    Entry(
        ml.decompose,
        "What do interventions in training change?",
        decomposition.decomposition_summary,
        [Panels("causes", [plots.weights])],
        cause_claims.training_findings,
        name="causes",
        about="Decompose runs that were trained with clamps or frozen parts, beside plain ones.",
        main="weight",
        tables=decomposition.tables_with_boundaries,
    ),
    Entry(
        ml.kl_by_context,
        "Does more context help?",
        decomposition.context_summary,
        [Panels("kl_by_context", [partial(plots.kl_by_context, data=d) for d in ("id", "ood")])],
        decomposition.context_claims,
        name="context",
        main="kl",
        reading=decomposition.with_claims,
        details={"mechanism": "mechanism_kl"},
    ),
    Entry(
        ml.decompose,
        "Is it only weakened retrieval?",
        decomposition.decomposition_summary,
        [decomposition.control_figures],
        markov.control_findings,
        name="control",
        about="Decompose with tempered Bayes as a rival to in-context learning.",
        main="weight",
        tables=decomposition.tables_with_boundaries,
        defaults={"tempered": 4.0},
    ),
    Entry(
        ml.decompose_by_context,
        "Which mechanism at which context length?",
        decomposition.decomposition_summary,
        [decomposition.context_phase_figures],
        markov.context_phase_findings,
        name="context_phases",
        main="weight",
    ),
    Entry(
        hypotheses.check_tables,
        "Circuit hypotheses",
        hypotheses.hypothesis_summary,
        [hypotheses.hypothesis_figures],
        name="hypothesis",
        main="verdict",
        recorded_as="check",
        details={"criterion": "value"},
    ),
    Entry(
        circuits.discover,
        "The smallest faithful circuit",
        hypotheses.faithfulness_summary,
        [Panels("discover", [plots.faithfulness_curve], seeds="each")],
        main="faithfulness",
        details={
            "size": "faithfulness_by_size",
            "fraction": "faithfulness_by_fraction",
            "quantile": "faithfulness_spread",
        },
    ),
    Entry(
        circuits.faithfulness,
        "Does the circuit do what the model does?",
        hypotheses.faithfulness_summary,
        [],
        main="faithfulness",
        details={"quantile": "faithfulness_spread"},
    ),
    Entry(
        heads.heads_or_parts,
        "Which heads matter?",
        heads.knockout_summary,
        [heads.knockout_figures],
        name="knockout",
        main="effect",
        recorded_as="ablate",
        details={
            "at": "effect_by_ablated_position",
            "position": "effect_by_position",
            "prompt": "effect_by_prompt",
            "group": "effect_by_group",
        },
    ),
    Entry(
        circuits.patch,
        "Which activations carry the difference?",
        heads.patch_summary,
        [partial(heads.patch_figures, "patch")],
        main="effect",
    ),
    Entry(
        circuits.path_patch,
        "Which paths carry the difference?",
        heads.patch_summary,
        [partial(heads.patch_figures, "path_patch")],
        main="effect",
    ),
    Entry(
        circuits.logit_attribution,
        "Which parts write the answer?",
        heads.logit_attribution_summary,
        [
            Panels(
                "logit_attribution",
                [partial(plots.head_map, variable="attribution")],
                share=False,
                seeds="each",
            )
        ],
        main="attribution",
    ),
    Entry(
        ml.pattern_scores,
        "What do the heads attend to?",
        heads.pattern_summary,
        [heads.pattern_figures],
        markov.pattern_findings,
        name="patterns",
        main="score",
    ),
    Entry(
        ml.markov_test,
        "Does it notice dependent flips?",
        coins.markov_test_summary,
        [Panels("markov_test", [plots.markov_test], size=(4.6, 3.6), share=False)],
        bayes_claims.markov_test_findings,
        main="transition",
        details={"previous": "transition", "next": "transition"},
    ),
    Entry(
        ml.causal_profile,
        "How far back does a token matter?",
        coins.profile_summary,
        [Panels("profile", [plots.causal_profile], size=(4.4, 3.4))],
        name="profile",
        main="influence",
        details={"distance": "influence"},
    ),
    Entry(
        ml.loss,
        "Loss",
        algorithms.error_summary,
        [algorithms.error_figures],
        main="loss",
        details={"position": "loss_by_position"},
    ),
    Entry(
        ml.kl,
        "Distance from the truth",
        algorithms.error_summary,
        [algorithms.error_figures],
        main="kl",
        details={"position": "kl_by_position"},
    ),
    Entry(
        ml.residuals,
        "What do the mechanisms miss?",
        plots=[decomposition.residual_figures],
        main="residual",
        details={"position": "fit_kl_by_position"},
    ),
    Entry(
        ml.markov_probes,
        "Retrieval or learning, without a fit",
        plots=[algorithms.markov_probe_figures],
        claims=markov.markov_probe_findings,
        name="probes",
        command="markov-probes",
        main="bigram_utilisation",
    ),
    Entry(
        ml.graft_sweep,
        "Which weights lost a mechanism?",
        plots=[Panels("grafts", [plots.grafts], size=(5.2, 3.6), seeds="each")],
        claims=causes.graft_claims,
        name="grafts",
        command="graft-sweep",
        main="weight_change",
        reading=causes.with_early,
    ),
    Entry(
        ml.clamp_layers,
        "Which mechanism survives uniform attention?",
        plots=[Panels("clamps", [causes.clamp_bars], size=(5.2, 3.6))],
        claims=cause_claims.clamp_findings,
        name="clamps",
        command="clamp-layers",
        main="weight_after",
    ),
    Entry(
        ml.swap_chains,
        "Can the model be moved to another chain?",
        plots=[
            Panels("swaps", [causes.patch_bars, causes.steer_bars], size=(5.2, 3.6), across=True)
        ],
        claims=cause_claims.swap_findings,
        name="swaps",
        command="swap-chains",
        main="kl",
        details={"swap": "advantage", "rival": "advantage"},
    ),
    Entry(
        ml.task_vectors,
        "Do activations encode the component?",
        plots=[Panels("task_vectors", [plots.task_vectors], size=(4.2, 3.4))],
        main="task_r2",
        details={"component": "vector", "d_model": "vector"},
    ),
    Entry(
        ml.attention_maps,
        "Attention maps",
        plots=[heads.attention_figures],
        name="attention",
        main="attention",
        tables=heads.attention_tables,
    ),
    Entry(
        ml.qk_table,
        "Which tokens does a head match?",
        plots=[partial(heads.table_figures, plots.qk_table)],
        main="score",
        details={"depth": "norm_scale"},
        defaults={"checkpoints": 1},
    ),
    Entry(
        ml.ov_table,
        "Which tokens does a head promote?",
        plots=[partial(heads.table_figures, plots.ov_table)],
        main="logit",
        details={"depth": "norm_scale"},
        defaults={"checkpoints": 1},
    ),
    Entry(
        ml.composition_scores,
        "Which heads feed which?",
        plots=[heads.composition_figures],
        name="composition",
        main="score",
    ),
    Entry(
        ml.decompose_logits,
        "Which part writes which mechanism's logits?",
        plots=[
            Panels(
                "logits",
                [plots.logits_by_part, plots.logits_by_depth],
                size=(5.4, 4.6),
                share=False,
                across=True,
                seeds="first",
            )
        ],
        name="logits",
        command="decompose-logits",
        main="coefficient",
        details={"depth": "cumulative"},
    ),
    Entry(
        dyck.sharing_of_run,
        "How much do the components share?",
        plots=[],
        name="sharing",
        main="kl",
        defaults={"checkpoints": 1},
        recorded_as="information_sharing",
    ),
]
ANALYSES = {entry.name: entry for entry in _ENTRIES}


def all_entries() -> dict[str, Entry]:
    """In the order of the report. A comparison takes a result and no model, so it is no analysis."""
    return {COMPARISON.name: COMPARISON, **ANALYSES}


def summary(result: xr.Dataset) -> Summary:
    """What a result says: a sentence over a short table, as commands and the report show it.

    The sentence is about each run's last checkpoint. A selection, such as `result.sel(layer=1)`, is
    summarised as it stands. If it lacks something that the analysis's own sentence needs, the
    summary gives the range of the main variable. One `position` or `group` is summarised by the
    variable that has it, such as `loss_by_position`. A slice of those doesn't change `loss` or
    `effect`, which the sentence is about.

    Args:
        result: the result of any analysis, on one model, a series or a sweep.

    Returns:
        A `Summary`. `print` shows it in 100 columns, and a notebook as HTML. `.text` is the answer
        in words, `.table` a DataFrame, and `.to_latex()` that table for `booktabs`.

    Example:
        >>> model, task = ml.circuits.induction_model(), ml.MarkovMixture(n_states=4, length=24)
        >>> heads = ml.summary(ml.knockout(model, task, n_sequences=20))
        >>> heads.text.partition(":")[0]
        'The largest changes in loss under mean ablation'
        >>> heads.table.columns[:3].tolist()
        ['layer', 'head', 'effect']
    """
    if not isinstance(result, xr.Dataset):
        raise MixlensError(
            f"summary needs the whole result of an analysis, not a {type(result).__name__}"
        )
    analysis = provenance(result).get("analysis")
    for entry in all_entries().values():
        if entry.recorded_as == analysis:
            return entry.summarise(result)
    return generic_summary(result)


def with_borrowed(results: Mapping[str, xr.Dataset]) -> dict[str, xr.Dataset]:
    """A study's results, of which two take over parts of its decomposition to show beside them."""
    results = dict(results)
    if "decomposition" in results:
        if "statistics" in results:
            results["statistics"] = algorithms.with_phases(
                results["statistics"], results["decomposition"]
            )
        if "patterns" in results:
            results["patterns"] = heads.with_decomposition(
                results["patterns"], results["decomposition"]
            )
    return results
