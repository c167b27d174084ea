"""The analyses that a study file can name, each with its tables, figures and findings."""

from mixlens.studies.analyses.analysis import StudyAnalysis
from mixlens.studies.analyses.attention import Attention, Patterns, Probes
from mixlens.studies.analyses.coins import MarkovTest, Response
from mixlens.studies.analyses.context import Context, ContextPhases
from mixlens.studies.analyses.decomposition import Attribution, Control, Decomposition, Residuals
from mixlens.studies.analyses.dyck import Behaviour, Grammar, Specialization
from mixlens.studies.analyses.knockouts import Knockout
from mixlens.studies.analyses.probes import Probe
from mixlens.studies.analyses.span import Profile, Span

ANALYSES: dict[str, type[StudyAnalysis]] = {
    "decomposition": Decomposition,
    "context": Context,
    "context_phases": ContextPhases,
    "control": Control,
    "residuals": Residuals,
    "attribution": Attribution,
    "patterns": Patterns,
    "attention": Attention,
    "probes": Probes,
    "knockout": Knockout,
    "probe": Probe,
    "response": Response,
    "span": Span,
    "profile": Profile,
    "markov_test": MarkovTest,
    "grammar": Grammar,
    "specialization": Specialization,
    "behaviour": Behaviour,
}
