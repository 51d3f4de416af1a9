"""What a training program predicts, and the labels that it is scored against."""

from dataclasses import dataclass, replace
from itertools import takewhile
from typing import NamedTuple

from ..errors import InputError, did_you_mean
from ..ir.dataflow import readers, touched, upstream, written
from ..ir.model import Op, Program, Value
from ..ir.ports import is_gradient

_SCORE_PORTS = ("input", "x", "logits")
_TAKES_LOGITS = ("cross_entropy_with_softmax", "sigmoid_cross_entropy_with_logits")
_METRICS = ("auc", "accuracy")
_OF_AN_ERROR = ("square", "pow", "elementwise_pow", "abs")
_ACTIVATIONS = ("softmax", "sigmoid")
_BEFORE_A_LOG = ("cast", "clip", "scale", "add", "subtract", "reshape", "squeeze")
_OVER_CLASSES = ("softmax", "log_softmax", "cross_entropy", "cross_entropy_with_softmax")
_CHOICES_SHOWN = 12
# A wider tensor is a set of tags or a reconstruction, for which nobody wants an AUC a column.
_MOST_TASKS = 64


@dataclass(frozen=True)
class Scoring:
    """`score` has a column for each class, or one for the positive class."""

    score: Value
    label: Value
    # Whether the score has yet to pass through a sigmoid or a softmax.
    is_logit: bool = False
    # Where several tasks share the two tensors, this task's place along their last axis.
    column: int | None = None
    # Whether the loss is of the difference between score and label.
    is_regression: bool = False


class ScoreNames(NamedTuple):
    """What `--score`, `--label` and `--group` say."""

    score: str | None = None
    label: str | None = None
    group: str | None = None


def chosen_scorings(program: Program, names: ScoreNames) -> list[Scoring]:
    """The one that the user named, of which half may be left to find. Else all that are found."""
    found = find_scorings(program)
    if not (names.score or names.label):
        return found
    score = named_result(program, names.score, "--score") if names.score else None
    label = _named_label(program, names.label) if names.label else None
    # Of several tasks, the one that was meant has this score or label, or one made of it.
    near = [s for s in found if score is s.score or label is s.label] or [
        s for s in found if score and _derives(s.score, score) | _derives(score, s.score)
    ]
    if match := next(iter(near), found[0] if len(found) == 1 else None):
        score, label = score or match.score, label or match.label
    if not score:
        raise InputError("the score of that label is not evident.", choices(program, "--score"))
    if not label:
        raise InputError("the label of that score is not evident.", _label_choices(program))
    activated = (op.kind in (*_ACTIVATIONS, *_TAKES_LOGITS) for op in readers(program)[score])
    is_regression = bool(match and match.is_regression and score is match.score)
    return [Scoring(score, label, any(activated), is_regression=is_regression)]


def binary_tasks(program: Program, scorings: list[Scoring]) -> list[Scoring]:
    """The scorings that can have an AUC, and one for each column where tasks share a tensor."""
    read_by, found = readers(program), []
    for scoring in scorings:
        score, shape = scoring.score, scoring.score.shape or ()
        width = shape[-1] if len(shape) > 1 else 1
        around = (op for op in (score.producer, *read_by[score]) if op)
        is_over_classes = any(op.kind in _OVER_CLASSES for op in around)
        label_shape = scoring.label.shape or ()
        has_label_each = len(label_shape) == len(shape) and label_shape[-1:] == shape[-1:]
        if 1 < width <= _MOST_TASKS and has_label_each and not is_over_classes:
            found += [replace(scoring, column=column) for column in range(width)]
        elif width <= 2:
            found.append(scoring)
    return found


def named_result(program: Program, name: str, flag: str) -> Value:
    known = _results_by_name(program)
    if name not in known:
        hint = did_you_mean(name, (value.name for value in sample_results(program)))
        raise InputError(f"the forward pass computes no {name}.", hint + choices(program, flag))
    return known[name]


def choices(program: Program, flag: str) -> str:
    """A remedy that lists the likeliest predictions."""
    values = dict.fromkeys([*predictions(program), *reversed(sample_results(program))])
    lines = (
        f"\n  {value.name}: {value.producer and value.producer.type} {list(value.shape or ())}"
        for value in list(values)[:_CHOICES_SHOWN]
    )
    return f"Choose with {flag}. `ampify inspect --ops` lists more than these:{''.join(lines)}"


def _results_by_name(program: Program) -> dict[str, Value]:
    """Where a name is written twice, it means the later value."""
    return {value.name: value for op in forward_ops(program) for value in op.results()}


def _named_label(program: Program, name: str) -> Value:
    read_by = readers(program)
    known = {feed.name: feed for feed in program.feeds() if read_by[feed]}
    if label := known.get(name) or _results_by_name(program).get(name):
        return label
    remedy = did_you_mean(name, known) + _label_choices(program)
    raise InputError(f"the program reads no {name}.", remedy)


def _label_choices(program: Program) -> str:
    feeds = (label_feeds(program) or program.feeds())[:_CHOICES_SHOWN]
    return f"Choose with --label, such as {', '.join(feed.name for feed in feeds)}."


def _derives(value: Value, source: Value) -> bool:
    return source.producer in upstream([value])


def find_scorings(program: Program) -> list[Scoring]:
    """What the `auc` ops read, or without one, what the losses do. One for each task."""
    ops, learned = forward_ops(program), _learned(program)
    found = _labelled([op for op in ops if op.kind == "auc"], learned)
    found = found or _labelled([op for op in ops if op.kind not in _METRICS], learned)
    regressions = _regressions(program, learned)
    if not found:
        return regressions or _written_out(program, learned)
    # Beside other tasks, only an error against labels of its own is one: not a reconstruction's.
    taken = set(needed_by(program, [scoring.score for scoring in found + regressions]))
    taken.update(needed_by(program, [scoring.label for scoring in found]))
    return found + [r for r in regressions if taken.isdisjoint(needed_by(program, [r.label]))]


def task_names(program: Program, scorings: list[Scoring]) -> list[str]:
    """Each task's label feeds. Tasks that share those are numbered, as in `labels[1]`."""
    names = []
    for scoring in scorings:
        own = set(needed_by(program, [scoring.label])) - set(needed_by(program, [scoring.score]))
        feeds = [feed.name for feed in program.feeds() if feed in own]
        names.append("+".join(feeds) or "task")
    return [
        name if names.count(name) == 1 else f"{name}[{names[:place].count(name)}]"
        for place, name in enumerate(names)
    ]


def label_feeds(program: Program) -> list[Value]:
    """The feeds that the losses and metrics need, and no score does."""
    ops, learned = forward_ops(program), _learned(program)
    found = find_scorings(program)
    for_scores = needed_by(program, [scoring.score for scoring in found])
    labels = needed_by(program, [scoring.label for scoring in _labelled(ops, learned) + found])
    return [feed for feed in labels if feed not in for_scores]


def needed_by(program: Program, values: list[Value]) -> list[Value]:
    """The feeds from which `values` are computed."""
    read = {*values, *(value for op in upstream(values) for value in touched(op))}
    return [feed for feed in program.feeds() if feed in read]


def predictions(program: Program) -> list[Value]:
    """The results that a served model could return. One alone is the evident choice."""
    read_by = readers(program)
    found = []
    for scoring in find_scorings(program):
        # A model that trains on logits often computes the probabilities beside them.
        beside = [op for op in read_by[scoring.score] if op.kind in _ACTIVATIONS]
        found.append(beside[0].results()[0] if scoring.is_logit and beside else scoring.score)
    return list(dict.fromkeys(found))


def sample_results(program: Program) -> list[Value]:
    """Every tensor of the forward pass that the weights make for each sample without a label."""
    learned = _learned(program)
    labelled = _downstream(program, set(label_feeds(program)))
    fed = _downstream(program, set(program.feeds()))
    results = (value for op in forward_ops(program) for value in op.results()[:1])
    return [
        value
        for value in results
        if value in learned and value in fed and value not in labelled
        if value.is_float and value.size != 1 and not value.cell.persistable
    ]


def forward_ops(program: Program) -> list[Op]:
    """The ops up to the first gradient, and the metrics that were added after minimize()."""
    ops = program.body.ops
    early = list(takewhile(lambda op: not is_gradient(op), ops))
    metrics = [op for op in ops[len(early) :] if op.kind in _METRICS]
    late = upstream(value for op in metrics for value in op.operands()).union(metrics)
    return early + [op for op in ops[len(early) :] if op in late]


def _downstream(program: Program, values: set[Value]) -> set[Value]:
    for op in program.body.ops:
        if not values.isdisjoint(touched(op)):
            values.update(written(op))
    return values


def _learned(program: Program) -> set[Value]:
    return _downstream(program, {v for v in program.inputs if v.cell.persistable and v.is_float})


def _labelled(ops: list[Op], learned: set[Value]) -> list[Scoring]:
    found: dict[Value, Scoring] = {}
    for op in ops:
        score, label = next(filter(None, map(op.input, _SCORE_PORTS)), None), op.input("label")
        if score and label and score in learned and label not in learned:
            is_logit = op.kind in _TAKES_LOGITS and op.attrs.get("use_softmax", True)
            found.setdefault(score, Scoring(score, _unsmoothed(label), bool(is_logit)))
    return list(found.values())


def _unsmoothed(label: Value) -> Value:
    for op in upstream([label], lambda op: op.kind in ("cast", "label_smooth")):
        if op.kind == "label_smooth":
            return op.inputs["label"][0]
    return label


def _regressions(program: Program, learned: set[Value]) -> list[Scoring]:
    """A squared or absolute error has no op of its own."""
    read_by, fed = readers(program), _downstream(program, set(program.feeds()))
    found = []
    for op in (op for op in forward_ops(program) if op.kind == "subtract"):
        scores = [value for value in op.operands() if value in learned]
        labels = [value for value in op.operands() if value in fed and value not in learned]
        if scores and labels and any(r.kind in _OF_AN_ERROR for r in read_by[op.results()[0]]):
            found.append(Scoring(scores[0], labels[0], is_regression=True))
    return found


def _written_out(program: Program, learned: set[Value]) -> list[Scoring]:
    """A cross-entropy may be written as the label times the logarithm of a probability."""
    found: dict[Value, Scoring] = {}
    for op in (op for op in forward_ops(program) if op.kind == "multiply"):
        given = [value for value in op.operands() if value not in learned]
        near = upstream(op.operands(), lambda op: op.kind in ("log", *_BEFORE_A_LOG))
        if not (given and any(op.kind == "log" for op in near)):
            continue
        sources = {v.producer for op in near for v in op.operands() if v in learned}
        scores = [op.results()[0] for op in sources if op and op.kind in _ACTIVATIONS]
        labels = needed_by(program, given)
        if len(scores) == len(labels) == 1:
            found.setdefault(scores[0], Scoring(scores[0], labels[0]))
    return list(found.values())
