"""schemathesis calls every route that the OpenAPI document describes."""

import subprocess

from broker.web.routes import ROUTES
from tests.daemon import COMMAND
from tests.web.operating import bearer, small

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
# Random names would get no further than a 404.
SETTINGS = """
[dictionaries]
entry.values = ["north", "south"]
sub_entry.values = ["a"]
group.values = ["shared"]
backend.values = ["here"]
pilot.values = ["1", "2"]
scope.values = ["north", "n*", "groups/shared", "clients/astro"]
every.values = ["Sat,Sun", "22:00-06:00 Europe/Oslo"]
limit.values = [0, 7, "+20%", "-5"]
[parameters]
"body.every" = { dictionary = "every", probability = 0.8 }
"body.max_idle" = { dictionary = "limit", probability = 0.8 }
"path.entry" = { dictionary = "entry", probability = 0.8 }
"path.sub_entry" = { dictionary = "sub_entry", probability = 0.8 }
"path.group" = { dictionary = "group", probability = 0.8 }
"path.backend" = { dictionary = "backend", probability = 0.8 }
"path.pilot" = { dictionary = "pilot", probability = 0.8 }
"query.scope" = "north"
"""


def test_no_call_gets_a_server_error_or_a_reply_outside_the_schema(daemons, scratch):
    budget = {"astro": {"budget": {"core_hours": 100, "period": "day"}}}
    daemon = daemons(small(("north", 6), clients=budget)).start()
    daemon.reaches("north", idle=4)
    described = daemon.api("GET", "/openapi.json")["paths"]
    ours = {
        (route.method.lower(), route.path.removeprefix("/api/v1"))
        for route in ROUTES
        if "/api/" in route.path
    }
    assert {(method, path) for path, methods in described.items() for method in methods} == ours

    (scratch / "schemathesis.toml").write_text(SETTINGS)
    header = "Authorization: " + bearer(daemon, "fuzz", "admin")["Authorization"]
    done = subprocess.run(
        [
            *(
                COMMAND.with_name("schemathesis"),
                "run",
                f"{daemon.url}/api/v1/openapi.json",
                "--checks",
                CHECKS,
            ),
            *("--phases", "fuzzing", "--max-examples", "10", "--seed", "1", "--no-shrink"),
            *("--header", header),
            *("--suppress-health-check", "all", "--generation-database", "none", "--request-timeout", "60"),
        ],
        cwd=scratch,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    done_for_real = {row["action"] for row in daemon.rows("SELECT action FROM audit WHERE allowed")}
    assert {"set limits", "put request", "create token", "pause"} <= done_for_real
    assert "Traceback" not in daemon.log
