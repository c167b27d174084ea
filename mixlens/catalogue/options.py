"""An analysis's options, read from the signature and the docstring of its function.

One pydantic model checks the table `[analyses.NAME]` of a study, and gives the command its flags.
"""

import inspect
from functools import cache
from typing import Any

import pydantic

from mixlens.catalogue.entry import Entry
from mixlens.interp.inputs.batches import is_data
from mixlens.settings import Settings, plain
from mixlens.signatures import Count, descriptions, parameters, plain_type

_CHECKPOINTS = "analyse only this many checkpoints of a run, evenly spread; 1 is the last."
_EXTRA = "add a mechanism, as NAME=MODULE:FUNCTION: your function from the task to a predictor."


@cache
def options_model(entry: Entry) -> type[Settings]:
    """A field for each parameter whose value a settings file can hold, and `checkpoints`.

    An analysis that takes `mechanisms` also gets `extra`, which names the user's own.
    """
    fields: dict[str, Any] = {}
    for function in (load() for load in (entry.analysis, entry.stating, entry.reading) if load):
        described = descriptions(function)
        for name, parameter in parameters(function).items():
            if kind := plain_type(parameter.annotation):
                default = entry.defaults.get(name, parameter.default)
                default = ... if default is inspect.Parameter.empty else plain(default)
                fields[name] = kind, pydantic.Field(default, description=described.get(name))
    if "mechanisms" in fields:
        fields["extra"] = dict[str, str] | None, pydantic.Field(None, description=_EXTRA)
    checkpoints = pydantic.Field(entry.defaults.get("checkpoints"), description=_CHECKPOINTS)
    fields["checkpoints"] = Count | None, checkpoints
    model: type[Settings] = pydantic.create_model("Options", __base__=Settings, **fields)
    return model


def file_options(entry: Entry) -> list[str]:
    """The parameters that take prompts or labels, which a command reads from a file."""
    return [name for name, parameter in parameters(entry.function).items() if is_data(parameter)]
