"""`pretrained` on the test sets. Run it rarely, and choose nothing by it."""

from pathlib import Path

from harness import Row, arguments, fresh, linked, midesec, print_table, remembered
from training import scores

import mitoray
from mitoray.data.discovery import read_folders


def score_fields(model: str, folder: Path) -> Row:
    row = scores(model, folder)
    found = (mitoray.load(model).segment(s.path, s.mpp) for s in read_folders(folder, None).samples)
    candidates = sum(len(result.candidates) for result in found)
    return row | {"candidates_per_mm2": round(candidates / mitoray.inspect(folder).area_mm2)}


def count_false_alarms(model: str, folder: Path, work: Path) -> Row:
    results = mitoray.detect(model, folder, out=fresh(work / "quiet")).results.values()
    return {
        "count": sum(result.count for result in results),
        "tissue_mm2": sum(result.tissue_mm2 for result in results),
        "unfamiliar": sum(result.unfamiliar for result in results),
    }


def score_atypical(model: str, source: Path, work: Path) -> Row:
    samples = read_folders(source, None, decode=False).samples
    own = [sample for sample in samples if sample.path.name.startswith("TUPAC16")]
    folder = linked(own, source, work / "data/tupac16")
    return mitoray.evaluate(model, folder, report=work / "atypical.html").model_dump()


def format_figure(row: Row, name: str) -> str:
    low, high = row["intervals"][name]
    return f"{row[name]:.3f} ({low:.2f} to {high:.2f})"


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--model", default="pretrained")
    args = parser.parse_args()
    model, data = args.model, args.data
    work = args.work / f"model-{mitoray.load(model).model_id}"

    columns = "precision", "recall", "average_precision", "best_f1", "candidate_recall"
    rows = []
    for folder in (*midesec(data, args.work), data / "midesec", data / "midog094"):
        row = remembered(work / f"{folder.name}.json", lambda f=folder: score_fields(model, f))
        count = (row["tp"] + row["fp"]) / (row["tp"] + row["fn"])
        figures = count, *(row[name] for name in columns), row["candidates_per_mm2"]
        rows.append([folder.name, format_figure(row, "f1"), *figures])
    print_table(["Set", "F1", "Count over truth", *columns, "Candidates per mm²"], rows)

    rows = []
    for slide in sorted(filter(Path.is_dir, data.glob("quiet/*"))):
        row = remembered(
            work / f"{slide.name}.json", lambda s=slide: count_false_alarms(model, s, work)
        )
        rows.append([slide.name, *row.values(), row["count"] / row["tissue_mm2"]])
    print_table(["Slide", "Detections", "mm²", "Unfamiliar fields", "Per mm²"], rows)

    row = remembered(work / "atypical.json", lambda: score_atypical(model, data / "amibr", work))
    names = "balanced_accuracy", "recall", "specificity", "auc"
    print_table(names, [[format_figure(row, name) for name in names]])


if __name__ == "__main__":
    main()
