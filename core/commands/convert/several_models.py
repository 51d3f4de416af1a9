"""Converts a folder of several models into one of the same layout, whole or not at all."""

import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ...errors import renaming
from ...files.output import Stage, staged
from ...files.overwriting import check_replaceable, check_target
from ...formats.companions import find_companions
from ...report.document import REPORT_NAME, SCHEMA_VERSION, json_text, written_files
from ..model_folders import FolderResult, ModelFolder
from .rewrite import ConvertResult
from .writing import earlier_files, to_copy

# Takes a model's name, its folder, and where to write it.
ConvertOne = Callable[[str, Path, Path], ConvertResult]


def convert_folder(
    folder: ModelFolder, output: Path, convert: ConvertOne, force: bool, is_dry: bool
) -> FolderResult[ConvertResult]:
    if is_dry:
        return folder.each(lambda name, model: convert(name, model, output / name))
    check_target(output, force, folder.models.values())
    earlier = written_files(output)
    # Leaving the stage by an exception discards it.
    with suppress(_FailedError), staged(output, earlier) as stage:

        def into_stage(name: str, model: Path) -> ConvertResult:
            with renaming(str(stage.folder), str(output)):
                return convert(name, model, stage.folder / name)

        result = folder.each(into_stage)
        if not result.passed:
            raise _FailedError
        for name, model in result.results.items():
            ours = model.report["files"]
            earlier |= {f"{name}/{file}" for file in earlier_files(output / name, ours)}
        result = _finish(result, folder, output, stage, earlier)
    written = {
        name: replace(model, output=output / name if result.passed else None)
        for name, model in result.results.items()
    }
    return replace(result, models={**result.models, **written})


class _FailedError(Exception):
    pass


def _finish(
    result: FolderResult[ConvertResult],
    folder: ModelFolder,
    output: Path,
    stage: Stage,
    earlier: set[str],
) -> FolderResult[ConvertResult]:
    """Adds the files that the models share, and the report of them all."""
    models = list(folder.models.values())
    shared = find_companions(folder.path, [folder.path / REPORT_NAME, *models, output])
    warnings = (*result.warnings, *shared.warnings)
    result = replace(result, warnings=warnings, output=output, companions=tuple(shared.carried))
    copied = to_copy(shared, output, earlier)
    files = [REPORT_NAME, *copied]
    for name, model in result.results.items():
        files += [f"{name}/{file}" for file in model.report["files"]]
    check_replaceable(output, files, earlier, [*models, *copied.values()])
    for name, path in copied.items():
        shutil.copyfile(path, stage.path(name))
    report = {"schema_version": SCHEMA_VERSION, "files": sorted(files), **result.report}
    stage.path(REPORT_NAME).write_text(json_text(report), "ascii")
    return result
