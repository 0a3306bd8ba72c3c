"""Carries out a plan. Each step first looks at what exists, so a second run does only what is left."""

import json
import math
import time
from dataclasses import dataclass, field

from rich.console import Console

from ..errors import MarulaError, UsageError
from ..messages import Json
from . import staging
from .api import Rejected, Vertex, VertexError
from .client import EndpointClient, failure_of
from .ownership import is_marula_deployment, labels_of, resource_id
from .plan import Plan
from .traffic import others, scaled, with_share

# A new split or host name takes a while to reach Google's front ends.
SETTLE_SECONDS = 120
RETRY_SECONDS = 5
_ANSWERED_BY = "X-Vertex-AI-Deployed-Model-Id"


@dataclass
class Outcome:
    endpoint: str
    url: str = ""
    model: str = ""
    deployment: str = ""
    traffic: dict[str, int] = field(default_factory=dict)
    prediction: object = None
    created: list[str] = field(default_factory=list)
    retired: list[str] = field(default_factory=list)
    # Deployments that take no traffic now, and that Marula leaves because it did not make them.
    idle: list[str] = field(default_factory=list)


def prepare_model(plan: Plan, vertex: Vertex, console: Console, created: list[str]) -> None:
    """Stage the files and upload the model, unless it is there. What is new is added to `created`."""
    if plan.model_id in [resource_id(model["name"]) for model in vertex.models(labels_of(plan.endpoint))]:
        return
    if plan.staging_uri:
        if not plan.given_bucket and staging.ensure_bucket(plan.bucket, plan.endpoint):
            created.append(plan.bucket)
        console.print(f"Staging the files in {plan.staging_uri}...")
        if staging.is_empty(plan.staging_uri):
            created.append(plan.staging_uri)
        staging.stage(plan.bundle.parts, plan.staging_uri)
    vertex.upload_model(plan.model_id, plan.model_resource)
    created.append(plan.model_name)


class Rollout:
    def __init__(self, plan: Plan, console: Console) -> None:
        self._plan = plan
        self._console = console
        self._vertex = Vertex(plan.endpoint, console)
        self._outcome = Outcome(str(plan.endpoint), model=plan.model_name)
        self._notes: list[str] = []

    def run(self) -> Outcome:
        try:
            self._prepare_endpoint()
            prepare_model(self._plan, self._vertex, self._console, self._outcome.created)
            self._switch(*self._prepare_deployment())
            if not self._plan.canary:
                self._retire()
        except (MarulaError, KeyboardInterrupt) as error:
            if not (self._notes or self._outcome.created):
                raise
            lines = [str(error) or "interrupted", *self._notes]
            if self._outcome.created:
                lines += ["Created, and used again by the next run:"]
                lines += [f"  {each}" for each in self._outcome.created]
            raise VertexError("\n".join(lines)) from error
        return self._outcome

    def _prepare_endpoint(self) -> None:
        plan, endpoint = self._plan, self._vertex.endpoint()
        if endpoint is not None:
            if endpoint.get("network") or endpoint.get("privateServiceConnectConfig"):
                raise UsageError(f"{plan.endpoint} is private, so no test request can reach it; name another")
            self._vertex.wait_until_idle()
        same = [each["id"] for each in self._vertex.deployments() if plan.is_served_by(each)]
        if plan.canary and not others(self._vertex.traffic(), *same):
            raise UsageError(
                f"--canary needs another deployment for the rest of the traffic, and {plan.endpoint} has "
                "none. Name the endpoint with --endpoint, or leave --canary out"
            )
        if endpoint is None:
            self._vertex.create_endpoint(plan.endpoint_resource)
            self._outcome.created.append(str(plan.endpoint))

    def _prepare_deployment(self) -> tuple[str, bool]:
        """The id of a deployment that matches the plan, and whether this run made it."""
        plan = self._plan
        if found := next(filter(plan.is_served_by, self._vertex.deployments()), None):
            self._console.print(f"Deployment {found['id']} already serves this model.")
            if not plan.is_scaled_like(found):
                self._vertex.rescale(plan.deployment_resource | {"id": found["id"]})
            return found["id"], False
        # Beside others it starts with no traffic, so a run that is killed here leaves them as they are.
        traffic = {} if others(self._vertex.traffic()) else {"0": 100}
        try:
            return self._vertex.deploy(plan.deployment_resource, traffic), True
        except Rejected:
            self._notes = [
                f"If the container started, its last log lines hold the cause: {plan.logs_command}"
            ]
            raise
        except (MarulaError, KeyboardInterrupt):
            self._notes = [
                "Vertex AI may go on with the deployment, which costs money. Run this again to finish."
            ]
            raise

    def _switch(self, deployment: str, is_new: bool) -> None:
        """Move the traffic and test it, or else leave the endpoint as it was."""
        before = self._vertex.traffic()
        split = with_share(before, deployment, self._plan.canary or 100)
        try:
            if split != others(before):
                self._vertex.set_traffic(split)
            self._console.print("Sending a test request...")
            self._outcome.prediction = self._test(deployment, split[deployment])
        except (MarulaError, KeyboardInterrupt):
            self._notes = [f"The container's logs: {self._plan.logs_command}"]
            self._roll_back(before, deployment, is_new)
            raise
        self._outcome.deployment, self._outcome.traffic = deployment, split
        if is_new:
            self._outcome.created.append(f"deployment {deployment}")

    def _roll_back(self, before: dict[str, int], deployment: str, is_new: bool) -> None:
        earlier = others(before, deployment) if is_new else others(before)
        try:
            self._vertex.set_traffic(scaled(earlier, 100))
            if earlier:
                self._notes.append(f"The traffic is back on deployment {', '.join(earlier)}.")
            if deployment not in earlier:
                self._vertex.undeploy(deployment)
                self._notes.append(f"Deployment {deployment} was removed, and costs nothing more.")
        except MarulaError as error:
            self._notes.append(f"{error}\nDeployment {deployment} still runs. {self._removal(deployment)}")

    def _test(self, deployment: str, share: int) -> object:
        """The deployment's answer. A request cannot pick one, so a canary's takes several tries."""
        # Enough that a sound canary is missed once in a million runs.
        misses = 0 if share == 100 else math.ceil(math.log(1e-6) / math.log(1 - share / 100))
        deadline = time.monotonic() + SETTLE_SECONDS
        client = None
        while True:
            try:
                client = client or EndpointClient(self._plan.endpoint)
                self._outcome.url = client.url
                reply = client.post({"instances": [self._plan.bundle.test_instance]})
            except MarulaError as error:
                cause = str(error)
            else:
                cause = "only other deployments answered" if reply.ok else failure_of(reply)
                answered_by = reply.headers.get(_ANSWERED_BY)
                is_ours = answered_by == deployment or (answered_by is None and share == 100)
                if is_ours and reply.ok:
                    return _first_prediction(reply.content)
                if answered_by == deployment and reply.status_code not in (429, 502, 503, 504):
                    break
                if not is_ours and misses:
                    misses -= 1
                    continue
            if time.monotonic() > deadline:
                break
            time.sleep(RETRY_SECONDS)
        raise VertexError(f"the test request failed: {cause}")

    def _retire(self) -> None:
        outcome = self._outcome
        for each in self._vertex.deployments():
            if each["id"] == outcome.deployment:
                continue
            if not is_marula_deployment(each):
                outcome.idle.append(each["id"])
                continue
            self._notes = [
                f"Deployment {outcome.deployment} works and has all the traffic, but {each['id']} still "
                f"costs money. {self._removal(each['id'])}"
            ]
            self._vertex.undeploy(each["id"])
            outcome.retired.append(each["id"])

    def _removal(self, deployment: str) -> str:
        return f"Remove it with: marula undeploy {self._plan.endpoint} --deployment {deployment}"


def _first_prediction(body: bytes) -> object:
    try:
        reply: Json = json.loads(body)
        return reply["predictions"][0]
    except (ValueError, LookupError, TypeError):
        raise VertexError("the test request failed: the reply holds no prediction") from None
