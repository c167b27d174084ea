"""Every analysis that a study file can name. Each is a command too."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import xarray as xr

import mixlens as ml
from mixlens.catalogue import (
    algorithms,
    answers,
    attention,
    causes,
    coins,
    decomposition,
    dyck,
    hypotheses,
    knockouts,
    probes,
    weights,
)
from mixlens.catalogue.control import decompose_with_tempered
from mixlens.catalogue.entry import Entry
from mixlens.catalogue.layout import one_figure
from mixlens.claims import bayes as coin_claims
from mixlens.claims import beliefs, markov
from mixlens.claims import causes as cause_claims
from mixlens.claims.bayes import specialization_findings
from mixlens.interp import circuits, plots
from mixlens.interp.analyses.specialization import best_specialization

_attribution_map = partial(plots.head_map, variable="attribution")

ANALYSES = {
    "decomposition": Entry(
        ml.decompose,
        "weight",
        decomposition.decomposition_figures,
        markov.decomposition_findings,
        more_tables=decomposition.boundary_table,
        summary=decomposition.decomposition_summary,
        draws_logits_too=True,
        command="decompose",
        words=answers.decomposition,
    ),
    "control": Entry(
        decompose_with_tempered,
        "weight",
        decomposition.control_figures,
        markov.control_findings,
        more_tables=decomposition.boundary_table,
        summary=decomposition.decomposition_summary,
        words=answers.decomposition,
    ),
    "context": Entry(
        ml.kl_by_context,
        "kl",
        decomposition.context_figures,
        markov.context_findings,
        words=answers.context,
    ),
    "context_phases": Entry(
        ml.decompose_by_context,
        "weight",
        decomposition.context_phase_figures,
        markov.context_phase_findings,
        summary=decomposition.decomposition_summary,
    ),
    "residuals": Entry(ml.residuals, "residual", decomposition.residual_figures),
    "attribution": Entry(
        ml.attribute,
        "weight_change",
        decomposition.attribution_figures,
        summary=decomposition.attribution_summary,
        command="attribute",
        words=answers.attribution,
    ),
    "grafts": Entry(
        ml.graft_sweep,
        "weight_change",
        one_figure("grafts", plots.grafts, each_seed=True, size=(5.2, 3.6)),
        cause_claims.graft_findings,
        command="graft-sweep",
    ),
    "clamps": Entry(
        ml.clamp_layers,
        "weight_after",
        one_figure("clamps", causes.clamp_bars, size=(5.2, 3.6)),
        cause_claims.clamp_findings,
        command="clamp-layers",
    ),
    "swaps": Entry(
        ml.swap_chains,
        "kl",
        one_figure("swaps", causes.patch_bars, causes.steer_bars, size=(5.2, 3.6), across=True),
        cause_claims.swap_findings,
        command="swap-chains",
    ),
    "causes": Entry(
        ml.decompose,
        "weight",
        causes.cause_figures,
        cause_claims.training_findings,
        more_tables=decomposition.boundary_table,
        summary=decomposition.decomposition_summary,
        beside=("clamps", "swaps", "grafts"),
        about="Decompose runs that were trained with clamps or frozen parts, beside plain ones.",
        words=answers.decomposition,
    ),
    "task_vectors": Entry(
        ml.task_vectors,
        "task_r2",
        one_figure("task_vectors", plots.task_vectors, size=(4.2, 3.4)),
        command="task-vectors",
    ),
    "statistics": Entry(
        ml.statistics_used,
        "r2",
        algorithms.statistics_figures,
        summary=algorithms.statistics_summary,
        words=algorithms.statistics_words,
        completed=algorithms.with_phases,
        command="statistics-used",
    ),
    "prior": Entry(
        ml.implicit_prior,
        "distance",
        algorithms.prior_figures,
        summary=algorithms.prior_summary,
        words=algorithms.prior_words,
        command="implicit-prior",
    ),
    "identify": Entry(
        ml.identify,
        "answer",
        summary=algorithms.identify_summary,
        words=algorithms.identify_words,
        checkpoints=6,
    ),
    "patterns": Entry(
        ml.pattern_scores,
        "score",
        attention.pattern_figures,
        markov.pattern_findings,
        completed=attention.with_decomposition,
        words=answers.patterns,
    ),
    "attention": Entry(
        ml.attention_maps,
        "attention",
        attention.attention_figures,
        table=attention.attention_table,
    ),
    "probes": Entry(
        ml.markov_probes,
        "bigram_utilisation",
        attention.markov_probe_figures,
        markov.markov_probe_findings,
        command="markov-probes",
    ),
    "knockout": Entry(
        knockouts.heads_or_parts,
        "effect",
        knockouts.knockout_figures,
        summary=knockouts.knockout_summary,
        words=answers.knockout,
    ),
    "probe": Entry(
        ml.probe, "r2", probes.probe_figures, beliefs.probe_findings, words=answers.probe
    ),
    "qk_table": Entry(
        ml.qk_table,
        "score",
        partial(weights.table_figures, "qk_table"),
        checkpoints=1,
    ),
    "ov_table": Entry(
        ml.ov_table,
        "logit",
        partial(weights.table_figures, "ov_table"),
        checkpoints=1,
    ),
    "composition": Entry(ml.composition_scores, "score", weights.composition_figures),
    "logits": Entry(
        ml.decompose_logits, "coefficient", weights.logit_figures, command="decompose-logits"
    ),
    "response": Entry(
        ml.response_curve,
        "p_heads",
        coins.response_figures,
        coin_claims.response_findings,
        words=answers.response,
    ),
    "span": Entry(
        ml.attention_span,
        "span",
        coins.span_figures,
        coin_claims.span_findings,
        summary=coins.span_summary,
        words=answers.span,
    ),
    "profile": Entry(
        ml.causal_profile,
        "influence",
        one_figure("profile", plots.causal_profile, size=(4.4, 3.4)),
        words=answers.profile,
    ),
    "markov_test": Entry(
        ml.markov_test,
        "transition",
        coins.markov_test_figures,
        coin_claims.markov_test_findings,
        words=answers.markov_test,
    ),
    "grammar": Entry(
        ml.grammar_accuracy,
        "accuracy",
        dyck.grammar_figures,
        dyck.grammar_findings,
        dyck.grammar_table,
        words=answers.grammar,
    ),
    "specialization": Entry(
        ml.specialization,
        "score",
        dyck.specialization_figures,
        specialization_findings,
        summary=dyck.specialization_summary,
        words=answers.specialization,
    ),
    "best_specialization": Entry(
        best_specialization,
        "score",
        dyck.best_specialization_figures,
        specialization_findings,
        summary=dyck.specialization_summary,
        command="best-specialization",
        words=answers.specialization,
    ),
    "behaviour": Entry(ml.behaviour, "distance", words=answers.behaviour),
    "sharing": Entry(dyck.sharing_of_run, "kl", checkpoints=1),
    "loss": Entry(ml.loss, "loss", probes.position_figures, words=answers.loss),
    "kl": Entry(ml.kl, "kl", probes.position_figures, words=answers.kl),
    "patch": Entry(
        circuits.patch, "effect", partial(knockouts.patch_figures, "patch"), words=answers.patch
    ),
    "path_patch": Entry(
        circuits.path_patch,
        "effect",
        partial(knockouts.patch_figures, "path_patch"),
        words=answers.patch,
    ),
    "logit_attribution": Entry(
        circuits.logit_attribution,
        "attribution",
        one_figure("logit_attribution", _attribution_map, each_seed=True, share=False),
        words=answers.logit_attribution,
    ),
    "faithfulness": Entry(
        circuits.faithfulness,
        "faithfulness",
        summary=hypotheses.faithfulness_summary,
        words=answers.faithfulness,
    ),
    "discover": Entry(
        circuits.discover,
        "faithfulness",
        one_figure("discover", plots.faithfulness_curve, each_seed=True),
        summary=hypotheses.faithfulness_summary,
        words=answers.faithfulness,
    ),
    "hypothesis": Entry(
        hypotheses.check_tables,
        "verdict",
        hypotheses.hypothesis_figures,
        summary=hypotheses.hypothesis_summary,
        words=answers.hypothesis,
    ),
}

_READING = {
    "grammar": dyck.with_selection,
    "context": decomposition.with_claims,
    "grafts": causes.with_early,
}
ANALYSES = {
    name: replace(
        entry, name=name, defaults={"checkpoints": entry.checkpoints}, reading=_READING.get(name)
    )
    for name, entry in ANALYSES.items()
}


def with_borrowed(results: Mapping[str, xr.Dataset]) -> dict[str, xr.Dataset]:
    return {
        name: complete(result, results) if (complete := ANALYSES[name].completed) else result
        for name, result in results.items()
    }
