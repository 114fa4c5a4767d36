"""Training that starts from a raybat model."""

from dataclasses import replace

import pytest
import torch
from support.training import CPU, TINY, make_job, make_store

import raybat
from raybat import RaybatError
from raybat.config import make_settings
from raybat.data.selection import select
from raybat.evaluation.protocol import plan_sets
from raybat.evaluation.seen import read_seen, without_trained
from raybat.models.detector import new_detector
from raybat.models.saved import load_model
from raybat.storage import Location
from raybat.training.loop import train_epochs


@pytest.mark.parametrize("layers", ["all", "norm"])
def test_the_first_step_has_the_models_own_scores(model, layers):
    start, images = load_model(model).detector, torch.rand(2, 3, 32, 32)
    detector = new_detector(make_settings(TINY | {"seed": 5, "train_layers": layers}), start).place(CPU).eval()
    torch.testing.assert_close(detector(images), start(images))
    assert all(weight.requires_grad for weight in detector.parameters()) == (layers == "all")


def test_the_new_model_inherits_what_the_old_one_saw(model, store, strangers, tmp_path):
    job = replace(
        make_job(strangers, tmp_path, method="plain", epochs=1, train_on="", lr=1e-9), initial_model=Location.of(model)
    )
    list(train_epochs(job, CPU))
    new, old = (load_model(folder).detector.head.weight for folder in (tmp_path, model))
    torch.testing.assert_close(new, old)
    seen = read_seen(Location.of(tmp_path / "epoch-0001"))
    assert plan_sets([store], seen)[1].exposures == {"Blend": "trained on", "Grid": "unseen"}
    assert seen.excludes(plan_sets([store], seen)[0].crops).all()


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"backbone": "resnet18"}, "the model of init_from has test_"),
        ({"init_from": "nowhere"}, "nowhere does not exist"),
    ],
)
def test_mistakes_are_refused_before_anything_starts(model, store, tmp_path, settings, cause):
    with pytest.raises(RaybatError, match=cause):
        raybat.train(store, tmp_path / "run", settings={"init_from": model} | settings)


def test_what_the_starting_model_was_trained_on_is_not_validated_on(model, store, raw, tmp_path):
    def validated(own):
        data = without_trained(select([own], make_settings(TINY)), read_seen(Location.of(model)))
        (crops,) = data.validation.values()
        return set(crops.rows.video)

    def videos(own, split):
        return set(own.manifest.query("split == @split and manipulation != 'Grid'").video)

    resplit, again = (
        make_store(raw, tmp_path / "resplit", seed=1, ratios=(25, 50, 25)),
        make_store(raw, tmp_path / "again"),
    )
    assert validated(store) == validated(again) == videos(store, "val")
    assert validated(resplit) == videos(resplit, "val") - videos(store, "train") != videos(resplit, "val")
