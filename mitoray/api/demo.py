"""`demo`: the whole flow on generated tissue."""

from pathlib import Path

import httpx

from mitoray.api.detection import detect
from mitoray.api.runs import train
from mitoray.api.serving import client_headers, service
from mitoray.data.synthetic import MPP, write_fields
from mitoray.errors import MitorayError, UsageError
from mitoray.progress import log
from mitoray.storage import is_remote
from mitoray.training.history import Status
from mitoray.training.run import DEMO_DATA, Run

SETTINGS = {"segmenter.steps": 150, "segmenter.mine_at": [0.5], "search.trials": 10}
NEXT_STEPS = """
On your own annotated fields, laid out like {data}:
  mitoray inspect DATA --mpp 0.25
  mitoray train DATA --mpp 0.25 --out RUN
  mitoray evaluate RUN OTHER_CASES --mpp 0.25
  mitoray detect RUN IMAGE --mpp 0.25 --out results
  mitoray serve RUN"""


def demo(out: str | Path = "mitoray-demo", device: str | None = None) -> Status:
    """Trains, tunes, detects and queries the service, and prints what each step gave."""
    run = Run(out)
    if is_remote(run.folder):
        raise UsageError(f"{out}: the demo runs on this machine. Give --out a local folder.")
    run.check_writable()
    if run.record_path.exists() and not run.record().synthetic:
        raise UsageError(f"{out}: is a run on real data. Give the demo another --out.")
    log.info("Drawing synthetic tissue. Its scores say nothing of real tissue.")
    training, test = run.folder / DEMO_DATA / "train", run.folder / DEMO_DATA / "test"
    write_fields(training, range(1, 7), fields=4)
    write_fields(test, range(7, 12), fields=2)

    status = train(training, test=test, out=out, set=SETTINGS, device=device)
    assert status.quality
    print(f"Trained and tuned in {status.trials} trials. Report: {status.report}")
    print(f"F1 on {len(status.quality.cases)} unseen synthetic cases: {status.quality.f1:.2f}")

    field = min(test.glob("*/*.png"))
    results = run.folder / "detections"
    found = detect(out, field, out=results, mpp=MPP, device=device).results[field]
    print(f"Detected {found.count} mitoses in {field.name}. Files: {results}")

    with (
        service(out, port=0, device=device) as url,
        httpx.Client(trust_env=False, timeout=60) as client,
    ):
        upload = {"file": field.read_bytes()}
        answer = client.post(
            f"{url}/v1/detect", files=upload, data={"mpp": MPP}, headers=client_headers()
        )
    if not answer.is_success:
        raise MitorayError(f"The service answered {answer.status_code}: {answer.text}")
    print(
        f"The service at {url} found {answer.json()['count']} in the same field, and has stopped."
    )
    print(NEXT_STEPS.format(data=training))
    return status
