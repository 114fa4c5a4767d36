import json

import pytest
from trees import facts, read

from raybat import RaybatError

SAVED_AS = {
    "clean": str,
    "byte-order mark": lambda text: "\ufeff" + text,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "upper case": str.upper,
    "blank rows": lambda text: "\n" + text.replace("\n", "\n\n"),
}
any_saving = pytest.mark.parametrize("saved", SAVED_AS.values(), ids=SAVED_AS.keys())


def test_faceforensics_keeps_methods_and_compressions_apart_and_skips_masks(tmp_path):
    fakes = [
        f"manipulated_sequences/{m}/{c}/videos/000_003.mp4" for m in ("Deepfakes", "FaceSwap") for c in ("c23", "c40")
    ]
    reals = [f"original_sequences/youtube/c23/videos/{name}.mp4" for name in ("000", "003", "004")]
    litter = ["manipulated_sequences/Deepfakes/masks/videos/000_003.mp4", ".DS_Store", "Thumbs.db"]
    name, sources, groups = read(tmp_path, [*fakes, *reals, *litter, "original_sequences/youtube/c23/videos/._000.mp4"])
    assert name == "FaceForensics++" and list(sources) == fakes + reals
    assert facts(sources, "label", "manipulation", "compression")[2:5] == [
        (1, "FaceSwap", "c23"),
        (1, "FaceSwap", "c40"),
        (0, "real", "c23"),
    ]
    assert list(groups.values()) == ["ffpp:000"] * 6 + ["ffpp:004"]


def test_kaggles_copy_keeps_dfd_out_of_training_and_away_from_youtube(tmp_path):
    files = ["DeepFakeDetection/01_02__hall__YVGY8LOK.mp4", "Face2Face/000_003.mp4", "original/000.mp4", "csv/a.csv"]
    _, sources, _ = read(tmp_path, [f"FaceForensics++_C23/{file}" for file in files])
    assert facts(sources, "label", "collection", "split", "compression") == [
        (1, "DFD", "test", "c23"),
        (1, "", None, "c23"),
        (0, "", None, "c23"),
    ]


def test_dfd_alone_is_a_data_set(tmp_path):
    fake = "manipulated_sequences/DeepFakeDetection/c23/videos/01_02__hall__YVGY8LOK.mp4"
    _, sources, groups = read(
        tmp_path, [fake, *(f"original_sequences/actors/c23/videos/0{n}__hall.mp4" for n in (1, 3))]
    )
    assert facts(sources, "label", "split") == [(1, None), (0, None), (0, None)]
    assert list(groups.values()) == ["dfd:01", "dfd:01", "dfd:03"] and sources[fake].identities == ("dfd:01", "dfd:02")


@any_saving
@pytest.mark.parametrize("level", ["", "videos/"])
def test_celeb_df_where_one_is_real(tmp_path, saved, level):
    files = ["Celeb-real/{}id0_0000.mp4", "Celeb-synthesis/{}id0_id1_0000.mp4", "Youtube-real/{}00170.mp4"]
    listing = saved("1 YouTube-real/00170.mp4\n0 Celeb-synthesis/id5_id6_0001.mp4\n")
    _, sources, groups = read(tmp_path, [file.format(level) for file in files], {"List_of_testing_videos.txt": listing})
    present = {path: source for path, source in sources.items() if not source.skipped}
    assert facts(present, "label", "split") == [(0, None), (1, None), (0, "test")]
    assert len({groups[path] for path in present}) == 2
    assert ["missing" in source.skipped for source in sources.values()].count(True) == 1


def test_a_celeb_list_of_the_wrong_polarity_is_refused(tmp_path):
    with pytest.raises(RaybatError, match="line 1"):
        read(tmp_path, ["Celeb-real/id0_0000.mp4"], {"List_of_testing_videos.txt": "0 Celeb-real/id0_0000.mp4"})


@any_saving
def test_dfdc_parts_and_test_set_with_a_partial_download(tmp_path, saved):
    metadata = {
        "a.mp4": {"label": "REAL"},
        "b.mp4": {"label": "FAKE", "original": "a.mp4"},
        "gone.mp4": {"label": "REAL"},
    }
    labels = {
        "dfdc_train_part_0/metadata.json": saved(json.dumps(metadata, indent=1)),
        "test/labels.csv": saved("filename,label\nx.mp4,1\ny.mp4,0\n"),
    }
    media = ["dfdc_train_part_0/a.mp4", "dfdc_train_part_0/b.mp4", "test/x.mp4", "test/y.mp4", "test_videos/z.mp4"]
    name, sources, groups = read(tmp_path, media, labels)
    assert name == "DFDC" and groups[media[0]] == groups[media[1]]
    assert facts(sources, "label", "split") == [
        (0, "train"),
        (1, "train"),
        (0, "train"),
        (1, "test"),
        (0, "test"),
        (-1, None),
    ]
    assert [bool(source.skipped) for source in sources.values()] == [False, False, True, False, False, True]


@any_saving
def test_dfdc_crops(tmp_path, saved):
    table = saved("videoname,original_width,label,original\na.mp4,185,REAL,\nb.mp4,185,FAKE,a.mp4\n")
    _, sources, groups = read(tmp_path, ["faces_224/a.jpg", "faces_224/b.jpg"], {"metadata.csv": table})
    assert facts(sources, "label") == [(0,), (1,)] and set(groups.values()) == {"dfdc:a"}


def test_dfdc_preview(tmp_path):
    entries = {
        "method_A/64/64_A/12_64_A_001.mp4": {"label": "fake", "set": "train"},
        "original_videos/64/64_A_001.mp4": {"label": "real", "set": "train"},
        "original_videos/77/77_A_001.mp4": {"label": "real", "set": "test"},
    }
    _, sources, groups = read(
        tmp_path, [f"DFDCP/{path}" for path in entries], {"DFDCP/dataset.json": json.dumps(entries)}
    )
    assert facts(sources, "manipulation", "split") == [("method_A", "train"), ("real", "train"), ("real", "test")]
    assert len(set(groups.values())) == 2


BENCH = {
    "FF-real": "original_sequences/youtube/c23/frames/000",
    "FF-DF": "manipulated_sequences/Deepfakes/c23/frames/000_003",
}
BENCH_FILES = [f"{folder}/{n}.png" for folder in BENCH.values() for n in (1, 10, 2)]


def test_deepfakebench_frames(tmp_path):
    _, sources, _ = read(tmp_path, BENCH_FILES + [file.replace("frames", "masks") for file in BENCH_FILES])
    assert facts(sources, "manipulation") == [("Deepfakes",), ("real",)]
    assert [file.rpartition("/")[2] for file in sources[BENCH["FF-real"]].clip.files] == ["1.png", "2.png", "10.png"]


@pytest.mark.parametrize(("data", "listing"), [("", "list.json"), ("rgb/FaceForensics++/", "dataset_json/list.json")])
def test_a_deepfakebench_list_whose_validation_is_its_test(tmp_path, data, listing):
    content = {}
    for label, folder in BENCH.items():
        frames = [f"FaceForensics++/{folder}/{n}.png".replace("/", "\\") for n in (10, 1, 2)]
        videos = {"c23": {folder.rpartition("/")[2]: {"label": label, "frames": frames}, "999": {"frames": []}}}
        content[label] = {"val": videos, "test": videos}
    labels = {listing: json.dumps({"FaceForensics++": content})}
    _, sources, _ = read(tmp_path, [data + file for file in BENCH_FILES], labels, listing)
    usable = {path: source for path, source in sources.items() if not source.skipped}
    assert facts(usable, "manipulation", "split", "compression") == [
        ("Deepfakes", "test", "c23"),
        ("real", "test", "c23"),
    ]
    assert len(sources) == 4 and usable[data + BENCH["FF-real"]].clip.files[-1].endswith("10.png")


@pytest.mark.parametrize(
    ("media", "expected"),
    [
        (["Fake/é b.MP4", "REAL/a.mov"], [(1, "fake", None), (0, "real", None)]),
        (["training_fake/1.jpg", "training_real/2.jpg"], [(1, "fake", "train"), (0, "real", "train")]),
        (["real-vs-fake/test/fake/1.jpg", "real-vs-fake/valid/real/1.jpg"], [(1, "fake", "test"), (0, "real", "val")]),
        (["fake/v/0.png", "fake/v/1.png", "real/v/0.png"], [(1, "fake", None), (0, "real", None)]),
        (["fake/gan/0.png", "fake/gan/1.png", "real/0.png"], [(1, "gan", None), (1, "gan", None), (0, "real", None)]),
        (["fake/Face2Face/000_003.mp4", "real/000.mp4"], [(1, "Face2Face", None), (0, "real", None)]),
    ],
)
def test_plain_folders(tmp_path, media, expected):
    name, sources, _ = read(tmp_path, media)
    assert name == "folders" and facts(sources, "label", "manipulation", "split") == expected


@pytest.mark.parametrize(
    "related",
    [
        ["fake/000_003.mp4", "fake/003_000.mp4", "real/000.mp4", "real/003.mp4"],
        ["fake/000_003_12.png", "fake/000_003_13.png", "real/000_100.png", "real/003_7.png"],
        ["fake/alice_bob.mp4", "real/alice.mp4", "real/bob.mp4"],
        ["fake/talk_frame1.jpg", "real/talk_frame2.jpg"],
    ],
)
def test_a_fake_is_grouped_with_its_original_and_its_pair(tmp_path, related):
    _, sources, groups = read(tmp_path, [*related, "real/777" + related[0][-4:]])
    groups = {file: groups[path] for path, source in sources.items() for file in source.clip.files}
    assert len({groups[path] for path in related}) == 1 and len(set(groups.values())) == 2


@any_saving
def test_a_list_of_paths_and_labels(tmp_path, saved):
    table = f"path,label,split,group\nv\\a.mp4,real,train,g\nv/b.mp4, 1,train,g\n{tmp_path}/v/c.mp4,0,Validation,h\n"
    table = saved(table).replace(str(tmp_path).upper(), str(tmp_path))
    _, sources, groups = read(tmp_path, ["v/a.mp4", "v/b.mp4", "v/c.mp4"], {"list.csv": table}, "list.csv")
    assert facts(sources, "label", "split", "skipped") == [(0, "train", ""), (1, "train", ""), (0, "val", "")]
    assert list(groups.values()) == ["group:g", "group:g", "group:h"]


def test_a_list_from_a_european_mac(tmp_path):
    table = "path;label\ne\u0301.mp4;fake\n"
    assert list(read(tmp_path, ["é.mp4"], {"list.csv": table})[1]) == ["é.mp4"]


def test_kaggles_140k_lists_where_one_is_real(tmp_path):
    labels = {"test.csv": ",label,label_str,path\n0,1,real,a.jpg\n1,0,fake,b.jpg\n"}
    assert facts(read(tmp_path, ["a.jpg", "b.jpg"], labels, "test.csv")[1], "label") == [(0,), (1,)]


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ("path,label\na.mp4,maybe", "line 2: the label 'maybe'"),
        ("name,kind\na.mp4,0", "Found: kind, name"),
        ("path,label\na.mp4,0\na.mp4,1", "both as real and as fake"),
        ("path,label,split\na.mp4,0,later", "the split 'later'"),
    ],
)
def test_a_bad_list_is_refused_by_line(tmp_path, table, cause):
    with pytest.raises(RaybatError, match=cause):
        read(tmp_path, ["a.mp4"], {"list.csv": table}, "list.csv")


@pytest.mark.parametrize(
    ("media", "cause"), [(["a.mp4"], "no labels"), (["a.txt"], "no videos"), (["model.safetensors"], "is a model")]
)
def test_what_is_no_data_set_is_refused(tmp_path, media, cause):
    with pytest.raises(RaybatError, match=cause):
        read(tmp_path, media)
