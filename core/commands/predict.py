"""`predict`: an exported model's scores for each sample of some files."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypedDict

import numpy as np

from ..data.batches import BatchSource, open_source
from ..data.data_files import CLIENT, named_paths
from ..data.feeds import Feeds
from ..data.samples import FeedColumn
from ..data.schema import Schema
from ..data.sources import Files
from ..errors import InputError, RunError
from ..execution.child import run_in_child
from ..execution.failures import blaming_data
from ..execution.runtime import Runner
from ..files.overwriting import Output, check_outputs
from ..formats.arrays import values_of
from ..formats.folders import program_inputs
from ..formats.tensors import Array
from ..options import StrPath
from ..options.connection import ConnectionOptions
from ..options.declaration import flag_name
from ..options.predict import PredictOptions
from ..options.train import ReadingOptions, TrainOptions
from ..paddlerec.defaults import scoring_defaults
from ..progress import Progress
from ..report.units import counted
from ..serving.manifest import PartyPart
from ..serving.score_files import ScoreFile, writing_scores
from ..serving.served_model import ServedModel
from ..training.hosts.host import needing_parties_extra
from ..training.roles.evaluator import batch_samples

_BATCH_SIZE = 1024


class PredictReport(TypedDict):
    passed: bool
    # None for a party without the label, which gets no scores.
    output: str | None
    rows: int
    columns: list[str]
    # Between parties, the rows that all have.
    matched_rows: int | None
    bad_lines: int
    runtime: str
    emulated: bool
    notes: list[str]
    warnings: list[str]


@dataclass(frozen=True)
class PredictResult:
    """`report` is what `--json` prints."""

    report: PredictReport
    output: Path | None


def predict(
    served: StrPath,
    data: StrPath | Sequence[StrPath],
    output: StrPath | None = None,
    *,
    progress: Progress | None = None,
    **options: Any,
) -> PredictResult:
    """Writes a row of scores to `output` for each sample of `data`, in their order.

    `options` are the other flags of `ampify predict`.
    """
    settings = PredictOptions.of(data=data, output=output, **options)
    _check_output(Path(served), settings)
    report = run_in_child(score, Path(served), settings, progress=progress or Progress())
    return PredictResult(report, settings.output if report["output"] else None)


def _check_output(served: Path, options: PredictOptions) -> None:
    def is_forced(path: Path) -> bool:
        if not options.force:
            remedy = "Add --force to replace it, or choose another file with -o."
            raise InputError(f"{options.output} exists.", remedy)
        return True

    if options.output is None:
        return
    inputs = [*program_inputs(served), *named_paths(options.data), *options.connection.files]
    check_outputs([Output("-o", options.output, is_forced)], inputs)
    if options.output.suffix.lower() == ".parquet" and not find_spec("pyarrow"):
        raise RunError("writing Parquet needs pyarrow.", "Run `pip install pyarrow`.")


def score(served: Path, options: PredictOptions, progress: Progress) -> PredictReport:
    """The whole command, in the process that may load the runtime."""
    model = ServedModel.read(served)
    if model.manifest.part:
        return _score_with_peers(model, model.manifest.part, options, progress)
    of_parties = ("id_column", "timeout", *ConnectionOptions.declarations())
    if given := [name for name in options.changed() if name in of_parties]:
        cause = f"{flag_name(given[0])} is for one party's part of a model, and {served} is none."
        raise InputError(cause, "Leave it out, or give the export of a party-NAME folder.")
    output, schema = _needed_output(options), model.schema(options.keep)
    job = model.manifest.paddlerec
    reading, job_size = scoring_defaults(job, options.reading, schema.transforms)
    fixed_size = _fixed_batch_size(schema, options.batch_size, job_size)
    data = _open_data(schema, fixed_size, options, reading)
    rows, kept_types = (data.rows, data.kept_types) if isinstance(data, Files) else (None, None)
    runtime, runner = model.load(options.threads)
    batches, results, unknown = data.batches(), model.manifest.results, Counter[str]()
    with (
        progress.task("Scoring", rows) as advance,
        writing_scores(output, results, options.keep, kept_types) as scores,
    ):
        for batch in batches:
            samples = batch_samples(batch)
            size = max(fixed_size or 0, samples)
            feeds = {name: batch[name] for name in schema.names}
            scores.add(batch, _outputs(runner, feeds, samples, size), samples)
            unknown.update(_ids_without_rows(feeds, model.manifest.heights))
            advance(samples, status=counted(scores.rows, "sample"))
        bad_lines = data.bad_lines([batches.cursor])
        if not scores.rows:
            raise InputError("--data gave no sample.", "Check that the data is complete.")
    return PredictReport(
        passed=True,
        output=str(output),
        rows=scores.rows,
        columns=scores.columns,
        matched_rows=None,
        bad_lines=bad_lines,
        runtime=runtime.describe(),
        emulated=model.is_emulated,
        notes=[*data.notes, *(f"the scores of {r.name} are logits" for r in results if r.is_logit)],
        warnings=[*data.warnings, *_warnings(model, scores, bad_lines, unknown)],
    )


def _score_with_peers(
    model: ServedModel, part: PartyPart, options: PredictOptions, progress: Progress
) -> PredictReport:
    """The ids are always kept, since rows that another party lacks get no score."""
    with needing_parties_extra():
        from ..training.parties.joint_scoring import JointScoring
        from ..training.parties.matching import read_own_rows
        from ..training.parties.peers import Peers

    with closing(Peers(part.party, options.connection, options.timeout)) as peers:
        output = _needed_output(options) if peers.leads else None
        kept = [*dict.fromkeys(filter(None, (options.id_column, *options.keep)))] if output else []
        schema = model.schema(kept)
        fixed_size = _fixed_batch_size(schema, options.batch_size)
        size = fixed_size or options.batch_size or TrainOptions.batch_size
        rows = read_own_rows(options.data, schema, size, options.reading, options.id_column)
        runtime, runner = model.load(options.threads)
        unknown = Counter[str]()

        def run(batch: Feeds, samples: int) -> list[Array]:
            feeds = {feed.name: batch[feed.name] for feed in model.program.feeds()}
            unknown.update(_ids_without_rows(feeds, model.manifest.heights))
            return _outputs(runner, feeds, samples, max(fixed_size or 0, samples))

        scoring = JointScoring(part, peers, rows, size, progress)
        if output:
            samples, outputs = scoring.scored(run)
        else:
            scoring.contribute(run)
    results, scores, warnings = model.manifest.results, None, rows.files.warnings
    if output:
        with writing_scores(output, results, kept, rows.files.kept_types) as scores:
            scores.add(samples.batch(), outputs, scoring.matched)
        if left := len(rows.keys) - scoring.matched:
            warnings.append(f"{counted(left, 'row')} that not all parties have got no score")
    elif options.output or options.keep:
        warnings.append(
            f"no file was written: only {peers.leader}, which has the label, gets scores"
        )
    return PredictReport(
        passed=True,
        output=str(output) if output else None,
        rows=scoring.matched,
        columns=scores.columns if scores else [],
        matched_rows=scoring.matched,
        bad_lines=rows.bad_lines,
        runtime=runtime.describe(),
        emulated=model.is_emulated,
        notes=[f"the scores of {r.name} are logits" for r in results if r.is_logit],
        warnings=[*warnings, *_warnings(model, scores, rows.bad_lines, unknown)],
    )


def _needed_output(options: PredictOptions) -> Path:
    if options.output is None:
        raise InputError("the scores need a file.", "Name a .csv or .parquet file with -o.")
    return options.output


def _fixed_batch_size(schema: Schema, given: int | None, of_job: int | None = None) -> int | None:
    """The only one that the model takes, if it has such a one. A job's code may fix one."""
    shapes = [feed.shape for feed in schema.feeds if feed.shape and not feed.lod_level]
    sizes = [shape[0] for shape in shapes]
    fixed = of_job or (max(sizes) if sizes and min(sizes) > 0 else None)
    if fixed and given not in (None, fixed):
        cause = f"the model takes batches of {fixed}, not {given}."
        raise InputError(cause, "Leave --batch-size out.")
    return fixed


def _open_data(
    schema: Schema, fixed_size: int | None, options: PredictOptions, reading: ReadingOptions
) -> BatchSource:
    if any(CLIENT in name for name in options.data):
        raise InputError(f"{CLIENT} is for training.", "Name the files, or give a glob.")
    # A model may see how far a batch is padded, so those batches are as in `train --eval-data`.
    is_padded = any(-1 in (feed.shape or ())[1:] for feed in schema.feeds)
    size = (
        fixed_size or options.batch_size or (TrainOptions.batch_size if is_padded else _BATCH_SIZE)
    )
    if fixed_size:
        # Training would leave out the last, short batch.
        feeds = [
            replace(feed, shape=(-1, *feed.shape[1:]))
            if feed.shape and feed.shape[0] == fixed_size
            else feed
            for feed in schema.feeds
        ]
        schema = replace(schema, feeds=feeds)
    return open_source(options.data, schema, size, reading)


def _outputs(runner: Runner, feeds: Feeds, samples: int, size: int) -> list[Array]:
    """A batch that is short of the model's fixed `size` is filled up with its last sample."""
    if samples < size:
        rows = np.minimum(np.arange(size), samples - 1)
        columns = {name: FeedColumn.of(tensor) for name, tensor in feeds.items()}
        feeds = feeds | {n: c.take(rows).tensor() for n, c in columns.items() if len(c) == samples}
    with blaming_data("the model"):
        outputs = runner.run(feeds)
    return [output[:samples] if output.shape[:1] == (size,) else output for output in outputs]


def _ids_without_rows(feeds: Feeds, heights: Mapping[str, int]) -> dict[str, int]:
    ids = {name: values_of(feeds[name]) for name in heights if name in feeds}
    return {name: int(((own < 0) | (own >= heights[name])).sum()) for name, own in ids.items()}


def _warnings(
    model: ServedModel, scores: ScoreFile | None, bad_lines: int, unknown: Mapping[str, int]
) -> Iterator[str]:
    """`unknown` counts each feed's ids that have no row."""
    if model.is_emulated:
        yield "the model was converted for a GPU, whose low precision was emulated on the CPU"
    if bad_lines:
        yield f"skipped {counted(bad_lines, 'bad line')}, for which the file has no row"
    if scores and scores.rows_not_finite:
        yield f"the scores of {counted(scores.rows_not_finite, 'sample')} are not finite"
    for feed, count in unknown.items():
        if count:
            yield f"{counted(count, 'id')} of {feed} lay outside its table, and read zeros"
