"""Fixtures that open each kind of report in Chromium, offline, in a window 400 pixels wide.

A console error, a network request or horizontal scrolling fails a test.
"""

import os
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

import manifold_sae as ms
from manifold_sae.pipelines.exploration import save_discovery


@pytest.fixture(scope="session")
def markup():
    return "</script><img src=x onerror=alert(1)>"


@pytest.fixture(scope="session")
def world(markup):
    """A world with HTML markup in its names, and one manifold that never fires."""
    manifolds = [
        {"name": markup, "shape": "circle", "rate": 0.2},
        {"name": "$rare_{$", "shape": "sphere", "rate": 1e-9},
    ]
    return ms.load_world({"extends": "tiny", "name": markup, "manifolds": manifolds})


@pytest.fixture(scope="session")
def bench_directory(tmp_path_factory, world):
    directory = tmp_path_factory.mktemp("bench")
    settings = {"samples": 50_000, "batch_size": 256, "test_samples": 3000, "progress": False}
    ms.bench(world, ["topk"], out=directory, **settings)
    return directory


@pytest.fixture(scope="session")
def discovery_directory(tmp_path_factory, world):
    """A discovery of the oracle's groups: a circle, and a sphere that never fires."""
    directory = tmp_path_factory.mktemp("discovery")
    save_discovery(directory, world.oracle_sae(), world, 4000, seed=0, progress=False)
    return directory


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("google-chrome")
    if not chromium and not os.environ.get("CI"):
        pytest.skip("needs chromium on the PATH")
    flags = ["--disable-background-networking", "--disable-quic", "--enable-unsafe-swiftshader"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=flags)


@pytest.fixture
def page(browser):
    """A narrow offline page. Errors, network requests and horizontal overflow fail the test."""
    page, errors = browser.new_page(viewport={"width": 400, "height": 800}, offline=True), []
    page.on("pageerror", errors.append)
    page.on("console", lambda line: line.type == "error" and errors.append(line.text))
    page.on("request", lambda r: r.url.startswith(("file:", "data:")) or errors.append(r.url))
    yield page
    overflow = page.evaluate("document.documentElement.scrollWidth - innerWidth")
    page.close()
    assert (errors, overflow) == ([], 0)


@pytest.fixture
def open_report(page):
    """Return a function that opens a report. Teardown exercises every plot and control."""

    def load_report(directory):
        page.goto(ms.write_report(directory).as_uri())
        return page

    yield load_report
    assert page.evaluate(Path(__file__).with_name("tour.js").read_text("utf-8")) == []
