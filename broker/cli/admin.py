"""`reload`, `audit`, `token` and `request`."""

import json
from functools import partial
from typing import Annotated

import typer

from broker.cli import remote
from broker.cli.common import argument, fail, option, safe, say
from broker.cli.remote import Api, ClientOption, EntryArgument, ForOption, Json, command, named
from broker.cli.tables import or_none, print_requests, table, when

app = typer.Typer()
token = typer.Typer(no_args_is_help=True, help="Create, list and revoke API tokens.")
request = typer.Typer(no_args_is_help=True, help="Put, list and withdraw requests.")
app.add_typer(token, name="token")
app.add_typer(request, name="request")

NameArgument = Annotated[str, argument("NAME", "The token's name, which the audit shows.")]
ClientArgument = Annotated[str, argument("CLIENT", "A client's name.")]


@command(app)
def reload(
    api: Api,
    how: remote.ChangeOptions,
    force: Annotated[bool, option("--force", "Reload even if a file is emptied or gone.")] = False,
) -> None:
    """Have the daemon read its configuration again, and print what differs."""
    api.show(api.change("POST", "/reload", how, {}, force=force), partial(_reloaded, api))


def _reloaded(api: Api, reply: Json) -> None:
    did = "Dry run; the file is valid" if reply["dry_run"] else "Reloaded"
    say(f"{did}." + ("" if reply["changes"] else " Nothing differs."))
    for scope, lines in reply["changes"].items():
        say("\n  ".join([scope, *map(safe, lines)]))
    for each in reply["masked"]:
        value = or_none(each["value"])
        until = f" until {when(each['until'])}" if each["until"] else ""
        say(
            f"! {each['key']} of {each['scope']} stays {value}, by an override of {each['who']}{until}; "
            f"`pilot-broker limits reset {each['scope']} {each['key']}{api.address_options}` lifts it."
        )


@command(app)
def audit(
    api: Api,
    target: Annotated[str | None, argument("TEXT", "Only scopes or paths that contain this.")] = None,
    who: Annotated[str | None, option("--who NAME", "Only what this token did.")] = None,
    within: Annotated[str | None, option("--within DURATION", "Only records at most this old.")] = None,
    refused: Annotated[bool, option("--refused", "Only refused attempts.")] = False,
    limit: remote.LimitOption = 50,
    before: remote.BeforeOption = None,
) -> None:
    """Show who changed what, and refused attempts; the newest first."""
    query = {"target": target, "who": who, "within": within, "refused": refused}
    api.show(api.pages("/audit", "records", query, limit, before), _audit)


def _audit(reply: Json) -> None:
    records = [
        each | {"action": "refused " * (not each["allowed"]) + each["action"]} for each in reply["records"]
    ]
    table(records, "id time who action target detail", gap=False, time="at", detail=_detail)
    if not records:
        say("No record matches.")


def _detail(record: Json) -> str:
    # A limit of null was lifted; any other empty value was not given.
    return " ".join(
        f"{key}={json.dumps(value, ensure_ascii=False)}"
        for key, value in record["detail"].items()
        if value or type(value) is int or key.startswith("max_") or key == "budget"
    )


@command(token, "create")
def create_token(
    api: Api,
    name: NameArgument,
    role: Annotated[str, option("--role ROLE", "reader, client, operator or admin.")],
    client: ClientOption = None,
    ttl: ForOption = None,
) -> None:
    """Make a token, and print its secret this once. The role client needs --client."""
    body = {"name": name, "role": role.lower(), "client": client, "ttl": ttl}
    api.show(api.call("POST", "/tokens", body=body), lambda reply: say(reply["secret"]))


@command(token, "list")
def list_tokens(api: Api) -> None:
    """List the tokens."""
    reply, headings = api.get("/tokens"), "token role client created by expires"
    api.show(reply, lambda _: table(reply["tokens"], headings, gap=False, token="name", by="created_by"))


@command(token, "revoke")
def revoke_token(api: Api, name: NameArgument) -> None:
    """Revoke a token at once. Revoking admin writes a new admin.token."""
    renewed = " A new one is in admin.token, in the daemon's state_dir." if name == "admin" else ""
    reply = api.call("DELETE", f"/tokens/{named('a token', name)}")
    api.show(reply, lambda _: say(f"Revoked {name}.{renewed}"))


@command(request, "set")
def set_request(
    api: Api,
    client: ClientArgument,
    entry: EntryArgument,
    idle: Annotated[int, option("--idle N", "Pilots to keep queued.", min=0)],
    total: Annotated[int | None, option("--total N", "The most pilots in any state.", min=0)] = None,
    ttl: ForOption = None,
) -> None:
    """Make, change or renew a request. Without --for it lasts an hour."""
    body = {"idle": idle, "total": total} | ({} if ttl is None else {"ttl": ttl})
    reply = api.call("PUT", _path(client, entry), body=body)
    api.show(reply, lambda _: print_requests([reply]))
    if reason := reply.get("not_served"):
        fail(f"The request stands, but gets no pilot yet, as {safe(reason)}.")


@command(request, "delete")
def delete_request(api: Api, client: ClientArgument, entry: EntryArgument) -> None:
    """Withdraw a request that was made with `request set` or over REST."""
    reply = api.call("DELETE", _path(client, entry))
    api.show(reply, lambda _: say("Withdrawn." if reply["requests"] else "There was no such request."))


@command(request, "list")
def list_requests(
    api: Api,
    client: ClientOption = None,
    entry: Annotated[str | None, option("--entry ENTRY", "An entry's name.")] = None,
) -> None:
    """List the requests in force, from every source."""
    reply = api.get("/requests", {"client": client, "entry": entry})
    api.show(reply, lambda _: print_requests(reply["requests"]) if reply["requests"] else say("No request."))


def _path(client: str, entry: str) -> str:
    return f"/requests/{named('a client', client)}/{named('an entry', entry.removeprefix('entries/'))}"
