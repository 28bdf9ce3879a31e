"""A model with hand-set weights, in which each head of layer 1 has one known job."""

import torch

import vitpe_interp as vi

ROWS, COLUMNS = 3, 4
N = ROWS * COLUMNS
UNIFORM, CLASS_READER, POSITIONAL, CONTENT = range(4)
D_HEAD = 16
# Channels of the stream. Each feature has a negative twin in the upper half, so means are zero.
CELL, IS_CLASS, COLOUR, MOVED, ANSWER = 0, 12, 13, 16, 17


def _signed(channel):
    direction = torch.zeros(64)
    direction[channel], direction[channel + 32] = 1, -1
    return direction


@torch.no_grad()
def planted_model():
    """Logit 0 is high when each patch is as red as the one before it in raster order.

    The positional head copies the previous patch's red, and layer 1's MLP compares it with the
    patch's own. Layers 0 and 2 do nothing.
    """
    sizes = {"d_model": 64, "n_layers": 3, "n_heads": 4, "d_mlp": 2, "n_classes": 2}
    cfg = vi.HookedViTConfig(
        image_size=(4 * ROWS, 4 * COLUMNS), pooling="mean", activation="relu", **sizes
    )
    model = vi.HookedViT(cfg).eval()
    for name, parameter in model.named_parameters():
        parameter.fill_(parameter.ndim == 1 and name.endswith("weight"))
    for cell in range(N):
        model.W_pos[1 + cell] = 2 * _signed(CELL + cell)
    model.prefix_tokens[0] = _signed(IS_CLASS)
    for channel in range(3):
        model.patch_embed.weight[:, 16 * channel] = _signed(COLOUR + channel)

    attn, mlp = model.blocks[1].attn, model.blocks[1].mlp
    q, k, v = attn.qkv.weight.view(3, 4, D_HEAD, 64)
    for cell in range(N):
        q[POSITIONAL, cell] = 2 * _signed(CELL + (cell + 1) % N)
        k[POSITIONAL, cell] = 2 * _signed(CELL + cell)
    # A little position in the class reader, so that what it spills on patches is positional.
    q[CLASS_READER], k[CLASS_READER] = q[POSITIONAL] / 8, k[POSITIONAL] / 8
    attn.qkv.bias.view(3, 4, D_HEAD)[0, CLASS_READER, N] = 6
    k[CLASS_READER, N] = _signed(IS_CLASS)
    for channel in range(3):
        q[CONTENT, channel] = k[CONTENT, channel] = _signed(COLOUR + channel)
    v[:, 0] = _signed(COLOUR) / 2
    for head, target in enumerate((20, 21, MOVED, 22)):
        attn.W_O[head, 0] = _signed(target) * (0.25 if head == POSITIONAL else 0.01)
    mlp.up.weight[0] = _signed(MOVED) - _signed(COLOUR)
    mlp.up.weight[1] = -mlp.up.weight[0]
    mlp.down.weight[:] = 0.02 * _signed(ANSWER)[:, None]
    model.head.weight[0] = -10 * _signed(ANSWER)
    return model
