"""The words of `wording.toml`: definitions of terms, and captions."""

import re
import tomllib
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

from mixlens.errors import joined, split_warnings
from mixlens.tasks.storage import task_terms


@cache
def wording() -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))


def _definitions() -> dict[str, str]:
    """Of the terms of `wording.toml`, and of those that the tasks bring."""
    return {**wording()["terms"], **task_terms()}


def terms_in(*texts: str) -> dict[str, str]:
    """The definition of each term that occurs in the texts, also in the plural."""
    whole = re.sub("|".join(wording()["other_senses"]), " ", "\n".join(texts), flags=re.I)
    return {
        term: definition
        for term, definition in _definitions().items()
        if re.search(rf"(?<!\w){re.escape(term)}s?(?!\w)", whole, re.I if term.islower() else 0)
    }


def spelled_out(term: str) -> str:
    """A term with its short name, such as "BLBA (bigram retrieval)"; any other text as it is."""
    name, colon, _ = _definitions().get(term, "").partition(": ")
    return f"{term} ({name})" if colon and not re.search(r"[.,]", name) else term


def acronyms_spelled_out(text: str, table: str) -> str:
    """A line of the acronyms in both, also in names such as ood_kl, that `text` doesn't explain."""
    words = {word.lower() for word in re.findall(r"[^\W_]+", f"{text} {table}")}
    if "r2" in words:
        words.add("r²")
    terms = [
        f"{term} = {re.split(r'[:.]( |$)', definition)[0]}"
        for term, definition in _definitions().items()
        if (term == "R²" or sum(map(str.isupper, term)) > 1) and term.lower() in words
        if not re.search(rf"{term} (\(|is the )", text)
    ]
    return f"Terms: {'; '.join(terms)}." if terms else ""


def mechanism_in_words(name: str) -> tuple[str, str]:
    """Its name spelled out, and what it does, if that is known."""
    full, definition = spelled_out(name), _definitions().get(name, "")
    meaning = definition if full == name else definition.partition(": ")[2]
    return full, meaning[:1].upper() + meaning[1:]


def without_advice(warnings: str) -> str:
    """Each warning up to its last colon. What follows is for someone who can run the analysis."""
    advice = re.compile(r"^(.*): (?![^(]*\)).*")  # but not a colon in brackets
    return "; ".join(advice.sub(r"\1", text) for text in split_warnings(warnings))


def caption_key(figure: str) -> str | None:
    """The entry of `[figures]` that describes a figure's file."""
    keys = [key for key in wording()["figures"] if f"{figure}_".startswith(f"{key}_")]
    return max(keys, key=len, default=None)


def listed(values: Iterable[object], last: str = "and") -> str:
    """ "a, b and c". Of more than twelve, the middle is left out."""
    words = [str(value) for value in values]
    return f"{', '.join(words[:3])}, …, {words[-1]}" if len(words) > 12 else joined(words, last)


def setting_text(value: object) -> str:
    """A stored setting as a person would write it."""
    if isinstance(value, dict):
        return "; ".join(f"{key}: {setting_text(item)}" for key, item in value.items()) or "none"
    if isinstance(value, list):
        return ", ".join(map(setting_text, value)) or "none"
    if isinstance(value, bool):
        return "yes" if value else "no"
    return "not set" if value is None else str(value)
