import re
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest

import vitpe_interp as vi
from tests.helpers import small_model
from tests.repair.planted import IMAGES, SIZE, AtTheOutput, blind_model, positional_part
from vitpe_interp.cli.main import main
from vitpe_interp.reports.debias_text import verdict


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    small_model(image_size=SIZE, n_layers=1).save_pretrained("<b>")
    blind_model().save_pretrained("blind")
    Path("photos").mkdir()
    for index, image in enumerate(IMAGES[:40]):
        image.save(f"photos/{index}.png")


@pytest.mark.usefixtures("workspace")
def test_it_writes_the_fix_that_it_tested_on_other_photos(capsys):
    Path("photos/cut.png").write_bytes(Path("photos/0.png").read_bytes()[:100])
    assert main(["debias", "<b>", "--images", "photos", "--rank", "3", "--skip-unreadable"]) == 0
    assert re.search(r"Skipped: \S*cut\.png", capsys.readouterr().out)
    fix, result = vi.Intervention.load("debias/fix"), vi.Result.load("debias")
    photos, model = vi.load_images("photos"), vi.HookedViT.from_pretrained("<b>")
    fitting, tested = photos[["cut" not in name for name in photos.names]].split(0.5)
    assert (vi.Debias.fit(model, fitting, rank=3).weight - fix.weight).abs().max() < 1e-5
    again = vi.audit(model, tested, {"raw": [], "fixed": fix}).table["value"]
    assert result.table["value"][: len(again)].tolist() == pytest.approx(again.tolist(), abs=1e-5)
    assert list(result.about["conditions"]) == ["raw", "fixed", "black image", "random"]
    page = Path("debias/report.html").read_text("utf-8")
    assert "<b>" not in page
    assert (
        page.index(verdict(result, fix))
        < page.index("<img")
        < page.index("<dl")
        < page.index("<table")
    )


@pytest.mark.usefixtures("workspace")
def test_with_no_images_and_no_bias_it_says_so(capsys):
    assert main(["debias", "blind"]) == 0
    printed = " ".join(capsys.readouterr().out.split())
    assert "no positional bias to speak of" in printed
    assert "only a few distinct photos" in printed
    assert vi.Intervention.load("debias/fix").rank == 0
    assert "all have the same features" in Path("debias/report.html").read_text("utf-8")


@pytest.mark.usefixtures("workspace")
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--limit 3", "takes 4 or more"),
        ("--size 8x32", "3×3 patches or more"),
        ("--size big", "HEIGHTxWIDTH"),
        ("--rank 99", "at most 31, not 99"),
        ("--seed -1", "--seed must be"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_no_folder(options, message, capsys):
    assert main(["debias", "blind", "--images", "photos", *options.split()]) == 1
    assert message in capsys.readouterr().err
    assert not Path("debias").exists()


@pytest.mark.usefixtures("workspace")
def test_a_file_in_the_way_is_refused_before_the_model_is_read(capsys):
    Path("debias/fix").mkdir(parents=True)
    Path("debias/fix/affine.safetensors").write_text("mine")
    assert main(["debias", "./no-such-model"]) == 1
    assert "affine.safetensors is in the way" in capsys.readouterr().err


@cache
def biased():
    model, (planted, _) = blind_model(), positional_part([3.0] * 4, noise=0)
    return model, planted, vi.Debias.fit(model, IMAGES, interventions=planted)


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda fix: fix, "removing 4 of their 32 directions helps: a patch finds its own content"),
        (lambda fix: [], "the fix does not remove it"),
        (lambda fix: AtTheOutput(lambda x, noise: noise), "would hurt, so do not use it"),
    ],
)
def test_the_verdict_follows_what_the_edit_does(edit, words):
    model, planted, fix = biased()
    photos = replace(IMAGES[:40], raw_labels=None)
    result = vi.audit(model, photos, {"raw": planted, "fixed": [planted, edit(fix)]})
    assert words in verdict(result, fix)


def test_few_photos_do_not_pass_for_no_bias():
    model, planted, fix = biased()
    photos = replace(IMAGES[:4], raw_labels=None)
    result = vi.audit(model, photos, {"raw": planted, "fixed": planted})
    wide = result.table.assign(low=-1.0, high=2.0)
    assert "the fix does not remove it" in verdict(replace(result, table=wide), fix)
