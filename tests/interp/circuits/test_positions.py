"""Circuits and knockouts with positions and with the embedding's edges, against plain hooks."""

import io
import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import mixlens as ml
from mixlens import Circuit
from tests.both_versions import with_every_hook

TOKENS, OTHERS = torch.randint(7, (2, 5, 8), generator=torch.Generator().manual_seed(0))
PLACES = {"": range(8), "@2": [2], "@-1": [7], "@3:6": [3, 4, 5], "@0,4": [0, 4], "@75%:": [6, 7]}
PAIRED = {"ablation": "counterfactual", "reference": OTHERS}


@torch.no_grad()
def naive(model, words):
    """Each input is summed up anew from its sources: live where kept, else as on OTHERS."""
    model = with_every_hook(model)
    other, live = model.run_with_cache(OTHERS)[1], {}
    opts_in = any("embed" in name for name, _ in words)

    def output(source, target, hook, *head):
        kept = torch.tensor([source == "embed" and not opts_in] * 8)
        for name, at in words:
            if name in (source, f"{source}->{target}"):
                kept[list(PLACES[at])] = True
        index = (..., *head, slice(None))
        return torch.where(kept[:, None], live[hook][index], other[hook][index])

    def summed(target, n_attention, n_mlps):
        total = output("embed", target, "blocks.0.hook_resid_pre") + model.b_O[:n_attention].sum(0)
        for layer in range(n_attention):
            for h in range(2):
                total = total + output(
                    f"{layer}.{h}", target, f"blocks.{layer}.attn.hook_result", h
                )
        mlps = (output(f"mlp{i}", target, f"blocks.{i}.hook_mlp_out") for i in range(n_mlps))
        return total + sum(mlps)

    def edit(x, hook):
        live[hook.name], name = x, hook.name.split("hook_")[1]
        if name in ("q_input", "k_input", "v_input"):
            layer = hook.layer()
            return torch.stack([summed(f"{layer}.{h}.{name[0]}", layer, layer) for h in (0, 1)], 2)
        if name == "mlp_in":
            return summed(f"mlp{hook.layer()}", hook.layer() + 1, hook.layer())
        if hook.name == "blocks.1.hook_resid_post":
            return summed("logits", 2, 2)

    return model.run_with_hooks(TOKENS, fwd_hooks=[(lambda name: True, edit)])


@pytest.mark.parametrize("embedding", ["", "embed"])
@pytest.mark.parametrize("edges", [False, True])
def test_circuits_match_plain_hooks(random_model, edges, embedding):
    model, rng = random_model(), random.Random(0)
    full = Circuit.full(model) | embedding
    names = str(full).split() + edges * str(full.as_edges(model)).split()
    for size in (2, len(names) // 2, len(names)):
        words = [(name, rng.choice(list(PLACES))) for name in rng.choices(names, k=size)]
        circuit = Circuit(" ".join(name + at for name, at in words))
        assert Circuit(str(circuit)) == Circuit.from_json(circuit.to_json()) == circuit
        logits = circuit.apply(model, TOKENS, **PAIRED)(TOKENS)
        torch.testing.assert_close(logits, naive(model, words), atol=2e-5, rtol=0)


def test_full_and_empty_are_exact(random_model):
    model = random_model()

    def run(text):
        return Circuit(text, model=model).apply(model, TOKENS, **PAIRED)(TOKENS)

    intact = run("*.* mlp*")
    assert torch.equal(run("*.*@0:3 *.*@3: mlp*@0:-1 mlp*@-1 embed@0:4 embed@4:"), intact)
    assert torch.equal(run((Circuit.full(model) | "embed").as_edges(model)), intact)
    torch.testing.assert_close(run("no-embed"), model(OTHERS))
    nothing = ml.Knockout("*.*@0:3 *.*@3: mlp*", ablation="counterfactual").apply(model, OTHERS)
    assert torch.equal(nothing(TOKENS), run(""))
    for text, expected in (("no-embed", 0), ("embed *.* mlp*", 1)):
        result = ml.circuits.faithfulness(text, model, TOKENS, **PAIRED)
        assert result["faithfulness"].item() == expected


def test_a_knockout_with_positions_matches_plain_hooks(random_model):
    model = random_model()

    def zero(z, hook):
        z[:, [2, 5] if hook.layer() == 0 else [-1], hook.layer()] = 0

    expected = model.run_with_hooks(TOKENS, fwd_hooks=[(lambda name: "hook_z" in name, zero)])
    for knockout in (
        ml.Knockout("0.0@2,5,1.1@-1", ablation="zero"),
        ml.Knockout(["0.0@1:3", "0.0@5", "1.1@-1"], ablation="zero", at="2:"),
    ):
        torch.testing.assert_close(knockout.apply(model)(TOKENS), expected)


def test_padding_and_batch_size_change_nothing(random_model):
    model, prompts = random_model(), [row[: 4 + i].tolist() for i, row in enumerate(TOKENS)]
    circuit = "0.0@-2 0.1->1.0.k@1:3 1.0@-1 embed@1: embed->logits"

    def score(data, **options):
        options |= {"reference": OTHERS, "positions": -1}
        return ml.circuits.faithfulness(circuit, model, data, **options)["score"].item()

    alone = sum(score([prompt]) for prompt in prompts) / 5
    padded = [[-1] * (8 - len(prompt)) + prompt for prompt in prompts]
    assert score(padded, pad_token=-1) == pytest.approx(alone, rel=1e-4)
    assert score(prompts, batch_size=2) == pytest.approx(alone, rel=1e-4)


WORDS = ["0.0", "0.0@1", "0.0@0:3", "0.0@2:4", "0.0->logits", "0.0->logits@1,3", "0.1@2"]
circuits = st.sets(st.sampled_from(WORDS)).map(Circuit)


@settings(max_examples=60)
@given(circuits, circuits)
def test_set_operations_are_those_of_edges_at_positions(a, b):
    def atoms(circuit):
        spans = {"": range(6), "0:3": range(3), "2:4": range(2, 4)}
        return {
            (name if "->" in name else f"{name}->{end}", position)
            for name, _, at in (str(member).partition("@") for member in circuit)
            for position in spans.get(at) or [int(at)]
            for end in ("logits", "elsewhere")
        }

    assert atoms(a | b) == atoms(a) | atoms(b)
    assert atoms(a & b) == atoms(a) & atoms(b)
    assert (a <= b) == (atoms(a) <= atoms(b))
    try:
        assert atoms(a - b) == atoms(a) - atoms(b)
    except ml.MixlensError:
        assert atoms(a) & atoms(b)


def test_the_embedding_stays_ablated_when_its_last_edge_goes():
    rest = Circuit("embed->logits 0.0") - "embed->logits"
    assert str(rest) == "no-embed 0.0"
    assert Circuit.from_json(rest.to_json()) == rest != Circuit("0.0")


@pytest.fixture(scope="module")
def planted():
    task = ml.MarkovMixture(n_chains=64, n_states=4, length=12)
    return ml.circuits.induction_model(length=12, inert=1), task


def test_the_planted_positions_are_found(planted):
    # The last prediction needs the previous-token head at every key, the last one included, and
    # the other parts only at the end.
    options = {"positions": -1, "n_sequences": 30, "ablation": "resample", "draws": 1}
    result = ml.circuits.discover(
        *planted, by_position=["0:-1", "-1"], method="gradients", **options
    )
    assert result["circuit"].item() == "0.0@-1 0.0@0:-1 1.0@-1 mlp1@-1"
    edges = ml.circuits.discover(
        *planted, by_position=["0:-1", "-1"], edges=True, embedding=True, steps=2, **options
    )
    words = set(edges["circuit"].item().split())
    assert {"embed->1.0.q@-1", "0.0->1.0.k@0:-1", "embed->1.0.v@0:-1"} <= words
    assert not words & {"embed->1.0.q@0:-1", "embed->logits@0:-1"}
    ax = ml.plots.circuit(edges)
    ax.figure.savefig(io.BytesIO())
    assert {"embed", "@-1"} <= {text.get_text() for text in ax.texts}


def test_hypotheses_accept_the_planted_positions_and_reject_others(planted):
    c, right, wrong = ml.circuits, "0.0 1.0@-2 mlp1@-2", "0.0 1.0@-3 mlp1@-2"
    claims = [c.Sufficiency(right), c.Sufficiency(wrong), c.Minimality(f"{right} 1.0@-3")]
    result = ml.check(claims, *planted, positions=-2, n_sequences=40, metric="kl")
    assert result["verdict"].values.tolist() == ["supported", "refuted", "refuted"]
    # One of 6 parts everywhere, and two of the other 5 at -2, less the circuit itself.
    assert "against 59 of size 3" in result["note"].values[0]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: Circuit("0.0@x"), "write 9:13"),
        (lambda m: Circuit("0.0@3->logits"), "positions last"),
        (lambda m: Circuit("all but 0.0@3", model=m), "takes no positions"),
        (lambda m: Circuit("0.0") - "0.0@3", "positions remain"),
        (lambda m: Circuit("0.0@3") & "0.0@-1", "same end"),
        (lambda m: Circuit("0.5@3").apply(m, TOKENS), "2 heads"),
        (lambda m: ml.ablate(m, TOKENS, "0.0@8"), "only 8 tokens"),
        (lambda m: ml.circuits.faithfulness("0.0@9:12", m, TOKENS), "select nothing"),
        (
            lambda m: ml.check(ml.circuits.Attends("0.0@3", "induction"), m, TOKENS),
            "leave out the @",
        ),
        (lambda m: ml.check(ml.circuits.Necessity("0.0@3", size=2), m, TOKENS), "leave out size"),
        (lambda m: ml.circuits.discover(m, TOKENS, by_position=["0:4", "3:"]), "in 2 spans"),
        (lambda m: ml.circuits.discover(m, [[1, 2], [1, 2, 3]], by_position=True), "in length"),
    ],
)
def test_what_cannot_work_is_named(random_model, call, message):
    with pytest.raises(ml.MixlensError, match=message):
        call(random_model())
