import numpy as np
import pytest

from support.converting import convert_text
from support.errors import emulation_error


@pytest.fixture
def check(format, tmp_path):
    """Converts at O2, which lowers the most, and runs the result on normal feeds or those given."""

    def run(text, **feeds):
        lines = "\n".join(map(str.strip, text.split("\n")))
        result = convert_text(f"{lines}\nfetch(y)", format, tmp_path, level="O2")
        random = np.random.default_rng(0)
        for feed in result.program.feeds():
            given = feeds.get(feed.name, 1.0)
            drawn = random.normal(0, given, feed.shape) if np.isscalar(given) else given
            feeds[feed.name] = np.asarray(drawn, feed.dtype).reshape(feed.shape)
        assert emulation_error(result, feeds) < 5e-3
        return result

    return run
