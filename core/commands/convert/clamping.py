"""Clamping masks as a step of a conversion, and what the report says of it."""

from collections import defaultdict
from dataclasses import replace

from ...amp.fusing import has_say
from ...amp.planner import is_converted
from ...formats.weights import Weights
from ...formats.weights.streaming import finite_peak
from ...passes.masks import Clamped, clamp_masks, harmlessly_clamped
from .job import ConvertJob
from .rewrite import Rewrite


def wants_clamping(job: ConvertJob, weights: Weights | None, peaks: dict[str, float]) -> bool:
    """Unasked, only where it keeps an attention fused and no output can show it."""
    options = job.options.precision
    if not (options.lowers and job.target.computes_low):
        return False
    if options.clamp_masks:
        return not is_converted(job.main)
    records = weights.records if weights and not options.no_params else {}
    softmaxes = harmlessly_clamped(job.main, records, peaks, options.dtype)
    if not softmaxes or is_converted(job.main):
        return False
    fusions = job.target.fusions(job.main, options.dtype, not options.no_params)
    return any(has_say(fusion) and not softmaxes.isdisjoint(fusion.ops) for fusion in fusions)


def clamped(
    job: ConvertJob, weights: Weights | None, peaks: dict[str, float]
) -> tuple[Weights | None, dict[str, float], list[Clamped]]:
    """Rewrites the job's program. Returns its weights and their peaks, and what changed."""
    options = job.options.precision
    # Weights that are not written cannot be changed, nor relied on to stay as they are.
    if weights is None or options.no_params:
        return weights, peaks, clamp_masks(job.main, {}, peaks, options.dtype)
    records = dict(weights.records)
    masks = clamp_masks(job.main, records, peaks, options.dtype)
    changed = {m.name: finite_peak(records[m.name].read()) for m in masks if m.op is None}
    return replace(weights, records=records), peaks | changed, masks


def report_masks(rewrite: Rewrite, masks: list[Clamped]) -> None:
    rewrite.sections["masks"] = [
        {"op": m.op, "name": m.name, "before": m.before, "after": m.after} for m in masks
    ]
    places: dict[tuple[float, float], list[str]] = defaultdict(list)
    for mask in masks:
        place = mask.name if mask.op is None else f"op {mask.op} ({mask.name})"
        places[mask.before, mask.after].append(place)
    rewrite.notes += [
        f"clamped a softmax mask from {before:g} to {after:g} in {', '.join(found)}"
        for (before, after), found in places.items()
    ]
    if not masks:
        rewrite.notes.append(
            "--clamp-masks changed nothing: "
            f"no constant that is too large to compute with in {rewrite.options.precision.dtype} "
            "is provably only a softmax mask"
        )
