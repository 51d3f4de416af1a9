"""Matches a run's files with those that its checkpoint has seen, so each sample is used once."""

from collections.abc import Mapping
from dataclasses import replace

from ..errors import InputError
from ..options.train import ReadingOptions
from .epochs import Assignment, Epoch, Shuffle
from .position import FileRecord, Position
from .ranges import Ranges
from .readers import PROBED_ROWS, DataFile


def continued(
    position: Position,
    files: Mapping[str, DataFile],
    options: ReadingOptions,
    shuffle: Shuffle | None = None,
) -> Position:
    """Where a run on `files`, given by their keys, starts. Its `files` are those, in order."""
    before = _earlier_records(position, files)
    new_keys = {record.key: key for key, record in before.items()}
    unfinished = []
    for epoch in position.unfinished:
        _check_files_given(epoch, position, new_keys, options)
        if any(key in new_keys for key in epoch.files):
            _check_order(epoch, options)
            unfinished.append(replace(epoch, files=tuple(new_keys.get(k, "") for k in epoch.files)))
    for key, record in before.items():
        if files[key].rows != record.rows:
            _check_no_shift(record, files[key], position)
        if files[key].rows > record.rows:
            unfinished += _epochs_of_added_rows(record, key, files[key].rows, shuffle)
    epochs = position.earlier_files | {r.key: r.epochs for r in position.files if r.epochs}
    epochs |= {key: record.epochs for key, record in before.items()}
    records = tuple(
        FileRecord(key, str(file.path), file.rows, epochs.get(key, 0), file.probes, file.last_probe)
        for key, file in files.items()
    )
    paths = {record.path for record in records}
    others = (r for r in (*position.other_files, *position.files) if r.path not in paths)
    is_same_data = before and (unfinished or len(before) == len(files))
    return replace(
        position,
        files=records,
        unfinished=tuple(unfinished),
        epochs=options.epochs or 1,
        slots=options.slots,
        bad_lines=position.bad_lines if is_same_data else 0,
        earlier_files={key: count for key, count in epochs.items() if key not in files},
        other_files=tuple(r for r in others if r.epochs and r.key not in new_keys),
    )


def _earlier_records(position: Position, files: Mapping[str, DataFile]) -> dict[str, FileRecord]:
    """By its present key, what was last known of each file. It may have been changed since."""
    found = {record.key: record for record in position.files if record.key in files}
    known = (*position.other_files, *position.files)
    gone = {record.path: record for record in known if record.key not in files}
    in_use = {key for epoch in position.unfinished for key in epoch.files}
    # A mended copy may lie elsewhere. Any other file at a new path is new data.
    by_first_row = {record.probes[:1]: record for record in gone.values() if record.key in in_use}
    for key, file in files.items():
        if key in found or key in position.earlier_files:
            continue
        record = gone.get(str(file.path)) or by_first_row.get(file.probes[:1])
        if record and record.path in gone:
            matches = _probe_matches(record, file)
            if 2 * sum(matches) > len(matches):
                found[key] = gone.pop(record.path)
    return found


def _probe_matches(record: FileRecord, file: DataFile) -> list[bool]:
    return [a == b for a, b in zip(record.probes, file.probes, strict=False)]


def _check_files_given(
    epoch: Epoch, position: Position, given: Mapping[str, str], options: ReadingOptions
) -> None:
    """Beyond the epochs that were asked for, a job that --steps has ended owes the data nothing."""
    if options.skip_unfinished or epoch.number >= position.epochs:
        return
    for key in epoch.files:
        if key and key not in given and len(_rows_left(epoch, key)):
            path = next(record.path for record in position.files if record.key == key)
            raise InputError(
                f"the checkpoint stopped with {sum(epoch.counts_left()):,} samples of an epoch "
                f"unused, and --data no longer has {path} as it was.",
                "Add that data to --data, and the job will finish it first. To go on without it, "
                "give --skip-unfinished.",
            )


def _rows_left(epoch: Epoch, key: str) -> Ranges:
    """The rows of that file that may be unused: after a shuffle, any of them."""
    place = epoch.files.index(key)
    first, rows = sum(epoch.rows[:place]), epoch.rows[place]
    if epoch.shuffle:
        return Ranges.of([(0, rows)])
    return epoch.samples_left().within(first, first + rows)


def _check_order(epoch: Epoch, options: ReadingOptions) -> None:
    seed = epoch.shuffle.seed if epoch.shuffle else None
    if seed != (options.seed if options.shuffle else None):
        raise InputError(
            "the checkpoint stopped within an epoch of this data, which had another order.",
            "Resume with no --shuffle."
            if seed is None
            else f"Resume with --shuffle --seed {seed}.",
        )


def _check_no_shift(record: FileRecord, file: DataFile, position: Position) -> None:
    """A position counts rows, so none may have been added or removed among the used ones."""
    matches = _probe_matches(record, file)
    has_grown = file.rows > record.rows
    if not record.epochs or (has_grown and all(matches) and file.has_probe(record)):
        return
    epochs = [epoch for epoch in position.unfinished if record.key in epoch.files]
    if not epochs and not has_grown:
        return

    def is_change_behind_used_rows(epoch: Epoch) -> bool:
        left = _rows_left(epoch, record.key)
        used = record.rows - len(left)
        if epoch.shuffle or left.bounds() != ((used, record.rows),):
            return not len(left) and not has_grown
        # The line that stopped a job is unused, unless the job had skipped others before it.
        probed = sum(row < used for row in PROBED_ROWS) + bool(position.bad_lines and used)
        return all(matches[:probed]) and (probed <= len(matches) or not position.bad_lines)

    if not epochs or not all(map(is_change_behind_used_rows, epochs)):
        raise InputError(
            f"{file.path} has {file.rows:,} samples, and had {record.rows:,} at the checkpoint, "
            "so it is no longer known which of them are used.",
            "Put the file back as it was. Mend bad lines where they stand, or skip them with "
            "--max-bad-lines, and give new samples a file of their own.",
        )


def _epochs_of_added_rows(
    record: FileRecord, key: str, rows: int, shuffle: Shuffle | None
) -> list[Epoch]:
    """The rows behind a file's old end make up the epochs that they have missed."""
    shard, places = ((record.rows, rows),), ((0, rows - record.rows),)
    unused = Assignment(batch_size=1, smallest_batch=1, in_turn=True, used=(0,))
    return [
        Epoch(number, (key,), (rows,), (shard,), shuffle, places, unused)
        for number in range(record.epochs)
    ]
