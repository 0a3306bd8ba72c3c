"""The files that make a folder or an archive a TorchServe model, and the server's own properties."""

import json
from collections.abc import Mapping

from ..storage.media import MAX_MEDIA_BYTES

MANIFEST_FILE = "MAR-INF/MANIFEST.json"
ENTRY_FILE = "marula_handler.py"
MODEL_CONFIG_FILE = "model-config.yaml"

ENTRY_TEXT = '''\
"""TorchServe wants a file that defines exactly one class."""

try:
    from marula.torchserve.handler import MarulaHandler
except ImportError as error:
    # TorchServe would take an ImportError to mean that this file does not exist.
    raise RuntimeError(f"Marula must be installed in the Python that runs TorchServe: {error}") from error


class Handler(MarulaHandler):
    pass
'''

MODEL_CONFIG_TEXT = """\
# Each worker holds a copy of the model, and batches requests by itself.
minWorkers: 1
maxWorkers: 1
continuousBatching: true
# The requests that a worker holds at once, and those that wait for a place.
batchSize: 256
jobQueueSize: 4096
# In milliseconds. TorchServe reads 0 as 100.
maxBatchDelay: 1
# In seconds. TorchServe kills a worker that takes longer over one step, or to fetch and load the model.
responseTimeout: 3600
startupTimeout: 86400
"""


def serving_files(name: str, version: str = "1.0") -> dict[str, str]:
    """The text of each file that TorchServe needs, by its path in the archive. It suits every task."""
    model = {
        "modelName": name,
        "modelVersion": version,
        "handler": ENTRY_FILE,
        "configFile": MODEL_CONFIG_FILE,
    }
    manifest = {"runtime": "python", "model": model, "archiverVersion": "0.12.0"}
    return {
        MANIFEST_FILE: json.dumps(manifest, indent=2) + "\n",
        ENTRY_FILE: ENTRY_TEXT,
        MODEL_CONFIG_FILE: MODEL_CONFIG_TEXT,
    }


def private_properties(port: int, worker_port: int) -> Mapping[str, str | int]:
    """A server that only the holder of its keys can use, and on which nobody can register a model."""
    return {
        "inference_address": f"http://127.0.0.1:{port}",
        # These three cannot be switched off. Token authorization, which is on, covers them.
        "management_address": "http://127.0.0.1:0",
        "grpc_inference_port": 0,
        "grpc_management_port": 0,
        "token_expiration_min": 100 * 365 * 24 * 60,
        "enable_model_api": "false",
        "allowed_urls": "none",
        "enable_metrics_api": "false",
        "disable_system_metrics": "true",
        "initial_worker_port": worker_port,
        # The runtime picks the device, and spreads a model that is too large for one.
        "number_of_gpu": 0,
        "number_of_netty_threads": 1,
        "netty_client_threads": 1,
        "decode_input_request": "false",
        # The gateway holds the limits. This leaves ample room for the largest upload and its frame.
        "max_request_size": 2 * MAX_MEDIA_BYTES,
    }
