"""Checks of compiled models, which test_fast_paths.py runs as a script."""

from functools import partial

import torch

import vitpe_interp as vi
from tests.helpers import ENCODERS, SCHEMES, pixels, small_model

graph_runs = []


def counting_backend(graph, example_inputs):
    def run(*inputs):
        graph_runs.append(graph)
        return graph(*inputs)

    return run


def fresh(module, **options):
    torch.compiler.reset()
    graph_runs.clear()
    return torch.compile(module, backend=counting_backend, **options)


def every_scheme_traces_as_one_graph():
    settings = [{"pos_encoding": scheme} for scheme in SCHEMES] + [{"causal": True}]
    for setting in [*settings, *ENCODERS.values()]:
        model, x = small_model(n_layers=2, **setting), pixels(size=(8, 20))
        torch.testing.assert_close(fresh(model, fullgraph=True)(x), model(x))
        assert len(graph_runs) == 1, setting
    model = small_model("relative", n_layers=1)  # without gradients, its scores are overwritten
    with torch.no_grad():
        torch.testing.assert_close(fresh(model, fullgraph=True)(x), model(x))


def hooks_added_after_compilation_fire():
    model, x = small_model(), pixels()
    clean, ablated = model(x), model(x, interventions=vi.AblatePE())
    compiled = fresh(model)
    torch.testing.assert_close(compiled(x), clean)
    assert len(graph_runs) == 1
    with model.intervene(vi.AblatePE()):
        torch.testing.assert_close(compiled(x), ablated)
    torch.testing.assert_close(compiled(x, interventions=vi.AblatePE()), ablated)
    model.add_hook("hook_pos_embed", lambda table, hook: 0 * table)
    torch.testing.assert_close(compiled(x), ablated)
    model.reset_hooks()
    torch.testing.assert_close(compiled(x), clean)


def compiled_blocks_run_under_run_with_cache_except_where_hooked():
    model, x = small_model("rope"), pixels()
    names = ["resid_pre", "resid_post", ("pattern", 1)]
    expected = model.run_with_cache(x, names)[1]
    fresh(model)
    torch.compile = partial(torch.compile, backend=counting_backend, fullgraph=True)
    model.compile_blocks = True
    torch.testing.assert_close(model.run_with_cache(x, names)[1].tensors, expected.tensors)
    assert len(graph_runs) == 2
    assert graph_runs[0] is graph_runs[1]
    for scheme in SCHEMES:  # more than torch would compile by default
        model = small_model(scheme, n_layers=1, pooling="mean")
        model.compile_blocks = True
        graph_runs.clear()
        model(x)
        assert len(graph_runs) == 1, scheme


if __name__ == "__main__":
    every_scheme_traces_as_one_graph()
    hooks_added_after_compilation_fire()
    compiled_blocks_run_under_run_with_cache_except_where_hooked()
