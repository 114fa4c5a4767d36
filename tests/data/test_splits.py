from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.media import write_files
from trees import lines_run

from raybat.data.layouts import names
from raybat.data.layouts.split_lists import apply_split_lists, read_split_lists
from raybat.data.sources import Clip, Source
from raybat.data.splits import assign_splits
from raybat.storage import Location

RATIOS = (60, 20, 20)
swaps = st.lists(st.tuples(st.integers(0, 60), st.integers(0, 60)), min_size=1, max_size=30, unique=True)


def video(stem, split=None):
    return Source(Clip(f"{stem}.mp4", ("x",)), int("_" in stem), "", "", *names.faceforensics(stem)[:2], split)


def videos(pairs):
    return [video(stem) for stem in sorted({s for a, b in pairs for s in (f"{a:03d}", f"{a:03d}_{b:03d}")})]


def splits_of(sources, earlier=None, seed=0):
    assigned = zip(sources, assign_splits(sources, RATIOS, seed, earlier or {}), strict=True)
    return {source.clip.path: own.split for source, own in assigned if not source.skipped and not own.excluded}


@given(swaps, swaps, st.integers(0, 9))
def test_no_person_is_ever_in_two_splits_and_no_video_moves(old, new, seed):
    before = splits_of(videos(old), seed=seed)
    after = splits_of(videos(old + new), before, seed)
    assert before.items() <= after.items()
    people = {(person, split) for path, split in after.items() for person in path[:-4].split("_")}
    assert max(Counter(person for person, _ in people).values()) == 1


def test_splits_follow_the_ratios_and_agree_between_stores():
    large, small = (splits_of(videos([(n, n + 500) for n in range(count)])) for count in (100, 50))
    assert small.items() <= large.items()
    assert [Counter(large.values())[split] / 2 for split in ("train", "val", "test")] == pytest.approx(RATIOS, abs=2)
    assert splits_of(videos([(n, n + 500) for n in range(100)]), seed=1) != large


@pytest.mark.parametrize("seed", range(8))
def test_three_groups_fill_three_splits(seed):
    assert len(set(splits_of(videos([(7, 507), (20, 520), (28, 528)]), seed=seed).values())) == 3


def test_with_only_a_test_list_validation_comes_from_the_rest():
    sources = [video("900", "test"), video("900_901"), *videos([(n, n + 500) for n in range(20)])]
    assigned = assign_splits(sources, RATIOS, 0, {})
    assert assigned[1].excluded == "shares footage with a test video: 900.mp4"
    assert {source.split for source in assigned[2:]} == {"train", "val"}


def test_split_lists_that_overlap_are_mended(tmp_path):
    pairs = {
        "train": '[["000", "003"], ["001", "002"], [4, 5]]',
        "val": '[["006", "007"]]',
        "test": '[["006", "007"], ["001", "002"]]',
    }
    lists = read_split_lists(Location.of(write_files(tmp_path, {f"{k}.json": v for k, v in pairs.items()})))
    sources = [video(stem) for stem in ("000_003", "001", "004", "006", "555")]
    assert apply_split_lists(sources, lists)
    found = splits_of(sources)
    assert (found["001.mp4"], found["006.mp4"]) == ("test", "test") and "555.mp4" not in found
    assert {found["000_003.mp4"], found["004.mp4"]} <= {"train", "val"}
    assert not apply_split_lists([video("555")], lists)


def test_a_new_video_that_would_join_two_splits_is_excluded_alone():
    before = {"001.mp4": "train", "002.mp4": "test"}
    sources = [video("001"), video("001_002"), video("002")]
    assert splits_of(sources, before) == before


def test_the_same_number_does_not_exclude_a_file_that_a_store_has_in_another_split():
    before = {"a/3.jpg": "train", "b/3.jpg": "test"}
    assert splits_of([Source(Clip.of_file(path), 0, links=("3",)) for path in before], before) == before


def test_one_large_group_across_two_splits_takes_linear_work():
    def lines(count):
        sources = [
            Source(Clip.of_file(f"{n}.jpg"), n % 2, links=("a",), split="train" if n < 0.8 * count else "test")
            for n in range(count)
        ]
        assigned, count_of_lines = lines_run(lambda: assign_splits(sources, RATIOS, 0, {}))
        assert sum(bool(own.excluded) for own in assigned) == 0.8 * count
        return count_of_lines

    assert lines(800) < 4.2 * lines(200)
