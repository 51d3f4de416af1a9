"""Training programs that a test builds with Paddle's own API, in PIR."""

import warnings

from ampify.core.execution.session import load_paddle


def save_training(build, folder):
    """`build(paddle)` declares the model and calls minimize(). Returns `folder`."""
    paddle = load_paddle()
    folder.mkdir(parents=True)
    with paddle.pir_utils.IrGuard(), paddle.utils.unique_name.guard(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        main, startup = paddle.static.Program(), paddle.static.Program()
        with paddle.static.program_guard(main, startup):
            build(paddle)
        paddle.save(main, str(folder / "main.json"))
        paddle.save(startup, str(folder / "startup.json"))
    return folder
