"""What changes or reads a pass, as a multiple of the plain pass that it rides on."""

from functools import partial

import torch

import vitpe_interp as vi
from benchmarks import peers
from benchmarks.measuring import repeated
from benchmarks.timing import columns, relative
from vitpe_interp.model.position.scheme import SCHEMES


@torch.no_grad()
def interventions(images, device):
    """A pass under each intervention and shift, as a multiple of a plain pass."""
    cases, few = {}, images.sample(8)
    for title, size, batch in [
        ("ViT-Tiny", 224, 1),
        ("ViT-Tiny", 224, 64),
        ("ViT-Tiny", 448, 8),
        ("ViT-B/16", 224, 4),
    ]:
        model = vi.HookedViT.from_pretrained(peers.MODELS[title], device=device)
        resize = vi.Resize(size)
        x = model.run_with_cache(
            model.preprocess(repeated(images, batch)), "input", interventions=resize
        )[1]["input"]
        source = model.run_with_cache(x, "z")[1]
        fitting = {"layers": 3, "interventions": resize}
        edits = {
            "Plain pass": [],
            "PermuteTokens": vi.PermuteTokens(),
            "AblatePE": vi.AblatePE(),
            "ScalePE": vi.ScalePE(0.5),
            "MovePositions": vi.MovePositions(flip="vertical"),
            "Ablate, all layers": vi.Ablate("z", heads=0),
            "Patch, all layers": vi.Patch("z", source, heads=0),
            "PatchPositionalComponent": vi.PatchPositionalComponent.fit(model, few, **fitting),
            "ErasePosition": vi.ErasePosition.fit(model, few, **fitting),
            "JPEG": vi.JPEG(),
            "GaussianBlur": vi.GaussianBlur(),
            "GaussianNoise": vi.GaussianNoise(),
            "Stylize": vi.Stylize(),
            "Resize, one patch down": vi.Resize(size - 16),
        }
        work = {name: partial(model, x, interventions=edit) for name, edit in edits.items()}
        cases[f"{title}, {size} px, batch {batch}"] = relative(work, budget=1)
    columns("Intervention", edits, cases)


@torch.no_grad()
def schemes(images, device):
    """A pass with each position scheme, as a multiple of one with none."""
    tiny = {"patch_size": 16, "d_model": 192, "n_layers": 12, "n_heads": 3, "d_mlp": 768}
    shapes = {
        "0.8M model, batch 256": ({}, 32, 256),
        "ViT-Tiny, 224 px, batch 1": (tiny, 224, 1),
        "ViT-Tiny, 448 px, batch 4": (tiny, 448, 4),
    }
    cases = {}
    for title, (settings, size, batch) in shapes.items():
        x, work = torch.randn(batch, 3, size, size, device=device), {}
        for scheme in ("none", *SCHEMES):
            cfg = vi.HookedViTConfig(image_size=size, pos_encoding=scheme, **settings)
            work[scheme] = partial(vi.HookedViT(cfg).to(device).eval(), x)
        cases[title] = relative(work)
    columns("Scheme", work, cases)


def metrics(images, device):
    """Each metric at all layers under two conditions, as a multiple of `Accuracy`."""
    kinds = [vi.Accuracy, vi.Loss, vi.SSDC, vi.EffectiveRank, vi.EntropyRank, vi.MeanCosine]
    kinds += [vi.PositionProbe, vi.PositionalComponents, vi.CKA, vi.NeighbourhoodPreservation]
    kinds += [vi.AttentionDistance, vi.AttentionByOffset, vi.AttentionEntropy, vi.AttentionSinks]
    kinds += [vi.PositionalScore]
    cases = {}
    for title, size, count in [("ViT-Tiny", 224, 64), ("ViT-Tiny", 448, 12), ("ViT-B/16", 224, 12)]:
        model = vi.HookedViT.from_pretrained(peers.MODELS[title], device=device)
        labelled = vi.load_images(list(images.sample(count)), labels=[0] * count)
        conditions = {"intact": vi.Resize(size), "permuted": vi.Resize(size) + vi.PermuteTokens()}
        measure = partial(vi.measure, model, labelled, conditions=conditions, progress=False)
        measure(vi.SSDC(layers=0))
        work = {kind.__name__: partial(measure, kind()) for kind in kinds}
        cases[f"{title}, {size} px, {count} images"] = relative(work)
    columns("Metric", work, cases)


@torch.no_grad()
def analyses(images, device):
    """Fitting edits at one layer, and taking a full cache apart, as a multiple of a plain pass."""
    cases = {}
    for title, count in [("ViT-Tiny", 1), ("ViT-Tiny", 32), ("ViT-B/16", 4)]:
        model = vi.HookedViT.from_pretrained(peers.MODELS[title], device=device)
        few = images.sample(count)
        x = model.preprocess(few)
        cache = model.run_with_cache(x)[1]
        work = {
            "Plain pass": partial(model, x),
            "`Ablate.fit`": partial(vi.Ablate.fit, model, few, "z", layers=-1),
            "`PatchPositionalComponent.fit`": partial(
                vi.PatchPositionalComponent.fit, model, few, layers=-1
            ),
            "`ErasePosition.fit`": partial(vi.ErasePosition.fit, model, few, layers=-1),
            "A cache with gradients": partial(model.run_with_cache, x, "resid_pre", incl_bwd=True),
            "`accumulated_resid`": cache.accumulated_resid,
            "`decompose_resid`": cache.decompose_resid,
            "`stack_head_results`": cache.stack_head_results,
            "`logit_attrs`": partial(cache.logit_attrs, cache.decompose_resid(), 0),
            "`logit_lens`": cache.logit_lens,
            "`logit_lens`, per patch": partial(cache.logit_lens, 0, per_patch=True),
        }
        cases[f"{title}, {count} image{'s' * (count > 1)}"] = relative(work)
    columns("Analysis", work, cases)
