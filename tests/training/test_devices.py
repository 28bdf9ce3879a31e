import os
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import vitpe_interp as vi
from tests.helpers import SCHEMES, noise_images, small_model
from vitpe_interp.training.gpu import is_replayable
from vitpe_interp.training.step import Step

RESULTS = ["loss", "train_accuracy", "eval_accuracy"]


def run(model, **options):
    images, held_out = noise_images(37), noise_images(9, seed=3)
    settings = {"epochs": 3, "batch_size": 16, "mixup": 0, "precision": "fp32", "progress": False}
    history = vi.train(model, images, eval_images=held_out, **settings, **options)
    return {**model.cpu().state_dict(), "history": torch.tensor(history[RESULTS].to_numpy())}


def assert_close(actual, expected):
    # A key's bias has no effect, so its gradient is rounding noise, which AdamW scales up.
    for name in (name for name in expected if not name.endswith("qkv.bias")):
        torch.testing.assert_close(actual[name], expected[name], atol=1e-3, rtol=0, msg=name)


def test_two_processes_train_the_model_that_one_does(tmp_path):
    environment = os.environ | {
        "PYTHONPATH": str(Path(__file__).parents[2]),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
    ranks = [
        subprocess.Popen([sys.executable, __file__, str(tmp_path), str(rank)], env=environment)
        for rank in range(2)
    ]
    try:
        assert [rank.wait(timeout=300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    assert_close(first, run(small_model(), interventions=vi.PermuteTokens()))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("interventions", [None, vi.PermuteTokens()])
def test_the_replayed_graph_trains_as_the_cpu_does(interventions):
    on_gpu = run(small_model().cuda(), interventions=interventions, augment=0)
    assert_close(on_gpu, run(small_model(), interventions=interventions, augment=0))


class OffTheHost(TorchDispatchMode):
    """Fails on any operation that takes a CPU tensor. The meta device itself refuses a read."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        assert not any(tensor.is_cpu for tensor in tensors), operation
        has_no_meta_kernel = "fused_adamw" in str(operation)
        return None if has_no_meta_kernel else operation(*args, **kwargs or {})


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_step_that_is_captured_never_touches_the_host(scheme, monkeypatch):
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda _: False)
    model = small_model(scheme, n_layers=2, causal=scheme == "none", alibi_slopes=[1, 0.5])
    edits = (vi.PermuteTokens(within="rows", fraction=0.5),)
    step = Step(model.to("meta").train(), vi.Recipe(), edits, cropped=False, n_images=4)
    ids = torch.zeros(4, dtype=torch.int64, device="meta")
    assert is_replayable(step)
    with OffTheHost():
        step(torch.zeros(4, 3, 12, 16, dtype=torch.uint8, device="meta"), ids, ids)


def test_a_users_scheme_is_not_captured():
    class FromTheHost(vi.PositionScheme, name="from_the_host"):
        def embed(self, at):
            return torch.randn(1, 12, 32).to(at.coordinates)

    assert not is_replayable(
        Step(small_model("from_the_host"), vi.Recipe(), (), cropped=False, n_images=4)
    )


if __name__ == "__main__":
    from vitpe_interp.training import step

    folder, rank = Path(sys.argv[1]), int(sys.argv[2])
    meeting = (folder / "meeting").as_uri()
    torch.distributed.init_process_group("gloo", init_method=meeting, rank=rank, world_size=2)
    torch.set_num_threads(1)
    step._VALUES_PER_THREAD = 2000  # several parts a step, of which only the last synchronises
    options = {"interventions": vi.PermuteTokens(), "checkpoint": folder / "checkpoint"}
    trained = run(small_model(), **options)
    torch.distributed.barrier()
    torch.testing.assert_close(run(small_model(), **options), trained, atol=0, rtol=0)
    torch.save(trained, folder / f"{rank}.pt")
    torch.distributed.destroy_process_group()
