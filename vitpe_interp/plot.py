"""Every figure, as `vi.plot.<name>`.

Each takes `ax=`. One that fills a single axes returns it; one of several panels returns the figure.
"""

from vitpe_interp.viz.attention import attention_map
from vitpe_interp.viz.curves import curves, intervals
from vitpe_interp.viz.embedding import positional_spectrum, table_components, table_similarity
from vitpe_interp.viz.features import patch_matches, pca_rgb
from vitpe_interp.viz.labelled import head_grid, labelled_heatmap
from vitpe_interp.viz.offsets import attention_by_offset, bias_kernels, rotary_kernels
from vitpe_interp.viz.probes import probe_map, probe_predictions
from vitpe_interp.viz.qk import qk_bands, qk_shares
from vitpe_interp.viz.similarity import patch_similarity, similarity_matrices

__all__ = [
    "attention_by_offset",
    "attention_map",
    "bias_kernels",
    "curves",
    "head_grid",
    "intervals",
    "labelled_heatmap",
    "patch_matches",
    "patch_similarity",
    "pca_rgb",
    "positional_spectrum",
    "probe_map",
    "probe_predictions",
    "qk_bands",
    "qk_shares",
    "rotary_kernels",
    "similarity_matrices",
    "table_components",
    "table_similarity",
]
