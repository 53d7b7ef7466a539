"""Damaged copies of the demo's real tissue, judged by `pretrained`."""

import json

import cv2
import numpy as np
import pytest
from PIL import Image as Pillow

import mitoray
from mitoray.api.demo import TISSUE
from mitoray.inference.quality import Condition, QualityLimits, Survey, list_doubts
from tests.helpers import places

MPP, WINDOW = 0.23, {"hotspot_mm2": 0.1}
FIELD = TISSUE / "094/x3000_y2000.jpg"


@pytest.fixture(scope="module")
def model():
    return mitoray.load("pretrained")


@pytest.fixture(scope="module")
def pixels():
    return np.asarray(Pillow.open(FIELD))


@pytest.fixture(scope="module")
def sound(model, pixels):
    return model.detect(pixels, MPP, **WINDOW)


def defocus(pixels, sigma_um):
    return cv2.GaussianBlur(pixels, (0, 0), sigma_um / MPP)


def fade(pixels, density):
    return np.uint8(245 * (np.minimum(pixels, 245) / 245) ** density)


def test_sound_tissue_keeps_its_area_and_its_score(sound):
    assert sound.excluded_mm2 < 0.05 * sound.tissue_mm2
    assert (sound.mitotic_score, sound.score_range, sound.notes) == (3, (3, 3), [])


def test_another_threshold_moves_the_count_but_not_the_score(model, pixels, sound):
    strict = model.detect(pixels, MPP, threshold=1, **WINDOW)
    assert (strict.count, strict.hotspot.count) == (0, 0)
    assert (strict.mitotic_score, strict.score_range) == (sound.mitotic_score, sound.score_range)


@pytest.mark.parametrize(
    ("damage", "mpp", "cause"),
    [
        (lambda p: defocus(p, 1), MPP, "out of focus"),
        (lambda p: defocus(p, 5), MPP, "out of focus"),
        (lambda p: fade(p, 0.15), MPP, "too pale"),
        (lambda p: cv2.resize(p, None, fx=MPP, fy=MPP, interpolation=cv2.INTER_AREA), 1, "coarse"),
        (lambda p: p[:1200, :1200], MPP / 2, "too small"),
        (lambda p: np.uint8(p / 255 * p[::-1] / 255 * p[:, ::-1]), MPP, "folded"),
    ],
    ids=["blur", "fog", "pale", "10x", "half", "folded"],
)
def test_what_cannot_be_judged_has_no_score_and_the_cause_is_named(
    model, pixels, damage, mpp, cause
):
    result = model.detect(damage(pixels), mpp, **WINDOW)
    assert (result.mitotic_score, result.score_range) == (None, None)
    assert any(cause in note for note in result.notes), result.notes


@pytest.mark.slow
def test_pale_staining_is_corrected(model, pixels, sound):
    result = model.detect(fade(pixels, 0.65), MPP, **WINDOW)
    assert result.count == pytest.approx(sound.count, rel=0.25)
    assert result.tissue_mm2 == pytest.approx(sound.tissue_mm2, rel=0.05)
    assert result.mitotic_score == 3


@pytest.mark.slow
@pytest.mark.parametrize("colour", [(220, 30, 40), (235, 110, 120), (30, 60, 170), (35, 28, 42)])
def test_ink_on_the_glass_changes_neither_count_nor_area(model, pixels, colour):
    clean = np.pad(pixels[:1000], ((0, 0), (0, 1000), (0, 0)), constant_values=244)
    inked = cv2.circle(clean.copy(), (clean.shape[1] - 480, 500), 430, colour, -1)
    inked[:, -960:] = cv2.GaussianBlur(inked[:, -960:], (0, 0), 8)
    before, after = (model.detect(own, MPP) for own in (clean, inked))
    assert np.array_equal(places(after), places(before))
    assert after.tissue_mm2 == pytest.approx(before.tissue_mm2, rel=0.01)
    assert "inked" in [exclusion.cause for exclusion in after.exclusions]


@pytest.mark.slow
def test_a_blurred_part_is_left_out_drawn_and_not_trained_on(pixels, sound, tmp_path):
    partly = pixels.copy()
    partly[:, :600] = defocus(pixels, 1.5)[:, :600]
    (tmp_path / "data").mkdir()
    Pillow.fromarray(partly).save(path := tmp_path / "data/a.png")
    result = mitoray.detect("pretrained", path, out=tmp_path / "out", mpp=MPP).results[path]
    blurred_mm2 = sound.tissue_mm2 * 600 / pixels.shape[1]
    assert result.excluded_mm2 == pytest.approx(blurred_mm2, rel=0.25)
    assert result.tissue_mm2 + result.excluded_mm2 == pytest.approx(sound.tissue_mm2, rel=0.03)
    assert places(result)[:, 0].min() > 500
    assert (tmp_path / "out/a.overview.jpg").exists()

    features = json.loads((tmp_path / "out/a.geojson").read_text())["features"]
    assert features[-1]["properties"]["name"] == "out of focus"
    path.with_suffix(".geojson").write_text(json.dumps([own | {"id": "a"} for own in features]))
    whole_mm2 = pixels[..., 0].size * MPP**2 / 1e6
    assert mitoray.inspect(path.parent, mpp=MPP).area_mm2 < whole_mm2 - 0.7 * blurred_mm2


@pytest.mark.slow
def test_evaluate_names_a_wrong_resolution(tmp_path):
    result = mitoray.evaluate("pretrained", TISSUE, mpp=MPP / 2, report=tmp_path / "report.html")
    assert result.mpp == [MPP / 2] and "too small" in result.notes[0]


def test_limits_widen_to_admit_the_images_that_a_model_was_fitted_to():
    survey = Survey(darkness=0.1, coarseness=-2, pixel_detail=0)
    own = Condition(mpp=1, tissue_mm2=3, excluded_mm2={}, survey=survey, sharpness=-2, thickness=2)
    limits = QualityLimits()
    assert len(list_doubts(own, limits)) == 3
    assert list_doubts(own, wide := limits.admit([own])) == []
    assert wide.least_sharpness < -2 and wide.most_thickness > 2
    assert limits.admit([]) == limits
