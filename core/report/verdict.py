"""The keys of `verify --json`. Keys are only ever added."""

from typing import TypedDict

# Timings of one model differ by about this much from run to run.
SAME_SPEED = 1.1


class _Weights(TypedDict, total=False):
    # Where rounding them is the cause: the worst, with `tensor` first.
    weights: list[str]


class CulpritEntry(_Weights):
    """`number` is the op's in the original, and the range that of its result there."""

    number: int | None
    type: str
    tensor: str
    largest: float | None
    smallest: float | None
    source: str | None
    text: str


class _Answers(TypedDict, total=False):
    metric: str
    agreement: float
    answers: int
    # Of the answers that changed, those that the original barely decided.
    near_ties: int


class OutputEntry(_Answers):
    """An inference program's output, or a training program's parameter, which has no answers."""

    name: str
    error: float


class InputsEntry(TypedDict):
    files: int
    # The shapes of the seeded feeds, where there were no files.
    seeded: dict[str, list[int]] | None


class _SameRuntime(TypedDict, total=False):
    # The original's in the runtime of an .onnx or .xml file, if that runtime takes it.
    float32_ms: float


class Latency(_SameRuntime):
    """The median time of a run on one thread.

    Both are in the target's runtime, but beside an .onnx or .xml file `original_ms` is Paddle's.
    """

    original_ms: float
    converted_ms: float


def no_gain(latency: Latency) -> str | None:
    """A plain sentence, if the conversion is no faster than the original in the same runtime."""
    before, after = latency["original_ms"], latency["converted_ms"]
    if latency.get("float32_ms", before) / after >= SAME_SPEED:
        return None
    if "float32_ms" not in latency:
        return "The conversion is no faster than the original."
    sentence = f"It is no faster than float32 in its runtime, at {latency['float32_ms']:g} ms"
    if before / after >= SAME_SPEED:
        return f"{sentence}: the gain over Paddle Inference is the runtime's."
    return f"{sentence}, nor than the original in Paddle Inference."


class Losses(TypedDict):
    original: list[float]
    converted: list[float]


class FusedAttentions(TypedDict):
    original: int
    converted: int


class PassesEntry(TypedDict):
    """Paddle Inference's default GPU passes. `missing` are those that this Paddle cannot apply."""

    applied: list[str]
    missing: list[str]
    fused_attentions: FusedAttentions


class Verdict(TypedDict, total=False):
    """The keys down to `culprit` are there even when nothing could be run."""

    passed: bool
    error: float | None
    agreement: float | None
    failures: list[str]
    warnings: list[str]
    device: str
    target: str
    tolerance: float
    min_agreement: float | None
    outputs: list[OutputEntry]
    culprit: CulpritEntry | None

    # Whether `min_agreement` is the default, which lets near ties and a handful of changes pass.
    default_agreement: bool
    emulated: bool
    # Both are None unless the target's own runtime ran the models.
    runtime: str | None
    latency: Latency | None
    # The .onnx or .xml file that was run, if one was.
    file: str
    inputs: InputsEntry
    gpu_passes: PassesEntry

    loss_error: float
    steps: int
    skipped_steps: int
    losses: Losses
