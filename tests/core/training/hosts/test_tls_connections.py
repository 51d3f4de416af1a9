import socket
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing

import numpy as np
import pytest
from msgspec import Struct

from ampify.core.errors import InputError, RunError
from ampify.core.formats.tensors import Array
from ampify.core.training.hosts.certificates import Credentials
from ampify.core.training.hosts.tls_connections import (
    Listener,
    PeerLostError,
    ProtocolError,
    dial,
)

from support.certificates import credentials, free_address, write_certificate


class Numbers(Struct, tag=True):
    values: Array


class Word(Struct, tag=True):
    text: str


def listening(folder, *peers, address="127.0.0.1:0"):
    return closing(Listener(address, credentials(folder, "shop", *peers), 30))


def dialled(folder, listener, name, timeout=30, shop="shop"):
    return dial("shop", f"127.0.0.1:{listener.port}", credentials(folder, name, shop=shop), timeout)


@pytest.fixture
def ends(tmp_path):
    with listening(tmp_path, "bank") as listener:
        yield dialled(tmp_path, listener, "bank"), listener.accept(30)


def test_large_messages_cross_both_ways_at_once(ends):
    values = np.arange(5_000_000, dtype=np.float32)
    for end in ends:
        end.send(Numbers(values))
        end.send(Word("next"))
    for end in ends:
        assert np.array_equal(end.receive(Numbers | Word, 2**25).values, values)
        assert end.receive(Numbers | Word, 100) == Word("next")


@pytest.mark.parametrize("closer", [0, 1])
def test_what_was_sent_before_closing_arrives_and_then_the_peer_is_lost(ends, closer):
    ends[closer].send(Word("last"))
    ends[closer].close()
    assert ends[1 - closer].receive(Word, 100) == Word("last")
    with pytest.raises(PeerLostError, match="has stopped"):
        ends[1 - closer].receive(Word, 100)


def test_a_silent_peer_is_lost_in_time(ends):
    with pytest.raises(PeerLostError, match="bank has not answered") as raised:
        ends[1].receive(Word, 100, seconds=0.1)
    assert raised.value.role == "bank"


def test_an_oversized_message_is_refused_by_its_header(ends):
    ends[0]._outgoing.put((2**40).to_bytes(8, "big"))
    with pytest.raises(ProtocolError, match="1,099,511,627,776 bytes, where at most 100"):
        ends[1].receive(Word, 100)


@pytest.mark.parametrize(
    "message",
    [
        Word("another type"),
        {"type": "Numbers", "values": ["object", [1], b"12345678"]},
        {"type": "Numbers", "values": ["float32", [3], b"1234"]},
        {"type": "Numbers", "values": ["float32", [2**62, 2**62], b""]},
        {"type": "Numbers", "values": [[], 1, 2]},
        {"type": "Numbers", "values": 3},
    ],
)
def test_a_malformed_message_is_refused(ends, message):
    ends[0].send(message)
    with pytest.raises(ProtocolError, match="bank sent a malformed"):
        ends[1].receive(Numbers, 1000)


def test_many_peers_are_told_apart_even_with_one_subject(tmp_path):
    names = [f"client-{number}" for number in range(4)]
    for name in ("shop", *names):
        write_certificate(tmp_path, name, subject="localhost")
    with listening(tmp_path, *names) as listener:
        for name in names:
            dialled(tmp_path, listener, name).send(Word(name))
            accepted = listener.accept(30)
            assert accepted.peer == accepted.receive(Word, 100).text == name


def test_the_side_that_dials_may_start_first(tmp_path):
    address, bank, failures = free_address(), credentials(tmp_path, "bank", "shop"), []
    with ThreadPoolExecutor() as pool:
        dialling = pool.submit(dial, "shop", address, bank, 30, failures.append)
        assert not wait([dialling], 0.3).done
        with listening(tmp_path, "bank", address=address) as listener:
            assert (dialling.result().peer, listener.accept(30).peer) == ("shop", "bank")
    assert set(failures) <= {"nothing answers there"}


@pytest.mark.parametrize("issuer", [None, "insurer"])
def test_an_unknown_certificate_gets_nothing_even_if_a_peer_has_signed_it(tmp_path, issuer):
    with listening(tmp_path, "bank", "insurer") as listener:
        write_certificate(tmp_path, "stranger", subject="bank", issuer=issuer)
        with pytest.raises(PeerLostError, match="does not accept this side's --cert"):
            dialled(tmp_path, listener, "stranger", timeout=1)
        assert listener.accept(0) is None
        dialled(tmp_path, listener, "bank")
        assert listener.accept(30).peer == "bank"


@pytest.mark.parametrize("issuer", [None, "authority"])
def test_a_listener_with_another_certificate_is_told_nothing(tmp_path, issuer):
    write_certificate(tmp_path, "authority")
    for name in ("shop", "expected"):
        write_certificate(tmp_path, name, subject="shop", issuer=issuer)
    with listening(tmp_path, "bank") as listener:
        with pytest.raises(PeerLostError, match="another certificate than --peer-cert"):
            dialled(tmp_path, listener, "bank", timeout=1, shop="expected")
        assert listener.accept(0) is None


def test_certificates_of_an_authority_work_with_their_chain(tmp_path):
    write_certificate(tmp_path, "authority")
    for name in ("shop", "bank"):
        write_certificate(tmp_path, name, subject=f"The {name}, Inc.", issuer="authority")
    with listening(tmp_path, "bank") as listener:
        dialled(tmp_path, listener, "bank")
        assert listener.accept(30).peer == "bank"


def test_a_port_that_is_taken_is_named(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        with pytest.raises(RunError, match=f"cannot listen on {address}"):
            listening(tmp_path, "bank", address=address)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (("shop.key", "shop.key", "bank.pem"), "holds no certificate"),
        (("shop.pem", "shop.pem", "bank.pem"), "holds no private key"),
        (("shop.pem", "bank.key", "bank.pem"), "is not the key of"),
        (("shop.pem", "shop.key", "shop.pem"), "the same certificate as --cert"),
        (("shop.pem", "shop.key", "old.pem"), "is valid only from"),
        (("shop.pem", "shop.key", "none.pem"), "does not exist"),
    ],
)
def test_bad_credentials_are_refused_before_any_connection(tmp_path, files, message):
    credentials(tmp_path, "shop", "bank")
    write_certificate(tmp_path, "old", days=-1)
    cert, key, peer = (tmp_path / name for name in files)
    with pytest.raises(InputError, match=message):
        Credentials.read(cert, key, {"bank": peer})
