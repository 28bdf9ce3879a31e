"""Each scheme against its definition, written out in plain loops."""

import cmath
import math
from itertools import product

import pytest
import torch
from torch.nn import functional as F

import vitpe_interp as vi
from tests.helpers import pixels, small_model
from vitpe_interp.model.position import semantic

CELLS = list(product(range(3), range(4)))  # token 1 + i is CELLS[i]
PAIRS = list(product(enumerate(CELLS, 1), repeat=2))


def run(scheme, size=(12, 16), **settings):
    model = small_model(scheme, **settings).requires_grad_(False)
    cache = model.run_with_cache(pixels(1, size), remove_batch_dim=True)[1]
    return next(iter(model.position.schemes.values()), None), cache


def close(actual, expected):
    assert torch.as_tensor(actual).tolist() == pytest.approx(
        torch.as_tensor(expected).tolist(), abs=2e-5
    )


def sinusoid(position, width):
    angles = [position * 10000 ** (-2 * i / width) for i in range(width // 2)]
    return [f(angle) for angle in angles for f in (math.sin, math.cos)]


def test_learned_resizes_its_cells_bicubically_and_leaves_the_prefix():
    scheme, cache = run("learned", (20, 8), n_registers=1)
    image = scheme.table[2:].T.reshape(1, 32, 3, 4)
    expected = F.interpolate(image, size=(5, 2), mode="bicubic")[0].permute(1, 2, 0)
    torch.testing.assert_close(cache.as_grid("pos_embed"), expected)
    assert torch.equal(cache["pos_embed"][:2], scheme.table[:2])


@pytest.mark.parametrize("name", ["learned", "factorized", "sincos"])
def test_the_class_tokens_position_is_learned_or_zero(name):
    assert run(name)[1]["pos_embed"][0].abs().min() > 0
    assert not run(name, prefix_position="zero")[1]["pos_embed"][0].any()


def test_factorized():
    scheme, cache = run("factorized")
    for row, column in CELLS:
        expected = torch.cat([scheme.rows[row], scheme.columns[column]])
        close(cache.as_grid("pos_embed")[row, column], expected)


def test_sincos():
    two, one = (run(name)[1].as_grid("pos_embed") for name in ("sincos", "sincos_1d"))
    for row, column in CELLS:
        close(two[row, column], sinusoid(row, 16) + sinusoid(column, 16))
        close(one[row, column], sinusoid(4 * row + column, 32))


def check_rotation(cache, angle_of, pair_of):
    for name in "qk":
        before, after = cache[name, 1], cache[f"rot_{name}", 1]
        assert torch.equal(before[0], after[0])
        for (token, cell), head, pair in product(enumerate(CELLS, 1), range(2), range(8)):
            channels = list(pair_of(pair))
            turned = complex(*before[token, head, channels].tolist())
            turned *= cmath.exp(1j * angle_of(*cell, head, pair))
            close(after[token, head, channels], [turned.real, turned.imag])
    scores = torch.einsum("qhd,khd->hqk", cache["rot_q", 1], cache["rot_k", 1]) / 4
    torch.testing.assert_close(cache["attn_scores", 1], scores)


def test_rope_as_naver_has_it():
    def angle(row, column, head, pair):
        return (column if pair < 4 else row) * 100 ** (-4 * (pair % 4) / 16)

    check_rotation(run("rope")[1], angle, lambda pair: (2 * pair, 2 * pair + 1))


def test_rope_as_dinov3_has_it():
    def angle(row, column, head, pair):
        centre = 2 * (row + 0.5) / 3 - 1 if pair < 4 else 2 * (column + 0.5) / 4 - 1
        return 2 * math.pi * centre * 100 ** (-4 * (pair % 4) / 16)

    check_rotation(run("rope", rope_style="dinov3")[1], angle, lambda pair: (pair, pair + 8))


def test_rope_mixed():
    scheme, cache = run("rope_mixed")

    def angle(row, column, head, pair):
        per_row, per_column = scheme.table[1, :, head, pair].tolist()
        return row * per_row + column * per_column

    check_rotation(cache, angle, lambda pair: (2 * pair, 2 * pair + 1))


@pytest.mark.parametrize(("max_offset", "reach"), [(None, (2, 3)), (1, (1, 1))])
def test_relative_bias(max_offset, reach):
    scheme, cache = run("relative_bias", max_offset=max_offset)
    bias = cache["pos_bias", 1]
    for (query, here), (key, there) in PAIRS:
        row, column = (
            max(-r, min(r, a - b)) + r for a, b, r in zip(here, there, reach, strict=True)
        )
        close(bias[:, query, key], scheme.table[1, row, column])
    for entry, (query, key) in enumerate([(0, 5), (5, 0), (0, 0)]):
        close(bias[:, query, key], scheme.prefix_table[1, entry])
    content = torch.einsum("qhd,khd->hqk", cache["q", 1], cache["k", 1]) / 4
    torch.testing.assert_close(cache["attn_scores", 1], content + bias)


@pytest.mark.parametrize("moved", [False, True])
def test_relative(moved):
    model, told, move = small_model("relative").requires_grad_(False), CELLS, None
    if moved:  # the two images have different numbers of distinct rows and columns
        told = [(row // 2 - 7.5, 2 * (column % 3)) for row, column in CELLS]
        move = vi.MovePositions(to=lambda cells: torch.stack([torch.tensor(told), 3 * cells[1]]))
    scheme = model.position.schemes["relative"]
    both = model.run_with_cache(pixels(2), interventions=move)[1]
    cache = {(name, 1): both[name, 1][0] for name in ("q", "k", "v", "z", "pattern", "attn_scores")}

    def vector(table, query, key):
        entries = [0, 0]
        if query and key:
            cells = zip(told[query - 1], told[key - 1], strict=True)
            entries = [max(-2, min(2, int(there - here))) + 3 for here, there in cells]
        return torch.cat([table[1, axis, entry] for axis, entry in enumerate(entries)])

    q, k, v, pattern = (cache[name, 1] for name in ("q", "k", "v", "pattern"))
    for query, head in product(range(13), range(2)):
        keys = [k[key, head] + vector(scheme.key_table, query, key) for key in range(13)]
        close(cache["attn_scores", 1][head, query], [q[query, head] @ key / 4 for key in keys])
        values = [v[key, head] + vector(scheme.value_table, query, key) for key in range(13)]
        close(cache["z", 1][query, head], pattern[head, query] @ torch.stack(values))


def test_relative_adds_2304_parameters_to_the_small_model():
    none, relative = (
        sum(p.numel() for p in vi.HookedViT(vi.HookedViTConfig(pos_encoding=name)).parameters())
        for name in ("none", "relative")
    )
    assert round(none, -5) == 800_000
    assert relative - none == 2304


@pytest.mark.parametrize(("given", "slopes"), [(None, (1 / 16, 1 / 256)), ((1, 0.5), (1, 0.5))])
def test_alibi(given, slopes):
    bias = run("alibi", alibi_slopes=given)[1]["pos_bias", 1]
    for (query, here), (key, there) in PAIRS:
        close(bias[:, query, key], [-slope * math.dist(here, there) for slope in slopes])
    assert not bias[:, 0].any()
    assert not bias[:, :, 0].any()


def test_conv():
    scheme, cache = run("conv")
    before = cache.as_grid("resid_mid", 0) + cache.as_grid("mlp_out", 0)
    for row, column in CELLS:
        taps = [
            scheme.conv.weight[:, 0, 1 + r - row, 1 + c - column] * before[r, c]
            for r, c in CELLS
            if abs(r - row) <= 1 and abs(c - column) <= 1
        ]
        close(cache.as_grid("pos_out", 0)[row, column], sum(taps) + scheme.conv.bias)
    assert not cache["pos_out", 0][0].any()
    assert ("pos_out", 1) not in cache


@pytest.mark.parametrize("most_subtracted", [0, 100])
def test_semantic(most_subtracted, monkeypatch):
    monkeypatch.setattr(semantic, "_MOST_SUBTRACTED", most_subtracted)
    scheme, cache = run("semantic")
    q, k = (cache.as_grid(name, 1)[:, :, 0] for name in "qk")

    def vector(cell, axis):
        table = (scheme.rows, scheme.columns)[axis][1]
        line = [other for other in CELLS if other[1 - axis] == cell[1 - axis]]
        gates = [torch.sigmoid(q[cell] @ k[other] / 4).item() for other in line]
        places = [divmod(sum(gates[j:]), 1) for j in range(len(line))]
        entries = [(1 - part) * table[int(i)] + part * table[int(i) + 1] for i, part in places]
        return [(q[cell] @ entry / 4).item() for entry in entries]

    for (query, here), (key, there) in PAIRS:
        expected = sum(math.dist(vector(here, axis), vector(there, axis)) for axis in (0, 1))
        close(cache["pos_bias", 1][0, query, key], expected)


@pytest.mark.parametrize("scheme", ["manifold", ("manifold", "learned", "conv")])
def test_manifold_holds_position_on_a_torus_at_every_layer(scheme):
    cache = run(scheme, d_model=64)[1]
    for row, column in CELLS:
        phases = (math.pi * (row + 0.5) / 3, math.pi * (column + 0.5) / 4)
        torus = [f(n * phase) for phase in phases for n in (1, 2) for f in (math.cos, math.sin)]
        close(cache.as_grid("resid_pre", 0)[row, column, -8:], torus)
        close(cache.as_grid("resid_post", 2)[row, column, -8:], torus)


def test_a_causal_patch_reads_earlier_patches_and_the_class_token_reads_all():
    pattern = run("none", causal=True)[1]["pattern", 1][0]
    expected = [[query == 0 or 0 < key <= query for key in range(13)] for query in range(13)]
    assert (pattern > 0).tolist() == expected


def test_mean_pooling_leaves_out_prefix_tokens():
    model = small_model(pooling="mean", n_registers=2, n_classes=0)
    features, cache = model.run_with_cache(pixels())
    torch.testing.assert_close(features, cache["ln_final.hook_out"][:, 3:].mean(1))


def test_semantic_distances_of_large_grids_are_exact_between_near_twins():
    z = 30 * torch.randn(1, 2, 100, 10)
    z = torch.cat([z, z, z + 1e-3 * torch.randn_like(z)], 2).requires_grad_()
    exact = (z.double()[:, :, None] - z.double()[:, :, :, None]).norm(dim=-1)
    ours = semantic._distances(z)
    torch.testing.assert_close(ours, exact.float(), atol=1e-5, rtol=1e-5)
    grads = [torch.autograd.grad(each.sum(), z)[0] for each in (ours, exact)]
    torch.testing.assert_close(*grads, atol=1e-2, rtol=1e-4)
