"""The types and the defaults of the parameters that several analyses share."""

from typing import Annotated, Literal

from annotated_types import Ge, Le

Seed = Annotated[int, Ge(0)]
Sequences = Annotated[int, Ge(1), Le(10**7)]
SeveralSequences = Annotated[int, Ge(2), Le(10**7)]
Draws = Annotated[int, Ge(1), Le(10**5)]
Share = Annotated[float, Ge(0), Le(1)]
Token = Annotated[int, Ge(-(2**62))]
"""A token's id. Padding may be negative."""
Counterfactual = Literal["component", "shuffled"]
"""The kinds of counterfactual prompt that a task makes by itself."""

N_SEQUENCES = 300
DRAWS = 3
