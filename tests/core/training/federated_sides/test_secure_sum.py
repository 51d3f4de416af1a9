import numpy as np
import pytest

from ampify.core.training.federated_sides.secure_sum import (
    RESOLUTION,
    MaskedSum,
    MaskingClient,
    PublicKeys,
    largest_value,
)

# Ranks need not follow each other.
RANKS = (0, 2, 3, 7, 9)
VALUES = {rank: np.random.default_rng(rank).normal(size=300_000) for rank in RANKS}


def up_to_masking(sharing=RANKS, fewest=2, values=VALUES):
    """The clients, the server's side, and the masked vector of each that has sent its shares."""
    clients = {rank: MaskingClient(rank, fewest) for rank in RANKS}
    roster = {rank: client.keys for rank, client in clients.items()}
    sealed = {rank: clients[rank].sealed_shares(roster) for rank in sharing}
    masked = {
        rank: clients[rank].masked(values[rank], {o: sealed[o][rank] for o in sharing if o != rank})
        for rank in sharing
    }
    return clients, MaskedSum(roster, fewest, len(values[0])), masked


def summed(sharing=RANKS, sending=RANKS, revealing=RANKS, values=VALUES):
    clients, total, masked = up_to_masking(sharing, values=values)
    for rank in sending:
        total.add(rank, masked[rank])
    return total.unmasked({rank: clients[rank].revealed_shares(sending) for rank in revealing})


@pytest.mark.parametrize(
    ("sharing", "sending", "revealing"),
    [
        (RANKS, RANKS, RANKS),
        ((0, 3, 9), (0, 3, 9), (0, 3, 9)),
        (RANKS, (2, 3, 7), (2, 3, 7)),
        (RANKS, RANKS, (9, 0, 7)),
        ((2, 3, 7, 9), (2, 7, 9), (2, 7, 9)),
    ],
)
def test_the_sum_is_of_those_whose_vectors_arrived(sharing, sending, revealing):
    expected = sum(VALUES[rank] for rank in sending)
    error = np.abs(summed(sharing, sending, revealing) - expected).max()
    assert error <= len(sending) * RESOLUTION / 2


def test_the_largest_values_do_not_wrap_around():
    values = dict.fromkeys(RANKS, np.array([1, -1]) * largest_value(len(RANKS)))
    np.testing.assert_allclose(summed(values=values), len(RANKS) * values[0])


def test_a_masked_vector_does_not_show_which_rows_were_used():
    used = np.arange(300_000) % 3 == 0
    first, second = (up_to_masking(values=dict.fromkeys(RANKS, used * 1.0))[2][0] for _ in "12")
    for words in (first[:-1][used], first[:-1][~used]):
        bits = np.unpackbits(words.view(np.uint8)).reshape(-1, 64)
        assert np.abs(bits.mean(axis=0) - 0.5).max() < 0.012
    assert not (first == second).any()


def test_with_too_few_shares_the_masks_stay_on():
    assert summed(revealing=(0, 2)) is None


def test_a_vector_that_comes_after_its_client_was_given_up_stays_masked():
    clients, total, masked = up_to_masking()
    revealed = {rank: clients[rank].revealed_shares(RANKS[1:]) for rank in RANKS[1:]}
    for rank in RANKS:
        total.add(rank, masked[rank])
    assert total.unmasked(revealed) is None
    with pytest.raises(ValueError, match="not the round's"):
        clients[2].revealed_shares(RANKS)


@pytest.mark.parametrize(("fewest", "survivors"), [(2, (0, 2)), (2, (0, 0, 0)), (4, (0, 2, 3))])
def test_a_client_reveals_nothing_for_too_few_survivors(fewest, survivors):
    with pytest.raises(ValueError, match="too few clients"):
        up_to_masking(fewest=fewest)[0][0].revealed_shares(survivors)


def test_a_client_sends_no_vector_among_too_few():
    alone = MaskingClient(0, 2)
    with pytest.raises(ValueError, match="too few clients"):
        alone.sealed_shares({0: alone.keys})
    with pytest.raises(ValueError, match="too few clients"):
        up_to_masking(sharing=(0, 2))


def test_shares_open_only_for_their_recipient():
    clients = {rank: MaskingClient(rank, 2) for rank in range(3)}
    roster = {rank: client.keys for rank, client in clients.items()}
    sealed = {rank: client.sealed_shares(roster) for rank, client in clients.items()}
    for wrong in (sealed[1][2], sealed[0][1]):
        with pytest.raises(ValueError, match="client 1 has not encrypted"):
            clients[0].masked(np.zeros(1), {1: wrong, 2: sealed[2][0]})


@pytest.mark.parametrize(("key", "cause"), [(b"short", "32 bytes"), (bytes(32), "shared key")])
def test_a_weak_key_is_refused(key, cause):
    with pytest.raises(ValueError, match=cause):
        PublicKeys(MaskingClient(0, 2).keys.sealing, key).check()
