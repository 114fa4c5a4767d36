"""The newer public data sets, and the older ones as people rearrange them."""

from trees import facts, read

ORIGINAL = "original_sequences/youtube/c23/videos/{}.mp4"


def test_celeb_df_plus_plus(tmp_path):
    swaps = [f"Celeb-synthesis/{kind}/id0_id9_0000.mp4" for kind in ("FaceReenact/DaGAN", "FaceSwap/SimSwap")]
    talking = "Celeb-synthesis/TalkingFace/SadTalker/id1_0001_test_id0177_aBcD.mp4"
    listing = {"List_of_testing_videos.txt": f"1 Celeb-real/id0_0000.mp4\n0 {swaps[1]}\n"}
    _, sources, groups = read(
        tmp_path, ["Celeb-real/id0_0000.mp4", "Celeb-real/id1_0001.mp4", *swaps, talking], listing
    )
    assert facts(sources, "manipulation", "split") == [
        *[("real", "test"), ("real", None)],
        *[("DaGAN", None), ("SimSwap", "test"), ("SadTalker", None)],
    ]
    assert groups[talking] == groups["Celeb-real/id1_0001.mp4"]


def test_df40_with_the_reals_that_it_borrows(tmp_path):
    media = [
        "Celeb-DF-v2/Celeb-real/frames/id0_0000/0.png",
        "DF40/e4e/fake/1.jpg",
        "DF40/e4e/real/2.jpg",
        "DF40/simswap/cdf/frames/id0_id1_0000/0.png",
        "DF40/simswap/ff/frames/000_003/0.png",
        "DF40_train/simswap/frames/001_004/0.png",
        *(f"FaceForensics++/original_sequences/youtube/c23/frames/{name}/0.png" for name in ("000", "001")),
    ]
    _, sources, _ = read(tmp_path, media)
    assert facts(sources, "manipulation", "collection", "compression", "split") == [
        ("real", "Celeb-DF", "", "test"),
        ("e4e", "e4e", "", "test"),
        ("real", "e4e", "", "test"),
        ("simswap", "Celeb-DF", "", "test"),
        ("simswap", "FaceForensics++", "c23", "test"),
        ("simswap", "FaceForensics++", "c23", "train"),
        ("real", "FaceForensics++", "c23", "test"),
        ("real", "FaceForensics++", "c23", None),
    ]


def test_ffiw_whose_val_is_its_test_set(tmp_path):
    media = [
        f"{kind}/{split}/{split}_01.mp4" for kind in ("source", "target", "target_mask") for split in ("train", "val")
    ]
    name, sources, groups = read(tmp_path, media)
    assert name == "FFIW10K" and len(set(groups.values())) == 2
    assert facts(sources, "label", "split", "every_face") == [(n, s, True) for n in (0, 1) for s in ("train", "test")]


def test_wild_deepfake_keeps_a_videos_tracks_together(tmp_path):
    folders = ["fake test", "fake_train", "real_test", "real_train"]
    media = [f"{top}/{n}/{top[:4]}/{track}/{f}.png" for top in folders for n in "12" for track in "56" for f in "01"]
    _, sources, groups = read(tmp_path, media)
    expected = [("fake", "test"), ("fake", "train"), ("real", "test"), ("real", "train")]
    assert facts(sources, "manipulation", "split") == [pair for pair in expected for _ in range(4)]
    assert groups["real_train/1/real/5"] == groups["real_train/1/real/6"] != groups["real_train/2/real/5"]


def test_deeper_forensics_against_faceforensics_originals(tmp_path):
    media = [f"manipulated_videos/end_to_end/{name}.mp4" for name in ("000_M101", "001_W005")]
    media += [ORIGINAL.format("000"), ORIGINAL.format("001"), *(f"source_videos/M101/{n}.mp4" for n in range(5))]
    lists = {"lists/splits/train.txt": "000_M101.mp4\n", "lists/splits/test.txt": "001_W005.mp4\n"}
    _, sources, groups = read(tmp_path, media, lists)
    assert facts(sources, "manipulation", "split", "compression")[:4] == [
        (method, split, "c23") for method in ("DeeperForensics", "real") for split in ("train", "test")
    ]
    assert groups[media[0]] == groups[media[2]] and "studio recording" in sources[media[-1]].skipped


def test_fake_av_celeb_where_only_the_picture_counts(tmp_path):
    folders = [f"{kind}/African/men/id00076" for kind in ("FakeVideo-RealAudio", "RealVideo-FakeAudio")]
    media = [f"{folders[0]}/00109_id00166_x.mp4", f"{folders[1]}/00109_fake.mp4"]
    rows = [
        f"id00076,faceswap,00109_id00166_x.mp4,FakeAVCeleb/{folders[0]}",
        f"id00076,rtvc,00109_fake.mp4,{folders[1]}",
    ]
    _, sources, groups = read(tmp_path, media, {"meta_data.csv": "\n".join(["source,method,path,", *rows])})
    assert facts(sources, "label", "manipulation", "identities") == [
        (1, "faceswap", ("voxceleb:id00076", "voxceleb:id00166")),
        (0, "real", ("voxceleb:id00076",)),
    ]
    assert len(set(groups.values())) == 1


def test_deepfake_eval_2024(tmp_path):
    table = (
        "Filename,Date,Video Ground Truth,Finetuning Set\na.mp4,1,Real,train\nb.mp4,2,Fake,test\nc.mp4,3,Unknown,test"
    )
    media = [f"video-data/{name}.mp4" for name in "abc"]
    _, sources, _ = read(tmp_path, media, {"video-metadata-publish-with-links.csv": table})
    assert facts(sources, "label", "split") == [(0, "train"), (1, "test"), (-1, "test")]
    assert "neither real nor fake" in sources[media[2]].skipped


def test_kaggles_dfd(tmp_path):
    fake = "DFD_manipulated_sequences/DFD_manipulated_sequences/01_09__hall__ABCDEFGH.mp4"
    _, sources, groups = read(tmp_path, [fake, "DFD_original sequences/01__hall.mp4"])
    assert facts(sources, "manipulation", "split") == [("DeepFakeDetection", None), ("real", None)]
    assert set(groups.values()) == {"dfd:01"}


def test_the_official_tree_under_a_users_split_folders(tmp_path):
    media = [f"{split}/{ORIGINAL.format(name)}" for split, name in (("test", "001"), ("train", "000"))]
    assert facts(read(tmp_path, media)[1], "split", "compression") == [("test", "c23"), ("train", "c23")]


def test_frames_stand_for_videos_only_where_both_classes_have_them(tmp_path):
    videos = ["manipulated_sequences/Deepfakes/c23/videos/000_003.mp4", ORIGINAL.format("000")]
    frames = [video.replace("videos", "frames").removesuffix(".mp4") for video in videos]

    def used(media):
        return [path for path, source in read(tmp_path, media)[1].items() if not source.skipped]

    assert used([*videos, f"{frames[1]}/0.png"]) == videos
    assert used([f"{frames[0]}/0.png"]) == frames


def test_kaggles_frames_side_by_side(tmp_path):
    media = [
        f"set/test/{kind}/{n:03}{to}_{f}.png"
        for kind, to in (("fake", "_025"), ("real", ""))
        for n in (66, 67)
        for f in (1, 16)
    ]
    _, sources, groups = read(tmp_path, media)
    assert [path.rpartition("/")[2] for path in sources] == ["066_025", "067_025", "066", "067"]
    assert all(len(source.clip.files) == 2 for source in sources.values()) and len(set(groups.values())) == 1


def test_data_sets_side_by_side_keep_their_own_reals(tmp_path):
    media = ["Celeb/Celeb-real/id0_0000.mp4", "Celeb/Celeb-synthesis/id0_id1_0000.mp4", "FF/Face2Face/000_003.mp4"]
    media += [f"FF/{ORIGINAL.format('000')}".replace("c23/", ""), "dfdc/a.mp4", "dfdc/b.mp4"]
    labels = {"dfdc/metadata.json": '{"a.mp4": {"label": "REAL"}, "b.mp4": {"label": "FAKE", "original": "a.mp4"}}'}
    _, sources, _ = read(tmp_path, media, labels)
    assert facts(sources, "collection") == [(name,) for name in ("Celeb-DF", "FaceForensics++", "DFDC") for _ in "rf"]
