"""Small models with neurons whose dependence on position is known."""

import torch

from tests.helpers import small_model

GRID = (8, 10)
SIZE = (32, 40)
_Y, _X = torch.meshgrid(torch.arange(8), torch.arange(10), indexing="ij")
# By neuron of layer 0: where it fires, and its kind, row and column.
PLANTED = {
    3: (_Y == 2, "row", 2, None),
    4: (_Y == 7, "row", 7, None),
    9: (_X == 6, "column", None, 6),
    11: ((_Y == 5) & (_X == 1), "cell", 5, 1),
    17: ((_Y % 7 == 0) | (_X % 9 == 0), "border", None, None),
    20: (_X % 3 == 0, "periodic", None, None),
    21: ((_Y + _X) % 2 == 0, "periodic", None, None),
    30: (_Y == _X, "other", None, None),
}


def with_planted_neurons():
    """Each planted neuron reads a channel of its own, where the position table holds its pattern.

    No other neuron reads those channels, and the patterns' mirror images in further channels keep
    the norm's mean and scale the same in every cell. So the others know nothing of position.
    """
    model = small_model(image_size=SIZE, d_model=48, n_layers=2)
    block, n = model.blocks[0], 2 * len(PLANTED)
    with torch.no_grad():
        (table,) = model.position.parameters()
        table.zero_()
        for weights in (model.patch_embed.weight, model.patch_embed.bias):
            weights[:n] = 0
        for weights in (*block.attn.parameters(), block.mlp.up.weight[:, :n], block.ln2.bias):
            weights.zero_()
        block.ln2.weight.fill_(1)
        for index, (unit, (pattern, *_)) in enumerate(PLANTED.items()):
            signs = 2.0 * pattern.flatten() - 1
            table.view(-1, 48)[-80:, 2 * index : 2 * index + 2] = torch.stack([signs, -signs], 1)
            block.mlp.up.weight[unit] *= 0.3
            block.mlp.up.weight[unit, 2 * index] = 1.5
    return model


def with_artifacts(follow="slot", units=(7,), **settings):
    """Neurons of layer 1 that write a huge vector, in two cells or on any patch that is white."""
    model = small_model(image_size=SIZE, **settings)
    with torch.no_grad():
        (table,) = model.position.parameters()
        for block in model.blocks:
            for weights in (*block.attn.parameters(), *block.mlp.down.parameters()):
                weights *= 0.1
        for weights in (table.view(-1, 32).T, model.patch_embed.weight, model.patch_embed.bias):
            weights[0] = 0
        model.patch_embed.weight *= 0.5
        if follow == "slot":
            table.view(-1, 32)[[-80, -33], 0] = 4.0  # the cells (0, 0) and (4, 7)
        else:
            model.patch_embed.weight[0] = 4 / 48
            model.patch_embed.weight[1:] -= model.patch_embed.weight[1:].mean(1, keepdim=True)
        block = model.blocks[1]
        block.ln2.weight[0], block.ln2.bias[0] = 1, 0
        for unit in units:
            block.mlp.up.weight[unit], block.mlp.up.bias[unit] = 0, -25
            block.mlp.up.weight[unit, 0] = 10
            block.mlp.down.weight[:, unit] = 0
            block.mlp.down.weight[5, unit] = 20
    return model
