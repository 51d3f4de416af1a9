"""What every kind of conversion hands back, to be checked, reported and written."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from ...amp.plan import Reason
from ...files.output import Stage
from ...formats.weights import Weights
from ...ir.model import Op, Program
from ...options.convert import ConvertOptions
from ...report.schema import Sections


@dataclass
class Rewrite:
    # By file name within the output.
    programs: dict[str, Program]
    reasons: dict[Op, Reason]
    # The options that repeat this conversion, with whatever was chosen on the way.
    options: ConvertOptions
    trains: bool = False
    # The input that each program was made from, where that has another name. For the diff.
    origins: dict[str, Path] = field(default_factory=dict)
    # Further files: small ones by their bytes, large ones by their names and a writer.
    files: dict[str, bytes] = field(default_factory=dict)
    streamed: list[str] = field(default_factory=list)
    stream: Callable[[Stage], None] | None = None
    # Further inputs, which must not be overwritten.
    read: list[Path] = field(default_factory=list)
    # An inference model's, as `stream` reads them.
    weights: Weights | None = None
    # The bytes of weights before and after.
    weight_bytes: tuple[int, int] | None = None
    # Further sections of report.json.
    sections: Sections = field(default_factory=Sections)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
