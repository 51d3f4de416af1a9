from ampify.core.partition.fleet.fleet_plan import FleetPlan, FleetTable, Rule
from ampify.core.partition.fleet.table_config import table_config


def test_a_tables_name_cannot_leave_its_quotes():
    table = FleetTable(0, True, Rule("sgd", 0.1), {'é"\n}\\': (4, 2)})
    roles = {"mode": "sync", "servers": 1, "trainers": 1, "k_steps": 1, "endpoints": ("a:1",)}
    config = table_config(
        FleetPlan(**roles, loss="loss", tables=(table,), statistics={}, shapes={})
    )
    assert 'table_name: "\\303\\251\\042\\012}\\134"\n' in config
