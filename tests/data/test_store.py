"""A store heals, wastes no disk, and keeps what a run has pinned."""

import os
import pickle
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support.formats import extract_format_fixture
from support.media import write_images
from support.training import make_store
from trees import random_names, write_pictures

import raybat
from raybat import RaybatError
from raybat.data import cutting
from raybat.data.media.images import png
from raybat.data.preparation import Recipe, prepare_store
from raybat.data.store import Crops, Store
from raybat.storage import Location


def images(start, stop):
    return [f"{kind}/{number}.png" for kind in ("real", "fake") for number in range(start, stop)]


def pixels(store):
    crops = Crops(store, store.manifest)
    return {video: crops[index].tobytes() for index, video in enumerate(crops.rows.video)}


def disk(folder):
    return sum(file.stat().st_size for file in (folder / "store").rglob("*") if file.is_file())


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setattr(cutting, "SHARD_CROPS", 4)
    return write_images(tmp_path / "set", images(0, 10))


@pytest.mark.parametrize(
    "harm", [lambda file: os.truncate(file, file.stat().st_size - 50), Path.unlink], ids=["cut", "gone"]
)
@pytest.mark.parametrize("pattern", ["crops/*.rgb", "crops/*.json", "manifest.parquet", "videos.parquet"])
def test_inspect_finds_damage_and_prepare_mends_it(source, tmp_path, pattern, harm):
    before = make_store(source, tmp_path / "store")
    expected, file = pixels(before), next((tmp_path / "store").glob(pattern))
    harm(file)
    try:
        said = str(raybat.inspect(before.place))
    except RaybatError as error:
        said = str(error)
    assert "Repeat its raybat prepare" in said and (file.name in said or "The record of 4 videos" in said)
    after = make_store(source, tmp_path / "store")
    assert after.info.fingerprint == before.info.fingerprint and pixels(after) == expected
    assert not raybat.inspect(after.place).damage
    assert {file.stem for file in (tmp_path / "store").glob("crops/*.rgb")} == set(after.manifest.shard)


def test_a_grown_store_that_loses_its_tables_and_description_keeps_its_splits(tmp_path):
    make_store(write_pictures(tmp_path / "set", random_names(range(12), [0], 1)), tmp_path / "store")
    before = make_store(write_pictures(tmp_path / "set", random_names(range(16), [1], 2)), tmp_path / "store").manifest
    for name in ("manifest.parquet", "videos.parquet", "store.json"):
        os.truncate(tmp_path / "store" / name, 10)
    assert make_store(tmp_path / "set", tmp_path / "store").manifest.split.equals(before.split)


def test_files_that_could_not_be_reached_are_tried_again(source, tmp_path):
    def with_an_outage(*work):
        for number, clips in enumerate(cutting.one_by_one(*work)):
            yield clips
            if number == 1:
                source.rename(tmp_path / "away")

    with pytest.raises(RaybatError, match=r"12 of 20 files .* could not be reached"):
        prepare_store(Location.of(source), Location.of(tmp_path / "store"), Recipe(), with_an_outage)
    (tmp_path / "away").rename(source)
    (source / "real/late.png").symlink_to(tmp_path / "late.png")
    assert len(make_store(source, tmp_path / "store").manifest) == 20
    write_images(tmp_path, ["late.png"])
    assert len(make_store(source, tmp_path / "store").manifest) == 21


def test_a_fault_of_the_content_is_remembered(source, tmp_path):
    (source / "real/bad.png").write_text("no picture")
    first = make_store(source, tmp_path / "store")
    assert prepare_store(Location.of(source), first.place, Recipe(), fan_out=None).info == first.info


def test_new_times_on_the_same_files_cost_no_disk(source, tmp_path):
    info, size = make_store(source, tmp_path / "store").info, disk(tmp_path)
    for file in source.rglob("*.png"):
        os.utime(file, (1e9, 1e9))
    assert make_store(source, tmp_path / "store").info == info and disk(tmp_path) == size


@pytest.mark.parametrize("pinned", [False, True])
def test_superseded_shards_go_unless_a_run_has_pinned_them(source, tmp_path, pinned):
    before = make_store(source, tmp_path / "store")
    expected = pixels(before)
    if pinned:
        before.pin()
    for side in (42, 44):
        after = make_store(write_images(source, images(0, 10), side), tmp_path / "store")
    assert len(list((tmp_path / "store").glob("crops/*.rgb"))) == (10 if pinned else 5)
    if pinned:
        assert pixels(Store(after.place, before.info.fingerprint)) == expected
    else:
        with pytest.raises(RaybatError, match="does not hold the contents"):
            Store(after.place, before.info.fingerprint)


def test_a_worker_that_starts_after_the_store_grew_gets_the_old_contents(source, tmp_path):
    before = make_store(source, tmp_path / "store")
    sent, expected = pickle.dumps(before), pixels(before)
    before.pin()
    grown = make_store(write_images(source, images(10, 14)), tmp_path / "store")
    assert len(grown.manifest) == 28 and pixels(pickle.loads(sent)) == expected
    (tmp_path / f"store/crops/{before.manifest.shard[0]}.rgb").unlink()
    make_store(source, tmp_path / "store")
    assert pixels(pickle.loads(sent)) == expected


def test_a_read_only_store_can_be_inspected(source, tmp_path, monkeypatch):
    store, write = make_store(source, tmp_path / "store"), Location.write_bytes

    def refuse(file, content):  # permissions would not stop root
        if file.uri.startswith(store.place.uri):
            raise OSError(30, "Read-only file system")
        write(file, content)

    monkeypatch.setattr(Location, "write_bytes", refuse)
    store.pin()
    assert raybat.inspect(store.place).sheet.exists()


@pytest.mark.skipif(not os.path.exists("/proc/self/io"), reason="needs Linux's count of disk reads")
def test_a_cold_read_costs_the_crops_own_bytes(tmp_path):
    store = make_store(write_images(tmp_path / "set", images(0, 20), side=256), tmp_path / "store")
    crops = Crops(store, store.manifest)
    for shard in (tmp_path / "store").glob("crops/*.rgb"):
        with shard.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def read():
        return int(re.search(r"\bread_bytes: (\d+)", Path("/proc/self/io").read_text())[1])

    start = read()
    size = sum(crops[index].size for index in (0, 13, 27))
    assert read() - start < 1.2 * size


def test_the_shortcut_warning_allows_for_chance(tmp_path):
    def audit(name, real_sides, fake_sides):
        for kind, sides in (("real", real_sides), ("fake", fake_sides)):
            for number, side in enumerate(sides):
                write_images(tmp_path / name, [f"{kind}/{number}.png"], side)
        return raybat.inspect(make_store(tmp_path / name, tmp_path / f"{name}-store").place)

    by_chance, clear = audit("a", range(40, 60), range(46, 64, 2)), audit("b", [40] * 10, [48] * 10)
    assert by_chance.shortcuts.resolution[0] > 0.7 and "Warning" not in str(by_chance)
    assert clear.shortcuts.resolution.tolist() == [1] and "Warning" in str(clear)
    assert clear.counts.crops.sum() == 20


def test_control_characters_in_names_do_not_reach_the_terminal(tmp_path):
    store = make_store(write_images(tmp_path / "set", ["real/a.png", "fake/a\x1b[31mb/c.png"]), tmp_path / "store")
    assert "a?[31mb" in str(raybat.inspect(store.place)) and "\x1b" not in str(raybat.inspect(store.place))


def test_a_store_of_format_1_grows_and_keeps_its_splits_and_its_old_contents(tmp_path):
    old = Store(shutil.copytree(extract_format_fixture(1) / "store", tmp_path / "store"))
    crops, expected = Crops(old, old.manifest), pixels(old)
    for index, video in enumerate(crops.rows.video):
        Location.of(tmp_path / "synthetic" / video / "0.png").write_bytes(png(crops[index]))
    write_pictures(tmp_path / "synthetic", {"real/person900/0.png": (1,)})
    new = make_store(tmp_path / "synthetic", tmp_path / "store")
    assert new.info.format == 2 and new.id == old.id and len(new.manifest) == len(old.manifest) + 1
    assert len(pd.merge(old.manifest, new.manifest, on=["video", "split", "shard", "offset"])) == len(old.manifest)
    assert pixels(Store(new.place, old.info.fingerprint)) == expected


def test_stills_that_a_store_holds_apart_stay_so_and_stop_leaking(tmp_path, monkeypatch):
    from raybat.data import preparation
    from raybat.data.layouts import frames

    pictures = {f"real/clip{video}_{n}.png": (video, n) for video in range(6) for n in range(5)}
    source = write_pictures(tmp_path / "set", pictures)
    with monkeypatch.context() as blind:
        blind.setattr(frames, "_verdicts", lambda root, clips, trust: [False] * len(clips))
        blind.setattr(preparation, "find_matches", lambda *_: [])
        before = make_store(source, tmp_path / "store").manifest
    after = make_store(source, tmp_path / "store").manifest
    assert len(before.merge(after, on=["video", "split"])) == len(after) < len(before)
    assert after.groupby(after.video.str[:10]).split.nunique().max() == 1
    assert (after.split == "test").sum() == (before.split == "test").sum()
    np.testing.assert_array_equal(make_store(source, tmp_path / "store").manifest.video, after.video)


def test_a_split_that_the_data_set_now_contradicts_is_refused(source, tmp_path):
    trained = make_store(source, tmp_path / "store").manifest.query("split == 'train'").video.iloc[0]
    (source / "list.csv").write_text(f"path,split\n{trained},test\n")
    with pytest.raises(RaybatError, match="splits never move"):
        make_store(source, tmp_path / "store")
