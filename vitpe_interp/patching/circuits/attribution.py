"""Every edge's effect to first order: the change in what is sent · the receiver's gradient."""

from collections.abc import Iterator
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from vitpe_interp.errors import NotApplicableError
from vitpe_interp.interventions.writes import Activations
from vitpe_interp.matmul import linear, products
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
        layer = wiring.model.points[inlet.point].layer()
        block, norm = wiring.model.blocks[layer], f"blocks.{layer}.ln1."
        on_the_way = {inlet.point, gradient_point(inlet)}
        if found := sorted(n for n in edited if n in on_the_way or n.startswith(norm)):
            raise NotApplicableError(
                f"{found[0]} is edited or hooked in the source run, between the stream and a part "
                "that reads it. A circuit needs that way clear. Make the edit in the target."
            )
        if not (is_plain(block.ln1) and type(block.attn.qkv) in (Linear, nn.Linear)):
            raise NotApplicableError(
                f"A circuit needs the package's own ln1 and a linear attn.qkv, with no PyTorch "
                f"hook on ln1, and block {layer} has others. PatchPath and sweeps take any."
            )


def first_order(
    wiring: Wiring, source: Activations, target: Activations, at: Activations, grads: Activations
) -> Float[Tensor, " edge"]:
    """Each edge's effect, summed over a batch, by the gradients `grads` of the run `at`."""
    stream = widened(at[wiring.inlets[0].reads])
    effects = stream.new_zeros(wiring.n_edges)
    sent = stream.new_empty(wiring.n_senders, *stream.shape[1:])
    for image in range(len(stream)):  # one at a time, since `sent` holds a stream for each sender
        one, other, here, slopes = (
            {name: x[image : image + 1] for name, x in run.items()}
            for run in (source, target, at, grads)
        )
        for outlet, span in wiring.spans():
            sent[span] = wiring.difference(outlet, one, other)[:, 0]
        for inlets, slope in _slopes(wiring, here, slopes):
            inlet = inlets[0]
            if inlet.is_signal:
                product = slope * (one[inlet.point] - other[inlet.point])
                axis = wiring.model.own_points[inlet.point].axes.index("head")
                found = product.movedim(axis, 0).flatten(1).sum(1)
            else:
                found = linear(sent[: len(inlet.senders)].flatten(1), slope.flatten(1)).T
            effects[inlet.edges.start : inlets[-1].edges.stop] += found.flatten()
    return effects


def _slopes(
    wiring: Wiring, at: Activations, grads: Activations
) -> Iterator[tuple[list[Inlet], Tensor]]:
    """The gradient at each receiver. A block's q, k and v hear the same senders, so go together."""
    for index, inlet in enumerate(wiring.inlets):
        if kind_of(inlet.point) == "q_input":
            together = wiring.inlets[index : index + 3]
            block = wiring.model.blocks[wiring.model.own_points[inlet.point].layer()]
            slope = torch.cat([widened(grads[gradient_point(each)][0]) for each in together], 1)
            yield together, _at_head_inputs(block, widened(at[inlet.reads][0]), slope)
        elif not inlet.point.endswith("_input"):
            yield [inlet], widened(grads[inlet.point])


def _at_head_inputs(
    block: Any, stream: Float[Tensor, "token d_model"], slope: Float[Tensor, "token input d_head"]
) -> Float[Tensor, "input token d_model"]:
    """The chain rule from each head's q, k and v back through its weights and the norm."""
    norm, (_, n_inputs, d_head) = block.ln1, slope.shape
    weight = norm.centre(widened(block.attn.qkv.weight) * norm.weight)
    weight = weight[: n_inputs * d_head].unflatten(0, (n_inputs, d_head))
    centred = norm.centre(stream)
    scale = norm.scale(centred)
    unit, slope = centred / scale, slope / scale[..., None]
    pulled = products(slope.transpose(0, 1), weight.mT)
    # A change along the stream itself is divided out again by the scale.
    along = torch.linalg.vecdot(pulled, unit)[..., None] / stream.shape[-1]
    return torch.addcmul(pulled, along, unit, value=-1, out=pulled.new_empty(pulled.shape))
