"""Runs the candidates of `--target auto` on the user's feeds, and picks the fastest right one."""

import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from ...data.feeds import Feeds, read_feeds
from ...errors import AmpifyError, CheckError
from ...execution.child import activity
from ...execution.deployed import FILE_RUNTIMES, Predictor
from ...execution.executor import Executor
from ...execution.failures import REFUSALS, as_ampify_error, paddle_cause
from ...execution.runtime import Runner
from ...formats.programs import read_program
from ...ir.dtypes import BF16, FP16, FP32
from ...progress import Progress
from ...report.schema import CandidateEntry
from ...report.units import counted, share
from ...targets.auto import CANDIDATES, HALF, ORIGINAL, Candidate
from .agreement import OutputScorer, Scores, total
from .candidates import Trials
from .evidence import Evidence
from .goal import Goal, Limits
from .inner_scores import Rankings
from .latency import Timing, time_in_turns
from .measures import TOLERANCES
from .running import SavedModel, load_original, run_on_file

_SECONDS_EACH = 1.0
# The models are timed on a few of the files, spread evenly, since each round runs them all.
_MOST_TIMED_FILES = 4
# Fewer cannot show that 99% of them stay the same.
_ENOUGH_ANSWERS = 100


@dataclass(frozen=True)
class ChosenRuntime:
    winner: Candidate
    # Every candidate that was considered, in the order of how much it changes.
    entries: list[CandidateEntry]
    uses_onednn: bool
    warnings: list[str]


def choose(
    models: Mapping[str, SavedModel | str],
    obstacles: Mapping[str, str],
    files: list[Path],
    goal: Goal,
    threads: int,
    progress: Progress,
) -> ChosenRuntime:
    """Runs in a child process.

    `models` has the model in each precision, or why there is none. `obstacles` says, by name,
    why a runtime or a candidate cannot be tried.
    """
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        contest = _Contest(models, files, goal, threads, Path(folder))
        with progress.task("Running the original", len(files)) as advance:
            for file in files:
                contest.run_original(file)
                advance()
        if failures := contest.evidence.failures():
            raise CheckError(f"{failures[0]}.", "Nothing was written. Check the files in --inputs.")
        for candidate in CANDIDATES[1:]:
            cause = obstacles.get(candidate.runtime) or obstacles.get(candidate.name)
            # Full-size weights are no faster, so they only stand in for half-size ones that fail.
            if candidate.precision != FP32 or not (
                candidate.runtime in obstacles or contest.has(candidate.runtime, HALF)
            ):
                with progress.task(f"Checking {candidate.title}"), activity(trying(candidate)):
                    contest.enter(candidate, cause)
        with progress.task("Timing the candidates") as advance:
            timings = time_in_turns(
                contest.workloads(), _SECONDS_EACH * len(contest.runners), threads, advance
            )
    timed = dict(zip(contest.runners, timings, strict=True))
    for candidate, timing in timed.items():
        contest.entries[candidate]["latency_ms"] = timing.milliseconds
    winner, warnings = _least_changed_of_the_fastest(timed), list(contest.evidence.warnings())
    if not all(timing.is_steady for timing in timings):
        warnings.append("the timings varied widely; convert again when the machine is less busy")
    answers = contest.fewest_answers
    if winner.precision == BF16 and answers is not None and answers < _ENOUGH_ANSWERS:
        warnings.append(
            f"bfloat16 was judged on only {counted(answers, 'answer')}; give more inputs, to see "
            "whether it changes others"
        )
    uses_onednn = contest.predictor.uses_onednn is not False
    return ChosenRuntime(winner, list(contest.entries.values()), uses_onednn, warnings)


def trying(candidate: Candidate) -> str:
    """What the child process was doing, should it crash."""
    return f"trying {candidate.title}"


def _least_changed_of_the_fastest(timed: Mapping[Candidate, Timing]) -> Candidate:
    """The first that no other clearly beats. `timed` is in the order of how much each changes."""
    unbeaten = (
        candidate
        for candidate, timing in timed.items()
        if not any(other.is_clearly_faster_than(timing) for other in timed.values())
    )
    return next(unbeaten, ORIGINAL)


class _Contest:
    """`runners` are the candidates that are still in it, loaded."""

    def __init__(
        self,
        models: Mapping[str, SavedModel | str],
        files: list[Path],
        goal: Goal,
        threads: int,
        folder: Path,
    ) -> None:
        self._models, self._files, self._goal, self._folder = models, files, goal, folder
        original = models[FP32]
        assert isinstance(original, SavedModel)
        self._program = read_program(original.path)
        self._rankings = Rankings(
            self._program, lambda: Executor().load(self._program, original.weights)
        )
        self.predictor = Predictor(threads)
        # Of any output that decides something.
        self.fewest_answers: int | None = None
        self.runners = {ORIGINAL: load_original(self.predictor, self._program, original.weights)}
        self.entries = {ORIGINAL: _entry(ORIGINAL)}
        self.entries[ORIGINAL].update({"bytes": _size(original), "error": 0.0, "agreement": 1.0})

    def run_original(self, file: Path) -> None:
        _, expected = run_on_file(self.runners[ORIGINAL], self._program, file)
        if file is self._files[0]:
            scorer = OutputScorer(self._program, expected, self._goal.metric)
            self._trials = Trials(self._program, scorer, self._folder, self._rankings)
            self.evidence = Evidence(scorer)
        self._trials.add(file, expected)
        self.evidence.add(file, expected)

    def has(self, runtime: str, precision: str) -> bool:
        return Candidate(runtime, precision) in self.runners

    def enter(self, candidate: Candidate, obstacle: str | None) -> None:
        entry = self.entries[candidate] = _entry(candidate)
        model = obstacle or self._models[candidate.precision]
        if isinstance(model, str):
            entry["dropped"] = model
            return
        try:
            runner, entry["bytes"] = self._load(candidate, model)
            scores = total(self._trials.score(runner, file) for file in self._files)
        except (AmpifyError, ImportError) as failure:
            entry["dropped"] = as_ampify_error(failure).cause.removesuffix(".")
            return
        except REFUSALS as refusal:
            entry["dropped"] = f"it cannot run on these feeds: {paddle_cause(str(refusal))}"
            return
        entry["error"], entry["agreement"] = scores.error, scores.agreement
        limits = self._goal.limits(TOLERANCES[BF16 if candidate.precision == BF16 else FP16])
        entry["dropped"] = _shortfall(scores, limits, is_rounded=candidate.precision != FP32)
        if entry["dropped"] is None:
            self.runners[candidate] = runner
            counts = [score.answers for score in scores.outputs if score.has_decisions]
            self.fewest_answers = min(counts, default=None)

    def _load(self, candidate: Candidate, model: SavedModel) -> tuple[Runner, int]:
        """From the file that the user would be given. Returns its size too."""
        program = read_program(model.path)
        if candidate.exported_file is None:
            return self.predictor.load(program, model.weights), _size(model)
        path = self._folder / candidate.name / candidate.exported_file
        path.parent.mkdir()
        runtime = FILE_RUNTIMES[path.suffix](self.predictor.threads)
        runtime.export(program, model.weights, path, {})
        size = sum(file.stat().st_size for file in path.parent.iterdir())
        return runtime.open(path, self._program), size

    def workloads(self) -> list[tuple[Runner, list[Feeds]]]:
        step = -(-len(self._files) // _MOST_TIMED_FILES)
        cases = [read_feeds(file, self._program.feeds()) for file in self._files[::step]]
        return [(runner, cases) for runner in self.runners.values()]


def _entry(candidate: Candidate) -> CandidateEntry:
    return {
        "name": candidate.name,
        "title": candidate.title,
        "runtime": candidate.runtime,
        "latency_ms": None,
        "bytes": None,
        "error": None,
        "agreement": None,
        "dropped": None,
    }


def _size(model: SavedModel) -> int:
    return sum(path.stat().st_size for path in (model.path, *model.weights.paths()))


def _shortfall(scores: Scores, limits: Limits, is_rounded: bool) -> str | None:
    if flaws := [score.flaw for score in scores.outputs if score.flaw]:
        return f"an output {flaws[0]}"
    if scores.error > limits.tolerance:
        return f"its error of {scores.error:.3g} is above the tolerance of {limits.tolerance:g}"
    # By default `verify` lets near ties and a handful of changes pass. Here nothing is let off for
    # rounding, since float32 is always to be had.
    decided = [score.agreement for score in scores.outputs if score.has_decisions]
    is_short = is_rounded and min(decided, default=1) < limits.min_agreement
    if is_short or not limits.keeps_answers(scores):
        return f"its agreement of {share(scores.agreement)} is below {share(limits.min_agreement)}"
    return None
