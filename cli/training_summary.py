"""The report's section on training, in a few lines."""

from ampify.core.report.sections import TrainingSection
from ampify.core.report.units import counted


def training_rows(training: TrainingSection) -> list[tuple[str, str]]:
    ops, scaling = training["ops"], training["loss_scaling"]
    parameters = counted(training["parameters"], "parameter")
    if sparse := training["sparse_parameters"]:
        parameters += f" ({len(sparse)} sparse)"
    extras = [word for word in ("clipping", "decay") if ops[word]]
    optimizers = ", ".join([*training["optimizers"], *extras]) or "no optimizer"
    rows = [
        ("loss", training["loss"] or "not found"),
        ("passes", f"{ops['forward']:,} forward ops, {ops['backward']:,} backward"),
        ("update", f"{parameters}; {optimizers}"),
    ]
    if training["master_weights"]:
        rows.append(("master weights", f"{len(training['master_weights']):,}"))
    if scaling:
        freeze = f"; {scaling['stop_update']} freezes it" if scaling["stop_update"] else ""
        rows.append(("loss scaling", f"{scaling['mode']}, in {scaling['scale']}{freeze}"))
    if training["step_counter"]:
        rows.append(("schedule", f"counts updates in {training['step_counter']}"))
    return rows
