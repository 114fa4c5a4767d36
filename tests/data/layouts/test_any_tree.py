"""The guarantees that hold for every layout, on generated trees."""

import tempfile
from pathlib import Path

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from support.media import write_files
from support.training import make_store
from trees import facts, lines_run, read, reading_of, splits_by, write_pictures

from raybat import RaybatError
from raybat.data.layouts.words import meaning_of

CLASS_NAMES = [
    ("real", "fake"),
    ("Real", "FAKE"),
    ("0_real", "1_fake"),
    ("real_images", "fakes"),
    ("RealVideos", "Fake"),
]
SPLIT_NAMES = [
    ("train", "val", "test"),
    ("Training", "Validation", "Testing"),
    ("train_set", "dev_set", "TestSet"),
    ("ffpp-train", "ffpp-valid", "ffpp-holdout"),
    ("train", "eval", "test"),
]
METHODS = ["Face2Face", "SimSwap", "stylegan2"]
LITTER = ["README.md", "notes/list.txt", "Thumbs.db", "real/masks/0.png", "landmarks/0.npy"]


@st.composite
def trees(draw):
    """Each file with its (label, split, method, video), in any order of the levels and any form of the videos."""
    classes, splits = draw(st.sampled_from(CLASS_NAMES)), draw(st.none() | st.sampled_from(SPLIT_NAMES))
    levels = draw(st.permutations(["split", "class", "method"]))
    top, inner = (
        draw(st.sampled_from(["", "my deepfakes/", "real-vs-fake/data/"])),
        draw(st.sampled_from(["", "videos/"])),
    )
    files = {}
    for label in (0, 1):
        form = draw(st.sampled_from(["{}.mp4", "{}/{}.png", "{}_{}.jpg", "{}_frame{}.jpg"]))
        for number, split in enumerate(("train", "val", "test") if splits else [None]):
            for method in METHODS[: 2 + number % 2] if label else [None]:
                parts = {"split": splits and splits[number], "class": classes[label], "method": method}
                folder = top + "".join(f"{parts[level]}/" for level in levels if parts[level]) + inner
                for video in range(4):
                    for frame in range(3):
                        name = f"clip{number}{video}"
                        files[folder + form.format(name, frame)] = label, split, method, folder + name
    return files


@settings(max_examples=60)
@given(trees(), st.sets(st.sampled_from(["preview.png", "stray.xyz", *LITTER])))
def test_any_arrangement_is_read_whole_and_right(files, extras):
    with tempfile.TemporaryDirectory() as folder:
        reading = reading_of(Path(folder), [*files, *extras])
    placed = [file for source in reading.sources for file in source.clip.files]
    assert sorted(placed + reading.no_samples) == sorted([*files, *extras])
    assert {source.clip.path for source in reading.sources if source.skipped} == extras - set(LITTER)
    used = [source for source in reading.sources if not source.skipped]
    assert len(used) == len(set(files.values()))
    for source in used:
        found = source.label, source.split, source.manipulation if source.label else None
        assert {files[file][:3] for file in source.clip.files} == {found}
        assert len({files[file] for file in source.clip.files}) == 1


NAMES = st.sampled_from(["real", "fake", "test", "train", "x", "000", "000_003", "frames", "masks", "c23", "not_real"])
SUFFIXES = st.sampled_from([".mp4", ".png", "_1.png", "_2.png", ".txt", ".bin"])


@settings(max_examples=150)
@given(st.sets(st.builds(lambda parts, end: "/".join(parts) + end, st.lists(NAMES, min_size=1, max_size=4), SUFFIXES)))
def test_whatever_the_tree_it_is_refused_or_every_file_is_accounted_for(paths):
    paths |= {f"{kind}/{n}.mov" for kind in ("real", "fake") for n in range(12)}
    with tempfile.TemporaryDirectory() as folder:
        try:
            reading = reading_of(Path(folder), paths)
        except RaybatError:
            assume(False)
    assert sorted([file for source in reading.sources for file in source.clip.files] + reading.no_samples) == sorted(
        paths
    )
    assert len({source.clip.path for source in reading.sources}) == len(reading.sources)
    for source in (source for source in reading.sources if not source.skipped):
        assert ("real", "fake")[source.label] in source.clip.files[0].split("/")[:-1]


@pytest.mark.parametrize(
    ("name", "label", "split"),
    [
        *[
            (name, None, "test")
            for name in ("test", "TestSet", "testset", "Test Data", "hold-out", "held_out", "test1")
        ],
        *[("real_test", 0, "test"), ("fake train", 1, "train"), ("training_fake", 1, "train")],
        *[
            (name, None, None)
            for name in ("contest", "realistic", "not_real", "real-vs-fake", "whichisreal", "train_test")
        ],
    ],
)
def test_what_a_name_says(name, label, split):
    assert (meaning_of(name).label, meaning_of(name).split) == (label, split)


@pytest.mark.parametrize("name", ["not_real", "unreal", "realistic", "photo_real", "non-fake", "real_esrgan"])
def test_a_class_that_only_contains_real_or_fake_is_refused_by_name(tmp_path, name):
    with pytest.raises(RaybatError, match=f"{name} contains 'real' or 'fake'"):
        read(tmp_path, [*(f"{kind}/{n}.mp4" for kind in ("real", "fake") for n in range(9)), f"{name}/a.mp4"])


def test_such_names_are_methods_inside_a_class(tmp_path):
    _, sources, _ = read(tmp_path, ["fake/real_esrgan/a.mp4", "fake/whichisreal/a.mp4", "real/test_drive/a.mp4"])
    assert facts(sources, "manipulation", "split") == [("real_esrgan", None), ("whichisreal", None), ("real", None)]


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        (["fake/a.mp4", *(f"other/{n}.mp4" for n in range(4))], "4 of 11 files cannot be placed, such as other/0.mp4"),
        (["fake/a.mp4", *(f"fake/{n}.cr3" for n in range(4))], "4 of 11 files cannot be placed"),
        (["swapped/a.mp4"], "No fake file can be used"),
        (["fake/all.zip"], "No fake file can be used"),
    ],
)
def test_a_tree_that_is_not_understood_is_refused_with_what_was(tmp_path, more, cause):
    with pytest.raises(RaybatError, match=rf"(?s)read as folders.*real/0\.mp4.*{cause}"):
        read(tmp_path, [*(f"real/{n}.mp4" for n in range(6)), *more])


@pytest.mark.parametrize("form", ["{kind}/{n:05}/0.png", "{kind}/v{n}_0.png", "{kind}/m/{n}/{n}.mp4"])
def test_reading_takes_work_in_proportion_to_the_tree(tmp_path, form):
    def lines(count):
        files = ["deepfake-set/" + form.format(kind=kind, n=n) for kind in ("real", "fake") for n in range(count)]
        write_files(tmp_path / str(count), [*files, *(f"deepfake-set/more/{n}/a.mp4" for n in range(count // 5))])
        return lines_run(lambda: reading_of(tmp_path / str(count)))[1]

    assert lines(400) < 4.4 * lines(100)


def test_one_class_alone_is_a_data_set(tmp_path):
    assert facts(read(tmp_path, ["real/a.mp4"])[1], "label") == [(0,)]


def test_splits_in_the_names_of_files(tmp_path):
    files = [f"{kind}/{split}_{n:02}.mp4" for kind in ("fake", "real") for split in ("test", "train") for n in range(2)]
    assert [source.split for source in read(tmp_path, files)[1].values()] == ["test", "test", "train", "train"] * 2


def test_the_reading_is_printed_before_anything_is_cut(tmp_path, caplog):
    def fan_out(*_):
        raise KeyboardInterrupt

    from raybat.data.preparation import Location, Recipe, prepare_store

    write_files(tmp_path / "set", ["test/real/000/1.png", "test/fake/SimSwap/000_003.mp4", "test/fake/masks/0.png"])
    with caplog.at_level("INFO"), pytest.raises(KeyboardInterrupt):
        prepare_store(Location.of(tmp_path / "set"), Location.of(tmp_path / "store"), Recipe(), fan_out)
    lines = [" ".join(line.split()) for line in caplog.text.splitlines()]
    assert "test real 1 a folder of frames test/real/000" in lines
    assert "test fake SimSwap 1 a video file test/fake/SimSwap/000_003.mp4" in lines
    assert "1 not samples (masks, lists and the like), such as test/fake/masks/0.png." in lines


def test_one_stray_picture_changes_nothing_else(tmp_path):
    frames = [
        f"{kind}/{n:03}{to}/{f}.png" for kind, to in (("real", ""), ("fake", "_500")) for n in range(8) for f in "01"
    ]
    _, sources, _ = read(tmp_path, [*frames, "real/preview.png"])
    assert len(sources) == 17 and set(facts(sources, "manipulation")) == {("real",), ("fake",)}


@pytest.mark.parametrize("form", ["{kind}/{name}/{n}.png", "{kind}/{name}_{n}.png", "{kind}/{name}/img ({n}).png"])
def test_pixels_tell_frames_from_stills_that_only_lie_together(tmp_path, form):
    pictures = {}
    for n in range(14):
        pictures[form.format(kind="real", name="talk", n=n)] = (0, n)
        pictures[form.format(kind="real", name="flickr", n=n)] = (10 + n, 0)
        pictures[form.format(kind="fake", name="gan", n=n)] = (30 + n, 0)
    _, sources, _ = read(write_pictures(tmp_path, pictures))
    assert len(sources) == 29 and len(sources["real/talk"].clip.files) == 14
    assert {source.manipulation for source in sources.values() if source.label} == {
        "gan" if "}/{n" in form[8:] or "img" in form else "fake"
    }


def test_a_large_folder_of_stills_among_videos(tmp_path):
    pictures = {f"real/{video:03}/{n}.png": (video, n) for video in range(9) for n in range(2)}
    pictures |= {f"real/999/{n}.png": (20 + n, 0) for n in range(33)}
    assert len(read(write_pictures(tmp_path, pictures))[1]) == 9 + 33


def test_frames_side_by_side_in_given_splits_leave_only_the_test_copy(tmp_path):
    pictures = {}
    for number, split in enumerate(("Train", "Val", "Test")):
        for video in (0, 1, 10 + number):
            # The pixels are unrelated, so that the names alone must show it.
            pictures[f"{split}/real/id{video}_0000_face_{number}.jpg"] = (len(pictures), 0)
            pictures[f"{split}/fake/id{video}_id9_0000_face_{number}.jpg"] = (len(pictures), 0)
    store = make_store(write_pictures(tmp_path / "set", pictures), tmp_path / "store")
    found = splits_by(store, lambda path: path.split("/")[2].split("_")[0])
    assert found == {"id0": {"test"}, "id1": {"test"}, "id10": {"train"}, "id11": {"val"}, "id12": {"test"}}


@pytest.mark.parametrize("name", ["7b043c0f34", "anna_raw", "MVI_C40"])
def test_a_videos_name_gives_no_compression(tmp_path, name):
    _, sources, _ = read(tmp_path, [f"c23/real/{video}/{n}.png" for video in ("a", "b", "c", name) for n in "01"])
    assert facts(sources, "compression") == [("c23",)] * 4


@pytest.mark.parametrize(
    "form", ["fake/sd/{batch}/{n}.png", "fake/batch{batch}_{n}.png", "fake/2024-05-0{batch}/{n}.png"]
)
def test_numbered_batches_of_stills_are_no_videos(tmp_path, form):
    pictures = {form.format(batch=batch, n=n): (10 * batch + n, 0) for batch in range(4) for n in range(10)}
    assert len(read(write_pictures(tmp_path, pictures))[1]) == 40


@pytest.mark.parametrize("form", ["frame{n}_{video}.png", "{video}/0/{n}.png", "{video}/aligned/{n}.png"])
@pytest.mark.parametrize(("real", "fake"), [("{:03}", "{:03}_50{}"), ("talk{}x", "talk{}x_swap{}")])
def test_a_video_is_known_wherever_its_name_stands(tmp_path, form, real, fake):
    videos = [(kind, name.format(n, n)) for kind, name in (("real", real), ("fake", fake)) for n in range(9)]
    _, sources, groups = read(
        tmp_path, [f"{kind}/" + form.format(video=name, n=n) for kind, name in videos for n in range(3)]
    )
    assert len(sources) == 18 and len(set(groups.values())) == 9
    assert set(facts(sources, "manipulation")) == {("real",), ("fake",)}


@pytest.mark.parametrize(("test_frames", "groups"), [([3], 4), ([0, 1], 8)])
def test_a_numbered_video_in_two_splits_is_one_if_its_frames_go_on(tmp_path, test_frames, groups):
    frames = {"train": range(3), "test": test_frames}
    files = [f"{split}/real/{video}_frame{n}.jpg" for split, own in frames.items() for video in range(4) for n in own]
    assert len(set(read(tmp_path, files)[2].values())) == groups


def test_originals_inside_a_fake_folder_are_refused(tmp_path):
    with pytest.raises(RaybatError, match="fake/7/original lies in both"):
        read(tmp_path, ["fake/7/original/0.jpg", "fake/7/swapped/0.jpg", "real/1.jpg"])
