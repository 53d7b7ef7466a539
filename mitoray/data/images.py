"""Images of known resolution."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from PIL import ExifTags, ImageOps
from PIL import Image as Pillow

from mitoray.common.errors import MitorayError, TooLargeError, UsageError
from mitoray.common.storage import as_path, is_remote, remote_files

IMAGE_SUFFIXES = {".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff"}
SLIDE_SUFFIXES = {".svs", ".ndpi", ".mrxs", ".scn", ".dcm", ".vms", ".bif", ".czi"}
MAX_PIXELS = 150_000_000
MAX_AREA_MM2 = 40
MAX_PATCH_UM = 140
FINEST_MPP, COARSEST_MPP = 0.05, 1.1

# Pillow warns from 89 megapixels; the limits above decide.
warnings.filterwarnings("ignore", category=Pillow.DecompressionBombWarning)

ImageSource = str | Path | bytes | np.ndarray


@dataclass(frozen=True)
class Image:
    """RGB pixels, uint8 of shape (height, width, 3), at `mpp` micrometres per pixel."""

    pixels: np.ndarray
    mpp: float

    @property
    def size_um(self) -> np.ndarray:
        return np.array(self.pixels.shape[1::-1]) * self.mpp

    def at(self, mpp: float) -> "Image":
        """Resampled by exactly the ratio of the resolutions, so that no coordinate drifts."""
        scale = self.mpp / mpp
        if scale == 1:
            return self
        if min(self.pixels.shape[:2]) * scale < 1:
            return Image(self.pixels[:1, :1], mpp)
        pixels = cv2.resize(self.pixels, None, fx=scale, fy=scale, interpolation=_filter(scale))
        return Image(pixels, mpp)

    def patches(self, centres_um: np.ndarray, side_px: int, mpp: float) -> np.ndarray:
        """Squares around the centres, shape (n, side, side, 3), mirrored past the image's edge."""
        native_px = max(1, round(side_px * mpp / self.mpp))
        corners = np.rint(centres_um / self.mpp - native_px / 2).astype(int)
        method = _filter(side_px / native_px)
        patches = np.empty((len(corners), side_px, side_px, 3), np.uint8)
        for patch, (x, y) in zip(patches, corners, strict=True):
            rows = _mirrored(y, native_px, self.pixels.shape[0])
            columns = _mirrored(x, native_px, self.pixels.shape[1])
            window = self.pixels[rows][:, columns]
            patch[:] = cv2.resize(window, (side_px, side_px), interpolation=method)
        return patches


def _filter(scale: float) -> int:
    return cv2.INTER_AREA if scale < 0.75 else cv2.INTER_CUBIC


def _mirrored(start: int, count: int, length: int) -> slice | np.ndarray:
    if start >= 0 and start + count <= length:
        return slice(start, start + count)
    folded = np.arange(start, start + count) % (2 * length)
    return np.minimum(folded, 2 * length - 1 - folded)


def check_mpp(mpp: float | None, name: object) -> float:
    if mpp is None:
        raise UsageError(
            f"{name}: the resolution is unknown. Give micrometres per pixel as mpp (--mpp 0.25),"
            " or write 'mpp: 0.25' in the folder's dataset.yaml."
        )
    if not FINEST_MPP <= mpp <= COARSEST_MPP:
        raise UsageError(
            f"{name}: {mpp:g} µm per pixel is outside {FINEST_MPP} to {COARSEST_MPP}, where mitoses"
            " can be seen. Give micrometres per pixel: about 0.25 at 40x and 0.5 at 20x."
        )
    return mpp


def check_patch_size(size_um: np.ndarray, name: object) -> None:
    if size_um.max() > MAX_PATCH_UM:
        raise MitorayError(
            f"{name}: at {size_um.max():.0f} µm it is a field, not a patch around one cell (at most"
            f" {MAX_PATCH_UM} µm). Check the resolution, or treat it as a field."
        )


def find_files(folder: Path) -> list[Path]:
    """Every file below `folder` in a stable order, through links, without hidden ones."""
    if is_remote(folder):
        below = ((path, path.parts[len(folder.parts) :]) for path in remote_files(folder))
        return sorted(path for path, parts in below if not any(map(_is_hidden, parts)))
    files: list[Path] = []
    seen, pending = set(), [folder]
    while pending:
        here = pending.pop()
        if here.resolve() in seen:
            continue
        seen.add(here.resolve())
        for path in here.iterdir():
            if not _is_hidden(path.name):
                (pending if path.is_dir() else files).append(path)
    return sorted(files)


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def is_image(path: Path) -> bool:
    """Slides count too, so that they are refused by name and not passed over."""
    return path.suffix.lower() in IMAGE_SUFFIXES | SLIDE_SUFFIXES


def read_image(source: ImageSource, mpp: float | None, name: object = None) -> Image:
    """Reads a file, its bytes or an RGB array. An EXIF rotation is applied, as viewers do."""
    name = name or ("the image" if isinstance(source, bytes | np.ndarray) else source)
    mpp = check_mpp(mpp, name)
    if isinstance(source, np.ndarray):
        if source.dtype != np.uint8 or source.shape[2:] != (3,) or not source.size:
            raise UsageError(f"{name}: pass RGB pixels as uint8 of shape (height, width, 3).")
        _check_size(source.shape[1], source.shape[0], mpp, name)
        return Image(np.ascontiguousarray(source), mpp)
    with _opened(source, name) as file:
        _check_size(*file.size, mpp, name)
        if Pillow.getmodebase(file.mode) == "L" and file.mode != "P":
            raise MitorayError(f"{name}: is greyscale. Export the H&E image in colour.")
        ImageOps.exif_transpose(file, in_place=True)
        if file.has_transparency_data:
            glass = Pillow.new("RGBA", file.size, "white")
            file = Pillow.alpha_composite(glass, file.convert("RGBA"))
        pixels = np.asarray(file if file.mode == "RGB" else file.convert("RGB"))
    if pixels.max() <= 16:
        raise MitorayError(
            f"{name}: is all but black, as 12-bit data in a 16-bit file is. Export it as 8-bit RGB."
        )
    return Image(pixels, mpp)


def is_rotated(path: Path) -> bool:
    with _opened(path, path) as file:
        return file.getexif().get(ExifTags.Base.Orientation, 1) in range(2, 9)


@contextmanager
def _opened(source: str | Path | bytes, name: object) -> Iterator[Pillow.Image]:
    file = source if isinstance(source, bytes) else as_path(source)
    if not isinstance(file, bytes) and file.suffix.lower() in SLIDE_SUFFIXES:
        raise MitorayError(f"{name}: whole slides cannot be read. Export regions as PNG or TIFF.")
    try:
        with (
            io.BytesIO(file) if isinstance(file, bytes) else file.open("rb") as stream,
            Pillow.open(stream, formats=("JPEG", "PNG", "TIFF", "BMP")) as image,
        ):
            yield image
    except Pillow.DecompressionBombError:
        raise _too_large(name) from None
    except FileNotFoundError:
        raise MitorayError(f"{name}: no such file. Check the path.") from None
    except (OSError, ValueError, SyntaxError) as error:
        unknown = isinstance(error, Pillow.UnidentifiedImageError)
        cause = "not a PNG, JPEG, BMP or TIFF" if unknown else error
        raise MitorayError(
            f"{name}: cannot be read as an image ({cause}). Export it again, or remove it."
        ) from None


def _check_size(width_px: int, height_px: int, mpp: float, name: object) -> None:
    count = width_px * height_px
    if count > MAX_PIXELS or count * mpp**2 / 1e6 > MAX_AREA_MM2:
        raise _too_large(name)


def _too_large(name: object) -> TooLargeError:
    return TooLargeError(
        f"{name}: is larger than {MAX_PIXELS // 10**6} megapixels or {MAX_AREA_MM2} mm²."
        " Cut it into smaller images."
    )
