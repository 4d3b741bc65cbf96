"""Calls the running daemon, and has the options that such commands share."""

import functools
import inspect
import io
import json
import re
import shlex
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, redirect_stderr, suppress
from dataclasses import dataclass, is_dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, NoReturn
from urllib.parse import quote, urlencode, urlsplit

import typer

from broker.cli.common import (
    DEFAULT_CONFIG,
    ConfigOption,
    JsonOption,
    argument,
    bad_usage,
    config_option,
    fail,
    option,
    print_json,
    safe,
    say,
)
from broker.config.errors import ConfigError
from broker.model.addresses import is_loopback
from broker.model.scopes import NAME_PATTERN

if TYPE_CHECKING:
    import ssl

Json = dict[str, Any]
Command = Callable[..., None]

_CONNECT_TIMEOUT = 10
_READ_TIMEOUT = 30
_BACKEND_TIMEOUT = 900  # The daemon may be waiting for a back end's own timeout.
_LARGEST_PAGE = 1000
_LONGEST_TARGET = 63 * 1024  # The daemon hangs up on a longer URL, perhaps before it has been sent.


def _file(name: str, text: str) -> Any:
    return option(f"--{name}-file FILE", text, envvar=f"PILOT_BROKER_{name.upper()}_FILE", readable=False)


@dataclass
class ChangeOptions:
    reason: Annotated[str, option("--reason TEXT", "Why you do this; kept in the audit.")] = ""
    dry_run: Annotated[bool, option("--dry-run", "Change nothing; say what would happen.")] = False


class _Address(NamedTuple):
    url: str
    token_file: Path | None
    own_certificate: Path | None = None


@dataclass
class Api:
    """Without a URL, the configuration says where the daemon listens and where its admin token is."""

    as_json: JsonOption = False
    config: ConfigOption = DEFAULT_CONFIG
    url: Annotated[str | None, option("--url URL", "The daemon to call.", envvar="PILOT_BROKER_URL")] = None
    token_file: Annotated[Path | None, _file("token", "A file with the token to send.")] = None
    ca_file: Annotated[Path | None, _file("ca", "The CA of the daemon's certificate.")] = None

    @property
    def address_options(self) -> str:
        """For the end of a printed command, so that it reaches this daemon when pasted, and no other."""
        given = {"--url": self.url, "--token-file": self.token_file, "--ca-file": self.ca_file}
        named = (f" {name} {shlex.quote(str(value))}" for name, value in given.items() if value)
        return config_option(self.config) + "".join(named)

    def get(self, path: str, query: Mapping[str, object] | None = None) -> Json:
        return self.call("GET", path, query)

    def pages(self, path: str, key: str, query: Mapping[str, object], limit: int, before: int | None) -> Json:
        found: list[Json] = []
        while True:
            page = self.get(
                path, {**query, "limit": min(limit - len(found), _LARGEST_PAGE), "before": before}
            )
            found += page[key]
            if (before := page["next"]) is None or len(found) >= limit:
                return {key: found, "next": before}

    def change(self, method: str, path: str, how: ChangeOptions, query: Json, **body: object) -> Json:
        query, body = query | {"dry_run": how.dry_run}, body | {"reason": how.reason}
        if method == "DELETE":  # It takes no body.
            return self.call(method, path, query | body)
        return self.call(method, path, query, body)

    def show(self, reply: Json, in_words: Callable[[Json], None]) -> None:
        (print_json if self.as_json else in_words)(reply)
        if reply.get("next") is not None and not self.as_json:
            say(f"There are more: add --before {reply['next']}, or a higher --limit.", err=True)

    def call(
        self, method: str, path: str, query: Mapping[str, object] | None = None, body: Json | None = None
    ) -> Json:
        """Any failure ends the command with a sentence."""
        given = {key: value for key, value in (query or {}).items() if value is not None}
        target = quote(f"/api/v1{path}", errors="replace") + "?" + urlencode(given, True, errors="replace")
        if len(target) > _LONGEST_TARGET:
            bad_usage("The selection is too long for one call: use a glob, or split it.")
        secret, lacking = self._token
        headers = {"Content-Type": "application/json"} | ({"Authorization": secret} if secret else {})
        status, content = self._exchange(method, target, None if body is None else json.dumps(body), headers)
        try:
            reply: Json = json.loads(content)
            detail = reply["detail"] if status != 200 else reply.get("detail")
        except (ValueError, KeyError, TypeError, AttributeError):
            fail(f"What answers at {self._address.url} is not pilot-broker (HTTP status {status}).")
        if status == 401 and not secret:
            detail = f"this needs a token{lacking}; give one with --token-file"
        if status != 200:
            (bad_usage if status in (400, 422) else fail)(str(detail))
        return reply

    def _exchange(self, method: str, target: str, body: str | None, headers: Json) -> tuple[int, bytes]:
        import http.client

        url = urlsplit(self._address.url)
        connection = (
            http.client.HTTPSConnection(url.netloc, timeout=_CONNECT_TIMEOUT, context=self._tls())
            if url.scheme == "https"
            else http.client.HTTPConnection(url.netloc, timeout=_CONNECT_TIMEOUT)
        )
        with closing(connection):
            try:
                connection.connect()
            except (OSError, UnicodeError) as error:
                self._unreachable(error)
            try:
                patient = method != "GET" or "/logs?" in target
                connection.sock.settimeout(_BACKEND_TIMEOUT if patient else _READ_TIMEOUT)
                connection.request(method, url.path + target, body, headers)
                response = connection.getresponse()
                return response.status, response.read()
            except (OSError, http.client.HTTPException) as error:
                doubt = "" if method == "GET" else " The change may have been made: see `pilot-broker audit`."
                fail(f"The daemon at {url.geturl()} did not answer: {safe(error)}.{doubt}")

    def _unreachable(self, error: Exception) -> NoReturn:
        import ssl

        url = self._address.url
        if isinstance(error, ConnectionRefusedError):
            hint = "" if self.url else f" Start it with `pilot-broker run --config {self.config}`."
            fail(f"The daemon is not running: nothing listens at {url}.{hint}")
        if isinstance(error, ssl.SSLCertVerificationError):
            fail(f"The certificate of {url} is not trusted ({error.verify_message}); see --ca-file.")
        fail(f"The daemon at {url} cannot be reached: {getattr(error, 'strerror', None) or error}.")

    def _tls(self) -> "ssl.SSLContext":
        import ssl

        trusted = self.ca_file or self._address.own_certificate
        try:
            context = ssl.create_default_context(cafile=trusted)
        except OSError as error:
            why = "it holds no PEM certificate" if isinstance(error, ssl.SSLError) else error.strerror
            bad_usage(f"{trusted} cannot be used: {why}.")
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        # On the daemon's own machine its certificate is known, but need not name the address.
        context.check_hostname = self._address.own_certificate is None
        return context

    @functools.cached_property
    def _address(self) -> _Address:
        if self.url:
            return _Address(_checked(self.url), self.token_file)
        from broker.config.address import load_address

        try:
            broker, api = load_address(self.config)
        except ConfigError as error:
            bad_usage(f"{error}\nTo reach a running daemon without it, give --url and --token-file.")
        if not api.port:
            bad_usage("The daemon chose its own port, and logged it at its start: give --url.")
        listen = {"0.0.0.0": f"127.0.0.1:{api.port}", "::": f"[::1]:{api.port}"}.get(api.host, api.listen)
        url = f"{'https' if api.tls_cert_file else 'http'}://{listen}"
        return _Address(url, self.token_file or broker.state_dir / "admin.token", api.tls_cert_file)

    @functools.cached_property
    def _token(self) -> tuple[str, str]:
        """The Authorization header, and why it is empty if it is. Reads may not need it."""
        if (path := self._address.token_file) is None:
            return "", ""
        try:
            with path.open(encoding="utf-8-sig", errors="replace") as file:
                secret = file.read(1000).strip()
            if secret.isascii() and secret.isprintable() and len(secret.split()) == 1:
                return f"Bearer {secret}", ""
            problem = f"{path} must hold one token as plain text, and nothing else"
        except OSError as error:
            problem = f"{path} cannot be read: {error.strerror}"
        if self.token_file:
            bad_usage(f"{problem}.")
        return "", f", and {problem}"


def _checked(text: str) -> str:
    try:
        url = urlsplit(text)
        valid = url.scheme in ("http", "https") and url.hostname and url.port != 0 and not url.username
    except ValueError:
        valid = False
    if not valid or not text.isascii() or not text.isprintable() or " " in text:
        bad_usage("--url needs an address such as https://broker.example.org:8618")
    if url.scheme == "http" and not is_loopback(url.hostname or ""):
        bad_usage(f"A daemon on another machine speaks only TLS: write https://{url.netloc}")
    return f"{url.scheme}://{url.netloc}{url.path.rstrip('/').removesuffix('/api/v1')}"


def complete_entry(context: typer.Context, incomplete: str) -> Iterator[str]:
    """Asks the daemon. The shell shows what goes to standard error, so a failure must be silent."""
    options = {key: context.params.get(key) for key in ("config", "token_file", "ca_file")}
    files: dict[str, Any] = {key: Path(value) for key, value in options.items() if value}
    with suppress(typer.Exit), redirect_stderr(io.StringIO()):
        entries = Api(url=context.params.get("url"), **files).get("/status")["entries"]
        prefix = "entries/" if incomplete.startswith("entries/") else ""
        yield from (prefix + name for name in entries)


@dataclass
class Where:
    scopes: Annotated[
        list[str] | None,
        argument(
            "SCOPE", "An entry, a scope such as clients/astro, or a glob.", autocompletion=complete_entry
        ),
    ] = None
    host: Annotated[list[str] | None, option("--host HOST", "Only sub-entries that use this host.")] = None
    where: Annotated[list[str] | None, option("--where ATTR=VALUE", "Only entries with this value.")] = None

    @property
    def query(self) -> Json:
        return {"scope": self.scopes, "host": self.host, "where": self.where}


EntryArgument = Annotated[str, argument("ENTRY", "An entry's name.", autocompletion=complete_entry)]
ClientOption = Annotated[str | None, option("--client CLIENT", "A client's name.")]
ForOption = Annotated[str | None, option("--for DURATION", "End after this long, such as 2h.")]
LimitOption = Annotated[int, option("--limit N", "Show at most N rows.", min=1)]
BeforeOption = Annotated[int | None, option("--before ID", "Show only rows older than this id.")]


def named(what: str, name: str) -> str:
    """Refuses a name that would change the meaning of the path that it goes into."""
    if not re.fullmatch(NAME_PATTERN, name):
        bad_usage(f"{safe(name)!r} is not the name of {what}.")
    return name


def command(app: typer.Typer, name: str | None = None, **more: Any) -> Callable[[Command], Command]:
    """As `app.command`, for a function that takes groups of options such as `Api`."""
    return lambda function: app.command(name, **more)(_with_groups(function))


def _with_groups(function: Command) -> Command:
    """Typer knows only single options, so a parameter that is a dataclass is replaced by its fields."""
    own = inspect.signature(function).parameters
    groups = {
        name: inspect.signature(own[name].annotation).parameters
        for name, each in own.items()
        if is_dataclass(each.annotation)
    }
    # The daemon's address comes last in the help.
    names = sorted(own, key=lambda name: own[name].annotation is Api)
    flat = [each for name in names for each in groups.get(name, {name: own[name]}).values()]

    @functools.wraps(function)
    def gather(**given: Any) -> None:
        made = {
            name: own[name].annotation(**{key: given.pop(key) for key in groups[name]}) for name in groups
        }
        function(**made, **given)

    parameters = [each.replace(kind=each.KEYWORD_ONLY) for each in flat]
    gather.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    gather.__annotations__ = {each.name: each.annotation for each in flat}
    return gather
