"""The options of `train` and `predict` that a job's config gives, where no flag does."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from msgspec import structs

from ..data.data_files import CLIENT
from ..errors import InputError
from ..options.train import ReadingOptions
from ..options.transforms import Hash, Transforms, read_transforms
from .config import JobConfig, JobRecord, read_job_config, read_record
from .reading import JobReader, in_whole_batches


def with_job_defaults(folder: Path, flags: Mapping[str, Any]) -> dict[str, Any]:
    """`flags` as they are, unless `folder` was converted from a PaddleRec config."""
    given = {name for name, value in flags.items() if _is_given(value)}
    record = read_record(folder)
    if record is None:
        return dict(flags)
    names_reader = bool(given & {"data_format", "slots"}) or _hashes(read_transforms(folder))
    if not os.path.lexists(record.config):
        if "data" in given and names_reader:
            return dict(flags)
        raise InputError(
            f"{folder} was converted from {record.config}, which is not there.",
            "Convert the job again where it now is, or give --data with --data-format.",
        )
    config = read_job_config(Path(record.config))
    defaults: dict[str, Any] = {"batch_size": config.count("runner.train_batch_size")}
    if "data" not in given:
        defaults["data"] = _data_folder(config)
    steps = flags.get("steps")
    if steps is None:
        defaults["epochs"] = config.count("runner.epochs")
    if not names_reader:
        defaults |= _reading(config, record, steps, is_own_data="data" not in given)
    if "file_reader" in defaults:
        _refuse_separate_data(flags)
    elif record.reads_batch_size:
        defaults["file_reader"] = in_whole_batches
    start = config.place("runner.model_init_path")
    if start and given.isdisjoint({"resume", "resume_from"}):
        defaults["init"] = start / "rec_static.pdparams"
    return {**flags, **{name: value for name, value in defaults.items() if name not in given}}


def scoring_defaults(
    record: JobRecord | None, options: ReadingOptions, transforms: Transforms
) -> tuple[ReadingOptions, int | None]:
    """For an export of a job: the reader that `train` takes, and the model's only batch size."""
    names_reader = options.data_format or options.slots or _hashes(transforms)
    if record is None or (names_reader and not os.path.lexists(record.config)):
        return options, None
    if not os.path.lexists(record.config):
        raise InputError(
            f"the model was trained with the reader of {record.config}, which is not there.",
            "Give --data-format or --slots, and data with the feeds as that reader made them.",
        )
    config = read_job_config(Path(record.config))
    size = config.count("runner.train_batch_size") if record.reads_batch_size else None
    if not names_reader:
        # The last, short batch must not be left out.
        record = structs.replace(record, reads_batch_size=False)
        options = replace(options, **_reading(config, record, steps=None, is_own_data=False))
    return options, size


def _hashes(transforms: Transforms) -> bool:
    """Text that ampify is to hash is raw, and a job's reader expects it prepared."""
    return any(isinstance(transform, Hash) for transform in transforms.values())


def _is_given(value: object) -> bool:
    return value is not None and value is not False and value not in ((), [])


def _refuse_separate_data(flags: Mapping[str, Any]) -> None:
    """A RecDataset yields all the feeds of all the samples, not a party's or a client's."""
    for given in filter(None, (flags.get("data"), flags.get("eval_data"))):
        for name in map(str, given if isinstance(given, list | tuple) else [given]):
            if (CLIENT in name or re.match(r"[\w-]+=", name)) and not os.path.lexists(name):
                raise InputError(
                    f"the job's reader cannot read {name}, the files of a party or a client.",
                    "Give --data-format or --slots, so that ampify's own readers do.",
                )


def _data_folder(config: JobConfig) -> Path:
    if folder := config.place("runner.train_data_dir"):
        return folder
    raise InputError(f"{config.path} has no runner.train_data_dir.", "Give the files with --data.")


def _reading(
    config: JobConfig, record: JobRecord, steps: int | None, is_own_data: bool
) -> dict[str, Any]:
    """The job's RecDataset. Without one, ampify's own readers are all that there is."""
    settings = config.settings
    kind = str(settings.get("runner.reader_type", "DataLoader"))
    if kind in ("DataLoader", "RecDataset"):
        module = settings.get("runner.train_reader_path")
        file = config.folder / f"{str(module or 'reader').removesuffix('.py').replace('.', '/')}.py"
        if module and not file.is_file():
            cause = f"{config.path} names the reader {module}, and there is no {file}."
            raise InputError(cause, "Mend runner.train_reader_path, or give --data-format.")
        return {"file_reader": JobReader(config, record, file, steps)} if file.is_file() else {}
    command = str(settings.get("runner.pipe_command", "")).strip()
    if command == "cat":
        return {"data_format": "multislot", "slots": record.feeds}
    if is_own_data:
        raise InputError(
            f"{config.path} reads its data with a {kind}, which ampify does not run.",
            "Give --data with files that ampify reads, such as what its pipe_command prints.",
        )
    return {}
