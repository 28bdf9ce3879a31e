import shutil

import pandas as pd
import pytest
import torch

import vitpe_interp as vi


def run(path, out, **overrides):
    overrides = {"seeds": 1, "runs": ["plain"]} | overrides
    return vi.run_study(vi.load_study(path, **overrides), out, progress=False)


def stamps(out, name):
    return {path: path.stat().st_mtime_ns for path in out.glob(f"runs/**/{name}")}


def test_a_study_is_train_then_measure(tiny, out):
    result = vi.run_study(tiny, out, progress=False)
    study = vi.load_study(tiny)
    cfg = vi.HookedViTConfig(
        image_size=16, d_model=16, n_layers=2, n_heads=2, d_mlp=16, n_classes=2
    )
    losses = []
    for seed in (0, 1):
        model = vi.new_model(cfg, seed)
        vi.train(model, study.data.train(), epochs=2, batch_size=8, seed=seed, progress=False)
        torch.testing.assert_close(result.model("appris é", seed).state_dict(), model.state_dict())
        losses.append(vi.measure(model, study.data.test(), vi.Loss()).table["value"][0])
    losses = pd.Series(losses)
    row = result.summary.query("run == 'appris é' and metric == 'loss'").iloc[0]
    assert (row["mean"], row["deviation"]) == pytest.approx((losses.mean(), losses.std()), abs=1e-6)
    assert list(result.claims["verdict"]) == ["held", "failed"]

    page = (out / "tiny" / "report.html").read_text(encoding="utf-8")
    assert "Étude &lt;b&gt;" in page
    assert f"{losses.mean():.3f} ± {losses.std():.3f}" in page
    assert "2, batch 8" in page
    assert "'=A loss" in (out / "tiny" / "claims.csv").read_text(encoding="utf-8")
    assert pd.read_csv(out / "tiny" / "table.csv").shape == result.table.shape

    again = vi.StudyResult.load(shutil.move(out, out.with_name("moved")) / "tiny")
    pd.testing.assert_frame_equal(again.table, result.table)
    pd.testing.assert_frame_equal(again.claims, result.claims)
    assert again.measurement("all", "plain", 1).similarity("intact", 0).shape == (16, 16)


def test_finished_work_is_kept(tiny, out):
    first = run(tiny, out)
    models, measured = stamps(out, "model.safetensors"), stamps(out, "result.json")
    assert list(first.claims["verdict"]) == ["held", "not run"]
    assert run(tiny, out, settings={"claims": []}).table.equals(first.table)
    assert stamps(out, "result.json") == measured

    other = tiny.with_name("other.toml")
    other.write_bytes(tiny.read_bytes().replace(b"plain", b"renamed"))
    assert run(other, out, runs=["renamed"]).table["value"].equals(first.table["value"])
    assert stamps(out, "result.json") == measured
    assert (out / "other" / "report.html").exists()

    changes = [
        {"measure": {"all": {"metrics": ["Loss"]}}},
        {"measure": {"all": {"limit": 9}}},
        {"measure": {"all": {"conditions": ["permuted", "intact"]}}},
        {"conditions": {"permuted": [{"type": "PermuteTokens", "seed": 1}]}},
    ]
    for count, settings in enumerate(changes, 2):
        run(tiny, out, settings=settings)
        assert len(stamps(out, "result.json")) == count
    assert stamps(out, "model.safetensors") == models


def test_a_change_never_reuses_a_model(tiny, out, write_images):
    bare = {"claims": [], "measure": {"all": {"runs": []}}}
    changes = [
        {},
        {"seeds": [1]},
        {"train": {"muon_lr": 0.01}},
        {"model": {"ln_eps": 1e-5}},
        {"data": {"train_limit": 12}},
        {"runs": {"plain": {"trained": False}}},
        {"runs": {"plain": {"interventions": ["PermuteTokens"]}}},
        {"runs": {"plain": {"interventions": [{"type": "PermuteTokens", "fraction": 0.5}]}}},
    ]
    for count, settings in enumerate(changes, 1):
        run(tiny, out, seeds=None, settings={"seeds": 1} | bare | settings)
        assert len(stamps(out, "model.safetensors")) == count
    write_images(tiny.parent / "données", ["train"], seed=1)
    run(tiny, out, settings=bare)
    assert len(stamps(out, "model.safetensors")) == len(changes) + 1


def test_new_test_images_are_measured_without_training(tiny, out, write_images):
    first = run(tiny, out)
    write_images(tiny.parent / "données", ["test"], seed=1)
    assert not run(tiny, out).table.equals(first.table)
    assert len(stamps(out, "model.safetensors")) == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"conditions": {"permuted": ["AblatePE"]}}, "of the run 'plain'.*no position encoding"),
        ({"runs": {"plain": {"interventions": ["AblatePE"]}}}, r"\[runs.plain\].*no position"),
        ({"measure": {"all": {"metrics": ["SSDC"]}}}, "The claim.*Unknown metric 'loss'"),
        ({"sections": [{"heading": "H", "show": [{"metric": "ssd"}]}]}, "Did you mean 'ssdc'"),
        ({"sections": [{"heading": "H", "show": [{"metric": "ssdc", "layer": 2}]}]}, "layer"),
    ],
)
def test_what_cannot_work_is_found_before_training(tiny, out, settings, message):
    with pytest.raises(ValueError, match=message):
        run(tiny, out, runs=None, settings=settings)
    assert not (out / "runs").exists()


def test_a_section_says_what_was_not_run(tiny, out):
    show = [{"metric": "loss", "run": ["plain", "appris é"]}, {"metric": "ssdc", "run": "appris é"}]
    result = run(tiny, out, settings={"sections": [{"heading": "H", "show": show}]})
    assert "Not run: 1 of" in (result.folder / "report.html").read_text(encoding="utf-8")


def test_a_damaged_result_is_named(tiny, out):
    path = run(tiny, out).folder / "study.json"
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(ValueError, match=r"study\.json is damaged"):
        vi.StudyResult.load(path.parent)


def test_styles_lie_beside_the_file_and_count_by_content(tiny, out, write_images):
    settings = {"conditions": {"permuted": [{"type": "Stylize", "styles": "styles"}]}}
    for seed, n_results in [(0, 1), (0, 1), (1, 2)]:
        write_images(tiny.parent / "styles", ["."], seed=seed)
        run(tiny, out, limit=2, settings=settings)
        assert len(stamps(out, "result.json")) == n_results
