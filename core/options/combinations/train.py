"""What conflicts in `train`."""

from ..connection import ConnectionOptions
from ..train import ClientOptions, FleetOptions, HashTableOptions, RayOptions, TrainOptions
from . import USE_RAY, Conflict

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
        USE_RAY,
        on="fleet",
    ),
    Conflict(
        ["eval_every"],
        "--runtime fleet cannot train with {flag}: its trainers run to their end once started; "
        "--eval-data alone evaluates there.",
        USE_RAY,
        on="fleet",
    ),
    Conflict(
        ["device"],
        "--runtime fleet cannot train on a GPU: its trainers exchange tensors in the CPU's memory.",
        USE_RAY,
        on="fleet",
    ),
    Conflict(
        ["save_delta", *HashTableOptions.declarations()],
        "{flag} is for hash tables, and the program has none.",
        "Convert with --hash-tables, and not for --runtime fleet.",
        on="no hash tables",
    ),
]
