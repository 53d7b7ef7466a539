"""The service under bounded load on loopback, beside a plain FastAPI server in eager torch."""

import asyncio
import itertools
import socket
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import aiohttp
import numpy as np
import psutil
from harness import Row, arguments, print_table, remembered
from training import default_run

import mitoray
from mitoray.data.discovery import read_folders
from mitoray.data.samples import Sample

Answer = tuple[int, int, float, float, bytes]
"""The input's index, the status, when it was sent, when it was answered, and the body."""


def load(
    url: str,
    samples: Sequence[Sample],
    clients: int,
    count: int,
    during: Callable[[], None] | None = None,
) -> list[Answer]:
    """Each client sends its next request when it has an answer. `during` is called after 2 s."""
    contents, turns, answers = [s.path.read_bytes() for s in samples], iter(range(count)), []

    async def client(session: aiohttp.ClientSession) -> None:
        for turn in turns:
            index, form, sent = turn % len(samples), aiohttp.FormData(), time.perf_counter()
            form.add_field("file", contents[index], filename="upload")
            form.add_field("mpp", str(samples[index].mpp))
            async with session.post(url, data=form) as answer:
                body = await answer.read()
            answers.append((index, answer.status, sent, time.perf_counter(), body))

    async def everyone() -> None:
        if during:
            asyncio.get_running_loop().call_later(2, during)
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            await asyncio.gather(*(client(session) for _ in range(clients)))

    asyncio.run(everyone())
    return answers


def figures(answers: list[Answer]) -> Row:
    _, statuses, sent, answered, _ = zip(*answers, strict=True)
    assert set(statuses) == {200}, Counter(statuses)
    p50, p99 = 1000 * np.percentile(np.subtract(answered, sent), (50, 99))
    return {"per_s": len(answers) / (max(answered) - min(sent)), "p50": p50, "p99": p99}


@contextmanager
def started(*words: object) -> Iterator[tuple[psutil.Popen, str]]:
    """Runs Python with `words` and a free port, until it answers there."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    process = psutil.Popen([sys.executable, *map(str, words), str(port)], stdout=subprocess.PIPE)
    try:
        if "serve" in words:
            process.stdout.readline()
        while process.poll() is None:
            with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                break
            time.sleep(0.2)
        yield process, f"http://127.0.0.1:{port}/v1"
    finally:
        process.terminate()
        process.wait()


def throughput(url: str, frames: Sequence[Sample], patches: Sequence[Sample]) -> Row:
    load(f"{url}/detect", frames, 4, 8)
    load(f"{url}/classify", patches, 16, 48)
    return {
        "Frames, 16 clients": figures(load(f"{url}/detect", frames, 16, 2 * len(frames))),
        "Frames, 1 client": figures(load(f"{url}/detect", frames, 1, len(frames))),
        "Patches, 16 clients": figures(load(f"{url}/classify", patches, 16, 800)),
        "Patches, 1 client": figures(load(f"{url}/classify", patches, 1, 100)),
    }


def in_process(run: Path, frames: Sequence[Sample]) -> Row:
    model, answers = mitoray.load(run), []
    for frame in frames[0], *frames:
        content, sent = frame.path.read_bytes(), time.perf_counter()
        model.detect(content, frame.mpp)
        answers.append((0, 200, sent, time.perf_counter(), b""))
    return figures(answers[1:])


def endurance(
    server: psutil.Popen, url: str, frames: Sequence[Sample], patches: Sequence[Sample]
) -> Row:
    def gib() -> float:
        return sum(p.memory_full_info().pss for p in (server, *server.children(True))) / 2**30

    crowd = load(f"{url}/detect", frames, 100, 100)
    refusals = [answered - sent for _, status, sent, answered, _ in crowd if status == 503]
    row = {
        "crowd": Counter(str(answer[1]) for answer in crowd),
        "slowest_refusal": max(refusals, default=0),
    }
    row["gib"] = [gib()]
    for _ in range(4):
        figures(load(f"{url}/detect", frames, 16, 50) + load(f"{url}/classify", patches, 16, 450))
        row["gib"].append(gib())
    right = {index: body for index, *_, body in load(f"{url}/detect", frames[:8], 4, 8)}
    for half in "segmentation", "classification", "ingress":
        victim = next(p for p in server.children(True) if f"mitoray:{half}" in "".join(p.cmdline()))
        answers = load(f"{url}/detect", frames[:8], 4, 50, victim.kill)
        good = [answer for answer in answers if answer[1] == 200]
        row[half] = {
            "gap": max(b[3] - a[3] for a, b in itertools.pairwise(good)),
            "failed": len(answers) - len(good),
            "wrong": sum(body != right[index] for index, *_, body in good),
        }
    return row


def main() -> None:
    args = arguments(__doc__).parse_args()
    default_run(args.data, args.work, seed=0)
    run, frames = (
        args.work / "default-0",
        read_folders(args.data / "midesec", None, False).samples,
    )
    patches = read_folders(args.data / "amibr", None, decode=False).samples[::20]

    def measure() -> Row:
        with started(Path(__file__).with_name("peers.py"), run) as (_, url):
            row = {"plain": throughput(url, frames, patches), "in_process": in_process(run, frames)}
        with started("-m", "mitoray", "serve", run, "--port") as (server, url):
            row["ours"] = throughput(url, frames, patches)
            print(row, file=sys.stderr)
            return row | endurance(server, url, frames, patches)

    row, rows = remembered(args.work / "serving.json", measure), []
    for name, ours in row["ours"].items():
        both = (
            f"{r['per_s']:.1f}; {r['p50']:.0f}, {r['p99']:.0f}" for r in (ours, row["plain"][name])
        )
        rows.append([name, *both, f"{ours['per_s'] / row['plain'][name]['per_s']:.2f}x"])
    print_table(["Load", "mitoray: per second; p50, p99 in ms", "Plain server", "Ratio"], rows)
    print("One frame in process: p50 {p50:.0f} ms, p99 {p99:.0f} ms".format(**row["in_process"]))
    print(
        f"100 clients at once: {row['crowd']}, the slowest 503 after {row['slowest_refusal']:.1f} s"
    )
    print("GiB after each 500 requests:", ", ".join(f"{gib:.2f}" for gib in row["gib"]), "\n")
    print_table(
        ["Killed", "Longest gap, s", "Failed", "Wrong"],
        ([half, *row[half].values()] for half in ("segmentation", "classification", "ingress")),
    )


if __name__ == "__main__":
    main()
