from ampify.core.partition.fleet.layout import Layout, Rule, Table
from ampify.core.partition.fleet.table_config import table_config


def test_a_tables_name_cannot_leave_its_quotes():
    table = Table(0, True, Rule("sgd", 0.1), {'é"\n}\\': (4, 2)})
    config = table_config(Layout("sync", 1, ("a:1",), 1, "loss", (table,), {}, {}))
    assert 'table_name: "\\303\\251\\042\\012}\\134"\n' in config
