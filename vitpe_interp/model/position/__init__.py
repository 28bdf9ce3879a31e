"""Ways of telling a Vision Transformer where each patch is: one file a scheme."""

from vitpe_interp.model.position import (  # noqa: F401  (defining a scheme registers its name)
    alibi,
    conv,
    factorized,
    learned,
    manifold,
    relative,
    relative_bias,
    rope,
    semantic,
    sincos,
)
