"""`verify` for a program that is not split. Runs in a child."""

from ...passes.state import stored_inputs
from ...progress import Progress
from ..comparison import Subject, TrainingComparison, TrainingTrial, compare
from ..parameter_files import read_init
from .backend import LocalBackend
from .model import load_model
from .standalone import StandaloneTrainer


def compare_unsplit(trial: TrainingTrial, progress: Progress) -> TrainingComparison:
    original, converted = load_model(trial.original), load_model(trial.converted)
    backend = LocalBackend(StandaloneTrainer(converted, trial.device, keeps_gradients=True))
    given, started = (
        read_init(trial.init, backend.stored) if trial.init else {},
        converted.started(),
    )
    # Converted without --startup, it takes what it lacks from the original's.
    if original.started() and any(v.name not in started for v in stored_inputs(converted.main)):
        old = StandaloneTrainer(original, trial.device)
        old.start({name: array for name, array in given.items() if name in old.stored})
        rates = {rate.name for rate in converted.graph.rates} & started
        given = {n: a for n, a in old.state() if n in backend.stored and n not in rates}
    return compare(Subject(backend, original, given), trial, progress)
