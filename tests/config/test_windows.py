"""Recurring limits in the file."""

import pytest

from broker.config.errors import ConfigError
from broker.model import scopes
from broker.parts import load_config


def test_layers_merge_key_by_key_however_they_spell_a_window(write):
    text = """
    [templates.t.client_limits.every]
    weekends = { max_idle = 1, max_total = 1, max_held = 1 }
    Tue = { max_idle = 1 }
    [entries.e]
    use = ["t"]
    client_limits.every."Sat,Sun" = { max_idle = 2, max_total = 2 }
    clients.astro.limits.every.weekends = { max_idle = "none" }
    """
    config = load_config(write(text))
    inherited = {("Sat,Sun", "max_total"): 2, ("Sat,Sun", "max_held"): 1, ("Tue", "max_idle"): 1}
    for client, max_idle in {"astro": None, "bio": 2}.items():
        limits = config.limits_of(scopes.entry_client("e", client))
        assert limits.recurring == inherited | {("Sat,Sun", "max_idle"): max_idle}


def test_whole_nodes_of_unknown_size_are_refused_under_a_max_cores_that_recurs(write):
    with pytest.raises(ConfigError, match="takes whole nodes under a max_cores limit"):
        load_config(write("[entries.e]\npilot.whole_node = true\nlimits.every.Sat.max_cores = 64"))
