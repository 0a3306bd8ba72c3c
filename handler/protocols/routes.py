"""Which wire format answers which route. The gateway and the worker both read these tables."""

from typing import NamedTuple

from ..messages import Json
from .base import Call, Codec, Info
from .garden import Garden
from .openai_audio import Transcriptions
from .openai_base import MODEL_ROUTE, Models, OneModel
from .openai_images import Images
from .openai_instances import ChatInstances, MarkedChat
from .openai_responses import Responses
from .openai_text import Chat, Completions
from .predict import Predict
from .retrieval import Embeddings, Rerank
from .tgi import Tgi
from .tokenize import Tokenize


class Route(NamedTuple):
    method: str
    codec: type[Codec]


PREDICT_ROUTE = "/predict"
INFO_ROUTE = "/info"
# Whole predictions, even where the predict route speaks Model Garden's dialect.
NATIVE_ROUTE = "/predict/native"

# The routes that have one format.
ROUTES: dict[str, Route] = {
    INFO_ROUTE: Route("GET", Info),
    NATIVE_ROUTE: Route("POST", Predict),
    "/v1/models": Route("GET", Models),
    "/v1/completions": Route("POST", Completions),
    "/v1/chat/completions": Route("POST", Chat),
    "/v1/responses": Route("POST", Responses),
    "/v1/embeddings": Route("POST", Embeddings),
    "/v1/rerank": Route("POST", Rerank),
    "/rerank": Route("POST", Rerank),
    "/tokenize": Route("POST", Tokenize),
    "/v1/images/generations": Route("POST", Images),
    "/v1/audio/transcriptions": Route("POST", Transcriptions),
}

# Every other route is the predict route, where the first of these that recognises the body takes it.
PREDICT_FORMATS: list[type[Codec]] = [
    MarkedChat,
    Chat,
    Images,
    Completions,
    Responses,
    Embeddings,
    Rerank,
    ChatInstances,
    Tgi,
    Garden,
    Predict,
]


def _fixed(route: str) -> Route | None:
    if route.startswith(MODEL_ROUTE) and not route.endswith(":predict"):
        return Route("GET", OneModel)
    return ROUTES.get(route)


def format_of_route(route: str) -> type[Codec]:
    """The format that words an error when the body is not known."""
    return fixed.codec if (fixed := _fixed(route)) else Predict


def is_predict_route(route: str) -> bool:
    return format_of_route(route) is Predict


def takes_body(route: str) -> bool:
    return not (fixed := _fixed(route)) or fixed.method == "POST"


def format_of(body: Json, call: Call) -> type[Codec]:
    if fixed := _fixed(call.route):
        return fixed.codec
    return next(each for each in PREDICT_FORMATS if each.recognises(body, call))
