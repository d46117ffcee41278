"""The page in headless Chromium, offline."""

import io
import os
import re
import shutil
import subprocess
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import routelens
from routelens.report.build import build_report

playwright = pytest.importorskip("playwright.sync_api")
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium")

LAYER = "<script>self['ran']=1</script>"
FILE = '="><img src=x onerror="self[\'ran\']=1"><script>$x_$模型.pt'
FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


class Renamed(nn.Module):
    def __init__(self, network):
        super().__init__()
        self.front = nn.Sequential(network.prepare, network.stem)
        self.add_module(LAYER, network.classes)

    def forward(self, images):
        return getattr(self, LAYER)(self.front(images).outputs).activations


@pytest.fixture(scope="module")
def report(checkpoint):
    network, data = routelens.load(checkpoint), routelens.load_data("sample")
    batches, reference = (routelens.Batches(data, 10, rows) for rows in (np.arange(24), np.arange(24, 30)))
    return build_report({FILE: Renamed(network), "plain": network}, batches, reference, iters="1,3,40")


@pytest.fixture(scope="module")
def browser():
    as_root = hasattr(os, "geteuid") and os.geteuid() == 0  # where Chromium's sandbox cannot start
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=CHROMIUM, args=FLAGS, chromium_sandbox=not as_root)


@pytest.fixture
def page(browser, report, tmp_path):
    """The report, opened from a file. No test may make it log an error or ask for anything else."""
    address, troubles = report.save(tmp_path / "report.html").as_uri(), []
    with browser.new_context(offline=True) as context:
        page = context.new_page()
        page.on("pageerror", lambda error: troubles.append(error))
        page.on("console", lambda message: troubles.append(message.text))
        page.on("request", lambda request: request.url == address or troubles.append(request.url))
        page.goto(address)
        settled(page)
        yield page
    assert troubles == []


def settled(page):
    playwright.expect(page.locator(".explorer:not([aria-busy=false])")).to_have_count(0, timeout=60_000)


def downloaded(page, button):
    with page.expect_download() as download:
        button.press("Enter")
    return download.value.suggested_filename, download.value.path().read_bytes()


def test_the_answers_come_first_and_lead_to_each_models_own_evidence(page, report):
    assert page.locator("h2").first.inner_text() == "Answers"
    assert all(each in page.inner_text("#answers") for each in report.answers["plain"].values())
    targets = page.locator(".answer a").evaluate_all("links => links.map(link => link.hash)")
    assert [page.inner_text(f"{each} h3") for each in targets] == [FILE, FILE, "plain", "plain"]
    assert page.evaluate("[...document.links].every(link => document.querySelector(link.hash))")
    widths = page.evaluate("[...document.images].map(image => image.naturalWidth)")
    assert len(widths) == 14 and min(widths) > 300


def test_the_explorer_shows_the_links_beside_the_usual_ones_on_an_absolute_scale(page, checkpoint):
    model, data = routelens.load(checkpoint), routelens.load_data("sample")
    explorer, opacities = page.locator("#explorer-2"), {}
    assert explorer.locator("output").inner_text() == "3 (its own)"
    explorer.locator("[name=example]").press("ArrowDown")
    row = int(re.match(r"image (\d+)", explorer.locator("[name=example]").input_value())[1])
    others = [each for each in range(24) if data.labels[each] == data.labels[row] and each != row]
    assert row and others
    for key, count in [("Home", 1), ("ArrowRight", 3), ("End", 40)]:
        explorer.locator("[name=count]").press(key)
        settled(page)
        with torch.no_grad(), routelens.rerouted(model, iterations=count), routelens.capture(model) as trace:
            model(torch.from_numpy(data.images[[row, *others]]))
        links = trace["classes"].links[-1]
        for panel, expected in enumerate([links[0], links[1:].mean(0)]):
            marks = explorer.locator(".panels svg").nth(panel).locator("path")
            opacities[count] = marks.evaluate_all("all => all.map(each => +each.getAttribute('fill-opacity'))")
            np.testing.assert_allclose(opacities[count], (expected.amax(-1) - 0.1) / 0.9, atol=0.005)
    assert max(opacities[1]) == 0 and np.mean(opacities[3]) < 0.05 and max(opacities[40]) > 0.3

    table = pd.read_csv(io.BytesIO(downloaded(page, explorer.locator("[name=csv]"))[1]))
    sure = (links[0].amax(-1) > 0.5).numpy()
    assert table.parent[sure].tolist() == [data.classes[each] for each in links[0].argmax(-1)[sure]]
    explorer.locator(".panels svg").first.press("End")
    assert explorer.locator(".readout").inner_text().startswith(f"Child 287. Strongest links: {table.link[287]:.3f} to")
    name = table.parent[sure].iloc[0]
    explorer.locator(".key button", has_text=name).press("Enter")
    assert explorer.locator(".panels svg").first.locator("path[stroke]").count() >= (table.parent[sure] == name).sum()


def test_the_key_the_download_and_the_parse_tree_count_alike(page, report):
    explorer = page.locator("#explorer-2")
    table = pd.read_csv(io.BytesIO(downloaded(page, explorer.locator("[name=csv]"))[1]))
    key = dict(re.fullmatch(r"(.*) \((\d+)\)", x).groups() for x in explorer.locator(".key button").all_inner_texts())
    assert {name: int(count) for name, count in key.items() if int(count)} == table.parent.value_counts().to_dict()
    [derived] = report.surveys["plain"].results["parse_tree"].parts.values()
    assert table.example[0] == derived.trees[0].title and table.parent.notna().all()
    assert int(key[derived.trees[0].label]) == derived.trees[0].root["chosen_by"]
    explorer.locator("[name=count]").press("Home")  # where all the links tie
    settled(page)
    assert explorer.locator(".key").inner_text() == "No child prefers one parent to the others."
    assert pd.read_csv(io.BytesIO(downloaded(page, explorer.locator("[name=csv]"))[1])).parent.isna().all()


def test_the_explorer_explains_the_share_for_no_parent_and_the_decoys(browser):
    data = routelens.load_data("scenes")
    task = routelens.Task(data.classes, data.images.shape[1:], data.images.shape[-1])
    model = routelens.build("scene-caps", task, routelens.Routing("leave-one-out", 1))
    rows = np.flatnonzero((data.parents["parents"] < 0).any(1))[:2]
    with torch.no_grad(), routelens.capture(model.eval()) as trace:
        model(torch.from_numpy(data.images[rows]))
    unlinked = 1 - trace["objects"].links[-1][0].sum(-1).mean()
    with browser.new_context(offline=True) as context:
        page = context.new_page()
        page.set_content(build_report(model, routelens.Batches(data, 2, rows), iters=1).html)
        settled(page)
        said = page.inner_text(".explorer .finding")
    assert f"{unlinked:.2f} goes to no parent" in said and f"would give {(1 - unlinked) / 8:.2f}" in said
    assert "uniform is" not in said and "decoy" in said


def test_every_figure_and_table_downloads(page, report):
    files = {}
    for button in page.locator("#explorer-1 .downloads button, [id$='-1'] [data-file], #comparison button").all():
        page.wait_for_timeout(120)  # Chromium drops downloads beyond ten a second
        name, files[button.inner_text()] = downloaded(page, button)
        assert re.fullmatch(r"\w[\w.-]*", name)
    tables = report.surveys[FILE].tables.keys() - {"findings", "entropy_own"}
    assert {name[:-4] for name in files if name.endswith(".csv")} == tables | {"comparison", "explorer"}
    assert {name[:-4] for name in files if name.endswith(".svg")} == report.figures[FILE].keys() | {"explorer"}
    for name, content in files.items():
        if name.endswith(".svg"):
            root = ElementTree.fromstring(content)
            assert root.findall(".//{*}path") and not root.findall(".//{*}script")
            assert "$x_$模型.pt" in "".join(root.itertext())
        elif len(table := pd.read_csv(io.BytesIO(content))):
            assert table.model[0] == f"'{FILE}"
            if name[:-4] in tables:
                numbers = report.surveys[FILE].tables[name[:-4]].select_dtypes("number").reset_index(drop=True)
                pd.testing.assert_frame_equal(table[numbers.columns], numbers, check_dtype=False)


@pytest.mark.skipif(not shutil.which("pdftotext"), reason="needs pdftotext")
def test_the_print_holds_every_column_of_every_table(page, tmp_path):
    page.pdf(path=tmp_path / "report.pdf", format="A4")
    text = subprocess.check_output(["pdftotext", "-raw", tmp_path / "report.pdf", "-"], encoding="utf-8")
    rows = page.locator("tr").evaluate_all("rows => rows.map(row => row.textContent)")

    def letters(words):
        return re.sub(r"[^!-~]", "", words)  # the machine may have no font for Chinese

    assert len(rows) > 80 and [row for row in rows if letters(row) not in letters(text)] == []
    assert "Links in this image" in text and "Iterations:" not in text
    assert page.locator("details[open]").count() < page.locator("details").count()


def test_names_stay_text(page):
    assert FILE in page.title()
    assert page.locator("#answers h3").first.inner_text() == FILE
    assert page.locator("[name=layer]").first.input_value() == LAYER
    assert LAYER in page.inner_text("#explorer-1 .finding")
    assert page.evaluate("[document.scripts.length, self.ran]") == [3, None]


@pytest.mark.parametrize("width", [360, 1280])
def test_the_page_fits_its_window(page, width):
    page.set_viewport_size({"width": width, "height": 800})
    page.evaluate("document.querySelectorAll('details').forEach(table => table.open = true)")
    assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_it_works_inside_a_notebook_cell(browser, report):
    with browser.new_context(offline=True) as context:
        page = context.new_page()
        page.set_content(report._repr_html_() + "<p id='next'>the next cell</p>")
        cell = page.frame_locator("iframe")
        cell.locator("[name=count]").first.press("Home")
        playwright.expect(cell.locator("output").first).to_have_text("1", timeout=60_000)
        assert downloaded(page, cell.locator("#comparison button"))[1].startswith(b"model,")
        assert page.inner_text("body").strip() == "the next cell"
