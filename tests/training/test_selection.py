from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mitoray
from mitoray import MitorayError
from mitoray.classifiers.kinds import ClassifierSettings
from mitoray.cluster.workers import Workers
from mitoray.inference.bundle import open_bundle
from mitoray.models.config import ALL, FeatureLayout, select_columns
from mitoray.search.trials import Trial
from mitoray.training.config import SearchSettings
from mitoray.training.features import Extractor
from mitoray.training.run import Run
from mitoray.training.selection import MEMORISED_LOGIT, Choice, Part, best_few, blend, read_study
from mitoray.training.trials import PLAIN_ROWS, Journal, Objective, Progress, trial_space, untuned
from mitoray.training.tuner import Ledger
from tests.helpers import TINY_BACKBONE

UNTUNED = untuned(ClassifierSettings(), "xgboost")


@pytest.fixture(scope="module")
def study(run):
    return read_study(Extractor(Run(run), Run(run).record().plan(), Workers(None)))


def test_columns_are_those_of_a_backbone_with_that_layer_and_pool_alone():
    import torch

    from mitoray.models.backbone import BackboneNetwork
    from mitoray.models.config import BackboneConfig

    def features(**shape):
        torch.manual_seed(0)
        network = BackboneNetwork(BackboneConfig(name="test_resnet", layers=(2, 3), **shape)).eval()
        return network, network(torch.rand(2, 64, 64, 3) * 255).detach().numpy()

    (network, both), (_, wide) = features(pool_um=(4, 12)), features(pool_um=(12,))
    layout = FeatureLayout((2, 3), network.channels, (4, 12), network.width)
    assert select_columns(both, layout.columns(ALL, 12)) == pytest.approx(wide, abs=1e-5)
    deep = wide[:, network.channels[0] :]
    assert select_columns(both, layout.columns(3, 12)) == pytest.approx(deep, abs=1e-5)
    assert FeatureLayout((2, 3), (4, 8), (8,), 15).columns(2, ALL) == ((0, 4, 1), (12, 15, 1))


@given(st.floats(0.3, 4), st.floats(0, 1))
def test_weights_shift_between_cases_and_classes_as_asked(study, positive, balance):
    weights = study.weights(slice(None), {"positive_weight": positive, "case_balance": balance})
    labels = study.labels
    assert weights.mean() == pytest.approx(1)
    assert weights[labels].mean() / weights[~labels].mean() == pytest.approx(positive)
    sizes = np.bincount(study.cases[~labels])[study.cases[~labels]]
    assert (np.diff(weights[~labels][np.argsort(sizes)]) <= 1e-12).all()


@pytest.mark.parametrize("kind", ["xgboost", "dbn"])
def test_a_trial_leaves_nothing_behind_in_the_folds_that_it_shares(study, kind):
    objective, plain = Objective(study), untuned(ClassifierSettings(), kind)
    heavy = objective.trial(kind, plain | {"positive_weight": 4.0})
    prepared = dict(objective.learners)
    again = objective.trial(kind, plain)
    assert objective.learners == prepared
    assert heavy.logits.mean() > again.logits.mean()
    assert np.array_equal(again.logits, Objective(study).trial(kind, plain).logits)


def test_a_hopeless_trial_stops_and_the_segmenter_cannot_flatter_one(study):
    stopped = Objective(study).trial("xgboost", UNTUNED, prune_below=[0, 1.1])
    assert (len(stopped.fold_scores), stopped.complete) == (2, False)
    oracle = replace(study, prior=100.0 * study.labels)
    assert Objective(oracle).trial("xgboost", UNTUNED).fold_scores[:2] == stopped.fold_scores


def test_the_ledger_sets_bars_and_a_resumed_one_remembers_stopped_trials(study, tmp_path):
    def ledger():
        space = trial_space("xgboost", study.layout)
        return Ledger(Journal(tmp_path), "xgboost", UNTUNED, space, SearchSettings(), 0)

    first, prune_below = ledger(), []
    for number, scores in enumerate([[0.8] * 3, [0.7] * 3, [0.9] * 3, [0.6] * 3, [0.1]]):
        prune_below.append(first.suggest(str(number))["bars"])
        end = Progress(scores, np.zeros(1, np.float32), 1, complete=len(scores) == 3)
        first.on_trial_complete(str(number), {"end": end})
    assert prune_below == [[]] * 4 + [pytest.approx([0.72] * 3)]
    resumed = ledger()
    trials = resumed.journal.finished("xgboost")
    assert (trials[0].searcher, trials[4].score, trials[4].error) == ("untuned", None, None)
    following = resumed.suggest("next")
    assert following["bars"] == pytest.approx([0.66, 0.72, 0.72])
    assert following["parameters"] not in [trial.parameters for trial in trials]


def test_the_blend_trusts_whichever_knows_more_than_it_has_memorised(study):
    noise = np.random.default_rng(0).normal(size=(3, len(study.labels)))

    def blended(prior, trees, linear):
        knowing = np.array([[prior], [trees], [linear]]) * study.labels + noise
        parts = [[Part("xgboost", PLAIN_ROWS, knowing[1])]]
        choice = blend(replace(study, prior=knowing[0]), parts, knowing[2], free_weight=True)
        return choice.segmenter_weight, sum(p.share for p in choice.parts if p.kind == "linear")

    assert blended(MEMORISED_LOGIT, 2, -1) == (0.35, 0)
    assert blended(MEMORISED_LOGIT + 2, 0, 0)[0] == 1.4
    assert blended(MEMORISED_LOGIT, 0, 2)[1] == 0.75


def test_the_best_quarter_of_the_finished_trials_is_averaged():
    common = {
        "classifier": "dbn",
        "searcher": "",
        "parameters": {},
        "seconds": 0,
        "fold_scores": [],
    }
    trials = [Trial(number=n, score=n / 20 if n % 2 else None, **common) for n in range(12)]
    assert [trial.number for trial in best_few(trials, 8)] == [11, 9, 7]
    assert [trial.number for trial in best_few(trials, 1) + best_few(trials[:2], 8)] == [11, 1]


def test_fixed_settings_stay_and_the_others_vary(patches, unseen_patches, tmp_path):
    settings = {"backbone.pool_um": [4, 12], "search.fixed": ["max_depth", "linear_share"]}
    options = {"out": tmp_path, "classifier": "xgboost", "test": unseen_patches}
    status = mitoray.train(patches, set=TINY_BACKBONE | settings, trials=16, **options)
    trials = [Trial.model_validate_json(p.read_bytes()) for p in tmp_path.glob("search/*/*.json")]
    seen = {name: {trial.parameters[name] for trial in trials} for name in UNTUNED}
    assert (seen.pop("max_depth"), seen["pool_um"], seen["layer"]) == (
        {3},
        {ALL, 4, 12},
        {ALL, 2, 3},
    )
    assert all(len(values) > 1 for values in seen.values())
    assert {member.kind for member in open_bundle(tmp_path).manifest.members} == {"xgboost"}
    assert mitoray.evaluate(tmp_path, unseen_patches).auc == status.quality.auc
    for wrong, message in [
        ({"search.fixed": "deep"}, "not one of"),
        ({"seed": 1}, "only 'search'"),
    ]:
        with pytest.raises(MitorayError, match=message):
            mitoray.tune(tmp_path, set=wrong)


def test_cleanly_separated_data_does_not_push_the_threshold_to_certainty(study):
    spread = np.random.default_rng(0).uniform(30, 60, len(study.labels))
    part = Part("linear", {}, np.where(study.labels, spread, -5))
    assert 0.01 <= Choice(study, [part], 0).decision().threshold <= 0.9
