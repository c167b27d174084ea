"""The one screen that a study ends with: the finding, the parts that carry it, and the report."""

from mixlens.catalogue.analyses import summary
from mixlens.catalogue.sentences import plural
from mixlens.cli import printing
from mixlens.interp.tables import troubles
from mixlens.report.overview import main_finding, section_rank, verdicts_in_words
from mixlens.studies.running import StudyResult

_ABOUT_PARTS = ("attribution", "knockout", "specialization", "hypothesis")


def print_summary(done: StudyResult) -> None:
    first = sorted(done.results, key=section_rank)[:2]
    about_parts = [name for name in _ABOUT_PARTS if name in done.results][:1]
    finding = main_finding({name: summary(done.results[name]) for name in first})
    parts = [summary(done.results[name]).paragraphs[0] for name in about_parts]
    printing.print_words(dict.fromkeys([*finding, *parts]))
    if done.findings:
        printing.print_words([verdicts_in_words([(f.verdict, f.note) for f in done.findings])])

    n_warnings = 0
    for name, result in done.results.items():
        failures = troubles(result.drop_vars("warnings", errors="ignore"))
        printing.warn(f"{name}: {text}" for text in failures)
        n_warnings += len(troubles(result)) - len(failures)
    print(f"Report: {done.out / 'report.html'}")
    warnings = f"{n_warnings or 'no'} {plural('warning', n_warnings)}"
    print(f"It explains every result, and has {warnings}. results/ and figures/ lie beside it.")
