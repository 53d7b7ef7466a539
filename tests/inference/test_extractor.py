import numpy as np
import pytest

import mitoray
from mitoray.inference.bundle import InferenceSettings, Networks
from mitoray.inference.candidates import Cells
from mitoray.inference.extractor import Extractor
from mitoray.inference.pipeline import read_patch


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


def test_a_backbones_own_logit_is_split_from_its_features_and_spares_orientations():
    def read_corner(pixels):
        return pixels[:, 0, 0, :] - np.float32(10)

    stored = {"config": {"logit": True, "orientations": 2}, "onnx": "a.b", "safetensors": "a.c"}
    runners = {"backbone": read_corner}
    extractor = Extractor(Networks(backbone=stored), InferenceSettings(), None, runners=runners)
    patches = np.zeros((2, 64, 64, 3), np.uint8)
    patches[1, 0, 0], patches[:, -1, -1] = (20, 30, 12), 16
    cells = extractor.embed(Cells(np.zeros((2, 2)), patches={(64, 0.25): patches}))
    assert cells.logits["backbone"].tolist() == [-10, 4]
    assert cells.features.tolist() == [[-10, -10], [8, 13]]
