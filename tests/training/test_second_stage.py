import shutil

import numpy as np
import pytest

import mitoray
from mitoray.inference.bundle import InferenceSettings, Networks, open_bundle
from mitoray.inference.candidates import Cells
from mitoray.inference.extractor import Extractor
from mitoray.inference.pipeline import read_patch
from mitoray.training.flow import list_stages
from mitoray.training.plan import make_plan
from tests.helpers import QUICK, REFEREE


def test_only_patches_beside_fields_bring_one_by_default(fields, patches):
    def has_one(*folders):
        stages = list_stages(make_plan({"data": [{"path": path} for path in folders]}))
        return "referee" in [stage.name for stage in stages]

    assert [has_one(fields), has_one(patches), has_one(fields, patches)] == [False, False, True]


def test_a_rejected_patch_gets_one_orientation_and_any_other_the_mean_of_all():
    batches = []

    def read_corner(pixels):
        batches.append(len(pixels))
        return np.tile(pixels[:, :1, :1, 0] - np.float32(10), (1, 16, 16))

    networks = Networks(referee={"config": {}, "onnx": "a.onnx", "safetensors": "a.safetensors"})
    extractor = Extractor(networks, InferenceSettings(), None, runners={"referee": read_corner})
    patches = np.zeros((2, 64, 64, 3), np.uint8)
    patches[1, 0, 0], patches[:, -1, -1] = 12, 16
    cells = extractor.embed(Cells(np.zeros((2, 2)), patches={(64, 0.25): patches}))
    assert (cells.logits["referee"].tolist(), batches) == ([-10, 4], [2, 1])


def test_sparing_the_backbone_changes_no_probability(released, unseen_patches):
    model = mitoray.load(released / "refereed")
    patches = [read_patch(path, 0.25) for path in sorted(unseen_patches.glob("*/*.png"))]
    cells = model.extractor.propose_centres(patches)
    whole, spared = (model.extractor.embed(cells, skip) for skip in (False, True))
    assert 0 < spared.features.any(axis=1).sum() < whole.features.any(axis=1).sum()
    assert model.score(spared).probabilities == pytest.approx(model.score(whole).probabilities)
    assert model.detect(np.full((300, 300, 3), 245, np.uint8), 0.25).count == 0


@pytest.mark.slow
def test_it_trains_with_extra_patches_and_the_run_tunes_without_them(
    fields, unseen, patches, tmp_path
):
    shutil.copytree(patches / "mitosis", tmp_path / "extra/mitosis")
    shutil.copy(patches / "dataset.yaml", tmp_path / "extra")
    out = tmp_path / "run"
    status = mitoray.train([fields, tmp_path / "extra"], test=unseen, out=out, set=QUICK | REFEREE)
    assert status.quality.f1 > 0.7
    assert mitoray.evaluate(out, unseen).tp == status.quality.tp
    assert "times the referee" in status.report.read_text()
    assert len(open_bundle(out).manifest.references) == 2
    shutil.rmtree(tmp_path / "extra")
    assert mitoray.tune(out, classifier="dbn", searcher="none").trials == 2
