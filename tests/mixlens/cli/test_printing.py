"""What a person sees in the terminal."""

import html
import re
import time
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.cells import cell_len

from mixlens import bars
from mixlens.catalogue.summary import table_text
from mixlens.cli.study_summary import print_summary

NUMBER = r"-?\d+(?:\.\d+)?(?:e[+-]\d+)?"


@settings(max_examples=15)
@given(st.integers(0, 9), st.integers(1, 20), st.sampled_from([1, 2, 70]), st.integers(1, 130))
def test_any_table_fits_and_its_numbers_are_whole(n_labels, n_values, n_rows, name_length):
    rng = np.random.default_rng(name_length)
    labels = {
        "軸" * name_length + "abcdefghi"[i]: [
            letter * name_length for letter in rng.choice(["x", "y"], n_rows)
        ]
        for i in range(n_labels)
    }
    values = rng.normal(size=(n_values, n_rows)) * 10.0 ** rng.integers(-9, 12, (n_values, n_rows))
    names = [
        "v" * name_length + chr(97 + i // 3) + ("", "_low", "_high")[i % 3] for i in range(n_values)
    ]
    text = table_text(pd.DataFrame(labels | dict(zip(names, values, strict=True))), labels)
    assert max(map(cell_len, text.splitlines())) <= 100
    table, _, omitted = text.partition("Left out:")
    printed = np.array(re.findall(NUMBER, table), dtype=float)
    assert np.isclose(printed[:, None], values.ravel(), rtol=0.06, atol=0).any(axis=1).all()
    assert len(printed) == values.size or "--json" in omitted


def test_a_long_table_keeps_the_last_checkpoints_and_the_largest_effects():
    rows = [(run, step, 0.5) for run, steps in (("a", 50), ("b", 38)) for step in range(steps)]
    text = table_text(pd.DataFrame(rows, columns=["run", "step", "loss"]), ["run", "step"])
    assert {("a", "0"), ("a", "49"), ("b", "37")} <= set(re.findall(r"([ab]) +(\d+)", text))
    assert "of the 50 values of step" in text
    heads = pd.DataFrame({"head": range(200), "effect": np.linspace(-1, 0.2, 200)[::-1]})
    text = table_text(heads, ["head"])
    assert re.findall(r"^ *(\d+) ", text, re.M) == list(map(str, range(140, 200)))
    assert "the 140 rows whose effect is nearest to 0" in text
    assert len(table_text(heads, ["head"], all_rows=True).splitlines()) == 202


def test_a_study_ends_with_one_screen_that_begins_as_its_report_does(tiny_study, capsys):
    print_summary(tiny_study)
    out, err = capsys.readouterr()
    report = html.unescape((tiny_study.out / "report.html").read_text())
    first = " ".join(out.partition("\n\n")[0].split())
    assert first.startswith("At the last analysed step (30)")
    assert first in report
    assert err == ""
    assert len(out.splitlines()) <= 24
    assert max(len(line) for line in out.splitlines() if "Report: " not in line) <= 100
    assert re.findall(r"^  n_chains = (\d+)", out, re.M) == ["1", "8"]
    assert f"Report: {tiny_study.out / 'report.html'}" in out
    assert all(
        finding.rule in report and finding.rule not in out for finding in tiny_study.findings
    )


def test_a_study_prints_failures_and_counts_the_warnings_of_its_report(tiny_study, capsys):
    fit = tiny_study.results["decomposition"]
    first = fit["step"] == 0
    planted = fit.assign(
        warnings=fit["warnings"].where(False, "late").where(~first, "early; late"),
        status=fit["status"].where(~first, "failed: damaged"),
    )
    done = replace(tiny_study, results={"decomposition": planted})
    print_summary(done)
    out, err = capsys.readouterr()
    assert re.findall("damaged|early|late", err) == ["damaged"]
    assert "2 warnings" in out


def test_a_line_of_progress_holds_whole_states():
    states = [f"n_chains={n},seed=0: training 43/2000" for n in range(6)]
    assert bars._line("[0:50]", states) == f"[0:50] {states[0]}; {states[1]}; and 4 more"


@pytest.mark.parametrize("long", [False, True])
def test_only_long_work_reports_progress_to_a_log(long, capsys, monkeypatch):
    monkeypatch.setattr(bars, "FIRST_LINE", 0.05 if long else 3600)
    monkeypatch.setattr(bars, "FIRST_BAR", 0)
    monkeypatch.setattr(bars, "BETWEEN_LINES", 0.05)
    for step in bars.track(range(10), "training"):
        with bars.bar("saving"), bars.quiet(), bars.bar("hidden"):
            time.sleep(0.3 * (long and step == 4))
    out, err = capsys.readouterr()
    assert out == ""
    assert ("] training 4/10; saving\n" in err) if long else err == ""
