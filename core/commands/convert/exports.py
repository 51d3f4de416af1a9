"""Adds the runtime's own file, model.onnx or model.xml, to a converted inference model."""

from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

from ...execution.child import run_in_child
from ...execution.deployed import FILE_RUNTIMES
from ...execution.deployed.exporting import check_exportable
from ...execution.failures import as_ampify_error
from ...files.output import Stage
from ...formats.companions import Companions
from ...formats.programs import read_program, serialise_program
from ...formats.recognisers import Recogniser, find_recogniser
from ...formats.weights import Weights, require_weights
from ...ir.conventions import conventions
from ...ir.model import Program
from ...report.units import counted
from .job import ConvertJob
from .rewrite import Rewrite

# The height that RapidOCR takes a recogniser to have.
_RAPIDOCR_HEIGHT = 48


def check_export(program: Program, name: str) -> None:
    """Refuses, before any work is done, a file that could not be written."""
    is_openvino = name.endswith(".xml")
    is_through_onnx = not (is_openvino and conventions(program).read_by_openvino)
    modules = {"openvino": is_openvino, "onnx": is_through_onnx, "yaml": True}
    for module in filter(modules.get, modules):
        if find_spec(module) is None:
            raise as_ampify_error(ModuleNotFoundError(name=module))
    if is_through_onnx:
        check_exportable(program)


def exported_files(program: Program, name: str) -> list[str]:
    """`name`, and the file of weights that goes with it."""
    if name.endswith(".xml"):
        return [name, Path(name).with_suffix(".bin").name]
    from ...formats.onnx import DATA_SUFFIX, needs_data_file

    return [name, name + DATA_SUFFIX] if needs_data_file(program) else [name]


def written_weights(job: ConvertJob, rewrite: Rewrite, stage: Stage) -> Weights:
    """The conversion's weights, once they have been streamed into `stage`."""
    combined = rewrite.weights and rewrite.weights.combined
    params = stage.path(combined.name) if combined else stage.folder
    return require_weights(job.main, stage.path(job.path.name), params)


def add_export(job: ConvertJob, rewrite: Rewrite, name: str, companions: Companions) -> None:
    """It is made from the weights as they are written, so that the two files cannot differ."""
    shared = sorted(filter(Path.is_file, job.collection.iterdir())) if job.collection else []
    recogniser = find_recogniser(job.main, companions.carried.values(), shared)
    metadata = recogniser.metadata if recogniser else {}
    if recogniser:
        rewrite.notes += _recogniser_notes(recogniser, name)
        rewrite.warnings += recogniser.warnings
    stream_weights = rewrite.stream

    def stream(stage: Stage) -> None:
        assert stream_weights
        stream_weights(stage)
        weights = written_weights(job, rewrite, stage)
        with TemporaryDirectory() as folder, job.progress.task(f"Writing {name}"):
            program = Path(folder, job.path.name)
            program.write_bytes(serialise_program(job.main))
            run_in_child(_export, program, weights, stage.path(name), metadata)

    rewrite.streamed += exported_files(job.main, name)
    rewrite.stream = stream


def _export(program: Path, weights: Weights, path: Path, metadata: Mapping[str, str]) -> None:
    FILE_RUNTIMES[path.suffix]().export(read_program(program), weights, path, metadata)


def _recogniser_notes(recogniser: Recogniser, name: str) -> list[str]:
    notes = []
    if recogniser.source and recogniser.characters:
        count = counted(len(recogniser.characters), "character")
        notes.append(f"{name} holds the {count} of {recogniser.source.name}")
    elif not recogniser.warnings:
        notes.append(
            f"{name} holds no dictionary: for a text recogniser, put its .txt beside the model"
        )
    if recogniser.image_shape and recogniser.image_shape[1] != _RAPIDOCR_HEIGHT:
        notes.append(f"in RapidOCR, set Rec.rec_img_shape to {recogniser.image_shape}")
    return notes
