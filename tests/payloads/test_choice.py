"""Which payload builds a batch and reads its output."""

import subprocess
import sys

from broker import parts
from broker.model.pilots import Place

CONFIG = """
broker.name = "site-a"
backends.here.type = "local"
demand = [{ type = "static", client = "astro", entry = "north", idle = 1 }]

[entries.north]
backend = "here"
limits = { max_idle = 1, max_total = 1 }
pilot.executable = "/bin/true"
"""
USE_EVERY_PART = """
import sys
import broker.daemon.main
from broker import parts
from broker.model.pilots import Place

config, place = parts.load_config(sys.argv[1]), Place("here", "north", "default", "astro")
assert not parts.make_batch(config, place, 1, "1" * 16).tags
print(*(name for name in sys.modules if name.startswith("broker.glideinwms")))
"""


def test_a_configuration_without_glideinwms_imports_none_of_that_package(tmp_path):
    (path := tmp_path / "broker.toml").write_text(CONFIG)
    assert subprocess.check_output([sys.executable, "-c", USE_EVERY_PART, path], text=True) == "\n"


def test_with_glideinwms_every_pilot_has_its_tags(tmp_path):
    (path := tmp_path / "broker.toml").write_text(CONFIG + "[glideinwms]\n")
    config = parts.load_config(path)
    batch = parts.make_batch(config, Place("here", "north", "default", "astro"), 1, "1" * 16)
    assert batch.tags["GlideinName"] == "gfactory_instance"
