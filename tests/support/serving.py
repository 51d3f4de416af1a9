"""An exported model in Paddle's own Predictor."""

from ampify.core.execution.deployed.predictor import STILL_LOADED
from ampify.core.execution.session import load_paddle
from ampify.core.formats.arrays import Lod, values_of

from .paths import SUFFIX


def served(folder, batch):
    """What the stock Predictor answers."""
    inference = load_paddle().inference
    [program] = (path for path in folder.iterdir() if path.suffix in SUFFIX.values())
    config = inference.Config(str(program), str(folder / "inference.pdiparams"))
    config.disable_glog_info()
    predictor = inference.create_predictor(config)
    STILL_LOADED.append(predictor)
    for name in predictor.get_input_names():
        handle = predictor.get_input_handle(name)
        handle.copy_from_cpu(values_of(batch[name]))
        if isinstance(batch[name], Lod):
            handle.set_lod([list(level) for level in batch[name].offsets])
    predictor.run()
    return [predictor.get_output_handle(n).copy_to_cpu() for n in predictor.get_output_names()]
