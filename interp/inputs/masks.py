"""Columns that change what the prompts mean. An attention mask is applied, and others refused."""

from itertools import compress

import numpy as np

from mixlens.errors import MixlensError
from mixlens.interp.inputs import column_names as names
from mixlens.interp.inputs.cells import as_list, is_row
from mixlens.interp.inputs.tables import Reading, Table


def without_padding(table: Table, reading: Reading) -> Reading:
    """Prompts or labels, without the positions at which their attention mask is 0."""
    values, name = reading.values, next(iter(reading.columns), "")
    mask_name = _mask_of(table, name)
    if mask_name is None or isinstance(values[0], str):
        return reading
    masks, where = table.numbers(mask_name), table.where(mask_name)
    one_prompt = not is_row(masks[0])
    rows, masks = ([values], [masks]) if one_prompt else (values, masks)
    if name not in names.ANY_PROMPTS and all(not is_row(row) or len(row) == 1 for row in rows):
        return reading  # One label for each prompt.
    if len(rows) != len(masks):
        raise MixlensError(
            f"{table.path} has {len(rows)} rows of {name} and {len(masks)} of {mask_name}: give "
            "one mask for each prompt"
        )
    kept, padding = [], 0
    for index, (row, mask) in enumerate(zip(rows, map(as_list, masks), strict=True)):
        if mask.count(0) + mask.count(1) != len(mask) or 1 not in mask:
            raise MixlensError(f"{where(index)} must be 1 for tokens and 0 for padding: correct it")
        length = len(row) if is_row(row) else 1
        if is_row(row) and length == len(mask):
            real = list(map(bool, mask))
            row = list(compress(row, real)) if isinstance(row, list) else row[real]
            padding += mask.count(0)
        elif length != mask.count(1):
            raise MixlensError(
                f"{where(index)} has {len(mask)} values for {length} of {name}: give one for each "
                "position"
            )
        kept.append(row)
    return Reading(kept[0] if one_prompt else kept, reading.columns, padding)


def _mask_of(table: Table, name: str) -> str | None:
    candidates = names.masks_for(name)
    if name not in names.ANY_PROMPTS:
        candidates += names.masks_for("clean")
    return next((mask for mask in candidates if mask in table.columns), None)


def require_nothing_dropped(table: Table, prompts: Reading) -> None:
    """Refuse a column that would make other prompts of these, unless its values change nothing."""
    exempt = {mask for name in table.columns for mask in names.masks_for(name)}
    exempt |= {*prompts.columns, "special_tokens_mask"}
    for name in table.columns:
        if name not in exempt and (advice := _objection(table, name, prompts)):
            raise MixlensError(
                f"{table.path} has a column {name}, which may change what its prompts mean: "
                f"{advice}. If it doesn't matter, rename or delete it"
            )


def _objection(table: Table, name: str, prompts: Reading) -> str | None:
    """What to do about a column, or nothing if the prompts are the same without it."""
    values = prompts.values
    if name in names.CONTEXTS and isinstance(values[0], str):
        texts = as_list(table.columns[name])
        texts = texts if isinstance(texts, list) else [texts] * len(values)
        if any(
            text and str(text) not in prompt for text, prompt in zip(texts, values, strict=False)
        ):
            return "join its text to each prompt"
    elif name in names.LENGTHS and is_row(values[0]):
        widths = {len(row) for row in values}
        if len(widths) == 1 and not prompts.padding and _distinct(table, name) != widths:
            return "cut each prompt to its length, or give an attention_mask"
    elif name == "position_ids":
        rows = without_padding(table, Reading(table.numbers(name), (name,))).values
        rows = rows if is_row(rows[0]) else [rows]
        if any(as_list(row) != list(range(len(row))) for row in rows):
            return "positions count from 0 in each prompt, so give packed prompts a row each"
    elif names.marks_tokens(name) and len(_distinct(table, name)) != 1:
        if "mask" in name:
            return (
                "if it is 0 for padding, call it attention_mask, and if it marks what is scored, "
                "give labels that are -100 elsewhere"
            )
        return "mixlens has no segments, and weights all tokens alike"
    return None


def _distinct(table: Table, name: str) -> set[int]:
    """The whole numbers anywhere in a column. It is empty if the column holds anything else."""
    try:
        rows = table.numbers(name)
        return set(np.hstack([np.ravel(row) for row in rows]).tolist())
    except MixlensError:
        return set()
