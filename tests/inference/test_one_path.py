"""Every way to a probability gives the same one, from the numbers in the bundle alone."""

import copy
import shutil

import numpy as np
import pytest
from PIL import Image as Pillow

import mitoray
from mitoray.data.discovery import read_folders
from mitoray.data.transforms import orient
from mitoray.inference.bundle import Manifest, open_bundle, write_bundle
from mitoray.inference.familiarity import fit_reference, measure_stain
from mitoray.inference.pipeline import Pipeline
from mitoray.io.images import Image, Raster
from mitoray.io.reading import read_image
from mitoray.numerics import sigmoid
from mitoray.training import calibration
from tests.helpers import edit_bundle
from tests.synthetic import write_fields


def test_with_a_second_stage_calibrate_saves_the_model_that_it_fitted(
    released, tmp_path, monkeypatch
):
    write_fields(tmp_path / "lab", range(30, 35), fields=1, side_px=384)
    pipeline = Pipeline(edit_bundle(released / "refereed", {"ensemble.intercept": -9}))
    lab = calibration.embed_lab_images(pipeline, read_folders(tmp_path / "lab", None).samples)
    fitted = []
    monkeypatch.setattr(calibration, "choose_threshold", lambda p, *_: fitted.append(p) or 0.5)
    saved = Pipeline(calibration.refit(pipeline, lab, range(5), penalty=3.0))
    verdicts = np.concatenate([cells.logits["referee"] for cells in lab.cells])
    assert verdicts.min() < saved.manifest.inference.rejected_logit < verdicts.max()
    log_odds = np.concatenate(list(map(saved.compute_log_odds, lab.cells)))
    assert sigmoid(log_odds) == pytest.approx(fitted[0], rel=1e-3)
    report = tmp_path / "report.html"
    write_bundle(tmp_path / "new", saved.manifest, saved.bundle.contents)
    f1 = mitoray.evaluate(tmp_path / "new", tmp_path / "lab", report=report).f1
    assert f1 == pytest.approx(lab.score(lab.match([saved] * 5)).f1)


def test_the_second_stage_sees_real_pixels_whatever_the_backbones_patch(released, field):
    def verdicts(changes):
        extractor = Pipeline(edit_bundle(released / "refereed", changes)).extractor
        scan = extractor.scanner.scan(Raster.of(read_image(field, 0.25)), extractor.embed)
        return scan.cells.logits["referee"].tolist()

    assert verdicts({"networks.backbone.config.mpp": 0.1}) == verdicts({}) != []


def test_the_held_out_figure_is_evaluates_also_for_cells_off_the_tissue(own_run, unseen, tmp_path):
    data = shutil.copytree(unseen, tmp_path / "data")
    for path in data.glob("*/*.png"):
        pixels = np.array(Pillow.open(path))
        pixels[:200] = pixels[:200, :, 1:2]  # grey is not tissue, though the segmenter fires on it
        Pillow.fromarray(pixels).save(path)
    config = own_run / "config.yaml"
    status = mitoray.train(config=config, out=own_run, set={"test": [str(data)]})
    rest = {"report": None, "detections": []}
    assert 0.1 < status.quality.candidate_recall < 0.9
    assert mitoray.evaluate(own_run, data).model_copy(update=rest) == status.quality


def test_patches_too_small_to_show_a_stain_do_not_switch_off_the_colour_check(released, field):
    small = Image(np.full((80, 80, 3), (200, 120, 190), np.uint8), 0.25)
    stain = measure_stain(small, np.ones((2, 2), bool))
    assert fit_reference([stain], np.ones((2, 4))).stain is None
    model = mitoray.load(released / "refereed")
    assert [reference.stain is None for reference in model.manifest.references] == [False, True]
    brown = np.asarray(Pillow.open(field))[..., [0, 2, 1]] // np.uint8([1, 2, 2])
    assert "its colours" in model.detect(brown, 0.25).notes[0]


def test_the_id_changes_with_every_number_of_the_model_and_with_nothing_else(released):
    manifest = open_bundle(released / "refereed").manifest
    values, ids = manifest.model_dump(mode="json"), [manifest.model_id]

    def vary(part):
        keys = part if isinstance(part, dict) else range(min(2, len(part)))
        for key in set(keys) - {"origin", "format_version"}:
            if isinstance(before := part[key], dict | list):
                vary(before)
            elif type(before) in (int, float):
                part[key] = before * 2 or 1
                ids.append(Manifest.model_validate(copy.deepcopy(values)).model_id)
                part[key] = before

    vary(values)
    assert len(set(ids)) == len(ids) > 50
    assert edit_bundle(released / "refereed", {"origin.cases": []}).manifest.model_id == ids[0]


@pytest.mark.parametrize("name", ["run", "refereed"])
def test_ink_on_bare_glass_changes_nothing_in_the_tissue(released, field, name):
    model = mitoray.load(released / name)
    clean = np.pad(Pillow.open(field), ((0, 0), (0, 1200), (0, 0)), constant_values=244)
    inked = clean.copy()
    inked[:, 800:] = 220, 30, 40
    before, after = (
        [cell for cell in model.detect(pixels, 0.25, threshold=0).detections if cell.x < 384]
        for pixels in (clean, inked)
    )
    assert before == after != []


def test_eight_orientations_make_a_probability_blind_to_orientation(patch_run, unseen_patches):
    model, pixels = (
        mitoray.load(patch_run),
        np.asarray(Pillow.open(min(unseen_patches.glob("*/*")))),
    )
    upright, turned = (model.classify(own, 0.25) for own in (pixels, orient(pixels, 6)))
    assert turned.probability == pytest.approx(upright.probability, abs=2e-4)
