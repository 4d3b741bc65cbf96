"""A stand-in for the kubelet of one big node, true to the real one in what a client of the API can see.

It runs pods that have one container and are never restarted. An image with `missing` in its name cannot be
pulled. It acts at once where the real one may take a minute, as in renewing a Secret's files.
"""

import asyncio
import json
import os
import shutil
import signal
import ssl
import subprocess
import sys
import traceback
from contextlib import suppress
from functools import partial
from pathlib import Path

import aiohttp
from aiohttp import web

from tests import pods
from tests.container import Container, give_to_group, write_files
from tests.pods import Waiting

NODE = "node"
ROOM = {"cpu": "100k", "memory": "1Pi", "ephemeral-storage": "1Pi", "pods": "10k", "nvidia.com/gpu": "1k"}
DEADLINE = ("DeadlineExceeded", "Pod was active on the node longer than the specified deadline")
EVICTED = ("Evicted", "The node was low on resource: memory. Threshold quantity: 100Mi, available: 51200Ki. ")
NEVER_STARTED = {
    "exitCode": 137,
    "reason": "ContainerStatusUnknown",
    "message": "The container could not be located when the pod was terminated",
}
LEAST_GRACE = 2
PULL_PROBLEMS = {
    "ErrImagePull": "image can't be pulled",
    "ImagePullBackOff": "trying and failing to pull image",
}


class Pod:
    def __init__(self, kubelet, pod):
        self.kubelet, self.pod, self.changed = kubelet, pod, asyncio.Event()
        self.namespace, self.name = pod["metadata"]["namespace"], pod["metadata"]["name"]
        self.path = f"namespaces/{self.namespace}/pods/{self.name}"
        self.folder = kubelet.folder / "pods" / pod["metadata"]["uid"]
        self.spec = pod["spec"]["containers"][0]
        self.find = partial(kubelet.find, self.namespace)
        self.container = self.state = self.failure = None
        self.stopping = self.gone = self.out_of_memory = False
        self.token, self.written = "", {}

    def update(self, pod, gone=False):
        self.pod, self.gone = pod, gone
        if gone or "deletionTimestamp" in pod["metadata"]:
            self.stop(pod["metadata"].get("deletionGracePeriodSeconds", 0))

    def stop(self, grace, failure=None):
        if self.container:
            if not self.stopping:
                self.container.signal(signal.SIGTERM)
            asyncio.get_running_loop().call_later(
                max(grace, LEAST_GRACE), self.container.signal, signal.SIGKILL
            )
        self.stopping, self.failure = True, self.failure or failure
        self.changed.set()

    async def until(self, condition):
        while not condition():
            self.changed.clear()
            await self.changed.wait()

    async def report(self, state, **more):
        self.state = state
        status = pods.status(self.pod, state, **more)
        patch = {"metadata": {"uid": self.pod["metadata"]["uid"]}, "status": status}
        if reply := await self.kubelet.call("PATCH", f"{self.path}/status", patch):
            self.pod = self.pod | {"status": reply["status"]}

    async def live(self):
        spec = self.pod["spec"]
        await self.report(Waiting("ContainerCreating").state, sandbox=False)
        if seconds := spec.get("activeDeadlineSeconds"):
            grace = spec["terminationGracePeriodSeconds"]
            asyncio.get_running_loop().call_later(seconds, self.stop, grace, DEADLINE)
        try:
            ended = await self.run()
        except Exception:  # The test that made this pod should see why, and no other test should suffer.
            ended = {"exitCode": 128, "reason": "StandInError", "message": traceback.format_exc()}
        await self.report({"terminated": ended}, sandbox="containerID" in ended, failure=self.failure)
        await self.until(lambda: self.gone or "deletionTimestamp" in self.pod["metadata"])
        options = {"gracePeriodSeconds": 0, "preconditions": {"uid": self.pod["metadata"]["uid"]}}
        if not self.gone:
            await self.kubelet.call("DELETE", self.path, options)
        shutil.rmtree(self.folder, ignore_errors=True)

    async def run(self):
        """Returns the container's last state."""
        spec = self.pod["spec"]
        if len(spec["containers"]) > 1 or "initContainers" in spec or spec["restartPolicy"] != "Never":
            raise NotImplementedError("only one container, which is never restarted")
        (self.folder / "container").mkdir(parents=True)
        if "serviceAccountToken" in str(spec.get("volumes")):
            account = f"namespaces/{self.namespace}/serviceaccounts/{spec['serviceAccountName']}"
            self.token = (await self.kubelet.call("POST", f"{account}/token", {"spec": {}}))["status"][
                "token"
            ]
        await self.until(lambda: self.stopping or self.lay_out())
        if "missing" in self.spec["image"] and not self.stopping:
            await self.fail_to_pull()
        while not self.container:
            self.changed.clear()
            if self.stopping:
                return NEVER_STARTED
            try:
                self.start()
            except Waiting as waiting:
                if waiting.state != self.state:
                    await self.report(waiting.state)
                await self.changed.wait()
            except (OSError, subprocess.SubprocessError) as error:
                cause = f"failed to create containerd task: unable to start container process: {error}"
                return self.ended(128, "StartError", "1970-01-01T00:00:00Z", cause)

        started, exit_code = pods.now(), self.container.exit_code
        exit_code.add_done_callback(lambda _: self.changed.set())
        await self.report({"running": {"startedAt": started}})
        while not exit_code.done():
            self.changed.clear()
            self.lay_out()
            await self.changed.wait()
        code, message = exit_code.result(), (self.folder / "message").read_bytes()[-4096:]
        if code and not message and self.spec["terminationMessagePolicy"] == "FallbackToLogsOnError":
            message = tail(self.container.output, 80)[-2048:]
        reason = "OOMKilled" if self.out_of_memory else "Error" if code else "Completed"
        return self.ended(code, reason, started, message.decode(errors="replace"))

    def ended(self, code, reason, started, message):
        state = {"exitCode": code, "reason": reason, "message": message, "startedAt": started}
        return state | {"finishedAt": pods.now(), "containerID": pods.container_id(self.pod)}

    async def fail_to_pull(self):
        image = self.spec["image"]
        cause = (
            f'rpc error: code = NotFound desc = failed to pull and unpack image "{image}": '
            f'failed to resolve reference "{image}": {image}: not found'
        )
        await self.report(Waiting("ErrImagePull", cause).state)
        with suppress(TimeoutError):
            await asyncio.wait_for(self.until(lambda: self.stopping), 1)
        again = f'Back-off pulling image "{image}": ErrImagePull: {cause}'
        await self.report(Waiting("ImagePullBackOff", again).state)
        await self.until(lambda: self.stopping)

    def lay_out(self):
        """Whether every volume is up to date. One whose Secret has gone keeps its files."""
        group, complete = pods.security(self.pod).get("fsGroup"), True
        used = {mount["name"] for mount in self.spec.get("volumeMounts", [])}
        for volume in (each for each in self.pod["spec"].get("volumes", []) if each["name"] in used):
            folder = self.folder / "volumes" / volume["name"]
            if not folder.exists():
                folder.mkdir(parents=True)
                folder.chmod(0o777 if "emptyDir" in volume else 0o1777)
                if group is not None:
                    give_to_group(folder, group, 0o660)
            if "emptyDir" in volume:
                continue
            try:
                files = pods.files(self.pod, volume, self.find, self.token)
            except Waiting:
                complete = False
                continue
            if self.written.get(volume["name"]) != files:
                write_files(folder, files, group)
                self.written[volume["name"]] = files
        return complete

    def start(self):
        context, (user, groups) = pods.security(self.pod), pods.identity(self.pod)
        if context.get("runAsNonRoot") and not user:
            pod = f"{self.name}_{self.namespace}({self.pod['metadata']['uid']})"
            cause = "container has runAsNonRoot and image will run as root"
            where = f'(pod: "{pod}", container: {self.spec["name"]})'
            raise Waiting("CreateContainerConfigError", f"{cause} {where}")
        variables = pods.environment(self.pod, self.find)
        words = self.spec.get("command", []) + self.spec.get("args", [])
        if not words:
            raise Waiting("CreateContainerError", "failed to generate spec: no command specified")
        (self.folder / "message").touch()
        (self.folder / "message").chmod(0o666)
        mounts = [(self.folder / "message", self.spec["terminationMessagePath"], False)]
        for mount in self.spec.get("volumeMounts", []):
            source = self.folder / "volumes" / mount["name"] / mount.get("subPath", "")
            if not source.exists():
                source.mkdir(parents=True)
                source.chmod(source.parent.stat().st_mode)
            mounts.append(
                (source, mount["mountPath"], mount.get("readOnly") or mount["name"] in self.written)
            )
        self.container = Container(
            self.folder / "container",
            [pods.expand(word, variables) for word in words],
            variables,
            mounts,
            directory=self.spec.get("workingDir", "/"),
            user=user,
            groups=groups,
            read_only=context.get("readOnlyRootFilesystem", False),
        )


def tail(output, lines):
    parts = bytes(output).removesuffix(b"\n").split(b"\n")
    return b"\n".join(parts[-lines:]) + b"\n" * output.endswith(b"\n") if lines else b""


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
                self.pods[uid] = Pod(self, found)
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
