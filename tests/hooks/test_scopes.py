import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import pytest
import torch

import vitpe_interp as vi
from tests.helpers import pixels, small_model

X = pixels()


def zero(tensor, hook):
    return torch.zeros_like(tensor)


def fail(tensor, hook):
    raise RuntimeError("from the hook")


def test_a_hook_that_raises_leaves_the_model_as_it_was():
    model = small_model()
    clean = model(X)
    hooks = [("hook_pos_embed", zero), (("z", 1), fail)]
    with pytest.raises(RuntimeError, match="from the hook"):
        model.run_with_hooks(X, hooks)
    with pytest.raises(RuntimeError, match="from the hook"), model.hooks(hooks):
        model(X)
    assert torch.equal(model(X), clean)


def test_a_nested_scope_removes_only_its_own_hooks():
    model = small_model()
    clean, ablated = model(X), model(X, interventions=vi.AblatePE())
    with model.intervene(vi.AblatePE()):
        with model.hooks([(("mlp_out", 0), zero)]):
            assert not torch.equal(model(X), ablated)
        model.run_with_hooks(X, [(("mlp_out", 0), zero)])
        model.reset_hooks()
        assert torch.equal(model(X), ablated)
    assert torch.equal(model(X), clean)


def test_threads_do_not_see_each_others_scopes():
    model, barrier = small_model(), threading.Barrier(2, timeout=60)

    def scaled(alpha):
        with model.intervene(vi.ScalePE(alpha)):
            barrier.wait()
            out = model(X)
            barrier.wait()
        return out

    with ThreadPoolExecutor(2) as pool:
        for alpha, out in zip((0, 2), pool.map(scaled, (0, 2)), strict=True):
            torch.testing.assert_close(out, model(X, interventions=vi.ScalePE(alpha)))


def test_added_hooks_last_until_reset_and_permanent_ones_longer():
    model, fired = small_model(), []

    def note(tensor, hook):
        hook.ctx["seen"] = True
        fired.append(hook.layer())

    model.add_hook("blocks.0.hook_in", note)
    model.add_hook("blocks.2.hook_out", note, is_permanent=True)
    model(X)
    assert model.hook_dict["blocks.0.hook_resid_pre"].ctx == {"seen": True}
    model.reset_hooks()
    assert model.hook_dict["blocks.0.hook_resid_pre"].ctx == {}
    model(X)
    model.reset_hooks(including_permanent=True)
    model(X)
    assert fired == [0, 2, 2]


def test_a_partial_may_bind_an_argument_that_comes_before_the_hook():
    def silence(z, head, hook):
        z[:, :, head] = 0

    model = small_model()
    hooked = model.run_with_hooks(X, [("z", partial(silence, head=1))])
    assert torch.equal(hooked, model(X, interventions=vi.Ablate("z", heads=1)))


def test_an_added_backward_hook_fires_on_a_frozen_model():
    model, shapes = small_model().requires_grad_(False), []
    model.add_hook(("z", 1), lambda grad, hook: shapes.append(grad.shape), dir="bwd")
    model(X).sum().backward()
    assert shapes == [(3, 13, 2, 16)]


def test_at_one_point_scopes_come_first_then_interventions_hooks_and_the_cache():
    @dataclass(frozen=True)
    class AddOne(vi.Intervention):
        def resolve(self, model):
            return [("pos_embed", lambda table, hook: table + 1)]

    model = small_model()
    with model.hooks([("hook_pos_embed", lambda table, hook: table - 5)]):
        cache = model.run_with_cache(
            X,
            interventions=AddOne() + vi.ScalePE(2),
            fwd_hooks=[("hook_pos_embed", lambda table, hook: table.square())],
        )[1]
    torch.testing.assert_close(cache["pos_embed"][0], ((model.W_pos - 5 + 1) * 2).square())


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
@pytest.mark.parametrize("scheme", ["learned", "relative"])
def test_a_copy_takes_hooks_and_shares_nothing(clone, scheme):
    model = small_model(scheme)
    clean, ablated = model(X), model(X, interventions=vi.AblatePE())
    with model.intervene(vi.AblatePE()):
        twin = clone(model)
        assert torch.equal(twin(X), clean)
    assert torch.equal(twin(X, interventions=vi.AblatePE()), ablated)
    twin.add_hook("hook_embed", zero)
    twin.hook_dict["hook_embed"].ctx["mine"] = 1
    with torch.no_grad():
        for parameter in twin.position.parameters():
            parameter.zero_()
    assert torch.equal(model(X), clean)
    assert model.hook_dict["hook_embed"].ctx == {}
    twin.reset_hooks()
    torch.testing.assert_close(twin(X), ablated)


def test_analysis_ignores_dropout_and_leaves_the_mode():
    model = small_model(dropout=0.5)
    expected = model(X)
    model.train()
    assert not torch.allclose(model(X), expected, atol=1e-3)
    torch.testing.assert_close(model.run_with_cache(X)[0], expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(model.run_with_hooks(X), expected)
    assert model.training
