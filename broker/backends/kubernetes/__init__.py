"""Pilots as pods in a Kubernetes namespace."""

from importlib.util import find_spec

if not find_spec("kubernetes_asyncio"):  # It is large, so only a first call loads it.
    raise ImportError("install pilot-broker with its extra, as pilot-broker[kubernetes]")

from broker.backends.kubernetes.backend import KubernetesBackend
from broker.backends.kubernetes.settings import KubernetesOptions, KubernetesSettings

__all__ = ["KubernetesBackend", "KubernetesOptions", "KubernetesSettings"]
