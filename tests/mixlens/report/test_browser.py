"""The report, driven in headless Chromium and Firefox."""

import re
from xml.etree import ElementTree

import pytest
from selenium.webdriver import Keys
from selenium.webdriver.support.ui import Select

import mixlens as ml
from mixlens.report.wording import wording
from tests.browsers import each_browser

pytestmark = pytest.mark.slow

MARKUP = "</script><b>$x$</b>, 'a'&\"b\"=#<img src=x onerror=alert(1)>"
SMALL = {
    "train.steps": 30,
    "train.first_checkpoint": 20,
    "train.batch_size": 8,
    "sweep.seed": [0, 1],
}


def few(*analyses):
    return {f"analyses.{name}.n_sequences": 20 for name in analyses}


STUDIES = {
    "markov": {
        "name": MARKUP,
        "train.first_checkpoint": 1,
        "train.checkpoints_per_decade": 40,
        "length": 16,
        "sweep.n_chains": [2, 8],
        "sweep.kind_of_run": {MARKUP: {}, "other": {"lr": 0.1}},
        "analyses.attribution.checkpoints": 2,
        "analyses.attribution.describe": "none",
        "analyses.decomposition.positions": "75%:",
        "analyses.statistics": False,
        "analyses.prior.checkpoints": 1,
        "analyses.prior.fit_steps": 100,
        "analyses.attention.n_sequences": 1,
        "analyses.attention.checkpoints": 2,
        **few("decomposition", "context"),
    },
    "coins": {
        "task.max_flips": 12,
        "model.n_ctx": 17,
        "analyses.response.length": [8, 16],
        "analyses.span.length": [8, 16],
        "analyses.markov_test.length": 12,
        **few("span", "markov_test"),
    },
    "dyck": {
        "task.max_brackets": 12,
        "model.n_ctx": 16,
        "model.n_layers": 1,
        **few("grammar", "specialization", "behaviour"),
    },
    "regression": {"sweep.n_tasks": [2, 8], "model.n_layers": 1, **few("decomposition")},
}


def study_of(name, out):
    return ml.run_study(name, out, overrides=SMALL | STUDIES[name], jobs=1, progress=False)


def column(page, panel, index):
    cells = page.texts(f"{panel} td:nth-child({index})")
    return [cell.replace("−", "-").split("\n")[0].lstrip("+") for cell in cells]


def rounded(values):
    return [f"{round(value, 2) + 0.0:.2f}" for value in values.values.ravel().tolist()]


def lowest_row(page):
    return page.all("#grid tr:last-child button")


def place(step, n_chains=2):
    return f"kind_of_run = {MARKUP}, n_chains = {n_chains}, seed = 1, step {step}"


def check_cells_and_markup(page, study):
    assert page.text("h1") == MARKUP
    assert page.all("b, img[src=x]") == []
    Select(page.all("#choices select")[-1]).select_by_index(1)
    lowest_row(page)[2].click()
    assert page.text("#chosen") == place(2)
    assert f"{place(0)} (not measured at step 2)" in page.text("#attribution")
    lowest_row(page)[-1].click()
    at = {"kind_of_run": MARKUP, "n_chains": 2, "seed": 1, "step": 30}
    fit = study.results["decomposition"].sel(at | {"space": "probability"})
    assert column(page, "#weights", 3) == rounded(fit["weight"])
    parts = study.results["attribution"].sel(at | {"mechanism": "ULBA"})
    baseline, *changes = column(page, "#attribution", 2)
    assert [baseline] == rounded(parts["weight"])
    assert changes[:4] == rounded(parts["weight_change"].sel(layer=0))
    assert page.text("#attribution").startswith(place(30))
    check_the_model(page, study, at)


def check_the_model(page, study, at):
    memorised = study.results["prior"]["memorised"].sel(at).values[:2]
    assert page.texts("#prior li") == ["0", "1"]
    assert page.texts("#prior .memorised") == [str(i) for i in memorised.nonzero()[0]]
    maps = study.results["attention"].sel(at)
    tokens, weights = maps["token"].values, maps["attention"].sel(layer=1, head=2).values
    assert page.texts("#attention .prompt span") == [f"{token:.0f}" for token in tokens]

    def reading(query, key):
        return (
            f"Head 1.2, at position {query} (token {tokens[query]:.0f}), puts "
            f"{weights[query, key]:.2f} of its attention on position {key} (token {tokens[key]:.0f})."
        )

    canvas = page.all("#attention canvas")[6]
    page.click_at(canvas, 1.5 / len(tokens), 3.5 / len(tokens))
    assert page.text("#reading") == reading(3, 1)
    page.press(Keys.DOWN, Keys.LEFT)
    assert page.text("#reading") == reading(4, 0)


def check_the_address(page, study):
    Select(page.all("#choices select")[0]).select_by_visible_text("logit")
    lowest_row(page)[3].click()
    address = "#" + page.driver.current_url.partition("#")[2]
    at = {"kind_of_run": MARKUP, "n_chains": 2, "seed": 1, "step": 3, "space": "logit"}
    expected = rounded(study.results["decomposition"]["weight"].sel(at))

    def shows_the_cell():
        page.wait(lambda: page.text("#chosen") == place(3))
        assert page.all("#choices select")[0].get_property("value") == "logit"
        assert column(page, "#weights", 3) == expected

    lowest_row(page)[5].click()
    page.driver.back()
    shows_the_cell()
    page.all("nav a")[-1].click()
    page.driver.back()
    shows_the_cell()
    page.driver.refresh()
    shows_the_cell()
    for size in ((390, 700), (1366, 650)):
        page.resize(*size)
        page.open(study.out / "report.html", address)
        shows_the_cell()
        assert page.in_view("#weights table"), size
    page.open(study.out / "report.html", "#n_chains=7&seed=1")
    assert page.text("#chosen") == "This report has no run with n_chains = 7. Choose a cell."
    assert page.text("#weights") == ""
    assert not page.all("#panels")[0].is_displayed()
    lowest_row(page)[3].click()
    assert page.text("#chosen") == place(3)


def check_the_keyboard_on_a_phone(page):
    page.resize(390, 700)
    uncovered = """
        const cell = document.querySelector("#grid [aria-pressed=true]");
        cell.scrollIntoView({block: "center", inline: "nearest"});
        const box = cell.getBoundingClientRect();
        const shows = x => cell.contains(document.elementFromPoint(x, box.top + 5));
        return shows(box.left + 1) && shows(box.right - 1) && box.width >= 24;"""
    for key in (Keys.END, Keys.UP, Keys.HOME, Keys.RIGHT):
        page.press(key)
        assert page.run(uncovered), key
    assert page.text("#chosen") == place(1, n_chains=8)


def check_layout(page):
    """Nothing is cut off by the page or by what holds it. Only the grid may scroll, on a phone."""
    clipped = """return [...document.querySelectorAll("html, figure, .scroll, pre")]
        .filter(node => node.id !== arguments[0] && node.scrollWidth > node.clientWidth + 1)
        .map(node => node.outerHTML.slice(0, 80))"""
    page.run("document.querySelectorAll('details').forEach(node => node.open = true)")
    for width in (390, 1024, 1920):
        page.resize(width, 900)
        assert page.run(clipped, "frame" if width == 390 else None) == [], width
    if page.name == "chromium":  # Firefox can't emulate these
        page.resize(718, 1047)  # A4, less margins of 1 cm
        page.emulate(media="print")
        assert page.run(clipped, None) == []
        assert max(image.size["height"] for image in page.all("img")) < 1047
        page.emulate(features=[{"name": "forced-colors", "value": "active"}])
        for cell in page.all("#grid [aria-pressed=true]"):
            assert cell.value_of_css_property("box-shadow") != "none"
        for cell in page.all("#grid .poor")[:1]:
            assert "gradient" in cell.value_of_css_property("background-image")
        page.emulate()


def check_words_and_downloads(page, study):
    page.resize(1366, 768)
    assert re.search(r"\w et al\.", page.text("#trained"))
    text, defined = page.text("main"), [name.split()[0] for name in page.texts("main dt")]
    acronyms = [term for term in wording()["terms"] if term.isupper() and f" {term} " in text]
    assert set(acronyms) <= set(defined)
    assert not re.search(r"\{'|\bNone\b|\bKl\b", " ".join(page.texts("dd")))
    loaded = page.run("return [...document.images].map(image => image.naturalWidth > 0)")
    assert loaded == [True] * len(study.figures)
    for table in sorted((study.out / "results").glob("*.csv"))[:3]:
        assert page.download(f"[data-file='{table.name}']", table.name) == table.read_bytes()
    figure = study.figures[0].with_suffix(".svg")
    tags = [
        [node.tag for node in ElementTree.fromstring(svg).iter()]
        for svg in (
            page.download(f"[data-figure='{figure.name}']", figure.name),
            figure.read_bytes(),
        )
    ]
    assert tags[0] == tags[1]


# One test for each study, so that each is trained once however the tests are spread over workers.
def test_a_markov_study_with_seeds_and_a_further_axis(tmp_path):
    study = study_of("markov", tmp_path / "study")
    for page in each_browser(tmp_path):
        with page:
            page.open(study.out / "report.html")
            assert page.in_view("#mechanisms")
            assert page.texts("#mechanisms dt")[1] == "BLBA (bigram retrieval)"
            check_cells_and_markup(page, study)
            check_the_address(page, study)
            check_the_keyboard_on_a_phone(page)
            check_layout(page)
            check_words_and_downloads(page, study)


@pytest.mark.parametrize("name", ["coins", "dyck", "regression"])
def test_the_other_studies(name, tmp_path):
    study = study_of(name, tmp_path / "study")
    for page in each_browser(tmp_path):
        with page:
            page.open(study.out / "report.html")
            check_layout(page)
            check_words_and_downloads(page, study)
            assert bool(page.all("#grid button")) == (name == "regression")
