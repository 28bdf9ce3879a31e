"""What `find_circuit` returns."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, final

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from vitpe_interp.config import Size
from vitpe_interp.errors import NotApplicableError
from vitpe_interp.hooks.intervention import Composed, Intervention
from vitpe_interp.interventions.activations import Patch
from vitpe_interp.interventions.paths import PatchPath
from vitpe_interp.patching.circuits.experiment import Experiment
from vitpe_interp.patching.circuits.faithfulness import Faithfulness, trace_curve
from vitpe_interp.patching.circuits.wiring import node_of
from vitpe_interp.patching.runs import Runs
from vitpe_interp.patching.scores import Score
from vitpe_interp.vit import HookedViT


@dataclass(frozen=True)
class Question:
    """All that defines a circuit, but for the images."""

    model: HookedViT
    source: tuple[Intervention, ...]
    target: tuple[Intervention, ...]
    score: Score
    size: Size | None
    batch_size: int | None

    def on(self, images: Any, source_images: Any, progress: bool) -> Experiment:
        both = (self.source, self.target)
        runs = Runs(self.model, images, *both, source_images, self.score, self.size)
        return Experiment(runs, self.batch_size, progress)


@final
class Circuit:
    """A set of edges that carries the difference between two runs. `find_circuit` makes it.

    Attributes:
        edges: A row for each edge, strongest first. `sender` and `receiver` are labels such as
            `L1H0` and `L2H1.k`, and `layer` is the receiver's. `effect` is the share of the gap
            between the two scores that is lost when this edge alone is cut, with its 95% interval
            over images in `effect_low` and `effect_high`; it is missing where it was not
            confirmed. `attribution` estimates the edge's share from gradients.
        all_edges: The same for every edge that can reach the score.
        reached: Its faithfulness on the images that it was found on.
        score_name: What was scored.
        source_score: The score of the source run.
        target_score: The score of the target run.
        n_images: How many images it was found on.
    """

    def __init__(
        self,
        question: Question,
        experiment: Experiment,
        table: pd.DataFrame,
        chosen: np.ndarray,
        reached: float,
    ) -> None:
        runs = experiment.runs
        self.edges = table.loc[chosen].reset_index(drop=True)
        self.all_edges, self.reached = table.reset_index(drop=True), reached
        self.score_name, source, target, _ = runs.baselines()
        self.source_score, self.target_score = float(source[0]), float(target[0])
        self.n_images = len(experiment.order)
        self._question, self._wiring, self._chosen = question, experiment.wiring, chosen
        matters = table.index[table["attribution"] != 0].to_numpy()
        self._ranking = np.concatenate([chosen, matters[~np.isin(matters, chosen)]])
        self._found_on = set[int]().union(*experiment.contents)
        self._has_source_images, self._state = runs.others is not None, _state_of(question.model)

    @torch.inference_mode(False)
    @torch.no_grad()
    def faithfulness(
        self,
        images: Any,
        *,
        source_images: Any = None,
        n_random: int = 3,
        seed: int = 0,
        progress: bool = True,
    ) -> Faithfulness:
        """Test the circuit on other images, beside smaller and larger sets and random ones.

        Args:
            images: Held-out images or pixels, as `find_circuit` takes them.
            source_images: Their source's input, if the circuit was found with one.
            n_random: How many random sets are drawn of each size.
            seed: Fixes those sets.
            progress: Show a bar on long work.

        Returns:
            A `Faithfulness`, with the circuit's `value`, the curve's `table`, and its `plot`.
        """
        if self._has_source_images != (source_images is not None):
            had = "with" if self._has_source_images else "without"
            raise ValueError(f"The circuit was found {had} source_images. Test it {had} them.")
        if _state_of(self._question.model) != self._state:
            raise ValueError(
                "The model's weights, hooks or open interventions have changed since the circuit "
                "was found. Test it on the model as it was, or find it again."
            )
        experiment = self._question.on(images, source_images, progress)
        sets = (self._ranking, len(self._chosen))
        return trace_curve(experiment, *sets, self._found_on, n_random, seed)

    def cut(self, source: Mapping[Any, Tensor] | str) -> Intervention:
        """The intervention that cuts the circuit's edges, and leaves all others.

        Args:
            source: What the cut edges carry: a cache of the target run, or in `measure` the name
                of its condition.

        Returns:
            A `PatchPath` for each edge from the stream, and a `Patch` for each signal of position.

        Example:
            ```python
            conditions = {"intact": [], "no PE": vi.AblatePE(), "cut": circuit.cut("no PE")}
            vi.measure(model, other_images, local, conditions)
            ```
        """
        parts: list[Intervention] = []
        for outlet, sender, inlet, receiver in map(self._wiring.edge, sorted(self._chosen)):
            head = receiver if "." in inlet.labels[0] else None
            if outlet is None:
                parts.append(Patch(inlet.point, source, heads=head))
            elif outlet.less:
                raise NotApplicableError(f"PatchPath cannot cut an edge from {outlet.labels[0]}.")
            else:
                sends = sender if ".attn." in outlet.point else None
                path = PatchPath(outlet.point, inlet.point, source, heads=head, sender_heads=sends)
                parts.append(path)
        return Composed(tuple(parts))

    def plot(self, ax: Any = None, *, max_edges: int = 30) -> Any:
        """The circuit as a graph that reads from left to right. Returns the matplotlib Axes.

        Args:
            ax: The Axes to draw on; new ones by default.
            max_edges: Draw only this many of the strongest edges.
        """
        from vitpe_interp.viz.graph import Arrow, draw_graph

        if max_edges < 1:
            raise ValueError(f"max_edges must be 1 or more, not {max_edges}.")
        shown = self.edges.head(max_edges)
        sizes = shown[["attribution", "effect"]].abs().max(axis=1)  # as in the ranking
        weights = np.copysign(sizes, shown["effect"].fillna(shown["attribution"]))
        arrows = [
            Arrow(sender, node_of(receiver), receiver.partition(".")[2], weight)
            for sender, receiver, weight in zip(shown.sender, shown.receiver, weights, strict=True)
        ]
        count = _count(len(self.edges), "edge")
        count = count if len(shown) == len(self.edges) else f"the strongest {len(shown)} of {count}"
        return draw_graph(arrows, f"What carries {self.score_name}: {count}", ax)

    def __repr__(self) -> str:
        return (
            f"Circuit({len(self.edges):,} of {_count(len(self.all_edges), 'edge')}, faithfulness "
            f"{self.reached:.2f} on its own {_count(self.n_images, 'image')}; {self.score_name}: "
            f"source {self.source_score:.4g}, target {self.target_score:.4g})"
        )


def _state_of(model: HookedViT) -> object:
    """It changes with the model's weights, modules, hooks and open scopes."""
    weights = [(name, id(weight), weight._version) for name, weight in model.named_parameters()]
    return weights, [repr(scope) for scope in model.scopes.active()]


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
