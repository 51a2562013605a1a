"""The Sweep tab: each metric against a knob, and quality against diversity."""

import math
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing
from dataclasses import asdict
from typing import Any

from minigpt.experiments import builders, sweeps
from minigpt.experiments.sweeps import Metrics, SweepPoint
from minigpt.settings import get_knobs, validate_knob_name
from minigpt.ui.charts import Axes
from minigpt.ui.context import AppContext, JsonResponse, Payload
from minigpt.ui.render import render


def _compute_axis_max(values: Iterable[float | None], metric: str) -> float:
    """Return a limit slightly above the largest value and above 0.2. Fractions end at 1."""
    highest = 1.08 * max([0.2, *filter(None, values)])
    return highest if metric in ("surprise", "faults") else min(highest, 1.0)


def _build_tradeoff_axes(points: list[SweepPoint], reference: Metrics, metric: str) -> Axes:
    """Omit points with diversity 0 (greedy), which would compress the other points."""
    all_means = [reference, *(point.means for point in points)]
    min_diversity = min(filter(None, (means["diversity"] for means in all_means)), default=0)
    x_low = max(math.ceil(10 * min_diversity) - 1, 0) / 10
    qualities = (sweeps.compute_quality(means, metric) for means in all_means if means["diversity"])
    return Axes(x_low, 1, 0, _compute_axis_max(qualities, metric), height=340)


def _build_charts(points: list[SweepPoint], reference: Metrics, knob: str) -> dict[str, Any]:
    """Return the data and the axes that sweep.html draws."""
    series: dict[str | None, list[SweepPoint]] = {}
    for point in points:
        series.setdefault(point.group.labels.get("filter"), []).append(point)
    values = list(dict.fromkeys(point.group.labels[knob] for point in points))
    axes = {}
    for metric, reference_mean in reference.items():
        maxima = (point.ranges[metric][1] for point in points)
        y_high = _compute_axis_max([reference_mean, *maxima], metric)
        # Values are evenly spaced by index, since top-k's go from 1 to 100 and then to "off".
        axes[metric] = Axes(0, max(len(values) - 1, 1), 0, y_high)
    quality_metric = sweeps.select_quality_metric(points)
    return {
        "knob": knob,
        "values": values,
        "series": series,
        "reference": reference,
        "axes": axes,
        "quality_metric": quality_metric,
        "compute_quality": lambda means: sweeps.compute_quality(means, quality_metric),
        "tradeoff_axes": _build_tradeoff_axes(points, reference, quality_metric),
        "closest": sweeps.sort_by_distance(points, reference)[:3],
    }


async def run_sweep(context: AppContext, payload: Payload) -> AsyncGenerator[JsonResponse, None]:
    """Without a `knob`, run the default temperature sweep, which ignores the user's knobs."""
    knob = payload.get("knob")
    knobs = {} if knob is None else get_knobs(payload) | {validate_knob_name(knob): None}
    request = context.build_request(builders.build_sweep_request, payload, knobs, knob)
    async with aclosing(context.stream_request(request)) as updates:
        async for _ in updates:
            yield {"progress": request.progress}
    reference = asdict(await context.get_reference(request.info, request.mean_text_length))
    charts = _build_charts(sweeps.collect_points(request), reference, knob or "temperature")
    model = context.get_model_name(payload)
    held_knobs = None if knob is None else sweeps.get_held_knobs(request)
    html = render("sweep", **charts, request=request, model=model, held_knobs=held_knobs)
    yield {"html": html, "done": True}
