"""The types and the descriptions of the parameters that several analyses share."""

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

DESCRIPTIONS = {
    "predictor": "a model or any function from tokens to logits; or a `Series` or a `Sweep`, which "
    "add the dimension `step` and the sweep's axes to the result.",
    "model": "a `HookedTransformer`, a Hugging Face model or what `wrap` returns, perhaps with a "
    "knockout applied; or a `Series` or a `Sweep`, "
    "which add the dimension `step` and the sweep's axes to the result.",
    "task": "the task that the model was trained on. A series or a sweep knows its own.",
    "data": "a task to sample, a `Batch`, tokens as `[prompt, position]` or as lists of unequal "
    "length, real-valued prompts as `[prompt, position, width]`, or text for a model with a "
    "tokenizer. By default a series' own task.",
    "positions": 'the positions whose predictions are scored, such as "9:13", -1, "3,5" or "50%:"; '
    "or a list of indices for each prompt, as [[4], [6]]. A flat list is shared by all prompts, "
    "and is refused if it is as long as there are prompts. "
    "They count a prompt's real tokens. By default all.",
    "at": "the positions at which the intervention acts, written as `positions` are. By default all.",
    "labels": "targets in place of the next tokens: `[prompt, position]`, with -100 for none; or one "
    "for each prompt, where `positions` names a single position. A collator's labels, which equal "
    "the tokens, are shifted for a language model and refused for others. Real-valued ones have "
    "NaN for none. The one label of a prompt may be a word.",
    "answers": "the pair (right, wrong) for the metrics logit_diff and prob_diff: one pair, or a "
    "list with a pair for each prompt. Each side is a token, a word, or a list or set of them. "
    "A word is the token that it is after its prompt.",
    "pad_token": "a token that is padding, and is removed from the prompts; -1 for none. By default "
    "the tokenizer's own. A start or an end token that pads stays between other tokens, and for the "
    "first of a prompt see `bos`.",
    "bos": "whether text gets the tokenizer's start token. By default it does if the tokenizer itself "
    "adds it, or for a `HookedTransformer` if its `default_prepend_bos` is on. Text that begins with "
    "it never gets a second. For tokens that begin with `pad_token`: whether one of those is kept as "
    "the start token.",
    "parts": 'the sets of heads and MLPs, each knocked out in turn. A set is text such as "0.1 mlp1", '
    '"*.3" (head 3 of every layer) or "all but 0.1" (every other head), '
    'and "0.1@9:13" acts at those positions only. Give one, a list, or a '
    "mapping from names to "
    'sets. A list may hold the families "heads", "mlps", "all" (both), "layers", "indices" (each '
    'head index in every layer), "all-but-one", "all-but-one-index" and "pairs".',
    "knockouts": 'repeat the analysis without each of these sets of parts, such as "0.1 mlp1", '
    '"heads" or "indices" (see `parts` of `ablate`). It adds the dimension `part`, with "intact" '
    "first.",
    "ablation": 'what replaces a part\'s output. "mean" is its mean at that position over the '
    'reference, "resample" its output on another sequence of the reference, "counterfactual" its '
    "output on the prompt's own counterfactual, \"matched_noise\" Gaussian noise with the output's "
    'own mean and variance, and "zero" 0. "noise" is N(0, 1), as in the Bayes paper: its effect '
    "depends on the scale of the part's output.",
    "reference": "the data that means and resampled outputs come from; by default `data`. For "
    'counterfactual ablation, one prompt for each prompt, or the task\'s own "component" or '
    '"shuffled".',
    "keep": 'parts that are never ablated; "mlps" is all MLPs.',
    "metric": '"loss"; "kl" from the intact model; "kl_truth" from the generating component; '
    '"accuracy"; "logit_diff", the mean logit of the right `answers` less that of the wrong ones; '
    '"prob_diff", their total probability less that of the wrong ones; or a function from logits '
    "`[n, vocab]` and targets `[n]` to `[n]`. On real-valued data the loss is the squared error, "
    "targets are `[n, out]`, and accuracy and answers don't apply.",
    "draws": "how many draws of noise or of resampled outputs the result is averaged over.",
    "batch_size": "prompts in one forward pass; by default as many as suit the memory. It changes "
    "no result.",
    "mechanisms": "the candidate algorithms: the names of some of the task's, predictors by name, "
    "or a function from a run's task to those. By default all of the task's.",
    "space": "whether logits or probabilities are blended. A real-valued task has the one space "
    '"prediction", whichever is asked for.',
    "tempered": 'add Bayes at this temperature as the mechanism "tempered". It is a control, since '
    "tempered retrieval can pass for in-context learning.",
    "epsilon": "the floor under probabilities before their logarithm is taken.",
    "n_sequences": "how many sequences to sample from a task.",
    "seed": "seeds the sampled data, any noise, and the resampling behind the intervals.",
}
