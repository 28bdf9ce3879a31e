"""Conditions share their blocks up to their first difference, and no number can tell."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
import torch

import vitpe_interp as vi
from tests.helpers import noise_images, small_model
from vitpe_interp.model import hookable

IMAGES = noise_images(10)


@pytest.fixture
def blocks_run(monkeypatch):
    """The number of images that each block is given."""
    counts, run_block = [], hookable.run_block

    def counted(network, block, x, *rest):
        counts.append(len(x))
        return run_block(network, block, x, *rest)

    monkeypatch.setattr(hookable, "run_block", counted)
    return counts


def silenced(layers, head=0):
    return vi.Ablate("z", layers=layers, heads=head)


@pytest.mark.parametrize(
    ("conditions", "n_blocks"),
    [
        ([[], *(silenced(layer) for layer in range(12))], 12 + 78),  # 7.5 passes
        ([silenced(9, i % 2) + vi.ScalePE(i + 2, layers=10) for i in range(8)], 9 + 2 + 8 * 2),
        ([vi.PermuteTokens() + silenced([2, last]) for last in (8, 10)], 12 + 4),
        ([vi.PermuteTokens(0), vi.PermuteTokens(1)], 24),
        ([[], []], 12),
    ],
)
def test_the_blocks_before_the_first_difference_run_once(conditions, n_blocks, blocks_run):
    named = {str(index): condition for index, condition in enumerate(conditions)}
    vi.measure(small_model("rope", n_layers=12), IMAGES, vi.Loss(), named)
    assert sum(blocks_run) == n_blocks * len(IMAGES)


METRICS = [
    vi.SSDC(),
    vi.Accuracy(),
    vi.CKA(site="resid_post"),
    vi.CKA(against_layer=0, variant="layers"),
    vi.AttentionSinks(),
    vi.PositionalScore(),
    vi.NeighbourhoodPreservation(k=3),
    vi.PositionProbe(site="z", of="origin"),
    vi.EffectiveRank(site="ln_final_out"),
]


@pytest.mark.parametrize("metrics", [METRICS, [vi.SSDC(layers=1)], [vi.Loss()]], ids=len)
@pytest.mark.parametrize("scheme", ["rope", "relative"])
def test_each_condition_gets_the_numbers_that_it_gets_alone(scheme, metrics):
    model, base = (
        small_model(scheme, n_layers=4),
        vi.PermuteTokens() + vi.MovePositions(shift=(0, 1)),
    )
    conditions = {
        "first": [],
        "late": silenced(3),
        "patched": base + vi.Patch("z", "first", layers=2),
        "base": base,
        "deeper": base + silenced(1),
        "deepest": base + silenced([1, 3]),
        "stream": base + vi.Ablate("resid_pre", layers=0, region="class"),
        "axis": base + vi.ScalePE(0.5, layers=2, axis="row"),
        "readout": base + vi.Ablate("ln_final_normalized", region=vi.Region(rows=0)),
    }
    shared = vi.measure(model, IMAGES, metrics, conditions, batch_size=4).table
    with model.blocks[0].register_forward_hook(lambda *_: None):  # which rules out all sharing
        alone = vi.measure(model, IMAGES, metrics, conditions, batch_size=4).table
    pd.testing.assert_frame_equal(shared, alone, atol=1e-3, rtol=1e-3)


@dataclass(frozen=True)
class Skip(vi.Intervention):
    """Carries the stream from block 0 to block 2."""

    def resolve(self, model):
        held = []
        return [
            (("resid_pre", 0), lambda x, hook: held.append(x)),
            (("resid_post", 2), lambda x, hook: x + held.pop()),
        ]


def test_a_users_intervention_is_never_cut_in_two():
    model, skip = small_model(), Skip()
    conditions = {"a": skip, "b": skip + silenced(1)}
    table = vi.measure(model, IMAGES, vi.Loss(), conditions).table
    alone = [
        vi.measure(model, IMAGES, vi.Loss(), {"c": c}).table.value[0] for c in conditions.values()
    ]
    np.testing.assert_allclose(table.value, alone, atol=1e-5)


def test_a_hook_is_called_under_every_condition(blocks_run):
    model, calls = small_model(), []
    with model.hooks([(("z", 1), lambda z, hook: calls.append(z))]):
        vi.measure(model, IMAGES, vi.Loss(), {"a": [], "b": silenced(2)})
    assert torch.equal(*calls)
    assert len(blocks_run) == 3 + 2


def test_a_sweep_starts_each_variant_at_its_block(blocks_run):
    vi.patching_sweep(small_model(), IMAGES[:2], target=vi.AblatePE())
    assert sum(blocks_run) == 2 * (3 + 3 + 2 * (3 + 2 + 1))
    assert len(blocks_run) == 3 + 3 + 3 + 2 + 1  # both heads of a layer in one pass


@dataclass(frozen=True)
class Shows(vi.Intervention):
    name: str
    at: tuple | str

    def points(self, model):
        return {self.name: vi.HookPoint("batch token d_model", d_model=32)}

    def resolve(self, model):
        return [(self.at, lambda x, hook: hook.run.fire(self.name, x))]


@pytest.mark.parametrize(
    "shows",
    [
        Shows("hook_codes", "ln_final_out"),
        Shows("hook_codes", ("resid_pre", 2)),
        Shows("blocks.1.hook_codes", ("resid_post", 0)),
    ],
)
def test_an_added_point_is_read_where_it_fires_whatever_its_name(shows):
    model, metric = small_model(), vi.MeanCosine(site="codes")
    conditions = {"a": shows, "b": shows + silenced(1)}
    alone = [
        vi.measure(model, IMAGES, metric, {"c": c}).table.value[0] for c in conditions.values()
    ]
    np.testing.assert_allclose(vi.measure(model, IMAGES, metric, conditions).table.value, alone)


def test_a_pytorch_hook_that_edits_in_place_does_not_reach_what_was_read():
    model = small_model()

    def zero_half(module, inputs, out):
        out[..., :16] = 0

    with model.blocks[1].ln2.register_forward_hook(zero_half):
        table = vi.measure(model, IMAGES, vi.CKA(site="ln2_out"), {"a": [], "b": []}).table
    np.testing.assert_allclose(table.value, 1)


def test_the_runs_given_tensor_stays_the_pixels():
    class Brightness(vi.PerImageMetric):
        def scores(self, activation):
            return {"brightness": activation.hook.run.given.flatten(1).mean(1)}

    model = small_model()
    table = vi.measure(model, IMAGES, Brightness(layers=2), {"a": [], "b": silenced(1)}).table
    np.testing.assert_allclose(table.value, model.preprocess(IMAGES).mean(), atol=1e-6)
