import csv
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

from support import UBIQUITIN, fasta, protein, read_h5, serving

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
NO_OUTSIDE_NAMES = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"


@pytest.fixture(scope="module")
def browser(need):
    chromium = os.environ.get("CHROMIUM") or shutil.which("chromium")
    need(chromium, "Chromium")
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=[*QUIET, NO_OUTSIDE_NAMES])


@pytest.fixture
def page(browser):
    page, errors, addresses = browser.new_page(), [], []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda request: addresses.append(request.url))
    yield page
    page.close()
    assert not errors
    assert all(address.startswith(("http://127.0.0.1:", "blob:")) for address in addresses)


def downloaded(page, button):
    with page.expect_download() as download:
        page.click(button)
    return Path(download.value.path())


def table(path):
    return list(csv.reader(path.read_text().splitlines()))


def test_predictions_the_heat_map_and_downloads(page, server, small):
    page.goto(server.url)
    page.fill("#fasta", fasta({"ub": UBIQUITIN, "other": protein(40)}))
    page.click("#run")
    page.locator(".residue").nth(43).click()
    best = small.predict(UBIQUITIN, [44]).predictions[0].top[0]
    expect(page.locator("#site-title")).to_contain_text("Ile 44")
    expect(page.locator("#candidates li").first).to_contain_text(f"{100 * best.probability:.1f}%")

    scan = small.score(UBIQUITIN, method="wildtype")
    assert [float(row[2]) for row in table(downloaded(page, "#save-scan"))[1:]] == pytest.approx(
        scan.scores, abs=1e-3
    )
    page.hover("#heat", position={"x": 43.5 * 13, "y": 18 + 1.5 * 13})
    expect(page.locator("#tip")).to_have_text(f"I44A: {scan.scores[scan.mutants.index('I44A')]:.2f}")
    np.testing.assert_allclose(
        read_h5(downloaded(page, "#save-h5"))["ub"], small.embed(UBIQUITIN, "mean").embedding, atol=1e-4
    )


def test_the_map_shows_the_first_two_principal_components(page, server):
    page.goto(server.url)
    page.click("#example")
    points = page.locator("#map circle")
    expect(points).to_have_count(12)
    vectors = np.array([row[2:] for row in table(downloaded(page, "#save-csv"))[1:]], float)
    components = np.linalg.svd(vectors - vectors.mean(0))[0]
    for axis, name in enumerate(("cx", "cy")):
        drawn = [float(point.get_attribute(name)) for point in points.all()]
        assert abs(np.corrcoef(drawn, components[:, axis])[0, 1]) > 0.999
    points.nth(11).click()
    expect(page.locator("#name")).to_have_text("Q21LC1")


def test_a_dropped_files_headers_stay_text_and_errors_are_shown(page, server):
    page.goto(server.url)
    header = "=1+1<b>x</b> <img src=x onerror=document.title='run'>"
    drop = """text => {
        const dataTransfer = new DataTransfer();
        dataTransfer.items.add(new File([text], "in.fasta"));
        document.body.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true, cancelable: true }));
    }"""
    expect(page.locator("#model")).to_contain_text("lozenge-small")
    page.evaluate(drop, fasta({header: "MKTAYIAKQR", "b": "MK<mask>W"}))
    expect(page.locator("#detail h2")).to_have_text(header)
    assert page.locator("main img").count() == 0
    assert table(downloaded(page, "#save-csv"))[1][0] == "'=1+1<b>x</b>"
    page.evaluate(drop, ">a\nMK:T")
    expect(page.locator("#error")).to_contain_text("':' at position 3")


def test_the_page_asks_for_the_key(page, tmp_path, tiny_flags):
    with serving(tmp_path, *tiny_flags, "--api-key", "secret") as server:
        page.goto(server.url)
        for key, shown in (("wrong", "not accepted"), ("secret", "tiny on cpu")):
            page.fill("#key", key)
            page.press("#key", "Enter")
            expect(page.locator("body")).to_contain_text(shown)
        page.click("#example")
        expect(page.locator("#map circle")).to_have_count(12)
