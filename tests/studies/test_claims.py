import math

import pandas as pd
import pytest

from vitpe_interp.studies.claims import Claim, judge
from vitpe_interp.studies.result import study_table
from vitpe_interp.studies.selection import Selection


def planted(values, **columns):
    """`values[run, condition]` is a list by layer. Seed 1 has three times the values of seed 0."""
    rows = [
        {"run": run, "condition": condition, "seed": seed, "layer": layer, "value": scale * value}
        | {"measurement": "m", "metric": "x", "site": "ln1_out", "n_images": 1, **columns}
        for (run, condition), layers in values.items()
        for layer, value in enumerate(layers)
        for seed, scale in enumerate((1, 3))
    ]
    return study_table(rows).assign(n_layers=3)


TABLE = planted({("a", "on"): [1, 2, 4], ("a", "off"): [1, 1, 1], ("b", "on"): [0, 3, 1]}, chance=2)


def verdicts(value, table=TABLE, beside=None, **rule):
    value = {"metric": "x", "run": "a", "condition": "on"} | value
    rule |= {key: Selection(**value | rule[key]) for key in ("minus", "over") if key in rule}
    return judge([Claim(text="t", value=Selection(**value), **rule)], table, ["a", "b"], beside, {})


def verdict(*arguments, **rule):
    (row,) = verdicts(*arguments, **rule).itertuples()
    return row


@pytest.mark.parametrize(
    ("value", "other", "mean"),
    [
        ({"layer": 1}, {}, 4),
        ({"layer": -1}, {}, 8),
        ({"reduce": "mean"}, {}, 14 / 3),
        ({"reduce": "max", "layer": [0, 1]}, {}, 4),
        ({"reduce": "change", "layer": [-1, 0]}, {}, -6),
        ({"layer": 2, "per_chance": True}, {}, 4),
        ({"layer": 2, "condition": "off", "away_from": "on"}, {}, 6),
        ({"layer": 2}, {"minus": {"layer": 1}}, 4),
        ({"layer": 2}, {"minus": {"run": "b"}}, 6),
    ],
)
def test_the_value_is_the_mean_over_seeds(value, other, mean):
    row = verdict(value, above=0, **other)
    assert (row.value, row.deviation) == pytest.approx((mean, abs(mean) / math.sqrt(2)))
    assert row.verdict == ("held" if mean > 0 else "failed")


def test_a_ratio_is_taken_seed_by_seed():
    row = verdict({"layer": 2}, over={"condition": "off"}, above=0)
    assert (row.value, row.deviation) == (4, 0)


@pytest.mark.parametrize(
    ("bound", "word"),
    [("above", "failed"), ("at_least", "held"), ("below", "failed"), ("at_most", "held")],
)
def test_a_value_on_the_bound(bound, word):
    assert verdict({"layer": 1}, **{bound: 4}).verdict == word


def test_every_layer_must_hold_and_the_worst_is_shown():
    row = verdict({}, minus={"run": "b"}, above=0)
    assert (row.verdict, row.layer, row.value) == ("failed", 1, -2)
    assert row.rule == "x, on: (a) − (b) > 0"
    row = verdict({}, minus={"layer": 0}, below=7)
    assert (row.verdict, row.layer, row.value) == ("held", 2, 6)
    assert row.rule == "x, a, on: (each value) − (layer 0) < 7"


def test_the_rule_names_measurements_that_differ():
    table = pd.concat([TABLE, TABLE.assign(measurement="n")])
    row = verdict({"measurement": "m"}, table, minus={"measurement": "n"}, at_least=0)
    assert row.rule == "x, a, on: (m) − (n) ≥ 0"


def test_lists_give_a_verdict_each_and_pair_with_themselves():
    found = verdicts({"run": ["a", "b", "c"], "layer": 2}, minus={"layer": 1}, above=0)
    assert list(found["verdict"]) == ["held", "failed", "not run"]
    assert list(found["value"][:2]) == [4, -4]


def test_heads_are_averaged_after_their_distance_is_taken():
    table = pd.concat(
        planted({("a", "on"): [5 + change], ("a", "off"): [5]}, head=head)
        for head, change in enumerate((1, -1))
    )
    assert verdict({"layer": 0}, table, above=0).value == 10
    assert verdict({"layer": 0, "away_from": "off"}, table, above=0).value == 2


def test_a_missing_or_infinite_value_never_holds():
    table = TABLE.assign(value=TABLE["value"].where((TABLE["seed"] == 0) | (TABLE["layer"] != 1)))
    assert verdict({"reduce": "max"}, table, above=0).verdict == "undefined"
    assert verdict({}, table, above=0).verdict == "undefined"
    assert verdict({"layer": 0}, over={"run": "b"}, above=0).verdict == "undefined"


def test_the_site_beside_has_its_own_verdict():
    table = pd.concat([TABLE, planted({("a", "on"): [-1]}, site="resid_pre")])
    row = verdict({"layer": 0, "site": "ln1_out"}, table, "resid_pre", above=0)
    assert (row.verdict, row.verdict_beside, row.value_beside) == ("held", "failed", -2)
    between = {"minus": {"site": "resid_pre"}, "above": 0}
    row = verdict({"layer": 0, "site": "ln1_out"}, table, "resid_pre", **between)
    assert (row.verdict, pd.isna(row.verdict_beside)) == ("held", True)


@pytest.mark.parametrize(
    ("value", "table", "message"),
    [
        ({"condition": None}, TABLE, "Say which condition"),
        ({}, pd.concat([TABLE, TABLE.assign(site="resid_pre")]), "Say which site"),
        ({}, pd.concat([TABLE, TABLE.assign(measurement="n")]), "Say which measurement"),
        ({"layer": 1, "reduce": "change"}, TABLE, "needs two layers"),
        ({"layer": [2, -1], "reduce": "change"}, TABLE, "needs two layers"),
        ({"reduce": "change"}, TABLE[TABLE["layer"] == 0], "needs two layers"),
        ({"layer": 3}, TABLE, "Unknown layer"),
        ({"layer": -4}, TABLE, "Unknown layer"),
        ({"layer": -1}, TABLE[TABLE["layer"] < 2], "Unknown layer"),
        ({"per_chance": True}, TABLE.assign(chance=math.nan), "needs a chance level"),
    ],
)
def test_an_unclear_selection_is_refused(value, table, message):
    with pytest.raises(ValueError, match=message):
        verdicts(value, table, above=0)
