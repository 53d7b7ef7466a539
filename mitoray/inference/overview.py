"""One picture of a slide's result: a heat map, the hotspot, and the hotspot's mitoses."""

import io

import cv2
import numpy as np
from PIL import Image as Pillow
from PIL import ImageDraw, ImageFont

from mitoray.geometry import as_points
from mitoray.inference.results import Detection, Detections
from mitoray.inference.scanning import Thumbnail
from mitoray.io.images import Raster

WIDTH, GAP, HEAD = 1600, 24, 96
MAP_SIZE = 940, 900
SIDE_PX, SIDE_UM, COLUMNS, ROWS = 112, 28, 5, 6
BLUR_UM = 300
INK, SOFT, MARK = "#231c33", "#6b6580", "#00b36b"


def draw_overview(raster: Raster, thumbnail: Thumbnail, result: Detections, name: str) -> bytes:
    """Draws the overview, and returns it as a JPEG."""
    page = Pillow.new("RGB", (WIDTH, HEAD + MAP_SIZE[1] + 3 * GAP), "white")
    pen = ImageDraw.Draw(page)
    spot = result.hotspot
    facts = f"{result.count} mitoses in {result.tissue_mm2:.1f} sq mm of tissue"
    if spot:
        facts += f"   |   hotspot: {spot.count} in {spot.area_mm2:g} sq mm"
        facts += f"   |   Nottingham mitotic score {result.mitotic_score}"
    _write(pen, (GAP, 16), name[:90], 28, INK)
    _write(pen, (GAP, 56), facts + "   |   for research only", 19, SOFT)
    heat_map, peak = _heat_map(thumbnail, result)
    page.paste(heat_map, (GAP, HEAD))
    legend = f"Yellow to red: up to {peak:.0f} mitoses per sq mm. Green frame: the hotspot."
    warning = " Unlike the training data: see the notes." * result.unfamiliar
    _write(pen, (GAP, HEAD + heat_map.height + 10), legend + warning, 16, SOFT)
    cells = _in_hotspot(result)
    left = MAP_SIZE[0] + 2 * GAP
    shown = cells[: COLUMNS * ROWS]
    title = f"{'In the hotspot' if spot else 'Mitoses'}: the likeliest {len(shown)} of {len(cells)}"
    _write(pen, (left, HEAD), title, 19, INK)
    for index, cell in enumerate(shown):
        row, column = divmod(index, COLUMNS)
        x, y = left + column * (SIDE_PX + 7), HEAD + 36 + row * (SIDE_PX + 32)
        centre_um = np.array([cell.x, cell.y]) * result.mpp
        page.paste(Pillow.fromarray(raster.patch(centre_um, SIDE_PX, SIDE_UM / SIDE_PX)), (x, y))
        _write(pen, (x, y + SIDE_PX + 3), f"{cell.probability:.2f}", 15, SOFT)
    jpeg = io.BytesIO()
    page.save(jpeg, "JPEG", quality=90, subsampling=0)
    return jpeg.getvalue()


def _write(pen: ImageDraw.ImageDraw, at: tuple[int, int], text: str, size: int, ink: str) -> None:
    pen.text(at, text, fill=ink, font=ImageFont.load_default(size))


def _in_hotspot(result: Detections) -> list[Detection]:
    if not (spot := result.hotspot):
        return result.detections
    right, bottom = spot.x + spot.width + 0.2, spot.y + spot.height + 0.2
    return [
        d
        for d in result.detections
        if spot.x - 0.2 <= d.x <= right and spot.y - 0.2 <= d.y <= bottom
    ]


def _heat_map(thumbnail: Thumbnail, result: Detections) -> tuple[Pillow.Image, float]:
    """Draws the heat map. Also returns the density, per mm², that is drawn reddest."""
    scale = float(np.min(np.divide(MAP_SIZE, thumbnail.tissue.shape[::-1])))
    width, height = (
        np.maximum(1, np.multiply(thumbnail.tissue.shape[::-1], scale)).astype(int).tolist()
    )
    method = cv2.INTER_AREA if scale < 1 else cv2.INTER_CUBIC
    picture = cv2.resize(thumbnail.picture, (width, height), interpolation=method)
    pixel_um = float(np.diff(thumbnail.bounds_um, axis=0).max() / max(width, height))

    def place(points_px: object) -> np.ndarray:
        return thumbnail.in_pixels(as_points(points_px) * result.mpp) * scale

    dots = place([(d.x, d.y) for d in result.detections])
    shrink = max(1, int(BLUR_UM / pixel_um / 6))
    bins = -(-height // shrink), -(-width // shrink)
    counts = np.histogram2d(dots[:, 1], dots[:, 0], bins, [(0, height), (0, width)])[0]
    blurred = cv2.GaussianBlur(counts, (0, 0), BLUR_UM / pixel_um / shrink)
    density = cv2.resize(blurred, (width, height)) / (shrink * pixel_um / 1000) ** 2
    peak = max(10.0, float(density.max()))
    heat = (density / peak)[..., None]
    colour = np.array([255, 225, 0]) * (1 - heat) + np.array([215, 20, 20]) * heat
    opacity = 0.7 * np.minimum(1, 1.6 * heat)
    image = Pillow.fromarray((picture * (1 - opacity) + colour * opacity).astype(np.uint8))
    pen = ImageDraw.Draw(image)
    for x, y in dots.tolist():
        pen.ellipse((x - 1.5, y - 1.5, x + 1.5, y + 1.5), fill=INK)
    if spot := result.hotspot:
        corners = place([spot.x, spot.y, spot.x + spot.width, spot.y + spot.height])
        pen.rectangle(corners.ravel().tolist(), outline=MARK, width=4)
    pen.rectangle((0, 0, width - 1, height - 1), outline="#d8d4e2")
    return image, peak
