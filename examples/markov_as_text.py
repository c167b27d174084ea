"""Which algorithm does a language model run on Markov chains written as text, and in which heads?

    python examples/markov_as_text.py OUT [MODEL]

A prompt reads " A C C B A C …", and has its own transition matrix, which the model has never seen.
MODEL is a Hugging Face folder or hf://OWNER/NAME@REVISION; by default distilgpt2. It runs by its own
forward pass, and takes about a minute on one core.
"""

import sys
from pathlib import Path

import numpy as np

import mixlens as ml

WORDS = ["\n", " A", " B", " C"]  # the start of a prompt, and the states
N_HEADS = 6
N_SEQUENCES = 32  # few, to be quick: more give narrower intervals, and a higher held-out R²


def chains_for(tokenizer):
    encoded = [tokenizer.encode(word, add_special_tokens=False) for word in WORDS]
    if any(len(tokens) != 1 for tokens in encoded):
        sys.exit(f"each of {WORDS} must be one token of this model: change WORDS")
    start, *states = (tokens[0] for tokens in encoded)
    return ml.MarkovMixture(1024, len(states), length=32, token_ids=states, bos=start)


def induction_heads(scores):
    """The heads with the highest scores, and as many others at random from the same layers."""
    top = scores.to_series().nlargest(N_HEADS).index.tolist()
    rng, others = np.random.default_rng(0), []
    for layer, _ in top:
        free = [head for head in scores["head"].values if (layer, head) not in top + others]
        others.append((layer, rng.choice(free)))
    return ([f"{layer}.{head}" for layer, head in heads] for heads in (top, others))


def show(title, fit, r2):
    bigrams = fit.sel(mechanism="BICL")
    weight, low, high = (bigrams[f"weight{end}"].item() for end in ("", "_low", "_high"))
    print(f"{title}: BICL {weight:.2f} [{low:.2f}, {high:.2f}], R² {fit[r2].item():.2f}")


def main(out, name="hf://distilbert/distilgpt2"):
    out, model = Path(out), ml.load_checkpoint(name)
    task = chains_for(model.tokenizer)
    prompts = task.sample(20, seed=1)
    print("a prompt:", model.tokenizer.decode(prompts.tokens[0, 1:]))

    # The model can't know the task's chains, so only the mechanisms that count are candidates.
    counting = {key: task.mechanisms()[key] for key in ("UICL", "BICL")}
    options = {"mechanisms": counting, "positions": "50%:", "n_sequences": N_SEQUENCES}
    results = {"identified": ml.identify(model, task, prior=False, **options)}
    print(results["identified"]["answer"].item())
    show("intact", results["identified"], "mechanisms_r2")

    # Attention suggests the heads. Knocking them out, and then as many others, tests them.
    results["patterns"] = ml.pattern_scores(model, prompts, patterns=["induction"])
    top, others = induction_heads(results["patterns"]["score"].sel(pattern="induction", drop=True))
    for label, heads in {"induction": top, "others": others}.items():
        predictor = ml.Knockout(heads).apply(model, prompts)
        fit = results[label] = ml.decompose(predictor, task, **options)
        show(f"without {' '.join(heads)} ({label})", fit, "r2")

    for label, result in results.items():
        ml.save_result(result, out / f"{label}.nc")
    ml.plots.pattern_scores(results["patterns"]).figure.savefig(out / "markov_as_text.png", dpi=100)


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    main(*sys.argv[1:])
