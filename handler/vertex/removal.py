"""Works out what `marula undeploy` may remove from an endpoint, and removes it."""

from dataclasses import dataclass, field

from ..errors import UsageError
from . import staging
from .api import Vertex
from .ownership import (
    is_labelled,
    is_marula_deployment,
    is_marula_model,
    labels_of,
    resource_id,
    staged_files_of,
)
from .traffic import others, scaled


@dataclass
class Removal:
    deployments: list[str] = field(default_factory=list)
    staged: list[str] = field(default_factory=list)
    models: list[str] = field(default_factory=list)
    endpoint: str | None = None
    # What stays, each with its reason.
    kept: list[str] = field(default_factory=list)

    @property
    def items(self) -> list[str]:
        deployments = [f"deployment {each}" for each in self.deployments]
        return [*deployments, *self.staged, *self.models, *filter(None, [self.endpoint])]


def plan_removal(vertex: Vertex, only: str | None = None) -> Removal:
    """All that Marula made for the endpoint, or only one deployment."""
    name, endpoint = vertex.name, vertex.endpoint()
    if endpoint is not None:
        vertex.wait_until_idle()
    deployments = vertex.deployments()
    ours = [each["id"] for each in deployments if is_marula_deployment(each)]
    if only:
        if only not in ours:
            raise UsageError(
                f"Marula made no deployment {only} on {name}; it made: {', '.join(ours) or 'none'}"
            )
        return Removal(deployments=[only])

    models = [model for model in vertex.models(labels_of(name)) if is_marula_model(model, name)]
    if endpoint is None and not models:
        raise UsageError(f"there is no endpoint {name}; `gcloud ai endpoints list` shows the region's")
    removal = Removal(deployments=ours)
    foreign = [each["id"] for each in deployments if each["id"] not in ours]
    removal.kept += [f"deployment {each}: Marula did not make it" for each in foreign]

    still_needed = set()
    for model in models:
        users = [(resource_id(each["endpoint"]), each["deployedModelId"]) for each in model["deployedModels"]]
        if set(users) <= {(name.id, each) for each in ours}:
            removal.models.append(model["name"])
        else:
            removal.kept.append(f"{model['name']}: a deployment that Marula did not make uses it")
            still_needed.add(staged_files_of(model, name))
    staged = {staged_files_of(model, name) for model in models} - still_needed
    removal.staged = sorted(filter(None, staged))

    if endpoint is not None:
        if not is_labelled(endpoint, name):
            removal.kept.append(f"{name}: Marula did not make it")
        elif foreign:
            removal.kept.append(f"{name}: other deployments use it")
        else:
            removal.endpoint = str(name)
    return removal


def remove(vertex: Vertex, removal: Removal) -> None:
    """Files go before the model that names them, so that a run that was cut short can be repeated."""
    if removal.deployments:
        split = vertex.traffic()
        staying = [each["id"] for each in vertex.deployments() if each["id"] not in removal.deployments]
        if any(split.get(each) for each in removal.deployments):
            # When no other deployment has traffic, those that Marula took it from get it back.
            vertex.set_traffic(scaled(others(split, *removal.deployments) or dict.fromkeys(staying, 1), 100))
    for deployment in removal.deployments:
        vertex.undeploy(deployment)
    for uri in removal.staged:
        staging.unstage(uri)
    for model in removal.models:
        vertex.delete_model(model)
    if removal.endpoint:
        vertex.delete_endpoint()
