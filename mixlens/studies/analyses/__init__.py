"""The analyses that a study file can name, each with its tables, figures and findings."""

from mixlens.studies.analyses import dyck
from mixlens.studies.analyses.analysis import StudyAnalysis
from mixlens.studies.analyses.coins import MarkovTest, Profile, Response, Span
from mixlens.studies.analyses.decomposition import Context, Decomposition
from mixlens.studies.analyses.knockouts import Knockout

ANALYSES: dict[str, type[StudyAnalysis]] = {
    "decomposition": Decomposition,
    "context": Context,
    "knockout": Knockout,
    "response": Response,
    "span": Span,
    "profile": Profile,
    "markov_test": MarkovTest,
    **dyck.ANALYSES,
}
