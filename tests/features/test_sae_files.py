"""Folders pass between us and SAELens, and its autoencoders and its trainer work with ours."""

import json
from functools import partial

import pytest
import safetensors.torch
import torch

import vitpe_interp as vi
from tests.features.autoencoders import random_sae
from tests.helpers import noise_images, pixels, small_model

MODEL, X = small_model(), pixels()
TOKENS = torch.randn(50, 32, generator=torch.Generator().manual_seed(0))
assert_close = partial(torch.testing.assert_close, rtol=1e-4, atol=1e-4)


@pytest.fixture(scope="module")
def sae_lens():
    return pytest.importorskip("sae_lens")


@pytest.fixture
def theirs(sae_lens):
    def make(kind="TopKSAE", hook_name="blocks.1.hook_resid_pre", **settings):
        metadata = sae_lens.saes.sae.SAEMetadata(hook_name=hook_name)
        cfg = getattr(sae_lens, f"{kind}Config")(d_in=32, d_sae=96, metadata=metadata, **settings)
        sae, generator = getattr(sae_lens, kind)(cfg), torch.Generator().manual_seed(0)
        for weight in sae.parameters():
            weight.data = 0.2 * torch.randn(weight.shape, generator=generator)
        return sae.eval()

    return make


def test_saelens_reads_ours_and_we_read_what_it_then_saves(sae_lens, tmp_path):
    ours = vi.SAE.fit(MODEL, noise_images(), "z", 1, k=6, steps=20, batch_size=64, tokens="all")
    ours.save(tmp_path / "ours")
    assert vi.SAE.load(tmp_path / "ours").quality == ours.quality
    read = sae_lens.SAE.load_from_disk(tmp_path / "ours")
    assert read.cfg.metadata.hook_name == "blocks.1.attn.hook_z"
    assert_close(read.encode(TOKENS), ours.encode(TOKENS))
    assert_close(read(TOKENS), ours.decode(ours.encode(TOKENS)))
    read.save_model(tmp_path / "theirs")
    back = vi.SAE.load(tmp_path / "theirs")
    assert (back.site, back.layer, back.tokens, back.quality) == ("z", 1, "all", None)
    assert torch.equal(back.encode(TOKENS), ours.encode(TOKENS))


@pytest.mark.parametrize("centred", [True, False])
@pytest.mark.parametrize("rescaled", [True, False])
def test_we_read_its_folders(theirs, sae_lens, centred, rescaled, tmp_path):
    sae = theirs(k=6, apply_b_dec_to_input=centred, rescale_acts_by_decoder_norm=rescaled)
    sae.save_model(tmp_path / "theirs")
    ours = vi.SAE.load(tmp_path / "theirs")
    assert_close(ours.encode(TOKENS), sae.encode(TOKENS))
    assert_close(ours.decode(ours.encode(TOKENS)), sae(TOKENS))
    assert_close(vi.Splice(sae, "resid_pre", 1).W_dec, ours.W_dec)
    cache = MODEL.run_with_cache(X, interventions=ours)[1]
    assert_close(cache["sae_acts", 1], sae.encode(cache["resid_pre", 1][:, 1:]))
    ours.save(tmp_path / "ours")
    assert_close(sae_lens.SAE.load_from_disk(tmp_path / "ours")(TOKENS), sae(TOKENS))


def test_a_folder_that_names_no_site_of_ours(theirs, tmp_path):
    theirs(k=6, hook_name=None).save_model(tmp_path)
    with pytest.raises(ValueError, match="does not say where"):
        vi.SAE.load(tmp_path)
    sae = vi.SAE.load(tmp_path, site="mlp_out", layer=2)
    cache = MODEL.run_with_cache(X, interventions=sae)[1]
    assert_close(cache["sae_acts", 2], sae.encode(cache["mlp_out", 2][:, 1:]))


@pytest.mark.parametrize(
    ("kind", "site", "settings"),
    [
        ("StandardSAE", "resid_pre", {}),
        ("GatedSAE", "resid_pre", {}),
        ("JumpReLUSAE", "resid_pre", {}),
        ("MatchingPursuitSAE", "resid_pre", {"max_iterations": 4}),
        ("TopKSAE", "resid_pre", {"k": 6, "normalize_activations": "layer_norm"}),
        ("StandardSAE", "resid_pre", {"normalize_activations": "constant_norm_rescale"}),
        ("StandardSAE", "z", {"reshape_activations": "hook_z", "hook_name": "attn.hook_z"}),
    ],
)
def test_its_other_architectures_are_spliced(theirs, kind, site, settings, tmp_path):
    sae = theirs(kind, **settings)
    splice, kept = vi.Splice(sae, site, 1, tokens="all"), torch.arange(96) >= 48

    def ablate(x, hook):
        return x - sae(x) + sae.decode(sae.encode(x) * kept)

    assert torch.equal(MODEL.run_with_cache(X, interventions=splice)[0], MODEL.run_with_cache(X)[0])
    ablated = MODEL(X, interventions=splice + vi.Ablate("sae_acts", units=range(48)))
    assert_close(ablated, MODEL.run_with_hooks(X, [((site, 1), ablate)]))
    swapped = MODEL.run_with_hooks(X, [((site, 1), lambda x, hook: sae(x))])
    assert_close(MODEL(X, interventions=splice.without_error()), swapped)
    assert_close(splice.W_dec, sae.W_dec, rtol=0.03, atol=1e-4)
    sae.save_model(tmp_path)
    with pytest.raises(ValueError, match=r"pass it to vi\.Splice"):
        vi.SAE.load(tmp_path)


def test_a_transcoder_is_refused(theirs):
    with pytest.raises(ValueError, match="transcoder"):
        vi.Splice(theirs("Transcoder", d_out=32), "resid_pre", 1)


def test_the_buffer_feeds_its_trainer(sae_lens):
    images = noise_images(100)
    sae = sae_lens.TopKTrainingSAE(sae_lens.TopKTrainingSAEConfig(d_in=32, d_sae=64, k=8))
    cfg = sae_lens.config.SAETrainerConfig(128 * 60, 128, lr=1e-2, lr_end=1e-3)
    assert not cfg.logger.log_to_wandb
    before = vi.Splice(sae, "resid_pre", 1).evaluate(MODEL, images).fvu
    sae_lens.SAETrainer(cfg, sae, vi.TokenBuffer(MODEL, images, layer=1, batch_size=128)).fit()
    assert vi.Splice(sae, "resid_pre", 1).evaluate(MODEL, images).fvu < min(0.5, before / 2)


def edit_cfg(folder, **changes):
    """Change cfg.json. None removes a key."""
    cfg = json.loads((folder / "cfg.json").read_text()) | changes
    (folder / "cfg.json").write_text(json.dumps({k: v for k, v in cfg.items() if v is not None}))


def edit_bytes(file, edit):
    file.write_bytes(edit(file.read_bytes()))


def edit_weights(folder, **changes):
    """Change them in a folder that has no checksum, as SAELens's have none."""
    weights = safetensors.torch.load((folder / WEIGHTS).read_bytes()) | changes
    safetensors.torch.save_file(
        {k: v for k, v in weights.items() if v is not None}, folder / WEIGHTS
    )
    edit_cfg(folder, weights_checksum=None)


WEIGHTS = "sae_weights.safetensors"
DAMAGE = {
    "it has no cfg.json": lambda f: (f / "cfg.json").unlink(),
    "it has no sae_weights": lambda f: (f / WEIGHTS).unlink(),
    "is not JSON": lambda f: edit_bytes(f / "cfg.json", lambda b: b[:40]),
    "is truncated": lambda f: edit_bytes(f / WEIGHTS, lambda b: b[:-9]),
    "not the file that cfg.json is for": lambda f: edit_bytes(f / WEIGHTS, lambda b: b[:-1] + b"0"),
    "it has no d_sae": lambda f: edit_cfg(f, d_sae=None),
    "damaged: it has no 'k'": lambda f: edit_cfg(f, k=None),
    "k must be a whole number": lambda f: edit_cfg(f, k="many"),
    r"W_dec is \(96, 32\), and cfg.json says \(96, 64\)": lambda f: edit_cfg(f, d_in=64),
    "Upgrade vitpe_interp": lambda f: edit_cfg(f, format_version=2),
    "before 6.0": lambda f: edit_cfg(f, activation_fn_kwargs={"k": 6}),
    "The weights are W_enc": lambda f: edit_weights(f, b_enc=None),
    "not all finite": lambda f: edit_weights(f, b_dec=torch.full([32], torch.nan)),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_folder_is_refused_by_name(message, tmp_path):
    random_sae().save(tmp_path)
    DAMAGE[message](tmp_path)
    with pytest.raises((ValueError, FileNotFoundError), match=message) as refusal:
        vi.SAE.load(tmp_path)
    assert str(tmp_path) in str(refusal.value)


@pytest.mark.parametrize("name", ["cfg.json", WEIGHTS])
def test_a_save_replaces_only_our_own(name, tmp_path):
    random_sae().save(tmp_path / "ours")
    random_sae(seed=1).save(tmp_path / "ours")
    assert torch.equal(vi.SAE.load(tmp_path / "ours").W_enc, random_sae(seed=1).W_enc)
    (tmp_path / name).write_text('{"d_sae": 1}')
    with pytest.raises(FileExistsError, match="in the way"):
        random_sae().save(tmp_path)
    assert (tmp_path / name).read_text() == '{"d_sae": 1}'
