"""Training a sparse autoencoder beside SAELens, and how its memory grows with the images."""

import io
from contextlib import redirect_stderr
from functools import partial
from itertools import cycle, islice

import torch

import vitpe_interp as vi
from benchmarks import peers
from benchmarks.measuring import by_count
from benchmarks.timing import header, row, seconds
from vitpe_interp.features.sae.trainer import default_lr, train

WIDTH, D_SAE, K = 768, 3840, 64
BATCH_SIZE, STEPS = 2048, 100
SAELENS_LR = 6e-3  # of 1e-3, 3e-3 and 6e-3, the one with the lowest FVU; its default is 3e-4
_LEAN = {"rescale_acts_by_decoder_norm": False, "aux_loss_coefficient": 0}
SAELENS_SETTINGS = {
    "default": {},
    "sparse": {"use_sparse_activations": True},
    "autocast": {"autocast": True},
    "autocast, no rescaling or auxiliary loss": {"autocast": True, **_LEAN},
    "bf16 weights, no rescaling or auxiliary loss": {"dtype": "bfloat16", **_LEAN},
}


def ours(batches, steps):
    weights = train(cycle(batches), D_SAE, K, steps, default_lr(WIDTH, steps), progress=False)
    return vi.SAE(weights, K, "resid_pre", 2)


def saelens(batches, steps, autocast=False, lr=SAELENS_LR, **settings):
    import sae_lens

    device = str(batches[0].device)
    torch.manual_seed(0)
    cfg = sae_lens.TopKTrainingSAEConfig(d_in=WIDTH, d_sae=D_SAE, k=K, device=device, **settings)
    sae = sae_lens.TopKTrainingSAE(cfg)
    sae.b_dec.data.copy_(batches[0].mean(0))  # as ours starts
    recipe = sae_lens.config.SAETrainerConfig(
        steps * BATCH_SIZE,
        BATCH_SIZE,
        lr=lr,
        lr_end=lr / 10,
        lr_decay_steps=steps // 2,
        device=device,
        autocast=autocast,
        logger=sae_lens.LoggingConfig(log_to_wandb=False),
    )
    with redirect_stderr(io.StringIO()):  # its progress bar
        sae_lens.SAETrainer(recipe, sae, cycle(batches)).fit()
    return vi.Splice(sae, "resid_pre", 2)


@torch.no_grad()
def fvu(sae, tokens):
    error = sae.decode(sae.encode(tokens)) - tokens
    return float(error.square().sum() / (tokens - tokens.mean(0)).square().sum())


def trial(trainer, batches, held_out):
    """Tokens a second with the setting up included, and the held-out FVU."""
    trainer(batches, 2)  # imports, and oneDNN's first calls
    fitted = []
    taken = seconds(lambda: fitted.append(trainer(batches, STEPS)))
    return STEPS * BATCH_SIZE / taken, fvu(fitted[0], held_out)


def autoencoders(images, device):
    """TopK, 768 to 3,840 with k 64, for 100 steps on the same batches of ViT-B's block 2."""
    model = vi.HookedViT.from_pretrained(peers.VIT_B, device=device)
    fitting, held_out = images.split(0.1)
    tokens = partial(vi.TokenBuffer, model, site="resid_pre", layer=2, batch_size=BATCH_SIZE)
    batches = list(islice(tokens(fitting), 32))
    held_out = torch.cat(list(islice(tokens(held_out), 4)))
    header("Trainer", "Tokens/s", "Held-out FVU", "Ours is faster by")
    speed, error = trial(ours, batches, held_out)
    row("`vi.SAE.fit`", f"{speed:,.0f}", f"{error:.3f}", "")
    for title, settings in SAELENS_SETTINGS.items():
        theirs, error = trial(partial(saelens, **settings), batches, held_out)
        row(f"SAELens, {title}", f"{theirs:,.0f}", f"{error:.3f}", f"{speed / theirs:.2f}×")


def _one_pass(model, images):
    steps = len(images) * model.cfg.layout.n_patches // 1024
    vi.SAE.fit(model, images, "resid_pre", 2, steps=steps, reuse=1, progress=False)


def sae_growth(images, device):
    """`SAE.fit` for one pass over the images at ViT-Tiny's block 2, a process a count."""
    by_count(_one_pass, peers.VIT_TINY, images, device)
