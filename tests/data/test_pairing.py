"""Labels from tables, dicts and pandas. An image's grey level tells which label is its own."""

import unicodedata

import numpy as np
import pandas as pd
import pytest

from vitpe_interp import load_images

# In the folder's sorted order, 10 and 11 come before 2.
TRUTH = {level: ["cat", "dog", "None"][level % 3] for level in range(12)}


@pytest.fixture
def table(write_image):
    paths = [write_image(f"photos/{level}.png", level) for level in TRUTH]
    return pd.DataFrame({"path": map(str, paths), "label": TRUTH.values()})


@pytest.fixture
def folder(tmp_path, table):
    return tmp_path / "photos"


def test_a_table_in_any_order_keeps_its_pairs(table, named):
    shuffled = table.sample(frac=1, random_state=0)
    for rows in (table, shuffled, shuffled[:5], pd.concat([table[:3], table[3:].reset_index()])):
        expected = {level: TRUTH[level] for level in named(load_images(rows))}
        assert len(expected) == len(rows)
        assert named(load_images(rows)) == expected
        assert named(load_images(rows.path, labels=rows.label)) == expected
        assert named(load_images(rows.path.values, labels=rows.label.values)) == expected
        assert named(load_images(rows.path, labels=table)) == expected
        assert named(load_images(rows[["path"]], labels=rows[["label"]])) == expected


def test_two_series_are_paired_by_a_shared_index(table, named):
    one, other = (table.sample(frac=1, random_state=seed) for seed in (0, 1))
    assert named(load_images(one.path, labels=other.label.astype("category"))) == TRUTH
    assert named(load_images(table.path[[7, 3]], labels=table.label)) == {7: "dog", 3: "cat"}


def test_an_index_that_may_or_may_not_pair_is_refused(table, ramp, named):
    shuffled = table.sample(frac=1, random_state=0)
    for source, labels in [
        (shuffled.path.reset_index(drop=True), shuffled.label),
        (shuffled.path, shuffled.label.reset_index(drop=True)),
        (ramp[:12], shuffled.label),
    ]:
        with pytest.raises(ValueError, match="by index or by position"):
            load_images(source, labels=labels)
    # As from train_test_split: this index cannot number the images.
    assert named(load_images(ramp[[7, 3]], labels=table.label[[7, 3]])) == {7: "dog", 3: "cat"}


def test_labels_keyed_by_file(folder, table, named, monkeypatch):
    monkeypatch.chdir(folder)
    for key in (
        "{}.png",
        "./{}.png",
        "{}",
        "photos\\{}.png",
        "../photos/{}.png",
        f"{folder}/{{}}.png",
    ):
        labels = {key.format(level): name for level, name in reversed(TRUTH.items())}
        for given in (labels, pd.Series(labels), pd.Series(labels).to_frame("species")):
            assert named(load_images(folder, labels=given)) == TRUTH
    by_id = table.rename_axis("id").label[::-1]
    assert named(load_images(table.path.tolist(), labels=by_id)) == TRUTH


def test_a_folder_takes_no_labels_by_position(folder, table, named):
    for labels in (list(TRUTH.values()), table.label, np.arange(12), table[["label"]]):
        with pytest.raises(ValueError, match="A folder has no order"):
            load_images(folder, labels=labels)
    images = load_images(folder)
    in_order = table.set_index("path").label[list(images.names)].tolist()
    assert named(load_images(images, labels=in_order)) == TRUTH


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("file,label\n", "{0}.png,{1}\n"),
        ("\ufeffFile Name;Label\r\n", "photos\\{0}.png;{1}\r\n;\r\n\r\n"),
        ('"breed"\t"id"\n', '"{1}"\t"{0}"\n'),
        (",filename, label ,note\n", '7, {0}.png , {1},"a, b"\n'),
        ("file, label\n", '{0}.png, "{1}"\n'),
    ],
)
def test_a_csv_as_people_save_it(tmp_path, folder, named, header, row):
    text = header + "".join(row.format(*pair) for pair in [*TRUTH.items(), (99, "unused")])
    (tmp_path / "labels.csv").write_bytes(text.encode())
    images = load_images(folder, labels=str(tmp_path / "labels.csv"))
    assert named(images) == TRUTH
    assert images.classes == ("None", "cat", "dog")


@pytest.mark.parametrize(
    ("cells", "labels", "classes"),
    [
        (["10", "2.0e+00", ""], [10, 2, -1], None),
        (["1", "NA", "-1"], [1, -1, -1], None),
        (["007", "010", "007"], [0, 1, 0], ("007", "010")),
    ],
)
def test_numbers_and_gaps_in_a_csv(tmp_path, table, cells, labels, classes):
    table[:3].assign(label=cells).to_csv(tmp_path / "labels.csv")
    images = load_images(tmp_path / "labels.csv")
    assert (images.raw_labels.tolist(), images.classes) == (labels, classes)


def test_names_that_look_alike_are_one_class(tmp_path, table):
    cells = [" café", unicodedata.normalize("NFD", "café"), ""]
    table[:3].assign(label=cells).to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    images = load_images(tmp_path / "a.jsonl")
    assert (images.raw_labels.tolist(), images.classes) == ([0, 0, -1], ("café",))


def test_gaps_in_pandas(table):
    for dtype in (float, "Int64"):
        images = load_images(table.path[:3], labels=pd.Series([4, None, 0], dtype=dtype))
        assert images.raw_labels.tolist() == [4, -1, 0]


def test_accents_match_in_either_form(tmp_path, write_image, named):
    write_image(unicodedata.normalize("NFD", "café.png"), 1)
    assert named(load_images(tmp_path, labels={"café.png": "cup"})) == {1: "cup"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"file,label\na/1.png,x\n", r"no entry for 1 of the 2 images, such as .*b.1\.png"),
        (b"file,label\ntrain/1.png,x\n", "no entry for 2 of the 2"),
        (b"file,label\n1.png,x\n", r"may be .*a.1\.png or .*b.1\.png"),
        (b"file,label\na/1.png,x\n./a/1.png,y\n", "two labels"),
        (b"file,label\na/1.png,tench, Tinca\nb/1.png,x,y\n", "Expected 2 fields in line 2"),
        (b"a/1.png,x\nb/1.png,y\n", "needs a column named file_name"),
        (b"file,x,y\na/1.png,1,2\n", "needs a column named label"),
        (b"file,label,Label\na/1.png,1,2\n", "more than one column named label"),
        (b"file,label\n,x\n", "names no file"),
        (b"file,label\na/1.png,0.5\nb/1.png,1\n", "0.5, which is not a whole number"),
        (b"file,label\na/1.png,caf\xe9\n", "Save it as UTF-8"),
    ],
)
def test_an_unclear_table_is_refused(tmp_path, write_image, text, message):
    write_image("a/1.png")
    write_image("b/1.png")
    (tmp_path / "labels.csv").write_bytes(text)
    with pytest.raises(ValueError, match=message):
        load_images(tmp_path, labels=tmp_path / "labels.csv")


def test_a_table_as_the_source(tmp_path, folder, named):
    path = tmp_path / "few.csv"
    path.write_text("file,label\nphotos\\7.png,dog\nphotos/3.png,cat\n")
    assert list(named(load_images(path)).items()) == [(7, "dog"), (3, "cat")]
    (folder / "3.png").unlink()
    with pytest.raises(FileNotFoundError, match=r"do not exist, such as .*3\.png"):
        load_images(path)


@pytest.mark.parametrize(
    "classes", [{"dog": 1, "cat": 0}, {1: "dog", 0: "cat"}, {"1": "dog", "0": "cat"}]
)
def test_classes_may_be_a_mapping(ramp, named, classes):
    assert named(load_images(ramp[:2], labels=[1, 0], classes=classes)) == {0: "dog", 1: "cat"}


def test_sets_have_no_order(ramp):
    with pytest.raises(ValueError, match="in order"):
        load_images(ramp[:2], labels={"cat", "dog"})
    with pytest.raises(ValueError, match="in order"):
        load_images(ramp[:2], labels=[0, 1], classes={"cat", "dog"})
