import pytest

from ampify.cli.convert import command
from ampify.core import InputError
from ampify.core.options.config_file import config_text, options_table, read_config
from ampify.core.options.convert import ConvertOptions


def test_flat_names_reach_their_nested_structs_parsed():
    options = ConvertOptions.of(**{"dtype": "BF16", "cache-rows": "100", "trainers": None})
    assert options.precision.dtype == "bfloat16"
    assert (options.split.cache.cache_rows, options.split.trainers) == (100, 1)
    assert options.changed() == ["dtype", "cache_rows"]
    assert ConvertOptions.of(**options.flat()) == options


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"cache_row": 1}, "Did you mean cache_rows"),
        ({"split": {}}, "'split' is not an option"),
        ({"k-steps": 1, "k_steps": 2}, "given twice"),
        ({"k_steps": 1.5}, "not a valid k-steps"),
        ({"output": ""}, "Give a path"),
    ],
)
def test_a_bad_name_or_value_is_refused(given, message):
    with pytest.raises(InputError, match=message):
        ConvertOptions.of(**given)


def test_every_option_is_a_flag_but_those_that_convert_records():
    flags = {param.name for param in command.params}
    assert ConvertOptions.declarations().keys() - flags == {
        "region",
        "candidate",
        "fingerprint",
        "onednn",
    }


def test_a_written_config_reads_back_as_the_same_options(tmp_path):
    region = {"ops": [3, 4], "stage": 1}
    options = ConvertOptions.of(servers=2, heter=True, stage_workers="2,1", region=[region])
    path = tmp_path / "ampify.toml"
    path.write_text(config_text(options_table(options.resolved(), trains=True)))
    assert ConvertOptions.of(**read_config(path)) == options.resolved()
