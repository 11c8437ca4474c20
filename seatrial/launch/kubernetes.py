"""`launcher=kubernetes`: submits the command as an indexed Job, follows it, and removes it.

Each pod runs the command with `launcher=external`. All goes through the user's own kubectl.
"""

import getpass
import json
import os
import re
import secrets
import shutil
import subprocess
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from seatrial.backends.counters.node import NODE_VARIABLE
from seatrial.core.errors import BadInput, RunFailed
from seatrial.core.messages import LANGUAGE_VARIABLE, tr
from seatrial.core.secrets import redact
from seatrial.core.store import key_of
from seatrial.core.text import read_text
from seatrial.launch.external import KEY_VARIABLE, Say
from seatrial.launch.spec import Cluster

_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_LABEL = "seatrial/job"
_INDEX = "batch.kubernetes.io/job-completion-index"
_CONTAINER = "seatrial"
# The command's own answers: a failure, bad input, an inconclusive verdict. No pod is tried again.
_FINAL_STATUSES = [1, 2, 3]
_PASSED_ON = (LANGUAGE_VARIABLE, "MLFLOW_TRACKING_URI", "PREFECT_API_URL")
_CLOSING_SECONDS = 30
_LONGEST_PAUSE_SECONDS = 10
_OUTAGE_SECONDS = 600
_KEPT_SECONDS = 86400  # a Job that nobody followed to its end

Manifest = dict[str, Any]


class _KubectlFailed(Exception):
    pass


@dataclass(frozen=True)
class Job:
    cluster: Cluster
    words: Sequence[str]
    """The command's, after `seatrial`."""
    home: Path
    out: Path
    max_restarts: int

    @property
    def name(self) -> str:
        """The same command with the same out finds its Job again."""
        return f"seatrial-{key_of(str(self.out))[:12]}"

    def run(self, say: Say, resume_command: str) -> int:
        """Returns the command's exit status. Ctrl-C removes the pods, which save first."""
        if not shutil.which("kubectl"):
            raise BadInput("launcher=kubernetes finds no kubectl here. Install it.")
        is_ours = False
        try:
            job, hidden = self._job()
            _check_kept(job, home=self.home, out=self.out)
            found = self._get("job", self.name, "--ignore-not-found")
            if found and not _end_of(found):
                if _digest(found) != _digest(job):
                    raise BadInput(
                        "Job {} is already running another command in {}. Delete it, or choose "
                        "another out.",
                        self.name,
                        self.out,
                    )
                say(tr("Job {} is still running, and is followed again.", self.name))
                is_ours = True
            else:
                is_ours = True
                self._submit(job, hidden, replaces=bool(found))
                say(tr("Submitted Job {}. To follow it again: {}", self.name, resume_command))
        except _KubectlFailed as error:
            self._remove(is_ours, say)
            raise BadInput("Kubernetes refused the Job: {} Check launcher.*.", error) from None
        except BaseException:
            self._remove(is_ours, say)
            raise
        try:
            status = self._follow(say)
        except _KubectlFailed as error:
            raise RunFailed(
                "Kubernetes does not answer: {} Job {} was left to run. The same command with the "
                "same out follows it again.",
                error,
                self.name,
            ) from None
        except BaseException:
            self._remove(True, say)
            raise
        self._remove(True, say)
        return status

    def _job(self) -> tuple[Manifest, dict[str, str]]:
        """Also the values that go into a Secret, since anyone may read a Job."""
        spec, labels = self.cluster.launcher, {_LABEL: self.name}
        if not spec.image:
            raise BadInput(
                "launcher=kubernetes needs launcher.image, which has seatrial installed."
            )
        hidden, words = {KEY_VARIABLE: secrets.token_hex(32)}, []
        for number, word in enumerate(self.words):
            if redact(word) != word:
                hidden[name := f"SEATRIAL_WORD_{number}"] = word
            words.append(f"$({name})" if redact(word) != word else _literal(word))
        passed = {name: os.environ[name] for name in _PASSED_ON if name in os.environ}
        hidden |= passed | spec.variables()
        variables = {
            "WORLD_SIZE": str(spec.nodes),
            "MASTER_ADDR": f"{self.name}-0.{self.name}",
            "USER": getpass.getuser(),  # torch asks for it, and the image may not know this user
            "HOME": "/tmp",
        }
        python = [spec.python, "-m"] if spec.python else []
        setup = ["bash", "-c", _literal(" && ".join([*spec.setup, 'exec "$@"'])), "bash"]
        volumes = [{"name": "shm", "emptyDir": {"medium": "Memory"}}, *_volumes(spec.mounts)]
        paths = ["/dev/shm", *(mount.rpartition(":")[2] for mount in spec.mounts)]
        container = {
            "name": _CONTAINER,
            "image": spec.image,
            "command": [*(setup if spec.setup else []), *map(_literal, python), "seatrial"],
            "args": words,
            "workingDir": str(Path.cwd()),
            "env": [
                *({"name": name, "value": value} for name, value in variables.items()),
                {"name": NODE_VARIABLE, "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}},
            ],
            "envFrom": [{"secretRef": {"name": self.name}}],
            "resources": {"limits": self._devices()},
            "volumeMounts": [
                {"name": volume["name"], "mountPath": path}
                for volume, path in zip(volumes, paths, strict=True)
            ],
            "terminationMessagePolicy": "FallbackToLogsOnError",
        }
        apart = {"labelSelector": {"matchLabels": labels}, "topologyKey": "kubernetes.io/hostname"}
        # A requirement on a field takes only one value.
        others = [
            {"key": "metadata.name", "operator": "NotIn", "values": [host]} for host in spec.exclude
        ]
        allowed = {"nodeSelectorTerms": [{"matchFields": others}]}
        pod = {
            "subdomain": self.name,
            "restartPolicy": "Never",
            "automountServiceAccountToken": False,
            "terminationGracePeriodSeconds": round(spec.stop_seconds) + _CLOSING_SECONDS,
            "securityContext": {"runAsUser": os.getuid(), "runAsGroup": os.getgid()},
            "affinity": {
                "podAntiAffinity": {_REQUIRED: [apart]},
                **({"nodeAffinity": {_REQUIRED: allowed}} if spec.exclude else {}),
            },
            "containers": [container],
            "volumes": volumes,
        }
        is_final = {"containerName": _CONTAINER, "operator": "In", "values": _FINAL_STATUSES}
        job = {
            "apiVersion": "batch/v1",
            "kind": "Job",
            "metadata": {
                "name": self.name,
                "labels": labels,
                "annotations": {"seatrial/command": key_of([*map(redact, self.words)])},
            },
            "spec": {
                "completionMode": "Indexed",
                "completions": spec.nodes,
                "parallelism": spec.nodes,
                # If the first pod is lost, every pod starts again.
                "backoffLimit": self.max_restarts * spec.nodes,
                "podFailurePolicy": {"rules": [{"action": "FailJob", "onExitCodes": is_final}]},
                "ttlSecondsAfterFinished": _KEPT_SECONDS,
                "template": {"metadata": {"labels": labels}, "spec": pod},
            },
        }
        return self._patched(job), hidden

    def _devices(self) -> dict[str, int]:
        gres = self.cluster.launcher.gres
        if not gres and self.cluster.capabilities.ranks_share_device:
            return {}
        matches = [re.fullmatch(r"([\w.-]+/[\w.-]+):(\d+)", one) for one in (gres or "").split(",")]
        if not all(matches):
            raise BadInput(
                "launcher=kubernetes needs each pod's devices, as launcher.gres=nvidia.com/gpu:8."
            )
        return {match[1]: int(match[2]) for match in matches if match}

    def _patched(self, job: Manifest) -> Manifest:
        import yaml

        from seatrial.core.yaml_text import load_yaml

        if not (file := self.cluster.launcher.pod):
            return job
        try:
            patch = json.dumps({"spec": {"template": load_yaml(_short(read_text(file)))}})
            arguments = ("--local", "--filename=-", "--output=json", f"--patch={patch}")
            return json.loads(self._kubectl("patch", *arguments, given=job))
        except (
            OSError,
            ValueError,
            TypeError,
            RecursionError,
            yaml.YAMLError,
            _KubectlFailed,
        ) as error:
            reason = " ".join(str(error).split())
            raise BadInput("launcher.pod={} is no patch of a pod: {}", file, reason) from None

    def _submit(self, job: Manifest, hidden: dict[str, str], replaces: bool) -> None:
        if replaces:
            self._delete()
        made = json.loads(self._kubectl("create", "--filename=-", "--output=json", given=job))
        owner = {"apiVersion": "batch/v1", "kind": "Job", "name": self.name}
        shared = {
            "apiVersion": "v1",
            "metadata": {
                "name": self.name,
                "labels": {_LABEL: self.name},
                "ownerReferences": [owner | {"uid": made["metadata"]["uid"]}],
            },
        }
        # It gives the first pod its name, before that pod is ready.
        names = {"clusterIP": "None", "publishNotReadyAddresses": True}
        items = [
            shared | {"kind": "Secret", "stringData": hidden},
            shared | {"kind": "Service", "spec": names | {"selector": {_LABEL: self.name}}},
        ]
        self._kubectl(
            "create", "--filename=-", given={"apiVersion": "v1", "kind": "List", "items": items}
        )

    def _follow(self, say: Say) -> int:
        told: set[str] = set()
        logs: dict[str, subprocess.Popen[bytes]] = {}
        began = answered_at = time.monotonic()
        try:
            while True:
                try:
                    job = self._get("job", self.name, "--ignore-not-found")
                    pods = self._get("pods", f"--selector={_LABEL}={self.name}")["items"]
                    news = _waits(pods) if pods else self._why_no_pods(job)
                    answered_at = time.monotonic()
                except _KubectlFailed:
                    if time.monotonic() - answered_at > _OUTAGE_SECONDS:
                        raise
                    time.sleep(_LONGEST_PAUSE_SECONDS)
                    continue
                if not job or "deletionTimestamp" in job["metadata"]:
                    raise RunFailed(
                        "Job {} was deleted. The same command with the same out carries on.",
                        self.name,
                    )
                for reason in sorted(news - told):
                    say(tr("Job {} waits: {}", self.name, reason))
                told |= news
                for name in {pod["metadata"]["name"] for pod in pods if _leads(pod)} - logs.keys():
                    follow = self._command("logs", "--follow", f"--container={_CONTAINER}", name)
                    logs[name] = subprocess.Popen(follow, stdin=subprocess.DEVNULL)
                if end := _end_of(job):
                    _let_finish([*logs.values()])
                    return self._status(end, pods, say)
                time.sleep(min(1 + (time.monotonic() - began) / 60, _LONGEST_PAUSE_SECONDS))
        finally:
            for child in logs.values():
                child.kill()
                child.wait()

    def _why_no_pods(self, job: Manifest) -> set[str]:
        """Such as a quota, or a security policy."""
        own = (
            f"--field-selector=involvedObject.uid={job.get('metadata', {}).get('uid')},type=Warning"
        )
        messages = (event.get("message", "") for event in self._get("events", own)["items"])
        return {re.sub(rf'"{self.name}-\S+"', self.name, message) for message in messages}

    def _status(self, end: Manifest, pods: list[Manifest], say: Say) -> int:
        if end["type"] == "Complete":
            return 0
        ends = [(pod, state) for pod in pods if (state := _state(pod).get("terminated"))]
        ends.sort(key=lambda pair: (not _leads(pair[0]), pair[1].get("finishedAt") or ""))
        for pod, state in ends:
            if state["exitCode"] in _FINAL_STATUSES:
                if not _leads(pod):  # the first pod's words were shown as they came
                    words = state.get("message", "").strip().splitlines()[-1:]
                    say(
                        tr(
                            "{} {}.",
                            pod["metadata"]["name"],
                            tr("exited with {}", state["exitCode"]),
                        )
                    )
                    say(" ".join(words))
                return state["exitCode"]
        raise RunFailed(
            "Job {} failed: {}. The same command with the same out carries on.",
            self.name,
            end.get("message") or end.get("reason"),
        )

    def _remove(self, is_ours: bool, say: Say) -> None:
        try:
            if is_ours:
                self._delete()
        except _KubectlFailed as error:
            say(tr("Job {} could not be removed: {}", self.name, error))

    def _delete(self) -> None:
        """Returns when the pods have ended."""
        seconds = round(self.cluster.launcher.stop_seconds) + 2 * _CLOSING_SECONDS
        how = ("--ignore-not-found", "--cascade=foreground", f"--timeout={seconds}s")
        self._kubectl("delete", "job", self.name, *how)
        self._kubectl("delete", "service,secret", self.name, "--ignore-not-found")

    def _get(self, *arguments: str) -> Manifest:
        return json.loads(self._kubectl("get", *arguments, "--output=json") or "{}")

    def _command(self, *arguments: str) -> list[str]:
        namespace = self.cluster.launcher.namespace
        return ["kubectl", *([f"--namespace={namespace}"] if namespace else []), *arguments]

    def _kubectl(self, *arguments: str, given: Manifest | None = None) -> str:
        done = subprocess.run(
            self._command(*arguments),
            input=json.dumps(given) if given else "",
            capture_output=True,
            text=True,
        )
        if done.returncode:
            raise _KubectlFailed(redact(" ".join(done.stderr.strip().splitlines()[-3:])))
        return done.stdout


def _literal(text: str) -> str:
    """Kubernetes would expand `$(NAME)`, and make one dollar of two."""
    return text.replace("$", "$$")


def _short(text: str) -> str:
    if len(text) > 2**16 or re.search(r"(?:^|[\s\[,])\*\w", text):
        raise ValueError(tr("it is over 64 KiB, or has an alias"))
    return text


def _volumes(mounts: Sequence[str]) -> list[Manifest]:
    sources = (mount.partition(":")[0] for mount in mounts)
    return [
        {"name": f"mount{number}"}
        | (
            {"hostPath": {"path": source, "type": "Directory"}}
            if source.startswith("/")
            else {"persistentVolumeClaim": {"claimName": source}}
        )
        for number, source in enumerate(sources)
    ]


def _check_kept(job: Manifest, **folders: Path) -> None:
    """What a pod writes anywhere else is deleted with it."""
    pod = job["spec"]["template"]["spec"]
    lasting = {one["name"] for one in pod.get("volumes", ()) if "emptyDir" not in one}
    own = (one for one in pod["containers"] if one["name"] == _CONTAINER)
    mounts = [mount for one in own for mount in one.get("volumeMounts", ())]
    for key, folder in folders.items():
        if not any(
            one["name"] in lasting and folder.is_relative_to(one["mountPath"]) for one in mounts
        ):
            raise BadInput(
                "{}={} is on no volume of the pods, and would be deleted with them. Add it to "
                "launcher.mounts.",
                key,
                folder,
            )


def _digest(job: Manifest) -> str | None:
    return job["metadata"].get("annotations", {}).get("seatrial/command")


def _end_of(job: Manifest) -> Manifest | None:
    conditions = job.get("status", {}).get("conditions", ())
    ends = (one for one in conditions if one["type"] in ("Complete", "Failed"))
    return next((one for one in ends if one["status"] == "True"), None)


def _state(pod: Manifest) -> Manifest:
    statuses = pod.get("status", {}).get("containerStatuses", ())
    return next((one.get("state", {}) for one in statuses if one["name"] == _CONTAINER), {})


def _leads(pod: Manifest) -> bool:
    """Whether it is the first pod, and has started."""
    is_first = pod["metadata"].get("annotations", {}).get(_INDEX) == "0"
    return is_first and bool(_state(pod).keys() & {"running", "terminated"})


def _waits(pods: list[Manifest]) -> set[str]:
    """Why pods have not started."""
    reasons = [_state(pod).get("waiting") for pod in pods]
    conditions = (one for pod in pods for one in pod.get("status", {}).get("conditions", ()))
    reasons += (one for one in conditions if one["type"] == "PodScheduled" and "reason" in one)
    return {f"{one.get('reason')} {one.get('message', '')}".strip() for one in reasons if one}


def _let_finish(children: list[subprocess.Popen[bytes]]) -> None:
    deadline = time.monotonic() + 5
    while time.monotonic() < deadline and any(child.poll() is None for child in children):
        time.sleep(0.1)
