"""Machines that are namespaces, on one bridge that leads nowhere else, and Ray on them."""

import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

ADDRESS = "10.99.0.1:6379"

_UNSHARE = ["unshare", "--net", "--pid", "--fork", "--mount-proc"]
_AS_ROOT = ["--user", "--map-root-user"] if os.name == "posix" and os.geteuid() else []
_AS_SAME_ROOT = ["--user", "--preserve-credentials"] if _AS_ROOT else []
_CAPTURE = """
import socket, sys
packets = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3))
with open(sys.argv[1], "wb", buffering=0) as file:
    print(flush=True)
    while True:
        file.write(packets.recv(2**17))
"""


def has_namespaces():
    trial = [*_UNSHARE, *_AS_ROOT, "true"]
    return sys.platform == "linux" and not subprocess.run(trial, capture_output=True).returncode


class Machine:
    """Its first process is `cat`, with whose input every process of the machine ends."""

    def __init__(self, folder, environment, head=None):
        self._folder, self._environment = folder, environment
        unshare = [*head._entering(), *_UNSHARE] if head else [*_UNSHARE, *_AS_ROOT]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        self._first = subprocess.Popen([*unshare, "cat"], **pipes)
        self._first.stdin.write(b"\n")
        assert self._first.stdout.read(1)
        self.pid = self._first.pid
        self._network = Path(f"/proc/{self.pid}/ns/net").readlink()
        self.ip("link set lo up")

    def _entering(self):
        return ["nsenter", f"--target={self.pid}", *_AS_SAME_ROOT, "--net"]

    @property
    def prefix(self):
        """What runs a command on this machine."""
        inside = ["--mount", f"--pid=/proc/{self.pid}/ns/pid_for_children"]
        return [*self._entering(), *inside, "env", f"--chdir={self._folder}", *self._environment]

    def ip(self, *commands):
        batch = "\n".join(commands)
        subprocess.run([*self._entering(), "ip", "-batch", "-"], input=batch, text=True, check=True)

    def start_ray(self, number, *flags):
        ray = [Path(sys.executable).with_name("ray"), "start", "--disable-usage-stats"]
        own = [f"--node-ip-address=10.99.0.{number}", f"--object-store-memory={2**27}"]
        subprocess.run([*self.prefix, *ray, *own, *flags], check=True, timeout=300)

    def runs(self, pid):
        return Path(f"/proc/{pid}/ns/net").readlink() == self._network

    def switch_off(self):
        if self._first.returncode is None:
            self._first.communicate()

    @contextmanager
    def capturing(self, path):
        """Meanwhile writes every packet that this machine sends or receives to `path`."""
        command = [*self._entering(), sys.executable, "-c", _CAPTURE, path]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as capture:
            try:
                assert capture.stdout.readline()
                yield
            finally:
                capture.kill()


@contextmanager
def machines(folders, environment=()):
    """One for each folder, with the addresses 10.99.0.1 and up."""
    with ExitStack() as stack:
        found = [head := Machine(folders[0], environment)]
        stack.callback(head.switch_off)
        head.ip("link add hub up type bridge", "address add 10.99.0.1/24 dev hub")
        for number, folder in enumerate(folders[1:], 2):
            found.append(node := Machine(folder, environment, head))
            stack.callback(node.switch_off)
            head.ip(f"link add to{number} up master hub type veth peer name eth0 netns {node.pid}")
            node.ip("link set eth0 up", f"address add 10.99.0.{number}/24 dev eth0")
        yield found


@contextmanager
def cluster(folder, cpus, settings=()):
    """The head and the other nodes, which offer so many CPUs each, and share a token.

    A node whose CPUs are None is connected, but runs no Ray yet.
    """
    with ExitStack() as stack:
        # The paths of Ray's sockets must be short.
        home = stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp"))
        Path(home, "ray_bootstrap_config.yaml").write_text("cluster_name: local\n")
        environment = [f"HOME={home}", f"RAY_TMPDIR={home}", "RAY_USAGE_STATS_ENABLED=0"]
        environment += ["RAY_AUTH_MODE=token", f"RAY_AUTH_TOKEN={os.urandom(16).hex()}"]
        environment += settings
        head, *others = nodes = stack.enter_context(machines([folder] * len(cpus), environment))
        head.start_ray(1, "--head", "--include-dashboard=false", f"--num-cpus={cpus[0]}")
        for number, (node, offered) in enumerate(zip(others, cpus[1:], strict=True), 2):
            if offered is not None:
                node.start_ray(number, f"--address={ADDRESS}", f"--num-cpus={offered}")
        yield nodes
