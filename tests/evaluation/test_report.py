import csv
import shutil
from pathlib import Path

import numpy as np

import mitoray
from mitoray.evaluation import gallery
from mitoray.evaluation.metrics import match_outcome
from mitoray.evaluation.search_summary import measure_importance, summarise_searches
from mitoray.inference.bundle import open_bundle
from mitoray.io.images import BLANK, Image, Raster
from mitoray.search.trials import UNTUNED, Trial
from tests.helpers import QUICK, print_text, sample

FIT = "[...document.querySelectorAll('.card')].every(own => own.scrollWidth <= own.clientWidth)"


def test_a_runs_report_is_whole_and_fetches_nothing(page, run):
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto((run / "report.html").as_uri())
    assert [url for url in requests if not url.startswith("data:")] == [page.url]
    headings = ["Quality on unseen cases", "By case", "Gallery", "Training", "Search", "Model"]
    headings += ["Terms"]
    assert page.locator("h2", has_not_text="Evaluations").all_inner_texts() == headings
    quality = mitoray.status(run).quality
    assert page.locator(".figures b").first.inner_text() == f"{quality.f1:.3f}"
    counts = [int(text) for text in page.locator(".matrix td").all_inner_texts()]
    assert counts[:3] == [quality.tp, quality.fn, quality.fp]
    assert page.locator("figure.miss").count() == quality.fn
    assert page.locator("figure.false-alarm").count() == quality.fp
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    assert page.evaluate(FIT)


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


def test_the_printed_report_has_whole_tables_and_its_methods(page, run):
    page.goto((run / "report.html").as_uri())
    average = page.locator("#papers tr:last-child td").all_inner_texts()
    text = print_text(page)
    assert f"Average {' '.join(average)}" in text and "Precision F MCC G" in text
    assert "12 annotated fields from 4 cases" in text and "at 0.25 µm/px" in text
    assert "3 folds by case" in text and "hummingbird" in text


def test_a_table_is_saved_with_its_text_as_text(page, own_run, unseen, tmp_path):
    shutil.copytree(unseen / "case07", tmp_path / "data" / "=1+1")
    page.goto(Path(mitoray.evaluate(own_run, tmp_path / "data", mpp=0.25).report).as_uri())
    with page.expect_download() as download:
        page.click("text=Save cases.csv")
    header, row = csv.reader(Path(download.value.path()).read_text().splitlines())
    assert (header[:2], row[:2]) == (["Case", "Images"], ["'=1+1", "3"])


def test_a_run_shows_its_evaluations_in_place_of_the_note_that_it_has_none(
    page, own_run, fields, unseen
):
    notes = mitoray.train(fields, out=own_run, set=QUICK).notes
    assert "no figure" in " ".join(notes) and "no figure" in (own_run / "report.html").read_text()
    mitoray.evaluate(own_run, fields)
    assert "no figure" in " ".join(mitoray.status(own_run).notes)
    result, status = mitoray.evaluate(own_run, unseen), mitoray.status(own_run)
    assert [own.seen_in_training for own in status.evaluations] == [12, 0]
    assert status.evaluations[1].figures["F1"] == result.f1
    page.goto((own_run / "report.html").as_uri())
    assert "no figure" not in page.inner_text("main") + " ".join(status.notes)
    page.locator("text=Its report").last.click()
    assert page.locator(".figures b").first.inner_text() == f"{result.f1:.3f}"


def test_a_calibrations_fields_are_no_training_data(page, run, unseen, fields, tmp_path):
    mitoray.calibrate(run, unseen, out=tmp_path / "model")
    mitoray.evaluate(tmp_path / "model", fields, report=tmp_path / "a.html")
    page.goto((tmp_path / "a.html").as_uri())
    assert "12 annotated fields" in page.inner_text("tr:has(th:text-is('Training data'))")
    assert "6 annotated fields" in page.inner_text("tr:has(th:text-is('Calibration'))")


def test_the_gallery_lists_every_error_and_the_worst_case_first():
    cases = {"good": 1, "bad": 700}
    samples = [sample(name, name, [(9 * n, 9) for n in range(cases[name])]) for name in cases]
    shelves = gallery.build_gallery(
        [match_outcome(s, np.empty((0, 2)), np.empty(0)) for s in samples], 0.5
    )
    assert [(own.case, len(own.errors)) for own in shelves] == [("bad", 700), ("good", 1)]


def test_a_picture_shows_nothing_past_its_images_edge():
    raster = Raster.of(Image(np.zeros((200, 200, 3), np.uint8), 0.25))
    pixels = raster.view(np.array([4.0, 48.0]), 128, 0.25)
    assert (pixels[:72, 48:] == 0).all()
    assert (pixels[72:] == BLANK).all() and (pixels[:, :48] == BLANK).all()


def test_the_search_shows_the_bundles_parameters_and_which_mattered(run):
    manifest, rng = open_bundle(run).manifest, np.random.default_rng(0)
    (member,) = manifest.ensemble.members

    def trial(number, searcher, parameters, score):
        values = {"number": number, "searcher": searcher, "parameters": parameters, "score": score}
        return Trial(classifier="xgboost", fold_scores=[score], seconds=1, **values)

    draws = enumerate(rng.random((30, 2)), start=5)
    tried = [trial(n, "ahba", {"matters": a, "idle": b}, 0.5 + a / 3) for n, (a, b) in draws]
    (search,) = summarise_searches(
        [trial(2, UNTUNED, member.parameters, 0.4), *tried], manifest, "f1"
    )
    assert search.members == [(2, member)] and search.best.number > 4
    assert measure_importance(tried)["matters"] > 0.6
