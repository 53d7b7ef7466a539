"""Each command from a cold start, on one input and on a thousand."""

import time
from functools import partial
from pathlib import Path

from harness import Row, arguments, fresh, linked, midesec, print_table, remembered, timed
from peers import unet_seconds_per_mm2
from training import default_run

import mitoray
from mitoray.data.discovery import read_folders
from mitoray.storage import write_atomically


def thousand_fields(source: Path, folder: Path) -> Path:
    """The frames, over and over. A byte after each JPEG's end keeps the copies distinct."""
    samples = read_folders(source, None, decode=False).samples
    write_atomically(fresh(folder) / "dataset.yaml", f"mpp: {samples[0].mpp}")
    for index in range(1000):
        sample = samples[index % len(samples)]
        path = folder / sample.path.stem / f"{index}.jpg"
        write_atomically(path, sample.path.read_bytes() + bytes([index // len(samples)]))
        path.with_suffix(".csv").symlink_to(sample.path.with_suffix(".csv").resolve())
    return folder


def median_of(count: int, out: Path, *words: object) -> Row:
    runs = sorted((fresh(out) and timed(*words) for _ in range(count)), key=lambda r: r["seconds"])
    return runs[count // 2]


def main() -> None:
    args = arguments(__doc__).parse_args()
    default_run(args.data, args.work, seed=0)
    run, work, out = args.work / "default-0", args.work, args.work / "detections"
    test, amibr = midesec(args.data, work)[1], args.data / "amibr"
    frames, patches = (read_folders(folder, None, decode=False).samples for folder in (test, amibr))
    fields = linked(frames[:1], test, work / "one-field"), thousand_fields(test, work / "fields")
    cells = [linked(patches[::3][:count], amibr, work / f"patches-{count}") for count in (1, 1000)]
    commands = {
        "detect": [("detect", run, folder, "--out", out) for folder in fields],
        "evaluate": [("evaluate", run, folder, "--report", out / "r.html") for folder in fields],
        "inspect": [("inspect", folder) for folder in fields],
        "classify": [("classify", run, folder) for folder in cells],
        "--help": [("--help",)],
    }
    rows = []
    for verb, sizes in commands.items():
        jobs = [
            partial(median_of, count, out, *words)
            for count, words in zip((3, 1), sizes, strict=False)
        ]
        times = [remembered(work / f"speed-{verb}-{i}.json", job) for i, job in enumerate(jobs)]
        rows.append([f"`{verb}`", *(f"{row['seconds']:.2f} s" for row in times)])
    print_table(["Command", "1 input", "1,000 inputs"], rows)
    peer, model, started = unet_seconds_per_mm2(), mitoray.load(run), time.perf_counter()
    for frame in frames[::3]:
        model.detect(frame.path, frame.mpp)
    pace = (time.perf_counter() - started) / len(frames[::3])
    print(f"In Python: {pace:.3f} s a frame, {peer * frames[0].area_mm2 / pace:.1f}x the peer.")


if __name__ == "__main__":
    main()
