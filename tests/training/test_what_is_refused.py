"""Training on what it cannot fit, and with values that are for other images."""

import pytest
import torch

import vitpe_interp as vi
from tests.helpers import noise_images, small_model
from vitpe_interp.cli.main import main

BRIEFLY = {"epochs": 1, "batch_size": 4, "progress": False, "augment": 0, "precision": "fp32"}


def test_one_class_is_refused():
    with pytest.raises(ValueError, match="two classes"):
        vi.train(small_model(n_classes=1), noise_images(4, n_classes=1), **BRIEFLY)


def test_a_head_that_is_no_softmax_needs_a_new_one():
    model = small_model(problem_type="multi_label_classification")
    with pytest.raises(ValueError, match="with_new_head"):
        vi.train(model, noise_images(4), **BRIEFLY)
    assert len(vi.train(vi.with_new_head(model, 5), noise_images(4), **BRIEFLY)) == 1


def test_a_permutation_for_each_image_stays_with_its_image():
    model, images, seen = small_model(), noise_images(8), {}
    orders = torch.rand(8, 12, generator=torch.Generator().manual_seed(0)).argsort()

    def note(content, hook):
        seen.update(zip(hook.run.rows.indices.tolist(), hook.run.permutation, strict=True))

    with model.intervene(vi.PermuteTokens(permutation=orders)), model.hooks([("embed", note)]):
        vi.train(model, images, **BRIEFLY)
    assert torch.equal(torch.stack([seen[index] for index in range(8)]), orders)
    with pytest.raises(ValueError, match="is for 4 images, and 8 are being run"):
        vi.train(model, images, interventions=vi.PermuteTokens(permutation=orders[:4]), **BRIEFLY)


def test_the_commands_and_studies_take_a_table_of_labels(tmp_path):
    rows = ["file,label"]
    for index, image in enumerate(noise_images(16)):
        name = f"{('train', 'test')[index % 2]}/{index}.png"
        (tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        image.save(tmp_path / "data" / name)
        rows.append(f"data/{name},{('cat', 'dog')[index // 8]}")
    (table := tmp_path / "labels.csv").write_text("\n".join(rows))
    data, model, report = (str(tmp_path / name) for name in ("data", "model", "report"))
    options = ["--labels", str(table), "--split", "train", "--out"]
    assert main(["train", data, "--epochs", "1", "--eval-split", "test", *options, model]) == 0
    assert vi.HookedViT.from_pretrained(model).cfg.class_names == ("cat", "dog")
    assert main(["report", model, "--images", data, "--size", "16x24", *options, report]) == 0
    result = vi.Result.load(report)
    assert result.array("similarity", "intact", 0).shape == (4, 6, 4, 6)
    assert "accuracy" in set(result.table.metric)
    (tmp_path / "s.toml").write_text(
        '[data]\nsource="data"\nlabels="labels.csv"\n[runs.a]\n[measure.m]\nmetrics=["Loss"]\n'
    )
    test = vi.load_study(tmp_path / "s.toml").data.test()
    assert [test.classes[k] for k in test.labels] == [
        ("cat", "dog")[int(name.rpartition("/")[2][:-4]) // 8] for name in test.names
    ]
