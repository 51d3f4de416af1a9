from functools import partial

import numpy as np
import pytest

from ampify.core.training.hosts.tls_connections import PeerLostError, ProtocolError

from support.parties import (
    ADS,
    ads_columns,
    convert_apart,
    share_out,
    train_apart,
    with_bad_points,
    with_fields,
    with_tensor,
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = convert_apart(tmp_path_factory.mktemp("parties"))
    share_out(folder, ads_columns(100))
    return folder


@pytest.mark.parametrize(
    ("sender", "altering", "what"),
    [
        ("shop", partial(with_tensor, "name"), "a tensor that the plan does not have"),
        ("shop", partial(with_tensor, "shape"), "that is not float32[64, 4]"),
        ("bank", partial(with_tensor, "dtype"), "that is not float32[64, 4]"),
        ("bank", partial(with_tensor, "offsets"), "whose offsets do not fit"),
        ("shop", partial(with_tensor, "size"), "where at most 67,584 are expected"),
        ("bank", partial(with_fields, "Begin", {"step": None}), "a batch out of turn"),
        ("bank", partial(with_fields, "Begin", {"samples": "../path"}), "malformed"),
        ("bank", partial(with_fields, "Matched", {"keys": np.arange(3)}), "ids that this party"),
        ("shop", partial(with_fields, "RowCount", {"rows": 10**12}), "more than 20,000,000 rows"),
        ("shop", partial(with_fields, "Outcome", {"norms": [1.0]}), "other norms"),
        ("bank", with_bad_points, "no point of the curve"),
    ],
)
def test_a_message_that_does_not_fit_the_plan_ends_the_job(folder, sender, altering, what):
    results = train_apart(folder, save="own.npz", **{sender: {"altering": altering}})
    errors = dict(zip(ADS, results, strict=True))
    assert isinstance(errors.pop(sender), PeerLostError)
    ((receiver, refusal),) = errors.items()
    assert isinstance(refusal, ProtocolError)
    assert refusal.cause.startswith(f"{sender} sent") and what in refusal.cause
    assert not (folder / receiver / "own.npz").exists()
