"""The folder of `--checkpoint`: the checkpoints that it keeps, and writing one more.

Each step folder describes itself, in a record that is written last. The folder's index only
repeats the record of the checkpoint that `--resume` goes on from, so nothing is lost with it.
"""

import json
import os
import re
from collections.abc import Callable, Collection, Container, Sequence
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec import structs

from ..data.position import Position
from ..errors import InputError, RunError, listed
from ..files.inputs import read_bounded, unreadable
from ..files.output import remove_folder, remove_leftovers, replacing, sync, writing_to
from ..partition.placement import Placement
from . import migrations
from .loading import Checkpoint
from .parameter_files import not_finite
from .pieces import Manifest
from .records import STEP_FOLDER, StepRecord

_T = TypeVar("_T")

INDEX_NAME, _RECORD_NAME = "checkpoint.json", "step.json"
# Marks a step folder while it is being filled.
_INCOMPLETE = ".incomplete"
_MOST_BYTES = 2**26
_OPENING_ATTEMPTS = 20


class RunFolder:
    """Any number of readers may work beside its one writer."""

    def __init__(self, root: Path) -> None:
        self.root = root
        # Holds the best state of a run with --patience, until that run ends.
        self.best_folder = root / ".best"

    def exists(self) -> bool:
        """Whether `train` has begun to write checkpoints there."""
        names = (INDEX_NAME, migrations.STATE_NAME)
        return any(os.path.lexists(self.root / name) for name in names) or bool(self._folders())

    def own_paths(self) -> list[Path]:
        """What no other output may touch. A log or a saved file may lie beside them."""
        return [self.root / INDEX_NAME, self.root / migrations.STATE_NAME, *self._folders()]

    def records(self) -> list[StepRecord]:
        """Those of all its checkpoints, in the order in which they were written."""
        index, found, unrecorded = self._index(), [], []
        for folder in self._folders():
            is_incomplete = (folder / _INCOMPLETE).exists()
            if record := _record_of(folder):
                found.append(record)
            elif index and index.folder == folder.name:
                found.append(index)
            elif not (is_incomplete or index):
                unrecorded.append(folder)
        for record in filter(None, map(migrations.recovered_record, unrecorded)):
            earlier = (other.sequence for other in found if other.step < record.step)
            found.append(structs.replace(record, sequence=max(earlier, default=0)))
        if not found and (self.root / migrations.STATE_NAME).exists():
            found.append(migrations.first_record(self.root))
        return sorted(found, key=lambda record: (record.sequence, record.step))

    def latest(self, judged: bool = False) -> StepRecord | None:
        """What `--resume` goes on from. If `judged`, none that --min-auc has yet to pass."""
        index, records = self._index(), self.records()
        if index and all(record.folder != index.folder for record in records):
            raise InputError(
                f"{self.root} lacks {index.folder}, its latest checkpoint.",
                f"Copy that folder back, or delete {INDEX_NAME} to use the one before it.",
            )
        usable = [r for r in records if r.is_current and not (judged and r.awaits_gate)]
        return usable[-1] if usable else None

    def at(self, step: int) -> StepRecord:
        records = self.records()
        if found := [record for record in records if record.step == step]:
            return max(found, key=lambda record: (record.is_current, record.sequence))
        steps = listed([str(step) for step in sorted({record.step for record in records})], 20)
        remedy = f"It has those of the steps {steps}." if steps else "Check the folder's name."
        raise InputError(f"{self.root} holds no checkpoint of step {step}.", remedy)

    def open(self, record: StepRecord, parameters: Sequence[Placement] = ()) -> Checkpoint:
        """The reader's own `parameters` help to put together what the first release wrote."""
        folder = self.root / record.folder
        if record.schema_version == 1:
            return migrations.first_checkpoint(record, folder, parameters)
        if (position := Position.from_json(record.data)) is None:
            raise InputError(f"{folder} does not say where its data stood.", "Name another folder.")
        return Checkpoint(record.step, self.root, _parts(folder, record.parts), position)

    def write(
        self,
        record: StepRecord,
        write_parts: Callable[[Path], None],
        constants: Container[str] = (),
    ) -> StepRecord:
        """Adds a checkpoint, and removes none. `write_parts` has the roles fill its folder.

        All of it must be finite but the `constants`: a mask may hold infinities.
        """
        with writing_to(self.root):
            self._remove_incomplete()
            earlier = [self._with_own_record(other) for other in self.records()]
            folder = self._new_folder(record.step)
            try:
                write_parts(folder)
                names = self._checked_parts(folder, record.step, constants)
                sequence = max((other.sequence for other in earlier), default=0) + 1
                record = structs.replace(record, folder=folder.name, parts=names, sequence=sequence)
                self._complete(folder, record)
            except BaseException:
                remove_folder(folder)
                raise
            self._write_index()
        return record

    def update(self, record: StepRecord) -> None:
        """Replaces what is said of a checkpoint."""
        _write_json(self.root / record.folder / _RECORD_NAME, record)
        self._write_index()

    def remove(self, record: StepRecord) -> None:
        remove_folder(self.root / record.folder)
        if (index := self._index()) and index.folder == record.folder:
            self._write_index()

    def prune(self, keep: int, spared: Collection[str] = ()) -> None:
        """Leaves the `spared` folders, and the last `keep` of the other checkpoints.

        Runs that were stopped, or rejected, never push out one that finished.
        """
        records = [record for record in self.records() if record.folder not in spared]
        current = [record for record in records if record.is_current]
        finished = [r for r in current if r.status == "finished" and not r.awaits_gate]
        kept = {record.folder for record in (*current[-keep:], *finished[-keep:])}
        for record in reversed(records):
            if not record.is_current and len(kept) < keep:
                kept.add(record.folder)
        for record in records:
            if record.folder not in kept:
                self.remove(record)

    def _folders(self) -> list[Path]:
        try:
            entries = sorted(self.root.iterdir()) if self.root.is_dir() else []
        except OSError as error:
            raise unreadable(self.root, error) from error
        return [path for path in entries if STEP_FOLDER.fullmatch(path.name) and path.is_dir()]

    def _index(self) -> StepRecord | None:
        path = self.root / INDEX_NAME
        if not os.path.lexists(path):
            return None
        return _read_record(path) if self._folders() else _read(path, StepRecord)

    def _write_index(self) -> None:
        if current := [record for record in self.records() if record.is_current]:
            _write_json(self.root / INDEX_NAME, current[-1])
        else:
            (self.root / INDEX_NAME).unlink(missing_ok=True)

    def _remove_incomplete(self) -> None:
        """What a job left that was killed while it wrote or removed a checkpoint."""
        remove_leftovers(self.root)
        for folder in self._folders():
            is_marked = (folder / _INCOMPLETE).exists()
            if is_marked and _record_of(folder):
                (folder / _INCOMPLETE).unlink()
            elif is_marked or not any(folder.iterdir()):
                remove_folder(folder)

    def _with_own_record(self, record: StepRecord) -> StepRecord:
        """Makes a checkpoint describe itself, before the index is given to another."""
        if not record.folder:
            folder = self._new_folder(record.step)
            with migrations.moving_state(self.root, folder):
                self._complete(folder, record := structs.replace(record, folder=folder.name))
        elif not _record_of(folder := self.root / record.folder):
            _write_json(folder / _RECORD_NAME, record)
        return record

    def _new_folder(self, step: int) -> Path:
        folder = self.root / f"step-{step}-{os.urandom(4).hex()}"
        folder.mkdir(parents=True)
        (folder / _INCOMPLETE).touch()
        return folder

    def _checked_parts(self, folder: Path, step: int, constants: Container[str]) -> tuple[str, ...]:
        names = tuple(sorted(path.stem for path in folder.glob("*.json")))
        if not names:
            remedy = "Every node needs the --checkpoint folder under the same path."
            raise RunError(f"the roles' files did not appear in {self.root}.", remedy)
        written = Checkpoint(step, self.root, _parts(folder, names))
        if name := next((n for n in written.not_finite() if n not in constants), None):
            raise not_finite(f"after step {step:,}, {name}", self.root)
        return names

    def _complete(self, folder: Path, record: StepRecord) -> None:
        """Its parts are on the disk already. Until the mark goes, a torn record does no harm."""
        (path := folder / _RECORD_NAME).write_text(_json_text(record))
        sync(path)
        (folder / _INCOMPLETE).unlink()
        sync(folder)


def names_checkpoint(path: Path) -> bool:
    """Whether `open_checkpoint` is the way to read this."""
    is_step = (path / _RECORD_NAME).exists() or STEP_FOLDER.fullmatch(path.name)
    return bool(is_step or _step_named(path) is not None or RunFolder(_root_of(path)).exists())


def open_checkpoint(path: Path, parameters: Sequence[Placement]) -> tuple[StepRecord, Checkpoint]:
    """A run's folder, one of its step folders, or RUN/step-N. A job may be writing there.

    The files are held open, so they can be read to their end even if that job removes them.
    """
    run = RunFolder(_root_of(path))
    for _ in range(_OPENING_ATTEMPTS):
        before = run.own_paths()
        try:
            return _opened(path, parameters)
        except InputError:
            if run.own_paths() == before:
                raise
    return _opened(path, parameters)


def _opened(path: Path, parameters: Sequence[Placement]) -> tuple[StepRecord, Checkpoint]:
    run = RunFolder(path.parent)
    record = _record_of(path)
    if (step := _step_named(path)) is not None:
        record = run.at(step)
    elif not record and STEP_FOLDER.fullmatch(path.name):
        known = (record for record in run.records() if record.folder == path.name)
        record = next(known, None) or migrations.recovered_record(path)
    elif not record:
        run = RunFolder(_root_of(path))
        record = run.latest(judged=True)
    if record is None:
        which = " that passed --min-auc" if RunFolder(path).records() else ""
        remedy = f"`ampify inspect {run.root}` lists the step folders, and any can be named."
        raise InputError(f"{path} holds no checkpoint{which}.", remedy)
    checkpoint = run.open(record, parameters)
    checkpoint.open_files()
    return record, checkpoint


def _root_of(path: Path) -> Path:
    return path.parent if path.name == INDEX_NAME else path


def _step_named(path: Path) -> int | None:
    found = re.fullmatch(r"step-(\d{1,18})", path.name)
    return int(found[1]) if found and not path.exists() else None


def _record_of(folder: Path) -> StepRecord | None:
    record = _read_record(folder / _RECORD_NAME)
    return record and structs.replace(record, folder=folder.name)


def _read_record(path: Path) -> StepRecord | None:
    """None if the file is gone, or was cut short in copying."""
    try:
        document = json.loads(read_bounded(path, _MOST_BYTES))
    except (ValueError, RecursionError):
        return None
    except InputError:
        if os.path.lexists(path):
            raise
        return None
    return _converted(document, StepRecord, path)


def _parts(folder: Path, names: Sequence[str]) -> dict[Path, Manifest]:
    manifests = {folder / f"{name}.npz": _read(folder / f"{name}.json", Manifest) for name in names}
    return {
        path: migrations.current_manifest(manifest, path) for path, manifest in manifests.items()
    }


def _read(path: Path, kind: type[_T]) -> _T:
    try:
        return _converted(json.loads(read_bounded(path, _MOST_BYTES)), kind, path)
    except (ValueError, RecursionError) as error:
        raise _foreign(path, error) from None


def _converted(document: object, kind: type[_T], path: Path) -> _T:
    try:
        return msgspec.convert(document, kind)
    except msgspec.ValidationError as error:
        raise _foreign(path, error) from None


def _foreign(path: Path, error: Exception) -> InputError:
    cause = f"{path} is a file that ampify did not write for a checkpoint: {error}."
    return InputError(cause, "Name another folder.")


def _write_json(path: Path, record: StepRecord) -> None:
    with replacing(path) as partial:
        partial.write_text(_json_text(record))


def _json_text(record: StepRecord) -> str:
    return json.dumps(msgspec.to_builtins(record)) + "\n"
