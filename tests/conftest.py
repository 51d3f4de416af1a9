import pytest
from hypothesis import HealthCheck, settings

from ampify.core.execution.deployed import predictor
from ampify.core.passes.pipeline import CHECKS
from ampify.core.targets.check import type_faults
from ampify.core.training.tuning import choose_matmul_kernels

from support.paths import FORMATS

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def check_types(training):
    for program in (training.main, training.startup):
        assert [fault.describe(program.numbered()) for fault in type_faults(program)] == []


CHECKS.append(check_types)
# A command has a process of its own. Here, any earlier test may have run a loop or a branch.
predictor.must_stay_loaded = lambda program: True
# As `train` does, so that a job in this process equals the command's to the bit.
choose_matmul_kernels()


@pytest.fixture(params=FORMATS, scope="session")
def format(request):
    return request.param
