"""What an MLP's neurons write to the residual stream."""

from jaxtyping import Float
from torch import Tensor

from vitpe_interp.model.block import Block
from vitpe_interp.model.folding import reading
from vitpe_interp.precision import widened


def neuron_directions(block: Block) -> Float[Tensor, "neuron d_model"]:
    """What each neuron adds to the stream for an activation of 1, at an `inner_gain` of 1."""
    directions, norm = widened(block.mlp.W_out.detach()), block.mlp.ln
    if norm is not None:
        directions = reading(norm, directions.T).T.detach()
    return directions if block.mlp_gain is None else directions * block.mlp_gain.detach()


def inner_gain(block: Block, post: Float[Tensor, "*token neuron"]) -> Float[Tensor, "*token"]:
    """The factor by which the norm inside some MLPs scales each token's neurons, or else 1."""
    norm = block.mlp.ln
    if norm is None:
        return post.new_ones(post.shape[:-1])
    return 1 / norm.scale(norm.centre(post))[..., 0]
