"""Every public feature as a function of the device. What it returns must not depend on that.

Each runs in an empty working folder.
"""

import copy
import pickle
import re
from functools import partial
from pathlib import Path

import numpy as np
import torch

import vitpe_interp as vi
from tests.features.autoencoders import random_sae
from tests.features.planted_units import SIZE, with_artifacts
from tests.helpers import SCHEMES, noise_images, pixels, small_model

FEATURES = {}
IMAGES = noise_images(20)
CONDITIONS = {"intact": [], "permuted": vi.PermuteTokens()}
TOP = vi.Region(rows=0)


def feature(check):
    FEATURES[check.__name__] = check
    return check


def each(cases):
    """One feature for each entry of `cases`, whose value the check gets first."""

    def register(check):
        FEATURES.update({f"{check.__name__}-{name}": partial(check, cases[name]) for name in cases})

    return register


def model_on(device, scheme="learned", **settings):
    return small_model(scheme, **{"n_layers": 2} | settings).to(device)


def cache_on(device, scheme="learned", **options):
    return model_on(device, scheme).run_with_cache(pixels().to(device), **options)[1]


def measured(model, metrics, conditions=CONDITIONS):
    return vi.measure(model, IMAGES, metrics, conditions, batch_size=8, progress=False)


# Models


@each({name: name for name in SCHEMES})
def scheme(name, device):
    model = model_on(device, name)
    x, off_grid = pixels().to(device), pixels(size=(20, 8)).to(device)
    return model(x), model(off_grid), dict(model.run_with_cache(x, incl_bwd=True)[1])


@each(
    {
        "causal": {"causal": True, "class_token": False, "pooling": "mean"},
        "registers": {"n_registers": 2, "pooling": "class_and_mean", "ln_pre": True},
        "gated": {"gated_mlp": True, "activation": "silu", "layer_scale": True},
        "distilled": {"distillation_token": True, "pooling": "distilled"},
        "projection": {"n_classes": 0, "d_projection": 6, "pool_before_norm": True},
        "resized_table": {"table_grid": 5, "table_antialias": True},
        "dinov3": {"scheme": ("learned", "rope"), "rope_style": "dinov3"},
    }
)
def architecture(settings, device):
    model, x = model_on(device, **settings), pixels().to(device)
    return model(x), dict(model.run_with_cache(x)[1])


@each(
    {
        "preprocessed": lambda model: model.preprocess(IMAGES[:3]),
        "cpu_pixels": lambda model: pixels(),
        "float64_pixels": lambda model: pixels().double(),
    }
)
def input_of(make, device):
    model = model_on(device)
    return model(make(model))


@feature
def images_from_device_tensors(device):
    array = torch.from_numpy(np.stack(list(IMAGES))).permute(0, 3, 1, 2).to(device)
    images = vi.load_images(array, labels=torch.from_numpy(IMAGES.labels).to(device))
    chosen = images[torch.tensor([3, 1]).to(device)]
    return model_on(device).preprocess(chosen), chosen.labels


@feature
def fast_path(device):
    model, x = model_on(device), pixels().to(device)
    return bool((model.accelerated()(x) - model(x)).abs().max() < 0.1)


@feature
def weights(device):
    model = model_on(device, "sincos")
    return model.W_Q, model.W_K, model.W_V, model.W_O, model.W_in, model.W_out, model.W_pos


@feature
def weight_algebra(device):
    model = model_on(device, layer_scale=True, gated_mlp=True).folded()
    circuits, cache = model.OV, model.run_with_cache(pixels().to(device))[1]
    stack = cache.get_full_resid_decomposition(apply_ln=True, project_output_onto=model.W_U)
    scores = model.all_composition_scores("K")
    return circuits.S, circuits.norm(), scores, model.accumulated_bias(2), stack


@each({by: by for by in ("block", "head", "position", "band")})
def decompose_qk(by, device):
    model = model_on(device, ("learned", "rope", "alibi"), window=2)
    cache = model.run_with_cache(pixels().to(device))[1]
    return cache.decompose_qk(1, 0, by, centre=True, incl_remainder=True)[0][:-1]


@feature
def qk_shares(device):
    model = model_on(device, ("learned", "rope", "alibi"), window=2)
    return measured(model, vi.QKShares(heads=1))


@feature
def copies(device):
    model = model_on(device)
    return copy.deepcopy(model)(pixels().to(device)), pickle.loads(pickle.dumps(model.cpu())).W_pos


@feature
def save_and_from_pretrained(device):
    model_on(device, "rope_mixed").save_pretrained("model")
    loaded = vi.HookedViT.from_pretrained("model", device=device)
    assert loaded.device.type == device
    return loaded(pixels().to(device))


@feature
def from_model(device):
    import timm

    torch.manual_seed(0)
    sizes = {"img_size": 16, "patch_size": 4, "embed_dim": 24, "depth": 1}
    model = vi.HookedViT.from_model(timm.create_model("vit_tiny_patch16_224", **sizes).to(device))
    assert model.device.type == device
    return model(model.preprocess(IMAGES[:2]))


# Hooks and the cache


@feature
def hooks(device):
    def silence_head(z, hook):
        z[:, :, 1] = 0

    model, x = model_on(device), pixels().to(device)
    once = model.run_with_hooks(x, [("z", silence_head)])
    with model.hooks([("pattern", lambda pattern, hook: pattern.flip(-1))]):
        scoped = model(x)
    model.add_hook("mlp_out", lambda out, hook: 2 * out)
    with model.intervene(vi.AblatePE()):
        return once, scoped, model(x)


@feature
def backward_hooks(device):
    model, x = model_on(device), pixels().to(device)
    model.run_with_hooks(x, bwd_hooks=[("z", lambda grad, hook: 2 * grad)]).sum().backward()
    return model.W_pos.grad


@feature
def part_of_a_pass(device):
    model = model_on(device, "rope")
    return model(model(pixels().to(device), stop_at_layer=1), start_at_layer=1, grid=(3, 4))


@feature
def cache_options(device):
    sliced = cache_on(device, names_filter=["result", "pattern"], pos_slice=[0, 5])
    _, offloaded = model_on(device).run_with_cache(pixels(1).to(device), device="cpu")
    assert offloaded["z", 0].is_cpu
    return dict(sliced), offloaded.logit_lens(), dict(offloaded.remove_batch_dim().to(device))


@each(
    {
        "as_grid": lambda cache: cache.as_grid("pattern", 1, axis="key"),
        "accumulated_resid": lambda cache: cache.accumulated_resid(apply_ln=True),
        "decompose_resid": lambda cache: cache.decompose_resid(incl_remainder=True),
        "stack_head_results": lambda cache: cache.stack_head_results(pos_slice=0),
        "stack_activation": lambda cache: cache.stack_activation("z"),
        "apply_ln_to_stack": lambda cache: cache.apply_ln_to_stack(cache.decompose_resid()),
        "logit_attrs": lambda cache: cache.logit_attrs(cache.decompose_resid(), [0, 1, 2]),
        "logit_lens": lambda cache: (cache.logit_lens(), cache.logit_lens(1, per_patch=True)),
    }
)
def cache(analyse, device):
    return analyse(cache_on(device))


# Interventions. Each acts on a model with an additive table and rotary angles.


@each(
    {
        "AblatePE": vi.AblatePE(),
        "ScalePE": vi.ScalePE(0.5, axis="row"),
        "ScalePE-band": vi.ScalePE(0.5, layers=1, heads=0, band=1),
        "PermuteTokens": vi.PermuteTokens(),
        "PermuteTokens-within": vi.PermuteTokens(within="rows", fraction=0.75),
        "PermuteTokens-given": vi.PermuteTokens(permutation=list(range(12))[::-1]),
        "MovePositions-shift": vi.MovePositions(shift=(1, 2), wrap=True),
        "MovePositions-flip": vi.MovePositions(flip="horizontal"),
        "MovePositions-swap": vi.MovePositions(swap=(TOP, vi.Region(rows=-1))),
        "MovePositions-function": vi.MovePositions(to=lambda positions: positions // 2),
        "Ablate": vi.Ablate("z", layers=0, heads=1, region=TOP),
        "Ablate-mean": vi.Ablate("mlp_out", "mean", region="patches"),
        "GaussianBlur": vi.GaussianBlur(1),
        "GaussianNoise": vi.GaussianNoise(),
        "JPEG": vi.JPEG(50),
        "Resize": vi.Resize((16, 24)),
        "Stylize": vi.Stylize(0.5, IMAGES[:2]),
    }
)
def intervention(edit, device):
    return model_on(device, ("sincos", "rope"))(pixels().to(device), interventions=edit)


@feature
def mean_position(device):
    return model_on(device)(pixels().to(device), interventions=vi.AblatePE("mean", axis="row"))


@feature
def interventions_given_device_tensors(device):
    model, x = model_on(device), pixels().to(device)
    order, mask = torch.arange(12).flip(0).to(device), torch.eye(3, 4).bool().to(device)
    edits = [
        vi.PermuteTokens(permutation=order),
        vi.MovePositions(to=order),
        vi.Ablate("mlp_out", region=mask),
        vi.GaussianNoise(),
    ]
    return [model(x, interventions=edit, image_ids=order[:3]) for edit in edits]


@feature
def patch(device):
    model, x = model_on(device), pixels(seed=4).to(device)
    edits = [vi.Patch("z", cache_on(where), region=TOP) for where in (device, "cpu")]
    by_name = {"intact": [], "patched": vi.AblatePE() + vi.Patch("z", "intact")}
    return [model(x, interventions=edit) for edit in edits], measured(model, vi.Loss(), by_name)


@each(
    {
        "Ablate": lambda model: vi.Ablate.fit(model, IMAGES, "mlp_out"),
        "Debias": lambda model: vi.Debias.fit(model, noise_images(50), rank=3),
        "Debias-black": lambda model: vi.Debias.fit(model, method="black", rank=3).control(0),
        "ErasePosition": lambda model: vi.ErasePosition.fit(model, IMAGES),
        "ErasePosition-control": lambda model: vi.ErasePosition.fit(model, IMAGES).control(0),
        "PatchPositionalComponent": lambda model: vi.PatchPositionalComponent.fit(model, IMAGES),
        "PatchPositionalComponent-control": lambda model: vi.PatchPositionalComponent.fit(
            model, IMAGES, to=list(range(12))[::-1]
        ).control(0),
    }
)
def fitted(fit, device):
    """An edit also acts on another device than the one that it was fitted on."""
    edits = [fit(model_on(where)) for where in (device, "cpu")]
    edits[0].save("edit")
    edits.append(vi.Intervention.load("edit"))
    return [
        model_on(where)(pixels().to(where), interventions=edit)
        for edit in edits
        for where in (device, "cpu")
    ]


@feature
def audit(device):
    model = model_on(device, n_layers=1)
    conditions = {"raw": [], "fixed": vi.Debias.fit(model, noise_images(50))}
    for draw in (vi.plot.pca_rgb, vi.plot.patch_matches):
        draw(model, IMAGES[:1], conditions)
    return conditions["fixed"].weight, vi.audit(model, IMAGES, conditions, progress=False).table


# Metrics and sweeps


class LargestNorm(vi.PerImageMetric):
    def scores(self, seen):
        return {"largest_norm": seen.patches.norm(dim=-1).amax(-1)}


METRICS = [
    *(vi.SSDC(), vi.EffectiveRank(), vi.EntropyRank(), vi.MeanCosine(), LargestNorm()),
    *(vi.Accuracy(), vi.Loss(), vi.CKA(), vi.NeighbourhoodPreservation(k=3)),
    *(vi.AttentionByOffset(), vi.AttentionDistance(), vi.AttentionEntropy(), vi.AttentionSinks()),
    *(vi.PositionalScore(), vi.PositionalComponents(), vi.PositionProbe()),
    *(vi.FeatureChange(), vi.EffectiveRank(region=vi.Region(rows=0), variant="top")),
]


@each({type(each_metric).__name__: each_metric for each_metric in METRICS})
def metric(chosen, device):
    return measured(model_on(device), chosen)


@feature
def mlp_probe(device):
    """Its training magnifies rounding, so only the outcome is compared."""
    model = model_on(device)
    model.patch_embed.weight.data.mul_(0.01)
    result = measured(model, vi.PositionProbe(kind="mlp", layers=0, target="row"), {"intact": []})
    return result.table.query("metric == 'probe_accuracy'").value


@feature
def fitted_probe(device):
    probe = measured(model_on("cpu"), vi.PositionProbe(layers=1)).probe("intact", 1)
    tokens = cache_on(device).as_grid("resid_pre", 1)
    scored = measured(model_on(device), probe)
    return probe.predict(tokens), probe.predict(tokens, continuous=True), scored


@feature
def save_and_load_a_result(device):
    measured(model_on(device), vi.SSDC()).save("result")
    return vi.Result.load("result")


@each(
    {
        "component": {"over": "component", "target": vi.AblatePE()},
        "head": {"over": "head", "point": ["z", "pattern"], "target": vi.PermuteTokens()},
        "patch": {"over": "patch", "source_images": IMAGES[4:8], "layers": 1},
        "region": {"over": "region", "regions": {"top": TOP}, "ablate": "mean"},
        "attribution": {"over": "patch", "target": vi.AblatePE(), "method": "attribution"},
        "function": {"ablate": "zero", "score": lambda logits: logits[:, 0]},
        "metric": {"ablate": "zero", "score": vi.Loss()},
    }
)
def sweep(options, device):
    return vi.patching_sweep(model_on(device), IMAGES[:4], progress=False, **options).table


@each({"AttentionAtOffset": vi.AttentionAtOffset(offset=(0, 1), layers=1)})
def sweep_estimates(local, device):
    model, options = model_on(device, n_heads=4), {"target": vi.AblatePE(), "progress": False}
    by_head = vi.patching_sweep(model, IMAGES[:4], method="layerwise", score=local, **options)
    by_unit = vi.patching_sweep(model, IMAGES[:4], "unit", method="attribution", **options)
    return by_head.table, by_unit.table


@feature
def circuit(device):
    model, x = model_on(device, ("learned", "rope")), pixels().to(device)
    found = vi.find_circuit(model, x, target=vi.AblatePE(), faithfulness=0.5, confirm=3)
    return found.edges, found.faithfulness(IMAGES[:2], n_random=1).table


@feature
def patch_path(device):
    source = cache_on(device, interventions=vi.AblatePE())
    path = vi.PatchPath(("z", 0), ("k_input", 1), source, heads=1, sender_heads=0, region=TOP)
    return model_on(device)(pixels().to(device), interventions=path)


@feature
def sweep_of_pixels(device):
    x = pixels().to(device)
    return vi.patching_sweep(model_on(device), x, source_images=x[:1], progress=False).table


# Figures, viewers and the report

HEATMAP_LABELS = {"row_labels": "ab", "column_labels": "cde", "diverging": True}
HEATMAP_LABELS |= dict.fromkeys(("xlabel", "ylabel", "label"), "")


@each(
    {
        "attention_map": lambda cache: vi.plot.attention_map(cache, layer=0, head=1, token=(1, 1)),
        "table_similarity": vi.plot.table_similarity,
        "table_components": lambda cache: vi.plot.table_components(cache, n=1),
        "bias_kernels": lambda cache: vi.plot.bias_kernels(cache, 0),
        "rotary_kernels": lambda cache: vi.plot.rotary_kernels(cache, 0),
        "table_of_a_model": lambda cache: vi.plot.table_similarity(cache.model),
        "bias_of_a_model": lambda cache: vi.plot.bias_kernels(cache.model, 0),
        "rotary_of_a_model": lambda cache: vi.plot.rotary_kernels(cache.model, 0),
        "of_a_tensor": lambda cache: vi.plot.table_similarity(cache.as_grid("resid_pre", 1)[0]),
        "labelled_heatmap": lambda cache: vi.plot.labelled_heatmap(
            cache["z", 0][0, :2, 0, :3], **HEATMAP_LABELS
        ),
    }
)
def figure(draw, device):
    drawn = draw(cache_on(device, ("learned", "rope", "alibi"))).figure
    pictures = [np.ma.filled(image.get_array(), 0) for ax in drawn.axes for image in ax.images]
    assert pictures
    return pictures


@each(
    {
        "show_attention": lambda cache, x: vi.show_attention(cache, x, head="rollout"),
        "attention_heads": lambda cache, x: vi.attention_heads(cache, 1),
        "attention_pattern": lambda cache, x: vi.attention_pattern(cache, 1, 0),
    }
)
def viewer(show, device):
    """Both views are of one cache, since a weight's last bit can change the text."""
    options = {"names_filter": "pattern", "interventions": vi.PermuteTokens()}
    moved = cache_on("cpu", **options).to(device)
    show(cache_on(device, **options), pixels().to(device)).save("view.html")
    return re.sub(r"circuits-vis-[\w-]+", "a random id", show(moved, pixels().to(device)).html)


@feature
def report(device):
    small_model(n_layers=1).save_pretrained("model")
    return vi.report("model", IMAGES, device=device).result.table


# Training and studies


def trained(model, **options):
    # AdamW would scale up the rounding noise that is the gradient of a key's bias.
    settings = {"epochs": 2, "batch_size": 10, "precision": "fp32", "adamw_lr": 1e-5}
    history = vi.train(model, IMAGES, eval_images=IMAGES[:5], progress=False, **settings | options)
    return model.state_dict(), history[["loss", "train_accuracy", "eval_accuracy"]]


@each({name: name for name in SCHEMES})
def training(name, device):
    return trained(model_on(device, name, n_layers=1), interventions=vi.PermuteTokens(), epochs=1)


@feature
def training_resumes(device):
    class StopsOnce(vi.Intervention):
        def resolve(self, model):
            def stop(_, hook):
                if int(hook.run.step) == 2 and not Path("stopped").exists():
                    Path("stopped").touch()
                    raise InterruptedError

            return [("embed", stop)]

    run = partial(trained, model_on(device), interventions=StopsOnce(), checkpoint="run")
    try:
        run()
    except InterruptedError:
        return run()
    raise AssertionError("The first run was not stopped.")


@feature
def dropout_follows_the_seed_alone(device):
    def loss(global_seed):
        torch.manual_seed(global_seed)
        history = trained(model_on(device, dropout=0.5), epochs=1)[1]
        return history.loss[0], torch.rand(3, device=device).tolist()

    (first, drawn_after), (second, _) = loss(0), loss(1)
    assert first == second
    torch.manual_seed(0)
    model_on(device)
    assert drawn_after == torch.rand(3, device=device).tolist(), "The caller's generator moved."


@each({"sae": lambda sae: sae, "splice": lambda sae: vi.Splice(sae, "resid_pre", 1)})
def autoencoder(wrap, device):
    model = model_on(device)
    fitted = vi.SAE.fit(model, IMAGES, layer=1, k=4, steps=40, batch_size=32, progress=False)
    assert fitted.W_dec.device.type == device
    assert fitted.quality.fvu < 0.7  # a CPU may fit in bf16, so the weights are not compared
    random_sae().save("sae")
    sae = wrap(vi.SAE.load("sae", device=device))
    edit, x = sae + vi.Ablate("sae_acts", units=range(40)), pixels().to(device)
    cache = model.run_with_cache(x, interventions=edit, incl_bwd=True)[1]
    return dict(cache), sae.W_dec, np.array(sae.evaluate(model, IMAGES).fvu)


@feature
def units(device):
    found = vi.find_units(model_on(device, ln_mlp=True), IMAGES, batch_size=8)
    table = found.table.sort_values(["layer", "unit"], ignore_index=True)
    found.plot()
    assert "vitpe-units" in found.show([(0, 1), (1, 2)]).html
    return table, found.maps(table), found.maps(table, "intact")


@feature
def features_of_an_autoencoder(device):
    model = model_on(device)
    sae = vi.SAE.fit(model, IMAGES, layer=1, k=4, expansion=1, steps=2, batch_size=64)
    assert "vitpe-units" in vi.find_units(model, IMAGES, sae).show([0, 1]).html


@feature
def artifacts(device):
    found = vi.find_artifacts(with_artifacts().to(device), noise_images(10, SIZE))
    found.plot()
    return found.table, found.maps, found.units, found.cost.table


@feature
def new_head(device):
    model = vi.with_new_head(model_on(device), ["cat", "dog"])
    assert model.device.type == device
    return model(pixels().to(device))


@feature
def study(device):
    Path("tiny.toml").write_text("""
        data = { source = "shapes", train_limit = 16, test_limit = 8 }
        model = { d_model = 16, n_layers = 1, n_heads = 2, d_mlp = 16, patch_size = 8 }
        train = { epochs = 1, precision = "fp32" }
        runs.learned = {}
        measure.main.metrics = ["Loss"]
    """)
    return vi.run_study("tiny.toml", device=device, progress=False).table
