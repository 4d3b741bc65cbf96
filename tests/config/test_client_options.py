"""A client's own Slurm account or LSF project."""

import pytest

from broker import parts
from broker.config.describe import changes
from broker.model.pilots import Place

CLUSTERS = """
[backends.slurm]
type = "slurm"
[backends.lsf]
type = "lsf"
[clients.astro]
slurm.account = "astro"
lsf.project = "stars"
"""


def command(config, entry, client):
    place = Place(config.entries[entry].sub_entries["default"].backends[0], entry, "default", client)
    batch = parts.make_batch(config, place, 1, parts.SAMPLE_BATCH_ID)
    return parts.make_backend(config, place.backend).submit_command(batch).words


def sent(config, entry, client, option):
    """Each value of the option on the submit command."""
    words = [part for word in command(config, entry, client) for part in word.split("=", 1)]
    return [words[at + 1] for at, word in enumerate(words) if word in option]


@pytest.mark.parametrize(
    ("entry", "astro", "bio"),
    [
        ("", "astro", None),
        ('slurm.account = "site"', "astro", "site"),
        ('slurm.arguments = ["-A", "site"]', "astro", "site"),
        ('clients.astro.slurm.account = "gpu"\nclients.bio.slurm.account = "cells"', "gpu", "cells"),
        ('slurm.arguments = ["--account=site"]\nclients.astro.slurm.account = "100%C"', "100%C", "site"),
    ],
)
def test_a_clients_account_wins_at_a_shared_entry(load, entry, astro, bio):
    config = load(f'{CLUSTERS}[entries.e]\nbackend = "slurm"\n{entry}')
    last = [[None, *sent(config, "e", client, ("--account", "-A"))][-1] for client in ("astro", "bio")]
    assert last == [astro, bio]


@pytest.mark.parametrize(
    ("entry", "bio"),
    [("", []), ('lsf.project = "site"', ["site"]), ('lsf.arguments = ["-P", "site", "-x"]', ["site"])],
)
def test_a_clients_project_is_the_only_one_sent(load, entry, bio):
    config = load(f'{CLUSTERS}[entries.e]\nbackend = "lsf"\n{entry}')
    assert [sent(config, "e", client, ("-P",)) for client in ("astro", "bio")] == [["stars"], bio]


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ('[clients.bio]\nslurm.partition = "b"', "a client may set only account"),
        ('[clients.bio]\nhtcondor.grid_resource = "arc ce"', "is the same for all clients of an entry"),
        ('[clients.bio]\nslurm.acount = "b"', 'did you mean "account"'),
        ('[entries.e.clients.bio]\nslurm.account = "b"', "has no effect, as the back end here is of type"),
    ],
)
def test_an_option_that_a_client_cannot_have_is_refused(problems, text, problem):
    [found] = problems(f"{CLUSTERS}{text}")
    assert problem in found


def test_a_reload_names_the_account_that_changed(load):
    text = f'{CLUSTERS}[entries.e]\nbackend = "slurm"'
    assert changes(load(text), load(text.replace('"astro"', '"new"'))) == {
        "entries/e": ['sub_entries.default.clients.astro.slurm.account: "astro" -> "new"']
    }


def test_a_project_in_one_word_with_its_option_counts_too(load):
    entry = 'backend = "lsf"\nlsf = { project = "other", arguments = ["-Psite", "-x"] }'
    config = load(f"{CLUSTERS}[entries.e]\n{entry}")
    assert [sent(config, "e", client, ("-P",)) for client in ("astro", "bio")] == [["stars"], []]
    assert ["-Psite" in command(config, "e", client) for client in ("astro", "bio")] == [False, True]
