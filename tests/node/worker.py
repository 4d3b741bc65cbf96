"""The life of one pod on the node of tests/kubelet.py."""

import asyncio
import shutil
import signal
import subprocess
import traceback
from contextlib import suppress
from functools import partial

from tests.node import pods
from tests.node.container import Container, give_to_group, write_files
from tests.node.pods import DEADLINE, NEVER_STARTED, Waiting

LEAST_GRACE = 2


class PodWorker:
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
        self.began = asyncio.get_running_loop().time()

    def update(self, pod, gone=False):
        self.pod, self.gone = pod | {"status": self.pod["status"]}, gone  # A watch may lag behind `report`.
        if seconds := pod["spec"].get("activeDeadlineSeconds"):  # It can be set or lowered at any time.
            grace = pod["spec"]["terminationGracePeriodSeconds"]
            asyncio.get_running_loop().call_at(self.began + seconds, self.stop, grace, DEADLINE)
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
        await self.report(Waiting("ContainerCreating").state, sandbox=False)
        try:
            ended = await self.run()
        except Exception:  # The test that made this pod should see why, and no other test should suffer.
            ended = {"exitCode": 128, "reason": "StandInError", "message": traceback.format_exc()}
        failure, created = self.failure, "containerID" in ended
        if created and not self.stopping:
            await self.report({"terminated": ended})
        await self.report({"terminated": ended}, sandbox=created, failure=failure, final=True)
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
            pause=self.pod["spec"].get("shareProcessNamespace", False),
        )


def tail(output, lines):
    parts = bytes(output).removesuffix(b"\n").split(b"\n")
    return b"\n".join(parts[-lines:]) + b"\n" * output.endswith(b"\n") if lines else b""
