import json

import pytest
from trees import facts, read, reading_of, write_pictures

from raybat import RaybatError

MEDIA = ["v/a.mp4", "v/b.mp4", "v/c.mp4"]


def listed(tmp_path, table, media=MEDIA):
    return read(tmp_path, media, {"list.csv": table}, "list.csv")


@pytest.mark.parametrize("column", ["split", "Set", "subset", "set_name", "Partition", "usage", "dataset"])
def test_a_split_column_of_any_name(tmp_path, column):
    _, sources, _ = listed(tmp_path, f"path,label,{column}\nv/a.mp4,0,Training\nv/b.mp4,1,dev\nv/c.mp4,1,hold-out")
    assert facts(sources, "split", "collection") == [("train", ""), ("val", ""), ("test", "")]


def test_a_column_that_says_whether_a_row_is_for_testing(tmp_path):
    _, sources, _ = listed(tmp_path, "file,is_real,is_test\nv/a.mp4,TRUE,0\nv/b.mp4,false,1")
    assert facts(sources, "label", "split") == [(0, "train"), (1, "test")]


def test_unread_columns_and_tables_are_named(tmp_path):
    tables = {"list.csv": "path,label,camera,fold\nv/a.mp4,0,x,1", "fps.csv": "name,fps\na,25"}
    text = str(reading_of(tmp_path, MEDIA[:1], tables))
    assert "Columns of list.csv that are not read: camera, fold." in text and "fps.csv needs a first row" in text


@pytest.mark.parametrize(
    "table",
    ["sep=;\npath;label\nv/a.mp4;1,0\n", "\ufeffsep=|\r\npath|label\r\nv/a.mp4|1\r\n", "path,label\nv/a.mp4,1.00,,\n"],
)
def test_as_spreadsheets_save_it(tmp_path, table):
    assert facts(listed(tmp_path, table)[1], "label") == [(1,)]


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ("path,label\nv/a.mp4,0,test", "line 2 has 3 cells"),
        ("path,label,Label\nv/a.mp4,0,1", "two columns are called label"),
        ("path,class\nv/a.mp4,0", "is 1 real or fake in 'class'"),
        ("path,label,a,b\nv/a.mp4,0,train,test", "a and b both hold splits"),
        ("path,label,set\nv/a.mp4,0,train\nv/b.mp4,1,tset", "line 3: the split 'tset'"),
        ("path,label\nv/a.mp4,not real", "the label 'not real'"),
    ],
)
def test_a_doubtful_list_is_refused(tmp_path, table, cause):
    with pytest.raises(RaybatError, match=cause):
        listed(tmp_path, table)


@pytest.mark.parametrize("source", ["", "metadata.csv"])
@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ("train/fake/a.jpg,0,train\ntest/real/b.jpg,1,test", r"metadata\.csv calls .*fake/a\.jpg real"),
        ("train/fake/a.jpg,1,test\ntest/real/b.jpg,0,train", r"real/b\.jpg in the train split, but it lies in a test"),
    ],
)
def test_a_list_that_contradicts_its_folders_is_refused(tmp_path, source, rows, cause):
    with pytest.raises(RaybatError, match=cause):
        read(
            tmp_path,
            ["train/fake/a.jpg", "test/real/b.jpg"],
            {"metadata.csv": f"file_name,label,split\n{rows}"},
            source,
        )


def test_folders_say_what_the_list_does_not_and_unlisted_files_are_read_too(tmp_path):
    media = ["test/fake/SimSwap/000_003.mp4", "test/real/000.mp4", "train/real/001.mp4"]
    _, sources, _ = read(tmp_path, media, {"list.csv": f"path,label\n{media[0]},1\n{media[1]},0"})
    assert facts(sources, "manipulation", "split", "identities") == [
        ("SimSwap", "test", ("ffpp:000", "ffpp:003")),
        ("real", "test", ("ffpp:000",)),
        ("real", "train", ("ffpp:001",)),
    ]


def test_identity_and_dataset_columns(tmp_path):
    table = "path,label,identity,dataset\nv/a.mp4,0,Ann,A\nv/b.mp4,1,ann + Bo,A\nv/c.mp4,0,Cy,B"
    _, sources, groups = listed(tmp_path, table)
    assert facts(sources, "identities", "collection") == [
        (("person:ann",), "A"),
        (("person:ann", "person:bo"), "A"),
        (("person:cy",), "B"),
    ]
    assert list(groups.values()) == ["person:ann", "person:ann", "person:cy"]


@pytest.mark.parametrize("form", ["f/{video:03}/{n}.png", "f/clip{video}_{n}.png"])
def test_frames_listed_a_row_each_are_one_video(tmp_path, form):
    pictures = {form.format(video=video, n=n): (video, n) for video in range(4) for n in range(3)}
    rows = [f"{path},{video % 2}" for path, (video, _) in pictures.items()]
    _, sources, _ = listed(write_pictures(tmp_path, pictures), "\n".join(["path,label", *rows]), [])
    assert [len(source.clip.files) for source in sources.values()] == [3] * 4


def test_a_video_whose_frames_a_list_spreads_over_splits_stays_one_group(tmp_path):
    frames = [f"f/007/{n}.png" for n in range(4)]
    rows = [f"{path},0,{split}" for path, split in zip(frames, ["train", "train", "test", "test"], strict=True)]
    _, sources, groups = listed(tmp_path, "\n".join(["path,label,split", *rows]), frames)
    assert facts(sources, "split", "manipulation") == [("train", "real"), ("test", "real")]
    assert len(set(groups.values())) == 1


def test_a_column_names_the_video_of_each_frame(tmp_path):
    table = "path,label,video\nx.png,0,a\ny.png,0,a\nz.png,0,b"
    _, sources, _ = listed(tmp_path, table, ["x.png", "y.png", "z.png"])
    assert [source.clip.files for source in sources.values()] == [("x.png", "y.png"), ("z.png",)]


def test_lists_in_a_folder_of_their_own_whose_paths_start_elsewhere(tmp_path):
    tables = {"splits/train.csv": "path\nreal/a.mp4\nfake/b.mp4", "splits/test.csv": "path\nreal/c.mp4"}
    _, sources, _ = read(tmp_path, ["data/fake/b.mp4", "data/real/a.mp4", "data/real/c.mp4"], tables)
    assert facts(sources, "label", "split") == [(1, "train"), (0, "train"), (0, "test")]


def test_splits_as_text_files(tmp_path):
    lists = {"train.txt": "real/a.mp4 0\nfake/a.mp4 1\n", "test.txt": "real\\b.mp4 0\r\n"}
    _, sources, _ = read(tmp_path, ["fake/a.mp4", "real/a.mp4", "real/b.mp4"], lists)
    assert facts(sources, "split") == [("train",), ("train",), ("test",)]


def bench(tmp_path, classes, splits=("test",), stills=False):
    content, media = {}, []
    for name in classes:
        for n in range(3):
            media.append(f"DF40/m/c{classes.index(name)}/{n}{'' if stills else '/0'}.png")
            for split in splits:
                content.setdefault(name, {}).setdefault(split, {})[str(n)] = {"frames": [f"sets/{media[-1]}"]}
    return read(tmp_path, media, {"dataset_json/m.json": json.dumps({"m": content})}, "dataset_json/m.json")[1]


@pytest.mark.parametrize("stills", [False, True])
def test_only_the_last_word_of_a_class_gives_its_label(tmp_path, stills):
    sources = bench(tmp_path, ["whichisreal_Real", "whichisreal_Fake"], stills=stills)
    assert facts(sources, "label", "manipulation", "skipped") == [(0, "real", "")] * 3 + [(1, "whichisreal", "")] * 3


@pytest.mark.parametrize("name", ["whichisreal", "RealisticVision", "not_real"])
def test_a_class_that_only_contains_real_is_refused(tmp_path, name):
    with pytest.raises(RaybatError, match=f"the class '{name}'"):
        bench(tmp_path, ["x_Real", name])


def test_a_validation_list_that_repeats_the_training_list_leaves_something_to_train_on(tmp_path):
    assert set(facts(bench(tmp_path, ["DFDC_Real", "DFDC_Fake"], ("train", "val")), "split")) == {("train",)}


@pytest.mark.parametrize(
    "table",
    [
        "path,label,manipulation\nv/a.mp4,1,real\nv/b.mp4,0,SimSwap",
        "path,label,method\nv/a.mp4,1,\nv/b.mp4,0,SimSwap",
        "path,label,class\nv/a.mp4,1,original\nv/b.mp4,0,manipulated",
        "path,label\nv/real_0.mp4,1\nv/fake_0.mp4,0",
    ],
)
def test_numbers_that_the_lists_own_words_contradict_are_refused(tmp_path, table):
    media = [*MEDIA, "v/real_0.mp4", "v/fake_0.mp4"]
    with pytest.raises(RaybatError, match="line 2: the label 1 contradicts"):
        listed(tmp_path, table, media)
    mended = table.replace(",1", ",x").replace(",0", ",1").replace(",x", ",0")
    assert sorted(facts(listed(tmp_path, mended, media)[1], "label")) == [(0,), (1,)]


@pytest.mark.parametrize("start", ["/content/drive/set/{}/", "data/{}/", ""])
def test_paths_from_another_machine_are_found_by_their_endings(tmp_path, start):
    tables = {
        "train.csv": f"path,label\n{start.format('real')}a.mp4,0",
        "test.csv": f"path,label\n{start.format('fake')}b.mp4,1",
    }
    assert facts(read(tmp_path, ["fake/b.mp4", "real/a.mp4"], tables)[1], "split", "skipped") == [
        ("test", ""),
        ("train", ""),
    ]


@pytest.mark.parametrize(
    ("name", "cause"), [("a.mp4", "could be fake/a.mp4 or real/a.mp4"), ("z.mp4", "none of its files")]
)
def test_a_split_list_whose_files_cannot_be_found_is_refused(tmp_path, name, cause):
    with pytest.raises(RaybatError, match=cause):
        read(tmp_path, ["fake/a.mp4", "real/a.mp4"], {"test.csv": f"path,label\n{name},0"})


def test_keys_as_r_and_pandas_write_them(tmp_path):
    _, _, groups = listed(tmp_path, "path,label,group,identity\nv/a.mp4,0,NA,3\nv/b.mp4,1,NA,3.0\nv/c.mp4,0,NA,nan")
    assert list(groups.values()) == ["person:3", "person:3", "c"]


DFDC_HEADER = "videoname,label,original"


@pytest.mark.parametrize(
    "files",
    [
        {"List_of_testing_videos.txt": "1 Celeb-real/id1_0000.mp4"},
        {"splits.json": '{"train": ["id0_0000", "id0_id2_0000"], "test": ["real/id1_0000.jpg"]}'},
        {"lists/test.lst": "id1_0000.jpg"},
        {"metadata.csv": f"{DFDC_HEADER},split\nid0_0000.mp4,REAL,,train\nid1_0000.mp4,REAL,,test"},
        {"train.csv": f"{DFDC_HEADER}\nid0_0000.mp4,REAL,", "test.csv": f"{DFDC_HEADER}\nid1_0000.mp4,REAL,"},
    ],
    ids=lambda files: next(iter(files)),
)
def test_a_given_test_split_holds_for_crops_that_were_sorted_into_classes(tmp_path, files):
    _, sources, _ = read(tmp_path, ["fake/id0_id2_0000.jpg", "real/id0_0000.jpg", "real/id1_0000.jpg"], files)
    assert [(source.split == "test", source.skipped) for source in sources.values()] == [(False, "")] * 2 + [(True, "")]


@pytest.mark.parametrize("name", ["test.jsonl", "splits/test.xlsx", "List_of_testing_videos.txt"])
def test_a_split_that_cannot_be_read_is_not_drawn_anew(tmp_path, name):
    with pytest.raises(RaybatError, match=name):
        read(tmp_path, ["fake/a.mp4", "real/b.mp4"], {name: ""})
