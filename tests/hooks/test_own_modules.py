"""The network is open: subclasses, swapped modules, added points and PyTorch's own hooks."""

import copy
from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import vitpe_interp as vi
from tests.helpers import noise_images, pixels, small_model
from vitpe_interp.model.kernels import blocks

X = pixels(7)


class Gated(vi.Block):
    """Multiplies its output by a gate of four units, which is a point of its own."""

    def __init__(self, cfg):
        super().__init__(cfg)
        self.hook_gate = vi.HookPoint("batch token unit", unit=4)

    def forward(self, resid_pre, position, run):
        out = super().forward(resid_pre, position, run)
        return out * self.hook_gate(out[..., :4].sigmoid(), run).mean(-1, keepdim=True)


def gated_by_hooks(edit=lambda gate, layer: gate):
    """The same computation in the plain model."""

    def gate(out, hook):
        return out * edit(out[..., :4].sigmoid(), hook.layer()).mean(-1, keepdim=True)

    return [("resid_post", gate)]


@pytest.fixture(params=["built", "swapped"])
def models(request, monkeypatch):
    monkeypatch.setattr(blocks, "_CHUNK_VALUES", 2 * 13 * 48)
    plain = small_model("rope")
    if request.param == "built":
        return plain, vi.HookedViT(plain.cfg, plain.state_dict(), block=Gated)
    model = copy.deepcopy(plain)
    assert not any("gate" in name for name in model.hook_dict)
    for layer, block in enumerate(plain.blocks):
        model.blocks[layer] = Gated(plain.cfg)
        model.blocks[layer].load_state_dict(block.state_dict())
    return plain, model


@torch.no_grad()
def test_a_subclass_runs(models):
    plain, model = models
    torch.testing.assert_close(model(X), plain.run_with_hooks(X, gated_by_hooks()))
    assert not torch.allclose(model(X), plain(X), atol=1e-2)


@pytest.mark.parametrize("layer", range(3))
def test_its_point_is_cached_edited_and_measured_at_every_layer(models, layer):
    (plain, model), images, gates = models, noise_images(6), {}
    x = model.preprocess(images)
    plain.run_with_hooks(x, gated_by_hooks(lambda gate, at: gates.setdefault(at, gate)))
    for names_filter in (None, ("gate", layer)):
        cache = model.run_with_cache(x, names_filter)[1]
        torch.testing.assert_close(cache["gate", layer], gates[layer], atol=1e-5, rtol=1e-4)
    assert cache.as_grid("gate", layer).shape == (6, 3, 4, 4)

    def top_row_closed(gate, at):
        return gate.index_fill(1, torch.arange(1, 5), 0) if at == layer else gate

    edited = model(x, interventions=vi.Ablate("gate", layers=layer, region=vi.Region(rows=0)))
    torch.testing.assert_close(edited, plain.run_with_hooks(x, gated_by_hooks(top_row_closed)))

    table = vi.measure(model, images, vi.MeanCosine(site="gate")).table
    units = F.normalize(gates[layer][:, 1:].detach(), dim=-1)
    assert table.value[layer] == pytest.approx((units @ units.mT).mean().item(), abs=1e-5)


def test_a_sweep_takes_the_added_point(models):
    plain, model = models
    options = {"point": "gate", "ablate": "mean", "score": lambda out: out[:, 0]}
    table = vi.patching_sweep(model, X, "component", **options).table
    for layer, score in enumerate(table.score):
        hooks = gated_by_hooks(
            lambda g, at, own=layer: g[:, 1:].mean(1, keepdim=True) if at == own else g
        )
        assert score == pytest.approx(plain.run_with_hooks(X, hooks)[:, 0].mean().item(), abs=1e-4)


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda self, x, position, run: x, "hook_gate is hooked and never fired"),
        (
            lambda self, x, position, run: self.hook_gate(x, run),
            r"declared as \(batch, token, unit",
        ),
        (lambda s, x, _, run: [s.hook_gate(x[..., :4], run) for _ in "ab"] and x, "fired twice"),
    ],
)
def test_a_point_that_is_fired_wrongly_is_named(forward, message):
    model = vi.HookedViT(small_model().cfg, block=type("Wrong", (Gated,), {"forward": forward}))
    with pytest.raises(ValueError, match=message):
        model.run_with_cache(X, "gate")
    with pytest.raises(ValueError, match=message):
        vi.measure(model, noise_images(4), vi.SSDC(layers=2), {"a": vi.Ablate("gate", layers=0)})


def test_a_block_cannot_stand_in_two_places():
    model = small_model()
    model.blocks[2] = model.blocks[1]
    with pytest.raises(ValueError, match="only one place"):
        model.run_with_cache(X)


@pytest.mark.parametrize("scheme", ["learned", "conv"])
@pytest.mark.parametrize("cached", [None, "result"])
@torch.no_grad()
def test_a_pytorch_hook_on_any_module_fires_once_with_the_whole_batch(scheme, cached, monkeypatch):
    monkeypatch.setattr(blocks, "_CHUNK_VALUES", 2 * 13 * 48)
    model = small_model(scheme, ln_pre=True, gated_mlp=scheme == "conv", d_projection=6)
    logits, cache = model.run_with_cache(X)
    expected = {"": logits, "head": logits, "position": cache["pos_embed"][:1]}
    expected |= {"patch_embed": cache["patch_embed"], "pool": cache["ln_final_out"][:, 0]}
    expected |= {name: cache[f"{name}_out"] for name in ("ln_pre", "ln_final")}
    points = {"": "resid_post", ".ln1": "ln1_out", ".ln2": "ln2_out", ".mlp.up": "pre"}
    points |= {".attn": "attn_out", ".attn.out": "attn_out", ".mlp": "mlp_out"}
    for layer in range(3):
        expected |= {f"blocks.{layer}{part}": cache[point, layer] for part, point in points.items()}

    for name, module in model.named_modules():
        if isinstance(module, nn.ModuleList | nn.ModuleDict) or (cached and not name):
            continue
        kept = []
        hook = module.register_forward_hook(lambda _, __, t, kept=kept: kept.append((t, t.clone())))
        model.run_with_cache(X, cached) if cached else model(X)
        hook.remove()
        ((held, then),) = kept
        assert torch.equal(held, then), name
        assert len(held) == 7 or name.startswith("position"), name
        if name in expected:
            torch.testing.assert_close(held, expected[name], atol=1e-4, rtol=1e-4, msg=name)


@torch.no_grad()
def test_every_other_way_of_watching_a_module_sees_the_whole_batch(monkeypatch):
    monkeypatch.setattr(blocks, "_CHUNK_VALUES", 2 * 13 * 48)
    model, shapes = small_model(), []
    mlp = model.blocks[2].mlp

    def note(module, inputs, *_):
        if module is mlp:
            shapes.append(inputs[0].shape)

    for register in (mlp.register_forward_pre_hook, nn.modules.module.register_module_forward_hook):
        with register(note):
            model(X)
    mlp.forward = lambda *inputs: note(mlp, inputs) or type(mlp).forward(mlp, *inputs)
    model(X)
    assert shapes == [(7, 13, 32)] * 3


def test_a_pytorch_hook_can_edit_and_sees_each_condition_and_the_gradient():
    model, calls = small_model(), defaultdict(int)
    with model.blocks[1].mlp.register_forward_hook(lambda _, __, out: 0 * out):
        edited = model(X)
    torch.testing.assert_close(edited, model(X, interventions=vi.Ablate("mlp_out", layers=1)))
    with model.blocks[0].register_forward_hook(lambda *_: calls.update(n=calls["n"] + 1)):
        conditions = {"a": [], "b": vi.Ablate("z", layers=2)}
        vi.measure(model, noise_images(4), vi.Loss(), conditions)
    with model.blocks[2].mlp.register_full_backward_hook(
        lambda _, __, g: calls.update(g=g[0].shape)
    ):
        model(X).sum().backward()
    assert calls == {"n": 2, "g": (7, 13, 32)}


def test_rms_norm_is_torchs_and_the_cache_can_take_it_apart():
    model = small_model(norm="rms", ln_pre=True, d_projection=6)
    logits, cache = model.run_with_cache(X)
    expected = F.rms_norm(cache["resid_mid", 1], [32], model.blocks[1].ln2.weight, 1e-6)
    torch.testing.assert_close(cache["ln2_out", 1], expected)
    assert "ln_final.bias" not in model.state_dict()
    parts = cache.logit_attrs(cache.decompose_resid(), 3, incl_bias=True)
    torch.testing.assert_close(parts.sum(0), logits[:, 3], atol=1e-4, rtol=1e-4)


def test_one_norm_and_the_readout_can_be_swapped():
    class MaxPool(nn.Module):
        def forward(self, stream):
            return stream.amax(-2)

    model = small_model()
    model.ln_final, model.pool, model.head = vi.Norm(model.cfg), MaxPool(), nn.Linear(32, 5)
    logits, cache = model.run_with_cache(X)
    expected = model.head(F.rms_norm(cache["resid_post", -1], [32], eps=1e-6).amax(1))
    for out in (logits, model(X), cache.logit_lens()[-1]):
        torch.testing.assert_close(out, expected, atol=1e-4, rtol=1e-4)
    with pytest.raises(vi.NotApplicableError, match=r"model\.pool is a MaxPool"):
        cache.logit_attrs(cache.decompose_resid(), 0)


@dataclass(frozen=True)
class Halves(vi.Intervention):
    """Shows the first half of the stream as a point, as an autoencoder shows its code."""

    def points(self, model):
        return {"blocks.1.hook_half": vi.HookPoint("batch token unit", unit=16)}

    def resolve(self, model):
        def splice(x, hook):
            return torch.cat([hook.run.fire("blocks.1.hook_half", x[..., :16]), x[..., 16:]], -1)

        return [(("resid_mid", 1), splice)]


def test_an_intervention_adds_a_point():
    model, images = small_model(), noise_images(6)
    x = model.preprocess(images)
    cache = model.run_with_cache(x, interventions=Halves())[1]
    assert torch.equal(cache["half", 1], cache["resid_mid", 1][..., :16])
    assert "blocks.1.hook_half" not in model.hook_dict

    def zero(stream, hook):
        stream[..., :16] = 0

    expected = model.run_with_hooks(x, [(("resid_mid", 1), zero)])
    torch.testing.assert_close(model(x, interventions=Halves() + vi.Ablate("half")), expected)
    with model.intervene(Halves()):
        assert "blocks.1.hook_half" in model.hook_dict
        torch.testing.assert_close(model(x, interventions=vi.Ablate("half")), expected)
    table = vi.measure(model, images, vi.MeanCosine(site="half"), {"spliced": Halves()}).table
    units = F.normalize(cache["half", 1][:, 1:], dim=-1)
    np.testing.assert_allclose(table.value, (units @ units.mT).mean(), atol=1e-5)


def test_a_model_that_its_config_would_not_rebuild_is_not_saved(models, tmp_path):
    plain, model = models
    with pytest.raises(ValueError, match=r"model\.blocks\.0 is not what the config builds"):
        model.save_pretrained(tmp_path)
    with plain.blocks[1].mlp.register_forward_hook(print), pytest.raises(ValueError, match="hook"):
        plain.save_pretrained(tmp_path)
    plain.head = nn.Linear(32, 6)
    with pytest.raises(ValueError, match=r"model\.head is not"):
        plain.save_pretrained(tmp_path)
    assert not any(tmp_path.iterdir())
    plain.head = nn.Linear(32, 5)
    plain.save_pretrained(tmp_path)
    torch.testing.assert_close(vi.HookedViT.from_pretrained(tmp_path)(X), plain(X))


@pytest.mark.parametrize("settings", [{"activation": "relu"}, {"n_heads": 4}, {"ln_eps": 0.1}])
def test_a_block_from_another_config_is_not_saved(settings, tmp_path):
    model = small_model()
    model.blocks[2] = vi.Block(replace(model.cfg, **settings))
    with pytest.raises(ValueError, match=r"model\.blocks\.2\S* is not"):
        model.save_pretrained(tmp_path)


def test_what_an_analysis_would_miss_is_refused():
    model = small_model()
    with model.register_forward_hook(lambda *_: None), pytest.raises(ValueError, match="itself"):
        model.run_with_cache(X)
    with model.head.register_forward_hook(lambda _, __, out: 2 * out):
        cache = model.run_with_cache(X)[1]
        with pytest.raises(vi.NotApplicableError, match="is hooked"):
            cache.logit_attrs(cache.decompose_resid(), 0)
    model.head = nn.Sequential(nn.Dropout(), model.head)
    with pytest.raises(ValueError, match="Dropout in training mode"):
        vi.measure(model, noise_images(4), vi.Loss())
    torch.testing.assert_close(model.eval().run_with_cache(X)[0], cache.logit_lens()[-1])


def test_patch_features_follow_a_pytorch_hook_on_the_final_norm():
    model = small_model()
    with model.ln_final.register_forward_hook(lambda _, __, out: 0 * out):
        assert not model.patch_features(X).any()


@pytest.mark.parametrize("name", ["out", "value"])
def test_a_declared_name_comes_before_an_alias(name):
    class Named(vi.Block):
        def __init__(self, cfg):
            super().__init__(cfg)
            setattr(self, f"hook_{name}", vi.HookPoint("batch token unit", unit=2))

        def forward(self, x, position, run):
            getattr(self, f"hook_{name}")(x[..., :2], run)
            return super().forward(x, position, run)

    cache = vi.HookedViT(small_model().cfg, block=Named).run_with_cache(X)[1]
    key = "blocks.1.hook_out" if name == "out" else ("value", 1)
    assert torch.equal(cache[key], cache["resid_pre", 1][..., :2])


def test_a_model_that_lent_its_blocks_keeps_its_names():
    lender, other, edit = small_model(), small_model(), vi.Ablate("z", layers=1)
    expected = lender(X, interventions=edit)
    other.blocks[1], other.blocks[2] = lender.blocks[2], lender.blocks[1]
    other.run_with_cache(X)
    assert torch.equal(lender(X, interventions=edit), expected)


def test_a_subclass_with_its_own_readout_sees_every_token():
    class MaxPooled(vi.HookedViT):
        def unembed(self, stream, run):
            return stream.amax(1)

    model = MaxPooled(small_model().cfg)
    torch.testing.assert_close(model(X), model(X, stop_at_layer=3).amax(1))
