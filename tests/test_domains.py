import pytest
from hypothesis import given
from hypothesis import strategies as st
from ray import tune

from mitoray import MitorayError
from mitoray.domains import assemble, holds, list_axes, make_tune_space, read_space
from mitoray.training.config import DEFAULT_SPACE, merge_settings, resolve


@given(st.integers(1, 50), st.integers(1, 50), st.sampled_from(["", "log"]), st.booleans())
def test_tunes_objects_and_words_are_the_same_domain(low, width, scale, is_whole):
    word = scale + ("randint" if is_whole else "uniform")
    space = read_space({"a": {"b": getattr(tune, word)(low, low + width)}})
    assert space == {"a.b": {word: [low, low + width]}}
    assert holds(space["a.b"], make_tune_space(space)["a.b"].sample(random_state=low))


def test_a_choice_may_hold_settings_and_further_domains():
    tuned = {"steps": tune.qrandint(10, 90, 10), "learning_rate": {"loguniform": ["1e-4", "1e-2"]}}
    space = read_space({"finetune": tune.choice([{"steps": 0}, tuned])})
    axes = list_axes(space)
    assert list(axes.values()) == [
        {"qrandint": [10, 90, 10]},
        {"loguniform": [1e-4, 1e-2]},
        {"choice": [0, 1]},
    ]
    drawn = [assemble(space, dict(zip(axes, (30, 0.001, n), strict=True))) for n in (0, 1)]
    assert drawn == [
        {"finetune": {"steps": 0}},
        {"finetune": {"steps": 30, "learning_rate": 0.001}},
    ]


def test_a_later_domain_replaces_an_earlier_one_and_a_space_the_default():
    first = {"search.space": {"classifier.xgboost.gamma": {"uniform": [0, 1]}}}
    later = {"search.space.classifier.xgboost.gamma": {"choice": [1, "2e0"]}}
    space = resolve(merge_settings({}, first, later)).search.space
    assert space == {"classifier.xgboost.gamma": {"choice": [1, 2]}}
    assert resolve(resolve({}).model_dump(mode="json")).search.space == DEFAULT_SPACE


@pytest.mark.parametrize(
    ("key", "domain", "cause"),
    [
        ("backbone.nmae", {"choice": ["a"]}, "Did you mean 'name'"),
        ("classifier.xgboost.gama", {"uniform": [0, 1]}, "'gama' is not one of .*gamma"),
        ("classifier.xgboost.subsample", {"uniform": [0.5, 2]}, "subsample' cannot be 2"),
        ("classifier.xgboost.max_depth", {"uniform": [1, 3]}, "max_depth' cannot be 1.6"),
        ("classifier.xgboost.max_depth", {"randint": [5, 2]}, r"needs \[low, high\]"),
        ("classifier.xgboost.max_depth", [1, 2], "has no domain"),
        ("classifier.xgboost.max_depth", {"grid_search": [1, 2]}, "has no domain"),
        ("segmenter.learning_rate", {"loguniform": [0, 1]}, "above 0"),
        ("segmenter.learning_rate", tune.randn(), "needs bounds"),
        ("backbone.name", {"choice": "cached"}, "needs a list"),
        ("seed", {"randint": [0, 9]}, "could not be compared"),
    ],
)
def test_a_faulty_space_is_refused_with_its_cause(key, domain, cause):
    with pytest.raises(MitorayError, match=cause):
        resolve({"search": {"space": {key: domain}}})
