import json
import shutil

import numpy as np
import pytest
from PIL import Image as Pillow

import mitoray
from mitoray import MitorayError
from mitoray.geometry import nearest_distance
from mitoray.io.reading import read_image
from tests.helpers import places


def test_a_path_its_bytes_and_its_pixels_give_one_answer_from_a_moved_bundle(run, field, tmp_path):
    expected = mitoray.load(run).detect(field, 0.25)
    assert expected.count > 0
    model = mitoray.load(shutil.copytree(run / "bundle", tmp_path / "elsewhere"))
    assert model.detect(field.read_bytes(), 0.25) == expected
    assert model.detect(np.asarray(Pillow.open(field)), 0.25) == expected


def test_coordinates_are_in_the_pixels_of_the_input(run, field):
    model, image = mitoray.load(run), read_image(field, 0.25)
    finer = places(model.detect(image.at(0.125).pixels, 0.125))
    assert nearest_distance(2 * places(model.detect(field, 0.25))[:1], finer) < 4


@pytest.mark.parametrize("size", [(1, 1), (7, 300), (500, 500)])
def test_glass_of_any_size_holds_nothing(run, size):
    result = mitoray.load(run).detect(np.full((*size, 3), 245, np.uint8), 0.25)
    assert (result.count, result.tissue_mm2, result.hotspot) == (0, 0, None)


def test_a_damaged_or_newer_bundle_is_refused(own_run):
    next(own_run.glob("bundle/xgboost-*")).write_bytes(b"half")
    with pytest.raises(MitorayError, match=r"xgboost-.*damaged"):
        mitoray.load(own_run)
    path = own_run / "bundle/manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
    with pytest.raises(MitorayError, match="newer mitoray"):
        mitoray.load(own_run)


def test_results_never_overwrite_each_other_or_the_users_files(run, unseen, tmp_path):
    sources = [tmp_path / "a/x.png", tmp_path / "b/x.png"]
    for index, source in enumerate(sources):
        source.parent.mkdir()
        shutil.copy(unseen / f"case07/case07_{index}.png", source)
    for source in sources * 2:
        mitoray.detect(run, source, out=tmp_path / "out", mpp=0.25)
    images = [json.loads(path.read_text())["image"] for path in tmp_path.glob("out/*.json")]
    assert sorted(images) == list(map(str, sources))
    (tmp_path / "a/x.csv").write_text("x,y\n1,2\n")
    mitoray.detect(run, sources[0], out=tmp_path / "a", mpp=0.25)
    assert (tmp_path / "a/x.csv").read_text() == "x,y\n1,2\n"
    assert mitoray.inspect(tmp_path / "a", mpp=0.25).mitoses == 1


def test_each_kind_of_model_classifies_and_only_a_detector_detects(
    run, patch_run, unseen_patches, field
):
    for model in run, patch_run:
        results = mitoray.classify(model, unseen_patches).results
        right = [r.positive == (path.parent.name == "mitosis") for path, r in results.items()]
        assert len(right) == 42
        assert np.mean(right) > 0.75
    with pytest.raises(MitorayError, match="patches alone"):
        mitoray.load(patch_run).detect(field, 0.25)
    with pytest.raises(MitorayError, match="a field, not a patch"):
        mitoray.load(patch_run).classify(field, 0.5)


def test_tissue_is_what_is_stained(run):
    pixels = np.full((800, 1000, 3), 240, np.uint8)
    for index, colour in enumerate([(230, 170, 200), (0, 0, 0), (190, 190, 190), (40, 140, 90)]):
        pixels[:, 200 * index : 200 * (index + 1)] = colour
    assert mitoray.load(run).detect(pixels, 0.5).tissue_mm2 == pytest.approx(0.04, abs=0.004)


def test_an_image_without_colour_is_not_silently_empty(run, field):
    result = mitoray.load(run).detect(
        np.asarray(Pillow.open(field).convert("L").convert("RGB")), 0.25
    )
    assert "No stained tissue" in result.notes[0]
