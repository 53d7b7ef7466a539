"""How quickly the page answers on a slide of 300 mm², while another slide is being counted.

The slide is a mosaic of an atlas's breast cancer, with a field of `midesec` in every twelfth place.
It needs `chromium` on the PATH.
"""

import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from statistics import median

import httpx
import numpy as np
import psutil
from harness import Row, arguments, fresh, print_table
from playwright.sync_api import sync_playwright
from slides import Mosaic

import mitoray
from mitoray.data.discovery import read_folders

ACROSS, REPEATS, TILES = 72, 100, 1000
OPEN_AND_TIME = """async () => {
    const started = performance.now();
    const until = async (isTrue) => {
        while (!isTrue()) await new Promise((resolve) => setTimeout(resolve, 10));
        return performance.now() - started;
    };
    document.querySelector("#slides .row").click();
    const tiles = await until(() => viewer.tiles?.isLoading() === false);
    return [tiles, await until(() => review.tally)];
}"""


def write_slides(data: Path, folder: Path) -> None:
    folders = data / "midesec", data / "tissue/atlas-breast-lobular-carcinoma"
    both = read_folders(folders, None, decode=False, for_training=True)
    dense, tissue = both.fields, both.tissue
    folder.mkdir(parents=True, exist_ok=True)
    first = Mosaic([dense[0], *tissue[:11], dense[1], *tissue[11:], tissue[0]], ACROSS).write(
        folder / "a.tif"
    )
    with suppress(FileExistsError):
        (folder / "b.tif").hardlink_to(first)


def time_ms(action: Callable[[], httpx.Response]) -> float:
    started = time.perf_counter()
    action().raise_for_status()
    return 1000 * (time.perf_counter() - started)


def measure_mib(name: str) -> float:
    """Returns the memory of the service's process of this name."""
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if name in " ".join(process.cmdline()):
                return process.memory_info().rss / 2**20
    return np.nan


def time_first_view(url: str) -> Row:
    """Returns the ms from a click on the slide until its tiles show, and its review."""
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.goto(url)
        page.locator("text=a.tif").wait_for()
        time.sleep(3)  # the browser's own start takes both cores
        tiles_ms, review_ms = page.evaluate(OPEN_AND_TIME)
    return {"The first view, ms": tiles_ms, "The first view with its marks, ms": review_ms}


def measure_review(client: httpx.Client, slide: str) -> Row:
    rng = np.random.default_rng(0)
    details, cells = client.get(slide).json(), client.get(f"{slide}/cells").json()["cells"]

    def fetch_tile() -> httpx.Response:
        halvings = rng.integers(8)
        column, row = (rng.random(2) * details["size"] // (256 << halvings)).astype(int)
        return client.get(f"{slide}/tiles/{halvings}/{column}/{row}")

    def decide() -> httpx.Response:
        cell, verdict = cells[tally["queue"][0]], rng.choice(["mitosis", "rejected"])
        ruling = {"reviewer": "benchmark", "x": cell["x"], "y": cell["y"], "verdict": verdict}
        answer = client.post(f"{slide}/decisions", json=ruling)
        tally.update(answer.json())
        return answer

    tally = client.get(f"{slide}/review").json()
    tiles = [time_ms(fetch_tile) for _ in range(REPEATS)]
    before = measure_mib("ingress")
    tiles += [time_ms(fetch_tile) for _ in range(TILES - REPEATS)]
    decisions = [time_ms(decide) for _ in range(REPEATS)]
    return {
        "The model's marks, doubtful ones too": len(cells),
        "A tile, ms: median": median(tiles),
        "A tile, ms: 95th percentile": np.quantile(tiles, 0.95),
        "A decision, ms: median": median(decisions),
        "A decision, ms: 95th percentile": np.quantile(decisions, 0.95),
        "The ingress after 100 tiles, MiB": before,
        "The ingress after 1,000 and the decisions, MiB": measure_mib("ingress"),
    }


def wait_for_progress(client: httpx.Client, share: float) -> None:
    while client.get("slides").json()[1]["progress"] < share:
        time.sleep(0.5)


def main() -> None:
    args = arguments(__doc__).parse_args()
    slides, out = args.work / "review-slides", args.work / "review-out"
    write_slides(args.data, slides)
    mitoray.detect("pretrained", slides / "a.tif", out=out)
    fresh(out / "reviews")
    fresh(out / ".mitoray/jobs")
    frame = min((args.data / "midesec").rglob("*.jpg")).read_bytes()
    with (
        mitoray.service("pretrained", port=0, slides=slides, out=out) as url,
        httpx.Client(base_url=f"{url}/v1/", trust_env=False, timeout=120) as client,
    ):

        def time_frames() -> float:
            def send() -> httpx.Response:
                return client.post("detect", files={"file": frame}, data={"mpp": 0.25})

            return median(time_ms(send) for _ in range(9))

        rows = {"One frame with no job, ms": time_frames()}
        first, second = (f"slides/{row['id']}" for row in client.get("slides").json())
        client.post(f"{second}/job")
        wait_for_progress(client, 0.01)
        rows |= time_first_view(url)
        rows |= measure_review(client, first) | {"One frame beside the job, ms": time_frames()}
        for share in 0.2, 0.4, 0.6:
            wait_for_progress(client, share)
            rows[f"The counting worker at {share:.0%}, MiB"] = measure_mib("Counter")
        client.delete(f"{second}/job")
    print_table(["Measure", "Value"], ([name, round(value)] for name, value in rows.items()))


if __name__ == "__main__":
    main()
