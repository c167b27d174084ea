"""Circuits: running them, patching, finding them, and testing claims about them."""

from mixlens.interp.circuits.carries import Carries
from mixlens.interp.circuits.checking import across_seeds, check
from mixlens.interp.circuits.circuit import Circuit
from mixlens.interp.circuits.discovery import Discovered, discover, faithfulness
from mixlens.interp.circuits.distance import circuit_model_distance
from mixlens.interp.circuits.hypotheses import Attends, Hypothesis, Implements, Role, Specializes
from mixlens.interp.circuits.patching import logit_attribution, patch, path_patch
from mixlens.interp.circuits.structure import (
    Equivalence,
    Faithful,
    Independence,
    Minimality,
    Necessity,
    Sufficiency,
)
from mixlens.interp.circuits.trial import Scores, Trial
from mixlens.interp.verdicts import Criterion
from mixlens.models.planted import Planted, induction_model, retrieval_model, unigram_model

__all__ = [
    "Attends",
    "Carries",
    "Circuit",
    "Criterion",
    "Discovered",
    "Equivalence",
    "Faithful",
    "Hypothesis",
    "Implements",
    "Independence",
    "Minimality",
    "Necessity",
    "Planted",
    "Role",
    "Scores",
    "Specializes",
    "Sufficiency",
    "Trial",
    "across_seeds",
    "check",
    "circuit_model_distance",
    "discover",
    "faithfulness",
    "induction_model",
    "logit_attribution",
    "patch",
    "path_patch",
    "retrieval_model",
    "unigram_model",
]
