"""Transformers whose weights are set by hand, so that their circuits are known.

Each is a stock two-layer TransformerLens model for a `MarkovMixture` whose tokens are its states.
Its attribute `planted` holds the answer that a method should find.
"""

import math
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from mixlens.errors import MixlensError, require_integer
from mixlens.models.lens import LensModel, lens_model
from mixlens.models.lens_config import LensConfig
from mixlens.models.transformer import Transformer
from mixlens.seeds import derive_seed
from mixlens.tasks.capabilities import Mixed, require_chains
from mixlens.tasks.task import Task, require_size

# Attention scores by which a wanted position, and a wanted token, lead all others.
_POSITION_LEAD, _TOKEN_LEAD = 20.0, 10.0
_PERIOD_RATIO = 8
_KNOT_RATIO = 1.25
_SCRATCH = 4
_LOWEST_PROBABILITY = 1e-6
# A large constant in the residual stream makes RMS normalisation the identity, to a part in 10⁵.
_OFFSET = 2.0**10


@dataclass(frozen=True)
class Planted:
    """What a constructed model does, and with which parts, as text that `Circuit` reads.

    Attributes:
        mechanism: the name of the task's mechanism that it runs.
        circuits: each smallest set of parts that suffices under mean or zero ablation.
        edges: the same circuits, as edges.
        redundant: heads of which any one is enough.
        inert: heads that write where nothing reads, and an MLP that writes zeros.

    Example:
        >>> planted = ml.circuits.induction_model(inert=1).planted
        >>> planted.mechanism, planted.inert
        ('BICL', 'mlp0 0.1 1.1')
    """

    mechanism: str
    circuits: tuple[str, ...]
    edges: tuple[str, ...]
    redundant: str
    inert: str


def induction_model(
    n_states: int = 4, *, length: int = 96, inert: int = 0, redundant: bool = False, seed: int = 0
) -> LensModel:
    """Bigram in-context learning (BICL), by the circuit "0.0 1.0 mlp1".

    Head 0.0 copies the previous token. Head 1.0 averages the tokens that followed the current one,
    and MLP 1 takes the logarithm. The first position is an attention sink that holds the k
    pseudocounts. Its token is lost to that, so the first transition isn't counted.

    Args:
        n_states: the number of tokens, which are the states of the task's chains.
        length: the longest prompt.
        inert: the number of heads added to each layer. They attend at random, and write to
            directions that nothing reads.
        redundant: add 0.1 as a copy of 0.0. MLP 0 then joins the circuit, and passes on a token
            that either head reports.
        seed: draws the weights of the inert heads.

    Returns:
        A TransformerLens model, whose attribute `planted` is the `Planted` answer.

    Example:
        >>> ml.circuits.induction_model().planted.circuits
        ('0.0 1.0 mlp1',)
    """
    layout = _Layout(n_states, length, inert, redundant, seed)
    model, k = layout.model, n_states
    previous = layout.copy_token(back=1)
    attention = model.blocks[1].attn
    attention.W_Q[0, layout.token, :k] = _TOKEN_LEAD * torch.eye(k)
    attention.W_K[0, previous, :k] = torch.eye(k)
    # A massive activation, beside which normalisation leaves nothing of the first position.
    model.pos_embed.W_pos[0, layout.first] = 2**12 * _OFFSET
    attention.b_Q[0, k] = _TOKEN_LEAD + math.log(k)
    attention.W_K[0, layout.first, k] = 1 / _OFFSET
    attention.W_V[0, layout.first, :k] = 1 / (k * _OFFSET)
    layout.count(layout.token, smoothing=torch.zeros(length))
    return layout.finish("BICL", reads="k")


def unigram_model(
    n_states: int = 4, *, length: int = 96, inert: int = 0, redundant: bool = False, seed: int = 0
) -> LensModel:
    """Unigram in-context learning (UICL), by the circuit "1.0 mlp1".

    Head 1.0 attends evenly, which gives each token's frequency p, and MLP 1 writes log(p + 1 / (t +
    1)) at position t.

    Args:
        n_states: the number of tokens, which are the states of the task's chains.
        length: the longest prompt.
        inert: the number of heads added to each layer. They attend at random, and write to
            directions that nothing reads.
        redundant: make head 1.0 count a copy of the tokens, which either of 0.0 and 0.1 supplies
            through MLP 0.
        seed: draws the weights of the inert heads.

    Returns:
        A TransformerLens model, whose attribute `planted` is the `Planted` answer.

    Example:
        >>> ml.circuits.unigram_model(redundant=True).planted.circuits
        ('0.0 mlp0 1.0 mlp1', '0.1 mlp0 1.0 mlp1')
    """
    layout = _Layout(n_states, length, inert, redundant, seed)
    counted = layout.copy_token(back=0) if redundant else layout.token
    layout.count(counted, smoothing=1 / torch.arange(1, length + 1))
    return layout.finish("UICL", reads="v" if redundant else None)


def retrieval_model(task: Task, *, inert: int = 1, seed: int = 0) -> LensModel:
    """Bigram retrieval (BLBA) of a task's own chains, by the circuit "0.0 mlp0 1.0 mlp1".

    Head 0.0 copies the previous token, and MLP 0 writes which pair of tokens this is. Head 1.0
    attends evenly, and turns the pairs into a task vector: each chain's mean log-likelihood. MLP 1
    takes a softmax over the chains (its activation is SoLU), and writes their rows for the current
    token.

    A mean doesn't tell how long the context is, so the evidence always counts as that of half the
    task's length, and the model is overconfident in short contexts. With up to 8 chains of 4 states
    and length 96, KL(BLBA ‖ model) is below 0.001 over the second half of the positions.

    Args:
        task: a `MarkovMixture` whose tokens are its states.
        inert: the number of heads added to each layer. They attend at random, and write to
            directions that nothing reads.
        seed: draws the weights of the inert heads.

    Returns:
        A TransformerLens model, whose attribute `planted` is the `Planted` answer.

    Example:
        >>> ml.circuits.retrieval_model(ml.MarkovMixture(n_chains=4)).planted.circuits
        ('0.0 mlp0 1.0 mlp1',)
    """
    chains = require_chains(task, "retrieval_model")
    k, states = chains.matrices.shape[-1], range(chains.matrices.shape[-1])
    if not isinstance(chains, Mixed) or (task.d_vocab, *task.scored_tokens) != (k, *states):
        raise MixlensError(
            "retrieval_model needs a MarkovMixture whose tokens are its states: leave out "
            "token_ids, bos and transition_tokens"
        )
    used, floor = chains.prior > 0, math.log(_LOWEST_PROBABILITY)
    rows = chains.matrices[used].log().clamp(min=floor).float()
    starts = chains.log_likelihoods(torch.tensor(states)[:, None])[:, 0, used].clamp(min=floor)
    n, n_pairs, same = len(rows), k * k, torch.eye(k)
    config = {"act_fn": "solu", "d_mlp": k * max(k + 1, n)}
    layout = _Layout(k, task.length, inert, False, seed, widths=(n_pairs + k, n), config=config)
    model, previous = layout.model, layout.copy_token(back=1)

    # SoLU is x · softmax(x), so only the leading neuron fires: that of the pair of tokens, or at
    # the first position that of the token alone.
    mlp, pairs, firsts = model.blocks[0].mlp, slice(n_pairs), slice(n_pairs, n_pairs + k)
    model.pos_embed.W_pos[0, layout.first] = 1
    mlp.W_in[previous, pairs] = _POSITION_LEAD * same.repeat_interleave(k, dim=1)
    mlp.W_in[layout.token, : firsts.stop] = _POSITION_LEAD * same.repeat(1, k + 1)
    mlp.W_in[layout.first, firsts] = 2 * _POSITION_LEAD
    peaks = _POSITION_LEAD * torch.tensor([2.0] * n_pairs + [3.0] * k)
    mlp.W_out[: firsts.stop, layout.from_mlp] = torch.diag(1 / peaks)

    attention, evidence = model.blocks[1].attn, torch.cat([rows.flatten(1).T, starts.float()])
    attention.W_V[0, layout.from_mlp, :n] = evidence - evidence.amax(dim=1, keepdim=True)
    attention.W_O[0, :n, layout.pooled] = torch.eye(n)

    # One neuron for each chain and token. A large bias makes SoLU a multiple of the softmax.
    mlp, neurons, bias = model.blocks[1].mlp, slice(n * k), 16.0 * task.length
    mlp.W_in[layout.pooled, neurons] = task.length / 2 * torch.eye(n).repeat_interleave(k, dim=1)
    mlp.W_in[layout.token, neurons] = _POSITION_LEAD * same.repeat(1, n)
    mlp.b_in[neurons] = bias - _POSITION_LEAD + chains.prior[used].log().repeat_interleave(k)
    mlp.W_out[neurons, layout.logits] = rows.flatten(0, 1) / bias
    return layout.finish("BLBA", reads="v")


class _Layout:
    """A model of zeros whose residual stream is cut into named slices, and the parts to fill it.

    `widths` are those of what MLP 0 and head 1.0 write, by default k. `config` overrides fields.
    """

    def __init__(
        self,
        k: int,
        length: int,
        inert: int,
        redundant: bool,
        seed: int,
        *,
        widths: tuple[int, int] | None = None,
        config: dict[str, Any] | None = None,
    ) -> None:
        require_integer("n_states", k, 2)
        require_integer("length", length, 2)
        require_integer("inert", inert, 0)
        self.k, self.copies = k, 1 + bool(redundant)
        # Clocks, each 8 times as slow as the last: two positions differ by 45° on at least one.
        clocks = math.ceil(math.log(2 * length, _PERIOD_RATIO))
        widths = widths or (k, k)
        ends = list(accumulate([0, k, k, *widths, k, 2 * clocks, _SCRATCH, 1, 1, 1]))
        slices = list(map(slice, ends, ends[1:]))
        self.token, self.copy, self.from_mlp, self.pooled, self.logits = slices[:5]
        self.position, self.scratch = slices[5:7]
        self.first, self.smoothing, offset = ends[7:10]
        n_knots = math.ceil(math.log(4 * (length + k), _KNOT_RATIO))
        self.knots = _KNOT_RATIO ** torch.arange(n_knots + 1).double() / (2 * (length + k))
        sizes: dict[str, Any] = {"d_model": ends[-1], "d_head": max(k + 1, 2 * clocks, widths[1])}
        sizes |= {"d_mlp": k * n_knots, "act_fn": "relu"} | (config or {})
        sizes |= {"n_heads": self.copies + inert, "n_layers": 2, "n_ctx": length, "d_vocab": k}
        columns = 8 * sizes["n_heads"] * sizes["d_head"] + 4 * sizes["d_mlp"]
        require_size("this model", columns * ends[-1] + 2 * length**2)
        cfg = LensConfig(**sizes, normalization_type="RMS", use_attn_scale=False)
        model: Any = Transformer(cfg)  # whose parameters the type checker doesn't know
        self.model = model.requires_grad_(False)
        for name, parameter in self.model.named_parameters():
            parameter.fill_(_OFFSET / math.sqrt(ends[-1]) if name.endswith(".w") else 0)
        self.speeds = 2 * math.pi / _PERIOD_RATIO ** torch.arange(1, clocks + 1).double()
        angles = torch.arange(length)[:, None] * self.speeds
        self.model.embed.W_E[:, self.token] = torch.eye(k)
        self.model.pos_embed.W_pos[:, self.position] = torch.stack(
            [angles.cos(), angles.sin()], 2
        ).flatten(1)
        self.model.pos_embed.W_pos[:, offset] = _OFFSET
        self.model.unembed.W_U[self.logits] = torch.eye(k)
        self._seed = derive_seed(seed, "inert heads")

    def copy_token(self, back: int) -> slice:
        """Heads of layer 0 fetch the token `back` positions ago. Returns where it can be read."""
        attention, mlp, k = self.model.blocks[0].attn, self.model.blocks[0].mlp, self.k
        turns = [(math.cos(angle), math.sin(angle)) for angle in back * self.speeds]
        rewind = torch.block_diag(*(torch.tensor([[c, -s], [s, c]]) for c, s in turns))
        gain = _POSITION_LEAD / (1 - math.cos(2 * math.pi / _PERIOD_RATIO))
        planted, width, same = slice(self.copies), len(rewind), torch.eye(k)
        attention.W_Q[planted, self.position, :width] = gain * rewind
        attention.W_K[planted, self.position, :width] = torch.eye(width)
        attention.W_K[planted, self.first, :width] = (
            self.model.pos_embed.W_pos[0, self.position] / _OFFSET
        )
        attention.W_V[planted, self.token, :k] = same
        attention.W_O[planted, :k, self.copy] = same
        if self.copies == 1:
            return self.copy
        # A ramp from 0 at 0.7 to 1 at 0.95: one report passes it, and an ablated head's mean doesn't.
        for neurons, start, slope in ((slice(k), 0.7, 4), (slice(k, 2 * k), 0.95, -4)):
            mlp.W_in[self.copy, neurons], mlp.b_in[neurons] = same, -start
            mlp.W_out[neurons, self.from_mlp] = slope * same
        return self.from_mlp

    def count(self, counted: slice, smoothing: Tensor) -> None:
        """Head 1.0 averages `counted`; MLP 1 interpolates log(average + smoothing) between knots."""
        attention, mlp = self.model.blocks[1].attn, self.model.blocks[1].mlp
        same = torch.eye(self.k)
        attention.W_V[0, counted, : self.k] = same
        attention.W_O[0, : self.k, self.pooled] = same
        self.model.pos_embed.W_pos[:, self.smoothing] = smoothing
        slopes = self.knots.log().diff() / self.knots.diff()
        bends = slopes.diff(prepend=torch.zeros(1))
        mlp.W_in[self.pooled], mlp.W_in[self.smoothing] = same.repeat(1, len(bends)), 1
        mlp.b_in[:] = -self.knots[:-1].repeat_interleave(self.k)
        mlp.W_out[:, self.logits] = torch.kron(bends[:, None].float(), same)

    def finish(self, mechanism: str, reads: str | None) -> LensModel:
        """Fill the unused heads. `reads` is the input through which head 1.0 uses layer 0."""
        model, gated = self.model, bool(self.model.blocks[0].mlp.W_out.any())
        copiers = [f"0.{head}" for head in range(self.copies)] if reads else []
        generator, inert = torch.Generator().manual_seed(self._seed), [] if gated else ["mlp0"]
        for layer, used in enumerate((len(copiers), 1)):
            attention = model.blocks[layer].attn
            for head in range(used, model.cfg.n_heads):
                inert.append(f"{layer}.{head}")
                for matrix in (attention.W_Q, attention.W_K, attention.W_V):
                    for source in (self.token, self.copy, self.position):
                        matrix[head, source].normal_(0, 0.4, generator=generator)
                attention.W_O[head, :, self.scratch].normal_(0, 0.4, generator=generator)
        start = f"->mlp0 mlp0->1.0.{reads} " if gated else f"->1.0.{reads} "
        parts = [f"{head} {'mlp0 ' * gated}" for head in copiers] or [""]
        edges = [head + start for head in copiers] or [""]
        finished = lens_model(model)
        finished.planted = Planted(
            mechanism,
            circuits=tuple(f"{text}1.0 mlp1" for text in parts),
            edges=tuple(f"{text}1.0->mlp1 mlp1->logits" for text in edges),
            redundant=" ".join(copiers) if self.copies > 1 else "",
            inert=" ".join(inert),
        )
        return finished
