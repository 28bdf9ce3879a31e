"""`PatchPath` against a plain graph, against patches of whole inputs, and TransformerLens."""

import itertools
from functools import partial

import pytest
import torch

import vitpe_interp as vi
from tests.circuits.plain_graph import with_edges_cut
from tests.helpers import ENCODERS, SCHEMES, noise_images, pixels, small_model

pytestmark = pytest.mark.usefixtures("no_gradients")


@pytest.fixture
def no_gradients():
    with torch.no_grad():
        yield


@pytest.mark.parametrize(
    ("edge", "sender", "receiver", "options"),
    [
        (("pos_embed", "L1H1.k"), "pos_embed", ("k_input", 1), {"heads": 1}),
        (("L0H1", "L2H0.q"), ("z", 0), ("q_input", 2), {"heads": 0, "sender_heads": 1}),
        (("0_mlp_out", "L1H0.v"), ("mlp_out", 0), ("v_input", 1), {"heads": 0}),
        (("L1H0", "1_mlp_in"), ("result", 1), ("mlp_in", 1), {"sender_heads": 0}),
        (("L1H1", "readout"), ("z", 1), "readout", {"sender_heads": -1}),
    ],
)
def test_a_path_patch_equals_a_plain_graph(edge, sender, receiver, options):
    model, x = small_model(), pixels()
    _, without = model.run_with_cache(x, interventions=vi.AblatePE())
    patched = model(x, interventions=vi.PatchPath(sender, receiver, without, **options))
    torch.testing.assert_close(patched, with_edges_cut(model, x, lambda *ends: ends == edge))
    assert (patched - model(x)).abs().max() > 1e-3


def all_paths_into(model, receiver, source, **options):
    names = list(model.hook_dict)
    kinds = ("hook_embed", "hook_z", "hook_mlp_out", "hook_pos_out")
    kinds += ("hook_pos_embed",) * bool(model.position.providers("embed"))
    senders = [name for name in names[: names.index(receiver)] if name.endswith(kinds)]
    return [vi.PatchPath(sender, receiver, source, **options) for sender in senders]


def assert_all_paths_equal_the_input(model):
    x = pixels(2, (16, 16))
    moved = [vi.ScalePE(0.5)] * bool(model.cfg.schemes)
    _, source = model.run_with_cache(x.flip(0), lambda name: True, interventions=moved)
    for point, heads in [("q_input", 1), ("k_input", 0), ("v_input", None), ("mlp_in", None)]:
        name = f"blocks.1.hook_{point}"
        by_paths = model(x, interventions=all_paths_into(model, name, source, heads=heads))
        whole = model(x, interventions=vi.Patch(name, source, heads=heads))
        torch.testing.assert_close(by_paths, whole, atol=1e-4, rtol=1e-4)
        assert (whole - model(x)).abs().max() > 1e-3


@pytest.mark.parametrize("first", SCHEMES)
def test_all_the_paths_into_a_receiver_are_its_input_under_each_scheme_and_pair(first):
    later = SCHEMES[SCHEMES.index(first) + 1 :] if first != "none" else []
    for schemes in [first, *itertools.product([first], later)]:
        assert_all_paths_equal_the_input(small_model(schemes, image_size=16, n_layers=2))


@pytest.mark.parametrize(
    "options", [*ENCODERS.values(), {"ln_pre": True, "layer_scale": True}], ids=[*ENCODERS, "clip"]
)
def test_all_the_paths_into_a_receiver_are_its_input_in_each_encoder(options):
    assert_all_paths_equal_the_input(small_model(**options, image_size=16))


def test_the_sender_is_read_after_every_edit_of_it():
    model, x = small_model(), pixels()
    _, intact = model.run_with_cache(x)
    path, ablation = vi.PatchPath("pos_embed", ("k_input", 0), intact), vi.AblatePE()
    for both in (path + ablation, ablation + path):
        _, cache = model.run_with_cache(x, ["k", "q"], interventions=both)
        torch.testing.assert_close(cache["k", 0], intact["k", 0])
        assert not torch.allclose(cache["q", 0], intact["q", 0])


def test_a_region_limits_the_tokens_that_hear():
    model, x = small_model(), pixels()
    _, without = model.run_with_cache(x, interventions=vi.AblatePE())
    path = vi.PatchPath("pos_embed", ("mlp_in", 0), without, region="class")
    ours, plain = (model.run_with_cache(x, interventions=i)[1]["mlp_out", 0] for i in (path, []))
    assert (ours != plain).any(2).any(0).tolist() == [True] + [False] * 12


def test_conditions_that_share_a_path_and_part_ways_along_it():
    model, images = small_model(), noise_images(6)
    path = vi.PatchPath(("z", 0), ("v_input", 2), "no PE", sender_heads=1)
    later = vi.Ablate("mlp_out", layers=1)
    conditions = {"no PE": vi.AblatePE(), "path": path, "both": path + later}
    result = vi.measure(model, images, vi.Loss(), conditions, batch_size=4)
    x = model.preprocess(images)
    _, without = model.run_with_cache(x, "z", interventions=vi.AblatePE())
    direct = vi.PatchPath(("z", 0), ("v_input", 2), without, sender_heads=1) + later
    loss = torch.nn.functional.cross_entropy(
        model(x, interventions=direct), torch.as_tensor(images.labels)
    )
    assert result.table.value.iloc[-1] == pytest.approx(loss.item(), abs=1e-5)


def test_path_patches_equal_those_of_transformer_lens(tmp_path):
    from transformer_lens.model_bridge import TransformerBridge
    from transformers import ViTConfig, ViTForImageClassification

    from benchmarks.circuits import transformer_lens_edges

    sizes = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 48}
    config = ViTConfig(image_size=16, patch_size=4, num_hidden_layers=3, **sizes)
    config.initializer_range = 0.2
    torch.manual_seed(0)
    ViTForImageClassification(config).save_pretrained(tmp_path)
    peer = TransformerBridge.boot_transformers(str(tmp_path), device="cpu").eval()
    model, x = vi.HookedViT.from_pretrained(tmp_path), pixels(2, (16, 16))
    edges = [("L0H1", f"L2H0.{letter}") for letter in "qkv"] + [("0_mlp_out", "1_mlp_in")]
    _, other = model.run_with_cache(x.flip(0))
    paths = [
        *(vi.PatchPath(("z", 0), (f"{c}_input", 2), other, sender_heads=1, heads=0) for c in "qkv"),
        vi.PatchPath(("mlp_out", 0), ("mlp_in", 1), other),
    ]
    for path, theirs in zip(paths, transformer_lens_edges(peer, x, x.flip(0), edges), strict=True):
        torch.testing.assert_close(model(x, interventions=path), theirs, atol=1e-5, rtol=1e-4)
        assert (theirs - model(x)).abs().max() > 1e-3


@pytest.mark.parametrize(
    ("sender", "receiver", "options", "message"),
    [
        (("z", 1), ("q_input", 1), {}, "no path"),
        (("mlp_out", 1), ("mlp_in", 1), {}, "no path"),
        (("q", 0), ("q_input", 1), {}, "The sender of a path is one of"),
        ("embed", ("k", 1), {}, "The receiver of a path is one of"),
        ("embed", "k_input", {}, "several layers"),
        (("z", 0), ("mlp_in", 1), {"heads": 0}, "sender_heads= picks"),
        ("embed", ("k_input", 1), {"heads": 2}, "no head 2"),
        (("mlp_out", 0), "readout", {}, "The source has no blocks.0.hook_mlp_out"),
    ],
)
def test_a_wrong_path_is_refused(sender, receiver, options, message):
    model, x = small_model(), pixels()
    _, source = model.run_with_cache(x, ["embed", "z"])
    with pytest.raises(ValueError, match=message):
        model(x, interventions=vi.PatchPath(sender, receiver, source, **options))


def test_a_path_is_not_patched_twice():
    model, x = small_model(), pixels()
    path = partial(vi.PatchPath, ("z", 0), ("k_input", 1), model.run_with_cache(x.flip(0))[1])
    torch.testing.assert_close(
        model(x, interventions=path(heads=0) + path(heads=1)), model(x, interventions=path())
    )
    with pytest.raises(ValueError, match="patched twice"):
        model(x, interventions=path(heads=0) + path(sender_heads=1))


def test_a_source_whose_results_were_edited_and_not_cached_is_refused():
    model, x = small_model(), pixels()
    _, source = model.run_with_cache(x, interventions=vi.Ablate("result", heads=0))
    with pytest.raises(ValueError, match="hook_result was edited"):
        model(x, interventions=vi.PatchPath(("z", 0), "readout", source))


def test_a_table_that_the_model_lacks_is_refused():
    model, x = small_model("rope"), pixels()
    path = vi.PatchPath("pos_embed", ("k_input", 1), model.run_with_cache(x)[1])
    with pytest.raises(vi.NotApplicableError, match="rot_angles"):
        model(x, interventions=path)
