"""The size of the report on a model of ten routed layers, and how long Chromium takes to open it.

python benchmarks/report.py
"""

import shutil
import statistics
import tempfile
from pathlib import Path

import torch
from playwright.sync_api import sync_playwright

import routelens

IMAGES, OPENINGS = 20, 3
FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
# The second frame begins once the first, with the explorer in it, has been drawn.
DRAWN = "() => new Promise(done => requestAnimationFrame(() => requestAnimationFrame(() => done(performance.now()))))"


def ten_layer_report():
    """Of noise in colour, which compresses worst. The weights are random, and the batch norm fits the images."""
    torch.manual_seed(0)
    images = torch.rand(IMAGES, 3, 32, 32)
    model = routelens.build("caps2", routelens.Task(tuple("0123456789"), (3, 32, 32), 32))
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():
        model(images)
    return routelens.build_report(model.eval(), (images, torch.arange(IMAGES) % 10), [images[:4]])


def opened(browser, path):
    """Seconds on the clock, and of the page's own process."""
    with browser.new_context(offline=True) as context:
        page = context.new_page()
        session = context.new_cdp_session(page)
        session.send("Performance.enable")
        page.goto(path.as_uri())
        page.wait_for_selector(".explorer[aria-busy=false]")
        seconds = page.evaluate(DRAWN) / 1000
        metrics = {each["name"]: each["value"] for each in session.send("Performance.getMetrics")["metrics"]}
        return seconds, metrics["ProcessTime"]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as driver:
        path = ten_layer_report().save(Path(folder, "report.html"))
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS)
        clock, cpu = map(statistics.median, zip(*(opened(browser, path) for _ in range(OPENINGS)), strict=True))
        print(f"{path.stat().st_size / 1e6:.1f} MB; opens in {clock:.2f} s, with {cpu:.2f} s of CPU time")
