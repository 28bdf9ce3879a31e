"""SAELens's folder format: a cfg.json, and the weights in safetensors."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from vitpe_interp import storage
from vitpe_interp.features.sae.quality import Quality

if TYPE_CHECKING:
    from vitpe_interp.features.sae.topk import SAE

_WEIGHTS = "sae_weights.safetensors"
_RECORD = storage.Record("cfg.json", "weights_checksum")
_FORMAT_OF_SAELENS = "6.0.0"  # without a version, it reads the config as one of its older kind
_THROUGH_SAELENS = "Load it with SAELens, and pass it to vi.Splice."


def write_folder(folder: storage.StrPath, sae: "SAE") -> None:
    """Write `sae`. Files that another program wrote are never replaced."""
    weights = storage.tensor_bytes(sae.weights)
    own = {"site": sae.site, "layer": sae.layer, "tokens": sae.tokens, "name": sae.name}
    cfg = {
        "architecture": "topk",
        "d_in": sae.d_in,
        "d_sae": sae.d_sae,
        "k": sae.k,
        "dtype": "float32",
        "device": "cpu",
        "apply_b_dec_to_input": True,
        "rescale_acts_by_decoder_norm": False,
        "normalize_activations": "none",
        "reshape_activations": "none",
        # SAELens drops these two when it saves, as it should: it may have changed the weights.
        _RECORD.key: storage.checksum(weights),
        "quality": sae.quality and asdict(sae.quality),
        "metadata": {
            "sae_lens_training_version": None,
            **sae.provenance,
            "sae_lens_version": _FORMAT_OF_SAELENS,
            "vitpe_interp": own,
        },
    }
    with _RECORD.reserve(folder, ()) as path:
        if (path / _WEIGHTS).exists() and not (path / _RECORD.name).exists():
            raise storage.foreign_file_error(path / _WEIGHTS)
        storage.write_files(path, {_RECORD.name: storage.versioned_json(cfg), _WEIGHTS: weights})


def read_folder(folder: storage.StrPath, site: str | None, layer: int | None) -> dict[str, Any]:
    """The fields of the `SAE` in `folder`."""
    path = Path(folder).expanduser()
    for name in (_RECORD.name, _WEIGHTS):
        if not (path / name).is_file():
            raise FileNotFoundError(f"{path} holds no autoencoder: it has no {name}.")
    cfg = storage.read_json(path / _RECORD.name)
    _require_plain_top_k(cfg, path)
    tensors = storage.read_tensors(path / _WEIGHTS)
    expected = cfg.get(_RECORD.key)
    if expected and expected != storage.checksum((path / _WEIGHTS).read_bytes()):
        raise ValueError(f"{path / _WEIGHTS} is damaged, or is not the file that cfg.json is for.")
    try:
        provenance = dict(cfg.get("metadata") or {})
        fields = {"site": provenance.get("hook_name"), **provenance.pop("vitpe_interp", {})}
        fields |= {"k": cfg["k"], "weights": _in_our_form(tensors, cfg), "provenance": provenance}
        fields["quality"] = cfg.get("quality") and Quality(**cfg["quality"])
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        fault = f"it has no {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"The autoencoder in {path} is damaged: {fault}.") from error
    if site is not None or layer is not None:
        fields |= {"site": site or fields["site"], "layer": layer}
        if "fitted_to" not in provenance:  # else it is where `fit` ran, which is checked
            provenance.pop("hook_name", None)
    if fields["site"] is None:
        raise ValueError(
            f"{path} does not say where its autoencoder reads. Give that, as in "
            "SAE.load(folder, site='resid_pre', layer=2)."
        )
    return fields


def _require_plain_top_k(cfg: Mapping[str, Any], path: Path) -> None:
    if "d_sae" not in cfg:
        raise ValueError(f"{path / _RECORD.name} is not an autoencoder's config: it has no d_sae.")
    if "activation_fn_kwargs" in cfg:
        raise ValueError(f"{path} is in the format of SAELens before 6.0. {_THROUGH_SAELENS}")
    for setting, ours in {"architecture": "topk", "normalize_activations": "none"}.items():
        if (theirs := cfg.get(setting, "none")) != ours:
            raise ValueError(
                f"The autoencoder in {path} has {setting} {theirs!r}, and vi.SAE has {ours!r}. "
                + _THROUGH_SAELENS
            )


def _in_our_form(tensors: Mapping[str, Tensor], cfg: Mapping[str, Any]) -> dict[str, Tensor]:
    """Weights that give the same codes without SAELens's two options."""
    weights = {name: tensor.to(torch.float32, copy=True) for name, tensor in tensors.items()}
    if (shape := tuple(weights["W_dec"].shape)) != (cfg["d_sae"], cfg["d_in"]):
        raise ValueError(f"W_dec is {shape}, and cfg.json says ({cfg['d_sae']}, {cfg['d_in']})")
    if not cfg.get("apply_b_dec_to_input", True):
        weights["b_enc"] += weights["b_dec"] @ weights["W_enc"]
    if cfg.get("rescale_acts_by_decoder_norm"):
        norms = weights["W_dec"].norm(dim=1)
        weights["W_enc"] *= norms
        weights["b_enc"] *= norms
        weights["W_dec"] /= norms.where(norms > 0, 1)[:, None]
    return weights
