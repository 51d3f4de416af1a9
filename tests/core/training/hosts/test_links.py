import socket

import numpy as np

from ampify.core.training.hosts.links import connect, listen


def test_only_a_peer_with_the_secret_is_answered():
    heard = []
    endpoint = listen("127.0.0.1", lambda array: heard.append(array.size) or array * 2)
    assert connect(endpoint._replace(secret=b"another")) is None
    # One that says nothing keeps no other waiting.
    with socket.create_connection(endpoint[:2]), connect(endpoint) as link:
        link.send(np.ones(2**20))
        assert link.recv().sum() == 2**21
    assert heard == [2**20]


def test_a_port_that_cannot_be_reached_gives_no_link():
    endpoint = listen("127.0.0.1", print)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        assert connect(endpoint._replace(port=deaf.getsockname()[1])) is None
