"""A glidein's memory is known before it is sent: it is asked of the site, or the file gives it."""

import pytest

from broker.config.errors import ConfigError
from broker.model.pilots import Place
from broker.model.units import MB
from broker.parts import load_config, make_batch

POOL = '[[demand]]\ntype = "pool"\nclient = "astro"\ncollector = "127.0.0.1:1"\n'


def load(folder, shape, demand=""):
    (folder / "token").write_text("")
    (folder / "broker.toml").write_text(f"""
        broker = {{ name = "a", state_dir = "state" }}
        backends.cluster.type = "slurm"
        entries.north.backend = "cluster"
        entries.north.limits = {{ max_idle = 1, max_total = 1 }}
        entries.north.pilot = {{ {shape} }}
        clients.astro.pilot.glidein = {{ collector = "127.0.0.1:1", token_file = "token" }}
        {demand}""")
    return load_config(folder / "broker.toml")


@pytest.mark.parametrize(
    ("shape", "memory"),
    [
        ("cpus = 4", 8192 * MB),
        ('cpus = 4, memory = "1GB", request = false', 1024 * MB),
        ("whole_node = true, request = false", None),
    ],
)
def test_a_glidein_is_sent_and_budgeted_with_the_memory_that_it_offers(tmp_path, shape, memory):
    config, place = load(tmp_path, shape), Place("cluster", "north", "default", "astro")
    assert make_batch(config, place, 1, "0" * 16).pilot.memory == memory
    assert config.sub_entry(place).launch("astro").pilot.memory == memory


def test_a_glidein_that_asks_for_nothing_needs_its_memory_given(tmp_path):
    with pytest.raises(ConfigError, match=r"set pilot\.memory"):
        load(tmp_path, "cpus = 4, request = false")


@pytest.mark.parametrize("estimate", ["", ", cpus = 64", ', memory = "256GB"'])
def test_pool_demand_needs_the_size_of_a_whole_node(tmp_path, estimate):
    with pytest.raises(ConfigError, match=r'"north" takes whole nodes.*pilot\.cpus and pilot\.memory'):
        load(tmp_path, f"whole_node = true{estimate}", POOL)
    assert load(tmp_path, 'whole_node = true, cpus = 64, memory = "256GB"', POOL)
