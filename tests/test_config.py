from dataclasses import replace

import numpy as np
import pytest

import vitpe_interp as vi


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("causal", "false"),
        ("n_registers", 1.5),
        ("n_classes", True),
        ("max_offset", 1.5),
        ("ln_eps", "1e-6"),
        ("ln_eps", -1.0),
        ("rope_base", 0),
        ("pos_encoding", None),
        ("class_names", "abcdefghij"),
        ("preprocessing", {"resize": 32}),
        ("problem_type", "sigmoid"),
    ],
)
def test_a_bad_setting_is_named(name, value):
    with pytest.raises(ValueError, match=name):
        vi.HookedViTConfig(**{name: value})


@pytest.mark.parametrize(("name", "value"), [("mean", 0.5), ("cover", "no")])
def test_bad_preprocessing_is_named(name, value):
    with pytest.raises(ValueError, match=name):
        vi.Preprocessing(resize=8, **{name: value})


def test_numpy_values_and_a_whole_number_for_a_float():
    given = vi.HookedViTConfig(n_layers=np.int64(2), causal=np.True_, rope_base=10)
    assert given == vi.HookedViTConfig(n_layers=2, causal=True, rope_base=10.0)


def test_setting_the_preprocessing_makes_it_known():
    unknown, given = vi.HookedViTConfig(why_no_preprocessing="Lost."), vi.Preprocessing(resize=8)
    with pytest.raises(ValueError, match=r"Lost\. .*preprocessing="):
        _ = unknown.transform
    assert replace(unknown, preprocessing=given) == vi.HookedViTConfig(preprocessing=given)
    assert replace(unknown, preprocessing=given).transform == given


def test_one_number_is_a_square_crop():
    assert vi.Preprocessing(resize=8, crop=6).crop == (6, 6)
