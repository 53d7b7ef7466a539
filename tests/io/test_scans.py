"""All of a file's scan is read, in its true colours, however it is stored or arrives."""

import io
import itertools

import cv2
import imagecodecs
import numpy as np
import pydicom
import pytest
import tifffile
import zarr
from PIL import Image as Pillow
from pydicom import encaps, uid

import mitoray
from mitoray import MitorayError
from mitoray.api.detection import list_inputs
from mitoray.io.images import Level, Pyramid, Raster, wrap_pixels
from mitoray.io.reading import open_raster, read_image
from tests.helpers import write_leica, write_slide
from tests.synthetic import draw_field

PIXELS = np.random.default_rng(0).integers(60, 256, (70, 90, 3), np.uint8)
SMOOTH = cv2.resize(PIXELS[:6, :6], (1280, 1280), interpolation=cv2.INTER_CUBIC)
SIZE = {"PhysicalSizeX": 0.25, "PhysicalSizeY": 0.25}


def write_ome(path, *images):
    with tifffile.TiffWriter(path, ome=True) as file:
        for name, pixels, size in images:
            file.write(pixels, photometric="rgb", metadata={"Name": name} | size)
    return path


def assert_levels_show(raster, pixels):
    for level in raster.pyramid.levels:
        wanted = cv2.resize(pixels, level.size_px, interpolation=cv2.INTER_AREA)
        assert np.abs(level.read((0, 0, *level.size_px)) - wanted.astype(int)).mean() < 3


def test_every_scene_is_read_and_no_label_or_preview(tmp_path):
    images = ("label", PIXELS[:, ::-1].repeat(2, 0), {}), ("one", PIXELS, SIZE)
    others = ("small", PIXELS[::2, ::2], {}), ("two", PIXELS[:30, :50], SIZE), ("?", PIXELS[:9], {})
    with open_raster(write_ome(tmp_path / "a.ome.tif", *images, *others), None) as raster:
        pixels = raster.cut(raster.bounds_px).pixels
    assert raster.mpp == 0.25 and pixels.shape == (70 + 256 + 30, 90, 3)
    assert (pixels[:70] == PIXELS).all() and (pixels[-30:, :50] == PIXELS[:30, :50]).all()
    assert (pixels[70:-30] == 255).all() and (pixels[-30:, 50:] == 255).all()
    stacked, unread = raster.pyramid.notes
    assert "('two') from y = 326" in stacked and "('?')" in unread
    (tmp_path / "a.csv").write_text("x,y\n5,5")
    with pytest.raises(MitorayError, match="which of the 2 scans"):
        mitoray.inspect(tmp_path)


def test_scans_of_two_resolutions_are_refused_and_further_planes_are_named(tmp_path):
    coarse = "20x", PIXELS[:20], dict.fromkeys(SIZE, 0.5)
    with pytest.raises(MitorayError, match=r"'40x' at 0.25 and '20x' at 0.5"):
        read_image(write_ome(tmp_path / "a.ome.tif", ("40x", PIXELS, SIZE), coarse), None)
    tifffile.imwrite(tmp_path / "b.tif", np.stack([PIXELS] * 5), photometric="rgb")
    with open_raster(tmp_path / "b.tif", 0.25) as raster:
        assert "5 planes" in raster.pyramid.notes[0]


@pytest.mark.parametrize(
    ("order", "channels", "cause"),
    [
        ([2, 1, 0], {"Name": ["Blue", "Green", "Red"]}, None),
        ([1, 2, 0], {"Color": [16711935, 65535, -16776961]}, None),
        ([0, 0, 1, 2], {"Name": ["Alpha", "TL R", "TL G", "TL B"]}, None),
        ([0, 0, 1, 2], {}, "has 4 channels"),
        ([0, 1, 2], {"Name": ["DAPI", "FITC", "Cy5"]}, "fluorescence"),
    ],
)
def test_channels_go_by_their_names_or_colours(tmp_path, order, channels, cause):
    planes, metadata = np.moveaxis(PIXELS, -1, 0)[order], {"axes": "CYX", "Channel": channels}
    tifffile.imwrite(path := tmp_path / "a.ome.tif", planes, photometric=1, metadata=metadata)
    if cause:
        with pytest.raises(MitorayError, match=cause):
            read_image(path, 0.25)
    else:
        assert (read_image(path, 0.25).pixels == PIXELS).all()


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
@pytest.mark.parametrize("encode", [imagecodecs.png_encode, imagecodecs.tiff_encode])
def test_the_bits_in_use_are_found_past_a_hot_pixel(encode, bits):
    deep = PIXELS.astype(np.uint16) << (bits - 8)
    deep[0, 0] = 60_000
    assert (read_image(encode(deep), 0.25).pixels[1:] == PIXELS[1:]).all()


def test_a_region_that_aperio_cut_out_has_its_resolution(tmp_path):
    text = "Aperio Image Library v12\n90x70 RAW|AppMag = 40|MPP = 0,2521"
    tifffile.imwrite(tmp_path / "a.tif", PIXELS, description=text, metadata=None)
    assert read_image(tmp_path / "a.tif", None).mpp == 0.2521


def write_dicom(folder, pixels, tile_px=128):
    """A slide of files without an extension, whose levels are padded to whole tiles."""
    folder.mkdir()
    series = uid.generate_uid()
    for factor in 1, 2, 8:
        level = cv2.resize(pixels, None, fx=1 / factor, fy=1 / factor, interpolation=cv2.INTER_AREA)
        level = np.pad(level, [(0, -side % tile_px) for side in level.shape[:2]] + [(0, 0)])
        starts = (range(0, side, tile_px) for side in level.shape[:2])
        tiles = (level[y : y + tile_px, x : x + tile_px] for y, x in itertools.product(*starts))
        frames = [imagecodecs.jpeg8_encode(tile, 98) for tile in tiles]
        measures, groups, file = pydicom.Dataset(), pydicom.Dataset(), pydicom.Dataset()
        measures.PixelSpacing = [0.00025 * factor] * 2
        groups.PixelMeasuresSequence = [measures]
        kind = ("ORIGINAL", "NONE") if factor == 1 else ("DERIVED", "RESAMPLED")
        file.update({
            "SOPClassUID": uid.VLWholeSlideMicroscopyImageStorage, "SeriesInstanceUID": series,
            "SOPInstanceUID": uid.generate_uid(), "DimensionOrganizationType": "TILED_FULL",
            "ImageType": [kind[0], "PRIMARY", "VOLUME", kind[1]], "NumberOfFrames": len(frames),
            "Rows": tile_px, "Columns": tile_px, "TotalPixelMatrixRows": level.shape[0],
            "TotalPixelMatrixColumns": level.shape[1], "SamplesPerPixel": 3, "BitsStored": 8,
            "PhotometricInterpretation": "YBR_FULL_422", "PlanarConfiguration": 0, "HighBit": 7,
            "BitsAllocated": 8, "PixelRepresentation": 0, "PixelData": encaps.encapsulate(frames),
            "SharedFunctionalGroupsSequence": [groups], "TotalPixelMatrixFocalPlanes": 1,
        })  # fmt: skip
        file.file_meta = pydicom.FileMetaDataset()
        file.file_meta.TransferSyntaxUID = uid.JPEGBaseline8Bit
        file.save_as(folder / f"IM{factor}", enforce_file_format=True)
    return folder


def test_padded_dicom_levels_are_trimmed_and_their_files_are_one_slide(tmp_path):
    (slide,) = list_inputs(write_dicom(tmp_path / "slide", SMOOTH), None)
    with open_raster(slide, None) as raster:
        assert [level.size_px[0] for level in raster.pyramid.levels] == [1280, 640, 160]
        assert_levels_show(raster, SMOOTH)


@pytest.mark.parametrize("name", ["a.svs", "a.tif"])
def test_an_empty_tile_of_a_reduced_level_is_drawn_from_the_level_below(tmp_path, name):
    path = write_slide(tmp_path / name, SMOOTH, downsamples=(2, 4))
    with tifffile.TiffFile(path, mode="r+") as file:
        for page in file.pages[-2:]:
            page.tags["TileByteCounts"].overwrite((*page.databytecounts[:-3], 0, 0, 0))
    with open_raster(path, None) as raster:
        assert len(raster.pyramid.levels) == 3
        assert_levels_show(raster, SMOOTH)


@pytest.mark.parametrize("shown", [0, 1])
def test_tissue_that_the_overview_lacks_is_counted(shown):
    slide = np.full((6400, 6400, 3), 245, np.uint8)
    for corner in 100, 5000:
        slide[corner : corner + 1024, corner : corner + 1024] = draw_field(
            np.random.default_rng(0), 1024, 3
        )[0]
    overview = slide[::16, ::16].copy()
    overview[200 * shown :] = 245
    levels = [*wrap_pixels(slide).levels, Level((400, 400), wrap_pixels(overview).levels[0].read)]
    scanner = mitoray.load("pretrained").extractor.scanner
    scan = scanner.scan(Raster(Pyramid(levels), 0.25))
    upper, lower = np.array_split(scan.thumbnail.tissue, 2)
    assert upper.sum() == pytest.approx(lower.sum(), 0.1)
    assert scan.condition.tissue_mm2 > 0.05


def test_our_decoder_steps_aside_where_openslide_sees_other_colours(tmp_path, monkeypatch):
    path = write_slide(tmp_path / "a.svs", SMOOTH, downsamples=(4,))
    monkeypatch.setattr("mitoray.io.tiff.convert_to_rgb", lambda levels, _: [
        Level(own.size_px, lambda box, own=own: ~own.read(box)) for own in levels
    ])  # fmt: skip
    with open_raster(path, None) as raster:
        assert_levels_show(raster, SMOOTH)


def test_a_slide_is_the_same_from_a_path_bytes_or_a_stream(tmp_path):
    svs = write_slide(tmp_path / "a.svs", SMOOTH, 0.3, (4,), compression=33005)
    for path in svs, write_leica(tmp_path / "a.scn", PIXELS, (400, 200), (900, 700)):
        first = read_image(path, None)
        for source in path.read_bytes(), io.BytesIO(path.read_bytes()), path.rename(tmp_path / "b"):
            other = read_image(source, None)
            assert other.mpp == first.mpp and (other.pixels == first.pixels).all()


def test_python_takes_a_pil_image_and_the_folders_resolution(tmp_path):
    image = Pillow.fromarray(draw_field(np.random.default_rng(0), 256, 2)[0])
    image.save(tmp_path / "a.png")
    (tmp_path / "dataset.yaml").write_text("mpp: 0.3")
    model = mitoray.load("pretrained")
    assert model.detect(tmp_path / "a.png") == model.detect(image, 0.3)
    with pytest.raises(MitorayError, match="cannot be a list"):
        model.detect([image], 0.3)
    (tmp_path / "dataset.yaml").rename(tmp_path / "dataset.yaml.txt")
    with pytest.raises(MitorayError, match=r"Rename it to dataset\.yaml"):
        model.detect(tmp_path / "a.png")


def write_zarr(path, pixels, version):
    group = zarr.open_group(path, mode="w", zarr_format=version)
    levels = []
    for factor in 1, 4:
        level = cv2.resize(pixels, None, fx=1 / factor, fy=1 / factor, interpolation=cv2.INTER_AREA)
        group.create_array(str(factor), data=np.moveaxis(level, -1, 0)[None, ::-1, None])
        scale = {"type": "scale", "scale": [1, 1, 1, 250 * factor, 250 * factor]}
        levels.append({"path": str(factor), "coordinateTransformations": [scale]})
    axes = [{"name": name, "unit": "nanometer"} for name in "tczyx"]
    channels = [{"color": colour} for colour in ("0000FF", "00FF00", "FF0000")]
    ome = {"multiscales": [{"axes": axes, "datasets": levels}], "omero": {"channels": channels}}
    group.attrs.update(ome if version == 2 else {"ome": ome})
    return path


@pytest.mark.parametrize("version", [2, 3])
def test_ome_zarr(tmp_path, version):
    with open_raster(write_zarr(tmp_path / "a.ome.zarr", SMOOTH, version), None) as raster:
        assert (raster.mpp, len(raster.pyramid.levels)) == (0.25, 2)
        assert_levels_show(raster, SMOOTH)


def test_czi_with_two_scenes(tmp_path):
    czi = pytest.importorskip("pylibCZIrw.czi", reason="the extra 'czi' must be compiled")
    with czi.create_czi(str(tmp_path / "a.czi")) as file:
        for scene, corner in enumerate([(-50, 20), (100, 120)]):
            file.write(np.ascontiguousarray(PIXELS[..., ::-1]), corner, scene=scene)
        file.write_metadata(scale_x=0.25e-6, scale_y=0.25e-6)
    image = read_image(tmp_path / "a.czi", None)
    assert image.mpp == 0.25 and (image.pixels[70:100] == 255).all()
    assert (image.pixels[:70, :90] == PIXELS).all() and (image.pixels[100:, 150:] == PIXELS).all()


def test_every_slide_in_a_folder_is_counted_or_named(tmp_path, caplog):
    folder = tmp_path / "slides"
    for name in "one.qptiff", "two", "three.vsi", "_three_/stack1/part.tif":
        write_slide(folder / name, PIXELS, downsamples=())
    write_zarr(folder / "four.ome.zarr", SMOOTH[:128, :128], 3)
    for name in "five.isyntax", "six.czi", "more.tar", "notes.txt":
        (folder / name).write_text("ZISRAWFILE" * name.endswith("czi") + "?")
    batch = mitoray.detect("pretrained", folder, out=tmp_path / "out")
    assert [path.name for path in batch.results] == ["four.ome.zarr", "one.qptiff", "two"]
    errors = {path.stem: error for path, error in batch.failures.items()}
    assert errors.keys() == {"three", "five", "six"}
    assert "QuPath" in errors["three"] and "isyntax2raw" in errors["five"]
    assert "no images: more.tar\n" in caplog.text
