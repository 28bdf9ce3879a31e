"""Edge scores and circuits, against a plain graph, plain autograd and a planted circuit."""

import numpy as np
import pytest
import torch

import vitpe_interp as vi
from tests.circuits.plain_graph import run_graph, with_edges_cut
from tests.helpers import ENCODERS, SCHEMES, noise_images, pixels, small_model
from tests.mechanisms import planted
from vitpe_interp.patching.circuits import experiment
from vitpe_interp.patching.circuits.circuit import Question
from vitpe_interp.viz.style import figure_of

NO_PE = {"target": vi.AblatePE()}


def contrast(logits):
    return logits[:, 0] - logits[:, 1]


def by_ends(table):
    return table.set_index(["sender", "receiver"]).sort_index()


def test_exact_effects_and_attributions_equal_those_of_a_plain_graph():
    model, x = small_model(n_layers=2), pixels()
    options = {"score": contrast, "method": "attribution", "confirm": 100, "batch_size": 2}
    table = by_ends(vi.score_edges(model, x, **NO_PE, **options))
    assert len(table) == 6 * 2 + 4 + 6 * 5 + 7 + 8

    _, target = run_graph(model, x, 0 * model.W_pos, lambda sender, receiver, value: value)
    gates = {edge: torch.ones((), requires_grad=True) for edge in table.index}

    def gated(sender, receiver, value):
        return torch.lerp(target[sender], value, gates[sender, receiver])

    source = contrast(run_graph(model, x, model.W_pos, gated)[0]).mean()
    gap = (source - contrast(model(x, interventions=vi.AblatePE())).mean()).item()
    slopes = torch.stack(torch.autograd.grad(source, list(gates.values())))
    np.testing.assert_allclose(table.attribution, slopes / gap, atol=1e-4)
    for edge, effect in table.effect.items():
        cut = with_edges_cut(model, x, lambda *ends, edge=edge: ends == edge)
        assert effect == pytest.approx((source - contrast(cut).mean()).item() / gap, abs=1e-4)


def test_faithfulness_equals_that_of_a_plain_graph():
    model, x = small_model(), pixels(4, seed=5)
    circuit = vi.find_circuit(model, pixels(), **NO_PE, score=contrast, faithfulness=0.95)
    chosen = set(zip(circuit.edges.sender, circuit.edges.receiver, strict=True))

    def share(x, is_cut):
        cut, source, target = (
            contrast(with_edges_cut(model, x, rule)).mean().item()
            for rule in (is_cut, lambda *_: False, lambda *_: True)
        )
        return (cut - target) / (source - target)

    found = circuit.faithfulness(x)
    assert found.value == pytest.approx(share(x, lambda *edge: edge not in chosen), abs=1e-3)
    assert found.without == pytest.approx(share(x, lambda *edge: edge in chosen), abs=1e-3)
    assert circuit.reached == pytest.approx(share(pixels(), lambda *e: e not in chosen), abs=1e-3)
    assert circuit.reached >= 0.95
    for left_out in chosen:
        assert share(pixels(), lambda *e, out=left_out: e not in chosen - {out}) < 0.95
    assert (found.n_seen, circuit.faithfulness(pixels()[1:]).n_seen) == (0, 2)


def ramps(seed):
    """Red rises from each patch to the next, so that a patch is like the one before it."""
    generator = torch.Generator().manual_seed(seed)
    x = 0.05 * torch.randn(6, 3, planted.ROWS, planted.COLUMNS, generator=generator)
    x[:, 0] += torch.linspace(-1, 1, planted.N).view(planted.ROWS, planted.COLUMNS)
    return x.repeat_interleave(4, 2).repeat_interleave(4, 3)


@pytest.mark.parametrize("method", ["integrated", "attribution"])
def test_the_planted_circuit_is_found_exactly(method):
    scrambled = vi.MovePositions(to=[7, 2, 9, 4, 11, 6, 1, 8, 3, 10, 5, 0])
    circuit = vi.find_circuit(
        planted.planted_model(), ramps(0), target=scrambled, score=lambda y: y[:, 0], method=method
    )
    assert set(zip(circuit.edges.sender, circuit.edges.receiver, strict=True)) == {
        ("pos_embed", "L1H2.q"),
        ("pos_embed", "L1H2.k"),
        ("L1H2", "1_mlp_in"),
        ("1_mlp_out", "readout"),
    }
    held_out = circuit.faithfulness(ramps(1))
    assert held_out.value > 0.9
    assert held_out.table.set_index("n_edges").random_max[4] < 0.1
    assert held_out.without < 0.1
    labels = {text.get_text() for text in circuit.plot().texts}
    assert labels == {"position\ntable", "L1H2", "MLP 1", "readout"}
    assert "6 held-out images" in held_out.plot().get_title()


def test_what_makes_the_planted_head_look_left():
    left = vi.AttentionAtOffset(offset=(0, -1), layers=1, heads=planted.POSITIONAL)
    model, images = planted.planted_model(), noise_images(4)
    circuit = vi.find_circuit(model, images, **NO_PE, score=left)
    assert sorted(circuit.edges.sender + circuit.edges.receiver) == [
        "pos_embedL1H2.k",
        "pos_embedL1H2.q",
    ]
    assert circuit.source_score > 0.95
    conditions = {"no PE": vi.AblatePE(), "cut": circuit.cut("no PE")}
    without, cut = vi.measure(model, images, left, conditions).table.value
    assert cut == pytest.approx(without, abs=1e-6)


def assert_edges_span_the_gap(model, **options):
    """No edge gives the target, and all of them give the source."""
    x = pixels(2, (16, 16))
    question = Question(model, options.get("source", ()), options["target"], contrast, None, None)
    with torch.no_grad():
        trials = question.on(x, None, False)
        every = np.ones(trials.wiring.n_edges, bool)
        np.testing.assert_allclose(trials.keep_only([~every, every])[:, 0], [0, 1], atol=2e-3)


@pytest.mark.parametrize("scheme", [*SCHEMES, ("learned", "rope"), ("conv", "relative")], ids=str)
def test_edges_carry_all_of_a_difference_under_each_scheme(scheme):
    model = small_model(scheme, image_size=16)
    assert_edges_span_the_gap(model, target=(vi.GaussianNoise(0.5),))
    if scheme != "none":
        assert_edges_span_the_gap(model, target=(vi.AblatePE(),))


@pytest.mark.parametrize(
    "options", [*ENCODERS.values(), {"ln_pre": True, "layer_scale": True}], ids=[*ENCODERS, "clip"]
)
def test_in_each_encoder_edges_carry_it_all_and_small_changes_are_estimated_exactly(options):
    model = small_model(**options, image_size=16, n_layers=2).double()
    assert_edges_span_the_gap(model, target=(vi.AblatePE(),))
    nudged = {"target": vi.ScalePE(0.998), "score": lambda y: 100 * contrast(y), "confirm": 12}
    for method in ("attribution", "integrated"):
        table = vi.score_edges(model, pixels(2, (16, 16)), **nudged, method=method).head(12)
        np.testing.assert_allclose(table.attribution, table.effect, rtol=0.03)


@pytest.mark.parametrize(
    "edit",
    [
        vi.Ablate("resid_pre", "mean", layers=1),
        vi.Ablate("resid_mid", layers=0, region=vi.Region(rows=0)),
        vi.Ablate("resid_post", layers=-1, units=[0, 1, 2]),
        vi.Ablate("attn_out", "mean", layers=1),
        vi.Ablate("result", layers=0, heads=1),
        vi.Ablate("post", layers=1),
    ],
    ids=lambda edit: edit.point,
)
def test_an_edit_inside_the_blocks_starts_edges_of_its_own(edit):
    model = small_model(image_size=16)
    assert_edges_span_the_gap(model, target=(edit,))
    assert_edges_span_the_gap(model, source=(edit,), target=(vi.AblatePE(),))


def test_what_a_block_of_your_own_adds_starts_edges_too():
    class Leaky(vi.Block):
        def forward(self, resid_pre, position, run):
            return super().forward(resid_pre, position, run) + resid_pre.roll(1, 1)

    plain = small_model(image_size=16)
    model = vi.HookedViT(plain.cfg, plain.state_dict(), block=Leaky)
    assert_edges_span_the_gap(model, target=(vi.AblatePE(),))
    assert "1_resid_post edit" in set(vi.score_edges(model, pixels(), **NO_PE).sender)


def test_the_fast_path_finds_the_same_edges():
    left = vi.AttentionAtOffset(offset=(0, -1), layers=1, heads=planted.POSITIONAL)
    model = planted.planted_model().accelerated()
    circuit = vi.find_circuit(model, noise_images(4), **NO_PE, score=left)
    assert sorted(circuit.edges.receiver) == ["L1H2.k", "L1H2.q"]


def test_position_that_enters_a_head_directly_is_an_edge():
    model = small_model("alibi", alibi_slopes=[4, 0])
    circuit = vi.find_circuit(
        model, pixels(), **NO_PE, score=vi.AttentionDistance(layers=1, heads=0)
    )
    assert circuit.edges[["sender", "receiver"]].to_numpy().tolist() == [
        ["pos_bias", "L1H0.scores"]
    ]


def test_a_probe_is_fitted_first_and_scored_on_other_images():
    model, images = small_model(), noise_images(60)
    probe = vi.PositionProbe(layers=1)
    circuit = vi.find_circuit(model, images, **NO_PE, score=probe, faithfulness=0.6)
    measured = vi.measure(model, images, probe).table.iloc[0]
    assert (circuit.score_name, circuit.n_images) == ("probe_r2", 12)
    assert circuit.source_score == pytest.approx(measured.value, abs=1e-5)
    assert circuit.edges.iloc[0].tolist()[:2] == ["pos_embed", "1_resid_pre"]
    assert circuit.faithfulness(noise_images(9, seed=8)).n_images == 9


def test_results_depend_neither_on_batches_nor_on_what_is_kept(monkeypatch):
    model, images = small_model(n_layers=2), noise_images(7)
    options = {"source_images": noise_images(7, seed=3), "target": vi.PermuteTokens()}
    whole = vi.find_circuit(model, images, **options, faithfulness=0.5)
    monkeypatch.setattr(experiment, "_KEPT_BYTES", 70_000)
    with torch.inference_mode():
        parts = vi.find_circuit(model, images, **options, faithfulness=0.5, batch_size=2)
    assert parts.edges[["sender", "receiver"]].equals(whole.edges[["sender", "receiver"]])
    np.testing.assert_allclose(parts.edges.iloc[:, 3:], whole.edges.iloc[:, 3:], atol=2e-3)
    assert all(parameter.grad is None for parameter in model.parameters())
    with pytest.raises(ValueError, match="found with source_images"):
        whole.faithfulness(images)


def test_images_that_were_searched_on_are_known_as_pixels_and_as_sources():
    model, images = small_model(n_layers=1), noise_images(8)
    circuit = vi.find_circuit(model, images[:2], source_images=images[2:4], faithfulness=0.5)
    x = model.preprocess(images)
    assert circuit.faithfulness(x[[0, 4, 5]], source_images=x[[6, 7, 2]]).n_seen == 2


def test_a_circuit_is_not_tested_on_a_model_that_has_changed():
    model = small_model(n_layers=1)
    circuit = vi.find_circuit(model, pixels(), **NO_PE, faithfulness=0.5)
    with model.intervene(vi.ScalePE(0.5)), pytest.raises(ValueError, match="have changed"):
        circuit.faithfulness(pixels())
    with torch.no_grad():
        model.W_pos.mul_(2)
    with pytest.raises(ValueError, match="have changed"):
        circuit.faithfulness(pixels())


def test_a_model_that_was_loaded_in_inference_mode_has_edges():
    with torch.inference_mode():
        model = vi.HookedViT.from_pretrained("cifar10-learned").folded()
    options = {"score": vi.EntropyRank(layers=1), **NO_PE}
    by_model, by_name = (
        vi.score_edges(m, pixels(2, (32, 32)), **options) for m in (model, "cifar10-learned")
    )
    np.testing.assert_allclose(
        by_ends(by_model).attribution, by_ends(by_name).attribution, atol=1e-3
    )


def test_a_large_graph_keeps_its_names_apart():
    circuit = vi.find_circuit(small_model(), pixels(), **NO_PE, faithfulness=0.99, confirm=0)
    ax = circuit.plot(max_edges=8)
    figure_of(ax).draw_without_rendering()
    boxes = [text.get_bbox_patch().get_window_extent() for text in ax.texts]
    assert all(box.count_overlaps(boxes) == 1 for box in boxes)
    assert f"strongest 8 of {len(circuit.edges)} edges" in ax.get_title()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": None}, "are the same"),
        ({"target": vi.ScalePE(1.0)}, "have the same"),
        ({"faithfulness": 90}, "at most 1"),
        ({"method": "exact"}, "Unknown method"),
        ({"confirm": -1}, "confirm must be"),
        ({"score": vi.SSDC(layers=1)}, "needs a score with a gradient"),
        ({"score": vi.CKA(layers=1)}, "needs a score with a gradient"),
        ({"score": lambda y: y[:, 0].sign() + y[:, 1].round()}, "needs a score with a gradient"),
        ({"score": vi.QKShares()}, "runs of its own"),
        ({"target": vi.AblatePE() + vi.Ablate("ln_final_out", units=0)}, "do not carry all"),
        ({"target": vi.Ablate("q", layers=1), "score": vi.AttentionDistance(1)}, "do not carry"),
        ({"score": vi.MeanCosine()}, "a single layer"),
        ({"score": vi.MeanCosine(site="embed")}, "No edge leads"),
        ({"source": vi.Ablate("k", layers=1)}, "hook_k is edited"),
        ({"target": vi.Resize(8)}, "Patching needs the same"),
    ],
)
def test_what_cannot_be_traced_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        vi.find_circuit(small_model(), noise_images(3), **NO_PE | options)


@pytest.mark.parametrize("offset", [(-1, 0), (1, -2), (0, 0)])
def test_attention_at_an_offset_is_an_entry_of_attention_by_offset(offset):
    metrics = [vi.AttentionAtOffset(offset=offset, layers=1), vi.AttentionByOffset()]
    result = vi.measure(small_model(), noise_images(4), metrics)
    expected = result.array("attention_by_offset", layer=1)[:, 2 + offset[0], 3 + offset[1]]
    np.testing.assert_allclose(result.table.value, expected, rtol=1e-5)
    np.testing.assert_allclose(result.table.chance, 1 / 13, rtol=1e-5)
