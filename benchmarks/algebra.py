"""Weight algebra beside TransformerLens's, and QK terms beside the same sums by hand."""

from functools import partial

import torch

import vitpe_interp as vi
from benchmarks import peers
from benchmarks.timing import duration, header, race, row, versus


@torch.no_grad()
def weight_algebra(images, device):
    """Factored circuits of folded weights, which TransformerLens's own classes are given too."""
    import transformer_lens as lens

    header("Work", "Time", "TransformerLens", "Ratio")
    for title, name in peers.MODELS.items():
        stored = vi.HookedViT.from_pretrained(name, device=device)
        model = stored.folded()
        row(f"{title}, folded()", duration(race({"ours": stored.folded})["ours"]), "", "")
        v, o, q, k = (weight.clone() for weight in (model.W_V, model.W_O, model.W_Q, model.W_K.mT))
        works = {"svd()": lambda m: m.svd(), "norm()": lambda m: m.norm()}
        works["eigenvalues"] = lambda m: m.eigenvalues
        for work, run in works.items():
            # Made anew each time, since TransformerLens's keeps its decomposition.
            ours, theirs = (
                lambda kind=kind, run=run, v=v, o=o: run(kind(v, o))
                for kind in (vi.FactoredMatrix, lens.FactoredMatrix)
            )
            versus(f"{title}, OV.{work}", ours, theirs)
        ours = partial(model.all_composition_scores, "Q")
        theirs = partial(lens_composition, lens, v, o - o.mean(-1, keepdim=True), q, k)
        torch.testing.assert_close(ours(), theirs(), atol=1e-4, rtol=1e-3)
        versus(f"{title}, all_composition_scores", ours, theirs)


def lens_composition(lens, v, o, q, k):
    """A writing layer at a time, since all of ViT-B's at once would take 8 GB."""
    readers = lens.FactoredMatrix(q, k)
    writers = (lens.FactoredMatrix(*pair) for pair in zip(v, o, strict=True))
    scores = torch.stack([lens.utilities.composition_scores(each, readers) for each in writers])
    layers = torch.arange(len(v), device=v.device)
    return scores * (layers[:, None, None, None] < layers[:, None])


@torch.no_grad()
def qk_terms(images, device):
    """`decompose_qk` on 4 images, and `QKShares` on 100 as a multiple of a plain pass over them."""
    models = {
        title: vi.HookedViT.from_pretrained(n, device=device) for title, n in peers.MODELS.items()
    }
    header("Head 1 of", "Time", "By hand", "Ratio")
    for title, model in models.items():
        folded = model.folded()
        cache = folded.run_with_cache(model.preprocess(images.sample(4)))[1]
        for layer, by in ((2, "block"), (2, "head"), (8, "block")):
            ours = partial(cache.decompose_qk, layer, 1, by)
            theirs = partial(by_hand, folded, cache, layer, by)
            torch.testing.assert_close(
                ours()[0].sum((0, 1)), theirs().sum((0, 1)), atol=0.01, rtol=0
            )
            versus(f"{title}, layer {layer}, by {by}", ours, theirs)
        alone = race({"ours": partial(cache.decompose_qk, 2, 1, "position")})["ours"]
        row(f"{title}, layer 2, by position", duration(alone), "", "")

    header("Model", "QKShares", "In plain passes")
    models["cifar10-rope"] = vi.HookedViT.from_pretrained("cifar10-rope", device=device)
    some = images.sample(100)
    for title, model in models.items():
        times = race(
            {
                "shares": partial(vi.measure, model, some, vi.QKShares(), progress=False),
                "plain": lambda m=model: [m(x) for x in m.preprocess(some).split(16)],
            }
        )
        row(title, duration(times["shares"]), f"{times['shares'] / times['plain']:.2f}")


def by_hand(model, cache, layer, by):
    """As a user of TransformerLens writes it, which holds only without rotation, bias or mask."""
    if by == "head":
        parts = cache.get_full_resid_decomposition(layer, expand_neurons=False, apply_ln=True)
    else:
        parts = cache.decompose_resid(layer, apply_ln=True)
    attn = model.blocks[layer].attn
    q, k = (
        torch.cat([parts @ weight[1], bias[1].expand(1, *parts.shape[1:3], -1)])
        for weight, bias in ((attn.W_Q, attn.b_Q), (attn.W_K, attn.b_K))
    )
    return torch.einsum("ibqd,jbkd->ijbqk", q, k) / model.cfg.d_head**0.5
