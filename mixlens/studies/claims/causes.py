"""How retrieval works and why in-context learning fades, tested by interventions."""

from mixlens.interp.analyses.mechanisms.decomposition import MIN_R2
from mixlens.interp.stats.verdicts import Rule
from mixlens.studies.claims.finding import FINE_MARGIN, SHARE_MARGIN, claim

SURVIVES = claim(
    "With the last layer's attention made uniform, BLBA survives",
    Rule("the share of its final weight that BLBA keeps", above=0.67),
    Rule("R² then", above=MIN_R2),
    Rule("that share less the one with the first layer uniform", above=SHARE_MARGIN),
)
DIES = claim(
    "With the last layer's attention made uniform, BICL dies",
    Rule("the share of its weight that BICL keeps, where it leads most,", below=0.33),
    Rule("BLBA's share less that", above=SHARE_MARGIN),
)
PATCHED = claim(
    "With the last layer's attention output from chain B, the model predicts B's row for the "
    "current token",
    Rule("KL from A's row less KL from that row", above=FINE_MARGIN),
    Rule("KL from B's row for the donor's token less it", above=FINE_MARGIN),
    Rule("KL from that row with a donor of chain A less it", above=FINE_MARGIN),
)
STEERED = claim(
    "Steering with task vectors moves the prediction from chain A to chain B",
    Rule("KL from A's row less KL from B's", above=FINE_MARGIN),
    Rule("KL from B's row under random directions less it", above=FINE_MARGIN),
)
GRAFTED = claim(
    "Grafting an early last MLP into the final model brings BICL back",
    Rule("BICL's lead after the graft", above=SHARE_MARGIN),
    Rule("its gain less that under random changes", above=SHARE_MARGIN),
    Rule("its gain less the largest from another part", above=SHARE_MARGIN),
)
SOONER = claim(
    "Training with a previous-token head clamped makes BICL come sooner",
    Rule("the steps until BICL leads, over those of plain training,", below=0.9),
    Rule("over those with the head clamped to uniform", below=0.9),
)
LASTS = claim(
    "Training with the last MLP frozen keeps in-context learning from fading",
    Rule("BICL's fall from its peak to the end", below=0.25),
    Rule("its final weight less that of plain training", above=SHARE_MARGIN),
    Rule("less that with the first MLP frozen", above=SHARE_MARGIN),
)
