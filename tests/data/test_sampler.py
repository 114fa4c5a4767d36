"""Several training sets."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.training import make_store
from trees import random_names, write_pictures

from raybat import RaybatError
from raybat.config import make_settings
from raybat.data.loading.sampler import DRAWS_PER_CYCLE, BalancedSampler, BatchConfig, DatasetMixer
from raybat.data.selection import select
from raybat.evaluation.protocol import plan_sets
from raybat.evaluation.seen import seen_in


@given(st.lists(st.integers(1, 50), min_size=1, max_size=5), st.integers(0, 99))
def test_each_set_gets_its_share_of_the_draws_and_counts_them_without_a_gap(weights, seed):
    turns = DatasetMixer(weights, seed)
    drawn = [turns[draw] for draw in range(2 * DRAWS_PER_CYCLE)]
    for number, weight in enumerate(weights):
        own = [before for which, before in drawn if which == number]
        assert own == list(range(len(own))) and len(own) / len(drawn) == pytest.approx(weight / sum(weights), abs=0.01)


@pytest.mark.parametrize(("weights", "share"), [("1,3", 0.25), ("", 108 / 132)])
def test_reals_and_fakes_come_from_the_sets_by_their_weights(store, strangers, weights, share):
    settings = make_settings({"data_weights": weights})
    sampler = BalancedSampler(select([store, strangers], settings).train, BatchConfig.from_settings(settings))
    for label in (0, 1):
        drawn = [sampler.locate_crop(label, draw) for draw in range(DRAWS_PER_CYCLE)]
        assert all(crops.labels[index] == label and crops.rows.split[index] == "train" for crops, index in drawn)
        assert Counter(crops.store for crops, _ in drawn)[store] / DRAWS_PER_CYCLE == pytest.approx(share, abs=0.03)


def test_footage_that_two_sets_share_stays_in_its_latest_split(tmp_path, caplog):
    pictures = {"a": random_names(range(40), [0, 1], 1), "b": random_names(range(15, 55), [2], 2)}
    stores = [make_store(write_pictures(tmp_path / n, own), tmp_path / f"{n}-store") for n, own in pictures.items()]

    def footage(sets):
        return {pictures[crops.store.name][file][0] for crops in sets for file in crops.rows.file}

    data = select(stores, make_settings({}))
    sets = plan_sets(stores, seen_in(data))
    tested = [part for part in sets if part.split == "test"]
    trained, selected, held_out = map(footage, (data.train, data.validation.values(), [part.crops for part in tested]))
    assert not trained & selected and not (trained | selected) & held_out
    assert trained | selected | held_out == set(range(55)) and "a: " in caplog.text
    assert [len(part.crops) for part in tested] == [(own.manifest.split == "test").sum() for own in stores]
    assert [(part.name, part.transfer(["fake"])) for part in tested] == [("a", "in-domain"), ("b", "in-domain")]


def test_train_on_narrows_only_the_sets_that_have_those_manipulations(store, strangers):
    data = select([store, strangers], make_settings({"train_on": "grid"}))
    assert [set(crops.rows.manipulation) for crops in data.train] == [{"real", "Grid"}, {"real", "Recolour"}]
    assert list(data.validation) == ["drawn", "others"]


def test_mistakes_are_named(store, strangers):
    with pytest.raises(RaybatError, match="one weight for each --data, and there are 2"):
        select([store, strangers], make_settings({"data_weights": 1}))
    with pytest.raises(RaybatError, match="the same data twice"):
        select([store, store], make_settings({}))
    with pytest.raises(RaybatError, match="data_weights"):
        make_settings({"data_weights": "1,0"})
