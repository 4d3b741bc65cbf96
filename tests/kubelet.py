"""A stand-in for the kubelet of one big node, true to the real one in what a client of the API can see.

It runs pods that have one container and are never restarted. An image with `missing` in its name cannot be
pulled. It acts at once where the real one may take a minute, as in renewing a Secret's files.
"""

import asyncio
import json
import os
import resource
import signal
import ssl
import sys
from contextlib import suppress
from pathlib import Path

import aiohttp
from aiohttp import web

from tests.node import pods
from tests.node.pods import EVICTED, NEVER_STARTED
from tests.node.worker import PodWorker, tail

NODE = "node"
ROOM = {"cpu": "100k", "memory": "1Pi", "ephemeral-storage": "1Pi", "pods": "10k", "nvidia.com/gpu": "1k"}
PULL_PROBLEMS = {
    "ErrImagePull": "image can't be pulled",
    "ImagePullBackOff": "trying and failing to pull image",
}


class Kubelet:
    def __init__(self, folder, session):
        self.folder, self.session = folder, session
        self.pods, self.objects, self.tasks = {}, {}, asyncio.TaskGroup()

    async def call(self, method, path, body):
        """None if the object has gone, or another has taken its name."""
        kind = "application/strategic-merge-patch+json" if method == "PATCH" else "application/json"
        while True:
            with suppress(aiohttp.ClientConnectionError):
                sent = self.session.request(
                    method, path, data=json.dumps(body), headers={"Content-Type": kind}
                )
                async with sent as reply:
                    if reply.ok:
                        return await reply.json()
                    print("kubelet:", method, path, await reply.text(), flush=True)
                    if reply.status < 500 and reply.status != 429:
                        return None
            await asyncio.sleep(0.5)

    def find(self, namespace, kind, name):
        return self.objects.get((f"{kind.lower()}s", namespace, name))

    async def follow(self, kind, **query):
        """A watch without a version begins with every object that there is."""
        query["watch"] = "true"
        while True:
            with suppress(aiohttp.ClientError):
                async with self.session.get(kind, params=query, raise_for_status=True) as reply:
                    async for line in reply.content:
                        event = json.loads(line)
                        if event["type"] == "ERROR":
                            query.pop("resourceVersion", None)
                            break
                        query["resourceVersion"] = event["object"]["metadata"]["resourceVersion"]
                        self.note(kind, event["object"], gone=event["type"] == "DELETED")
            await asyncio.sleep(0.2)

    def note(self, kind, found, gone):
        namespace, name, uid = (found["metadata"][key] for key in ("namespace", "name", "uid"))
        self.objects[kind, namespace, name] = None if gone else found
        if kind == "pods":
            if uid not in self.pods:
                self.pods[uid] = PodWorker(self, found)
                self.tasks.create_task(self.pods[uid].live())
            (self.pods.pop(uid) if gone else self.pods[uid]).update(found, gone)
        else:
            for pod in self.pods.values():
                if pod.namespace == namespace:
                    pod.changed.set()

    def named(self, request):
        name = request.match_info["pod"]
        if found := self.find(request.match_info["namespace"], "pod", name):
            return self.pods[found["metadata"]["uid"]]
        raise web.HTTPNotFound(text=f'pod "{name}" does not exist')

    async def logs(self, request):
        pod = self.named(request)
        subject = f'container "{pod.spec["name"]}" in pod "{pod.name}"'
        if not pod.state or "waiting" in pod.state:
            reason = pod.state["waiting"]["reason"] if pod.state else "ContainerCreating"
            raise web.HTTPBadRequest(
                text=f"{subject} is waiting to start: {PULL_PROBLEMS.get(reason, reason)}"
            )
        if pod.state == {"terminated": NEVER_STARTED}:
            raise web.HTTPBadRequest(text=f"{subject} is terminated")
        if pod.failure == EVICTED and "terminated" in pod.state:  # Its container is removed at once.
            return web.Response(text=f"unable to retrieve container logs for {pods.container_id(pod.pod)}")
        output = bytes(pod.container.output if pod.container else b"")
        if "tailLines" in request.query:
            output = tail(output, int(request.query["tailLines"]))
        return web.Response(
            body=output[: int(request.query.get("limitBytes", len(output)))], content_type="text/plain"
        )

    async def evict(self, request):
        self.named(request).stop(0, EVICTED)
        return web.Response()

    async def kill_for_memory(self, request):
        pod = self.named(request)
        pod.out_of_memory = True
        pod.container.signal(signal.SIGKILL)
        return web.Response()

    async def run(self, port):
        application = web.Application()
        application.router.add_get("/containerLogs/{namespace}/{pod}/{container}", self.logs)
        application.router.add_post("/evict/{namespace}/{pod}", self.evict)
        application.router.add_post("/oom/{namespace}/{pod}", self.kill_for_memory)
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(self.folder / "certificate", self.folder / "key")
        await (runner := web.AppRunner(application)).setup()
        await web.TCPSite(runner, pods.ADDRESS, port, ssl_context=tls).start()
        status = {
            "capacity": ROOM,
            "conditions": [{"type": "Ready", "status": "True", "reason": "KubeletReady"}],
            "addresses": [{"type": "InternalIP", "address": pods.ADDRESS}],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": port}},
        }
        labels = {"kubernetes.io/hostname": NODE, "kubernetes.io/os": "linux"}
        assert await self.call(
            "POST", "nodes", {"metadata": {"name": NODE, "labels": labels}, "status": status}
        )
        async with self.tasks:
            self.tasks.create_task(self.follow("pods", fieldSelector=f"spec.nodeName={NODE}"))
            self.tasks.create_task(self.follow("secrets"))
            self.tasks.create_task(self.follow("configmaps"))
            (self.folder / "ready").touch()


async def main(folder, api_port, port):
    os.umask(0o022)
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]  # A running pod takes two descriptors.
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    token = (folder / "tokens").read_text().partition(",")[0]
    async with aiohttp.ClientSession(
        f"https://127.0.0.1:{api_port}/api/v1/",
        connector=aiohttp.TCPConnector(ssl=ssl.create_default_context(cafile=folder / "certificate")),
        headers={"Authorization": f"Bearer {token}", "User-Agent": "kubelet"},
        timeout=aiohttp.ClientTimeout(),
        read_bufsize=4 << 20,  # A line of a watch is a whole object.
    ) as session:
        await Kubelet(folder, session).run(port)


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])))
