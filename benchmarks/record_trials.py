"""Records the real trials that searchers.py fits its regression models to."""

import pandas as pd
from harness import arguments
from problems import RECORDS

import mitoray
from mitoray.training.journal import Journal
from mitoray.training.run import Run

SOURCES = {"settling": "amibr", "reporting": "mitos14/train"}


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--trials", type=int, default=300)
    parser.add_argument("--only", choices=SOURCES)
    args = parser.parse_args()
    for group in [args.only] if args.only else SOURCES:
        run = Run(args.work / f"trials-{group}")
        mitoray.train(
            args.data / SOURCES[group],
            out=run.folder,
            searcher="random",
            classifier="ensemble",
            trials=args.trials,
            set={"search.stop_early": False},
        )
        journal = Journal(run.stage("search", run.record().study))
        (RECORDS / group).mkdir(parents=True, exist_ok=True)
        for kind in ("xgboost", "dbn"):
            rows = [
                trial.parameters | {f"fold{n}": score for n, score in enumerate(trial.fold_scores)}
                for trial in journal.finished(kind)
            ]
            path = RECORDS / group / f"{kind}-trials.csv"
            pd.DataFrame(rows).to_csv(path, index=False, float_format="%.5g")


if __name__ == "__main__":
    main()
