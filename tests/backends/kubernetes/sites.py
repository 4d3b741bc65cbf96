from broker.backends.kubernetes import KubernetesBackend, KubernetesOptions, KubernetesSettings
from tests.backends.contract import Site

IMAGE = "registry.example/pilot:1"
NOWHERE = {"pool": "none"}
RESTRICTED = {
    "runAsNonRoot": True,
    "runAsUser": 1234,
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "seccompProfile": {"type": "RuntimeDefault"},
}


def options(**keys):
    return KubernetesOptions.model_validate({"image": IMAGE} | keys)


def site_of(cluster, **settings):
    own = {"type": "kubernetes", "namespace": cluster.namespace, "kubeconfig": cluster.kubeconfig}
    settings = KubernetesSettings(**own | settings)
    return Site(KubernetesBackend, settings, options(), options(node_selector=NOWHERE), one_log=True)
