"""A head sweep of ViT-B/16 beside a TransformerLens loop: `python -m benchmarks.sweep`.

Each head's `z` is patched from photos into the same photos with their patches shuffled.
"""

import argparse
import time

import einops
import numpy as np
import torch
from scipy import stats

import vitpe_interp as vi
from benchmarks.peers import VIT_B, load_transformer_lens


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


def timed(function, *args):
    start = time.perf_counter()
    return function(*args), time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", default="sample", help="anything that load_images takes")
    parser.add_argument("--n-images", type=int, default=2)
    parser.add_argument("--layers", type=int, nargs="+", default=list(range(12)))
    parser.add_argument("--heads", type=int, nargs="+", default=list(range(12)))
    args = parser.parse_args()

    model, peer = vi.HookedViT.from_pretrained(VIT_B), load_transformer_lens()
    clean = model.preprocess(vi.load_images(args.images).sample(args.n_images))
    shuffled = shuffled_patches(clean, model.cfg.patch_size)

    def ours(method):
        def sweep(layers, heads):
            options = {"layers": layers, "heads": heads, "method": method, "progress": False}
            found = vi.patching_sweep(model, shuffled, source_images=clean, **options)
            return found.table.score.to_numpy()

        return sweep

    sweeps = {
        "TransformerLens": lambda *cells: transformer_lens_loop(peer, clean, shuffled, *cells),
        "exact": ours("exact"),
        "attribution": ours("attribution"),
    }
    layers, heads = sorted(set(args.layers)), sorted(set(args.heads))
    scores, seconds = {}, {}
    print(f"{len(layers) * len(heads)} heads, {len(clean)} images, fp32, CPU", end=", ")
    print(f"threads: {torch.get_num_threads()}")
    for name, sweep in sweeps.items():
        sweep(layers[:1], heads[:1])  # warm up
        scores[name], seconds[name] = timed(sweep, layers, heads)
        speedup = seconds["TransformerLens"] / seconds[name]
        print(f"{name:16} {seconds[name]:8.2f} s {speedup:7.1f}×", flush=True)
    error = np.abs(scores["exact"] - scores["TransformerLens"]).max()
    print(f"Largest difference of exact from TransformerLens: {error:.1e}")
    correlation = stats.spearmanr(scores["attribution"], scores["exact"]).statistic
    print(f"Spearman correlation of attribution with exact: {correlation:.3f}")


if __name__ == "__main__":
    main()
