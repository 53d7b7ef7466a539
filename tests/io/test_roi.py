import json

import numpy as np
import pytest

from mitoray import MitorayError
from mitoray.io.images import Image, Raster
from mitoray.io.roi import read_roi
from tests.helpers import geojson, rectangle

RASTER = Raster.of(Image(np.zeros((1000, 1000, 3), np.uint8), 1.0))
TUMOUR, LOWER = rectangle("Tumor", 0, 0, 1000, 800), (0, 500, 1000, 800)


def area(folder, text, classes=(), name="roi.geojson"):
    (folder / name).write_text(text)
    return read_roi(folder / name, RASTER, classes).area / 1000


def asap(*shapes):
    items = (
        f'<Annotation Type="Polygon" PartOfGroup="{label}">'
        + "".join(f'<Coordinate X="{x}" Y="{y}"/>' for x, y in ring)
        + "</Annotation>"
        for label, _, (ring,) in shapes
    )
    return f"<ASAP_Annotations>{''.join(items)}</ASAP_Annotations>"


@pytest.mark.parametrize("other", ["Necrosis", "Stroma", None])
def test_a_mixture_of_classes_is_refused_until_one_is_named(tmp_path, other):
    text = geojson(TUMOUR, rectangle(other, *LOWER))
    with pytest.raises(MitorayError, match=f"'Tumor', '{other or 'unclassified'}'.*--roi-class"):
        area(tmp_path, text)
    assert area(tmp_path, text, ["tumor"]) == 500
    assert area(tmp_path, text, ["Tumor", other or "unclassified"]) == 800


def test_the_inner_outline_decides(tmp_path):
    shapes = rectangle("Tissue", 0, 0, 1000, 1000), TUMOUR, rectangle("Necrosis", *LOWER)
    island = rectangle("Tumor", 0, 600, 1000, 700)
    assert area(tmp_path, geojson(island, *shapes), ["Tumor"]) == 600


def test_necrosis_alone_or_a_class_that_is_absent_is_refused(tmp_path):
    with pytest.raises(MitorayError, match="'Necrosis'"):
        area(tmp_path, geojson(rectangle("Necrosis", *LOWER)))
    with pytest.raises(MitorayError, match="no outline of the class 'DCIS', only of 'Tumor'"):
        area(tmp_path, geojson(TUMOUR), ["DCIS"])


def test_lines_cells_and_nested_cut_outs(tmp_path):
    cell, ruler = rectangle("Mitosis", 5, 900, 15, 910), ("Tumor", "LineString", [[0, 0], [9, 999]])
    document = json.loads(geojson(TUMOUR, cell, ruler))
    inner = json.loads(geojson(rectangle("Ignore*", *LOWER)))["features"]
    document["features"][0]["properties"]["childObjects"] = inner
    assert area(tmp_path, json.dumps(document)) == 500


@pytest.mark.parametrize(("tumour", "hole"), [("_0", "_2"), ("metastases", "normal")])
def test_camelyons_cut_outs(tmp_path, tumour, hole):
    text = asap((tumour, *TUMOUR[1:]), rectangle(hole, *LOWER))
    assert area(tmp_path, text, name="roi.xml") == 500


def test_imagescopes_negative_pen(tmp_path):
    regions = (
        f'<Region Type="0" NegativeROA="{negative}"><Vertices>'
        + "".join(f'<Vertex X="{x}" Y="{y}"/>' for x, y in ring)
        + "</Vertices></Region>"
        for negative, (*_, (ring,)) in enumerate([TUMOUR, rectangle(None, *LOWER)])
    )
    layer = f'<Annotation Name="Tumor"><Regions>{"".join(regions)}</Regions></Annotation>'
    assert area(tmp_path, f"<Annotations>{layer}</Annotations>", name="roi.xml") == 500
