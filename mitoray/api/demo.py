"""`demo`: the whole flow on a piece of real tissue that ships with the package."""

import sys
import webbrowser
from dataclasses import replace
from pathlib import Path

import httpx

from mitoray.api.detection import detect
from mitoray.api.evaluation import evaluate
from mitoray.api.inspection import draw_marks
from mitoray.api.runs import train
from mitoray.api.serving import client_headers, service
from mitoray.data.discovery import read_folders
from mitoray.data.samples import LabelledCell, Sample
from mitoray.errors import MitorayError, UsageError
from mitoray.inference.bundle import PRETRAINED
from mitoray.inference.results import Detections
from mitoray.io.file_kinds import OVERVIEW_SUFFIX
from mitoray.storage import is_remote, write_atomically
from mitoray.training.history import Status
from mitoray.training.run import DEMO_RESULTS, Run

TISSUE = Path(__file__).parents[1] / "demo_tissue"
CREDIT = "The tissue is from one breast cancer of MIDOG++ (Aubreville et al. 2023, CC0)."
SETTINGS = {"search.trials": 8, "classifier.copies": 0}
NEXT_STEPS = """
On your own slides, and then on annotated fields laid out like {data}:
  mitoray detect pretrained SLIDE --out results
  mitoray serve pretrained
  mitoray train FIELDS --mpp 0.25 --test OTHER_CASES --out RUN"""


def demo(out: str | Path = "mitoray-demo", device: str | None = None) -> Status:
    """Detects with `pretrained`, tunes on Ray and queries the service, and prints the results."""
    run = Run(out)
    fields = read_folders(TISSUE, None, decode=False).samples
    _check_folder(run, {field.digest for field in fields})
    field = max(fields, key=lambda own: own.area_mm2)
    results = run.folder / DEMO_RESULTS

    print(CREDIT)
    found = detect(PRETRAINED, field.path, out=results, device=device).results[field.path]
    picture = results / f"mitoses{OVERVIEW_SUFFIX}"
    write_atomically(picture, _draw_detections(field, found))
    print(f"Detected {found.count} mitoses in {field.path.name}. Picture: {picture}")
    if sys.stdout.isatty():
        webbrowser.open(picture.absolute().as_uri())
    scores = evaluate(PRETRAINED, TISSUE, report=results / "report.html", device=device)
    truth = scores.tp + scores.fn
    print(f"F1 against the pathologists' {truth} mitoses: {scores.f1:.2f}. Report: {scores.report}")

    status = train(TISSUE, out=out, set=SETTINGS, device=device)
    print(f"Tuned on this tissue in {status.trials} trials. Report: {status.report}")
    _query_service(run, field, device)
    print(NEXT_STEPS.format(data=TISSUE))
    return status


def _check_folder(run: Run, digests: set[str]) -> None:
    if is_remote(run.folder):
        raise UsageError(f"{run.folder}: the demo runs on this machine. Give --out a local folder.")
    run.check_writable()
    if run.record_path.exists():
        record = run.record()
        if not record.synthetic and {s.digest for s in record.training.samples} != digests:
            raise UsageError(f"{run.folder}: is a run on other data. Give the demo another --out.")


def _draw_detections(field: Sample, found: Detections) -> bytes:
    cells = (LabelledCell(d.x * field.mpp, d.y * field.mpp, "", True) for d in found.detections)
    return draw_marks(replace(field, cells=tuple(cells)))


def _query_service(run: Run, field: Sample, device: str | None) -> None:
    request = {"files": {"file": field.path.read_bytes()}, "data": {"mpp": field.mpp}}
    with (
        service(run.folder, port=0, device=device) as url,
        httpx.Client(trust_env=False, timeout=60, headers=client_headers()) as client,
    ):
        answer = client.post(f"{url}/v1/detect", **request)  # type: ignore[arg-type]
    if not answer.is_success:
        raise MitorayError(f"The service answered {answer.status_code}: {answer.text}")
    count = answer.json()["count"]
    print(f"The tuned model, served at {url}, found {count} in the same field. It has stopped.")
