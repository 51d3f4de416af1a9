import socket
import time

import msgspec
import numpy as np
import pytest
import zmq
from ml_dtypes import bfloat16

from ampify.core.errors import InputError
from ampify.core.training.hosts import step_calls
from ampify.core.training.hosts.array_messages import decoded, encoded
from ampify.core.training.hosts.step_calls import connect, listen
from ampify.core.training.roles.pushes import Push
from ampify.core.training.roles.server import Request, Server


def doubling(method, request):
    if not request.push:
        return InputError("nothing was pushed.", "Push something.")
    return {name: array * array.dtype.type(2) for name, array in request.push.gradients.items()}


def test_arrays_of_every_shape_and_errors_come_back():
    caller = connect(listen("127.0.0.1", doubling))
    gradients = {
        "low": np.ones((3, 2), bfloat16),
        "strided": np.arange(12, dtype=np.float32).reshape(3, 4)[:, ::2],
        "empty": np.zeros((0, 4), np.float16),
    }
    found = caller.call(Server.serve, Request(0, Push(gradients, {}))).result()
    for name, array in gradients.items():
        assert (found[name].dtype, found[name].tolist()) == (array.dtype, (array + array).tolist())
    with pytest.raises(InputError, match="nothing was pushed"):
        caller.call(Server.serve, Request(0)).result()


def test_a_peer_without_the_password_or_behind_a_firewall_gets_no_caller(monkeypatch):
    monkeypatch.setattr(step_calls, "_CONNECT_MILLISECONDS", 300)
    endpoint = listen("127.0.0.1", doubling)
    assert connect(endpoint._replace(password="another")) is None
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{deaf.getsockname()[1]}"
        assert connect(endpoint._replace(address=address)) is None


def test_a_refusal_that_comes_before_the_first_message_is_not_waited_out(monkeypatch):
    begin_connecting = zmq.Socket.connect

    def on_a_busy_machine(self, address):
        begin_connecting(self, address)
        for _ in range(10):
            time.sleep(0.05)
            self.get(zmq.EVENTS)  # lets the socket learn of the refusal

    monkeypatch.setattr(zmq.Socket, "connect", on_a_busy_machine)
    monkeypatch.setattr(step_calls, "_CONNECT_MILLISECONDS", 300)
    assert connect(listen("127.0.0.1", doubling)._replace(password="another")) is None


@pytest.mark.parametrize("array", [("object", [1], bytes(8)), ("float32", [3], bytes(8)), 7])
def test_a_message_that_holds_no_tensor_is_refused(array):
    with pytest.raises(msgspec.DecodeError):
        decoded(encoded({"rank": 0, "rows": {"table": array}}), Request)
