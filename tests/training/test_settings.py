import pytest

from routelens import InputError
from routelens.data.catalogue import SOURCES
from routelens.models import ARCHITECTURES
from routelens.presets import PRESETS_FILE, read_toml, requested
from routelens.routing import ROUTERS
from routelens.settings import FIELDS
from routelens.training.setup import complete, routing_of


def test_flags_override_the_file_which_overrides_presets(tmp_path):
    config = tmp_path / "run.toml"
    config.write_bytes('\ufeffpreset = "p2"\r\nlr = 0.5\r\nbatch-size = 8\r\n[router_option]\r\na = 1\r\n'.encode())
    asked = requested(["p1-sch1"], config, {"lr": 2, "router_option": {"b": 2}})
    assert (asked["lr"], asked["batch_size"], asked["momentum"], asked["ramp_epochs"]) == (2.0, 8, 0.9, 300)
    assert asked["router_option"] == {"a": 1, "b": 2}


def test_what_is_asked_overrides_the_architectures_defaults():
    settings, _ = complete({"arch": "face-caps1", "flip": False}, None)
    assert (settings.size, settings.flip) == (128, False)


def test_calibrated_trains_detached_unless_told_otherwise():
    assert complete({"router": "calibrated"}, None)[0].detach_links
    assert not complete({"router": "calibrated", "detach_links": False}, None)[0].detach_links


@pytest.mark.parametrize("preset", read_toml(PRESETS_FILE))
def test_presets_name_things_that_exist(preset):
    asked = requested(preset, None, {})
    assert asked.get("data", "sample") in SOURCES
    assert routing_of(complete(asked | {"data": "sample"}, None)[0]).router in ROUTERS


@pytest.mark.parametrize(("setting", "names"), [("arch", ARCHITECTURES), ("router", ROUTERS), ("data", SOURCES)])
def test_the_help_lists_every_built_in_name(setting, names):
    assert set(names) <= set(FIELDS[setting].metadata["help"].replace(",", " ").replace(".", " ").split())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("epocs = 3", "did you mean 'epochs'"),
        ('epochs = "3"', "whole number"),
        ("epochs = true", "whole number"),
        ("lr = nan", "at least 0"),
        ('optimizer = "adamw"', "did you mean 'adam'"),
        ('preset = "p3"', "unknown preset"),
        ('device = "cpu"', "give it as --device"),
        ("lr = 0,1", "not valid TOML"),
        ("batch-size = 8\nbatch_size = 9", "given twice"),
    ],
)
def test_bad_files(text, message, tmp_path):
    (tmp_path / "run.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        requested([], tmp_path / "run.toml", {})
