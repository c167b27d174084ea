"""Find the direction in which distilgpt2 keeps a subject's number, and test it on other words.

    python examples/subject_number.py OUT [MODEL]

"The doctor near the window" should go on with " is". With one coordinate of its subject taken from
"The pilots near the window", it should go on with " are". MODEL is a folder or a name on the Hugging
Face hub, of a model with three layers or more and GPT-2's tokens.
"""

import sys
from itertools import cycle
from pathlib import Path

import mixlens as ml

# Each noun is one token, and so is its plural.
SEEN = """doctor pilot farmer teacher singer lawyer author driver guard dancer soldier student
minister officer manager writer player worker nurse actor king girl boy dog agent owner leader
reader visitor friend parent brother sister kid cow pig table phone computer door road river
wall ship plane flower shirt ball"""
UNSEEN = """senator customer surgeon judge poet sailor artist banker priest chef clerk hunter
cat horse bird tree book lamp car key chair bottle letter picture engineer scientist reporter
tourist neighbor guest patient prisoner monk lion snake plant stone truck train bag cup plate
coin toy map sign bed desk"""
PLACES = ["near the window", "behind the gates", "next to the fence", "by the stairs"]
AFTER, SUBJECT = "mlp2", 1


def pairs(singulars, plurals):
    """A singular and a plural noun are each other's donors. No noun is in two such pairs."""
    rows = []
    for one, many, place in zip(singulars, plurals, cycle(PLACES)):
        singular, plural = f"The {one} {place}", f"The {many}s {place}"
        rows += [(singular, plural, (" is", " are")), (plural, singular, (" are", " is"))]
    return map(list, zip(*rows, strict=True))


def main(out, name="distilbert/distilgpt2"):
    out, model = Path(out), ml.load_checkpoint(name)

    prompts, donors, answers = pairs(SEEN.split(), SEEN.split())
    found = ml.interchange(
        model, prompts, donors=donors, answers=answers, after=AFTER, at=SUBJECT, steps=40
    )
    print(ml.summary(found).text)

    # A harder test: each donor has another noun than its prompt, as well as the other number.
    nouns = UNSEEN.split()
    prompts, donors, answers = pairs(nouns[::2], nouns[1::2])
    claim = ml.circuits.Carries(AFTER, subspace=found["basis"], at=SUBJECT)
    paired = {"ablation": "counterfactual", "reference": donors, "answers": answers}
    tested = ml.check(claim, model, prompts, **paired)
    print(f"\nOn {len(nouns)} other nouns the hypothesis is {tested['verdict'].item()}:")
    columns = ["value", "value_low", "value_high", "must_be", "margin", "outcome"]
    print(tested.to_dataframe()[columns].round(3).to_string())

    ml.save_result(found, out / "found.nc")
    ml.save_result(tested, out / "tested.nc")


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    main(*sys.argv[1:])
