"""Find the direction in which distilgpt2 keeps a subject's number, and test it on other words.

    python examples/subject_number.py OUT [MODEL]

"The doctor near the window" should go on with " is". With one coordinate of its subject taken from
"The pilots near the window", it should go on with " are". MODEL is a folder or a name on the Hugging
Face hub, of a model with three layers or more and GPT-2's tokens.
"""

import sys
from pathlib import Path

import mixlens as ml

SEEN = """doctor pilot farmer teacher singer lawyer author driver guard dancer soldier student
painter officer manager writer player worker nurse actor king girl boy dog"""
UNSEEN = """senator customer surgeon judge poet coach artist banker priest chef clerk hunter
cat horse bird tree book lamp car key chair bottle letter picture"""
PLACES = ["near the window", "behind the doors", "next to the wall", "by the stairs"]
AFTER, SUBJECT = "mlp2", 1


def pairs(nouns):
    """Each prompt's donor has another noun and the other number. Each pair goes both ways."""
    nouns, rows = nouns.split(), []
    for index, noun in enumerate(nouns):
        for step, place in enumerate(PLACES, start=1):
            other = nouns[(index + step) % len(nouns)]
            singular, plural = f"The {noun} {place}", f"The {other}s {place}"
            rows += [(singular, plural, (" is", " are")), (plural, singular, (" are", " is"))]
    return map(list, zip(*rows, strict=True))


def main(out, name="distilbert/distilgpt2"):
    out, model = Path(out), ml.load_checkpoint(name)

    prompts, donors, answers = pairs(SEEN)
    found = ml.interchange(
        model, prompts, donors=donors, answers=answers, after=AFTER, at=SUBJECT, steps=40
    )
    print(ml.summary(found).text)

    prompts, donors, answers = pairs(UNSEEN)
    claim = ml.circuits.Carries(AFTER, subspace=found["basis"], at=SUBJECT)
    tested = ml.check(claim, model, prompts, reference=donors, answers=answers)
    print(f"\nOn {len(UNSEEN.split())} other nouns the hypothesis is {tested['verdict'].item()}:")
    columns = ["value", "value_low", "value_high", "must_be", "margin", "outcome"]
    print(tested[columns].to_dataframe().round(3).to_string())

    ml.save_result(found, out / "found.nc")
    ml.save_result(tested, out / "tested.nc")


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    main(*sys.argv[1:])
