import copy
import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import vitpe_interp as vi
from tests.helpers import SCHEMES, noise_images, relative_error, small_model
from vitpe_interp.training import feed, step

QUICK = {"epochs": 2, "batch_size": 16, "progress": False}


def flat(model):
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach()


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_parameter_of_every_scheme_is_trained(scheme, precision):
    model = small_model(scheme, n_layers=2)
    before = copy.deepcopy(model.state_dict())
    vi.train(model, noise_images(8), precision=precision, weight_decay=0, **QUICK)
    for name, weight in model.named_parameters():
        assert not torch.equal(weight, before[name]), name
        assert weight.dtype == torch.float32
        assert weight.grad is None


@pytest.mark.parametrize(("scheme", "low", "high"), [("rope", 0.9, 1), ("none", 0.24, 0.26)])
def test_shapes_is_learned_only_with_position(scheme, low, high):
    sizes = {"d_model": 32, "n_layers": 2, "n_heads": 2, "d_mlp": 32, "n_classes": 4}
    model = vi.new_model(vi.HookedViTConfig(pos_encoding=scheme, **sizes))
    images = vi.load_images("shapes", limit=4096 if scheme == "rope" else 512)
    test = vi.load_images("shapes", split="test", limit=256)
    vi.train(model, images, eval_images=test, epochs=1, batch_size=32, progress=False)
    right = model(model.preprocess(test)).argmax(1).numpy() == test.labels
    assert low <= right.mean() <= high
    assert model.cfg.provenance["accuracy"] == right.mean()
    assert model.cfg.provenance["recipe"]["augment"] == 0
    assert model.cfg.class_names == images.classes


def test_history_reports_the_true_loss_and_accuracy():
    model, images = small_model(), noise_images(32)
    logits, labels = model(model.preprocess(images)), torch.from_numpy(images.labels)
    still = {"muon_lr": 0, "adamw_lr": 0, "augment": 0, "precision": "fp32"}
    history = vi.train(model, images, **still, **QUICK)
    assert history["epoch"].tolist() == [1, 2]
    loss = F.cross_entropy(logits, labels, label_smoothing=0.1).item()
    assert history["loss"].tolist() == pytest.approx([loss, loss], rel=1e-5)
    assert history["train_accuracy"][1] == pytest.approx((logits.argmax(1) == labels).sum() / 32)
    assert history["eval_accuracy"].isna().all()
    assert json.loads(json.dumps(model.cfg.provenance))["accuracy"] is None


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("bf16", 0.05)])
def test_parts_of_a_batch_add_up_to_its_gradient(monkeypatch, precision, tolerance):
    model, images, seen = small_model(), noise_images(16), []
    labels = torch.from_numpy(images.labels)
    loss = F.cross_entropy(model(model.preprocess(images)), labels, label_smoothing=0.1)
    expected = torch.cat([g.flatten() for g in torch.autograd.grad(loss, model.parameters())])
    monkeypatch.setattr(step, "_VALUES_PER_THREAD", 13 * 48 * 5 // torch.get_num_threads())
    monkeypatch.setattr(
        step.Optimizer,
        "step",
        lambda *_: seen.append(torch.cat([p.grad.flatten() for p in model.parameters()])),
    )
    vi.train(model, images, augment=0, precision=precision, **QUICK)
    assert relative_error(seen[1], expected) < tolerance


def test_a_seed_fixes_the_run_and_nothing_else_does():
    def run(seed, **options):
        model = small_model(dropout=0.1)
        torch.rand(3)
        state = torch.get_rng_state()
        vi.train(model, noise_images(), seed=seed, **options, **QUICK)
        assert torch.equal(state, torch.get_rng_state())
        return flat(model)

    assert torch.equal(run(0), run(0, eval_images=noise_images(7, seed=5)))
    assert not torch.equal(run(0), run(1))


def test_new_model_depends_on_its_seed_alone():
    cfg, state = small_model().cfg, torch.get_rng_state()
    first, again, other = (flat(vi.new_model(cfg, seed)) for seed in (0, 0, 1))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert torch.equal(state, torch.get_rng_state())


def test_permutation_training_draws_afresh_for_each_image_and_step():
    model, drawn = small_model(), []
    model.add_hook("hook_embed", lambda _, hook: drawn.extend(hook.run.permutation.tolist()))
    same_image = vi.load_images(np.zeros((4, 12, 16, 3), np.uint8), labels=[0] * 4)
    vi.train(model, same_image, interventions=vi.PermuteTokens(), epochs=5, augment=0)
    assert len(set(map(tuple, drawn))) == len(drawn) == 20
    assert model.cfg.provenance["interventions"] == ["PermuteTokens()"]


def test_each_epoch_shows_every_image_in_a_new_order():
    model, ids = small_model(), []
    model.add_hook("hook_embed", lambda _, hook: ids.extend(hook.run.image_ids.tolist()))
    vi.train(model, noise_images(40), interventions=vi.PermuteTokens(), **QUICK)
    assert set(ids[:48]) == set(ids[48:]) == set(range(40))
    assert ids[:48] != ids[48:]


@pytest.mark.parametrize("augmentable", [False, True])
@pytest.mark.parametrize("streams", [False, True])
def test_only_augmentable_training_images_are_changed(monkeypatch, augmentable, streams):
    monkeypatch.setattr(feed, "_LARGEST_RESIDENT", 0 if streams else 10**9)
    model, seen = small_model(), []
    images = replace(noise_images(1, size=(30, 50)), augmentable=augmentable)
    model.add_hook("hook_input", lambda x, _: seen.append(x.clone()))
    vi.train(model, images, eval_images=images, epochs=1, precision="fp32", progress=False)
    trained_on, scored = seen
    assert torch.equal(scored, model.preprocess(images))
    assert torch.equal(trained_on, scored) != augmentable


def test_streamed_and_resident_images_train_alike(monkeypatch):
    resident, streamed = small_model(), small_model()
    vi.train(resident, noise_images(size=(20, 20)), augment=0, **QUICK)
    monkeypatch.setattr(feed, "_LARGEST_RESIDENT", 0)
    vi.train(streamed, noise_images(size=(20, 20)), augment=0, **QUICK)
    assert torch.equal(flat(resident), flat(streamed))


def test_eval_classes_are_matched_by_name():
    pixels = np.random.default_rng(0).integers(0, 256, (20, 12, 16, 3), dtype=np.uint8)
    names = ["cat"] * 15 + ["dog"] * 5
    images = vi.load_images(pixels, labels=names)
    reordered = vi.load_images(pixels, labels=names, classes=["dog", "cat"])
    scores = [
        vi.train(small_model(n_classes=2), images, eval_images=each, **QUICK)["eval_accuracy"][1]
        for each in (images, reordered)
    ]
    assert scores[0] == scores[1] > 0.5


@pytest.mark.parametrize("training", [False, True])
def test_mode_and_frozen_parameters_are_left_alone(training):
    model = small_model().train(training).requires_grad_(False)
    model.head.requires_grad_()
    blocks, head = flat(model.blocks), flat(model.head)
    with torch.no_grad():
        vi.train(model, noise_images(), eval_images=noise_images(4), **QUICK)
    assert model.training == training
    assert torch.equal(blocks, flat(model.blocks))
    assert not torch.equal(head, flat(model.head))


def test_training_again_keeps_the_earlier_record():
    model = small_model()
    vi.train(model, noise_images(), **QUICK)
    first = model.cfg.provenance
    vi.train(model, noise_images(), seed=1, **QUICK)
    assert model.cfg.provenance["started_from"] == first


def test_a_nan_loss_stops_the_run():
    model = small_model()
    model.add_hook(("mlp_out", 0), lambda out, _: out * torch.nan)
    with pytest.raises(ValueError, match="NaN or infinite in epoch 1"):
        vi.train(model, noise_images(), **QUICK)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epoch": 3}, "Did you mean 'epochs'"),
        ({"epochs": 0}, "epochs must be"),
        ({"seed": -1}, "seed must be"),
        ({"augment": "light"}, "augment must be a number from 0 to 1"),
        ({"muon_lr": float("nan")}, "muon_lr must be"),
        ({"precision": "fp16"}, "Choose from: auto, bf16, fp32"),
        ({"eval_images": np.zeros((2, 12, 16, 3), np.uint8)}, "no labels"),
    ],
)
def test_bad_settings_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        vi.train(small_model(), noise_images(), **options)


def test_data_and_models_that_cannot_train_are_refused():
    pixels = np.zeros((2, 12, 16, 3), np.uint8)
    for model, images, message in [
        (small_model(), pixels, "needs labels"),
        (small_model(), vi.load_images(pixels, labels=["a", "b"]), "n_classes=2"),
        (small_model(), vi.load_images(pixels, labels=[0, 7]), "n_classes=8"),
        (small_model().half(), noise_images(), "fp32"),
        (small_model().requires_grad_(False), noise_images(), "frozen"),
    ]:
        with pytest.raises(ValueError, match=message):
            vi.train(model, images)
