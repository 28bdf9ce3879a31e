"""What labels a folder's images, and what a folder may hide."""

import os

import pandas as pd
import pytest

from vitpe_interp import NotApplicableError, load_images
from vitpe_interp.data.labels import match_classes

TRUTH = {0: "cat", 1: "dog", 2: "dog", 3: "cat"}


@pytest.fixture
def metadata(write_image):
    """Images in shards that are not classes, and the table that labels them."""
    files = [f"part{level // 2}/{level}.png" for level in TRUTH]
    for level, file in enumerate(files):
        write_image(f"train/{file}", level)
    return pd.DataFrame({"file_name": files, "label": TRUTH.values()})[::-1]


@pytest.mark.parametrize("kind", ["csv", "jsonl", "parquet"])
def test_metadata_labels_a_folder(tmp_path, metadata, named, kind):
    path = tmp_path / f"train/metadata.{kind}"
    if kind == "jsonl":
        metadata.to_json(path, orient="records", lines=True)
    else:
        getattr(metadata, f"to_{kind}")(path)
    assert named(load_images(tmp_path, split="train")) == TRUTH
    assert load_images(path.parent, labels="folders").classes == ("part0", "part1")
    assert load_images(path.parent, labels="none").labels is None


def test_metadata_above_the_splits_or_inside_the_shards(tmp_path, metadata, write_image, named):
    write_image("test/0.png", 9)
    above = metadata.assign(file_name="train/" + metadata.file_name)
    above.loc[9] = ["test/0.png", "fox"]
    above.to_csv(tmp_path / "metadata.csv")
    assert named(load_images(tmp_path, split="train")) == TRUTH
    assert named(load_images(tmp_path, split="test")) == {9: "fox"}
    (tmp_path / "metadata.csv").unlink()
    for shard, rows in metadata.groupby(metadata.file_name.str[:5]):
        rows = rows.assign(file_name=rows.file_name.str[6:])
        rows.to_csv(tmp_path / "train" / shard / "metadata.csv")
    assert named(load_images(tmp_path / "train")) == TRUTH


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda rows: rows[1:], r"no entry for 1 of the 4 images, such as .*3\.png"),
        (lambda rows: pd.concat([rows, rows[:1].assign(file_name="gone.png")]), r"gone\.png"),
        (lambda rows: rows.rename(columns={"label": "animal"}), "named label.*'animal'"),
    ],
)
def test_metadata_that_does_not_fit_is_refused(tmp_path, metadata, edit, message):
    edit(metadata).to_csv(tmp_path / "train/metadata.csv")
    with pytest.raises(ValueError, match=rf"metadata\.csv.*{message}.*--labels"):
        load_images(tmp_path / "train")


def test_captions_are_not_labels(tmp_path, write_image):
    write_image("a.png")
    (tmp_path / "metadata.csv").write_text("file_name,text\na.png,a grey square\n")
    assert load_images(tmp_path).raw_labels is None


def test_metadata_that_only_numbers_the_class_folders_keeps_their_names(
    tmp_path, write_image, named
):
    write_image("dog/a.png", 1)
    write_image("ship/a.png", 2)
    (tmp_path / "metadata.csv").write_text("file_name,label\ndog/a.png,1\nship/a.png,0\n")
    assert named(load_images(tmp_path)) == {1: "dog", 2: "ship"}


@pytest.mark.parametrize(
    ("places", "message"),
    [
        (["images/cat", "images/dog"], "a level too high.*images holds cat, dog"),
        (["pets/v1/cat", "pets/v1/dog"], "a level too high"),
        (["siteA/cat", "siteA/dog", "siteB/cat"], "a level too high.*siteA"),
        (["Training Set", "seg_test"], "Choose a split"),
    ],
)
def test_a_folder_a_level_too_high_is_refused(tmp_path, write_image, places, message):
    for place in places:
        write_image(f"{place}/a.png")
    with pytest.raises(ValueError, match=message):
        load_images(tmp_path)
    owners = sorted({place.partition("/")[0] for place in places})
    assert list(load_images(tmp_path, labels="folders").classes) == owners


@pytest.mark.parametrize(
    "places",
    [
        ["cat/images", "dog/images"],
        ["cat/manx", "cat/tabby", "dog/pug"],
        ["bullet train", "cat", "dog", "test tube"],
    ],
)
def test_clear_class_folders_are_not_refused(tmp_path, write_image, named, places):
    for level, place in enumerate(places):
        write_image(f"{place}/a.png", level)
    assert list(named(load_images(tmp_path)).values()) == [p.partition("/")[0] for p in places]


def test_folders_named_by_logit(tmp_path, write_image, levels, named):
    for logit in (0, 2, 10):
        write_image(f"{logit}/a.png", logit)
    names = list("abcdefghijk")
    with pytest.raises(NotApplicableError, match="--labels index"):
        match_classes(load_images(tmp_path), names, 11)
    images = load_images(tmp_path, labels="index")
    assert match_classes(images, names, 11)[images.labels].tolist() == levels(images) == [0, 10, 2]
    assert named(load_images(tmp_path, labels="index", classes=names)) == {0: "a", 2: "c", 10: "k"}
    with pytest.raises(ValueError, match='labels="index"'):
        load_images(tmp_path, classes=["a", "c", "k"])
    write_image("cat/a.png")
    with pytest.raises(ValueError, match=r"named by numbers.*'cat'"):
        load_images(tmp_path, labels="index")


def test_classes_never_rename_folders_by_their_sorted_order(tmp_path, write_image, named):
    write_image("cat/a.png", 1)
    write_image("dog/a.png", 2)
    images = load_images(tmp_path, classes=["dog", "fox", "cat"])
    assert (named(images), images.labels.tolist()) == ({1: "cat", 2: "dog"}, [2, 0])
    opened = load_images(tmp_path)
    for source, classes in [(tmp_path, ["Hund", "Katze"]), (opened, ["dog", "kitten"])]:
        with pytest.raises(ValueError, match="not clear which of classes is 'cat'"):
            load_images(source, classes=classes)
    assert named(load_images(opened, classes=["Katze", "Hund"])) == {1: "Katze", 2: "Hund"}


@pytest.mark.parametrize(
    ("link", "target", "message"),
    [
        ("dog", "unmounted", "a link to .*unmounted"),
        ("cat/more", "cat/more", "a link to .*more"),
        ("cat/all", ".", "loops back"),
    ],
)
def test_a_bad_link_is_refused(tmp_path, write_image, link, target, message):
    write_image("cat/a.png")
    (tmp_path / link).symlink_to(tmp_path / target)
    with pytest.raises(OSError, match=f"{link} .*{message}"):
        load_images(tmp_path)


def test_a_forbidden_folder_is_refused(tmp_path, write_image, monkeypatch):
    def scandir(path, allowed=os.scandir):  # Permissions do not bind a test that runs as root.
        if str(path).endswith("dog"):
            raise PermissionError(13, "Permission denied")
        return allowed(path)

    write_image("cat/a.png")
    write_image("dog/a.png")
    monkeypatch.setattr(os, "scandir", scandir)
    with pytest.raises(OSError, match=r"dog \(Permission denied\)"):
        load_images(tmp_path)
