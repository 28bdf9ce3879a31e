"""A ViT written out as a graph of parts, with no hook and no shortcut, as an oracle for edges."""

import torch
from torch.nn import functional as F


def run_graph(model, x, table, carried):
    """The logits of a model with a learned table, and what each sender wrote.

    Args:
        table: The position table of this run.
        carried: `carried(sender, receiver, value)` is what that edge carries.
    """

    def norm(ln, stream):
        return F.layer_norm(stream, ln.weight.shape, ln.weight, ln.bias, ln.eps)

    def read(receiver):
        return biases + sum(carried(sender, receiver, value) for sender, value in wrote.items())

    size, cfg = model.cfg.patch_size, model.cfg
    patches = F.linear(F.unfold(x, size, stride=size).mT, *model.patch_embed.parameters())
    content = torch.cat([model.prefix_tokens.expand(len(x), -1, -1), patches], 1)
    wrote, biases = {"embed": content, "pos_embed": table.expand_as(content)}, 0
    for layer, block in enumerate(model.blocks):
        weight = block.attn.qkv.weight.view(3, cfg.n_heads, cfg.d_head, -1)
        bias, heads = block.attn.qkv.bias.view(3, cfg.n_heads, -1), {}
        for head in range(cfg.n_heads):
            name = f"L{layer}H{head}"
            q, k, v = (
                F.linear(norm(block.ln1, read(f"{name}.{letter}")), weight[i, head], bias[i, head])
                for i, letter in enumerate("qkv")
            )
            z = (q @ k.mT / cfg.d_head**0.5).softmax(-1) @ v
            heads[name] = z @ block.attn.out.weight.chunk(cfg.n_heads, 1)[head].T
        wrote, biases = wrote | heads, biases + block.attn.out.bias
        hidden = F.linear(norm(block.ln2, read(f"{layer}_mlp_in")), *block.mlp.up.parameters())
        wrote[f"{layer}_mlp_out"] = F.linear(F.gelu(hidden), *block.mlp.down.parameters())
    return F.linear(norm(model.ln_final, read("readout"))[:, 0], *model.head.parameters()), wrote


def with_edges_cut(model, x, is_cut):
    """The logits when the edges for which `is_cut` carry what they do without the table."""
    _, target = run_graph(model, x, 0 * model.W_pos, lambda sender, receiver, value: value)

    def carried(sender, receiver, value):
        return target[sender] if is_cut(sender, receiver) else value

    return run_graph(model, x, model.W_pos, carried)[0]
