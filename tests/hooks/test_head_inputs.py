"""The inputs of single heads and of the MLP reach their own reader, and nothing else."""

import pytest
import torch

import vitpe_interp as vi
from tests.helpers import ENCODERS, pixels, small_model

ON_REQUEST = ["q_input", "k_input", "v_input", "mlp_in"]
MODELS = {"plain": {"layer_scale": True}, "rope": {"pos_encoding": "rope"}, **ENCODERS}


def case(name):
    return small_model(**MODELS[name], image_size=(16, 16)), pixels(size=(16, 16))


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("letter", "qkv")
def test_patching_a_heads_input_is_patching_what_it_makes_of_it(name, letter):
    model, x = case(name)
    _, other = model.run_with_cache(x.flip(0), [letter, f"{letter}_input"])
    by_input, by_vector = (
        model(x, interventions=vi.Patch((point, 1), other, heads=1))
        for point in (f"{letter}_input", letter)
    )
    torch.testing.assert_close(by_input, by_vector, atol=2e-5, rtol=1e-4)
    assert not torch.allclose(by_input, model(x), atol=1e-4)


@pytest.mark.parametrize("name", MODELS)
def test_patching_the_mlps_input_leaves_the_stream_alone(name):
    model, x = case(name)
    _, other = model.run_with_cache(x.flip(0), ["mlp_in", "mlp_out"])
    by_input, by_output = (
        model(x, interventions=vi.Patch(point, other, layers=-1)) for point in ("mlp_in", "mlp_out")
    )
    torch.testing.assert_close(by_input, by_output)


def test_the_gradients_at_a_streams_readers_add_up_to_its_own():
    model, x = small_model(), pixels()
    _, cache = model.run_with_cache(x, [*ON_REQUEST, "resid_pre", "resid_mid"], incl_bwd=True)
    through_heads = sum(cache[f"{point}_grad", 1].sum(2) for point in ON_REQUEST[:3])
    torch.testing.assert_close(
        cache["resid_pre_grad", 1], cache["resid_mid_grad", 1] + through_heads
    )
    torch.testing.assert_close(
        cache["resid_mid_grad", 1], cache["resid_pre_grad", 2] + cache["mlp_in_grad", 1]
    )


@pytest.mark.parametrize(
    ("names_filter", "expected"),
    [
        (None, []),
        (lambda name: "hook_q" in name or "mlp" in name, []),
        (lambda name: name.startswith("blocks.0."), []),
        (lambda name: name.endswith("k_input"), ["k_input"]),
        ("mlp_in", ["mlp_in"]),
        (lambda name: True, ON_REQUEST),
    ],
)
def test_they_are_cached_only_when_asked_for(names_filter, expected):
    _, cache = small_model().run_with_cache(pixels(), names_filter)
    assert [point for point in ON_REQUEST if f"blocks.0.hook_{point}" in cache] == expected


def test_an_edit_of_the_shared_norm_beside_one_of_a_head_is_refused():
    both = vi.Ablate("ln1_out", layers=1) + vi.Ablate("q_input", layers=1, heads=0)
    with pytest.raises(ValueError, match="both edited"):
        small_model()(pixels(), interventions=both)
