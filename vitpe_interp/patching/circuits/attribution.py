"""Every edge's effect to first order: the change in what is sent · the receiver's gradient."""

from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from vitpe_interp.errors import NotApplicableError
from vitpe_interp.interventions.writes import Activations
from vitpe_interp.matmul import linear, products
from vitpe_interp.model.folding import reading
from vitpe_interp.model.kernels.blocks import is_plain
from vitpe_interp.model.linear import Linear
from vitpe_interp.patching.circuits.wiring import Inlet, Wiring, kind_of
from vitpe_interp.precision import widened


def gradient_point(inlet: Inlet) -> str:
    """Where the gradient is taken. A head's is carried back from its q, k or v, which are small."""
    kind = kind_of(inlet.point)
    is_head = kind.endswith("_input")
    return inlet.point.replace(f"hook_{kind}", f"attn.hook_{kind[0]}") if is_head else inlet.point


def require_plain_inputs(wiring: Wiring, edited: set[str]) -> None:
    """Raise unless each head and MLP of the source reads the stream in the ordinary way."""
    for inlet in (each for each in wiring.inlets if each.point.endswith(("_input", "_in"))):
        layer = wiring.points[inlet.point].layer()
        block, norm = wiring.model.blocks[layer], f"blocks.{layer}.ln1."
        on_the_way = {inlet.point, gradient_point(inlet)}
        if found := sorted(n for n in edited if n in on_the_way or n.startswith(norm)):
            raise NotApplicableError(
                f"{found[0]} is edited or hooked in the source run, between the stream and a part "
                "that reads it. A circuit needs that way clear."
            )
        if not (is_plain(block.ln1) and type(block.attn.qkv) in (Linear, nn.Linear)):
            raise NotApplicableError(
                f"A circuit needs the package's own ln1 and a linear attn.qkv, with no PyTorch "
                f"hook on ln1, and block {layer} has others. PatchPath and sweeps take any."
            )


class FirstOrder:
    """Sums each edge's effect over images, into `total`."""

    def __init__(self, wiring: Wiring) -> None:
        self.wiring, self.total = wiring, torch.zeros(wiring.n_edges, dtype=torch.float64)
        # Inlets that are multiplied together, in one read of the senders: up to a block's v_input.
        self._groups: list[list[Inlet]] = [[]]
        for inlet in (each for each in wiring.inlets if not each.is_signal):
            self._groups[-1].append(inlet)
            self._groups += [[]] if inlet.point.endswith("v_input") else []
        self._maps: dict[str, tuple[Tensor, Tensor]] = {}
        self._sent = self._slopes = torch.empty(0)  # of one image, since they are large

    def add(
        self, source: Activations, target: Activations, at: Activations, grads: Activations
    ) -> None:
        """One batch, by the gradients `grads` of the run `at`."""
        wiring, stream = self.wiring, widened(at[self.wiring.inlets[0].reads])
        if self._sent.shape[1:] != stream.shape[1:]:
            most = max(sum(len(inlet.labels) for inlet in group) for group in self._groups)
            self._sent = stream.new_empty(wiring.n_senders, *stream.shape[1:])
            self._slopes = stream.new_empty(most, *stream.shape[1:])
        effects = stream.new_zeros(wiring.n_edges)
        for inlet in (each for each in wiring.inlets if each.is_signal):
            product = widened(grads[inlet.point]) * (source[inlet.point] - target[inlet.point])
            axis = wiring.points[inlet.point].axes.index("head")
            effects[inlet.edges] = product.movedim(axis, 0).flatten(1).sum(1)
        for image in range(len(stream)):
            one, other, here, slopes = (
                {name: x[image : image + 1] for name, x in run.items()}
                for run in (source, target, at, grads)
            )
            for outlet, span in wiring.spans():
                self._sent[span] = wiring.difference(outlet, one, other)[:, 0]
            for group in filter(None, self._groups):
                for inlet, found in zip(group, self._products(group, here, slopes), strict=True):
                    effects[inlet.edges] += found[:, : len(inlet.senders)].flatten()
        self.total += effects.cpu()

    def _products(
        self, group: list[Inlet], at: Activations, grads: Activations
    ) -> tuple[Float[Tensor, "_receiver sender"], ...]:
        counts = [len(inlet.labels) for inlet in group]
        slopes = self._slopes[: sum(counts)]
        for inlet, slope in zip(group, slopes.split(counts), strict=True):
            if inlet.point.endswith("_input"):
                self._carry_back(inlet, at, grads, slope)
            else:
                slope.copy_(grads[inlet.point])
        heard = self._sent[: len(group[-1].senders)]
        return tuple(linear(slopes.flatten(1), heard.flatten(1)).split(counts))

    def _carry_back(
        self,
        inlet: Inlet,
        at: Activations,
        grads: Activations,
        out: Float[Tensor, "head token d_model"],
    ) -> None:
        """The chain rule from each head's q, k or v back through its weights and the norm."""
        model, name = self.wiring.model, gradient_point(inlet)
        block: Any = model.blocks[int(name.split(".")[1])]
        if name not in self._maps:  # from the normalised stream, with the norm's gain folded in
            weight, bias = (widened(getattr(block.attn, f"{k}_{name[-1].upper()}")) for k in "Wb")
            folded = reading(block.ln1, weight.mT).mT.contiguous()
            self._maps[name] = folded, bias + widened(block.ln1.bias) @ weight
        weight, bias = self._maps[name]
        centred = block.ln1.centre(widened(at[inlet.reads][0]))
        scale = block.ln1.scale(centred)
        slope = (widened(grads[name][0]) / scale[..., None]).transpose(0, 1)
        # A change along the stream itself is divided out again by the scale.
        along = (slope * (widened(at[name][0]) - bias).transpose(0, 1)).sum(-1, keepdim=True)
        torch.addcmul(products(slope, weight), along, centred / scale / -out.shape[-1], out=out)
