"""`study --dry-run` prints the study that the same command would run."""

import tomllib

import tomli_w

STUDY = {"task": {"length": 8}, "train": {"steps": 2}, "analyses": {}}


def test_a_dry_run_continues_the_folders_study_as_the_real_one_does(cli, tmp_path):
    out, given = tmp_path / "out", tmp_path / "s.toml"
    out.mkdir()
    (out / "study.toml").write_text(tomli_w.dumps(STUDY | {"sweep": {"seed": [0, 1]}}))
    given.write_text(tomli_w.dumps(STUDY | {"sweep": {"seed": [2]}}))

    joined = cli("study", given, "--dry-run", "--out", out)
    assert tomllib.loads(joined.out)["sweep"] == {"seed": [0, 1, 2]}
    assert "Continuing the study" in joined.err
    assert "Estimate for 3 runs" in joined.err
    alone = cli("study", given, "--dry-run", "--out", out, "--overwrite")
    assert tomllib.loads(alone.out)["sweep"] == {"seed": [2]}
    assert [path.name for path in out.iterdir()] == ["study.toml"]
