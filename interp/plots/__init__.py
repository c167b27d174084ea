"""Plots of results. Each takes a result and `ax=`, and returns the axes.

Seeds are averaged, and a band shows their range; with one seed it shows the 95% interval. Select
one value of any other dimension that a plot has no room for, as in `result.sel(n_chains=64)`.

`save(ax, "figure.pdf", width=3.25)` writes a plot at the width of a paper's column.
"""

from mixlens.interp.plots.algorithms import (
    memorisation,
    recovered_matrices,
    statistics_diagram,
    statistics_used,
)
from mixlens.interp.plots.bayes import (
    accuracy_over_training,
    accuracy_table,
    causal_profile,
    markov_test,
    response_curve,
    response_error,
    span,
)
from mixlens.interp.plots.below_heads import (
    composition,
    logits_by_depth,
    logits_by_part,
    ov_table,
    probe,
    probe_simplex,
    qk_table,
)
from mixlens.interp.plots.circuits import circuit, faithfulness_curve, patching_map, verdicts
from mixlens.interp.plots.comparisons import comparison
from mixlens.interp.plots.components import (
    component_map,
    specialization,
    specialization_over_training,
    specialization_paths,
    ternary_axes,
)
from mixlens.interp.plots.curves import (
    by_position,
    kl_by_context,
    kl_over_training,
    ood_prediction,
    weights,
)
from mixlens.interp.plots.emergence import emergence
from mixlens.interp.plots.heads import (
    effects,
    effects_by_group,
    effects_by_position,
    effects_over_training,
    grafts,
    head_map,
    task_vectors,
)
from mixlens.interp.plots.mechanisms import (
    attention_map,
    attribution,
    markov_probes,
    ood_by_diversity,
    pattern_scores,
    residuals,
)
from mixlens.interp.plots.phases import ood_map, phase_diagram
from mixlens.interp.plots.saving import save
from mixlens.interp.plots.screening import screen
from mixlens.interp.plots.variables import interchange

__all__ = [
    "accuracy_over_training",
    "accuracy_table",
    "attention_map",
    "attribution",
    "by_position",
    "causal_profile",
    "circuit",
    "comparison",
    "component_map",
    "composition",
    "effects",
    "effects_by_group",
    "effects_by_position",
    "effects_over_training",
    "emergence",
    "faithfulness_curve",
    "grafts",
    "head_map",
    "interchange",
    "kl_by_context",
    "kl_over_training",
    "logits_by_depth",
    "logits_by_part",
    "markov_probes",
    "markov_test",
    "memorisation",
    "ood_by_diversity",
    "ood_map",
    "ood_prediction",
    "ov_table",
    "patching_map",
    "pattern_scores",
    "phase_diagram",
    "probe",
    "probe_simplex",
    "qk_table",
    "recovered_matrices",
    "residuals",
    "response_curve",
    "response_error",
    "save",
    "screen",
    "span",
    "specialization",
    "specialization_over_training",
    "specialization_paths",
    "statistics_diagram",
    "statistics_used",
    "task_vectors",
    "ternary_axes",
    "verdicts",
    "weights",
]
