"""One slide's report, which prints on one page."""

from datetime import date

import numpy as np
import shapely

from mitoray import __version__
from mitoray.evaluation.pages import encode_jpeg, render_page
from mitoray.geometry import as_points
from mitoray.inference.grading import list_limits
from mitoray.inference.overview import draw_map
from mitoray.inference.review import Review
from mitoray.io.images import Raster

MOST_PICTURES = 24
SIDE_PX, SIDE_UM = 128, 32


def render_case_report(name: str, review: Review, raster: Raster) -> str:
    tally, result = review.tally(), review.result
    accepted = [own for own in tally.decisions if own.verdict != "rejected"]
    marks = [(own.x, own.y, str(own.verdict)) for own in accepted]
    marks += [(cell.x, cell.y, "undecided") for cell in review.list_open()]
    tumour = review.log.join_areas("tumour")
    marks = [own for own in marks if tumour.is_empty or shapely.intersects_xy(tumour, *own[:2])]
    rings = [ring for area in tally.areas if area.kind == "tumour" for ring in area.outlines]
    points_px = as_points([own[:2] for own in marks])
    chart, peak = draw_map(review.basis.thumbnail, result.mpp, points_px, tally.hotspot, rings)
    if spot := tally.hotspot:
        box = shapely.box(spot.x, spot.y, spot.x + spot.width, spot.y + spot.height)
        marks = [own for own in marks if shapely.intersects_xy(box, *own[:2])]

    def cut(x: float, y: float) -> str:
        return encode_jpeg(raster.view(np.array([x, y]) * result.mpp, SIDE_PX, SIDE_UM / SIDE_PX))

    return render_page(
        "case.html",
        title=name,
        tally=tally,
        result=result,
        chart=encode_jpeg(np.asarray(chart)),
        peak=peak,
        pictures=[(cut(x, y), verdict) for x, y, verdict in marks[:MOST_PICTURES]],
        shown_of=len(marks),
        side_um=SIDE_UM,
        has_tumour=bool(rings),
        reviewers=sorted({own.reviewer for own in review.log.list_standing()}),
        limits=list_limits(review.basis.window_mm2),
        window_mm2=review.basis.window_mm2,
        today=date.today(),
        version=__version__,
    )
