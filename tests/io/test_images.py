import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image as Pillow

import mitoray
from mitoray import MitorayError
from mitoray.data.discovery import read_folders
from mitoray.data.samples import View
from mitoray.data.transforms import draw_affine, orient, restain, warp
from mitoray.io.images import Image
from mitoray.io.reading import read_image


def dotted(x, y, size=(200, 160)):
    pixels = np.zeros((size[1], size[0], 3), np.uint8)
    pixels[y - 4 : y + 4, x - 4 : x + 4] = 255
    return pixels


def centre_of_mass(pixels):
    mass = pixels[..., 0].astype(float)
    rows, columns = np.indices(mass.shape) + 0.5
    return np.array([(columns * mass).sum(), (rows * mass).sum()]) / mass.sum()


@given(st.integers(60, 140), st.integers(60, 100), st.floats(0.15, 0.6))
def test_a_point_keeps_its_place_in_micrometres(x, y, mpp):
    image, place_um = Image(dotted(x, y), mpp), np.array([x, y]) * mpp
    assert centre_of_mass(image.at(0.5).pixels) * 0.5 == pytest.approx(place_um, abs=0.2)
    patch = image.patches(place_um[None], 64, 0.25)[0]
    assert centre_of_mass(patch) == pytest.approx([32, 32], abs=1.5)


@given(st.integers(0, 1000))
def test_a_warped_crop_shows_what_its_matrix_says(seed):
    turn, centre = draw_affine(np.random.default_rng(seed), 1.2, 1.2), np.array([92.0, 85.0])
    seen = centre_of_mass(warp(dotted(100, 80), centre, turn, 64)) - 32
    assert centre + turn @ seen == pytest.approx([100, 80], abs=0.2)


@pytest.mark.parametrize("copy", range(4))
def test_a_view_maps_points_back_to_its_sample(tmp_path, copy):
    Pillow.fromarray(255 - dotted(150, 40)).save(tmp_path / "a.png")
    (tmp_path / "a.csv").write_text("x,y")
    view = View(read_folders(tmp_path, 0.5).samples[0], copy)
    image = view.read()
    place_um = centre_of_mass(image.pixels < 100) * image.mpp
    assert view.to_sample(place_um[None])[0] == pytest.approx([75, 20])


def test_the_eight_orientations_differ_and_no_jitter_changes_nothing():
    rng = np.random.default_rng(0)
    pixels = rng.integers(0, 256, (6, 6, 3), np.uint8)
    assert len({orient(pixels, way).tobytes() for way in range(8)}) == 8
    assert (restain(pixels, rng, strength=0) == pixels).all()
    assert (restain(pixels, rng) != pixels).any()


@pytest.mark.parametrize(("mode", "suffix"), [("P", "png"), ("CMYK", "tif"), ("RGBA", "png")])
def test_other_colour_modes_give_rgb(tmp_path, mode, suffix):
    Pillow.new("RGB", (9, 7), (204, 102, 153)).convert(mode).save(tmp_path / f"a.{suffix}")
    assert (read_image(tmp_path / f"a.{suffix}", 0.5).pixels == (204, 102, 153)).all()


def test_transparency_is_glass(tmp_path):
    Pillow.new("RGBA", (9, 7), (0, 0, 0, 0)).save(tmp_path / "a.png")
    assert (read_image(tmp_path / "a.png", 0.5).pixels == 255).all()


def test_a_rotated_image_is_read_as_shown_but_not_trained_on(tmp_path):
    exif = Pillow.Exif()
    exif[0x0112] = 6
    Pillow.new("RGB", (40, 20), "pink").save(tmp_path / "a.jpg", exif=exif)
    assert read_image(tmp_path / "a.jpg", 0.5).pixels.shape == (40, 20, 3)
    (tmp_path / "a.csv").write_text("x,y\n5,5")
    with pytest.raises(MitorayError, match="EXIF rotation"):
        mitoray.inspect(tmp_path, mpp=0.5)


@pytest.mark.parametrize(
    ("mode", "size", "cause"),
    [("L", 9, "greyscale"), ("I;16", 9, "greyscale"), ("RGB", 9, "black"), ("P", 6400, "larger")],
)
def test_an_image_that_would_give_a_wrong_count_is_refused(tmp_path, mode, size, cause):
    Pillow.new(mode, (size, size)).save(tmp_path / "a.png")
    with pytest.raises(MitorayError, match=cause):
        read_image(tmp_path / "a.png", 1.0)


def test_a_truncated_file_is_refused(field):
    with pytest.raises(MitorayError, match="cannot be read"):
        read_image(field.read_bytes()[:5000], 0.25)
