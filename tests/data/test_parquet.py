import io
import json
import pickle
import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from vitpe_interp import load_images
from vitpe_interp.data import parquet


def write(path, greys, labels=None, classes=("even", "odd"), side=4):
    cells = []
    for grey in greys:
        Image.new("RGB", (side, side), (grey,) * 3).save(encoded := io.BytesIO(), "BMP")
        cells.append({"bytes": encoded.getvalue(), "path": None})
    table = pa.table({"image": cells, "label": labels or [grey % 2 for grey in greys]})
    features = {"image": {"_type": "Image"}, "label": {"names": classes, "_type": "ClassLabel"}}
    about = {"huggingface": json.dumps({"info": {"features": features}})}
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table.replace_schema_metadata(about), path, row_group_size=70)
    return path


@pytest.mark.parametrize(
    "pattern", ["data/{}-0000{}-of-00002.parquet", "{}/000{}.parquet", "{}_{}.parquet"]
)
def test_shards_and_splits_in_any_order(tmp_path, levels, pattern):
    write(tmp_path / pattern.format("train", 0), range(150))
    second = write(tmp_path / pattern.format("train", 1), range(150, 200))
    write(tmp_path / pattern.format("test", 0), [255])
    images = load_images(tmp_path, split="train")
    order = np.random.default_rng(0).integers(200, size=120)
    for chosen in (images[order], pickle.loads(pickle.dumps(images))[order]):
        assert levels(chosen) == order.tolist()
        assert chosen.labels.tolist() == (order % 2).tolist()
    assert levels(pickle.loads(pickle.dumps(images))) == levels(images) == list(range(200))
    assert levels(pickle.loads(pickle.dumps(images))[-1:]) == [199]
    assert images.classes == ("even", "odd")
    assert images.names[153] == f"{second}, row 3"
    with pytest.raises(ValueError, match="Choose a split from: test, train"):
        load_images(tmp_path)
    with pytest.raises(ValueError, match="Did you mean 'train'"):
        load_images(tmp_path, split="trian")


def test_minus_one_and_scores_are_no_labels(tmp_path):
    assert load_images(write(tmp_path / "a.parquet", [1, 2], [-1, -1])).labels is None
    assert load_images(write(tmp_path / "a.parquet", [1, 2], [0.5, 0.1])).labels is None


def test_bad_files_are_named(tmp_path):
    path = write(tmp_path / "a.parquet", [1])
    with pytest.raises(ValueError, match="differ in their columns or classes"):
        load_images([path, write(tmp_path / "b.parquet", [1], classes=["odd", "even"])])
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(OSError, match=r"a\.parquet as Parquet"):
        load_images(path)
    pq.write_table(pa.table({"text": ["x"]}), path)
    with pytest.raises(ValueError, match="Its columns are: text"):
        load_images(path)
    pq.write_table(pa.table({"jpg": [b"x", None]}), path)
    for row in (0, 1):
        with pytest.raises(OSError, match=rf"a\.parquet, row {row}"):
            load_images(path)[row]


def test_two_configurations_are_not_merged(tmp_path):
    for name in ("small", "large"):
        write(tmp_path / name / "train-00000-of-00001.parquet", [1])
    with pytest.raises(ValueError, match="several data sets"):
        load_images(tmp_path, split="train")


def test_random_reads_hold_little_and_open_each_row_group_once(tmp_path, monkeypatch):
    images = load_images(write(tmp_path / "a.parquet", range(250), side=128))
    opened, original = [], parquet._open
    monkeypatch.setattr(parquet, "_open", lambda path: opened.append(path) or original(path))
    monkeypatch.setattr(parquet, "_SPOOL_IN_MEMORY", 2**16)
    images[0]
    tracemalloc.start()
    try:
        for row in np.random.default_rng(0).permutation(250):
            assert images[row].getpixel((0, 0))[0] == row
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 250 * 128 * 128 * 3 / 5
    assert len(opened) == 4


def test_real_cifar_rows_match_pyarrow(data_dir):
    images = load_images(data_dir / "cifar10-jpeg", split="test")
    table = pq.read_table(data_dir / "cifar10-jpeg/test-00000-of-00001.parquet")
    assert images.labels.tolist() == table["label"].to_pylist()
    assert images.classes[:2] == ("airplane", "automobile")
    for row in (9999, 0, 5000, 4999):
        expected = Image.open(io.BytesIO(table["img"][row]["bytes"].as_py()))
        np.testing.assert_array_equal(images[row], expected)
