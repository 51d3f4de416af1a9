"""An inference model on disk, the data that it takes, and the runtime that it was made for."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ..analysis.graph import is_training
from ..data.program_needs import id_limits
from ..data.schema import Schema
from ..errors import InputError
from ..execution.deployed import FILE_RUNTIMES, OpenVinoCpu, Predictor
from ..execution.emulation import uses_low_precision
from ..execution.executor import Executor
from ..execution.runtime import Runner, Runtime
from ..files.inputs import require_file
from ..formats.folders import is_split, load_program
from ..formats.weights import require_weights
from ..ir.model import Program
from ..options.config_file import recorded_options
from ..targets import target_of
from ..targets.auto import Candidate
from .manifest import Manifest, read_manifest


@dataclass(frozen=True)
class ServedModel:
    path: Path
    program: Program
    manifest: Manifest
    # The .onnx or .xml beside the program, if that is what is deployed.
    runtime_file: Path | None

    @staticmethod
    def read(served: Path) -> "ServedModel":
        """`served` is a folder, or one of its program, its .onnx and its .xml."""
        is_runtime_file = served.suffix in FILE_RUNTIMES and not served.is_dir()
        if is_runtime_file:
            require_file(served)
        found = (
            None if is_split(served) else load_program(served.parent if is_runtime_file else served)
        )
        if found is None or is_training(found[1]):
            raise InputError(
                f"{served} is a training program.",
                f"Export it first: ampify export {served} --params WEIGHTS -o served",
            )
        path, program = found
        file = served if is_runtime_file else _runtime_file(path.parent, program)
        return ServedModel(path, program, read_manifest(path.parent, program), file)

    def schema(self, kept: Sequence[str] = ()) -> Schema:
        """No label is needed. An exported model takes any id, and others only their tables'."""
        manifest, program = self.manifest, self.program
        received = {c.name for c in manifest.part.crossings} if manifest.part else set()
        feeds = [feed for feed in program.feeds() if feed.name not in received]
        schema = Schema.of(feeds, id_limits(program), None)
        return replace(
            schema,
            order=[name for name in manifest.order if name not in received],
            paddings=manifest.paddings,
            unread=manifest.unread,
            kept=tuple(kept),
            transforms=manifest.features,
        )

    @property
    def is_emulated(self) -> bool:
        """Whether it computes in a low precision that only a GPU has."""
        is_for_gpu = target_of(self.program, self.path.parent).name == "gpu"
        return is_for_gpu and not self.runtime_file and uses_low_precision(self.program)

    def load(self, threads: int) -> tuple[Runtime, Runner]:
        """Imports the runtime, so it belongs in a child process."""
        if self.runtime_file:
            reader = FILE_RUNTIMES[self.runtime_file.suffix](threads)
            return reader, reader.open(self.runtime_file, self.program)
        runtime: Runtime = Predictor(threads)
        if self.is_emulated:
            runtime = Executor()
        elif target_of(self.program, self.path.parent).name == "openvino":
            runtime = OpenVinoCpu(threads)
        return runtime, runtime.load(self.program, require_weights(self.program, self.path))


def _runtime_file(folder: Path, program: Program) -> Path | None:
    options = recorded_options(folder)
    if options and options.auto.candidate:
        name = Candidate.named(options.auto.candidate).exported_file
    else:
        name = target_of(program, folder).exported_file(program)
    if name is None:
        return None
    require_file(folder / name)
    return folder / name
