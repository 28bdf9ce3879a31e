"""Making and rendering figures and views."""

import io
from functools import partial

import vitpe_interp as vi
from benchmarks import peers
from benchmarks.timing import columns, duration, header, race, versus


def rendered(draw):
    draw().figure.savefig(io.BytesIO())


def plain_figure():
    """What any figure costs: matplotlib's own line on one pair of axes."""
    from matplotlib.figure import Figure

    return Figure(layout="constrained").subplots().plot(range(12))[0]


def pictures(images, device):
    """Every figure of ViT-Tiny to a PNG, and the viewer's page beside circuitsvis's."""
    from circuitsvis.attention import attention_heads

    model, plot, cases = vi.HookedViT.from_pretrained(peers.VIT_TINY, device=device), vi.plot, {}
    metrics = [vi.SSDC(), vi.PositionProbe(), vi.PositionalComponents()]
    metrics += [vi.AttentionDistance(), vi.AttentionByOffset()]
    caches = {}
    for size in (224, 448):
        resize = vi.Resize(size)
        conditions = {"intact": resize, "permuted": resize + vi.PermuteTokens()}
        result = vi.measure(model, images.sample(6), metrics, conditions, progress=False)
        cache = model.run_with_cache(model.preprocess(images[:1]), interventions=resize)[1]
        settings = {"image_size": size, "patch_size": 16, "pos_encoding": ("rope", "alibi")}
        other, caches[size] = vi.HookedViT(vi.HookedViTConfig(**settings)), cache
        arguments = {
            plot.curves: (result, "ssdc"),
            plot.head_grid: (result, "attention_distance", "intact"),
            plot.similarity_matrices: (result,),
            plot.patch_similarity: (result, "intact", 3),
            plot.probe_map: (result, "intact", 3),
            plot.probe_predictions: (result, "intact", 3),
            plot.positional_spectrum: (result, "intact", 3),
            plot.attention_by_offset: (result, "intact", 3),
            plot.table_similarity: (cache,),
            plot.table_components: (cache,),
            plot.bias_kernels: (other, 0),
            plot.rotary_kernels: (other, 0),
        }
        drawings = {"A bare line plot": plain_figure, "`result.plot()`": result.plot}
        drawings |= {f"`{f.__name__}`": partial(f, *given) for f, given in arguments.items()}
        drawings["`attention_map`"] = partial(plot.attention_map, cache, layer=3)
        times = race({name: partial(rendered, draw) for name, draw in drawings.items()}, 0, 3)
        cases[f"{size} px"] = list(map(duration, times.values()))
    columns("Figure", drawings, cases)

    header("`show_attention`", "Time", "circuitsvis", "Ratio")
    for size, layers in [(224, [0]), (224, range(12)), (448, [0])]:
        patterns = [caches[size]["pattern", layer][0] for layer in layers]
        tokens = list(map(str, range(patterns[0].shape[-1])))
        versus(
            f"{size} px, {len(layers)} of 12 layers",
            lambda cache=caches[size], layers=layers: vi.show_attention(cache, layers=layers).html,
            lambda all_=patterns, t=tokens: [attention_heads(p, t).local_src for p in all_],
        )
