"""The region of interest that `detect` keeps to."""

from pathlib import Path
from typing import Any

import shapely

from mitoray.common.errors import MitorayError
from mitoray.data.annotations import read_json
from mitoray.data.formats.geojson import read_geojson
from mitoray.data.formats.xml import read_xml
from mitoray.data.labels import plain
from mitoray.data.rasters import Raster
from mitoray.data.regions import polygons_of

ROI_SUFFIXES = (".geojson", ".json", ".xml")
LEFT_OUT = ("ignore", "exclude", "excluded", "exclusion")


def read_roi(path: Path, raster: Raster) -> Any:
    """The file's areas, less those classed as left out, as one shape in micrometres."""
    if not path.is_file():
        raise MitorayError(f"{path}: no such file. Check the path of the region.")
    read = read_xml(path) if path.suffix.lower() == ".xml" else read_geojson(read_json(path), path)
    marks = read.in_pixels(raster.size_px, raster.bounds_px[:2]).marks
    wanted, unwanted = (
        shapely.union_all([m.shape for m in marks if (plain(m.label or "") in LEFT_OUT) == out])
        for out in (False, True)
    )
    whole = shapely.box(*raster.bounds_px)
    if wanted.area == 0 and unwanted.area > 0:
        wanted = whole
    parts = polygons_of(shapely.difference(wanted & whole, unwanted))
    if not parts:
        raise MitorayError(
            f"{path}: outlines no part of the image ({raster.size_px[0]} x {raster.size_px[1]} px)."
            " Draw a polygon or a rectangle on that image, in QuPath or ASAP."
        )
    return shapely.transform(shapely.multipolygons(parts), lambda points: points * raster.mpp)
