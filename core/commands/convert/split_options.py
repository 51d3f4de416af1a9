"""Which of a split's options go together."""

from collections.abc import Sequence

from ...errors import InputError
from ...options import SPLIT_OPTIONS, ConvertOptions

_NOT_FOR_PARTIES = ("servers", "trainers", "mode", "k_steps", "heter", "stage_workers", "endpoints")


def changed_flags(options: ConvertOptions, names: Sequence[str]) -> list[str]:
    """The flags among `names` that are not at their defaults."""
    defaults = ConvertOptions()
    changed = (name for name in names if getattr(options, name) != getattr(defaults, name))
    return [f"--{name.replace('_', '-')}" for name in changed]


def check_split_options(options: ConvertOptions) -> None:
    if not options.splits and (flags := changed_flags(options, SPLIT_OPTIONS)):
        raise InputError(f"{flags[0]} needs --servers.", "Say how many servers to split between.")
    _check_cut(options)
    _check_cache(options)
    _check_federation(options)


def _check_cache(options: ConvertOptions) -> None:
    if options.cache_staleness and not options.cache_rows:
        raise InputError("--cache-staleness needs --cache-rows.", "Add it, or leave both out.")
    if not options.cache_rows:
        return
    if options.runtime != "ray":
        cause = "--cache-rows runs on Ray: Paddle's own servers do not hand out optimizer state."
        raise InputError(cause, "Leave --runtime out.")
    if flags := changed_flags(options, ("heter", "party")):
        cause = f"--cache-rows is for a trainer that makes the whole step, and {flags[0]} cuts it."
        raise InputError(cause, "Leave one of them out.")
    if options.mode not in ("sync", "async", "auto"):
        cause = (
            f"--cache-rows does not apply: in {options.mode} mode a trainer has its rows already."
        )
        raise InputError(cause, "Leave it out, or use --mode async.")
    if options.mode == "sync" and options.trainers > 1:
        raise InputError(
            "--cache-rows would hide a trainer's updates from the others, which sync mode forbids.",
            "Use --mode async, or --trainers 1.",
        )


def _check_federation(options: ConvertOptions) -> None:
    if options.mode != "federated":
        for flag in changed_flags(options, ("private", "remote_tables", "clients_per_round")):
            raise InputError(f"{flag} needs --mode federated.", "Add it, or leave the option out.")
    elif options.runtime == "fleet":
        raise InputError(
            "--mode federated is not for --runtime fleet: Paddle's servers add each trainer's "
            "change as it arrives, unweighted, and hold a copy of every parameter.",
            "Use --runtime ray.",
        )
    elif options.heter:
        cause = "--mode federated updates a client's own copy, and no stage has a whole one."
        raise InputError(cause, "Leave out --heter, or use --mode sync or async.")
    elif (options.clients_per_round or 0) > options.trainers:
        cause = f"--clients-per-round is above the {options.trainers} of --trainers."
        raise InputError(cause, "Each trainer is one client: raise --trainers.")


def _check_cut(options: ConvertOptions) -> None:
    if not options.heter and (
        options.stage_workers or any(r.stage is not None for r in options.region)
    ):
        given = "--stage-workers" if options.stage_workers else "a region's stage"
        raise InputError(f"{given} needs --heter.", "Add it, to cut the program into stages.")
    if options.micro_batches and not (options.heter or options.party):
        raise InputError("--micro-batches needs --heter or --party.", "Add one, or leave it out.")
    foreign = changed_flags(options, _NOT_FOR_PARTIES)
    if options.party and foreign:
        raise InputError(
            f"{foreign[0]} does not apply with --party.",
            "Leave it out: each party is one process that keeps its own parameters.",
        )
