"""Inside's "Remove a part": the shipped results of `minigpt ablate` on Shakespeare."""

import json
from dataclasses import dataclass
from functools import cache
from statistics import fmean
from typing import Any

from minigpt import ASSETS
from minigpt.errors import validate_choice
from minigpt.ui.charts import Axes
from minigpt.ui.context import AppContext, JsonResponse, Payload
from minigpt.ui.render import render


@dataclass(frozen=True)
class VariantResult:
    """One variant at one depth, with a record per seed."""

    records: list[dict[str, Any]]

    @property
    def losses(self) -> list[float]:
        return [record["val_loss"] for record in self.records]

    @property
    def mean_loss(self) -> float:
        return fmean(self.losses)

    @property
    def steps(self) -> list[int]:
        return [step for step, _ in self.records[0]["curve"]]

    @property
    def mean_curve(self) -> list[float]:
        points = zip(*(record["curve"] for record in self.records), strict=True)
        return [fmean(loss for _, loss in same_step) for same_step in points]

    def differs_from(self, other: "VariantResult") -> bool:
        """Return whether the two ranges of validation loss do not overlap."""
        return min(self.losses) > max(other.losses) or max(self.losses) < min(other.losses)


@cache
def load_results() -> dict[str, dict[int, VariantResult]]:
    """Return the results keyed by variant, then by `n_layer`."""
    results: dict[str, dict[int, VariantResult]] = {}
    for record in json.loads((ASSETS / "ablations.json").read_bytes()):
        by_depth = results.setdefault(record["variant"], {})
        by_depth.setdefault(record["n_layer"], VariantResult([])).records.append(record)
    return results


async def render_ablation(context: AppContext, payload: Payload) -> JsonResponse:
    variants = load_results()
    selected = validate_choice("variant", payload.get("variant"), variants)
    results = [result for by_depth in variants.values() for result in by_depth.values()]
    losses = [loss for result in results for loss in result.mean_curve]
    axes = Axes(0, results[0].steps[-1], 0.9 * min(losses), 1.02 * max(losses))
    return {"html": render("ablation", variants=variants, selected=selected, axes=axes)}
