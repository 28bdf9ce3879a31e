"""Edges: all of them by one gradient, and single ones exactly beside a TransformerLens loop."""

from functools import partial

import numpy as np
import torch

import vitpe_interp as vi
from benchmarks.measuring import by_count
from benchmarks.peers import MODELS, VIT_B, load_transformer_lens
from benchmarks.sweep import shuffled_patches
from benchmarks.timing import duration, header, race, row, seconds


@torch.no_grad()
def transformer_lens_edges(model, source, target, edges):
    """The logits with each (sender, receiver) cut in turn, for senders inside the blocks.

    Its ViT has no `hook_q_input`, so a hook projects the one head again. That is a plain pass an
    edge, and less than its split inputs cost in a language model.
    """
    kept = ("hook_z", "hook_mlp_out", "hook_resid_pre", "hook_resid_mid")
    names = [name for name in model.hook_dict if name.endswith(kept)]
    here, there = (model.run_with_cache(x, names_filter=names)[1] for x in (source, target))

    def written(sender, cache):
        if sender.endswith("_mlp_out"):
            return cache[f"blocks.{sender.split('_')[0]}.hook_mlp_out"]
        layer, head = map(int, sender[1:].split("H"))
        return cache[f"blocks.{layer}.attn.hook_z"][:, :, head] @ model.blocks[layer].attn.W_O[head]

    def cut(receiver, change):
        if receiver == "readout":
            return "ln_final.hook_in", lambda x, hook: x + change
        if receiver.endswith("_mlp_in"):
            return f"blocks.{receiver.split('_')[0]}.ln2.hook_in", lambda x, hook: x + change
        layer, head = map(int, receiver[1:-2].split("H"))
        block, letter = model.blocks[layer], receiver[-1]
        normed = block.ln1.original_component(here[f"blocks.{layer}.hook_resid_pre"] + change)
        weight, bias = (getattr(block.attn, f"{kind}_{letter.upper()}")[head] for kind in "Wb")

        def project(vectors, hook):
            vectors[:, :, head] = normed @ weight + bias
            return vectors

        return f"blocks.{layer}.attn.hook_{letter}", project

    hooks = (cut(to, written(sender, there) - written(sender, here)) for sender, to in edges)
    return [model.run_with_hooks(source, fwd_hooks=[hook]) for hook in hooks]


@torch.no_grad()
def edge_scores(images, device):
    """All edges by one gradient and by four, in plain passes. The target is `AblatePE`."""
    header("Model", "Images", "Edges", "A plain pass", "One gradient", "Integrated")
    for title, name in MODELS.items():
        model = vi.HookedViT.from_pretrained(name, device=device)
        for count in (2, 16):
            x = model.preprocess(images.sample(count))
            score = partial(vi.score_edges, model, x, target=vi.AblatePE(), progress=False)
            work = {
                method: partial(score, method=method) for method in ("attribution", "integrated")
            }
            n_edges = len(work["attribution"]())
            plain, *others = race({"pass": partial(model, x), **work}, 8).values()
            row(title, count, n_edges, duration(plain), *(f"{t / plain:.1f}" for t in others))


def edge_growth(images, device):
    """All of ViT-B/16's edges by one gradient, a process a count."""
    work = partial(vi.score_edges, target=vi.AblatePE(), method="attribution", progress=False)
    by_count(work, VIT_B, images, device, counts=(20, 100))


@torch.no_grad()
def exact_edges(images, device):
    """ViT-B/16's strongest edges on two photos, each cut alone, beside TransformerLens. CPU."""
    model, peer = vi.HookedViT.from_pretrained(VIT_B), load_transformer_lens()
    clean = model.preprocess(images.sample(2))
    shuffled = shuffled_patches(clean, model.cfg.patch_size)
    options = {"source_images": clean, "method": "attribution", "progress": False}
    ours, tables = partial(vi.score_edges, model, shuffled, **options), []
    ours(confirm=1)
    estimating = seconds(ours)
    mine = seconds(lambda: tables.append(ours(confirm=100))) - estimating
    table = tables[0].dropna(subset="effect").query("sender not in ('embed', 'pos_embed')")
    edges, logits = list(zip(table.sender, table.receiver, strict=True)), []
    transformer_lens_edges(peer, clean, shuffled, edges[:1])
    theirs = seconds(lambda: logits.extend(transformer_lens_edges(peer, clean, shuffled, edges)))
    theirs *= 100 / len(edges)  # its ViT has no point for the content alone; any edge is one pass

    top = model(clean).argmax(1, keepdim=True)
    source, target, *cut = (
        y.gather(1, top).mean().item() for y in (model(clean), model(shuffled), *logits)
    )
    difference = np.abs(source - np.array(cut) - table.effect * (source - target)).max()
    header("Edges", "Time", "TransformerLens", "Ratio", "Largest difference in logits")
    row(100, duration(mine), duration(theirs), f"{theirs / mine:.2f}×", f"{difference:.1e}")


@torch.no_grad()
def circuits(images, device):
    """`find_circuit` with its defaults against `AblatePE`, and its test on as many other photos."""
    header("Model", "Score", "Images", "Edges", "Finding", "Held-out faithfulness", "Testing")
    for title, name in MODELS.items():
        model, both = vi.HookedViT.from_pretrained(name, device=device), images.sample(8)
        scores = {"distance of head 3.0": vi.AttentionDistance(layers=3, heads=0), "logit": None}
        for label, score in scores.items():
            found = []
            find = partial(vi.find_circuit, model, both[:4], target=vi.AblatePE(), score=score)
            finding = seconds(lambda: found.append(find(progress=False)))  # noqa: B023
            testing = seconds(lambda: found.append(found[0].faithfulness(both[4:], progress=False)))  # noqa: B023
            circuit, test = found
            counts = f"{len(circuit.edges):,} of {len(circuit.all_edges):,}"
            row(title, label, 4, counts, duration(finding), f"{test.value:.2f}", duration(testing))
