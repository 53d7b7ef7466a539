import io
import shutil
import textwrap
from pathlib import Path

import pandas
import pytest

import mitoray
from mitoray import MitorayError
from mitoray.inference.bundle import open_bundle
from mitoray.training import flow
from mitoray.training.run import Run
from mitoray.training.stages import Output, Stage
from mitoray.training.trials import Journal
from tests.helpers import QUICK, TINY_BACKBONE, cli, write_patches
from tests.synthetic import write_fields


def journal(folder):
    run = Run(folder)
    return Journal(run.journal_folder(run.record().journal))


def stamps(folder, pattern):
    return {path: path.stat().st_mtime_ns for path in folder.glob(pattern)}


@pytest.mark.ray
def test_a_run_learns_and_its_stored_figure_is_what_evaluate_gives(own_run, unseen):
    status = mitoray.train(config=own_run / "config.yaml", out=own_run, searcher="ahba", trials=8)
    evaluation = mitoray.evaluate(own_run, unseen)
    assert all(status.stages.values())
    assert [trial.searcher for trial in journal(own_run).trials].count("ahba") == 7
    assert (status.trials, status.failed_trials) == (8, 0)
    assert evaluation.f1 > 0.8
    assert evaluation.without_cells().model_copy(update={"report": None}) == status.quality


def test_a_report_replaces_only_a_report(run, unseen, tmp_path):
    for _ in range(2):
        mitoray.evaluate(run, unseen, report=tmp_path / "page.html")
    (tmp_path / "page.html").write_text("<title>My thesis</title>")
    with pytest.raises(MitorayError, match="no report of mitoray's"):
        mitoray.evaluate(run, unseen, report=tmp_path / "page.html")


def test_evaluate_says_when_it_is_given_training_data(own_run, fields):
    evaluation = mitoray.evaluate(own_run, fields)
    assert evaluation.seen_in_training == 12
    assert "inflated" in evaluation.notes[0]


def test_the_stored_configuration_repeats_the_run_without_work(own_run):
    before = stamps(own_run, "[bfs]*/**/*.*")
    mitoray.train(config=own_run / "config.yaml", out=own_run)
    assert stamps(own_run, "[bfs]*/**/*.*") == before


def test_a_changed_label_retrains_and_a_changed_image_is_embedded_again(patches, tmp_path):
    data, out = shutil.copytree(patches, tmp_path / "data"), tmp_path / "run"

    def train():
        status = mitoray.train(
            data, out=out, set=TINY_BACKBONE, searcher="none", classifier="xgboost"
        )
        return status.model, len(stamps(out, "features/??/*"))

    first = train()
    patch = min(data.glob("mitosis/*"))
    patch = patch.rename(data / "nonmitosis" / patch.name)
    relabelled = train()
    shutil.copy(min(write_patches(tmp_path / "new", [50]).glob("mitosis/*")), patch)
    repainted = train()
    assert len({first[0], relabelled[0], repainted[0]}) == 3
    assert (first[1], relabelled[1], repainted[1]) == (84, 84, 85)


@pytest.mark.ray
def test_tune_needs_no_images_and_only_a_better_model_replaces_the_bundle(
    patches, tmp_path, caplog
):
    caplog.set_level("INFO", "mitoray")
    data, out = shutil.copytree(patches, tmp_path / "data"), tmp_path / "run"
    stunted = {"classifier.xgboost": {"trees": 1, "max_depth": 1, "colsample_bytree": 0.01}}
    options = {"set": TINY_BACKBONE | stunted, "searcher": "none", "classifier": "xgboost"}
    weak = mitoray.train(data, out=out, **options)
    data.rename(tmp_path / "moved")
    assert mitoray.tune(out, searcher="none").model == weak.model
    better = mitoray.tune(out, searcher="cboa", classifier="ensemble", trials=3)
    assert (better.trials, better.failed_trials) == (8, 0)
    assert f"Trial {better.best.number} is the best {better.best.classifier} so far" in caplog.text
    table = pandas.read_csv(io.StringIO(cli("trials", out).stdout))
    assert list(table.number) == list(mitoray.trials(out).number) == list(range(1, 9))
    assert table.score.max() == pytest.approx(better.best.score)
    assert list(table["classifier.xgboost.trees"].notna()) == list(table.classifier == "xgboost")
    assert table.filter(like="fold_").mean(axis=1)[0] == pytest.approx(table.score[0])
    bundle = open_bundle(out)
    assert [member.kind for member in bundle.manifest.members][:2] == ["xgboost", "dbn"]
    assert bundle.manifest.origin.search_score > weak.best.score
    assert {path.name for path in bundle.folder.iterdir()} == {
        "manifest.json",
        *bundle.manifest.files,
    }
    assert [row.model for row in mitoray.models(out)] == [weak.model, better.model]
    assert mitoray.load(mitoray.models(out)[0].folder).model_id == weak.model
    (tmp_path / "moved").rename(data)
    assert mitoray.train(data, out=out, **options).model == better.model


@pytest.mark.parametrize(("images", "note"), [(3, "too few cases"), (1, "nothing could be cross")])
def test_one_case_trains_and_says_what_its_score_is_worth(tmp_path, images, note):
    write_fields(tmp_path / "data", [1], images, side_px=384)
    status = mitoray.train(
        tmp_path / "data", out=tmp_path / "run", set=QUICK | {"segmenter.steps": 50}
    )
    assert status.quality is None
    assert note in status.notes[0]
    assert "no figure for this model's quality" in status.report.read_text().replace("&#39;", "'")
    assert mitoray.load(status.run).detect(tmp_path / "data/case01/case01_0.png", 0.25).count > 0


@pytest.mark.slow
def test_ahbatl_trains_on_fields_with_extra_patches(fields, unseen, patches, tmp_path):
    settings = QUICK | {"finetune.epochs": 2, "segmenter.batch_size": 8}
    status = mitoray.train(
        [fields, patches], test=unseen, out=tmp_path, preset="ahbatl", set=settings
    )
    manifest = open_bundle(tmp_path).manifest
    assert (manifest.networks.segmenter.config.name, len(manifest.origin.images)) == (
        "pspnet",
        12 + 84,
    )
    assert status.quality.average_precision > 0.7


def test_two_commands_cannot_share_a_run(own_run):
    with Run(own_run).lock(), pytest.raises(MitorayError, match="in use"):
        mitoray.tune(own_run)


@pytest.mark.slow
def test_the_papers_literal_settings_in_the_docs_train(patches, tmp_path):
    manual = (Path(__file__).parents[2] / "docs/training.md").read_text(encoding="utf-8")
    file = tmp_path / "literal.yaml"
    file.write_text(textwrap.dedent(manual.split("literal settings are:\n\n")[1].split("\n\n")[0]))
    quick = TINY_BACKBONE | {"finetune.epochs": 1}
    mitoray.train(patches, out=tmp_path / "run", config=file, set=quick, searcher="none")
    shape = open_bundle(tmp_path / "run").manifest.networks.backbone.config
    assert (shape.layers, shape.patch_px) == ((4,), 224)


@pytest.mark.ray
def test_a_failed_trial_is_recorded_and_never_becomes_the_model(patches, tmp_path):
    settings = TINY_BACKBONE | {"classifier.dbn.learning_rate": 1e30}
    with pytest.raises(MitorayError, match=r"dbn diverged. Lower classifier.dbn.learning_rate"):
        mitoray.train(patches, out=tmp_path, set=settings, classifier="dbn", trials=2)
    status = mitoray.status(tmp_path)
    assert (status.trials, status.failed_trials, status.model) == (2, 1, None)
    assert any("diverged" in (trial.error or "") for trial in journal(tmp_path).trials)


def test_a_damaged_entry_of_the_feature_cache_is_computed_again(own_run):
    before = mitoray.status(own_run)
    for path in own_run.glob("features/??/*"):
        path.write_bytes(b"half")
    assert mitoray.tune(own_run, searcher="none") == before


def test_a_stage_from_outside_is_run_shown_packed_and_redone_for_a_new_version(
    own_run, monkeypatch
):
    calls = []

    class Stricter(Stage):
        name, inputs = "stricter", ("search",)

        def describe(self):
            return None

        def run(self, inputs, context):
            calls.append(self.version)
            return Output(manifest={"threshold": inputs.manifest["threshold"] + 0.05})

    threshold, list_stages = open_bundle(own_run).manifest.threshold, flow.list_stages
    monkeypatch.setattr(flow, "list_stages", lambda plan: [*list_stages(plan), Stricter(plan)])
    before = stamps(own_run, "[fs]*/**/*.*")
    for Stricter.version in 1, 1, 2:
        status = mitoray.train(config=own_run / "config.yaml", out=own_run)
    assert (calls, status.stages["stricter"]) == ([1, 2], True)
    assert open_bundle(own_run).manifest.threshold == threshold + 0.05
    assert before.items() < stamps(own_run, "[fs]*/**/*.*").items()
