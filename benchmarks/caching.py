"""Forward passes and caches, beside TransformerLens, nnsight and transformers."""

from functools import partial

import torch

import vitpe_interp as vi
from benchmarks import peers
from benchmarks.timing import duration, floor, header, race, row, versus


def speeds(title, n_images, ours, others, in_turns=True, rounds=4):
    """Out of turns, each runs its rounds back to back, and may reuse its own freed memory."""
    contenders, times = {"ours": ours, **others}, {}
    for group in [contenders] if in_turns else [{name: run} for name, run in contenders.items()]:
        times |= race(group, min_rounds=rounds)
    mine = times.pop("ours")
    rates = ", ".join(f"{name} {n_images / time:.1f}" for name, time in times.items())
    row(title, f"{n_images / mine:.1f}", rates, f"{min(times.values()) / mine:.2f}×")


@torch.no_grad()
def beside_peers(images, device):
    """ViT-B/16 at batch 16 on the CPU."""
    model = vi.HookedViT.from_pretrained(peers.VIT_B)
    fast, x = model.accelerated(), model.preprocess(images.sample(16))
    lens, fused = peers.load_transformer_lens(), peers.load_nnsight()
    eager = peers.load_nnsight(fused=False)
    names = [f"blocks.{layer}.hook_in" for layer in range(12)]
    ours = model.run_with_cache(x[:1], names)[1]
    torch.testing.assert_close(
        ours[names[-1]], peers.nnsight_streams(fused, x[:1])[-1], atol=1e-2, rtol=1e-3
    )

    streams = {
        "TransformerLens": lambda: lens.run_with_cache(x, names_filter=names),
        "nnsight": lambda: peers.nnsight_streams(fused, x),
    }
    everything = {
        "TransformerLens": lambda: lens.run_with_cache(x),
        "nnsight": lambda: peers.nnsight_everything(eager, x),
    }
    header("ViT-B/16, batch 16", "img/s", "Peers in fp32, img/s", "Against the faster")
    speeds("12 streams, fp32", 16, lambda: model.run_with_cache(x, names), streams, rounds=12)
    speeds("Everything, fp32", 16, lambda: model.run_with_cache(x), everything)
    speeds("The same, back to back", 16, lambda: model.run_with_cache(x), everything, False)
    speeds("12 streams, fast path", 16, lambda: fast.run_with_cache(x, names), streams)
    for title, chosen in {"12 streams": names, "everything": None}.items():
        rate = 1 / floor(partial(model.run_with_cache, x[:1], chosen))
        print(f"\nMatrix products alone would allow {rate:.1f} img/s for {title} in fp32.")


@torch.no_grad()
def other_caches(images, device):
    """Caches of other sizes on the CPU, beside nnsight, the faster peer."""
    header("Cache", "Time", "nnsight", "Ratio", "Floor")
    for title, name in peers.MODELS.items():
        model = vi.HookedViT.from_pretrained(name)
        fused, eager = peers.load_nnsight(name), peers.load_nnsight(name, fused=False)
        for size, batch in [(224, 1), (224, 64), (448, 1), (448, 4)]:
            x = torch.randn(batch, 3, size, size)
            kinds = {"12 streams": ("resid_pre", partial(peers.nnsight_streams, fused, x))}
            if (title, batch) != ("ViT-B/16", 64):  # which would be 14 GB
                kinds["everything"] = (None, partial(peers.nnsight_everything, eager, x))
            for kind, (names, peer) in kinds.items():
                least = duration(batch * floor(partial(model.run_with_cache, x[:1], names)))
                case = f"{title}, {size} px, batch {batch}, {kind}"
                versus(case, partial(model.run_with_cache, x, names), peer, least)


@torch.no_grad()
def plain_passes(images, device):
    """Unhooked passes in fp32, beside the library that each checkpoint comes from."""
    vit_b = peers.load_transformers().to(device)
    sources = {
        "ViT-Tiny": (peers.VIT_TINY, "timm", peers.load_timm(dynamic_img_size=True).to(device)),
        "ViT-B/16": (
            peers.VIT_B,
            "transformers",
            lambda x: vit_b(x, interpolate_pos_encoding=True),
        ),
    }
    all_threads = torch.get_num_threads()
    cases = [(224, 1, 1), (224, 8, 1)]
    cases += [(size, batch, all_threads) for size in (224, 448) for batch in (1, 64)]
    header("Model", "Pixels", "Batch", "Threads", "Time", "Its library", "Ratio", "Floor")
    for title, (name, library, peer) in sources.items():
        model = vi.HookedViT.from_pretrained(name, device=device)
        for size, batch, threads in cases:
            x = torch.randn(batch, 3, size, size, device=device)
            least = batch * floor(partial(model, x[:1])) * all_threads / threads
            torch.set_num_threads(threads)
            times = race({"ours": lambda m=model, x=x: m(x), "peer": lambda p=peer, x=x: p(x)})
            torch.set_num_threads(all_threads)
            ours, theirs = times.values()
            compared = (duration(ours), f"{library} {duration(theirs)}", f"{theirs / ours:.2f}×")
            row(title, size, batch, threads, *compared, duration(least))
