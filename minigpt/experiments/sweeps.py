"""The results of a sweep: a point per setting, and its distance from real text."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from minigpt.experiments.completions import Completion
from minigpt.experiments.requests import GenerationRequest, SampleGroup
from minigpt.experiments.tables import compute_means

Metrics = Mapping[str, float | None]


@dataclass(frozen=True)
class SweepPoint:
    """One group of a finished request, measured over its seeds."""

    group: SampleGroup
    completions: Sequence[Completion]
    records: Sequence[Mapping[str, Any]]
    means: Metrics

    @cached_property
    def ranges(self) -> dict[str, tuple[float | None, float | None]]:
        values = {m: [r[m] for r in self.records if r[m] is not None] for m in self.means}
        return {m: (min(v, default=None), max(v, default=None)) for m, v in values.items()}


def collect_points(request: GenerationRequest) -> list[SweepPoint]:
    records, n = request.to_records(), len(request.seeds)
    by_group = [records[i * n : (i + 1) * n] for i in range(len(request.groups))]
    return [
        SweepPoint(request.groups[i], request.get_group_completions(i), part, compute_means(part))
        for i, part in enumerate(by_group)
    ]


def select_quality_metric(points: Sequence[SweepPoint]) -> str:
    """The metric "faults", or "surprise" if broken words cannot be measured at most points."""
    measured_count = sum(point.means["broken_words"] is not None for point in points)
    return "faults" if 2 * measured_count > len(points) else "surprise"


def compute_quality(metrics: Metrics, metric: str) -> float | None:
    """The metric "faults" is repetition (sampling too cold) plus broken words (too hot)."""
    names = ("repetition", "broken_words") if metric == "faults" else [metric]
    values = [metrics[name] for name in names]
    return None if None in values else sum(filter(None, values))


def sort_by_distance(points: Sequence[SweepPoint], reference: Metrics) -> list[SweepPoint]:
    """The points with any diversity, by Euclidean distance to real text in that and in quality."""
    metric = select_quality_metric(points)
    # Surprise is divided by real text's, so that it has about the scale of a fraction.
    unit = reference["surprise"] or 1 if metric == "surprise" else 1

    def get_coordinates(metrics: Metrics) -> tuple[float, float] | None:
        quality, diversity = compute_quality(metrics, metric), metrics["diversity"]
        return (quality / unit, diversity) if quality is not None and diversity else None

    if (target := get_coordinates(reference)) is None:
        return []
    distances = [(math.dist(xy, target), p) for p in points if (xy := get_coordinates(p.means))]
    return [point for _, point in sorted(distances, key=lambda pair: pair[0])]


def get_held_knobs(request: GenerationRequest) -> dict[str, Any]:
    """The knobs that are not swept, but apply at one or more of the swept values."""
    if any("filter" in group.labels for group in request.groups):
        return {}  # the default sweep's labels name all of its knobs
    held_knobs: dict[str, Any] = {}
    for labels, params in request.groups:
        knobs = params.to_kwargs()
        if params.is_greedy and not params.greedy:  # name the knob that was set: temperature=0
            knobs["temperature"] = 0.0
            del knobs["greedy"]
        held_knobs |= {name: value for name, value in knobs.items() if name not in labels}
    return held_knobs


def is_overridden_by_greedy(request: GenerationRequest) -> bool:
    """Whether all the values give one completion, because greedy skips the swept knob."""
    first, *others = request.sequences
    return len(request.groups) > 1 and not others and first.params.is_greedy
