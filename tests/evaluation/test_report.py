import shutil
from pathlib import Path

import mitoray


def test_a_runs_report_is_whole_and_fetches_nothing(page, run):
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto((run / "report.html").as_uri())
    assert [url for url in requests if not url.startswith("data:")] == [page.url]
    headings = ["Quality on unseen cases", "By case", "Gallery", "Training", "Search", "Model"]
    assert page.locator("h2").all_inner_texts() == headings
    quality = mitoray.status(run).quality
    assert page.locator(".figures b").first.inner_text() == f"{quality.f1:.3f}"
    counts = [int(text) for text in page.locator(".matrix td").all_inner_texts()]
    assert counts[:3] == [quality.tp, quality.fn, quality.fp]
    assert page.locator(".shelf").first.locator("img").count() == min(16, quality.tp)
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") == 390


def test_a_name_stays_text(page, own_run, unseen, tmp_path):
    name = "<img src=x onerror=document.title=1>&\"'"
    shutil.copytree(unseen / "case07", tmp_path / "data" / name)
    report = mitoray.evaluate(own_run, tmp_path / "data", mpp=0.25).report
    assert Path(report).is_relative_to(own_run)
    page.goto(Path(report).as_uri())
    assert page.locator(".cases tbody th").all_inner_texts() == [name]


def test_a_report_on_patches_leads_with_balanced_accuracy(page, patch_run):
    page.goto((patch_run / "report.html").as_uri())
    accuracy = mitoray.status(patch_run).quality.balanced_accuracy
    assert page.locator(".figures .card").first.inner_text().startswith("Balanced accuracy")
    assert page.locator("#papers tr:last-child td").first.inner_text() == f"{100 * accuracy:.2f}"
