"""Results on stdout, as words, tables or JSON; notes and warnings on stderr."""

import json
import re
import sys
import textwrap
from collections.abc import Iterable

import pandas as pd

from mixlens.cli.tables import WIDTH
from mixlens.interp.tables import records
from mixlens.report.wording import wording


def note(message: object) -> None:
    sys.stdout.flush()  # so that both streams keep their order in one log
    print(message, file=sys.stderr)


def print_json(frame: pd.DataFrame) -> None:
    lines = [json.dumps(record, allow_nan=False) for record in records(frame)]
    print("[\n" + ",\n".join(lines) + "\n]")


def wrapped(text: str, indent: str = "") -> str:
    """To 100 columns. An indented line continues further in, and [a, b] and a = b stay whole."""
    lines = []
    for line in text.splitlines():
        own = line[: len(line) - len(line.lstrip())]
        joined = re.sub(r"(?<=\d), (?=[\d.e+-]+\])", ",\0", line).replace(" = ", "\0=\0")
        further = own + "  " if own else indent
        lines.append(
            textwrap.fill(joined, WIDTH, subsequent_indent=further, break_on_hyphens=False)
        )
    return "\n".join(lines).replace("\0", " ")


def print_words(paragraphs: Iterable[str]) -> None:
    """With an empty line after each."""
    for paragraph in paragraphs:
        print(wrapped(paragraph), end="\n\n", flush=True)


def print_terms(said: Iterable[str], coming: Iterable[str]) -> None:
    """Spell out the acronyms of both texts, also in names such as ood_kl, unless `said` has."""
    before = " ".join(said)
    words = {word.lower() for word in re.findall(r"[^\W_]+", " ".join([before, *coming]))}
    words |= {"r²"} if "r2" in words else set()
    terms = [
        f"{term} = {re.split(r'[:.]( |$)', definition)[0]}"
        for term, definition in wording()["terms"].items()
        if (term == "R²" or sum(map(str.isupper, term)) > 1) and term.lower() in words
        if not re.search(rf"{term} (\(|is the )", before)
    ]
    print_words([f"Terms: {'; '.join(terms)}."] * bool(terms))


def warn(texts: Iterable[str]) -> None:
    """In a log each has one line, for grep."""
    for text in texts:
        line = f"warning: {text}"
        note(wrapped(line, "    ") if sys.stderr.isatty() else line)
