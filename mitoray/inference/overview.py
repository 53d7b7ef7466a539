"""One picture of a slide's result: a map, its notes, and the hotspot's sure and doubtful cells."""

import io
import textwrap
from collections.abc import Sequence

import cv2
import numpy as np
from PIL import Image as Pillow
from PIL import ImageDraw, ImageFont

from mitoray.geometry import as_points
from mitoray.inference.counting import rank_doubtful
from mitoray.inference.results import Detections, Hotspot, Point, Ring
from mitoray.inference.scanning import Thumbnail
from mitoray.io.images import Raster

WIDTH, GAP, HEAD, LINE = 1600, 24, 96, 24
MAP_SIZE = 940, 900
SIDE_PX, SIDE_UM, COLUMNS, ROWS = 112, 28, 5, 3
SHELF_PX = 36 + ROWS * (SIDE_PX + 26)
BLUR_UM = 300
HEAT_LEVELS = {0.25: (250, 205, 0), 0.5: (245, 130, 0), 0.75: (215, 20, 20)}
"""Contours, at these shares of the highest density. Filled colours would hide the tissue."""

INK, SOFT, MARK, WARNING = "#231c33", "#6b6580", "#00b36b", "#a33400"
TUMOUR = "#1f6feb"


def draw_overview(
    raster: Raster | None,
    thumbnail: Thumbnail,
    result: Detections,
    rejected: Sequence[Point],
    name: str,
) -> bytes:
    """Draws the overview as a JPEG. Without the image's `raster`, it shows no cells."""
    notes = [line for note in result.notes for line in textwrap.wrap(note, 170)]
    top = HEAD + LINE * len(notes)
    page = Pillow.new("RGB", (WIDTH, top + MAP_SIZE[1] + 3 * GAP), "white")
    pen = ImageDraw.Draw(page)
    _write(pen, (GAP, 16), name[:90], 28, INK)
    _write(pen, (GAP, 56), "   |   ".join(_list_facts(result)), 19, SOFT)
    for index, line in enumerate(notes):
        _write(pen, (GAP, HEAD - 8 + LINE * index), line, 17, WARNING)
    points_px = as_points([(cell.x, cell.y) for cell in result.detections])
    chart, peak = draw_map(thumbnail, result.mpp, points_px, result.hotspot)
    page.paste(chart, (GAP, top))
    legend = f"Yellow to red: up to {peak:.0f} mitoses per mm². Green: the hotspot."
    _write(pen, (GAP, top + chart.height + 10), legend + " Hatched: left out.", 16, SOFT)
    if raster:
        for index, (title, cells) in enumerate(_choose_cells(result, rejected).items()):
            corner = MAP_SIZE[0] + 2 * GAP, top + index * SHELF_PX
            _draw_shelf(page, corner, title, cells, raster, result)
    jpeg = io.BytesIO()
    page.save(jpeg, "JPEG", quality=90, subsampling=0)
    return jpeg.getvalue()


def _list_facts(result: Detections) -> list[str]:
    facts = [f"{result.count} mitoses in {result.tissue_mm2:.1f} mm² of tissue"]
    if spot := result.hotspot:
        facts.append(f"hotspot: {spot.count} in {spot.area_mm2:g} mm²")
    score = (
        f"Nottingham mitotic score {result.mitotic_score}" if result.mitotic_score else "no score"
    )
    if result.score_range and len(set(result.score_range)) > 1:
        score += " ({} to {})".format(*result.score_range)
    return [*facts, score, "reviewed" if result.reviewed else "not reviewed", "for research only"]


def _write(pen: ImageDraw.ImageDraw, at: tuple[int, int], text: str, size: int, ink: str) -> None:
    text = text.replace("mm²", "sq mm").replace("µm", "microns")  # Pillow's own font lacks both
    pen.text(at, text, fill=ink, font=ImageFont.load_default(size))


def _choose_cells(result: Detections, rejected: Sequence[Point]) -> dict[str, Sequence[Point]]:
    """Returns the hotspot's surest cells and its most doubtful, each under a title."""
    cells, where = [*result.detections, *rejected], ""
    if spot := result.hotspot:
        right, bottom = spot.x + spot.width, spot.y + spot.height
        cells = [cell for cell in cells if spot.x <= cell.x <= right and spot.y <= cell.y <= bottom]
        where = " in the hotspot"
    ranked = rank_doubtful(np.array([cell.probability for cell in cells]), result.threshold)
    doubtful = [cells[index] for index in ranked[: COLUMNS * ROWS]]
    doubtful.sort(key=lambda cell: -cell.probability)
    counted = [cell for cell in cells if cell.probability >= result.threshold]
    sure = [cell for cell in counted if cell not in doubtful][: COLUMNS * ROWS]
    shelves: dict[str, Sequence[Point]] = {f"The surest of {len(counted)}{where}": sure}
    return shelves | ({f"The most doubtful{where}": doubtful} if doubtful else {})


def _draw_shelf(
    page: Pillow.Image,
    corner: tuple[int, int],
    title: str,
    cells: Sequence[Point],
    raster: Raster,
    result: Detections,
) -> None:
    pen = ImageDraw.Draw(page)
    _write(pen, corner, title, 19, INK)
    for index, cell in enumerate(cells):
        row, column = divmod(index, COLUMNS)
        x, y = corner[0] + column * (SIDE_PX + 7), corner[1] + 30 + row * (SIDE_PX + 26)
        centre_um = np.array([cell.x, cell.y]) * result.mpp
        page.paste(Pillow.fromarray(raster.view(centre_um, SIDE_PX, SIDE_UM / SIDE_PX)), (x, y))
        verdict = "" if cell.probability >= result.threshold else " not counted"
        caption = "" if result.reviewed else f"{cell.probability:.2f}{verdict}"
        _write(pen, (x, y + SIDE_PX + 2), caption, 14, SOFT)


def draw_map(
    thumbnail: Thumbnail,
    mpp: float,
    marks_px: np.ndarray,
    hotspot: Hotspot | None,
    tumour: Sequence[Ring] = (),
) -> tuple[Pillow.Image, float]:
    """Draws the tissue with its marks. Also returns the density, per mm², that tops the scale."""
    scale = float(np.min(np.divide(MAP_SIZE, thumbnail.tissue.shape[::-1])))
    width, height = (
        np.maximum(1, scale * np.array(thumbnail.tissue.shape[::-1])).astype(int).tolist()
    )
    method = cv2.INTER_AREA if scale < 1 else cv2.INTER_CUBIC
    picture = cv2.resize(thumbnail.picture, (width, height), interpolation=method)
    faults = cv2.resize(thumbnail.faults, (width, height), interpolation=cv2.INTER_NEAREST)
    stripes = np.add.outer(np.arange(height), np.arange(width)) % 8 < 2
    picture[(faults > 0) & stripes] = 70

    def place(points_px: object) -> np.ndarray:
        return thumbnail.in_pixels(as_points(points_px) * mpp) * scale

    dots = place(marks_px)
    density = _estimate_density(dots, (height, width), float(thumbnail.pixel_um.max()) / scale)
    peak = max(10.0, float(density.max()))
    for share, colour in HEAT_LEVELS.items():
        is_above = np.uint8(density > share * peak)
        contours = cv2.findContours(is_above, cv2.RETR_LIST, cv2.CHAIN_APPROX_NONE)[0]
        cv2.drawContours(picture, contours, -1, colour, 2, cv2.LINE_AA)
    image = Pillow.fromarray(picture)
    pen = ImageDraw.Draw(image)
    for x, y in dots.tolist():
        pen.ellipse((x - 1.5, y - 1.5, x + 1.5, y + 1.5), fill=INK)
    for outlines, ink in (tumour, TUMOUR), (hotspot.outlines if hotspot else [], MARK):
        for outline in outlines:
            pen.line(place([*outline, outline[0]]).ravel().tolist(), ink, 4, "curve")
    pen.rectangle((0, 0, width - 1, height - 1), outline="#d8d4e2")
    return image, peak


def _estimate_density(dots: np.ndarray, shape: tuple[int, int], pixel_um: float) -> np.ndarray:
    """Returns the dots per mm² around each pixel."""
    height, width = shape
    shrink = max(1, int(BLUR_UM / pixel_um / 6))
    bins = -(-height // shrink), -(-width // shrink)
    counts = np.histogram2d(dots[:, 1], dots[:, 0], bins, [(0, height), (0, width)])[0]
    blurred = cv2.GaussianBlur(counts, (0, 0), BLUR_UM / pixel_um / shrink)
    return np.asarray(cv2.resize(blurred, (width, height)) / (shrink * pixel_um / 1000) ** 2)
