"""Reading the tables that earlier releases wrote into a study's folder."""

from collections.abc import Mapping
from typing import Any

_KEPT_OF_SWAPS = "positions", "n_sequences", "seed", "checkpoints", "only", "optional"
_DIMS_OF_SWAPS = "intervention", "row", "swap", "rival"


def with_current_analyses(analyses: Mapping[str, Any]) -> dict[str, Any]:
    """`[analyses.swaps]` patched a layer's heads from another chain. It is read as `interchange`."""
    tables = dict(analyses)
    if (old := tables.pop("swaps", None)) is None:
        return tables
    new = old
    if isinstance(old, dict):
        new = {key: old[key] for key in _KEPT_OF_SWAPS if key in old}
        if "layer" in old:
            new["after"] = f"{old['layer']}.*"
    tables.setdefault("interchange", new)
    comparison = tables.get("comparison")
    if isinstance(comparison, dict) and comparison.get("of") == "swaps":
        only = {k: v for k, v in comparison.get("only", {}).items() if k not in _DIMS_OF_SWAPS}
        tables["comparison"] = comparison | {"of": "interchange", "only": only}
        tables["comparison"].pop("variables", None)
    return tables
