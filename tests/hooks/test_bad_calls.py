import pytest
import torch

import vitpe_interp as vi
from tests.helpers import pixels, small_model

X = pixels()
STREAM = torch.zeros(3, 13, 32)


def keep(tensor, hook):
    return None


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (X.to(torch.uint8), {}, "uint8"),
        (X * 40 + 128, {"grid": (3, 4)}, "grid= goes with start_at_layer"),
        (X.permute(0, 2, 3, 1), {}, "channels-last"),
        (X[0], {}, r"\(batch, 3, height, width\), got \(3, 12, 16\)"),
        (X[:0], {}, "no images"),
        (X[..., :15], {}, "does not divide an image of 12×15"),
        (X, {"stop_at_layer": 4}, "outside a model of 3 layers"),
        (X, {"image_ids": [1, 2]}, "each of the 3 images"),
        (X, {"names_filter": "blocks.0.hook_resid_pr"}, "Did you mean 'blocks.0.hook_resid_pre'"),
        (X, {"names_filter": lambda name: "residual" in name}, "matches no hook point"),
        (X, {"names_filter": []}, "matches nothing"),
        (X, {"names_filter": "blocks.0.attn.hook_rot_q"}, "Unknown hook point"),
        (X, {"names_filter": "normalized"}, "'ln2_normalized' or 'ln_final_normalized'"),
        (X, {"pos_slice": 13}, "does not fit 13 tokens"),
        (X, {"pos_slice": (5, 5)}, "keeps none"),
        (X, {"stop_at_layer": 1, "names_filter": ("q", 1)}, "outside the layers that run"),
        (X, {"stop_at_layer": 1, "fwd_hooks": [(("q", 2), keep)]}, "outside the layers that run"),
        (X, {"stop_at_layer": 1, "incl_bwd": True}, "no logits"),
        (STREAM, {"start_at_layer": 1, "fwd_hooks": [(("q", 0), keep)]}, "outside the layers"),
        (STREAM, {"start_at_layer": 0, "interventions": vi.AblatePE()}, "outside the layers"),
        (STREAM, {"start_at_layer": 1, "names_filter": "hook_positions"}, "outside the layers"),
        (STREAM, {"start_at_layer": 2, "stop_at_layer": 1}, "before start_at_layer"),
        (STREAM[:, :7], {"start_at_layer": 1}, r"pass grid=\(rows, columns\)"),
        (
            X,
            {"fwd_hooks": [(("z", 1), lambda z, hook: z[0])]},
            r"<lambda> at blocks.1.attn.hook_z returned shape \(13, 2, 16\)",
        ),
        (X, {"fwd_hooks": [("hook_input", lambda x, hook: x[:1])]}, "hook_input returned shape"),
    ],
)
def test_a_bad_call_names_its_cause(x, options, message):
    with pytest.raises(ValueError, match=message):
        small_model().run_with_cache(x, **options)


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (X, {"fwd_hooks": ("hook_embed", keep)}, "list of .name, function. pairs"),
        (X.numpy(), {}, "model.preprocess"),
        (X, {"intervention": vi.AblatePE()}, "Unknown keyword 'intervention'"),
        (X, {"interventions": vi.AblatePE}, r"Call it: AblatePE\(\)"),
        (X, {"fwd_hooks": [("hook_embed", lambda x, hook: 0)]}, "returned a int"),
    ],
)
def test_a_wrong_type_names_its_cause(x, options, message):
    with pytest.raises(TypeError, match=message):
        small_model().run_with_cache(x, **options)


def test_a_mistake_in_a_scope_shows_when_it_opens():
    model = small_model("none")
    with pytest.raises(ValueError, match="Did you mean 'hook_embed'"):
        model.add_hook("hook_embd", keep)
    with pytest.raises(vi.NotApplicableError, match="no position encoding"):
        model.intervene(vi.AblatePE()).__enter__()
    assert model.scopes.active() == []


def test_backward_hooks_without_gradients_are_refused():
    with torch.no_grad(), pytest.raises(ValueError, match="gradients are turned off"):
        small_model().run_with_hooks(X, bwd_hooks=[("hook_embed", keep)])


def test_what_cannot_fit_is_refused_before_it_is_allocated():
    huge = torch.zeros(()).expand(64, 3, 4096, 4096)
    with pytest.raises(MemoryError, match=r"GB.*names_filter"):
        small_model().run_with_cache(huge)
    with pytest.raises(MemoryError, match=r"1024×1024 grid.*batch_size"):
        small_model("alibi")(huge)
    with pytest.raises(MemoryError, match="512×512 grid"):
        small_model("alibi")(X[:1], interventions=vi.Resize(2048))
    with pytest.raises(MemoryError, match="Resizing 3 images"):
        small_model()(X, interventions=vi.Resize(400_000))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"pos_encoding": "rotary"}, "Unknown pos_encoding 'rotary'.*rope"),
        ({"pos_encoding": ("rope", "rope")}, "twice"),
        ({"pos_encoding": "rope", "d_model": 24}, "d_head that 4 divides"),
        ({"n_heads": 3}, "does not divide d_model"),
        ({"n_layers": 0}, "n_layers must be"),
        ({"image_size": 30}, "does not divide"),
        ({"pooling": "max"}, "Unknown pooling"),
        ({"class_token": False}, "needs a class token"),
    ],
)
def test_a_bad_config_names_its_cause(settings, message):
    with pytest.raises(ValueError, match=message):
        vi.HookedViT(vi.HookedViTConfig(**settings))
