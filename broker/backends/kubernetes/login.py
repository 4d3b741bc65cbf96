"""Makes a client of the API server from the one login that the configuration names."""

import asyncio
import json
import logging
import ssl
from base64 import b64encode
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from broker.backends import BackendError
from broker.backends.kubernetes.settings import KubernetesSettings
from broker.process.command import run
from broker.process.environment import LOGIN_FILES, inherited

if TYPE_CHECKING:
    from kubernetes_asyncio.client import ApiClient, Configuration

# The library logs what it also raises, and at its lowest level whole Secrets.
logging.getLogger("kubernetes_asyncio").setLevel(logging.CRITICAL)


async def log_in(settings: KubernetesSettings) -> "ApiClient":
    await asyncio.to_thread(import_module, "kubernetes_asyncio")
    from kubernetes_asyncio import client, config

    configuration = client.Configuration(host="")
    configuration.trust_env = False  # Or it would take a password from ~/.netrc.
    # From 3.13, Python rejects an authority that has no key identifier, as in older clusters.
    configuration.disable_strict_ssl_verification = True
    try:
        if settings.kubeconfig:
            await _load(settings.kubeconfig, configuration, settings.timeout)
        else:
            config.load_incluster_config(configuration)
        if token := configuration.api_key.get("BearerToken"):
            configuration.api_key["BearerToken"] = token.strip()  # A tokenFile may end in a line break.
        return client.ApiClient(configuration)
    except Exception as error:  # The library lets any error through, and the text of most may quote a secret.
        source = settings.kubeconfig or "the service account of this pod"
        if isinstance(error, ssl.SSLError):
            raise BackendError(f"{source}: a certificate or key in it cannot be loaded") from None
        if isinstance(error, OSError):
            raise BackendError(f"{error.filename or source}: {error.strerror}") from None
        safe = isinstance(error, BackendError | config.ConfigException)
        raise BackendError(f"{source}: {error if safe else 'it is not a valid kubeconfig'}") from None
    finally:
        config.kube_config._cleanup_temp_files()  # It would leave private keys in /tmp until the exit.


async def _load(path: Path, configuration: "Configuration", timeout: float) -> None:
    from kubernetes_asyncio.config.kube_config import KubeConfigLoader

    # The library's own reader takes a missing file for an empty one, and quotes tokens in its errors.
    document = await asyncio.to_thread(_read, path)
    loader = KubeConfigLoader(document, config_base_path=str(path.parent))
    name = (loader.current_context or {})["context"].get("user")
    for user in (each.get("user") or {} for each in document.get("users") or () if each["name"] == name):
        if unsupported := user.keys() & {"auth-provider", "as"}:
            raise BackendError(f"{min(unsupported)} is not supported: use a token, a certificate or exec")
        if plugin := user.pop("exec", None):
            user.update(await _ask_plugin(plugin, path.parent, timeout))
    await loader.load_and_set(configuration)
    if not configuration.host:
        raise BackendError("its cluster names no server")


async def _ask_plugin(plugin: dict[str, Any], folder: Path, timeout: float) -> dict[str, str]:
    """Its answer as a kubeconfig's keys. The library would let it prompt, and outlive the daemon."""
    program = str(folder / plugin["command"]) if "/" in plugin["command"] else plugin["command"]
    request = {"apiVersion": plugin["apiVersion"], "kind": "ExecCredential", "spec": {"interactive": False}}
    environment = inherited(*LOGIN_FILES) | {each["name"]: each["value"] for each in plugin.get("env") or ()}
    environment["KUBERNETES_EXEC_INFO"] = json.dumps(request)
    result = await run([program, *(plugin.get("args") or ())], timeout=timeout, environment=environment)
    if result.status:
        raise BackendError(f"{program} ended with status {result.status}: {result.stderr.strip()}")
    try:
        given = json.loads(result.stdout)["status"]
        if given.get("token"):
            return {"token": given["token"]}
        return {
            f"client-{part.lower()}-data": b64encode(given[f"client{part}Data"].encode()).decode()
            for part in ("Certificate", "Key")
        }
    except (ValueError, TypeError, KeyError, AttributeError):
        raise BackendError(f"{program} printed no ExecCredential with a token or a certificate") from None


def _read(path: Path) -> Any:
    import yaml

    try:
        return yaml.safe_load(path.read_bytes())
    except yaml.MarkedYAMLError as error:
        line = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise BackendError(f"it is not valid YAML{line}") from None
