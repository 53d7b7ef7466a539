import csv
import json
import shutil

import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image as Pillow

import mitoray
from mitoray import MitorayError
from mitoray.geometry import nearest_distance
from mitoray.inference.candidates import Segmenter
from mitoray.inference.pipeline import Pipeline
from mitoray.inference.scanning import PROBE_UM, Scanner
from mitoray.io.images import Level, Pyramid, Raster
from mitoray.networks.config import SegmenterConfig
from tests.helpers import (
    QUICK,
    cli,
    edit_bundle,
    geojson,
    places,
    rectangle,
    write_leica,
    write_patches,
    write_slide,
)
from tests.synthetic import draw_field


@pytest.fixture(scope="module")
def tissue():
    """0.26 mm², and its mitoses."""
    pixels, mitoses, _ = draw_field(np.random.default_rng(50), 512, 4)
    corners = np.array([(x, y) for x in range(0, 2048, 512) for y in range(0, 2048, 512)])
    return np.tile(pixels, (4, 4, 1)), (corners[:, None] + mitoses).reshape(-1, 2)


@pytest.fixture(scope="module")
def slide(tissue, tmp_path_factory):
    """The tissue, at 1000, 1000 on glass."""
    pixels = np.pad(tissue[0], ((1000, 300), (1000, 4000), (0, 0)), constant_values=244)
    return write_slide(tmp_path_factory.mktemp("slides") / "=one.svs", pixels)


def same_places(a, b, slack_px=12):
    return len(a) == len(b) > 0 and nearest_distance(a, b).max() < slack_px


@given(st.integers(1, 30_000), st.integers(1, 9000), st.floats(0.1, 1.1), st.integers(0, 999))
def test_the_cores_of_a_slides_tiles_cover_its_bounds_once(width, height, mpp, corner):
    bounds = corner, corner, corner + width, corner + height
    raster = Raster(Pyramid([Level(bounds[2:], None)], scanned_px=bounds), mpp)
    cores = [
        shapely.box(*t.core_um.ravel())
        for t in Scanner(Segmenter(None, SegmenterConfig())).plan_tiles(raster)
    ]
    whole = shapely.box(*raster.bounds_um.ravel())
    assert sum(core.area for core in cores) == pytest.approx(whole.area)
    assert (shapely.union_all(cores) ^ whole).area < 1e-6 * whole.area


@pytest.mark.parametrize(("tile_px", "mpp"), [(112, 0.25), (272, 0.25), (112, 0.2431)])
def test_seams_neither_lose_nor_double_a_mitosis(run, tissue, tile_px, mpp):
    model, pixels = mitoray.load(run), tissue[0][:1024, :1024]
    # Off the pixel grid, tiles resample a little differently, which may tip a doubtful cell.
    whole = model.detect(pixels, mpp, threshold=0.9)
    tiled = Pipeline(edit_bundle(run, {"inference.tile_px": tile_px})).detect(
        pixels, mpp, threshold=0.9
    )
    assert same_places(places(tiled), places(whole), 0.3 if mpp == 0.25 else 24)
    assert tiled.tissue_mm2 == pytest.approx(whole.tissue_mm2, rel=0.02)


def test_a_slide_gives_its_count_its_hotspot_and_every_file(run, tissue, slide, tmp_path):
    assert cli("detect", run, slide, "--out", tmp_path, "--hotspot-mm2", 0.2).returncode == 0
    summary = json.loads((tmp_path / "=one.json").read_text())
    found = np.loadtxt(tmp_path / "=one.csv", delimiter=",", skiprows=1)[:, :2]
    assert same_places(found, places(mitoray.load(run).detect(tissue[0], 0.25)) + 1000)
    assert np.mean(nearest_distance(tissue[1] + 1000, found) < 20) > 0.7
    assert (summary["mpp"], summary["count"], summary["mitotic_score"]) == (0.25, len(found), 3)
    assert summary["tissue_mm2"] == pytest.approx(0.262, rel=0.04)
    assert summary["density_per_mm2"] == pytest.approx(len(found) / 0.262, rel=0.04)
    features = json.loads((tmp_path / "=one.geojson").read_text())["features"]
    *cells, window = (shapely.geometry.shape(feature["geometry"]) for feature in features)
    assert all(
        c.is_valid and c.contains(shapely.Point(p)) for c, p in zip(cells, found, strict=True)
    )
    assert window.area == pytest.approx(0.2e6 * 16, rel=0.001)
    assert shapely.intersects_xy(window, *found.T).sum() == summary["hotspot"]["count"]
    points = json.loads((tmp_path / "midog/=one.json").read_text())["points"]
    points = [point for point in points if point["name"] == "mitotic figure"]
    assert np.array([p["point"] for p in points])[:, :2] == pytest.approx(found / 4000, abs=1e-5)
    assert Pillow.open(tmp_path / "=one.overview.jpg").width == 1600
    (row,) = csv.DictReader((tmp_path / "summary.csv").read_text().splitlines())
    assert (row["name"], row["count"], row["mitotic_score"]) == ("'=one", str(len(found)), "3")


def test_glass_is_only_probed_and_less_than_a_window_has_no_score(run, slide, monkeypatch):
    asked, region = [], Raster.region
    monkeypatch.setattr(Raster, "region", lambda *a: asked.append(a[1:]) or region(*a))
    result = mitoray.load(run).detect(slide)
    on_glass = [np.diff(corners_um, axis=0) for corners_um, _ in asked if corners_um[0, 0] > 800]
    assert np.max(on_glass) == pytest.approx(PROBE_UM)
    assert (result.hotspot, result.mitotic_score) == (None, None) and result.density_per_mm2


def test_qupath_counts_from_the_bounds_both_in_the_results_and_in_the_roi(run, tissue, tmp_path):
    pixels, roi = tissue[0][:1024, :1024], tmp_path / "tumour.geojson"
    slide = write_leica(tmp_path / "a.scn", pixels, (3000, 800), (9000, 4000))
    roi.write_text(
        geojson(rectangle("Tumor", 0, 0, 1024, 512), rectangle("Ignore*", 0, 0, 512, 999))
    )
    expected = places(mitoray.load(run).detect(pixels, 0.25))
    expected = expected[(expected[:, 0] > 512) & (expected[:, 1] < 512)]
    result = mitoray.detect(run, slide, out=tmp_path, roi=roi).results[slide]
    assert same_places(places(result), expected + np.array([3000, 800]))
    assert result.tissue_mm2 == pytest.approx(0.0164, rel=0.15)
    features = json.loads((tmp_path / "a.geojson").read_text())["features"]
    centres = [shapely.geometry.shape(f["geometry"]).centroid.coords[0] for f in features]
    assert same_places(np.array(centres), expected)
    roi.write_text(geojson(rectangle(None, 5000, 0, 6000, 900)))
    assert "outlines no part" in mitoray.detect(run, slide, out=tmp_path, roi=roi).failures[slide]
    with pytest.raises(MitorayError, match="is one region, for 2 images"):
        mitoray.detect(run, [slide, write_slide(tmp_path / "b.tif", pixels)], out=tmp_path, roi=roi)


def test_a_folder_resumes_and_redoes_only_what_is_unfinished_or_changed(run, tissue, tmp_path):
    folder, out = tmp_path / "slides", tmp_path / "out"
    for index, name in enumerate("abcd"):
        write_slide(folder / f"{name}.tif", tissue[0][: 512 + 64 * index, :512])
    content = (folder / "d.tif").read_bytes()
    (folder / "d.tif").write_bytes(content[: len(content) // 3])
    first = mitoray.detect(run, folder, out=out)
    rows = list(csv.DictReader((out / "summary.csv").read_text().splitlines()))
    assert [bool(row["error"]) for row in rows] == [False, False, False, True]
    written = {name: (out / f"{name}.json").stat().st_mtime_ns for name in "abc"}
    whole = (out / "b.csv").read_text()
    (out / "b.csv").write_text(whole[:20])
    (folder / "d.tif").write_bytes(content)
    shutil.copy(folder / "d.tif", folder / "c.tif")
    second = mitoray.detect(run, folder, out=out)
    assert [n for n in "abc" if (out / f"{n}.json").stat().st_mtime_ns == written[n]] == ["a"]
    assert (out / "b.csv").read_text() == whole and not second.failures
    assert second.results[folder / "a.tif"] == first.results[folder / "a.tif"]
    other = mitoray.detect(run, folder / "a.tif", out=out, mpp=0.3).results[folder / "a.tif"]
    assert other.mpp == 0.3 and "states 0.25" in other.notes[0]
    assert len((out / "summary.csv").read_text().splitlines()) == 5


@pytest.mark.slow
def test_training_and_evaluation_read_regions_of_slides(run, tissue, slide, tmp_path):
    (data := tmp_path / "data").mkdir()
    shutil.copy(slide, data / "a.svs")
    regions = [rectangle("region", x, 1000, x + 512, 1512) for x in (1000, 2024)]
    (data / "a.geojson").write_text(
        geojson(("mitosis", "MultiPoint", (tissue[1] + 1000).tolist()), *regions)
    )
    scores = mitoray.evaluate(run, data, report=tmp_path / "report.html")
    assert (scores.images, scores.tp + scores.fn, len(scores.cases)) == (
        2,
        8,
        1,
    ) and scores.f1 > 0.7
    extra = write_patches(tmp_path / "extra", [0], ["mitosis"])
    settings = QUICK | {"segmenter.steps": 60, "finetune.steps": 0}
    mitoray.train([data, extra], out=tmp_path / "run", set=settings)
    assert mitoray.evaluate(tmp_path / "run", data).seen_in_training == 2
