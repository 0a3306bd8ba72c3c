"""The marks by which Marula knows what it made. It changes or removes nothing that lacks them."""

import re

from ..messages import Json
from .client import EndpointName

_MODEL_ID = re.compile(r"marula-[0-9a-f]{16}")


def labels_of(endpoint: EndpointName) -> dict[str, str]:
    """The labels of an endpoint that Marula made, and of the models that it uploaded for an endpoint."""
    return {"managed-by": "marula", "marula-endpoint": endpoint.id}


def model_id_of(digest: str) -> str:
    return f"marula-{digest[:16]}"


def staging_uri_of(bucket: str, endpoint: EndpointName, digest: str) -> str:
    return f"{bucket}/marula/{endpoint.region}/{endpoint.id}/{digest[:16]}"


def resource_id(name: str) -> str:
    """The last part of a resource's name, less its version. Replies name the project by its number."""
    return name.rpartition("/")[2].partition("@")[0]


def is_labelled(resource: Json, endpoint: EndpointName) -> bool:
    return labels_of(endpoint).items() <= resource.get("labels", {}).items()


def is_marula_model(model: Json, endpoint: EndpointName) -> bool:
    return is_labelled(model, endpoint) and bool(_MODEL_ID.fullmatch(resource_id(model["name"])))


def is_marula_deployment(deployment: Json) -> bool:
    """Deployments have no labels, so Marula names each after its model's id."""
    name = deployment.get("displayName", "")
    return name == resource_id(deployment.get("model", "")) and bool(_MODEL_ID.fullmatch(name))


def staged_files_of(model: Json, endpoint: EndpointName) -> str | None:
    """The model's folder in Cloud Storage, if Marula filled it. A folder of the user's own gives None."""
    uri: str = model.get("artifactUri", "")
    pattern = rf"gs://.+/marula/{endpoint.region}/{endpoint.id}/[0-9a-f]{{16}}"
    return uri if model.get("labels", {}).get("marula-staged") and re.fullmatch(pattern, uri) else None
