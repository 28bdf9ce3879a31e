"""The page of `vitpe-interp debias`: the verdict and the pictures, then the numbers and the use."""

from dataclasses import replace

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional as F

from vitpe_interp.analysis.result import Result
from vitpe_interp.data.images import Images
from vitpe_interp.hooks.intervention import Interventions
from vitpe_interp.interventions.debias import BLACK_RANK, Debias
from vitpe_interp.interventions.fitted import Eraser
from vitpe_interp.interventions.saving import AFFINE_FILE
from vitpe_interp.model.network import Pixels
from vitpe_interp.reports.debias_text import cautions, summary_table, verdict
from vitpe_interp.reports.page import omissions
from vitpe_interp.reports.wording import image_facts
from vitpe_interp.vit import HookedViT
from vitpe_interp.viz.features import patch_matches, pca_rgb
from vitpe_interp.viz.page import Section, render_page

_N_PICTURES = 6

THREE_LINES = f"""\
from safetensors.torch import load_file
fix = load_file("fix/{AFFINE_FILE}")
features = features @ fix["weight"].T + fix["bias"]"""


def debias_page(model: HookedViT, held_out: Images, fix: Debias, result: Result) -> str:
    """report.html, for the audit of `fix` on `held_out`."""
    about = result.about
    facts = {"Model": about["model"], **image_facts(about)}
    facts["Images"] = (
        f"Fitted on {about['n_fitting_images']:,} and tested on {about['n_images']:,} others, from "
        f"{about['images']}"
    )
    sections = [
        _numbers(result, fix),
        _use(model, fix),
        *omissions(result, about["left_out"]),
    ]
    title = f"Positional bias in {about['provenance'].get('source', 'a Vision Transformer')}"
    return render_page(title, sections, facts, lead=_pictures(model, held_out, fix, result))


def _pictures(model: HookedViT, held_out: Images, fix: Debias, result: Result) -> Section:
    shown = np.random.default_rng(result.about["seed"]).permutation(len(held_out))[:_N_PICTURES]
    several = model.preprocess(held_out[shown], result.about["size"])
    typical = several[_flip_gains(model, several, fix).argsort()[len(several) // 2]]
    both: dict[str, Interventions] = {"Raw": [], "Fixed": fix}
    removed = {"What is removed": _complement(fix)} if fix.rank else {}
    return Section(
        verdict(result, fix),
        cautions(result),
        figures=[patch_matches(model, typical, both), pca_rgb(model, several, both | removed)],
        note="First, each patch of a photo looks for its nearest patch in the mirror image. Then "
        "come some tested photos, taken at random, with the three main components of each one's "
        "features as red, green and blue. Position shows as a pattern that ignores the content, "
        "such as a smooth wash. The mirrored photo is the one of these that the fix changes by "
        "the median amount.",
    )


@torch.no_grad()
def _flip_gains(model: HookedViT, x: Pixels, fix: Debias) -> Float[Tensor, " batch"]:
    """What the fix adds to each photo's share of patches that find their mirrored content."""

    def share(pair: Float[Tensor, "2 batch patch width"]) -> Float[Tensor, " batch"]:
        plain, mirrored = F.normalize(pair, dim=-1)
        nearest: Tensor = (plain @ mirrored.mT).argmax(-1)
        return (nearest == torch.arange(nearest.shape[1], device=nearest.device)).float().mean(1)

    views = [model.patch_features(x), model.patch_features(x.flip(-1)).flip(2)]
    raw = torch.stack(views).flatten(2, 3).float()
    return share(F.linear(raw, fix.weight, fix.bias)) - share(raw)


def _complement(fix: Debias) -> Debias:
    """The edit that keeps only what `fix` removes."""
    ((name, eraser),) = fix.fitted.items()
    identity = torch.eye(fix.width).to(fix.weight)
    return replace(fix, fitted={name: Eraser(eraser.mean, fix.weight, identity)}, rank=fix.width)


def _numbers(result: Result, fix: Debias) -> Section:
    return Section(
        "The tests",
        [
            "A feature is the vector that the model gives a patch, and a match is the patch whose "
            "feature is nearest by cosine. Shift matches two crops of a photo, a quarter of the "
            "side apart, and flip matches a photo with its mirror image: higher is better. Same "
            "place matches two unrelated photos, each rolled by a random offset so that they share "
            "no layout, and counts the matches that land within one cell of where they started. "
            "The probe is a linear map that reads a patch's row and column from its feature. With "
            "no bias, both of those are 0.",
            "The last rows say what is left of the raw features: their variance, and the share of "
            "each photo's five nearest photos, by mean feature, that stay the same.",
        ],
        tables=[summary_table(result)],
        note=f"Fixed removes the {fix.rank} directions that were found on the other photos. Black "
        f"image removes the top {BLACK_RANK} directions of a black image's features, as INSID3 "
        f"does (arXiv 2603.28480). Random removes {fix.rank} random directions, as a control. "
        "Ranges are paired 95% intervals over photos. table.csv holds every number, with its own "
        "interval.",
    )


def _use(model: HookedViT, fix: Debias) -> Section:
    where = "the final norm" if fix.site == "ln_final_out" else "the last block, with no norm"
    which = f"tokens from index {model.cfg.n_prefix} on" if model.cfg.n_prefix else "tokens"
    return Section(
        "How the fix is applied",
        [
            "The fix is one affine map, which holds at any image size. In transformers, timm or "
            f"any other code, the features that it takes are this model's {which}, after {where}."
        ],
        code=THREE_LINES,
        note="With vitpe_interp, it is "
        'model.patch_features(x, interventions=vi.Intervention.load("fix")).',
    )
