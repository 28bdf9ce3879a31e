"""Sweeps, beside a TransformerLens loop or a whole pass for each cell."""

from functools import partial

import einops
import numpy as np
import torch
from scipy import stats

import vitpe_interp as vi
from benchmarks.peers import MODELS, VIT_B, VIT_TINY, load_transformer_lens
from benchmarks.timing import duration, floor, header, race, row, seconds


def shuffled_patches(x, size):
    patches = einops.rearrange(x, "b c (y h) (x w) -> (y x) b c h w", h=size, w=size)
    order = torch.randperm(len(patches), generator=torch.Generator().manual_seed(0))
    pattern = "(y x) b c h w -> b c (y h) (x w)"
    return einops.rearrange(patches[order], pattern, y=x.shape[2] // size)


@torch.no_grad()
def transformer_lens_loop(model, clean, shuffled, layers, heads):
    """One whole pass a head, as `transformer_lens.patching` makes."""
    names = [f"blocks.{layer}.attn.hook_z" for layer in layers]
    logits, cache = model.run_with_cache(clean, names_filter=names)
    top, scores = logits.argmax(1, keepdim=True), []
    for name in names:
        for head in heads:

            def patch(z, hook, name=name, head=head):
                z[:, :, head] = cache[name][:, :, head]
                return z

            logits = model.run_with_hooks(shuffled, fwd_hooks=[(name, patch)])
            scores.append(logits.gather(1, top).mean().item())
    return np.array(scores)


def head_sweep(images, device):
    """Each of ViT-B/16's 144 heads, from two photos into the same with shuffled patches. CPU."""
    model, peer = vi.HookedViT.from_pretrained(VIT_B), load_transformer_lens()
    clean = model.preprocess(images.sample(2))
    shuffled = shuffled_patches(clean, model.cfg.patch_size)

    def ours(method, layers, heads):
        options = {"layers": layers, "heads": heads, "method": method, "progress": False}
        return vi.patching_sweep(model, shuffled, source_images=clean, **options).table.score

    sweeps = {
        "TransformerLens": partial(transformer_lens_loop, peer, clean, shuffled),
        "exact": partial(ours, "exact"),
        "layerwise": partial(ours, "layerwise"),
        "attribution": partial(ours, "attribution"),
    }
    scores, times = [], []
    header("Sweep", "Time", "Ratio", "Largest difference", "Rank correlation")
    for name, sweep in sweeps.items():
        sweep([0], [0])  # warm up
        times.append(seconds(lambda sweep=sweep: scores.append(sweep(range(12), range(12)))))
        difference = np.abs(scores[-1] - scores[0]).max()
        closeness = (f"{difference:.1e}", f"{stats.spearmanr(scores[-1], scores[0]).statistic:.3f}")
        row(name, duration(times[-1]), f"{times[0] / times[-1]:.1f}×", *closeness)


def agreement(exact, estimate):
    """Spearman's correlation, and how many of the exact top 10 are in its top 10 and top 30."""
    top, ranking = (np.argsort(-np.abs(changes)) for changes in (exact, estimate))
    found = (np.isin(top[:10], ranking[:count]).sum() for count in (10, 30))
    return stats.spearmanr(exact, estimate).statistic, *found


def estimates(images, device):
    """How well each estimate ranks the heads against `AblatePE`, on sets of 2, 4 and 8 photos."""
    pairs = np.arange(0, len(images), len(images) // 80)[:80].reshape(40, 2)
    header("Model", "Method", "Photos in a set", "Spearman", "Top 10 in top 10", "In top 30")
    for title, name in MODELS.items():
        model = vi.HookedViT.from_pretrained(name, device=device)
        sweep = partial(vi.patching_sweep, model, target=vi.AblatePE(), progress=False)
        exact, *estimated = (
            np.array([sweep(images[pair], method=method).table.change for pair in pairs])
            for method in ("exact", "attribution", "layerwise")
        )
        for method, estimate in zip(("attribution", "layerwise"), estimated, strict=True):
            for n_pairs in (1, 2, 4):
                sets = (x.reshape(-1, n_pairs, x.shape[1]).mean(1) for x in (exact, estimate))
                found = np.array(list(map(agreement, *sets))).T
                cells = (f"{x.mean():.3g} ({x.min():.2g} to {x.max():.2g})" for x in found)
                row(title, method, 2 * n_pairs, *cells)


@torch.no_grad()
def other_sweeps(images, device):
    """Each kind of sweep on ViT-Tiny. The baseline is our own plain pass, once for each cell."""
    model = vi.HookedViT.from_pretrained(VIT_TINY, device=device)
    halves = {"top": vi.Region(rows=range(7)), "bottom": vi.Region(rows=range(7, 14))}
    header("Sweep", "Images", "Cells", "Time", "A pass for each", "Ratio", "Floor")
    for over, count, options in [
        ("head", 1, {}),
        ("head", 16, {}),
        ("component", 1, {}),
        ("component", 16, {}),
        ("region", 4, {"regions": halves}),
        ("patch", 1, {"layers": [3, 9]}),
    ]:
        x = model.preprocess(images.sample(count))
        options |= {"target": vi.PermuteTokens(), "progress": False}
        sweep = partial(vi.patching_sweep, model, x, over, **options)
        n_cells = len(sweep().table)
        ours, one_pass = race({"ours": sweep, "pass": partial(model, x)}, 1).values()
        times = map(duration, (ours, n_cells * one_pass))
        row(
            over,
            count,
            n_cells,
            *times,
            f"{n_cells * one_pass / ours:.2f}×",
            duration(floor(sweep)),
        )
