"""Looks inside both programs: for faults that the outputs hide, and for the cause of an error."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

from ...data.feeds import Feeds
from ...errors import AmpifyError
from ...execution.failures import paddle_cause
from ...formats.tensors import Array
from ...ir.model import Value
from ...report.units import counted
from ...report.verdict import CulpritEntry
from .agreement import OutputScorer, Scores
from .blame import Contrast, pair_ops
from .inner_scores import hidden_errors
from .probes import Observer
from .rounded_weights import RoundedWeights
from .running import Model
from .tripwires import SoftmaxRows, Tripwire, softmaxes

# The scores behind an output may have this many times its tolerance, since it hides some error.
_HIDDEN_TOLERANCES = 5


class Diagnosis:
    """It runs both in Paddle's executor, whatever their target."""

    def __init__(self, original: Model, converted: Model) -> None:
        self._original, self._converted = original, converted
        old, new = ([v.name for v in model.program.feeds()] for model in (original, converted))
        self._names = dict(zip(old, new, strict=True))
        self._tripwire: Tripwire | None = None
        # Tensors that hold an infinity in the original too, as masks do.
        self._excused: set[Value] = set()
        self._has_warned = self._is_blind = False
        self.culprit: CulpritEntry | None = None
        self.file: Path | None = None
        self.failures: list[str] = []
        self.warnings: list[str] = []

    def renamed(self, feeds: Feeds) -> Feeds:
        return {self._names[name]: tensor for name, tensor in feeds.items()}

    def check(self, file: Path | None, feeds: Feeds) -> None:
        """For a NaN or an infinity that the outputs do not show."""
        if self.failures or self._is_blind:
            return
        with self._looking():
            is_tripped = not self._has_warned and self._trips(feeds)
            if is_tripped or self._has_warned or self._excused:
                self.failures += self._lost_rows(feeds)
            if not (is_tripped or self.failures):
                return
            contrast = self._contrast(feeds)
            overflow = contrast.first_overflow()
            if self.failures:
                self.culprit, self.file = overflow, file
            elif overflow:
                self._has_warned = True
                self.warnings.append(f"the outputs are finite, but {overflow['text']}")
            else:
                sights = contrast.got.items()
                self._excused.update(v for v, s in sights if (s.has_nan | s.has_infinity).any())

    def look_behind(self, places: list[int], feeds: Feeds, tolerance: float) -> None:
        """For an error that the outputs at `places` hide, being constant, saturated or empty."""
        limit, names = _HIDDEN_TOLERANCES * tolerance, self._original.program.fetches()
        with self._looking():
            runs = (self._original, feeds), (self._converted, self.renamed(feeds))
            self.failures += [
                f"the output {names[place][0]} says little on these inputs, and the scores that "
                f"it is made from have an error of {found:.3g}, above {limit:g}. Give --inputs "
                "on which it varies, to `convert` too"
                for place, found in hidden_errors(places, *runs).items()
                if found > limit
            ]

    def _trips(self, feeds: Feeds) -> bool:
        self._tripwire = self._tripwire or Tripwire(self._converted.in_executor, self._excused)
        return self._tripwire.trips(self.renamed(feeds))

    def blame(
        self, file: Path | None, feeds: Feeds, scorer: OutputScorer, scores: Scores, limit: float
    ) -> None:
        """Finds the culprit. Within the tolerance `limit`, only rounded weights can be one."""
        with self._looking():
            weights = RoundedWeights(self._original, self._converted, scorer, feeds)
            culprit = weights.culprit(scores.error)
            if scores.error > limit:
                errors = [score.error for score in scores.outputs]
                culprit = culprit or self._contrast(feeds).culprit(errors, limit)
                self.failures = self.failures or list(self._lost_rows(feeds))
            if culprit:
                self.culprit, self.file = culprit, file

    def in_executor(self, feeds: Feeds) -> tuple[list[Array], list[Array]] | None:
        """The outputs of the original and of the conversion, if the executor can run both."""
        with self._looking():
            old, new = self._original.in_executor, self._converted.in_executor
            return old.run(feeds), new.run(self.renamed(feeds))
        return None

    @cached_property
    def _new_rows(self) -> SoftmaxRows:
        return SoftmaxRows(self._converted.in_executor)

    @cached_property
    def _old_rows(self) -> SoftmaxRows:
        return SoftmaxRows(self._original.in_executor)

    def _lost_rows(self, feeds: Feeds) -> Iterator[str]:
        original, converted = self._original, self._converted
        if not any(softmaxes(converted.program)):
            return
        now = self._new_rows.counts(self.renamed(feeds))
        if not any(now.values()):
            return
        before, numbers = self._old_rows.counts(feeds), original.program.numbered()
        pairs = pair_ops(original.program, converted.program)
        for op, count in now.items():
            twin = pairs.get(op, op)
            if (new := count - before.get(twin, 0)) > 0:
                name = f"op {numbers[twin]} ({op.type})" if twin in numbers else f"a {op.type}"
                yield (
                    f"{name} reads {counted(new, 'row')} of -inf, or with NaN or +inf, that the "
                    "original does not have: Paddle's CPU kernel hides that, and a GPU's need not"
                )
                return

    def _contrast(self, feeds: Feeds) -> Contrast:
        self._tripwire = None  # its program is as large as the observers'
        old, new = self._original.in_executor, self._converted.in_executor
        sights = Observer(old).observe(feeds), Observer(new).observe(self.renamed(feeds))
        return Contrast(old.program, new.program, *sights)

    @contextmanager
    def _looking(self) -> Iterator[None]:
        try:
            yield
        except AmpifyError:
            raise
        except Exception as failure:  # Paddle raises many kinds, and the verdict stands
            if not self._is_blind:
                cause = paddle_cause(str(failure))
                self.warnings.append(f"the tensors inside could not be read: {cause}")
            self._is_blind = True
