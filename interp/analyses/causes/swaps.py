"""Does a layer's attention carry which Markov chain this is? Swap the chain, in two ways."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import xarray as xr
from jaxtyping import Float
from torch import Tensor

from mixlens.errors import MixlensError
from mixlens.interp.analyses.causes.task_vectors import task_vectors
from mixlens.interp.inputs.options import N_SEQUENCES, Seed, Sequences, SeveralSequences
from mixlens.interp.inputs.positions import Positions, select
from mixlens.interp.interventions.knockout import Knockout
from mixlens.interp.interventions.steer import Steer
from mixlens.interp.lifting.declaring import analysis
from mixlens.interp.lifting.lift import Analysis, Source, lift, task_or_default
from mixlens.interp.predictors.calling import Caller
from mixlens.interp.predictors.scoring import log_probs
from mixlens.interp.results.provenance import make_result
from mixlens.interp.stats import bootstrap
from mixlens.seeds import derive_seed, stream
from mixlens.signatures import NonNegative
from mixlens.tasks.capabilities import Chains, require_chains
from mixlens.tasks.output import Categorical
from mixlens.tasks.storage import describe_task
from mixlens.tasks.task import Batch, Task

ROWS = A_ROW, B_ROW, DONOR_ROW = "A, current token", "B, current token", "B, donor's token"
CONTROL = "control"
_SWAPS = "patch", "steer"
_INTERVENTIONS = "none", "patch", "patch control", "steer", "steer control"


def _chains_of(batch: Batch) -> list[int]:
    assert batch.component is not None
    return batch.component.tolist()


def _prompts(task: Chains, n: int, seed: int) -> tuple[Batch, Batch, Batch]:
    """Prompts, and for each a donor of another chain and a donor of its own."""
    # At most one sequence of each chain stays without a partner, so these hold n pairs.
    size = 2 * n + len(task.matrices)
    pool, others = (task.sample(size, seed=s) for s in (seed, derive_seed(seed, "donors")))
    waiting: dict[int, int] = {}
    pairs = []
    for row, chain in enumerate(_chains_of(pool)):
        if chain in waiting:
            pairs.append((waiting.pop(chain), row))
        else:
            waiting[chain] = row
    prompts, same = (pool[rows] for rows in torch.tensor(pairs[:n]).T)
    chains, picked = np.array(_chains_of(others)), []
    for row, chain in enumerate(_chains_of(prompts)):
        if not len(fitting := np.flatnonzero(chains != chain)):
            raise MixlensError("all sequences are of one chain: give a task with several to swap")
        picked.append(fitting[fitting.searchsorted(2 * row) % len(fitting)])
    return prompts, others[torch.tensor(picked)], same


def _steered(
    model: Any, heads: str, vectors: Float[Tensor, "batch d_model"], prompts: Batch
) -> Float[Tensor, "batch pos state"]:
    """Log-probabilities, with each prompt steered by its own vector."""
    singles = (prompts[row : row + 1] for row in range(len(prompts)))
    steered = (Steer(heads, vector).apply(model) for vector in vectors)
    return torch.cat([log_probs(m, one, one.mask) for m, one in zip(steered, singles, strict=True)])


@analysis()
def swap_chains(
    model: Source,
    task: Task | None = None,
    *,
    layer: NonNegative | None = None,
    positions: Positions = None,
    n_sequences: SeveralSequences = N_SEQUENCES,
    n_for_vectors: Sequences = 1000,
    seed: Seed = 0,
) -> xr.Dataset:
    """On prompts of a Markov chain A, try to make the model predict by another chain B.

    "patch" takes a layer's attention output from a prompt of B, the donor. Its control has a donor
    of A. "steer" adds θ_B − θ_A of `task_vectors` to that output. Its control adds a random vector
    of the same length. Each prompt has its own A, B and random vector. Only positions at which the
    prompt and its donor of B have different states are scored.

    Args:
        layer: the layer whose heads are patched and steered; by default the last.
        n_for_vectors: the `n_sequences` of `task_vectors`. They are other sequences than the prompts.

    Returns:
        `kl[intervention, row]`, KL(row ‖ prediction), for three rows of the transition matrices:
        "A, current token", "B, current token" and "B, donor's token". `advantage[swap, rival]`, by
        how much the swap's prediction is nearer to B's row for the current token than to a rival
        row, or than the control's prediction is. Its intervals are paired by prompt.

    Example:
        >>> task = ml.MarkovMixture(n_chains=3, length=32)
        >>> model = ml.circuits.retrieval_model(task)
        >>> result = ml.swap_chains(model, task, n_sequences=20, n_for_vectors=60)
        >>> result["kl"].sel(intervention="patch").idxmin("row").item()
        'B, current token'
    """

    def prepare(own: Task | None) -> Analysis:
        used = require_chains(task_or_default(task, own), "swap_chains")
        prompts, donors, same = _prompts(used, n_sequences, seed)
        a, b = (torch.tensor(_chains_of(batch)) for batch in (prompts, donors))
        # A start token has no state. It is the same in both, so it is never scored.
        states = (used.decode(batch.tokens) for batch in (prompts, donors))
        current, donated = (F.pad(x, (prompts.tokens.shape[1] - x.shape[1], 0)) for x in states)
        chosen = select(positions, prompts.mask) & (current != donated)
        if not chosen.any():
            raise MixlensError("no chosen position has a state unlike its donor's: choose more")
        places = (a, current), (b, current), (b, donated)
        rows = torch.stack([used.matrices[chain[:, None], at].log() for chain, at in places])
        own_seed = derive_seed(seed, "task vectors")

        def analyse(intact: Any) -> xr.Dataset:
            index = Caller(intact).backend.cfg.n_layers - 1 if layer is None else layer
            patch = Knockout(heads := f"{index}.*", ablation="counterfactual")
            models = intact, patch.apply(intact, donors), patch.apply(intact, same)
            predicted = [log_probs(each, prompts, chosen) for each in models]
            fit = task_vectors(
                intact, used, positions=positions, n_sequences=n_for_vectors, seed=own_seed
            )
            if heads not in fit["after"].values:
                raise MixlensError(
                    f"this needs the residual stream between the heads of layer {index} and its MLP, "
                    "which can't be reached in this model: patch those heads instead"
                )
            theta = torch.tensor(fit["vector"].sel(after=heads).values)
            towards = theta[b] - theta[a]
            noise = torch.from_numpy(stream(seed, "directions").standard_normal(towards.shape))
            random = F.normalize(noise) * towards.norm(dim=1, keepdim=True)
            predicted += [
                _steered(intact, heads, vectors, prompts) for vectors in (towards, random)
            ]
            kls = (Categorical().divergence(rows, each.cpu().to(rows)) for each in predicted)
            sums = torch.stack([kl.where(chosen, 0).sum(dim=-1) for kl in kls]).permute(2, 0, 1)
            swaps, controls = sums[:, 1::2], sums[:, 2::2]
            rivals = torch.stack([swaps[..., 0], swaps[..., 2], controls[..., 1]], dim=-1)
            kl, advantage = (
                bootstrap.mean(each, chosen.sum(dim=1), seed=seed)
                for each in (sums, rivals - swaps[..., 1:2])
            )
            variables = kl.variables("kl", ["intervention", "row"])
            variables |= advantage.variables("advantage", ["swap", "rival"])
            coords = {"intervention": [*_INTERVENTIONS], "row": [*ROWS], "layer": index}
            coords |= {"swap": [*_SWAPS], "rival": [A_ROW, DONOR_ROW, CONTROL]}
            notes = filter(None, fit["warnings"].item().split("; "))
            settings = {"task": describe_task(used)}
            return make_result("swap_chains", variables, coords, settings=settings, warnings=notes)

        return analyse

    return lift(model, prepare)
