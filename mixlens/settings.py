"""Validated, immutable settings whose errors are one line that names the key."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import pydantic

from mixlens.errors import MixlensError, suggest


def plain(value: Any) -> Any:
    """Tuples, arrays and numpy scalars as the lists and numbers that a settings file holds."""
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else value


class SettingError(MixlensError):
    """A bad value for one key. The message starts with the key, so a table's name can precede."""


class Settings(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(
        extra="forbid", frozen=True, strict=True, allow_inf_nan=False
    )

    def __init__(self, /, **values: Any) -> None:
        try:
            super().__init__(**plain(values))
        except pydantic.ValidationError as error:
            raise SettingError(self._explain(error)) from None

    @classmethod
    def parse(cls, values: object, table: str) -> Self:
        """Settings from the table of a file; errors name `table.key`."""
        if isinstance(values, cls):
            return values
        if not isinstance(values, Mapping):
            raise MixlensError(f"{table} must be a table of settings, not {values!r}")
        try:
            return cls(**{str(key): value for key, value in values.items()})
        except SettingError as error:
            raise MixlensError(f"{table}.{error}") from None

    @classmethod
    def _explain(cls, error: pydantic.ValidationError) -> str:
        first = error.errors()[0]
        key = str(first["loc"][0])
        if first["type"] == "extra_forbidden":
            return f"{key} is not a setting: {suggest(key, cls.model_fields)}"
        if first["type"] == "missing":
            return f"{key} is missing: add it"
        demands = dict.fromkeys(
            item["msg"].removeprefix("Input should be ").removeprefix("Value error, ")
            for item in error.errors()
            if item["loc"][0] == key and item["input"] is first["input"]
        )
        shown = repr(first["input"])
        shown = shown if len(shown) < 60 else shown[:57] + "..."
        verb = "it should be " if first["msg"].startswith("Input should be ") else ""
        return f"{key} can't be {shown}: {verb}{' or '.join(demands)}"
