from dataclasses import field, make_dataclass
from functools import partial

import pandas as pd
import pytest
import torch

import vitpe_interp as vi
from tests.helpers import noise_images, small_model
from vitpe_interp.fingerprint import fingerprint


class Gain:
    def __init__(self, factor):
        self.factor = factor

    def apply(self, x):
        return self.factor * x


def recursive(n):
    def count(depth):
        return count(depth - 1) if depth else n

    return count


def with_property(n):
    class Scaled:
        factor = property(lambda self: 2) if n else property(lambda self: 3)

    return Scaled()


MAKERS = {
    "long list": lambda n: vi.PermuteTokens(permutation=[*range(62), 62 + n, 63 - n]),
    "tensor": lambda n: torch.arange(5000) * (torch.arange(5000) != 2000 + n),
    "table": lambda n: pd.DataFrame({"name": ["a"] * 99 + [f"b{n}"] + ["a"] * 99}),
    "images": lambda n: noise_images(seed=n),
    "closure": lambda n: lambda x: n * x,
    "keyword default": lambda n: lambda x, *, by=n: by * x,
    "recursion": recursive,
    "partial": lambda n: partial(lambda x, by: by * x, by=n),
    "object": Gain,
    "method": lambda n: Gain(n).apply,
    "property": with_property,
    "class's list": lambda n: type("Slopes", (), {"slopes": [1, n]})(),
    "method's default": lambda n: type("Scaled", (), {"apply": lambda self, by=n: by})(),
    "module": lambda n: small_model(seed=n),
}


@pytest.mark.parametrize("kind", MAKERS)
def test_it_follows_content_and_not_identity(kind):
    one, same, other = map(MAKERS[kind], (0, 0, 1))
    assert fingerprint(one) == fingerprint(same) != fingerprint(other)


def test_each_process_may_name_its_own_gpu():
    assert fingerprint(torch.device("cuda:0")) == fingerprint(torch.device("cuda:1"))


def test_a_field_that_was_added_later_counts_only_off_its_default():
    new = ("edge", str, field(default="reflect", metadata={"added_later": True}))
    later = make_dataclass("GaussianBlur", [("sigma", float), new])
    later.__module__ = vi.GaussianBlur.__module__
    assert fingerprint(later(1.0)) == fingerprint(vi.GaussianBlur(1.0))
    assert fingerprint(later(1.0, "zero")) != fingerprint(vi.GaussianBlur(1.0))
