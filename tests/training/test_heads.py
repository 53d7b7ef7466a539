"""A head that the package knows nothing of: three kinds of cell, told by their colour."""

import csv
import json
import shutil

import numpy as np
import pytest
from PIL import Image as Pillow

import mitoray
from mitoray import MitorayError
from mitoray.data.discovery import read_folders
from mitoray.geometry import nearest_distance

TINTS = {"red": (60, 0, 0), "plain": (0, 0, 0), "blue, dark": (0, 0, 70)}


def tint_mitoses(source, folder):
    """Copies fields, with each mitosis tinted in turn and labelled by its tint."""
    number = 0
    for field in read_folders(shutil.copytree(source, folder), None).samples:
        pixels, rows = np.array(Pillow.open(field.path), np.int16), [("x", "y", "label")]
        for x, y in np.rint(field.positives_um / field.mpp).astype(int):
            label = list(TINTS)[(number := number + 1) % 3]
            pixels[y - 14 : y + 14, x - 14 : x + 14] += TINTS[label]
            rows.append((x, y, label))
        Pillow.fromarray(np.uint8(pixels.clip(0, 255))).save(field.path)
        with field.path.with_suffix(".csv").open("w", newline="") as file:
            csv.writer(file).writerows(rows)
    (folder / "dataset.yaml").write_text(json.dumps({"mpp": 0.25, "positive": list(TINTS)}))
    return folder


@pytest.mark.slow
def test_a_labs_own_classes_are_learnt_and_reach_every_output(own_run, fields, unseen, tmp_path):
    training, test = tint_mitoses(fields, tmp_path / "a"), tint_mitoses(unseen, tmp_path / "b")
    heads = {
        "tint": {"classes": list(TINTS)},
        "pair": {"classes": ["plain", "red"], "classifier": "dbn"},
    }
    settings = {"data": [str(training)], "test": [], "heads": heads}
    status = mitoray.train(config=own_run / "config.yaml", out=own_run, set=settings)
    assert status.stages["head-tint"] and "Head “tint”" in status.report.read_text()

    model, right = mitoray.load(own_run), []
    assert model.manifest.heads["tint"].balanced_accuracy > 0.8
    for field, result in zip(
        read_folders(test, None).samples,
        mitoray.detect(own_run, test, out=tmp_path / "out").results.values(),
        strict=True,
    ):
        for found in result.detections:
            assert [sum(own.values()) for own in found.heads.values()] == pytest.approx(
                [1, 1], abs=1e-3
            )
            gaps_um = nearest_distance(field.points_um, np.array([[found.x, found.y]]) / 4)
            if gaps_um.min() < 7.5:
                tints = found.heads["tint"]
                right.append(max(tints, key=tints.get) == field.cells[gaps_um.argmin()].label)
    assert len(right) > 8 and np.mean(right) > 0.8

    with (tmp_path / "out" / f"{field.path.stem}.csv").open() as file:
        *_, row = csv.DictReader(file)
    *_, feature = json.loads((tmp_path / "out" / f"{field.path.stem}.geojson").read_text())[
        "features"
    ]
    expected = found.heads["tint"]["blue, dark"]
    assert (
        float(row["tint.blue, dark"])
        == feature["properties"]["measurements"]["tint.blue, dark"]
        == expected
    )
    patch = field.read().patches(field.points_um[:1], 96, 0.25)[0]
    assert list(model.classify(patch, 0.25).heads["tint"]) == list(TINTS)


def test_a_class_that_no_cell_has_is_refused_before_any_work(run, tmp_path):
    settings = {"heads.phase.classes": ["mitosis", "anaphase"]}
    with pytest.raises(MitorayError, match=r"heads.phase: no cell .* labelled 'anaphase'"):
        mitoray.train(config=run / "config.yaml", out=tmp_path / "run", set=settings)
    assert not (tmp_path / "run").exists()
