import shutil

import numpy as np
import pytest

import mitoray
from mitoray.data.synthetic import write_fields
from mitoray.inference.extractor import REJECTED_LOGIT, Referee
from mitoray.inference.pipeline import read_patch
from mitoray.models.config import SecondStageConfig
from mitoray.models.engines import open_network
from mitoray.training.plan import make_plan
from tests.helpers import QUICK, REFEREE


@pytest.fixture(scope="module")
def refereed(tmp_path_factory, fields, unseen, patches):
    folder = tmp_path_factory.mktemp("refereed")
    shutil.copytree(patches / "mitosis", folder / "extra/mitosis")
    shutil.copy(patches / "dataset.yaml", folder / "extra")
    status = mitoray.train(
        [fields, folder / "extra"], test=unseen, out=folder / "run", set=QUICK | REFEREE
    )
    shutil.rmtree(folder / "extra")
    return status


def test_only_patches_beside_fields_bring_a_referee_by_default(fields, patches):
    def has_one(*folders):
        return bool(make_plan({"data": [{"path": path} for path in folders]}).referee_key)

    assert [has_one(fields), has_one(patches), has_one(fields, patches)] == [False, False, True]


def test_a_rejected_patch_gets_one_look_and_any_other_the_mean_of_all():
    looks = []

    def corner(pixels):
        looks.append(len(pixels))
        return np.tile(pixels[:, :1, :1, 0] - np.float32(10), (1, 16, 16))

    patches = np.zeros((2, 64, 64, 3), np.uint8)
    patches[1, 0, 0], patches[:, -1, -1] = 12, 16
    referee = Referee(corner, SecondStageConfig())
    assert (referee.verdicts(patches, 0.25).tolist(), looks) == ([-10, 4], [2, 1])
    assert referee.verdicts(np.full((1, 40, 40, 3), 13, np.uint8), 0.5).tolist() == [3]
    assert not len(referee.verdicts(np.empty((0, 40, 40, 3), np.uint8), 0.5))


def test_sparing_the_backbone_changes_no_score(refereed, unseen, unseen_patches, tmp_path):
    whole = mitoray.evaluate(refereed.run, unseen, report=tmp_path / "r.html")
    assert (whole.tp, whole.fp) == (refereed.quality.tp, refereed.quality.fp)
    assert whole.f1 > 0.7
    assert "times the referee" in (tmp_path / "r.html").read_text()
    model = mitoray.load(refereed.run)
    cells = model.centres([read_patch(p, 0.25) for p in sorted(unseen_patches.glob("*/*.png"))])
    verdicts, features = model.verdicts(cells), model.embedder.embed(cells.patches)
    assert 0 < (verdicts > REJECTED_LOGIT).sum() < len(cells)
    expected = model.score(features, cells.logits, verdicts)
    assert model.judge(cells).chances == pytest.approx(expected, abs=1e-5)
    part = model.manifest.referee
    in_torch = open_network(part.shape, part.files, model.bundle.read, "cpu:0")
    assert in_torch(cells.patches) == pytest.approx(model.referee.run(cells.patches), abs=1e-2)
    assert model.detect(np.full((300, 300, 3), 245, np.uint8), 0.25).count == 0


def test_such_a_run_tunes_without_its_images_and_calibrates(refereed, tmp_path):
    write_fields(tmp_path / "lab", range(30, 35), fields=1, side_px=384)
    result = mitoray.calibrate(refereed.run, tmp_path / "lab", out=tmp_path / "new")
    before = mitoray.evaluate(refereed.run, tmp_path / "lab", report=tmp_path / "r.html")
    assert result.after >= result.before == pytest.approx(before.f1)
    assert mitoray.load(tmp_path / "new").referee
    assert mitoray.tune(refereed.run, classifier="dbn", searcher="none").trials == 2
