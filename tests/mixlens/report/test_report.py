"""The report, driven in headless Chromium."""

import os
import shutil

import pytest

import mixlens as ml

MARKUP = "</script><b>$x$</b><img src=x onerror=alert(1)>"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


def test_report_is_made_from_the_files_alone(cli, tiny_study, tmp_path):
    copy = shutil.copytree(
        tiny_study.out, tmp_path / "copy", ignore=shutil.ignore_patterns("runs", "*.html")
    )
    assert cli("report", copy).out.strip() == str(copy / "report.html")
    page = (copy / "report.html").read_text()
    assert page == (tiny_study.out / "report.html").read_text()
    assert page.count("data:image/png") == len(tiny_study.figures)
    assert "holds no results" in cli("report", tmp_path).err


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    small = {"name": MARKUP, "steps": 30, "length": 16, "sweep.n_chains": [2, 8]}
    small |= {"sweep.kind_of_run": {MARKUP: {}, "other": {"lr": 0.1}}}
    small |= {f"analyses.{name}.n_sequences": 20 for name in ("decomposition", "context")}
    small |= {"analyses.attribution.checkpoints": 2}
    return ml.run_study("markov", tmp_path_factory.mktemp("report"), overrides=small, jobs=1)


@pytest.fixture
def page(study):
    from playwright.sync_api import sync_playwright

    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if program is None and not os.environ.get("MIXLENS_REQUIRE_BROWSER"):
        pytest.skip("chromium isn't on the path")
    with sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=program, args=QUIET).new_page()
        trouble, address = [], (study.out / "report.html").as_uri()
        page.on("console", lambda message: trouble.append(message.text))
        page.on("pageerror", lambda error: trouble.append(error))
        page.on("dialog", lambda dialog: trouble.append(dialog.message))
        own = (address, "data:", "blob:")
        page.on(
            "request", lambda request: request.url.startswith(own) or trouble.append(request.url)
        )
        page.goto(address)
        yield page
        assert trouble == []


@pytest.mark.slow
def test_a_click_shows_that_checkpoint_and_markup_stays_text(page, study):
    assert page.inner_text("h1") == MARKUP
    assert page.locator("b, img[src=x]").count() == 0
    assert page.locator("main > section").first.get_attribute("id") == "findings"
    panels = [page.locator(name) for name in ("#weights", "#context", "#attribution")]
    before = [panel.inner_html() for panel in panels]
    page.locator("#grid tr").last.locator("button").nth(1).click()
    assert page.inner_text("#chosen") == f"kind_of_run = {MARKUP}, n_chains = 2, seed = 0, step 20"
    assert all(panel.inner_html() != old for panel, old in zip(panels, before, strict=True))
    assert "Not measured at step 20" in page.inner_text("#attribution")
    page.get_by_label("kind_of_run", exact=False).first.select_option("other")
    weights = study.results["decomposition"]["weight"]
    expected = weights.sel(kind_of_run="other", n_chains=2, seed=0, step=20, space="probability")
    shown = page.locator("#weights td:nth-child(2)").all_inner_texts()
    assert list(map(float, shown)) == pytest.approx(expected.values.tolist(), abs=0.006)
    free = study.results["decomposition"]["weight_free"].sel(expected.drop_vars("mechanism").coords)
    shown = page.locator("#weights td:nth-child(4)").all_inner_texts()
    assert list(map(float, shown)) == pytest.approx(free.values.tolist(), abs=0.006)
    with page.expect_download() as download:
        page.get_by_role("button", name="decomposition.csv").click()
    assert (
        download.value.path().read_bytes() == (study.out / "results/decomposition.csv").read_bytes()
    )


@pytest.mark.slow
def test_keyboard_and_narrow_screen(page):
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    page.locator("#choices select").last.focus()
    for key in ("Tab", "ArrowDown", "Home", "ArrowRight"):
        page.keyboard.press(key)
    assert page.inner_text("#chosen").endswith("n_chains = 2, seed = 0, step 20")
