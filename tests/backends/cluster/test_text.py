"""What is judged or written from the configuration's text alone."""

from datetime import timedelta

import pytest

import broker
from broker import parts
from broker.backends import Outcome, Place, State
from broker.backends.cluster import tags
from broker.backends.slurm import SlurmBackend, records
from broker.config.errors import ConfigError

SHAPE = 'cpus = 4, memory = "2GB", disk = "1.0001GB", walltime = "90m30s", gpus = 2'


@pytest.fixture
def command(tmp_path):
    def render(kind, table="", pilot=SHAPE, backend="", count=5, entry="north"):
        program = "" if "glidein" in pilot else 'executable = "/p.sh", '
        (tmp_path / "broker.toml").write_text(
            f'[broker]\nname = "site"\nstate_dir = "/state"\n[backends.c]\ntype = "{kind}"\n{backend}\n'
            f'[entries.{entry}]\nbackend = "c"\nlimits = {{ max_idle = 9, max_total = 9 }}\n'
            f"pilot = {{ {program}{pilot} }}\n{kind} = {{ {table} }}\n"
        )
        config = parts.load_config(tmp_path / "broker.toml")
        batch = parts.make_batch(config, Place("c", entry, "default", "vo@x"), count, "0123456789abcdef")
        return parts.make_backend(config, "c").render(batch)["command"]

    return render


def test_sbatch_gets_the_tags_and_the_shape_and_then_the_operators_arguments(command):
    assert command("slurm", 'partition = "a", account = "astro", arguments = ["--tmp=%TM", "-q", "x%U"]') == [
        *("sbatch", "--parsable", "--job-name=site/north/default/vo@x//0123456789abcdef"),
        *("--comment=site/north/default/vo@x//0123456789abcdef", "--array=0-4"),
        "--output=/state-work/0123456789abcdef/logs/%A_%a.out",
        "--error=/state-work/0123456789abcdef/logs/%A_%a.err",
        *("--no-requeue", "--partition=a", "--account=astro", "--nodes=1", "--time=91", "--gres=gpu:2"),
        *("--ntasks=1", "--cpus-per-task=4", "--mem=2048M", "--tmp=1025M", "-q", "x0123456789abcdef"),
    ]


@pytest.mark.parametrize(
    ("table", "pilot", "shape"),
    [
        ("", f"{SHAPE}, request = false", ""),
        ("", f"{SHAPE}, whole_node = true", "--nodes=1 --time=91 --gres=gpu:2 --exclusive --mem=0"),
        (
            'arguments = ["--mem-per-cpu=1G", "--gpus=a100:%G"]',
            SHAPE,
            "--nodes=1 --time=91 --ntasks=1 --cpus-per-task=4 --mem-per-cpu=1G --gpus=a100:2",
        ),
    ],
)
def test_slurms_shape_gives_way(command, table, pilot, shape):
    words = command("slurm", table, pilot)
    assert words[words.index("--no-requeue") + 1 :] == shape.split()


def test_lsfs_default_arguments_carry_a_unit(command):
    assert command("lsf", 'queue = "long"') == [
        *("bsub", "-J", "site..north..default..vo.40x....0123456789abcdef[1-5]", "-q", "long"),
        *("-o", "/dev/null", "-n", "4", "-R", "rusage[mem=2048MB:tmp=1025MB] span[hosts=1]"),
        *("-M", "2048MB", "-W", "91", "-gpu", "num=2"),
    ]
    assert command("lsf", pilot="cpus = 1")[3:] == ["-o", "/dev/null", "-n", "1", "-R", "span[hosts=1]"]


def test_lsfs_arguments_are_wholly_the_operators(command):
    table = 'queue = "long", arguments = ["-q", "short", "-o", "%%J.%C%M", "-Jd", "%U"]'
    words = command("lsf", table, backend='sudo_user = "crunch"')
    assert words[:6] == ["sudo", "-E", "-u", "crunch", "bsub", "-J"]
    assert words[7:] == ["-q", "short", "-o", "%J.42048", "-Jd", "0123456789abcdef"]


@pytest.mark.parametrize(
    ("kind", "arguments", "complaint"),
    [
        ("lsf", '"-o", "%J.out"', "unknown %J"),
        ("lsf", '"-J", "%U"', "overwrite the broker's tags"),
        ("lsf", '"-Jname"', "overwrite the broker's tags"),
        ("lsf", '"-K"', "keep bsub from answering"),
        ("lsf", '"-M", "%MMB"', "needs a memory"),
        ("lsf", '"-n 4"', "two items"),
        ("lsf", '"-n", "4", "job.sh"', "in place of the pilot"),
        ("slurm", '"--qos=%X"', "unknown %X"),
        ("slurm", '"--job-name=x"', "overwrite the broker's tags"),
        ("slurm", '"--job", "x"', "overwrite the broker's tags"),
        ("slurm", '"-HJx"', "overwrite the broker's tags"),
        ("slurm", '"-a", "1-9"', "number of pilots"),
        ("slurm", '"--clusters=other"', "set `cluster` in the back end"),
        ("slurm", '"--qos=a", ":"', "in place of the pilot"),
    ],
)
def test_check_refuses_arguments_that_cannot_work(command, kind, arguments, complaint):
    with pytest.raises(ConfigError, match=complaint):
        command(kind, f"arguments = [{arguments}]", "cpus = 1")


def test_check_refuses_a_glidein_whose_lsf_arguments_ask_for_no_memory(command):
    glidein = 'glidein = { collector = "127.0.0.1", token_file = "/token" }'
    assert command("lsf", 'arguments = ["-R", "rusage[mem=%MMB]"]', glidein)[-1] == "rusage[mem=2048MB]"
    with pytest.raises(ConfigError, match="none of the memory"):
        command("lsf", 'arguments = ["-n", "%C"]', glidein)


def test_options_that_only_resemble_a_refused_one_pass(command):
    words = ["--wait-all-nodes=1", "--cluster-constraint=x", "-pMain", "--account=a", "--qos=J"]
    assert command("slurm", f"arguments = {words}")[-5:] == words


def test_check_refuses_two_back_ends_on_one_login(command):
    backends = 'ssh = "a@h"\n[backends.d]\ntype = "slurm"\nssh = ["ssh", "{}@h"]'
    assert command("slurm", backend=backends.format("b"))[0] == "sbatch"
    with pytest.raises(ConfigError, match="same queue"):
        command("slurm", backend=backends.format("a"))


def test_two_clusters_behind_one_login_are_two_queues(command):
    backends = 'ssh = "a@h"\ncluster = "east"\n[backends.d]\ntype = "slurm"\nssh = "a@h"\ncluster = "{}"'
    assert command("slurm", backend=backends.format("west"))[:2] == ["sbatch", "--clusters=east"]
    with pytest.raises(ConfigError, match="same queue"):
        command("slurm", backend=backends.format("East"))


def test_a_back_end_without_a_cluster_has_the_queue_that_is_in_stored_state(tmp_path):
    assert SlurmBackend("c", SlurmBackend.Settings(type="slurm", ssh="a@h"), "site", tmp_path).queue == "a@h "


@pytest.mark.parametrize("name", ["", "all", "east,west", "-x", "a b"])
def test_check_refuses_a_cluster_that_is_not_one(command, name):
    with pytest.raises(ConfigError, match="the name of one cluster"):
        command("slurm", backend=f'cluster = "{name}"')


def test_check_refuses_names_that_slurm_would_cut(command):
    with pytest.raises(ConfigError, match="too long"):
        command("slurm", entry="n" * 128 + f"]\nsub_entries.{'s' * 128} = {{}}\n#")


@pytest.mark.parametrize(
    ("backend", "folder"),
    [('work_dir = "w"', "{}/w"), ('ssh = "h"', ".pilot-broker"), ('ssh = "h"\nwork_dir = "~/w/"', "w")],
)
def test_a_relative_work_dir_is_beside_the_file_or_in_the_far_home(command, tmp_path, backend, folder):
    expected = f"--output={folder.format(tmp_path)}/0123456789abcdef/logs/%j.out"
    assert expected in command("slurm", backend=backend, count=1)


@pytest.mark.parametrize("backend", ['work_dir = "/a%j"', 'work_dir = "$HOME/a"', 'work_dir = ""', "ssh = 1"])
def test_check_refuses_a_setting_that_cannot_work(command, backend):
    with pytest.raises(ConfigError, match=backend.split()[0]):
        command("slurm", backend=backend)


@pytest.mark.parametrize("name", ["a./b/.40/c..//d", "N._@:+-/x"])
def test_any_name_survives_lsfs_alphabet(name):
    assert tags.unescape(tags.escape(name)) == name


@pytest.mark.parametrize("name", ["site/a/b/c//../..", "site2/a/b/c//" + "0" * 16, "site", ""])
def test_a_name_that_is_not_exactly_our_tags_is_a_strangers(name):
    assert tags.Tags("site", "c").read(name) is None


@pytest.mark.parametrize(
    ("state", "reason", "meaning", "started", "passing"),
    [
        ("PENDING", "Priority", State.IDLE, None, False),
        ("CONFIGURING", "None", State.IDLE, None, False),
        ("PENDING", "JobHeldAdmin", State.HELD, None, False),
        ("PENDING", "launch failed requeued held", State.HELD, None, True),
        ("SPECIAL_EXIT", "None", State.HELD, None, False),
        ("STOPPED", "None", State.HELD, 2, False),
        ("SIGNALING", "None", State.RUNNING, 2, False),
        ("COMPLETING", "None", State.LEAVING, None, False),
    ],
)
def test_slurms_states(state, reason, meaning, started, passing):
    seen = records.Row("1", "1", state, "1", "2", "", "", "", reason).seen(Place("c", "e", "s", "c"), "b")
    assert (seen.state, seen.started, seen.passing) == (meaning, started, passing)


@pytest.mark.parametrize(
    ("state", "status", "outcome", "code"),
    [
        ("TIMEOUT", "0:0", Outcome.TIMED_OUT, 0),
        ("OUT_OF_MEMORY", "0:125", Outcome.OUT_OF_MEMORY, 0),
        ("PREEMPTED", "0:0", Outcome.PREEMPTED, 0),
        ("CANCELLED by 123", "0:15", Outcome.REMOVED, 143),
        ("NODE_FAIL", "1:0", Outcome.FAILED, 1),
    ],
)
def test_a_slurm_pilot_that_reaches_its_wall_time_has_timed_out_and_so_on(state, status, outcome, code):
    answer = f"Welcome\n7_1|{state}|{status}|10|20|n1|billing=6,cpu=2|2001|s/e/b|\n"
    answer += "7_2|RUNNING|0:0|10|Unknown|n1||2001|s/e/b|\n"
    [(key, ending)] = records.endings(answer).items()
    assert (key, ending.outcome, ending.exit_code, ending.billing) == (("7_1", "b"), outcome, code, 6)


def test_ranges_of_tasks():
    assert records.job_ids("7_[0-1,4,6-10:2%3]") == ["7_0", "7_1", "7_4", "7_6", "7_8", "7_10"]
    assert records.job_ids("7_[0,2,4...]") is records.job_ids("7_[0,2,4") is None


@pytest.mark.parametrize(
    ("text", "seconds", "iso"),
    [
        ("90", 5400, "PT1H30M"),
        ("12:00", 720, "PT12M"),
        ("0:90", 90, "PT1M30S"),
        ("36:00:00", 129600, "P1DT12H"),
        ("1-12", 129600, "P1DT12H"),
        ("1-2:30", 95400, "P1DT2H30M"),
        ("1-02:03:04", 93784, "P1DT2H3M4S"),
        ("35:45.828", 2145.828, "PT35M45.828S"),
        ("1:05:07", 3907, "PT1H5M7S"),
        ("00:00:00", 0, "PT0S"),
        ("2-0", 172800, "P2D"),
        ("11291-21:00:48", 975618048, "P11291DT21H48S"),
    ],
)
def test_every_form_of_a_slurm_duration(text, seconds, iso):
    assert broker.parse_slurm_duration(text) == timedelta(seconds=seconds)
    assert broker.iso_duration(timedelta(seconds=seconds)) == iso


@pytest.mark.parametrize("text", ["UNLIMITED", "infinite", "-1", "Partition_Limit", "NOT_SET", "INVALID", ""])
def test_words_for_no_duration(text):
    assert broker.parse_slurm_duration(text) is None


@pytest.mark.parametrize("text", ["1h", "1.5", "1-", "-5", "1 2", "1:2:3:4", "1-2:3.5", "9" * 30, "9" * 400])
def test_what_is_no_slurm_duration_is_refused(text):
    with pytest.raises(ValueError, match="duration"):
        broker.parse_slurm_duration(text)


def test_templates_are_expanded_in_one_pass():
    expanded = broker.expand_arguments(
        ["%MMB", "%C%M", "%%%C", "%%C", "50%", "%U"], {"C": 4, "M": 2048, "U": "%C"}
    )
    assert expanded == ["2048MB", "42048", "%4", "%C", "50%", "%C"]
