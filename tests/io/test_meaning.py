"""What marks mean: their class, their rater and their unit. Each refusal's advice is followed."""

import json
import re

import numpy as np
import pytest
from PIL import Image as Pillow

from mitoray import MitorayError
from mitoray.data.discovery import read_folders
from tests.helpers import geojson, lay_out, rectangle, write_image, write_leica

A, B, C = [300, 400], [520, 460], [1200, 1100]


def mitoses(folder, files, *settings):
    if not (folder / "a.png").exists():
        Pillow.new("RGB", (1600, 1400), "pink").save(folder / "a.png")
    lay_out(folder, files | {"dataset.yaml": "\n".join(["mpp: 0.25", *settings])})
    (sample,) = read_folders(folder, None, decode=False).samples
    return sorted((sample.positives_um * 4).round().tolist())


def rows(header, *ends, scale=1):
    lines = (
        f"{x * scale:g},{y * scale:g}{end}" for (x, y), end in zip((A, B, C), ends, strict=True)
    )
    return {"a.csv": "\n".join([header, *lines])}


def points(*properties):
    document = json.loads(geojson(*((None, "Point", place) for place in (A, B, C))))
    for feature, own in zip(document["features"], properties, strict=True):
        feature["properties"] = own
    return {"a.geojson": json.dumps(document)}


def disc(x, y):
    turn = np.linspace(0, 2 * np.pi, 12, endpoint=False)
    return [np.c_[x + 12 * np.cos(turn), y + 12 * np.sin(turn)].tolist()]


def qupath(*objects):
    return {"a.geojson": geojson(*objects)}


def counters(*places):
    markers = (
        f"<Marker_Type><Type>{kind}</Type><Name>Type {kind}</Name><Marker><MarkerX>{x}</MarkerX>"
        f"<MarkerY>{y}</MarkerY></Marker></Marker_Type>"
        for kind, (x, y) in places
    )
    return {"a.xml": f"<CellCounter_Marker_File>{''.join(markers)}</CellCounter_Marker_File>"}


ALL = ("Mitosis", "MultiPoint", [A, B, C])
PLAIN = {
    "measurements": rows("x,y,id,area,eccentricity", ",1,80,0.3", ",2,95,0.1", ",3,70,0.9"),
    "remarks": rows("x,y,note,scanner", ",clear,XR", ",,XR", ",telophase,XR"),
    "a row of totals": {"a.csv": rows("x,y,id", ",1", ",2", ",3")["a.csv"] + "\n673,653,Mean"},
    "serial names": rows("x,y,name", ",Cell 1", ",Cell 2", ",ROI 3"),
    "a constant": rows("x,y,organ", ",breast", ",breast", ",breast"),
    "other columns beside a label": rows(
        "x,y,label,phase", ",mitosis,1", ",mitosis,2", ",Mitosis,1"
    ),
    "raters who agree": {
        "a.csv": "x,y,rater\n" + "".join(f"{x},{y},Ann\n{x + 20},{y},Bob\n" for x, y in (A, B, C))
    },
    "marked twice": qupath(ALL, ("Mitosis", "Point", [303, 404])),
    "one colour": points(*[{"color": [255, 0, 0], "isLocked": False}] * 3),
    "one counter": counters((2, A), (2, B), (2, C)),
    "merged outlines": qupath(("Mitosis", "MultiPolygon", [disc(*A), disc(*B), disc(*C)])),
    "halves of one": qupath(
        ("Mitosis", "MultiPolygon", [disc(270, 400), disc(330, 400)]),
        ("Mitosis", "MultiPoint", [B, C]),
    ),
    "an outline and a ruler": qupath(
        ALL, rectangle("Tumor", 9, 9, 999, 999), (None, "LineString", [A, B])
    ),
    "an outline without a class": qupath(ALL, rectangle(None, 9, 9, 999, 999)),
}


@pytest.mark.parametrize("name", PLAIN)
def test_an_ordinary_file_lists_its_mitoses(tmp_path, name):
    assert mitoses(tmp_path, PLAIN[name]) == [A, B, C]


UNCLEAR = {
    "numbers": (rows("x,y,category_id", ",1", ",1", ",-1"), ["positive", "negative"], [A, B]),
    "yes and no": (rows("x,y,dividing", ",yes", ",no", ",yes"), ["positive", "negative"], [A, C]),
    "names": (
        points({"name": "MF"}, {"name": "a: b"}, {"name": "MF"}),
        ["positive", "negative"],
        [A, C],
    ),
    "an empty flag": (rows("x,y,is_mitosis", ",", ",", ","), ["negative"], []),
    "cells": (rows("x,y,label", ",cell", ",cell", ",cell"), ["positive"], [A, B, C]),
    "classes as remarks": (
        rows("x,y,note", ",mitosis", ",other", ",mitosis"),
        ["negative"],
        [A, C],
    ),
    "some named": (points({"name": "mitosis"}, {}, {}), ["negative"], [A]),
    "colours": (points(*({"color": [n, 0, 0]} for n in (9, 9, 0))), ["ignore"], [A, B, C]),
    "counters": (counters((1, A), (2, B), (1, C)), ["positive", "negative"], [A, C]),
    "a subclass": (qupath(ALL, ("Mitosis: rejected", "Point", [9, 9])), ["negative"], [A, B, C]),
    "a denial": (qupath(ALL, ("Not: Mitosis", "Point", [9, 9])), ["negative"], [A, B, C]),
    "a veto": (
        rows("x,y,label,accepted", ",mitosis,1", ",mitosis,0", ",mitosis,1"),
        ["ignore"],
        [A, B, C],
    ),
    "a remark": (rows("x,y,comment", ",", ",apoptotic", ","), ["ignore"], [A, B, C]),
    "a low score": (rows("x,y,score", ",0.9", ",0.2", ",0.8"), ["ignore"], [A, B, C]),
    "raters": (rows("x,y,Annotator", ",Ann", ",Bob", ",Bob"), ["rater"], [B, C]),
    "shared work": (rows("x,y,user", ",Ann", ",Bob", ",Bob"), ["ignore"], [A, B, C]),
    "micrometres": (rows("x,y", "", "", "", scale=0.2501), ["unit"], [A, B, C]),
    "imagej": ({"a.csv": " ,Area,X,Y\n1,0,75,100"}, ["unit"], [A]),
    "fractions": ({"a.csv": "x,y\n0.25,0.5"}, ["unit"], [[400, 700]]),
    "boxes": ({"a.csv": "x,y,width,height\n290,380,20,40"}, ["anchor"], [A]),
}


@pytest.mark.parametrize("name", UNCLEAR)
def test_what_is_unclear_is_refused_with_advice_that_works(tmp_path, name):
    files, keys, expected = UNCLEAR[name]
    settings = []
    for key in keys:
        with pytest.raises(MitorayError, match=r"a\.(csv|xml|geojson)") as caught:
            mitoses(tmp_path, files, *settings)
        settings.append(re.search(rf"[`']({key}: .+?)(`|' )", str(caught.value))[1])
    assert mitoses(tmp_path, files, *settings) == expected


def test_a_folder_that_lists_its_own_word_still_holds_mitoses(tmp_path):
    mitoses(tmp_path, rows("x,y,label", ",MF", ",MF", ",MF"), 'positive: ["MF", "mitosis"]')
    assert read_folders(tmp_path, None).positive == ("mitosis",)


def test_a_derived_class_can_be_listed_without_quotes(tmp_path):
    files = qupath(("Tumor: MF", "Point", A), ("no", "Point", B))
    assert mitoses(tmp_path, files, "positive:\n  - Tumor: MF", "negative: no") == [A]


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (qupath(ALL, ("Negative", "Point", [302, 401])), "both as a mitosis and as none"),
        (qupath(("Mitosis", "LineString", [A, B])), "line or arrow"),
        (qupath((None, "LineString", [A, B])), "line or arrow"),
        (qupath(ALL, ("ROI", "Point", [9, 9])), "'ROI' is unknown"),
        (
            rows("x,y,a,b", ",mitosis,mitosis", ",mitosis,negative", ",mitosis,mitosis"),
            "'negative'",
        ),
        (
            {
                "a.xml": '<Annotations MicronsPerPixel="1"><Annotation><Regions>'
                '<Region Type="5"><Vertices><Vertex X="1" Y="1"/></Vertices></Region>'
                "</Regions></Annotation></Annotations>"
            },
            "drawn at 1",
        ),
    ],
)
def test_a_file_that_contradicts_itself_is_refused(tmp_path, files, cause):
    with pytest.raises(MitorayError, match=cause):
        mitoses(tmp_path, files)


def test_a_masks_values_may_be_classes(tmp_path):
    mask = np.zeros((1400, 1600), np.uint8)
    for (x, y), value in (A, 1), (B, 2), (C, 1):
        mask[y - 9 : y + 9, x - 9 : x + 9] = value
    Pillow.fromarray(mask).save(tmp_path / "a_mask.png")
    with pytest.raises(MitorayError, match="found: '1', '2'"):
        mitoses(tmp_path, {})
    assert mitoses(tmp_path, {}, "positive: 1", "negative: 2") == [A, C]


def test_a_tumour_outline_can_be_a_slides_annotated_region(tmp_path):
    pixels = np.asarray(Pillow.open(write_image(tmp_path / ".a.png", (900, 700))))
    write_leica(tmp_path / "a.scn", pixels, (400, 200), (1500, 1000))
    lay_out(tmp_path, qupath(rectangle("Tumor", 0, 0, 800, 600), ("Mitosis", "Point", A)))
    with pytest.raises(MitorayError, match="which part") as caught:
        read_folders(tmp_path, 0.25)
    (tmp_path / "dataset.yaml").write_text(str(caught.value).split("`")[1])
    (sample,) = read_folders(tmp_path, 0.25).samples
    assert (sample.size_px, (sample.positives_um * 4).tolist()) == ((800, 600), [A])
