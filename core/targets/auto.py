"""What `--target auto` chooses among: a runtime, and the precision of the model that it loads."""

from dataclasses import dataclass, replace

from ..ir.dtypes import BF16, FP16, FP32
from ..options.convert import CANDIDATE_NAMES, PrecisionOptions

# What the output is for, as a summary says it.
AUTO_RUNTIME = "the fastest runtime on the machine that converted it"
# Weights stored in float16, and every op computed in float32.
HALF = "half"

_RUNTIME_TITLES = {
    "paddle": "Paddle Inference",
    "onnxruntime": "ONNX Runtime",
    "openvino": "OpenVINO",
}
_PRECISION_TITLES = {FP32: "float32", HALF: "half-size weights", BF16: "bfloat16 ops"}
_EXPORTED_FILES = {"onnxruntime": "model.onnx", "openvino": "model.xml"}


@dataclass(frozen=True)
class Candidate:
    runtime: str
    precision: str

    @classmethod
    def named(cls, name: str) -> "Candidate":
        return cls(*name.split("-"))

    @property
    def name(self) -> str:
        return f"{self.runtime}-{self.precision}"

    @property
    def title(self) -> str:
        return f"{_RUNTIME_TITLES[self.runtime]}, {_PRECISION_TITLES[self.precision]}"

    @property
    def exported_file(self) -> str | None:
        """None where the runtime loads the Paddle program itself."""
        return _EXPORTED_FILES.get(self.runtime)


# In the order of how much each changes, so that an earlier one wins a tie.
CANDIDATES = tuple(map(Candidate.named, CANDIDATE_NAMES))
ORIGINAL = CANDIDATES[0]


def options_for(precision: str, given: PrecisionOptions) -> PrecisionOptions:
    """The conversion, for one of the other targets, that gives a model in that precision."""
    if precision == FP32:
        return PrecisionOptions(target="cpu", level="O0").resolved()
    if precision == HALF:
        return replace(given, target="cpu", dtype=FP16)
    return replace(given, target="openvino", dtype=BF16)
