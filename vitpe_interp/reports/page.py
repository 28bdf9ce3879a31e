"""The page of a report on one model: which figures it shows, and how to read them."""

from collections.abc import Iterator, Mapping

import pandas as pd

from vitpe_interp.analysis.result import Result
from vitpe_interp.reports.text import RANKS, VARIANCES, findings, headline_table, peak, rows_of
from vitpe_interp.reports.wording import CONDITIONS, OUTLIERS, image_facts
from vitpe_interp.viz.curves import curves, intervals
from vitpe_interp.viz.embedding import positional_spectrum
from vitpe_interp.viz.labelled import head_grid
from vitpe_interp.viz.page import Section, render_page
from vitpe_interp.viz.probes import probe_map, probe_predictions
from vitpe_interp.viz.qk import qk_bands, qk_shares
from vitpe_interp.viz.similarity import similarity_matrices
from vitpe_interp.viz.tables import metric_label

_N_HEADS_LISTED = 5


def report_page(result: Result, model_name: str | None, left_out: Mapping[str, str]) -> str:
    """report.html for the result of `report`."""
    facts = {"Model": result.about["model"], **image_facts(result.about)}
    title = f"Position in {model_name or 'a Vision Transformer'}"
    return render_page(title, list(_sections(result, left_out)), facts)


def _sections(result: Result, left_out: Mapping[str, str]) -> Iterator[Section]:
    table = result.table
    yield Section(
        "Findings",
        findings(result),
        tables=[headline_table(table)],
        note=" ".join(CONDITIONS[name] for name in result.about["conditions"])
        + f" Layer 0 is the input of the first block. {OUTLIERS} Ranges and bands are 95% "
        "intervals over images, which count as independent unless they are known to belong "
        "together. A change has its own paired interval. table.csv holds every number.",
    )
    yield from omissions(result, left_out)
    if peak(table, "accuracy", "intact") is not None:
        yield Section(
            "Accuracy",
            figures=[intervals(table, metric) for metric in ("accuracy", "fragility")],
            note="Fragility is the share of the intact accuracy that is lost.",
        )
    geometry = ("ssdc", "ssdc_reliability", "mean_cosine", *RANKS)
    yield Section(
        "Geometry across depth",
        figures=[curves(table, metric) for metric in geometry],
        note="SSDC is the rank correlation between two patches' mean cosine and their closeness on "
        "the grid. Its reliability is how well the even and the odd images agree on those cosines. "
        "Effective rank counts the directions that an image's patch tokens span; a few outliers "
        "take it to about 1.",
    )
    yield Section(
        "Similarity between patches",
        figures=[similarity_matrices(result)],
        note="Patches are in raster order, so stripes beside the diagonal are neighbouring rows.",
    )
    yield from _probes(result)
    yield from _variance(result)
    yield from _heads(table)


def omissions(result: Result, left_out: Mapping[str, str]) -> Iterator[Section]:
    """What was not measured, and the files that were not read."""
    if left_out:
        yield Section("Left out", [f"{name}: {reason}" for name, reason in left_out.items()])
    if result.skipped:
        files = pd.DataFrame({"File": result.skipped})
        yield Section("Unreadable files that were skipped", tables=[files])


def _probes(result: Result) -> Iterator[Section]:
    errors = rows_of(result.table, "probe_distance", "permuted")
    if errors.empty:
        return
    # A perfect probe and a blind one both have featureless errors.
    halfway = errors.iloc[int((errors["value"] - errors["chance"] / 2).abs().argmin())]
    lines = [curves(result, name) for name in ("probe_r2", "probe_accuracy", "probe_distance")]
    layer = int(halfway.layer)
    predictions = [probe_predictions(result, "permuted", layer, axis=a) for a in ("row", "column")]
    yield Section(
        "Position probes",
        figures=[*lines, *predictions, probe_map(result, "permuted", layer)],
        note=f"A linear probe reads a token's cell, and is scored on images that it was not fitted "
        f"on ({halfway.n_images:,} of them). Photos leak position (the sky is up), so the permuted "
        "run is the test of position that comes from the model. The last three figures show the "
        "layer whose error is nearest to half of chance, and their band holds 95% of predictions.",
    )


def _variance(result: Result) -> Iterator[Section]:
    if (best := peak(result.table, VARIANCES[0], "permuted")) is None:
        return
    lines = [curves(result, metric) for metric in (*VARIANCES, "pos_rank")]
    yield Section(
        "The positional component",
        figures=[*lines, positional_spectrum(result, "permuted", int(best.layer))],
        note="The positional component is what a slot's token has in common over all images. "
        "Outliers that keep to fixed slots can make up nearly all of it, so the first figure "
        "leaves them out. The others count every token. The spectrum is that of the layer where "
        "the first peaks under permutation.",
    )


def _heads(table: pd.DataFrame) -> Iterator[Section]:
    scores = rows_of(table, "positional_score", "permuted")
    if scores.empty:
        return
    listed = scores.nlargest(_N_HEADS_LISTED, "value")[["layer", "head", "value", "low", "high"]]
    listed = listed.rename(columns={"value": "positional_score"})
    for metric in ("attention_distance", "qk_positional"):
        if not (rows := rows_of(table, metric, "intact")).empty:
            beside = rows[["layer", "head", "value"]].rename(columns={"value": metric})
            listed = listed.merge(beside, "left", ["layer", "head"])
    figures = [
        head_grid(table, "positional_score", "permuted"),
        head_grid(table, "attention_distance", "intact"),
    ]
    note = (
        "The positional score is how much of a head's attention stays on the same slots when "
        "the patches are permuted. The table lists the heads where it is highest."
    )
    if "qk_positional" in listed:
        figures.append(qk_shares(table, "intact"))
        note += (
            " The bars split the variance of a head's scores among patches by what its query and "
            "key hold: the mean of all patches, position (what a slot gives whatever it shows) "
            "and content."
        )
    if not rows_of(table, "qk_band_0_locality", "intact").empty:
        figures.append(qk_bands(table, "intact"))
        note += (
            " The last figure shows which rotary frequencies draw a head to a patch's neighbours."
        )
    yield Section(
        "Attention heads", figures=figures, tables=[listed.rename(columns=metric_label)], note=note
    )
