"""The files that `detect` writes."""

import json
from pathlib import Path

from mitoray.common.files import key_of, write_atomically
from mitoray.common.storage import make_folder
from mitoray.pipeline.results import Detections

SUFFIXES = (".csv", ".geojson", ".json")


def write_detections(result: Detections, source: Path, out: Path) -> None:
    """Writes NAME.csv and NAME.geojson, then NAME.json, which marks them finished."""
    name = _claim_name(source, out)
    summary = out / f"{name}.json"
    summary.unlink(missing_ok=True)
    rows = "".join(f"{d.x},{d.y},{d.probability}\n" for d in result.detections)
    write_atomically(out / f"{name}.csv", "x,y,probability\n" + rows)
    write_atomically(out / f"{name}.geojson", json.dumps(_geojson(result)))
    values = {"image": str(source), **result.model_dump(exclude={"detections"})}
    write_atomically(summary, json.dumps(values, indent=1))


def _claim_name(source: Path, out: Path) -> str:
    """The image's own name, unless another image or a file of the user's has it.

    A hidden file records whose a name is, so the rule holds from one command to the next.
    """
    owner = key_of(str(source.resolve()))
    for name in (source.stem, f"{source.stem}-{owner[:8]}"):
        claim = out / ".mitoray" / f"{name.casefold()}.owner"
        if claim.exists() and claim.read_text() == owner:
            return name
        if not any((out / f"{name}{suffix}").exists() for suffix in SUFFIXES):
            make_folder(claim.parent)
            try:
                with claim.open("xb") as file:
                    file.write(owner.encode())
                return name
            except FileExistsError:
                continue
    return f"{source.stem}-{owner}"


def _geojson(result: Detections) -> dict[str, object]:
    features = [
        {
            "type": "Feature",
            "geometry": {"type": "Point", "coordinates": [detection.x, detection.y]},
            "properties": {
                "objectType": "annotation",
                "classification": {"name": "mitosis", "color": [0, 200, 120]},
                "measurements": {"probability": detection.probability},
            },
        }
        for detection in result.detections
    ]
    return {"type": "FeatureCollection", "features": features}
