"""A knockout study of a checkpoint that somebody else's script trained.

    python examples/foreign_checkpoint.py MODEL.pt TOKENS.npy OUT [POSITIONS]

The architecture comes from the config in the checkpoint, or beside it.
"""

import sys
from pathlib import Path

import mixlens as ml

checkpoint, token_file, out, *rest = sys.argv[1:]
model, tokens = ml.load_checkpoint(checkpoint), ml.read_tokens(token_file)
options = {"ablation": "mean", "positions": rest[0] if rest else None}

heads = ml.knockout(model, tokens, **options)
print(f"loss {heads['baseline'].item():.4f}; its rise without each head:")
print(heads["effect"].to_pandas().round(3))

worst = heads.isel(heads["effect"].argmax(["layer", "head"]))
print(f"\nthe prompts that need head {worst['layer'].item()}.{worst['head'].item()} most:")
print(worst["effect_by_prompt"].to_series().nlargest(3).round(3).to_string())

pairs = ml.ablate(model, tokens, "pairs", **options)
print("\nthe pairs furthest from the sum of their heads:")
print(pairs["interaction"].to_series().sort_values(key=abs).tail(3).round(3).to_string())

ml.save_result(heads, Path(out, "knockout.nc"))
ml.plots.head_map(heads).figure.savefig(Path(out, "knockout.png"), dpi=150)
