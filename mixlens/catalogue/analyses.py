"""Every analysis that a study file can name and a command can run, and `summary` of any result.

Code is named in a `lambda`, so that a command imports only the analysis that it runs, and matplotlib
only if it draws.
"""

from collections.abc import Mapping
from functools import partial

import xarray as xr

import mixlens as ml
from mixlens import catalogue, claims, interp
from mixlens.catalogue import figures
from mixlens.catalogue.entry import Entry, generic_summary
from mixlens.catalogue.summary import Summary
from mixlens.errors import MixlensError
from mixlens.interp.results import provenance

# In the order of the report, whose main finding is that of the first one in a study.
_ENTRIES = [
    Entry(
        "decomposition",
        lambda: ml.decompose,
        "Which mechanism does the model run, and when?",
        summary=lambda: catalogue.decomposition.decomposition_summary,
        plots=lambda: [figures.decomposition.decomposition_figures],
        claims=lambda: claims.markov.decomposition_findings,
        command="decompose",
        main="weight",
        tables=lambda: catalogue.decomposition.tables_with_boundaries,
        in_study=lambda options: {"space": "both"} if options["space"] == "probability" else {},
    ),
    Entry(
        "identify",
        lambda: ml.identify,
        "Which algorithm is it, in words?",
        summary=lambda: catalogue.algorithms.identify_summary,
        plots=lambda: [],
        main="answer",
        defaults={"checkpoints": 6},
    ),
    Entry(
        "statistics",
        lambda: ml.statistics_used,
        "What does the model read from its context?",
        summary=lambda: catalogue.algorithms.statistics_summary,
        plots=lambda: [figures.algorithms.statistics_figures],
        command="statistics-used",
        main="r2",
    ),
    Entry(
        "prior",
        lambda: ml.implicit_prior,
        "Which components has the model memorised?",
        summary=lambda: catalogue.algorithms.prior_summary,
        plots=lambda: [figures.algorithms.prior_figures],
        command="implicit-prior",
        main="distance",
    ),
    Entry(
        "attribution",
        lambda: ml.attribute,
        "Which parts carry which mechanism?",
        summary=lambda: catalogue.decomposition.attribution_summary,
        plots=lambda: [figures.decomposition.attribution_figures],
        command="attribute",
        main="weight_change",
    ),
    Entry(
        "response",
        lambda: ml.response_curve,
        "How does the model respond to new coins?",
        summary=lambda: catalogue.coins.response_summary,
        plots=lambda: [figures.coins.response_figures],
        claims=lambda: claims.bayes.response_findings,
        main="p_heads",
        details={"region": "error"},
        recorded_as="response_curve",
        default_length=lambda: interp.lengths.RESPONSE_LENGTHS,
    ),
    Entry(
        "span",
        lambda: ml.attention_span,
        "Does it weaken evidence, or forget it?",
        summary=lambda: catalogue.coins.span_summary,
        plots=lambda: [figures.coins.span_figures],
        claims=lambda: claims.bayes.span_findings,
        main="span",
        details={"layer": "head_distance", "head": "head_distance", "distance": "influence"},
        recorded_as="attention_span",
        default_length=lambda: interp.lengths.LENGTH,
    ),
    Entry(
        "grammar",
        lambda: ml.grammar_accuracy,
        "Does it compose the languages?",
        summary=lambda: catalogue.dyck.grammar_summary,
        plots=lambda: [figures.dyck.grammar_figures],
        claims=lambda: catalogue.dyck.grammar_claims,
        main="accuracy",
        tables=lambda: catalogue.dyck.grammar_tables,
        reading=lambda: catalogue.dyck.with_selection,
        details={"weighting": "bayes_accuracy", "bayes_noise": "bayes_accuracy"},
        recorded_as="grammar_accuracy",
    ),
    Entry(
        "specialization",
        lambda: ml.specialization,
        "Do heads specialize in components?",
        summary=lambda: catalogue.dyck.specialization_summary,
        plots=lambda: [figures.dyck.specialization_figures],
        claims=lambda: claims.bayes.specialization_findings,
        main="score",
    ),
    Entry(
        "best_specialization",
        lambda: catalogue.dyck.best_specialization,
        "Do heads specialize, at the best checkpoint?",
        summary=lambda: catalogue.dyck.specialization_summary,
        plots=lambda: [figures.dyck.best_specialization_figures],
        claims=lambda: claims.bayes.specialization_findings,
        main="score",
    ),
    Entry(
        "probe",
        lambda: ml.probe,
        "What can be decoded from the activations?",
        summary=lambda: catalogue.heads.probe_summary,
        plots=lambda: [figures.heads.probe_figures, figures.heads.simplex_figures],
        claims=lambda: claims.beliefs.probe_findings,
        main="r2",
    ),
    Entry(
        "behaviour",
        lambda: ml.behaviour,
        "Is it Bayes, a reweighting or a generalist?",
        summary=lambda: catalogue.algorithms.behaviour_summary,
        plots=lambda: [],
        main="distance",
        details={"behaviour": "distance"},
    ),
    Entry(
        "causes",
        lambda: ml.decompose,
        "What do interventions in training change?",
        summary=lambda: catalogue.decomposition.decomposition_summary,
        plots=lambda: [figures.causes.training_figures],
        claims=lambda: claims.causes.training_findings,
        about="Decompose runs that were trained with clamps or frozen parts, beside plain ones.",
        main="weight",
        tables=lambda: catalogue.decomposition.tables_with_boundaries,
        recorded_as="decompose",
        others=["clamps", "interchange", "grafts"],
        joint_plot=lambda: figures.causes.story_figures,
    ),
    Entry(
        "context",
        lambda: ml.kl_by_context,
        "Does more context help?",
        summary=lambda: catalogue.decomposition.context_summary,
        plots=lambda: [figures.decomposition.context_figures],
        claims=lambda: catalogue.decomposition.context_claims,
        main="kl",
        reading=lambda: catalogue.decomposition.with_claims,
        details={"mechanism": "mechanism_kl"},
        recorded_as="kl_by_context",
    ),
    Entry(
        "control",
        lambda: ml.decompose,
        "Is it only weakened retrieval?",
        summary=lambda: catalogue.decomposition.decomposition_summary,
        plots=lambda: [figures.decomposition.control_figures],
        claims=lambda: claims.markov.control_findings,
        about="Decompose with tempered Bayes as a rival to in-context learning.",
        main="weight",
        tables=lambda: catalogue.decomposition.tables_with_boundaries,
        defaults={"tempered": 4.0},
        recorded_as="decompose",
    ),
    Entry(
        "context_phases",
        lambda: ml.decompose_by_context,
        "Which mechanism at which context length?",
        summary=lambda: catalogue.decomposition.decomposition_summary,
        plots=lambda: [figures.decomposition.context_phase_figures],
        claims=lambda: claims.markov.context_phase_findings,
        main="weight",
        recorded_as="decompose",
    ),
    Entry(
        "hypothesis",
        lambda: ml.circuits.check,
        "Circuit hypotheses",
        summary=lambda: catalogue.hypotheses.hypothesis_summary,
        plots=lambda: [figures.hypotheses.hypothesis_figures],
        main="verdict",
        details={"criterion": "value"},
        about="Test circuit hypotheses.",
        stating=lambda: catalogue.hypotheses.from_tables,
        recorded_as="check",
    ),
    Entry(
        "discover",
        lambda: ml.circuits.discover,
        "The smallest faithful circuit",
        summary=lambda: catalogue.hypotheses.faithfulness_summary,
        plots=lambda: [figures.hypotheses.discovery_figures],
        main="faithfulness",
        details={
            "size": "faithfulness_by_size",
            "fraction": "faithfulness_by_fraction",
            "quantile": "faithfulness_spread",
        },
    ),
    Entry(
        "faithfulness",
        lambda: ml.circuits.faithfulness,
        "Does the circuit do what the model does?",
        summary=lambda: catalogue.hypotheses.faithfulness_summary,
        plots=lambda: [],
        main="faithfulness",
        details={"quantile": "faithfulness_spread"},
    ),
    Entry(
        "knockout",
        lambda: ml.knockout,
        "Which heads matter?",
        summary=lambda: catalogue.heads.knockout_summary,
        plots=lambda: [figures.heads.knockout_figures],
        main="effect",
        details={
            "at": "effect_by_ablated_position",
            "position": "effect_by_position",
            "prompt": "effect_by_prompt",
            "group": "effect_by_group",
        },
        recorded_as="ablate",
    ),
    Entry(
        "screen",
        lambda: ml.screen,
        "Which neurons matter?",
        summary=lambda: catalogue.screening.screen_summary,
        plots=lambda: [figures.screening.screen_figures],
        main="effect",
        defaults={"checkpoints": 1},
    ),
    Entry(
        "patch",
        lambda: ml.circuits.patch,
        "Which activations carry the difference?",
        summary=lambda: catalogue.heads.patch_summary,
        read_parts=lambda: catalogue.parts.patched,
        plots=lambda: [partial(figures.heads.patch_figures, "patch")],
        main="effect",
    ),
    Entry(
        "path_patch",
        lambda: ml.circuits.path_patch,
        "Which paths carry the difference?",
        summary=lambda: catalogue.heads.patch_summary,
        read_parts=lambda: catalogue.parts.patched,
        plots=lambda: [partial(figures.heads.patch_figures, "path_patch")],
        main="effect",
    ),
    Entry(
        "logit_attribution",
        lambda: ml.circuits.logit_attribution,
        "Which parts write the answer?",
        summary=lambda: catalogue.heads.logit_attribution_summary,
        plots=lambda: [figures.heads.logit_attribution_figures],
        main="attribution",
    ),
    Entry(
        "patterns",
        lambda: ml.pattern_scores,
        "What do the heads attend to?",
        summary=lambda: catalogue.heads.pattern_summary,
        plots=lambda: [figures.heads.pattern_figures],
        claims=lambda: claims.markov.pattern_findings,
        main="score",
        recorded_as="pattern_scores",
        others=["decomposition"],
        borrow=lambda: catalogue.heads.with_decomposition,
    ),
    Entry(
        "emergence",
        lambda: ml.emergence,
        "When does in-context learning set in?",
        summary=lambda: catalogue.emergence.emergence_summary,
        plots=lambda: [figures.emergence.emergence_figures],
        claims=lambda: claims.vocabulary.vocabulary_findings,
        main="ood_loss",
    ),
    Entry(
        "markov_test",
        lambda: ml.markov_test,
        "Does it notice dependent flips?",
        summary=lambda: catalogue.coins.markov_test_summary,
        plots=lambda: [figures.coins.markov_test_figures],
        claims=lambda: claims.bayes.markov_test_findings,
        main="transition",
        details={"previous": "transition", "next": "transition"},
        default_length=lambda: interp.lengths.LENGTH,
    ),
    Entry(
        "profile",
        lambda: ml.causal_profile,
        "How far back does a token matter?",
        summary=lambda: catalogue.coins.profile_summary,
        plots=lambda: [figures.coins.profile_figures],
        main="influence",
        details={"distance": "influence"},
        recorded_as="causal_profile",
    ),
    Entry(
        "loss",
        lambda: ml.loss,
        "Loss",
        summary=lambda: catalogue.algorithms.error_summary,
        plots=lambda: [figures.algorithms.error_figures],
        main="loss",
        details={"position": "loss_by_position"},
    ),
    Entry(
        "kl",
        lambda: ml.kl,
        "Distance from the truth",
        summary=lambda: catalogue.algorithms.error_summary,
        plots=lambda: [figures.algorithms.error_figures],
        main="kl",
        details={"position": "kl_by_position"},
    ),
    Entry(
        "residuals",
        lambda: ml.residuals,
        "What do the mechanisms miss?",
        plots=lambda: [figures.decomposition.residual_figures],
        main="residual",
        details={"position": "fit_kl_by_position"},
    ),
    Entry(
        "probes",
        lambda: ml.markov_probes,
        "Retrieval or learning, without a fit",
        plots=lambda: [figures.algorithms.markov_probe_figures],
        claims=lambda: claims.markov.markov_probe_findings,
        command="markov-probes",
        main="bigram_utilisation",
    ),
    Entry(
        "grafts",
        lambda: ml.graft_sweep,
        "Which weights lost a mechanism?",
        plots=lambda: [figures.causes.graft_figures],
        read_parts=lambda: catalogue.parts.grafted,
        claims=lambda: catalogue.causes.graft_claims,
        command="graft-sweep",
        main="weight_change",
        reading=lambda: catalogue.causes.with_early,
    ),
    Entry(
        "clamps",
        lambda: ml.clamp_layers,
        "Which mechanism survives uniform attention?",
        plots=lambda: [figures.causes.clamp_figures],
        claims=lambda: claims.causes.clamp_findings,
        command="clamp-layers",
        main="weight_after",
    ),
    Entry(
        "interchange",
        lambda: ml.interchange,
        "Does a subspace carry a variable?",
        summary=lambda: catalogue.variables.interchange_summary,
        plots=lambda: [figures.causes.interchange_figures],
        claims=lambda: claims.causes.interchange_findings,
        main="score",
        details={"d_model": "basis", "rank": "basis"},
    ),
    Entry(
        "task_vectors",
        lambda: ml.task_vectors,
        "Do activations encode the component?",
        plots=lambda: [figures.causes.task_vector_figures],
        main="task_r2",
        details={"component": "vector", "d_model": "vector"},
    ),
    Entry(
        "attention",
        lambda: ml.attention_maps,
        "Attention maps",
        length_is_of_prompts=False,
        summary=lambda: catalogue.heads.attention_summary,
        plots=lambda: [figures.heads.attention_figures],
        main="attention",
        tables=lambda: catalogue.heads.attention_tables,
        recorded_as="attention_maps",
    ),
    Entry(
        "qk_table",
        lambda: ml.qk_table,
        "Which tokens does a head match?",
        plots=lambda: [partial(figures.heads.table_figures, ml.plots.qk_table)],
        main="score",
        details={"depth": "norm_scale"},
        defaults={"checkpoints": 1},
    ),
    Entry(
        "ov_table",
        lambda: ml.ov_table,
        "Which tokens does a head promote?",
        plots=lambda: [partial(figures.heads.table_figures, ml.plots.ov_table)],
        main="logit",
        details={"depth": "norm_scale"},
        defaults={"checkpoints": 1},
    ),
    Entry(
        "composition",
        lambda: ml.composition_scores,
        "Which heads feed which?",
        plots=lambda: [figures.heads.composition_figures],
        main="score",
        recorded_as="composition_scores",
    ),
    Entry(
        "logits",
        lambda: ml.decompose_logits,
        "Which part writes which mechanism's logits?",
        plots=lambda: [figures.heads.logit_figures],
        command="decompose-logits",
        main="coefficient",
        details={"depth": "cumulative"},
    ),
    Entry(
        "sharing",
        lambda: catalogue.dyck.sharing_of_run,
        "How much do the components share?",
        plots=lambda: [],
        main="kl",
        defaults={"checkpoints": 1},
        recorded_as="information_sharing",
    ),
]
ANALYSES = {entry.name: entry for entry in _ENTRIES}
COMPARISON = Entry(
    "comparison",
    lambda: ml.compare,
    "Do the conditions differ?",
    summary=lambda: catalogue.comparing.comparison_summary,
    plots=lambda: [figures.comparing.comparison_figures],
    tables=lambda: catalogue.comparing.comparison_tables,
    command="compare",
)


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
    """A study's results, each with what it takes over from the others."""
    joined = dict(results)
    for name, result in results.items():
        entry = ANALYSES[name]
        if entry.borrow and (others := entry.others_in(results)):
            joined[name] = entry.borrow()(result, others)
    return joined
