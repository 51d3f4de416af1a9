from support.fleet import needs_servers
from support.manual import run_page
from support.paths import ROOT

pytestmark = needs_servers


def test_the_commands_on_the_fleet_page_run(tmp_path):
    assert run_page(ROOT / "docs" / "fleet.md", tmp_path) > 0
