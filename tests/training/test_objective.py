from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.training import TINY, make_store, train_in_process

from raybat.config import make_settings
from raybat.data.sampling import made_up
from raybat.data.selection import select
from raybat.data.store import Crops
from raybat.data.synthetic import write_synthetic
from raybat.errors import RaybatError
from raybat.evaluation import objective
from raybat.evaluation.scoring import Scorer, score_crops

DEFAULT = make_settings({}).objective


def sets_of(store, parts=DEFAULT, **settings):
    return objective.validation_sets(select([store], make_settings(TINY | settings)), parts)


@pytest.mark.parametrize("kind", ["swap", "warp", "mouth"])
def test_a_made_up_fake_differs_from_its_real_in_the_face_alone(store, kind):
    reals = Crops(store, store.manifest.query("split == 'val' and label == 0"))
    fakes, again = made_up.MadeUpCrops(reals, [kind]), made_up.MadeUpCrops(reals, [kind])
    for index in range(len(reals)):
        changed = (fakes[index] != reals[index]).any(axis=2)
        assert changed[20:52, 20:44].mean() > 0.1 and not changed[:6].any() and not changed[:, :4].any()
        assert np.array_equal(fakes[index], again[index])


def test_synthetic_fakes_come_from_validation_reals_whatever_the_seed(store):
    (first,), (second,) = sets_of(store, seed=0), sets_of(store, seed=5, method="plain")
    assert all(np.array_equal(first.made_up[index], second.made_up[index]) for index in range(len(first.made_up)))
    assert set(first.made_up.rows.split) == {"val"} and set(first.made_up.kinds) == {"swap", "warp", "mouth"}


def test_the_objective_is_the_mean_of_the_parts_that_are_named(store, strangers, tmp_path):
    (epoch,) = train_in_process(
        store, tmp_path, method="plain", epochs=1, objective="Warp, clean", select_on=(strangers,)
    )
    aucs = {key.removeprefix("val/auc_"): value for key, value in epoch.metrics.items() if key.startswith("val/")}
    assert aucs.keys() == {"clean", "degraded", "warp", "clean/others", "degraded/others"}
    assert epoch.objective == pytest.approx(((aucs["clean"] + aucs["warp"]) / 2 + aucs["clean/others"]) / 2)


@pytest.mark.parametrize("text", ["", "auc", "whole_split,swap"])
def test_an_objective_that_means_nothing_is_refused(text):
    with pytest.raises(RaybatError, match="objective"):
        make_settings({"objective": text})


@given(st.lists(st.tuples(st.sampled_from(["0", "1", "01"]), st.integers(1, 9)), min_size=1, max_size=300), st.data())
def test_a_sample_holds_whole_groups_of_every_kind_and_keeps_to_its_size(groups, data):
    rows = pd.DataFrame(
        {"group": number, "label": int(label)}
        for number, (labels, size) in enumerate(groups)
        for label in labels * size
    )
    most = data.draw(st.integers(1, len(rows)))
    sample = objective._sample(rows, most, least_groups=1)
    assert sample.equals(rows[rows.group.isin(sample.group)]) and set(sample.label) == set(rows.label)
    assert len(sample) <= most + 9 + 9 + 18  # a group of each kind is there in any case


def test_a_large_split_is_sampled_to_less_than_the_training_split(tmp_path, monkeypatch):
    monkeypatch.setattr(objective, "LEAST_SCORES", 0)
    store = make_store(
        write_synthetic(tmp_path / "drawn", 120, 1, kinds=("Blend",)), tmp_path / "s", ratios=(45, 45, 10)
    )
    (part,), (whole,) = sets_of(store), sets_of(store, ["whole_split"])
    splits = store.manifest.split.value_counts()
    assert 0.6 * splits["train"] < 2 * len(part.stored) + len(part.made_up) <= 0.9 * splits["train"]
    assert len(whole.stored) == splits["val"] and whole.made_up is None


class Sharpness(torch.nn.Linear):
    def forward(self, images):
        detail = images.diff(dim=-1).abs().mean((1, 2, 3))
        return torch.stack([0 * detail, detail], dim=1)


@pytest.mark.parametrize("condition", ["degraded", "downscale:2", "blur:1"])
def test_a_corruption_bites_at_a_small_input_size(condition):
    """These crops are 8 times the model's input, so a corruption before the resize would leave nearly no trace."""
    pixels = np.random.default_rng(0).integers(256, size=(32, 32, 3), dtype=np.uint8).repeat(8, 0).repeat(8, 1)

    class One(SimpleNamespace):
        __len__, __getitem__ = (lambda _: 1), (lambda _, index: pixels)

    crops = One(labels=np.zeros(1), by_video=lambda: [range(1)])
    conditions = ["clean", condition, "degraded_as_stored"]
    clean, damaged, as_stored = score_crops([Scorer(Sharpness(1, 1), 32)], crops, conditions)[0, :, 0]
    assert damaged < 0.5 * clean < as_stored
