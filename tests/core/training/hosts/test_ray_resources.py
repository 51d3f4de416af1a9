import pytest

from ampify.core.errors import RunError
from ampify.core.training.hosts.ray_resources import Offer

FOUR_ROLES = {name: {} for name in ("server-0", "server-1", "trainer-0", "trainer-1")}
HEAD, WORKER = {"memory": 1e9}, {"CPU": 2}


@pytest.mark.parametrize(
    ("offer", "cpus"),
    [
        (Offer([HEAD], [HEAD, WORKER, WORKER, WORKER], 0), 1),
        (Offer([HEAD], [HEAD, WORKER], 0), 0.5),
        (Offer([HEAD], [], 0), 0.001),
        (Offer([HEAD, WORKER], [], 2), 0.001),
        (Offer([HEAD, WORKER], [HEAD, WORKER], 0), 0),
    ],
    ids=["can grow", "can grow a little", "unknown autoscaler", "fixed", "full and busy"],
)
def test_a_role_asks_for_as_much_cpu_as_the_cluster_can_add(offer, cpus):
    assert offer.cpus_for_each(FOUR_ROLES) == cpus


def test_a_gpu_is_waited_for_only_if_the_cluster_can_add_one():
    demands = {"trainer-0": {"GPU": 1}}
    Offer([HEAD], [HEAD, {"CPU": 2, "GPU": 1}], 0).check(demands)
    for offer in (Offer([HEAD], [HEAD, WORKER], 0), Offer([HEAD, WORKER], [], 2)):
        with pytest.raises(RunError, match="trainer-0 asks for 1 GPU, and Ray has 0"):
            offer.check(demands)
