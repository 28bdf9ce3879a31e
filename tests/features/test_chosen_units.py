"""Choosing units: their ablation, its control, and their figure."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

import vitpe_interp as vi
from tests.features.planted_units import PLANTED, SIZE, with_planted_neurons
from tests.helpers import noise_images, pixels
from vitpe_interp.features.units.control import matched_rows

MODEL, X = with_planted_neurons(), pixels(size=SIZE)


@pytest.fixture(scope="module")
def units():
    return vi.find_units(MODEL, noise_images(30, SIZE))


def zeroed(intervention):
    _, cache = MODEL.run_with_cache(X, "post", interventions=intervention)
    dead = torch.stack([(cache["post", layer] == 0).flatten(0, 1).all(0) for layer in range(2)])
    return {tuple(pair) for pair in dead.nonzero().tolist()}


def pairs(rows):
    return set(zip(rows.layer, rows.unit, strict=True))


def test_ways_of_choosing(units):
    rows = units.table.query("layer == 0 and kind == 'row'")
    for chosen in (rows, rows.reset_index(drop=True), [(0, 3), (0, 4)], np.array([[0, 4], [0, 3]])):
        assert zeroed(units.ablate(chosen)) == {(0, 3), (0, 4)}
    assert zeroed(units.ablate((1, -1))) == {(1, 47)}
    assert zeroed(units.ablate(rows.iloc[0])) == pairs(rows[:1])


def test_editing_the_table_does_not_mix_up_the_units(units):
    edited = replace(units, table=units.table.sort_values("firing", ignore_index=True))
    np.testing.assert_array_equal(edited.maps(), units.maps(edited.table))
    pd.testing.assert_frame_equal(edited.matched([(0, 9)]), units.matched([(0, 9)]))


def test_a_control_is_as_many_other_units_of_the_same_layers(units):
    chosen = [(0, 11), (1, 2), (0, 20)]
    matched = units.matched(chosen)
    assert list(matched.layer) == [0, 1, 0]
    assert not pairs(matched) & {*chosen, *((0, unit) for unit in PLANTED)}
    assert zeroed(units.control(chosen)) == pairs(matched)


def test_the_control_of_an_intervention_keeps_all_but_its_units(units):
    region = vi.Region(rows=0)
    edit = vi.AblatePE() + vi.Ablate("post", "mean", units=[11, 20], region=region)
    first, *others = units.control(edit).parts
    assert first == vi.AblatePE()
    assert {(part.to, part.region) for part in others} == {("mean", region)}
    swapped = {(layer, unit) for layer, part in enumerate(others) for unit in part.units}
    assert swapped == pairs(units.matched([(0, 11), (0, 20), (1, 11), (1, 20)]))


def table_of(written, share):
    columns = {"total_written": written, "pos_share": share}
    return pd.DataFrame({"layer": 0, "unit": range(len(written)), **columns})


def test_partners_are_the_nearest_in_size_without_position():
    table = table_of([9.0, 4, 9, 8, 8.1, 4.4, 1, 30], [0.9, 0.8, 0.5, 0, 0.01, 0, 0, 0])
    draws = {tuple(matched_rows(table, table[:2], seed).unit) for seed in range(12)}
    assert draws == {(3, 5), (4, 5)}


def test_topping_up_adds_units_until_they_write_as_much(units):
    table = table_of([10.0, 50, 3, 4, 2, 1, 0.9], [0.9, 0.9, 0, 0, 0, 0, 0])
    assert list(matched_rows(table, table[:1], 0, top_up=True).unit) == [3, 2, 4, 5]
    largest = units.table.query("layer == 0").nlargest(3, "total_written")
    matched = units.matched(largest, top_up=True)
    assert len(matched) > 3
    assert zeroed(units.control(largest, top_up=True)) == pairs(matched)


def test_a_control_that_cannot_match_says_so():
    table = table_of([100.0, 9, 1], [0.9, 0.9, 0])
    with pytest.warns(UserWarning, match="write 1% as much"):
        matched_rows(table, table[:1], 0)
    with pytest.raises(ValueError, match="there are 1"):
        matched_rows(table, table[:2], 0)


@pytest.mark.parametrize(
    ("chosen", "message"),
    [
        ([], "No unit"),
        ([3], r"\(layer, unit\) pairs"),
        ([(2, 0)], "Choose from: 0, 1"),
        ([(0, 48)], "no unit 48"),
        ([(0, 1), (0, 1)], "twice"),
        (pd.DataFrame({"unit": [1]}), "column 'layer'"),
        (vi.AblatePE(), "chooses no units"),
        (vi.Ablate("resid_pre", layers=0, units=[1]), "acts at blocks.0.hook_resid_pre"),
    ],
)
def test_bad_choices(units, chosen, message):
    with pytest.raises(ValueError, match=message):
        units.control(chosen)


def test_the_figure_draws_each_units_maps(units):
    chosen = [(0, 9), (0, 11)]
    axes = np.reshape(units.plot(chosen).axes, (2, 2))
    for panels, condition in zip(axes, ("permuted", "intact"), strict=True):
        assert panels[0].get_ylabel() == condition
        drawn = [panel.images[0].get_array() for panel in panels]
        np.testing.assert_array_equal(drawn, units.maps(chosen, condition))
    assert axes[0, 1].get_title() == "layer 0, neuron 11\ncell (5, 1)"
    with pytest.raises(ValueError, match="at most 64"):
        units.plot(units.table)
