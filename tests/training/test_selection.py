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
from mitoray.networks.config import ALL, FeatureLayout, select_columns
from mitoray.search.trials import Trial
from mitoray.training.config import PLAIN_ROWS, TUNE_SEARCHERS, Config, SearchSettings
from mitoray.training.ensembles import Blend, ScoredMember, choose_blend
from mitoray.training.journalled import JournalledSearcher, Request
from mitoray.training.run import Run
from mitoray.training.selection import ModelSelection, SearchStage, pick_best
from mitoray.training.stages import Context
from mitoray.training.trials import Journal, Objective, TrialResult, make_space
from tests.helpers import TINY_BACKBONE, write_patches

UNTUNED = ClassifierSettings().untuned("xgboost") | PLAIN_ROWS


def select(run):
    context = Context(Run(run), Run(run).record(), Workers(None))
    inputs = context.read_outputs(SearchStage.inputs)
    return ModelSelection(inputs, context, Config())


@pytest.fixture(scope="module")
def table(run):
    return select(run).table


def test_columns_are_those_of_a_backbone_with_that_layer_and_pool_alone():
    import torch

    from mitoray.networks.backbone import BackboneNetwork
    from mitoray.networks.config import BackboneConfig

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
def test_weights_shift_between_cases_and_classes_as_asked(table, positive, balance):
    weights = table.weigh(slice(None), {"positive_weight": positive, "case_balance": balance})
    labels = table.labels
    assert weights.mean() == pytest.approx(1)
    assert weights[labels].mean() / weights[~labels].mean() == pytest.approx(positive)
    sizes = np.bincount(table.cases[~labels])[table.cases[~labels]]
    assert (np.diff(weights[~labels][np.argsort(sizes)]) <= 1e-12).all()


@pytest.mark.parametrize("kind", ["xgboost", "dbn"])
def test_a_trial_leaves_nothing_behind_in_the_folds_that_it_shares(table, kind):
    objective, plain = Objective(table), ClassifierSettings().untuned(kind) | PLAIN_ROWS
    heavy = objective.run_trial(kind, plain | {"positive_weight": 4.0})
    prepared = dict(objective.learners)
    again = objective.run_trial(kind, plain)
    assert objective.learners == prepared
    assert heavy.logits.mean() > again.logits.mean()
    assert np.array_equal(again.logits, Objective(table).run_trial(kind, plain).logits)


def test_a_hopeless_trial_stops_and_the_segmenter_cannot_flatter_one(table):
    stopped = Objective(table).run_trial("xgboost", UNTUNED, prune_below=[0, 1.1])
    assert (len(stopped.fold_scores), stopped.complete) == (2, False)
    oracle = replace(table, cells=replace(table.cells, logits={"segmenter": 100.0 * table.labels}))
    assert Objective(oracle).run_trial("xgboost", UNTUNED).fold_scores[:2] == stopped.fold_scores


def test_the_searcher_prunes_and_a_resumed_one_remembers_pruned_trials(table, tmp_path):
    def make_searcher():
        space = make_space("xgboost", table.layout, search := SearchSettings())
        return JournalledSearcher(Journal(tmp_path), Request("xgboost", UNTUNED, space, 5, search))

    first, prune_below = make_searcher(), []
    for number, scores in enumerate([[0.8] * 3, [0.7] * 3, [0.9] * 3, [0.6] * 3, [0.1]]):
        prune_below.append(first.suggest(str(number))["prune_below"])
        end = TrialResult(scores, np.zeros(1, np.float32), 1, complete=len(scores) == 3)
        first.on_trial_complete(str(number), {"end": end})
    assert prune_below == [[]] * 4 + [pytest.approx([0.72] * 3)]
    resumed = make_searcher()
    trials = resumed.journal.list_finished("xgboost")
    assert (trials[0].searcher, trials[4].score, trials[4].error) == ("untuned", None, None)
    following = resumed.suggest("next")
    assert following["prune_below"] == pytest.approx([0.66, 0.72, 0.72])
    assert following["parameters"] not in [trial.parameters for trial in trials]


def test_the_blend_trusts_whichever_knows_more(table):
    noise = np.random.default_rng(0).normal(size=(2, len(table.labels)))

    def share_of_linear(trees, linear):
        knowing = np.array([[trees], [linear]]) * table.labels + noise
        blend = choose_blend(table, [[ScoredMember("xgboost", UNTUNED, knowing[0])]], knowing[1])
        return sum(member.weight for member in blend.members if member.kind == "linear")

    assert (share_of_linear(2, -1), share_of_linear(0, 2)) == (0, 0.75)


def test_what_the_segmenter_has_memorised_moves_no_number_of_the_model(run):
    honest, flattered = select(run), select(run)
    table, record = honest.table, Run(run).record()
    is_seen = np.ones(len(table.labels), bool)
    for image, rows in (image for fold in table.folds for image in fold.images):
        is_seen[rows] = image not in record.validation
    assert 0.5 < is_seen.mean() < 0.9
    logits = {
        "segmenter": table.cells.logits["segmenter"] + np.float32(20) * (is_seen & table.labels)
    }
    flattered.table = replace(table, cells=replace(table.cells, logits=logits))
    first, second = (own.fit(own.choose(True)).manifest for own in (honest, flattered))
    assert first == second


def test_the_best_quarter_of_the_finished_trials_is_averaged():
    common = {
        "classifier": "dbn",
        "searcher": "",
        "parameters": {},
        "seconds": 0,
        "fold_scores": [],
    }
    trials = [Trial(number=n, score=n / 20 if n % 2 else None, **common) for n in range(12)]
    assert [trial.number for trial in pick_best(trials, 8)] == [11, 9, 7]
    assert [trial.number for trial in pick_best(trials, 1) + pick_best(trials[:2], 8)] == [11, 1]


@pytest.mark.ray
def test_fixed_settings_stay_and_the_others_vary(patches, unseen_patches, tmp_path):
    settings = {"backbone.pool_um": [4, 12], "search.fixed": ["max_depth", "linear_share"]}
    options = {"out": tmp_path, "classifier": "xgboost", "test": unseen_patches}
    status = mitoray.train(patches, set=TINY_BACKBONE | settings, trials=16, **options)
    trials = [
        Trial.model_validate_json(p.read_bytes()) for p in tmp_path.glob("search/*/trial-*.json")
    ]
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


def test_cleanly_separated_data_does_not_push_the_threshold_to_certainty(run, table):
    spread = np.random.default_rng(0).uniform(30, 60, len(table.labels))
    member = ScoredMember("xgboost", UNTUNED, np.where(table.labels, spread, -5))
    assert 0.1 <= select(run).fit(Blend(table, [member])).manifest["threshold"] <= 0.9


def test_a_table_past_its_limit_drops_copies_first_and_keeps_every_fold(own_run, table):
    def count_images(max_rows):
        settings = {"classifier.max_rows": max_rows}
        mitoray.train(config=own_run / "config.yaml", out=own_run, set=settings)
        smaller = select(own_run).table
        assert len(smaller.folds) == 3
        return len(smaller.stains), sum(len(fold.images) for fold in smaller.folds)

    originals, views = count_images(len(table.labels) * 3 // 4)
    assert 12 == originals < views < 24
    assert count_images(1) == (4, 4)


def test_too_few_cells_to_rank_trials_keep_the_untuned_classifier(tmp_path):
    data, out = write_patches(tmp_path / "data", range(3)), tmp_path / "run"
    mitoray.train(data, out=out, set=TINY_BACKBONE, searcher="none", classifier="xgboost")
    selection = select(out)
    perfect = TrialResult([1.0] * 3, 9 * np.float32(selection.table.labels), 1, complete=True)
    selection.journal.add("xgboost", "ahba", UNTUNED | {"max_depth": 1}, perfect)
    selection.journal.trials[0] = selection.journal.trials[0].model_copy(update={"score": 0.5})
    blend = selection.choose(own_trials_only=False)
    assert [member.parameters for member in blend.members] == [UNTUNED]
    assert "only 18 cells of one class" in selection.fit(blend).notes[0]


@pytest.mark.parametrize("name", ["ahba", *TUNE_SEARCHERS])
def test_a_named_searcher_draws_mixed_options_and_resumes(name, tmp_path):
    space = {"layer": {"choice": [ALL, 2, 3]}, "trees": {"lograndint": [50, 251]}}
    request = Request("xgboost", UNTUNED, space, 4, SearchSettings(name=name))
    for _ in range(2):
        searcher = JournalledSearcher(Journal(tmp_path), request)
        for number in range(4):
            searcher.suggest(str(number))
            end = TrialResult([0.1 * number], np.zeros(3, np.float32), 1, complete=True)
            searcher.on_trial_complete(str(number), {"end": end})
        assert searcher.fault is None
    tried = [trial.parameters for trial in Journal(tmp_path).trials]
    assert len({(own["layer"], own["trees"]) for own in tried}) == 8
    assert {ALL} < {own["layer"] for own in tried} <= {ALL, 2, 3}
