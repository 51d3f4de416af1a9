from ampify.core.partition.placement import Demand, Shard, place


def dense(name, height, width=1, **kind):
    return Demand(name, (height, width), 4 * height * width, **kind)


def test_a_tables_rows_are_dealt_out_in_turn():
    (shards,) = place([dense("table", 10, is_table=True)], 3, min_block_size=1000).values()
    assert [list(range(10)[shard.rows]) for shard in shards] == [[0, 3, 6, 9], [1, 4, 7], [2, 5, 8]]
    assert [shard.server for shard in shards] == [0, 1, 2]


def test_a_hash_table_has_keys_on_every_server_whatever_its_height():
    plain, hashed = (
        dense("plain", 1, is_table=True),
        dense("hashed", 1, is_table=True, is_hashed=True),
    )
    placed = place([plain, hashed], 4, min_block_size=1)
    assert (len(placed["plain"]), len(placed["hashed"])) == (1, 4)


def test_a_matrix_is_cut_into_as_many_blocks_of_rows_as_are_large_enough():
    placed = place([dense("w", 10, width=8)], 4, min_block_size=20)
    assert placed["w"] == [Shard(0, 0, 4), Shard(1, 4, 7), Shard(2, 7, 10)]


def test_the_largest_is_placed_first_and_each_on_the_emptiest_server():
    demands = [
        dense(name, size, is_whole=True) for name, size in zip("abcd", (3, 9, 5, 2), strict=True)
    ]
    placed = place(demands, 2, min_block_size=1)
    assert {name: shard.server for name, (shard,) in placed.items()} == {
        "a": 1,
        "b": 0,
        "c": 1,
        "d": 1,
    }
