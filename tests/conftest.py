import pytest
from hypothesis import HealthCheck, settings

from support.paths import FORMATS

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(params=FORMATS, scope="session")
def format(request):
    return request.param
