"""Which options go with which, and with which kind of input. The first broken rule is reported.

What depends on a program's contents, such as a table that cannot be cached, is for the code that
reads the program to refuse.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, Literal

from ..errors import InputError
from .connection import ConnectionOptions
from .convert import ConvertOptions, FederationOptions, SplitOptions, UpdateOptions
from .declaration import AnyOptions, flag_name
from .train import ClientOptions, FleetOptions, HashTableOptions, RayOptions, TrainOptions
from .verify import TrainingRunOptions, VerifyOptions

InputKind = Literal[
    "inference",
    "training",
    "several programs",
    # What `train` is given.
    "no split",
    "ray",
    "fleet",
    "no parties",
    "all parties",
    # The folder of a side that runs its own command, and any other.
    "tls",
    "no tls",
    "no label",
    "no federation",
    # A federated split: as a trial in one command, or as one of its sides.
    "all clients",
    "federated server",
    "federated client",
    "no hash tables",
]


@dataclass(frozen=True)
class Conflict(Generic[AnyOptions]):
    """Refuses any of `options` that is not at its default, if `when` holds and the input is `on`.

    `cause` may name the {flag}, the {input}'s path, and any other option's value.
    """

    options: Sequence[str]
    cause: str
    remedy: str = "Leave it out."
    when: Callable[[AnyOptions], object] = lambda _: True
    on: InputKind | None = None
    # The option would change nothing. In a config file, which may serve several models or have
    # been written by an earlier conversion, that is only a warning.
    is_harmless: bool = False


_USE_RAY = "Use --runtime ray, which can do that."
_USE_INFERENCE = "Leave it out, or give the model that was saved for inference."
_NOT_TRAINING = "Give the main program that was saved after the optimizer's minimize()."
_NO_LOSS_SCALE = "Paddle's servers can neither share a loss scale nor skip an overflowing step"
_SCALE_SETTINGS = (
    "init_loss_scaling",
    "incr_every_n_steps",
    "decr_every_n_nan_or_inf",
    "incr_ratio",
    "decr_ratio",
)


def _on_fleet(o: ConvertOptions) -> bool:
    return o.split.runtime == "fleet"


def _is_auto(o: ConvertOptions) -> bool:
    return o.precision.target == "auto"


def _merges(o: ConvertOptions) -> bool:
    return o.split.mode in ("geo", "federated")


CONVERT: list[Conflict[ConvertOptions]] = [
    # What an option needs beside it
    Conflict(
        ["learning_rate"],
        "{flag} would have no effect, since a piecewise --lr-schedule names every rate.",
        when=lambda o: "piecewise" in (o.update.lr_schedule or ""),
        is_harmless=True,
    ),
    Conflict(
        ["tolerance", "min_agreement", "metric"],
        "{flag} needs --inputs.",
        "Give the data to measure it on.",
        when=lambda o: not o.calibration.inputs,
    ),
    Conflict(
        [*SplitOptions.declarations()],
        "{flag} needs --servers.",
        "Say how many servers to split between.",
        when=lambda o: not o.split.splits,
    ),
    # --target auto
    Conflict(
        ["threads", "candidate", "onednn"],
        "{flag} has no effect without --target auto.",
        when=lambda o: o.precision.target != "auto",
        is_harmless=True,
    ),
    Conflict(
        ["target"],
        "--target auto needs --inputs.",
        "Give some feeds to time and compare the candidates on; `ampify record` collects them.",
        when=lambda o: _is_auto(o) and not (o.calibration.inputs or o.auto.candidate),
        on="inference",
    ),
    Conflict(
        ["dtype"],
        "--target auto chooses the dtype itself.",
        "Leave --dtype out, or use --target openvino.",
        when=lambda o: _is_auto(o) and o.auto.candidate != "openvino-bfloat16",
    ),
    Conflict(
        ["no_params", "keep_io_types"],
        "--target auto writes a whole model, which takes and gives what the original does.",
        "Leave out --no-params and --no-keep-io-types.",
        when=_is_auto,
    ),
    # Stages and parties
    Conflict(
        ["stage_workers"],
        "{flag} needs --heter.",
        "Add it, to cut the program into stages.",
        when=lambda o: not o.split.cut.heter,
    ),
    Conflict(
        ["region"],
        "a region's stage needs --heter.",
        "Add it, to cut the program into stages.",
        when=lambda o: (
            not o.split.cut.heter and any(r.stage is not None for r in o.precision.region)
        ),
    ),
    Conflict(
        ["micro_batches"],
        "{flag} needs --heter or --party.",
        "Add one, or leave it out.",
        when=lambda o: not o.split.cuts,
    ),
    Conflict(
        ["servers", "trainers", "mode", "k_steps", "heter", "stage_workers", "endpoints"],
        "{flag} does not apply with --party.",
        "Leave it out: each party is one process that keeps its own parameters.",
        when=lambda o: o.split.cut.party,
    ),
    Conflict(
        ["heter", "party"],
        "{flag} runs on Ray: Paddle's own servers have no channels between trainers.",
        "Leave --runtime out.",
        when=lambda o: o.split.cuts and _on_fleet(o),
    ),
    Conflict(
        ["mode"],
        "--mode {mode} updates a trainer's own copy, and no stage has a whole one.",
        "Leave out --heter, or use --mode sync or async.",
        when=lambda o: o.split.cut.heter and _merges(o),
    ),
    Conflict(
        ["trainers"],
        "--trainers is {trainers}, and --stage-workers gives stage 0 {stage_workers[0]}.",
        "The trainers are the workers of stage 0: leave --trainers out.",
        when=lambda o: (workers := o.split.cut.stage_workers) and workers[0] != o.split.trainers,
    ),
    # The row cache
    Conflict(
        ["cache_staleness"],
        "{flag} needs --cache-rows.",
        "Add it, or leave both out.",
        when=lambda o: not o.split.cache.cache_rows,
    ),
    Conflict(
        ["cache_rows"],
        "{flag} runs on Ray: Paddle's own servers do not hand out optimizer state.",
        "Leave --runtime out.",
        when=_on_fleet,
    ),
    Conflict(
        ["heter", "party"],
        "--cache-rows is for a trainer that makes the whole step, and {flag} cuts it.",
        "Leave one of them out.",
        when=lambda o: o.split.cuts and o.split.cache.cache_rows,
    ),
    Conflict(
        ["cache_rows"],
        "{flag} does not apply: in {mode} mode a trainer has its rows already.",
        "Leave it out, or use --mode async.",
        when=_merges,
    ),
    Conflict(
        ["cache_rows"],
        "{flag} would hide a trainer's updates from the others, which sync mode forbids.",
        "Use --mode async, or --trainers 1.",
        when=lambda o: o.split.mode == "sync" and o.split.trainers > 1,
    ),
    # Federated averaging
    Conflict(
        [*FederationOptions.declarations()],
        "{flag} needs --mode federated.",
        "Add it, or leave the option out.",
        when=lambda o: o.split.mode != "federated",
    ),
    Conflict(
        ["clients_per_round"],
        "{flag} is above the {trainers} of --trainers.",
        "Each trainer is one client: raise --trainers.",
        when=lambda o: (o.split.federation.clients_per_round or 0) > o.split.trainers,
    ),
    # Paddle's own servers
    Conflict(
        ["runtime"],
        "--mode federated is not for --runtime fleet: Paddle's servers add each trainer's "
        "change as it arrives, unweighted, and hold a copy of every parameter.",
        "Use --runtime ray.",
        when=lambda o: o.split.mode == "federated",
    ),
    Conflict(
        ["hash_tables", "table_optimizer"],
        "{flag} is not for --runtime fleet, whose servers keep tables and update them in their "
        "own way.",
        "Leave the option out, or use --runtime ray.",
        when=_on_fleet,
    ),
    Conflict(
        ["runtime"],
        "--runtime fleet cannot send low precision (--target cpu): "
        "Paddle's servers take only float32.",
        _USE_RAY,
        when=lambda o: o.precision.target == "cpu",
    ),
    Conflict(
        ["level"],
        f"--runtime fleet cannot train in mixed precision (--level {{level}}): {_NO_LOSS_SCALE}.",
        _USE_RAY,
        when=lambda o: _on_fleet(o) and o.precision.level != "O0",
    ),
    Conflict(
        ["region"],
        f"--runtime fleet cannot train in mixed precision (a region's level): {_NO_LOSS_SCALE}.",
        _USE_RAY,
        when=lambda o: _on_fleet(o) and o.resolved().precision.lowers,
    ),
    Conflict(
        ["loss_scaling"],
        f"--runtime fleet cannot train in mixed precision (--loss-scaling): {_NO_LOSS_SCALE}.",
        _USE_RAY,
        when=lambda o: _on_fleet(o) and o.scaling.scales,
    ),
    Conflict(
        ["min_block_size"],
        "{flag} has no effect with --runtime fleet, which cuts dense tables into equal parts.",
        when=_on_fleet,
        is_harmless=True,
    ),
    Conflict(
        ["endpoints"],
        "{flag} has no effect without --runtime fleet, since Ray places the servers.",
        when=lambda o: not _on_fleet(o),
        is_harmless=True,
    ),
    # Several main programs
    Conflict(
        ["heter", "party"],
        "{flag} cuts one main program, not several.",
        "Name one MODEL.",
        when=lambda o: o.split.cuts,
        on="several programs",
    ),
    Conflict(
        ["runtime"],
        "--runtime fleet cannot serve several main programs: "
        "each push must cover a whole dense table.",
        _USE_RAY,
        on="several programs",
    ),
    # An inference program
    Conflict(
        ["party", "servers", "startup"],
        "{input} has no gradient or optimizer ops, so {flag} does not apply to it.",
        _NOT_TRAINING,
        on="inference",
    ),
    Conflict(
        ["loss_scaling"],
        "{flag} has no effect, since {input} does not train.",
        when=lambda o: o.scaling.scales,
        on="inference",
        is_harmless=True,
    ),
    Conflict(
        [*_SCALE_SETTINGS, *UpdateOptions.declarations()],
        "{flag} has no effect, since {input} does not train.",
        on="inference",
        is_harmless=True,
    ),
    Conflict(
        ["no_params"],
        "--target cpu changes only how weights are stored, and --no-params writes none.",
        "Leave --no-params out.",
        when=lambda o: o.precision.target == "cpu",
        on="inference",
    ),
    Conflict(
        ["keep_io_types"],
        "--target cpu computes in float32, so its feeds and outputs stay float32.",
        "Leave --no-keep-io-types out.",
        when=lambda o: o.precision.target == "cpu",
        on="inference",
    ),
    Conflict(
        ["dtype"],
        "--target onnx exports no bfloat16, since ONNX Runtime has no convolution for it.",
        "Use --dtype float16, or --target openvino for bfloat16 on a CPU.",
        when=lambda o: o.precision.target == "onnx" and o.precision.dtype == "bfloat16",
        on="inference",
    ),
    # A training program
    Conflict(
        ["target"],
        "--target {target} is for inference models, and {input} trains.",
        _USE_INFERENCE,
        when=lambda o: o.precision.target != "cpu",
        on="training",
    ),
    Conflict(
        ["target"],
        "--target cpu is for inference models and splits, and {input} trains.",
        _USE_INFERENCE,
        when=lambda o: not o.split.splits,
        on="training",
    ),
    Conflict(
        ["clamp_masks"],
        "{flag} is for inference models, and {input} trains.",
        _USE_INFERENCE,
        on="training",
    ),
    Conflict(
        ["inputs"],
        "{flag} calibrates inference programs, and {input} trains.",
        "Convert it without, and compare the two with `ampify verify --inputs`.",
        on="training",
    ),
    Conflict(
        ["servers", "party"],
        "a split needs the startup program.",
        "Give it with --startup: each role's starting values are made by it.",
        when=lambda o: not o.files.startup,
        on="training",
    ),
]

VERIFY: list[Conflict[VerifyOptions]] = [
    Conflict(
        ["shape"],
        "{flag} is for seeded feeds.",
        "Leave it out, or leave out --inputs.",
        when=lambda o: o.inputs,
    ),
    Conflict(
        [*TrainingRunOptions.declarations()],
        "{flag} is for training programs, and {input} does not train.",
        on="inference",
    ),
    Conflict(
        ["metric", "min_agreement"],
        "{flag} is for inference programs, and {input} trains.",
        on="training",
    ),
    Conflict(
        ["params"],
        "{flag} is for inference programs, and {input} trains.",
        "Give the parameters with --init.",
        on="training",
    ),
]

TRAIN: list[Conflict[TrainOptions]] = [
    Conflict(
        ["resume_from", "resume", "checkpoint_every", "keep_checkpoints", "max_restarts"],
        "{flag} needs --checkpoint.",
        "Name the checkpoint's folder.",
        when=lambda o: not o.state.checkpoint,
    ),
    Conflict(
        ["init"],
        "--init starts a new job, and --resume goes on with the checkpoint's weights.",
        "Leave --init out to go on. To start from it, leave --resume out and name a new "
        "--checkpoint folder.",
        when=lambda o: o.state.resumes,
    ),
    Conflict(
        ["grow"],
        "{flag} needs --init.",
        "Name the file or checkpoint to start from.",
        when=lambda o: not o.state.init,
    ),
    Conflict(["skip_unfinished"], "{flag} needs --resume.", when=lambda o: not o.state.resumes),
    Conflict(
        ["eval_every", "min_auc", "group", "patience"],
        "{flag} needs --eval-data.",
        "Name the held-out data.",
        when=lambda o: not o.evaluation.eval_data,
    ),
    Conflict(
        ["patience"],
        "{flag} counts evaluations, and there is only one, at the end.",
        "Give --eval-every.",
        when=lambda o: not o.evaluation.eval_every,
    ),
    Conflict(
        ["patience"],
        "on a cluster, {flag} needs a folder that every node shares, for the best weights.",
        "Give --checkpoint.",
        when=lambda o: bool(o.ray.address) and not o.state.checkpoint,
    ),
    Conflict(
        ["client"],
        "{flag} chooses whose private parameters to save, and nothing is saved.",
        "Give --save, or give --client to `ampify export`.",
        when=lambda o: not (o.state.save or o.state.save_delta or o.connection.changed()),
    ),
    # What the folder holds
    Conflict(
        ["id_column"],
        "{flag} lines up the rows of parties, and {input} has none.",
        on="no parties",
    ),
    Conflict(
        ["label_privacy"],
        "{flag} hides labels from other parties, and {input} has none.",
        on="no parties",
    ),
    Conflict(
        ["address"],
        "{input} holds every party's program, and one Ray cluster would let each party run code on "
        "the others' machines.",
        "Leave --address out for a trial on this machine. Between organisations, each party runs "
        "`ampify train` on its own party-NAME folder, with --listen and --peer.",
        on="all parties",
    ),
    Conflict(
        [*ConnectionOptions.declarations()],
        "{flag} is for one party's own folder or a federated split, and {input} is neither.",
        "Give a party-NAME folder of what `convert --party` wrote, or leave the option out. If it "
        "has no cluster.json, an earlier release wrote it: convert again.",
        on="no tls",
    ),
    Conflict(
        [*RayOptions.declarations(), *FleetOptions.declarations()],
        "{flag} does not apply to {input}, which runs in one process and talks to its peers.",
        on="tls",
    ),
    Conflict(
        ["patience"],
        "{flag} would tell the other parties when the held-out score has improved.",
        "Watch --eval-every, and give all parties the --steps at which to stop.",
        on="tls",
    ),
    Conflict(
        ["score", "label", "group", "min_auc"],
        "{flag} is for the party with the label, since no other sees a score.",
        on="no label",
    ),
    Conflict(
        ["address"],
        "one Ray cluster would show the server each client's update, and let every side run code "
        "on the others' machines.",
        "Leave --address out for a trial on this machine. Between organisations, the server runs "
        "`ampify train` with --listen, and each client with --client and --peer.",
        on="all clients",
    ),
    Conflict(
        ["min_clients", "timeout"],
        "{flag} is for a federation's own commands, which have --listen or --peer.",
        on="all clients",
    ),
    Conflict(
        ["data", "shuffle", "skip_unfinished", "client", "peer"],
        "{flag} is for a client, and --listen makes this the federation's server.",
        "Leave it out for the server. A client does not listen.",
        on="federated server",
    ),
    Conflict(
        ["clients_per_round"],
        "{flag} is for the server, which draws the clients.",
        on="federated client",
    ),
    Conflict(
        [*ClientOptions.declarations()],
        "{flag} is for a federated split, and {input} holds none.",
        "Leave the option out, or convert with --mode federated.",
        on="no federation",
    ),
    Conflict(
        [*RayOptions.declarations(), *FleetOptions.declarations(), "timeout"],
        "{flag} is for a split, and {input} holds none.",
        "Leave the option out, or convert with --servers.",
        on="no split",
    ),
    Conflict(
        [*FleetOptions.declarations(), "timeout"],
        "{flag} is for fleet, and {input} is split for Ray.",
        on="ray",
    ),
    Conflict(
        ["checkpoint", *RayOptions.declarations()],
        "--runtime fleet cannot train with {flag}: that is a feature of the Ray runtime.",
        _USE_RAY,
        on="fleet",
    ),
    Conflict(
        ["eval_every"],
        "--runtime fleet cannot train with {flag}: its trainers run to their end once started; "
        "--eval-data alone evaluates there.",
        _USE_RAY,
        on="fleet",
    ),
    Conflict(
        ["device"],
        "--runtime fleet cannot train on a GPU: its trainers exchange tensors in the CPU's memory.",
        _USE_RAY,
        on="fleet",
    ),
    Conflict(
        ["save_delta", *HashTableOptions.declarations()],
        "{flag} is for hash tables, and the program has none.",
        "Convert with --hash-tables, and not for --runtime fleet.",
        on="no hash tables",
    ),
]


def check_combinations(
    conflicts: Sequence[Conflict[AnyOptions]],
    options: AnyOptions,
    path: Path | None = None,
    kinds: Collection[InputKind] = (),
    configured: Collection[str] = (),
) -> list[str]:
    """Raises InputError for the first conflict, and returns the warnings.

    `path` and `kinds` describe the input, once it has been read. `configured` names the options
    that came from a config file.
    """
    values, changed = options.flat(), options.changed()
    declarations, warnings = options.declarations(), []
    for conflict in conflicts:
        names = [name for name in conflict.options if name in changed]
        applies = names and (conflict.on is None or conflict.on in kinds)
        if not (applies and conflict.when(options)):
            continue
        for name in names:
            is_negated = values[name] is False and declarations[name].negatable
            flag = flag_name(f"no_{name}" if is_negated else name)
            cause = conflict.cause.format(**values, flag=flag, input=path)
            if not (conflict.is_harmless and name in configured):
                raise InputError(cause, conflict.remedy)
            warnings.append(cause.removesuffix("."))
    return warnings
