import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image as Pillow
from pydantic import TypeAdapter

import mitoray
from mitoray import MitorayError
from mitoray.data.discovery import read_folders
from mitoray.data.samples import Sample, View
from mitoray.io.images import FolderMpp
from mitoray.io.reading import open_raster, read_image
from tests.helpers import geojson, lay_out, rectangle, write_leica, write_slide

PIXELS = np.random.default_rng(0).integers(60, 256, (70, 90, 3), np.uint8)
PLANES = np.moveaxis(PIXELS, -1, 0)
DEEP = PIXELS.astype(np.uint16)
PER_CM = {"resolution": (40_000, 40_000), "resolutionunit": "CENTIMETER"}
OME = {
    "PhysicalSizeX": 250,
    "PhysicalSizeY": 250,
    "PhysicalSizeXUnit": "nm",
    "PhysicalSizeYUnit": "nm",
}
IMAGEJ = {"imagej": True, "resolution": (4, 4)}
TIFFS = {
    "centimetres": (PIXELS, PER_CM | {"compression": "lzw", "rowsperstrip": 16}),
    "inches": (PIXELS, {"resolution": (101_600, 101_600), "resolutionunit": "INCH"}),
    "tiled": (PIXELS, PER_CM | {"tile": (32, 48), "bigtiff": True}),
    "planar": (PLANES, PER_CM | {"photometric": "rgb", "planarconfig": "separate"}),
    "planar tiles": (PLANES, PER_CM | {"photometric": "rgb", "planarconfig": 2, "tile": (32, 32)}),
    "16 bits": (DEEP * 257, PER_CM | {"byteorder": ">"}),
    "12 bits": (DEEP << 4, PER_CM | {"tile": (32, 32)}),
    "ome": (PIXELS, {"ome": True, "metadata": OME}),
    "ome channels": (
        PLANES,
        {"ome": True, "photometric": "minisblack", "metadata": OME | {"axes": "CYX"}},
    ),
    "imagej": (PIXELS, IMAGEJ | {"metadata": {"unit": "micron"}}),
    "imagej channels": (PLANES, IMAGEJ | {"metadata": {"unit": "\\u00B5m", "axes": "CYX"}}),
}


@pytest.mark.parametrize("kind", TIFFS)
def test_every_kind_of_tiff_gives_its_pixels_and_its_resolution(tmp_path, kind):
    tifffile.imwrite(tmp_path / "A.TIF", TIFFS[kind][0], **TIFFS[kind][1])
    for source in tmp_path / "A.TIF", (tmp_path / "A.TIF").read_bytes():
        with open_raster(source, None) as raster:
            assert raster.mpp == 0.25
            assert (raster.cut((33, 5, 90, 66)).pixels == PIXELS[5:66, 33:]).all()


@pytest.mark.parametrize(
    ("per_inch", "cause"),
    [
        ((72, 72), r"unknown \(its 72 dpi is a print setting"),
        ((101_600, 50_800), r"not square \(0.25 by 0.5"),
        ((6350, 6350), "at 4 µm per pixel it is too coarse"),
    ],
)
@pytest.mark.parametrize("suffix", ["tif", "png"])
def test_a_useless_resolution_is_named_and_the_flag_overrules_it(tmp_path, per_inch, cause, suffix):
    Pillow.fromarray(PIXELS).save(path := tmp_path / f"a.{suffix}", dpi=per_inch)
    with pytest.raises(MitorayError, match=cause):
        read_image(path, None)
    assert read_image(path, 0.3).mpp == 0.3


def test_a_folders_resolution_never_silently_rescales_a_slide(tmp_path):
    slide = write_slide(tmp_path / "a.svs", PIXELS, mpp=0.499, downsamples=())
    assert [read_image(slide, mpp).mpp for mpp in (None, FolderMpp(0.5), 0.25)] == [
        0.499,
        0.5,
        0.25,
    ]
    with pytest.raises(MitorayError, match=r"states 0.499 .* say 0.25.* dataset.yaml"):
        mitoray.inspect(lay_out(tmp_path, {"a.csv": "x,y", "dataset.yaml": "mpp: 0.25"}))


@pytest.mark.parametrize("turn", range(1, 9))
@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_every_orientation_is_read_as_viewers_show_it(tmp_path, turn, suffix):
    exif = Pillow.Exif()
    exif[0x0112] = turn
    Pillow.fromarray(PIXELS).save(
        path := tmp_path / f"a.{suffix}", exif=exif, compression="tiff_lzw"
    )
    flat = PIXELS.swapaxes(0, 1) if turn > 4 else PIXELS
    shown = np.flip(flat, [(), 1, (0, 1), 0][(turn - 1) % 4])
    assert np.array_equal(read_image(path, 0.5).pixels, shown)


@pytest.fixture(scope="module")
def dotted(tmp_path_factory):
    """Dots every 1,000 px, in pyramids whose downsample is 2.7, read in each of the three ways."""
    pixels = np.full((130, 20_011, 3), 250, np.uint8)
    for x in range(500, 20_000, 1000):
        pixels[50:70, x - 10 : x + 10] = 0
    folder = tmp_path_factory.mktemp("dotted")
    kinds = ("a.tif", "jpeg"), ("b.svs", "jpeg"), ("c.svs", "deflate")
    return [write_slide(folder / name, pixels, 0.09, [2.7], how) for name, how in kinds]


@given(st.integers(0, 2), st.integers(0, 19), st.floats(5, 30))
def test_coordinates_do_not_drift_on_a_level_of_any_downsample(dotted, slide, dot, before_um):
    place_um = np.array([500 + 1000 * dot, 60]) * 0.09
    with open_raster(dotted[slide], None) as raster:
        image, origin_um = raster.region(np.array([place_um - before_um, place_um + 9]), 0.25)
    assert image.mpp == pytest.approx(0.243, abs=0.002)
    found_um = (
        origin_um + (np.argwhere(image.pixels[..., 1] < 125).mean(axis=0)[::-1] + 0.5) * image.mpp
    )
    assert found_um == pytest.approx(place_um, abs=0.25)


def test_what_was_not_scanned_is_glass(tmp_path):
    with open_raster(
        write_leica(tmp_path / "a.scn", PIXELS, (400, 200), (900, 700)), None
    ) as raster:
        assert (raster.mpp, raster.bounds_px) == (0.25, (400, 200, 490, 270))
        pixels = raster.cut((390, 200, 490, 270)).pixels
    assert (pixels[:, :10] == 255).all() and (pixels[:, 10:] == PIXELS).all()


def test_a_header_that_would_crash_openslide_is_only_an_error(tmp_path):
    with pytest.raises(MitorayError, match=r"a\.scn: cannot be read"):
        read_image(write_leica(tmp_path / "a.scn", PIXELS, (9, 9), (900, 700), objective=""), None)


def test_a_flat_image_past_pillows_guard_is_read_and_one_past_ours_is_not(tmp_path):
    Pillow.new("P", (14_000, 14_000), (230, 170, 200)).save(tmp_path / "a.png", compress_level=1)
    with open_raster(tmp_path / "a.png", 0.25) as raster:
        assert (raster.cut((13_990, 0, 14_000, 9)).pixels == (230, 170, 200)).all()
    Pillow.fromarray(PIXELS).save(tmp_path / "a.bmp")
    header = bytearray((tmp_path / "a.bmp").read_bytes())
    header[18:26] = (30_000).to_bytes(4, "little") * 2
    with pytest.raises(MitorayError, match=r"500 megapixels.*tiled TIFF"):
        read_image(bytes(header), 0.25)


@given(
    st.sampled_from(list(TIFFS)),
    st.lists(st.tuples(st.integers(4, 260), st.integers(0, 255)), max_size=3),
)
def test_a_mangled_tiff_gives_pixels_or_a_message(tmp_path_factory, kind, changes):
    tifffile.imwrite(
        path := tmp_path_factory.getbasetemp() / "m.tif", TIFFS[kind][0], **TIFFS[kind][1]
    )
    content = bytearray(path.read_bytes())
    for at, value in changes:
        content[at] = value
    try:
        pixels = read_image(bytes(content), 0.25).pixels
    except MitorayError:
        return
    assert (pixels.dtype, pixels.shape[2]) == (np.uint8, 3)


def test_annotated_regions_of_a_slide_are_its_fields(tmp_path):
    write_leica(tmp_path / "a.scn", PIXELS, (400, 200), (900, 700))
    marks = [("mitosis", "Point", place) for place in ([15, 20], [55, 15], [5, 60])]
    (tmp_path / "a.geojson").write_text(geojson(*marks))
    with pytest.raises(MitorayError, match="which part of the slide"):
        mitoray.inspect(tmp_path)
    assert mitoray.inspect(lay_out(tmp_path, {"dataset.yaml": "complete: yes"})).mitoses == 3
    triangle = "ROI", "Polygon", [[[50, 10], [80, 10], [50, 40]]]
    (tmp_path / "a.geojson").write_text(
        geojson(*marks, rectangle("Region*", 10, 10, 40, 30), triangle)
    )
    data = read_folders(tmp_path, None)
    box, half = sorted(data.samples, key=lambda sample: sample.corner_px[0])
    assert (len(data.cases), half.area_mm2) == (1, pytest.approx(450 / 16e6))
    assert (box.positives_um.tolist(), half.positives_um.tolist()) == (
        [[1.25, 2.5]],
        [[1.25, 1.25]],
    )
    assert (View(box).read().pixels == PIXELS[10:30, 10:40]).all()
    stored = TypeAdapter(Sample).validate_json(TypeAdapter(Sample).dump_json(half))
    pixels = View(stored).read().pixels
    assert (pixels[:10, :10] == PIXELS[10:20, 50:60]).all() and (pixels[20:, 20:] == 255).all()
