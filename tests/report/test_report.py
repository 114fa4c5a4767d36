import base64
import json
import re
import shutil
import unicodedata
from xml.etree import ElementTree

import numpy as np
import pytest

from raybat.commands.evaluations import write_evaluation
from raybat.evaluation.protocol import plan_sets
from raybat.evaluation.results import ModelInfo, Scored
from raybat.evaluation.seen import read_seen
from raybat.report.card import model_card
from raybat.storage import Location
from raybat.training.previews import TILE_SIZE, draw_color_bar

NASTY = "a\x1b[31m\x00\x07\x9b\rb"


@pytest.fixture
def part(store, model):
    """The test split, with Blend trained on and Grid unseen."""
    return plan_sets([store], read_seen(Location.of(model)))[1]


def test_no_control_character_reaches_any_output(part, model, tmp_path):
    part.name = NASTY
    part.crops.rows = part.crops.rows.replace("Grid", NASTY).assign(video=part.crops.rows.video + NASTY)
    part.listed = part.listed.replace("Grid", NASTY)
    config = json.loads((model / "config.json").read_text())
    config["provenance"] |= {"data": NASTY, "command": NASTY}
    folder = shutil.copytree(model, tmp_path / "model")
    (folder / "config.json").write_text(json.dumps(config))
    rng = np.random.default_rng(0)
    scored = [
        Scored(
            ModelInfo(config["trial_id"] + end, method, 0, 0.5, method), part, condition, rng.random(len(part.crops))
        )
        for end, method in (("", "plain"), (NASTY, NASTY))
        for condition in ("clean", "jpeg:50")
    ]
    out = Location.of(tmp_path / "out")
    evaluation = write_evaluation(scored, [], None, out, out / "report.html", faces=False)
    texts = {name: (out / name).read_bytes().decode() for name in out.names() if not name.endswith(".parquet")}
    plots = [base64.b64decode(plot).decode() for plot in re.findall(r'svg\+xml;base64,([^"]+)', texts["report.html"])]
    texts |= {"terminal": str(evaluation), "card": model_card(Location.of(folder), evaluation.results)}
    assert len(texts) == 14 and len(plots) == 3 and all("31m" in text for text in [*texts.values(), *plots])
    for name, text in [*texts.items(), *enumerate(plots)]:
        assert {letter for letter in text if unicodedata.category(letter) == "Cc"} == {"\n"}, name
    for plot in plots:
        ElementTree.fromstring(plot)


def test_the_colour_bar_has_the_maps_colours_from_most_to_least():
    bar = draw_color_bar(0.6, 4)[TILE_SIZE : 2 * TILE_SIZE, 15]
    assert bar[[0, -1]].tolist() == [[253, 231, 37], [68, 1, 84]]  # the ends of viridis
    assert (draw_color_bar(0.6, 4) != draw_color_bar(1, 4)).any()
