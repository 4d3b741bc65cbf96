"""Stand-ins for PBS's commands, with the messages and exit statuses of OpenPBS 23.06. They run their jobs.

The queue `parked` never starts a job. Tests call these thousands of times, so only built-in modules are used.
"""

import fcntl
import marshal
import os
import sys
import time

STATE = __file__.rpartition("/")[0] + "/state"
USER = os.environ.get("STANDIN_USER", "pilot")
NO_HISTORY = "PBS is not configured to maintain job history"
RESOURCES = ("select", "place", "walltime", "min_walltime", "max_walltime", "ncpus", "mem", "ngpus")
FRESH = {
    "server": {"default_queue": "workq", "max_array_size": "500", "job_history_enable": "True"},
    "queues": {
        "workq": {"queue_type": "Execution", "enabled": "True", "started": "True"},
        "parked": {"queue_type": "Execution", "enabled": "True", "started": "False"},
    },
    "jobs": {},  # A subjob that has not run has only its state.
    "next": 0,
    "up": True,
    "peer_up": True,  # It has the jobs with `_moved`, which a server without history has forgotten.
    "new_json": False,  # As versions after 23.06 write it.
}


class Server:
    """`with Server() as pbs` locks the state, and ends with a scheduling cycle."""

    def __init__(self, path=STATE):
        self.file = open(path, "r+b")  # noqa: PTH123, SIM115

    def __enter__(self):
        fcntl.flock(self.file, fcntl.LOCK_EX)
        self.state = marshal.loads(self.file.read())
        self.jobs, self.queues, self.settings = (self.state[key] for key in ("jobs", "queues", "server"))
        return self

    def __exit__(self, *_):
        with self.file:
            self.file.seek(0)
            self.file.write(marshal.dumps(self.state))

    @property
    def history(self):
        return self.settings.get("job_history_enable") == "True"

    def subjobs(self, key):
        return [each for each in self.jobs if each != key and whole(each) == key]

    def record(self, key):
        """The server makes up a subjob's record from its array's, exit status and all."""
        job, array = self.jobs[key], self.jobs[whole(key)]
        if key == whole(key) or "exec_host" in job:
            return job
        over = {"job_state": "F" if array["job_state"] == "F" else "X", "comment": "Subjob finished"}
        return array | job | (over if job["job_state"] == "X" else {})

    def schedule(self):
        for key, job in self.jobs.items():
            array = self.jobs[whole(key)]
            ready = job["job_state"] == "Q" and array["job_state"] in "QB" and "[]" not in key
            if ready and self.queues[array["queue"]].get("started") == "True":
                self.start(key)

    def start(self, key):
        array = self.jobs[whole(key)]
        self.jobs[key] = job = array | {"job_state": "R", "exec_host": "node7/0*2", "stime": time.time()}
        job["comment"] = "Job run at Thu Dec 31 at 09:01 on (node7:ncpus=2)"
        if key != whole(key):
            array |= {"job_state": "B", "stime": job["stime"], "comment": "Job Array Began at Thu Dec 31"}
        job["_pid"] = os.fork()
        if not job["_pid"]:
            os.setsid()
            for number in range(3):
                os.dup2(os.open(os.devnull, os.O_RDWR), number)
            os.dup2(os.open(spool(key), os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
            os.close(self.file.fileno())
            environment = job["_environment"] | {"PBS_JOBID": key, "PATH": "/usr/bin:/bin"}
            status = os.spawnve(os.P_WAIT, "/bin/sh", ["sh", "-c", job["_script"]], environment)
            with Server() as pbs:
                if pbs.jobs.get(key, {}).get("_pid") == os.getpid() and pbs.jobs[key]["job_state"] == "R":
                    pbs.finish(key, "93" if status else "92", Exit_status=str(status % 256))
            os.killpg(0, 9)  # PBS ends what a job leaves behind.

    def finish(self, key, substate, **more):
        job, array = self.jobs[key], self.jobs[whole(key)]
        if key == whole(key) or ("exec_host" in job and self.history):
            job |= {"job_state": "F" if key == whole(key) else "X", "substate": substate, **more}
            job |= {"mtime": time.time(), "obittime": time.time(), "resources_used.cput": "00:01:30"}
        else:
            self.jobs[key] = {"job_state": "X"}
        family = self.subjobs(whole(key))
        if family and more.get("Exit_status", "0") != "0":
            array["Exit_status"] = "1"
        if all(self.jobs[each]["job_state"] == "X" for each in family):
            array["job_state"] = "F"
            for each in [] if self.history else [whole(key), *family]:
                del self.jobs[each]


def spool(key):
    return f"{STATE.rpartition('/')[0]}/spool/{key}.ER"


def whole(key):
    number, _, rest = key.partition("[")
    return f"{number}[]{rest.partition(']')[2]}" if rest else key


def fail(status, text):
    print(text, file=sys.stderr)
    sys.exit(status)


def seconds(text):
    return sum(int(part) * 60**power for power, part in enumerate(reversed(text.split(":"))))


def qsub(pbs, arguments):
    given, resources, words = {}, {}, iter(arguments)
    for word in words:
        given[word] = None if word in ("-f", "-h") else next(words)
        if word == "-l":
            resources |= [given[word].split("=", 1)]
    name, queue = given.get("-N", "STDIN"), given.get("-q", pbs.settings["default_queue"])
    count = int(given["-J"].removeprefix("1-")) if "-J" in given else 1
    limits, chunk = pbs.queues.get(queue, {}), resources.get("select", "1").split(":")[1:]
    unknown = {*resources, *(each.partition("=")[0] for each in chunk)} - set(RESOURCES)
    queued = sum(
        job["job_state"] not in "XF" and pbs.jobs[whole(key)]["queue"] == queue and "[]" not in key
        for key, job in pbs.jobs.items()
    )
    most = "".join(limits.get("max_queued", ())).partition("[u:PBS_GENERIC=")[2].partition("]")[0]
    too_long = seconds(resources.get("walltime") or resources.get("max_walltime", "0")) > seconds(
        limits.get("resources_max.walltime", "9999:0:0")
    )
    is_array = "-J" in given
    for refused, status, text in [
        (len(name) > 230 or not all(c.isalnum() or c in "-_+." for c in name), 2, "illegal -N value"),
        (is_array and count < 2, 2, "illegal -J value"),
        (is_array and given.get("-r") == "n", 2, " cannot submit non-rerunable Array Job"),
        (not limits, 170, "Unknown queue"),
        (unknown, 187, f"Unknown resource: {''.join(unknown)}"),
        ("place" in resources and "select" not in resources, 7, 'Cannot have "place" without "select"'),
        (is_array and "min_walltime" in resources, 61, '"min_walltime" and "max_walltime" are not valid'),
        (count > int(pbs.settings["max_array_size"]), 3, "Array job exceeds server or queue size limit"),
        (limits.get("enabled") != "True", 173, "Queue is not enabled"),
        (too_long, 188, "Job violates queue and/or server resource limits"),
        (most and queued + count > int(most), 38, "would exceed queue generic's per-user limit"),
    ]:  # fmt: skip
        if refused:
            fail(status, f"qsub: {text}")
    key = f"{pbs.state['next']}{'[]' * is_array}.pbs.example.org"
    pbs.state["next"] += 1
    exported = dict(os.environ) if pbs.settings.get("default_qsub_arguments") == "-V" else {}
    pbs.jobs[key] = {
        "Job_Name": name,
        "Job_Owner": f"{USER}@login.example.org",
        "job_state": "H" if "-h" in given else "Q",
        "queue": queue,
        "ctime": time.time(),
        "Hold_Types": "u" if "-h" in given else "n",
        **{f"Resource_List.{each}": value for each, value in resources.items()},
        **{f"Variable_List.{each}": value for each, value in ({"PBS_O_WORKDIR": "/"} | exported).items()},
        "Submit_arguments": " ".join(arguments),
        "_script": sys.stdin.read(),
        "_environment": {"HOME": os.environ.get("HOME", "/")} | exported,
    }
    for index in range(1, count + 1) if is_array else ():
        pbs.jobs[key.replace("[]", f"[{index}]")] = {"job_state": "Q"}
    print(key, flush=True)
    pbs.schedule()


def qselect(pbs, arguments):
    if "-x" in arguments and not pbs.history:
        fail(0, f"qselect: {NO_HISTORY}")
    user = arguments[arguments.index("-u") + 1]
    for key, job in pbs.jobs.items():
        wanted = job["job_state"] == "M" if "-s" in arguments else job["job_state"] not in "FM"
        if key == whole(key) and wanted and "_moved" not in job and job["Job_Owner"].startswith(f"{user}@"):
            print(key)


def qstat(pbs, arguments):
    if "-B" in arguments or "-Q" in arguments:
        return show(pbs, *(("Server", {"pbs": pbs.settings}) if "-B" in arguments else ("Queue", pbs.queues)))
    keys = [word for word in arguments if word[0].isdigit()]
    if "-E" in arguments:
        known = [key for key in keys if key in pbs.jobs and "_moved" not in pbs.jobs[key]]
    else:  # It follows a job that has moved, but its JSON has only the first that it finds.
        known = [key for key in keys if key in pbs.jobs][:1]
        if known and "_moved" in pbs.jobs[known[0]] and not pbs.state["peer_up"]:
            no_connection(pbs, "qstat")
    shown = [key for key in known if "-x" in arguments or pbs.jobs[key]["job_state"] not in "FM"]
    if "-x" in arguments and not pbs.history:
        show(pbs, "Jobs", {})
        fail(0, f"qstat: {NO_HISTORY} {keys[-1]}")
    show(pbs, "Jobs", {each: pbs.record(each) for key in shown for each in [key, *pbs.subjobs(key)]})
    if known and not shown:  # With -E, an error shows only if no job does.
        fail(35, f"qstat: {keys[-1]} Job has finished, use -x or -H to obtain historical job information")
    return None if shown else fail(153, f"qstat: Unknown Job Id {keys[-1]}")


def show(pbs, kind, records):
    new = pbs.state["new_json"]
    indent, colon = ("\t", ":\t") if new else ("    ", ":")

    def value(text):
        text = time.ctime(text) if isinstance(text, float) else text
        try:
            float(text)
        except ValueError:
            escaped = text.replace("\\", "\\\\").replace('"', '\\"') if new else text
            return '"' + escaped.replace("\n", "\\n") + '"'
        return f'"{text}"' if new and not text.isdigit() else text

    def block(items, depth):
        lines = []
        for key, item in items.items():
            for each in item if isinstance(item, list) else [item]:  # A key comes once for each value.
                text = block(each, depth + 1) if isinstance(each, dict) else value(each)
                lines.append(f'{indent * depth}"{key}"{colon}{text}')
        return "{\n" + ",\n".join(lines) + f"\n{indent * (depth - 1)}}}"

    def nested(record):
        groups = {}
        for key, item in record.items():
            name, _, resource = key.partition(".")
            if not name.startswith("_"):
                groups[name] = groups.get(name, {}) | {resource: item} if resource else item
        return groups

    head = {"timestamp": str(int(time.time())), "pbs_version": "23.06.06", "pbs_server": "pbs"}
    print(block(head | ({kind: {key: nested(each) for key, each in records.items()}} if records else {}), 1))


def qdel(pbs, arguments):
    key, *others = [word for word in arguments if word[0].isdigit()]
    if others:  # The real server survives some such lists, but nobody can tell which.
        pbs.state["up"] = False
        return
    first, _, last = key.partition("[")[2].partition("]")[0].partition("-")
    indices = range(int(first), int(last) + 1) if last else ()
    if whole(key) not in pbs.jobs:
        fail(153, f"qdel: Unknown Job Id {key}")
    if pbs.jobs[whole(key)]["job_state"] == "F":
        fail(35, f"qdel: Job has finished {key}")
    for each in [whole(key).replace("[]", f"[{index}]") for index in indices] or [key]:
        job = pbs.jobs[each]
        if job["job_state"] in "RS":
            if "_pid" in job:
                os.system(f"kill -TERM {job['_pid']} -{job['_pid']} 2>/dev/null")
            comment = f"{job.get('comment')} and terminated by {USER}@login.example.org"
            pbs.finish(each, "91", Exit_status="271", comment=comment)
        elif job["job_state"] != "X":
            pbs.finish(each, "91")


def qrls(pbs, arguments):
    [key] = arguments
    if key != whole(key):
        fail(156, f"qrls: Invalid request {key}")
    if key not in pbs.jobs:
        fail(153, f"qrls: Unknown Job Id {key}")
    if pbs.jobs[key]["Hold_Types"] == "u":  # Any other hold stays, with no word of that.
        pbs.jobs[key] |= {"Hold_Types": "n", "job_state": "Q"}
    pbs.schedule()


def no_connection(pbs, name):
    if name == "qstat":
        show(pbs, "Jobs", {})
    text = f"Connection refused\n{name}: cannot connect to server pbs (errno=15010)"
    fail(255 if name == "qstat" else 162, text)


def main(name):
    with Server() as pbs:
        if not pbs.state["up"]:
            no_connection(pbs, name)
        globals()[name](pbs, sys.argv[1:])
