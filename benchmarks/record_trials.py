"""Records the real trials that searchers.py fits its regression models to."""

import pandas as pd
from harness import arguments
from problems import RECORDS

import mitoray
from mitoray.training.journal import Journal
from mitoray.training.run import Run


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--trials", type=int, default=200)
    args = parser.parse_args()
    run = Run(args.work / "recorded")
    mitoray.train(
        args.data / "mitos14/train",
        out=run.folder,
        searcher="random",
        classifier="ensemble",
        trials=args.trials,
        set={"search.stop_early": False},
    )
    journal = Journal(run.stage("search", run.record().study))
    RECORDS.mkdir(exist_ok=True)
    for kind in ("xgboost", "dbn"):
        rows = [
            trial.parameters | {f"fold{n}": score for n, score in enumerate(trial.fold_scores)}
            for trial in journal.finished(kind)
        ]
        pd.DataFrame(rows).to_csv(RECORDS / f"{kind}-trials.csv", index=False, float_format="%.5g")


if __name__ == "__main__":
    main()
