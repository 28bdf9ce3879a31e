"""Draw docs/images/shifts.jpg from scikit-image's photos, which are public domain or CC0."""

from pathlib import Path

import matplotlib.pyplot as plt
import skimage.data

import vitpe_interp as vi
from vitpe_interp.data.preprocess import denormalize


def main():
    model = vi.HookedViT(vi.HookedViTConfig(image_size=224, patch_size=32, n_layers=1))

    def seen(image, shift=None):
        _, cache = model.run_with_cache(
            model.preprocess([image]), "hook_input", interventions=shift
        )
        return denormalize(cache["hook_input"][0], model.cfg.transform).clamp(0, 1).permute(1, 2, 0)

    photo = skimage.data.astronaut()
    shifts = (vi.JPEG(5), vi.GaussianBlur(2.5), vi.GaussianNoise(0.1), vi.Resize(64))
    panels = [("input", seen(photo))] + [(repr(shift), seen(photo, shift)) for shift in shifts]
    for content, style in (
        (photo, skimage.data.grass()),
        (skimage.data.chelsea(), skimage.data.coffee()),
    ):
        panels.append(("style", seen(style)))
        for alpha in (0, 0.1, 0.5, 1):
            panels.append((f"Stylize(alpha={alpha})", seen(content, vi.Stylize(alpha, [style]))))

    figure, axes = plt.subplots(3, 5, figsize=(11.5, 7.6), layout="constrained")
    for axis, (title, pixels) in zip(axes.flat, panels, strict=True):
        axis.imshow(pixels)
        axis.set_title(title)
        axis.set_axis_off()
    figure.savefig(Path(__file__).parents[1] / "docs/images/shifts.jpg", pil_kwargs={"quality": 88})


if __name__ == "__main__":
    main()
