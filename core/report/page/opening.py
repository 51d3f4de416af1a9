"""The plain sentences with which a page starts: what was done, and what the user gains by it."""

from collections import Counter

from ...ir.dtypes import BF16, LOW
from ...targets import target_named
from ..choice import chosen_entry
from ..schema import Report
from ..sections import SplitSection
from ..units import counted, share, size
from ..verdict import SAME_SPEED, Latency
from .markup import Html, joined, option, tag


def opening(report: Report) -> Html:
    sentences = [_what_was_done(report), _size(report), _speed(report)]
    return tag("p", " ".join(sentences), " ", _check(report), id="opening")


def computes_low(report: Report) -> bool:
    """Whether the options asked for any op to run in low precision."""
    if "chosen" in report:
        return bool(report["options"]["dtype"] == BF16)
    return asks_for_low(report) and target_named(report["target"]).computes_low


def asks_for_low(report: Report) -> bool:
    options = report["options"]
    levels = {options["level"], *(region.get("level") for region in options.get("region", ()))}
    return bool(levels - {"O0", None})


def roles_in_words(split: SplitSection) -> str:
    workers: Counter[str] = Counter()
    for role in split["roles"]:
        workers[role["kind"]] += 1 if role["kind"] == "stage" else role["workers"]
    return " and ".join(
        f"{count} parties" if kind == "party" else counted(count, kind)
        for kind, count in workers.items()
    )


def _has_low_ops(report: Report) -> bool:
    counts = report["totals"]["ops_by_precision"]
    return computes_low(report) and any(counts.get(dtype) for dtype in LOW)


def _what_was_done(report: Report) -> str:
    dtype, totals = report["options"]["dtype"], report["totals"]
    is_mixed = _has_low_ops(report)
    precision = f"a mix of {dtype} and float32" if is_mixed else "float32"
    if "split" in report:
        done = f"This training program was split between {roles_in_words(report['split'])}"
        sent = report["split"]["traffic"]["gradient_dtype"]
        if not is_mixed and sent in LOW:
            return f"{done}. It computes in float32, and its parameters travel in {sent}."
        return f"{done}, and computes in {precision}."
    if "training" in report:
        return f"This program was prepared for training in {precision}."
    if chosen := report.get("chosen"):
        return f"The choice for this model is {chosen['title']}: load {chosen['file']}."
    if is_mixed:
        return f"This model was converted to {precision}, for {report['target_runtime']}."
    if totals["weight_bytes_after"] != totals["weight_bytes_before"] and not computes_low(report):
        return f"This model's weights are now stored in {dtype}, for any runtime on a CPU."
    if asks_for_low(report):
        return "This model was left as it was, since nothing in it could be lowered."
    return "This model was left as it was, as --level O0 asks."


def _size(report: Report) -> str:
    totals = report["totals"]
    before, after = totals["weight_bytes_before"], totals["weight_bytes_after"]
    if "split" in report or "training" in report:
        if before and after and size(before) != size(after):
            return f"Its checkpoint takes {size(after)}, where it took {size(before)}."
        return "It is no smaller, since training keeps the parameters in float32."
    if not before or not after:
        return "No weights were written, so it is no smaller."
    if (saved := round(100 * (1 - after / before))) < 1:
        return f"It is no smaller, at {size(after)}."
    return f"It is {saved}% smaller: {size(after)}, down from {size(before)}."


def _speed(report: Report) -> str:
    """Only a measurement may say that a conversion is faster."""
    if "chosen" in report:
        return _chosen_speed(report)
    if "data" in report and (latency := report["data"].get("latency")):
        return _measured_speed(latency, report["data"]["runtime"])
    if "split" in report:
        return "How fast it trains depends on your machines, and was not measured."
    if not _has_low_ops(report):
        return "It computes in float32 as before, so it will be no faster."
    if report["target"] == "onnx":
        return "ONNX Runtime on a CPU will be no faster with it; other devices were not measured."
    if report["target"] == "openvino" and report["options"]["dtype"] != BF16:
        return "It will be no faster on x86, where OpenVINO computes float16 in float32."
    if report["target"] == "openvino":
        return "It can be faster only on a CPU with AVX-512 BF16 or AMX, and was not timed."
    return "Its speed on a GPU was not measured."


def _chosen_speed(report: Report) -> str:
    if "candidates" not in report:
        return "The choice was taken from a config file, so nothing was timed."
    original, chosen = report["candidates"][0], chosen_entry(report)
    if chosen is original:
        return "It is the original, and so no faster: no other candidate clearly beat that."
    ratio = (original["latency_ms"] or 0) / (chosen["latency_ms"] or 1)
    return (
        f"On the machine that converted it, it ran {ratio:.2f} times as fast as the original in "
        "Paddle Inference."
    )


def _measured_speed(latency: Latency, runtime: str | None) -> str:
    ratio = latency["original_ms"] / latency["converted_ms"]
    verdict = "no faster"
    if ratio >= SAME_SPEED:
        verdict = f"{ratio:.2f} times as fast"
    elif ratio <= 1 / SAME_SPEED:
        verdict = f"slower, at {ratio:.2f} times the speed"
    return f"In {runtime}, on the machine that converted it, it ran {verdict}."


def _check(report: Report) -> Html:
    if "candidates" in report:
        same = share(chosen_entry(report)["agreement"] or 0)
        return joined([f"On the inputs that were given, {same} of the answers stayed the same."])
    if "data" not in report:
        command = option("ampify verify ORIGINAL CONVERTED --inputs DATA")
        return joined(["It was not checked on data. To do that, run ", command])
    data = report["data"]
    how = "" if data["runtime"] else ", with low precision emulated"
    same = f"{share(data['agreement'])} of the answers stayed the same"
    return joined([f"It was checked on {counted(data['files'], 'input file')}{how}: {same}."])
