"""The decorator `analysis`, which makes a signature the one declaration of an analysis's options."""

import functools
import inspect
import json
from collections.abc import Callable, Collection
from typing import Any, ParamSpec

import xarray as xr

from mixlens.errors import require_choice
from mixlens.interp.inputs.batches import is_data
from mixlens.interp.inputs.options import DESCRIPTIONS
from mixlens.interp.inputs.positions import describe
from mixlens.interp.lifting.notes import collecting, raise_warnings, with_notes
from mixlens.interp.results.provenance import provenance, with_settings
from mixlens.interp.stats.bootstrap import TOO_FEW, few_sequences
from mixlens.paths import without_folders
from mixlens.signatures import descriptions, documented, parameters, plain_type, require_valid

P = ParamSpec("P")


def analysis(
    *, options_of: Callable[..., Any] | None = None, without: Collection[str] = ()
) -> Callable[[Callable[P, xr.Dataset]], Callable[P, xr.Dataset]]:
    """Check each argument against its annotation, and record the options in the result.

    A warning is kept in the result and raised once, however often and wherever it arose.

    Parameters that the docstring leaves out get their description from `DESCRIPTIONS`.

    Args:
        options_of: a function or a dataclass whose keyword-only parameters this one takes as
            `**options`. They join its signature, and it receives all of them, defaults included.
        without: those of them that it doesn't take.
    """

    def declare(function: Callable[P, xr.Dataset]) -> Callable[P, xr.Dataset]:
        declared = {k: p for k, p in parameters(function).items() if p.kind is not p.VAR_KEYWORD}
        for name, p in parameters(options_of).items() if options_of else ():
            if p.kind is p.KEYWORD_ONLY and name not in without:
                declared.setdefault(name, p)
        signature = inspect.signature(function).replace(parameters=list(declared.values()))
        options = [k for k, p in declared.items() if plain_type(p.annotation) and not is_data(p)]

        @functools.wraps(function)
        def checked(*args: P.args, **kwargs: P.kwargs) -> xr.Dataset:
            for name in kwargs if options_of else ():
                require_choice("an option", name, declared)
            call = signature.bind(*args, **kwargs)
            call.apply_defaults()
            for name in options:
                require_valid(name, call.arguments[name], declared[name].annotation)
            settings = {name: _recorded(call.arguments[name]) for name in options}
            with collecting() as raised:
                result = with_settings(function(*call.args, **call.kwargs), settings)
            result = with_notes(result, [*raised, *_small_sample(result)])
            raise_warnings(result)
            return result

        checked.__signature__ = signature  # type: ignore[attr-defined]
        return documented(DESCRIPTIONS | descriptions(options_of or ""))(checked)

    return declare


def _small_sample(result: xr.Dataset) -> list[str]:
    """A warning of intervals over few sequences, unless the analysis gave its own."""
    if "warnings" not in result or not any(str(name).endswith("_low") for name in result):
        return []
    if any(TOO_FEW in str(text) for text in result["warnings"].values.flat):
        return []
    settings = provenance(result).get("settings", {})
    size = (settings.get("data") or {}).get("n_sequences", settings.get("n_sequences"))
    return few_sequences(size) if isinstance(size, int) else []


def _recorded(value: Any) -> Any:
    """An option as JSON. A function is recorded by its name."""

    def as_json(item: Any) -> Any:
        if isinstance(item, slice | range) or hasattr(item, "tolist"):
            return describe(item)
        return getattr(item, "__qualname__", None) or without_folders(f"{item!s:.200}")

    return json.loads(json.dumps(value, default=as_json, skipkeys=True))
