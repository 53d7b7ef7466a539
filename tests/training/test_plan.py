import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mitoray import MitorayError
from mitoray.data.samples import Dataset
from mitoray.training.config import add_folders, merge_settings, read_config_file, resolve
from mitoray.training.defaults import check_steps
from mitoray.training.plan import make_plan, plan_splits
from tests.helpers import sample, write_patches
from tests.synthetic import write_fields


def plan(*data, test=(), **values):
    return make_plan(add_folders(add_folders(values, "data", data), "test", test))


def test_ten_cases_spare_some_that_no_stage_sees_not_even_as_patches(tmp_path):
    write_fields(tmp_path / "fields", range(10), fields=1, side_px=192)
    made = plan(tmp_path / "fields")
    assert len(made.test.cases) == 2
    assert not set(made.test.cases) & set(made.training.cases)
    extra = write_patches(tmp_path / "patches", [1])
    for path in list(extra.glob("*/*.png")):
        path.rename(path.with_name(f"{made.test.cases[0]}_{path.name}"))
    assert plan(tmp_path / "fields", extra).training.identity == made.training.identity
    assert not plan(tmp_path / "fields", holdout=0).test.samples


def test_test_data_may_share_no_case_or_image_with_training(fields, tmp_path):
    shutil.copytree(fields / "case01", tmp_path / "renamed")
    with pytest.raises(MitorayError, match="it is in the training data too"):
        plan(fields, test=tmp_path, mpp=0.25)


def test_patches_of_one_class_train_only_the_segmenter(fields, patches, tmp_path):
    assert len(plan(fields, patches).examples) == 12 + 84
    made = plan(fields, write_patches(tmp_path, [0], ["mitosis"]))
    assert (len(made.training.samples), len(made.examples)) == (18, 12)
    with pytest.raises(MitorayError, match="positive patches only"):
        plan(tmp_path)


def test_cases_that_score_a_trial_are_unseen_by_the_finetuning(patches):
    made = plan(patches, finetune={"epochs": 1})
    scored = [patch in made.folds for patch in made.training.samples]
    assert 0 < sum(scored) < len(scored) / 2
    assert scored == [patch in made.validation for patch in made.training.samples]


@given(st.lists(st.tuples(st.sampled_from("abcde"), st.booleans()), min_size=1), st.integers(0, 1))
def test_every_fold_of_patches_and_its_rest_hold_both_classes(rows, epochs):
    samples = [
        sample(str(i), case, [(5, 5)] * hit, patch=True) for i, (case, hit) in enumerate(rows)
    ]
    _, folds = plan_splits(Dataset(tuple(samples), ()), resolve({"finetune": {"epochs": epochs}}))
    for index in range(len(folds.groups)):
        assert len({(folds.find(s) == index, len(s.positives_um)) for s in samples}) == 4


def test_later_layers_win_and_a_file_finds_folders_beside_it(tmp_path):
    (tmp_path / "lab").mkdir()
    file = tmp_path / "config.yaml"
    file.write_text(
        "preset: mnsc\ndata: [lab]\nsearch:\n  trials: 5\nsegmenter.learning_rate: 1e-3"
    )
    config = resolve(merge_settings(read_config_file(file), {"search.name": "random"}))
    assert (config.search.name, config.search.trials, config.classifier.name) == (
        "random",
        5,
        "dbn",
    )
    assert (config.data[0].path, config.segmenter.learning_rate) == (tmp_path / "lab", 0.001)


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"segmenter.step": 5}, "unknown key 'segmenter.step'. Did you mean 'steps'"),
        ({"data": [{"path": "a", "mmp": 1}]}, "unknown key 'data.0.mmp'"),
        ({"search.name": "tpe"}, "'search.name' cannot be 'tpe'.*'ahba'"),
        ({"heads.phase": {"classes": ["a", "b"], "clasifier": "dbn"}}, "Did you mean 'classifier'"),
        ({"heads.phase.classes": ["a", "A"]}, "lists a class twice"),
        ({"segmenter.steps": "many"}, "'segmenter.steps' cannot be 'many'"),
        ({"preset": "best"}, "no preset 'best'"),
        ({"backbone.neck": True}, "Set finetune.epochs above 0"),
        ({"finetune": {"epochs": 1, "steps": 1}}, "are both set"),
        ({"segmenter.steps": 0}, "no base model gives one"),
    ],
)
def test_a_wrong_setting_is_named(values, cause):
    with pytest.raises(MitorayError, match=cause):
        check_steps(resolve(merge_settings({}, values)), inherited=())
