"""Training a `HookedViT`: the recipe, the loop, the optimiser and the augmentation."""
