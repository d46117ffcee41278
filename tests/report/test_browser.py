"""The page in headless Chromium, offline."""

import os
import shutil

import numpy as np
import pytest
from torch import nn

import routelens
from routelens.report.build import build_report

playwright = pytest.importorskip("playwright.sync_api")
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium")

LAYER = "<script>self['ran']=1</script>"
FILE = '"><img src=x onerror="self[\'ran\']=1"><script>$x_$.pt'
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
    batches, reference = (routelens.Batches(data, rows=np.arange(start, start + 12)) for start in (0, 12))
    return build_report({FILE: Renamed(network), "plain": network}, batches, reference, iters="1,3,8", caption=FILE)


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
        yield page
    assert troubles == []


def test_findings_come_first_and_every_figure_shows(page, report):
    assert page.locator("h2").first.inner_text() == "Findings"
    assert report.findings["plain"]["interventions"] in page.inner_text("#findings")
    widths = page.evaluate("[...document.images].map(image => image.naturalWidth)")
    assert len(widths) == 14
    assert min(widths) > 500
    assert page.evaluate("[...document.links].every(link => document.querySelector(link.hash))")


def test_the_slider_steps_through_the_iteration_counts(page, report):
    entropy = report.surveys["plain"].tables["entropy"].set_index("iterations").entropy
    shapes = set()
    for key, count in [("Home", 1), ("ArrowRight", 3), ("ArrowRight", 8)]:
        page.press("#slider", key)
        shown = page.locator(".layer figure:visible")
        assert (page.inner_text("#count"), shown.count()) == (str(count), 2)
        assert f"Entropy {entropy[count]:.3f}" in shown.last.inner_text()
        shapes.add(shown.last.locator(".bars").get_attribute("d"))
    assert len(shapes) == 3


def test_names_stay_text(page):
    assert FILE in page.title()
    assert page.locator("#findings h3").first.inner_text() == FILE
    assert LAYER in page.inner_text("#findings")
    assert LAYER in page.inner_text("#iterations")
    assert page.evaluate("[document.scripts.length, self.ran]") == [1, None]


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
        cell.locator("#slider").press("Home")
        assert cell.locator("#count").inner_text() == "1"
        assert page.inner_text("body").strip() == "the next cell"
