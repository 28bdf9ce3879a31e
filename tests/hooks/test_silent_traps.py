"""Calls that once could have given a wrong number without a word."""

import copy
import io
from functools import partial

import pytest
import torch

import vitpe_interp as vi
from tests.helpers import pixels, relative_error, small_model

FLIP = vi.MovePositions(flip="vertical")


def stored(stream):
    file = io.BytesIO()
    torch.save(stream, file)
    return torch.load(io.BytesIO(file.getvalue()))


HANDLING = [lambda s: s, lambda s: (2 * s.clone() - s).detach(), copy.deepcopy, stored]
HANDLING.append(lambda s: torch.cat(s.split([1, 12], 1), 1))


@pytest.mark.parametrize("handle", HANDLING)
@pytest.mark.parametrize("scheme", ["rope", "alibi", "conv"])
def test_a_stream_remembers_a_grid_that_has_the_native_number_of_tokens(scheme, handle):
    model, x = small_model(scheme), pixels(size=(8, 24))
    logits, cache = model.run_with_cache(x)
    streams = [
        model(x, stop_at_layer=0),
        cache["resid_pre", 0],
        cache["embed"] + cache["pos_embed"],
    ]
    model.run_with_hooks(
        x, [(("resid_pre", 0), lambda stream, hook: streams.append(stream.detach()))]
    )
    for stream in map(handle, (stream.detach() for stream in streams)):
        with pytest.raises(ValueError, match=r"Pass grid=\(2, 6\)"):
            model(stream[:2], start_at_layer=0)
        assert relative_error(model(stream, start_at_layer=0, grid=(2, 6)), logits) < 1e-5


@pytest.mark.parametrize("handle", HANDLING)
@pytest.mark.parametrize("scheme", ["rope", "relative"])
def test_moved_positions_are_not_forgotten(scheme, handle):
    model, x = small_model(scheme), pixels()
    logits, cache = model.run_with_cache(x, interventions=FLIP)
    for stream in (model(x, stop_at_layer=1, interventions=FLIP), cache["resid_post", 0]):
        with pytest.raises(ValueError, match="same MovePositions again"):
            model(handle(stream), start_at_layer=1)
        again = model(handle(stream), start_at_layer=1, interventions=FLIP)
        assert type(again) is torch.Tensor
        assert relative_error(again, logits) < 1e-5


def test_positions_that_were_only_watched_are_not_taken_for_moved():
    model = small_model("rope")
    hooks = [("positions", lambda *_: None)]
    logits, cache = model.run_with_cache(pixels(), incl_bwd=True, fwd_hooks=hooks)
    assert relative_error(model(cache["resid_pre", 1], start_at_layer=1), logits) < 1e-5


def test_a_stream_that_tells_all_is_a_plain_tensor():
    model, x = small_model(), pixels()
    stream = model(x, stop_at_layer=1, interventions=FLIP)  # a table's positions are in the stream
    assert type(stream) is type(model(pixels(size=(8, 8)), stop_at_layer=1)) is torch.Tensor
    assert relative_error(model(stream, start_at_layer=1), model(x, interventions=FLIP)) < 1e-5


EDITS = [
    lambda w: w.zero_(),
    lambda w: w.data.mul_(2),
    lambda w: w.__setitem__(0, 1.0),
    lambda w: w[0].T.detach().fill_(1),
    lambda w: torch.nn.init.zeros_(w),
    lambda w: torch.mul(w.detach(), 2, out=w.detach()),
    lambda w: setattr(w, "data", torch.zeros_like(w)),
    lambda w: w.detach().numpy().fill(0),
]


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("name", ["W_pos", "W_in"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_editing_a_copy_of_the_weights_is_refused(name, edit, mode):
    model = small_model("sincos")
    with mode(), pytest.raises(ValueError, match=r"would not change the model|read-only"):
        edit(getattr(model, name))


def test_a_copy_of_the_weights_computes_like_any_tensor():
    model = small_model()
    for own in (model.W_Q.clone(), 2 * model.W_Q, stored(model.W_Q), copy.deepcopy(model.W_Q)):
        assert type(own) is torch.Tensor
        own.zero_()
    model.W_out[1].square().sum().backward()
    down = model.blocks[1].mlp.down.weight
    torch.testing.assert_close(down.grad, 2 * down)


def test_a_partials_arguments_are_never_printed():
    class Huge:
        def __repr__(self):
            raise AssertionError("printed")

    def scale(z, by, huge, hook):
        return z[: by + 3] * by

    model, x = small_model(), pixels()
    out = model.run_with_hooks(x, [("z", partial(scale, by=0, huge=Huge()))])
    assert torch.equal(out, model(x, interventions=vi.Ablate("z")))
    with pytest.raises(ValueError, match=r"scale at blocks\.0\.attn\.hook_z returned shape"):
        model.run_with_hooks(x, [("z", partial(scale, by=-1, huge=Huge()))])


@pytest.mark.parametrize("scheme", ["learned", "alibi"])
def test_scores_beyond_fp16s_range_do_not_overflow(scheme):
    model, x = small_model(scheme, n_layers=1), pixels()
    with torch.no_grad():
        model.blocks[0].attn.qkv.weight[:64] *= 300
    logits, exact = model.run_with_cache(x)
    assert exact["attn_scores", 0].abs().max() > torch.finfo(torch.float16).max
    out, cache = model.half().run_with_cache(x)
    assert relative_error(cache["attn_scores", 0], exact["attn_scores", 0]) < 0.01
    assert relative_error(out, logits) < 0.02
