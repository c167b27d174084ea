"""How each kind of analysis reads the names of parts, so that a study can check them early."""

from typing import Any

from mixlens.interp.inputs.parts import named_sets
from mixlens.interp.interventions.edges import placed_sets
from mixlens.interp.interventions.grafting import graft_sets
from mixlens.models.config import ModelConfig

ablated, grafted = placed_sets, graft_sets


def patched(parts: Any, shape: ModelConfig) -> object:
    """Patches may name "embed" too."""
    listed = [parts] if isinstance(parts, str) else parts
    if "embed" in listed:
        parts = [part for part in listed if part != "embed"] or "all"
    return named_sets(parts, shape)
