"""`verify` for a program that is not split. Runs in a child."""

from functools import partial

from ...ir.dtypes import FP16
from ...passes.lazy_adam import avoid_sparse_adam
from ...passes.state import stored_inputs
from ...progress import Progress
from ...training.model_files import load_model
from ...training.roles.standalone import StandaloneTrainer
from ...training.strategies.one_process import OneProcessStrategy, describe_unsplit
from .deviations import TrainingComparison
from .replay import Subject, TrainingTrial, compare


def compare_unsplit(trial: TrainingTrial, progress: Progress) -> TrainingComparison:
    converted = load_model(trial.converted)
    original = load_model(trial.original, trial.options, converted.transforms)
    hashed = converted.hash_tables()
    avoid_sparse_adam(converted.main)
    trainer = StandaloneTrainer(converted, trial.device, keeps_gradients=True, hashed=hashed)
    job = describe_unsplit(trainer)
    init = trial.read_init(job)
    given, started = init.given, converted.started()
    # Converted without --startup, it takes what it lacks from the original's.
    if original.started() and any(v.name not in started for v in stored_inputs(converted.main)):
        old = StandaloneTrainer(original, trial.device, hashed=())
        old.start({name: array for name, array in given.items() if name in old.stored})
        rates = {rate.name for rate in converted.graph.rates} & started
        given = {n: a for n, a in old.state() if n in trainer.stored and n not in rates}
    resumes = bool(original.saved or converted.saved)
    start = partial(OneProcessStrategy, trainer)
    subject = Subject(job, start, original, given, resumes=resumes, rows=init.rows)
    found = compare(subject, trial, progress)
    found.stale = trainer.stale()
    found.underflowing = {
        p.name
        for p in converted.graph.parameters
        if p.optimizer and p.optimizer.inputs["grad"][p.position].dtype == FP16
    }
    return found
