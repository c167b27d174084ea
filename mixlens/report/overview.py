"""The main finding, which begins a report and a study's last screen."""

from collections import Counter
from collections.abc import Mapping, Sequence

from mixlens.catalogue.analyses import COMPARISON, all_entries
from mixlens.catalogue.sentences import plural
from mixlens.catalogue.summary import Summary
from mixlens.report.wording import listed

_ONE_SEED = "in the one seed"


def section_rank(name: str) -> tuple[int, str]:
    """Analyses are shown in the order of the catalogue, and results with other names after them."""
    names = list(all_entries())
    return names.index(name) if name in names else len(names), name


def main_finding(summaries: Mapping[str, Summary]) -> list[str]:
    """The first paragraph of the comparison, if there is one, and that of the first analysis."""
    ranked = sorted(summaries, key=section_rank)
    chosen = ranked[:2] if COMPARISON.name in summaries else ranked[:1]
    return [summaries[name].paragraphs[0] for name in chosen]


def verdicts_in_words(verdicts: Sequence[tuple[str, str]]) -> str:
    """How many of the papers' claims got each verdict. Each comes with its note."""
    counts = Counter(note if note.endswith(_ONE_SEED) else verdict for verdict, note in verdicts)
    tally = []
    for verdict, count in counts.most_common():
        verb, _, rest = verdict.partition(" ")
        if verb in ("holds", "fails"):
            tally.append(f"{count} {verb if count == 1 else verb[:-1]} {rest}")
        else:
            tally.append(f"{count} {'is' if count == 1 else 'are'} {verdict}")
    checks = f"{len(verdicts)} {plural('check', len(verdicts))}"
    text = f"Of {checks} of the papers' claims, {listed(tally)}."
    if any(note.endswith(_ONE_SEED) for _, note in verdicts):
        text += " One seed can't show how runs vary, so a verdict needs two or more."
    return text
