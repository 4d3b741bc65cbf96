import json
import tomllib
from datetime import UTC, datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from broker.backends.htcondor.shape import shape_keys
from broker.glideinwms.importer import toml
from broker.parts import load_config
from tests.glideinwms.factory import OSG, SAMPLE, SHARED, about, imported, needs_shared, run_import

MAIN = (SAMPLE / "glideinWMS.xml").read_text()


def numbers(limits):
    return {"idle": limits.max_idle, "glideins": limits.max_total, "held": limits.max_held}


def written(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


def xml(folder, body="", entry='name="e" gatekeeper="ce ce:1"', root="", before=""):
    path = folder / "in.xml"
    path.write_text(
        f"<glidein {root}>{before}\n<entries>\n<entry {entry}>\n{body}</entry></entries></glidein>"
    )
    return path


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    return imported(tmp_path_factory.mktemp("sample"), SAMPLE / "glideinWMS.xml")


def test_limits_are_divided_among_factories_and_a_cycles_worth_becomes_a_rate(sample):
    north = sample[0].entries["north"]
    assert numbers(north.limits) == {"idle": 20, "glideins": 200, "held": 5}
    assert numbers(north.client_limits) == {"idle": 10, "glideins": 100, "held": 4}
    # What a per_frontend omits is the factory's default, not the entry's.
    assert numbers(north.limits_by_client["astro:urgent"]) == {"idle": 2, "glideins": 2500, "held": 25}
    assert north.limits.max_per_minute == 50
    assert sample[0].entries["south"].limits.max_idle == 30


def test_an_entry_keeps_its_attrs_with_their_types_and_its_frontends(sample):
    north = sample[0].entries["north"]
    assert north.attributes == {
        "GLIDEIN_Country": "CH",
        "CONDOR_OS": "auto",
        "GLIDEIN_Site": "North & more",
        "GLIDEIN_CPUS": "8",
        "GLIDEIN_Max_Walltime": 171000,
        "PREFER_IPV4": "True",
    }
    assert north.allowed_clients == ("astro:frontend", "astro:urgent")
    pilot = north.sub_entries["default"].launch("any").pilot
    assert (pilot.cpus, pilot.walltime, pilot.request) == (8, 171000, False)
    assert pilot.glideinwms.auth_method == "scitoken+project_id"


def test_a_later_entry_replaces_an_earlier_one_whole(sample):
    config, notes = sample
    west = config.entries["west"].sub_entries["default"]
    assert west.options.grid_resource == "arc arc.west.invalid"
    assert west.launch("any").pilot.glideinwms.work_dir == "."
    assert about(notes, "a later file replaces") == ["west in glideinWMS.xml"]


def test_only_entries_that_share_a_gatekeeper_get_a_group(sample):
    groups = {
        name: sub.groups for name, entry in sample[0].entries.items() for sub in entry.sub_entries.values()
    }
    assert groups == {
        "north": ("ce.north.invalid",),
        "north_gpu": ("ce.north.invalid",),
        "west": (),
        "south": (),
    }


def test_a_numbered_group_passes_over_a_host_of_that_name(tmp_path):
    gatekeepers = ["ce", "ce-3", "https://ce"] * 2
    entries = [
        f'<entry name="e{n}" gridtype="arc" gatekeeper="{each}"/>' for n, each in enumerate(gatekeepers)
    ]
    (tmp_path / "in.xml").write_text(f"<glidein><entries>{''.join(entries)}</entries></glidein>")
    assert list(imported(tmp_path, tmp_path / "in.xml")[0].groups) == ["ce", "ce-3", "ce-4"]


def test_what_is_left_out_is_reported(sample, tmp_path):
    notes = sample[1]
    assert about(notes, "@cluster_size") == ["north"]
    assert about(notes, "@restart_attempts") == ["glideinWMS.xml:2"]
    assert about(notes, "No downtimes were read") == about(notes, "To serve the Frontends") == []
    _, notes = imported(
        tmp_path, xml(tmp_path, '<config><max_job><per_entry idle="1"/></max_job></config>oops')
    )
    assert about(notes, "entry/config/max_job/per_entry/@idle") == about(notes, "Text between tags") == ["e"]


def test_comments_stay_and_no_value_is_global(tmp_path):
    imported(tmp_path, SAMPLE)
    files = written(tmp_path)
    comments = "# Zürich: ask before raising the limits\n# per_entry: agreed in May\n[entries.north]\n"
    assert comments in files["entries.d/glideinWMS.toml"]
    assert "defaults" not in files["broker.toml"] and "GLIDEIN_Country" not in files["broker.toml"]


def test_nothing_is_overwritten_unless_asked_and_then_the_output_is_the_same(tmp_path):
    imported(tmp_path, SAMPLE)
    first = written(tmp_path)
    (tmp_path / "broker.toml").write_text("# mine")
    result = run_import(tmp_path, SAMPLE)
    assert (result.exit_code, (tmp_path / "broker.toml").read_text()) == (1, "# mine")
    assert "--force" in result.stderr
    imported(tmp_path, SAMPLE / "config.d", SAMPLE / "glideinWMS.xml", "--force")
    (copy,) = tmp_path.glob("replaced/*/broker.toml")
    assert written(tmp_path) == first | {str(copy.relative_to(tmp_path)): "# mine"}


def test_importing_again_drops_deleted_files_entries_and_keeps_the_operators(tmp_path):
    imported(tmp_path / "out", SAMPLE)
    (tmp_path / "out/local.d").mkdir()
    (tmp_path / "out/local.d/mine.toml").write_text('[clients."astro:frontend"]\nweight = 3\n')
    config, _ = imported(tmp_path / "out", xml(tmp_path), "--force")
    assert (list(config.entries), config.client("astro:frontend").weight) == (["e"], 3)


def test_an_entry_stays_on_the_schedd_that_the_factory_gave_it(tmp_path):
    (tmp_path / "entry_north").mkdir()
    (tmp_path / "entry_north/job.descript").write_text("# File\nSchedd \tb@host\n")
    (tmp_path / "main.xml").write_text(MAIN.replace("parked@grid", "a@host, b@host"))
    config, notes = imported(tmp_path / "out", tmp_path / "main.xml", "--work-dir", tmp_path)
    assert config.entries["north"].sub_entries["default"].backends == ("b@host",)
    assert config.entries["west"].sub_entries["default"].backends == ("a@host", "b@host")
    assert about(notes, "gives no schedd") == ["north_gpu", "west"]
    config, _ = imported(tmp_path / "one", tmp_path / "main.xml", "--schedd", "c@host")
    assert [backend.schedd for backend in config.backends.values()] == ["c@host"]


def test_downtimes_that_have_not_ended_are_carried_over(tmp_path):
    (tmp_path / "glideinWMS.downtimes").write_text(
        "#Start End Entry Frontend Sec_Class # Comment\n"
        "2020-01-01T00:00:00+00:00 2020-01-02T00:00:00+00:00 north All All # over\n"
        "2020-01-01T02:00:00+02:00 None north All All # new cooling\n"
        "2020-01-01T00:00:00+00:00 2099-01-01T00:00:00-06:00 west astro All\n"
        "2098-01-01T00:00:00+00:00 None\n"
        "2020-01-01T00:00:00+00:00 None All astro urgent\n"
        "2020-01-01T00:00:00+00:00 None gone\n"
        "yesterday None north\n"
    )
    config, notes = imported(tmp_path / "out", SAMPLE, "--work-dir", tmp_path)
    assert [each.scope for each in config.downtimes] == [
        "entries/north",
        "entries/west/clients/astro:frontend",
        "entries/west/clients/astro:urgent",
        "backends/factory",
        "clients/astro:urgent",
    ]
    north, west = config.downtimes[:2]
    assert (north.start, north.until) == (datetime(2020, 1, 1, tzinfo=UTC).timestamp(), None)
    assert (north.reason, west.until) == ("new cooling", datetime(2099, 1, 1, 6, tzinfo=UTC).timestamp())
    lines = [about(notes, words) for words in ("has ended", "was not imported", "is not START")]
    assert lines == [[f"glideinWMS.downtimes:{number}"] for number in (2, 7, 8)]


def test_references_are_expanded_only_where_the_factory_does(tmp_path):
    body = '<attrs><attr name="A" value="x"/><attr name="B" value="$(A) $$(A) $(DOLLAR)"/></attrs>'
    for root, expected in (("", "$(A) $$(A) $(DOLLAR)"), ('enable_attribute_expansion="True"', 'x "x" $')):
        config, _ = imported(tmp_path / "out", xml(tmp_path, body, root=root), "--force")
        assert config.entries["e"].attributes["B"] == expected


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(MAIN.replace("\n", "\r\n").encode("utf-8-sig"), id="from Windows"),
        pytest.param(MAIN.replace("UTF-8", "UTF-16").encode("utf-16"), id="UTF-16"),
        pytest.param(MAIN.replace("UTF-8", "ISO-8859-1").encode("latin-1"), id="Latin-1"),
        pytest.param(MAIN.replace("UTF-8", "windows-1252").encode("cp1252"), id="windows-1252"),
        pytest.param(
            MAIN.replace("&amp;", "&#38;").replace('h="True"', 'h="true"').encode(), id="other spellings"
        ),
    ],
)
def test_the_same_file_saved_another_way_gives_the_same_output(tmp_path, content):
    for name, data in (("clean", MAIN.encode()), ("other", content)):
        (tmp_path / "main.xml").write_bytes(data)
        imported(tmp_path / name, tmp_path / "main.xml")
    assert written(tmp_path / "other") == written(tmp_path / "clean")


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (MAIN[: MAIN.index("<per_entry") + 15], "24: the file is cut off inside the <max_jobs> of line 23"),
        (MAIN.replace("</glidein>\n", ""), "51: the file is cut off inside the <glidein> of line 2"),
        ("", "1: the file is empty"),
        (MAIN.encode("latin-1"), "20: a character at column 13 is not valid XML"),
        (MAIN.replace("UTF-8", "Shift_JIS"), "1: its encoding cannot be read"),
        (MAIN.replace("UTF-8", "no-such"), "1: its encoding cannot be read"),
        (MAIN.replace("&amp;", "&nbsp;"), "41: undefined entity"),
        ('\n<!DOCTYPE glidein [<!ENTITY a "b">]><glidein x="&a;"/>', "2: a DOCTYPE and its entities"),
        ('<!DOCTYPE glidein SYSTEM "other.dtd"><glidein x="&a;"/>', "1: a DOCTYPE and its entities"),
        ("<glidein>" + "<a>" * 100, "1: <a> is nested more than 32 deep"),
        ("<frontend/>", "1: <frontend> is not the root"),
        ("<glidein/>", "1: there is no <entry>"),
        (MAIN.replace('num_factories="2"', 'num_factories="0"'), "4: <submit> has num_factories='0'"),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) and value[:1].isdigit() else "",
)
def test_bad_xml_gets_its_file_and_line_and_nothing_is_written(tmp_path, content, expected):
    path = tmp_path / "bad.xml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    result = run_import(tmp_path / "out", path)
    assert (result.exit_code, (tmp_path / "out").exists()) == (2, False)
    assert f"{path}:{expected}" in result.stderr


def test_bad_entries_are_named_first_and_block_no_other(tmp_path):
    submit = '<config><submit><submit_attrs><submit_attr name="queue"/></submit_attrs></submit></config>'
    (tmp_path / "in.xml").write_text(f"""<glidein>
        <entry name="astray" gatekeeper="a b"/>
        <entries>
            <entry name="good" gatekeeper="a b"/><entyr name="misspelt"/><entry gatekeeper="a b"/>
            <entry name="twice" gatekeeper="a b"/><entry name="twice" gatekeeper="c d"/>
            <entry name="unsure" gatekeeper="a b" enabled="no"/><entry name="../up" gatekeeper="a b"/>
            <entry name="invalid" gatekeeper="a b">{submit}</entry>
            <entry name="cloud" gatekeeper="a" gridtype="ec2"/><entry name="old" enabled="False"/>
        </entries>
        <entry_sets><entry name="among_sets" gatekeeper="a b"/></entry_sets></glidein>""")
    result = run_import(tmp_path / "out", tmp_path / "in.xml")
    complaint = "Enabled entries that could not be imported: ../up, astray, cloud and 5 more.\n"
    assert (result.exit_code, result.stderr) == (0, complaint)
    lines = result.stdout.splitlines()
    expected = {
        "../up": "in.xml:6: <entry> has name='../up'",
        "astray": "in.xml:2: <entry> is misplaced",
        "cloud": "its grid type is 'ec2'",
        "in.xml:4": "<entry> needs name",
        "invalid": "the submit key queue may not be set",
        "misspelt": "is neither <entry> nor <entry_set>",
        "twice": "repeats the name twice of",
        "unsure": "has enabled='no'",
    }
    for line, (name, reason) in zip(lines, expected.items(), strict=False):
        assert line.startswith(f"LEFT OUT {name}: ") and reason in line
    assert lines[-1].endswith("<entry> needs gatekeeper (old).")
    assert list(load_config(tmp_path / "out/broker.toml").entries) == ["among_sets", "good"]


@pytest.mark.parametrize(
    ("attrs", "submit", "expected"),
    [
        ({"CPUS": "auto"}, {"+xcount": 8, "+maxMemory": 900}, (8, 0, 900, False)),
        ({"CPUS": "slot", "ESTIMATED_CPUS": 4, "MaxMemMBs": ""}, {}, (4, 0, None, False)),
        ({"CPUS": 8, "MaxMemMBs": 700}, {"+xcount": 5, "+maxMemory": 900}, (8, 0, 700, False)),
        ({}, {"RequestCpus": 4, "request_memory": 100}, (4, 0, 400, False)),
        (
            {"CPUS": "auto", "ESTIMATED_CPUS": 40},
            {"+xcount": 8, "+WantWholeNode": "True"},
            (40, 0, None, True),
        ),
        ({"CPUS": "node"}, {}, (1, 0, None, True)),
        ({"Resource_Slots": "GPUs,3,type=main"}, {"Request_GPUs": 1}, (1, 1, None, False)),
        ({"Resource_Slots": "ioslot,4; gpus, 2"}, {}, (1, 2, None, False)),
        ({"Resource_Slots": "GPUs,type=main"}, {}, (1, 1, None, False)),
        ({"Resource_Slots": "ioslot,4"}, {"Request_GPUs": 0}, (1, 0, None, False)),
    ],
)
def test_the_shape_is_what_the_entry_gets_and_adds_nothing_to_the_submission(
    tmp_path, attrs, submit, expected
):
    body = "".join(f'<submit_attr name="{key}" value="{value}"/>' for key, value in submit.items())
    body = f"<config><submit><submit_attrs>{body}</submit_attrs></submit></config><attrs>"
    body += "".join(f'<attr name="GLIDEIN_{key}" value="{value}"/>' for key, value in attrs.items())
    config, _ = imported(
        tmp_path, xml(tmp_path, f"{body}</attrs>", 'name="e" gridtype="arc" gatekeeper="ce"')
    )
    way = config.entries["e"].sub_entries["default"]
    pilot = way.launch("any").pilot
    assert (pilot.cpus, pilot.gpus, pilot.memory and pilot.memory >> 20, pilot.whole_node) == expected
    assert way.options.submit == {key: str(value) for key, value in submit.items()}
    assert shape_keys(pilot, "arc") == shape_keys(pilot, "condor") == {}


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.text(), st.text(), st.text())
def test_any_text_stays_text_in_toml(key, value, comment):
    text = toml.table(("t",), {("a", key): value, ("b",): [value]}, [comment])
    assert tomllib.loads(text) == {"t": {"a": {key: value}, "b": [value]}}


@needs_shared
def test_the_osg_factory_has_the_gatekeepers_and_limits_that_glideinwms_computes(tmp_path):
    left_out = json.loads(run_import(tmp_path, OSG, "--json").stdout)["left_out"]
    config = load_config(tmp_path / "broker.toml")
    expected = json.loads((OSG / "expected.json").read_text())
    enabled = {name: entry for name, entry in config.entries.items() if entry.enabled}
    assert enabled.keys() == expected["entries"].keys()
    for name, want in expected["entries"].items():
        entry, way = enabled[name], enabled[name].sub_entries["default"]
        assert way.options.grid_resource == f"{want['gridtype']} {want['gatekeeper']}"
        assert way.launch("any").pilot.glideinwms.auth_method == want["auth_method"]
        assert numbers(entry.limits) == want["per_entry"]
        assert numbers(entry.client_limits) == want["default_per_frontend"]
        assert {key: numbers(each) for key, each in entry.limits_by_client.items()} == want["per_frontends"]
    assert len(config.groups) == expected["totals"]["shared_gatekeepers"]
    assert len(config.entries) + len(left_out) == expected["totals"]["merged_entries"]
    assert sum(entry.sub_entries["default"].launch("any").pilot.gpus > 0 for entry in enabled.values()) == 52


@needs_shared
def test_an_entry_set_becomes_one_entry_with_its_sub_entries(tmp_path):
    (entry,) = imported(tmp_path, SHARED / "entry-set.xml")[0].entries.values()
    assert list(entry.sub_entries) == [f"EXAMPLE_Site_ce{number}" for number in (1, 2, 3)]
    assert numbers(entry.limits) == {"glideins": 300, "idle": 45, "held": 15}
    assert numbers(entry.limits_by_client["vo_a:frontend"]) == {"glideins": 50, "idle": 7, "held": 2}
