"""Copy seed 0 of finished studies' runs into the package, in half precision.

    python scripts/ship_models.py STUDIES DATA "what the data is"

The accuracy in each config is that of the rounded weights, on DATA's test split.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import vitpe_interp as vi

SHIPPED = Path(vi.__file__).parent / "checkpoints" / "shipped"
FOLDERS = {name: name for name in ("none", "learned", "sincos", "rope", "relative", "alibi")}
FOLDERS["rpt"] = "learned-permutetokens"


def trained_model(studies, prefix):
    """The run with the default table scale: the geometry study also trains others."""
    folders = [record.parent for record in studies.glob(f"runs/{prefix}-seed0-*/run.json")]
    models = map(vi.HookedViT.from_pretrained, folders)
    (model,) = (m for m in models if m.cfg.table_init_std == vi.HookedViTConfig.table_init_std)
    return model


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("studies", type=Path)
    parser.add_argument("data")
    parser.add_argument("description")
    parser.add_argument("--only", nargs="+", choices=FOLDERS, default=list(FOLDERS))
    args = parser.parse_args()
    test_images = vi.load_images(args.data, split="test")
    for name in args.only:
        model = trained_model(args.studies, FOLDERS[name]).half().float()
        accuracy = vi.measure(model, test_images, vi.Accuracy()).table.value.item()
        provenance = {
            key: model.cfg.provenance[key] for key in ("recipe", "interventions", "hardware")
        }
        provenance |= {
            "data": f"the training split of {args.description}",
            "eval_data": f"the {len(test_images):,} images of its test split",
            "accuracy": accuracy,
        }
        model.cfg = replace(model.cfg, provenance=provenance)
        model.half().save_pretrained(SHIPPED / f"cifar10-{name}")
        print(f"cifar10-{name}: {accuracy:.2%}")


if __name__ == "__main__":
    main()
