"""What conflicts in `convert`."""

from ..convert import ConvertOptions, FederationOptions, SplitOptions, UpdateOptions
from . import USE_RAY, Conflict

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
        USE_RAY,
        when=lambda o: o.precision.target == "cpu",
    ),
    Conflict(
        ["level"],
        f"--runtime fleet cannot train in mixed precision (--level {{level}}): {_NO_LOSS_SCALE}.",
        USE_RAY,
        when=lambda o: _on_fleet(o) and o.precision.level != "O0",
    ),
    Conflict(
        ["region"],
        f"--runtime fleet cannot train in mixed precision (a region's level): {_NO_LOSS_SCALE}.",
        USE_RAY,
        when=lambda o: _on_fleet(o) and o.resolved().precision.lowers,
    ),
    Conflict(
        ["loss_scaling"],
        f"--runtime fleet cannot train in mixed precision (--loss-scaling): {_NO_LOSS_SCALE}.",
        USE_RAY,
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
        USE_RAY,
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
