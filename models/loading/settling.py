"""Refusing a model that may not be the one that was trained, with the config that settles it."""

import json
from pathlib import Path

from mixlens.errors import MixlensError, joined
from mixlens.models.loading.architecture import UNKNOWN, Built
from mixlens.models.loading.configs import Config, other_configs
from mixlens.models.loading.stored import USE_A_LOADER


def require_settled(file: Path, config: Config, given: Config, built: Built) -> None:
    """`config` is all that was read. The printed one takes the place of the `given` one."""
    normed = built.model.cfg.normalization_type is not None
    doubts = [doubt for doubt in config.doubts if normed or doubt.field != "eps"]
    if not doubts and not built.guessed:
        return
    settled = given.fields | dict.fromkeys(given.nulls()) | built.guessed
    settled |= {doubt.field or doubt.name: doubt.likely for doubt in doubts}

    causes = [f"its config's {d.name} = {d.value!r:.40} {d.reason}" for d in doubts if d.field]
    if unshown := [name for name in built.guessed if all(d.field != name for d in doubts)]:
        causes.append(f"neither its weights nor a config show {joined(unshown)}")
    advice = []
    if causes:
        fill = f"Fill in each {UNKNOWN}, and check" if UNKNOWN in settled.values() else "Check"
        advice.append(f"{fill} each value against the code that trained it")
    if unknown := [f"{d.name} = {d.value!r:.40}" for d in doubts if not d.field]:
        causes.append(f"its config has {joined(unknown)}, which may change the forward pass")
        advice.append(f"Set a key to null only if it has no effect. Otherwise, {USE_A_LOADER}")
    if not config.fields and (nearby := other_configs(file)):
        advice.append(f"If its config is {joined(nearby[:3], 'or')}, give that file")
    raise MixlensError(
        f"{', and '.join(causes)}: settle that with config='{json.dumps(settled)}' (--config). "
        f"{'. '.join(advice)}"
    )
