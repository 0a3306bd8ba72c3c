"""The container's own variables, from `--env`. Anyone who can view a Vertex AI model can read them."""

import re

from ..errors import UsageError
from ..settings import Settings, variables_of
from ..storage.bucket import BILLING_VARIABLE

_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_SECRET_NAME = re.compile(r"(TOKEN|SECRET|PASSWORD|KEY|CREDENTIALS?)(_|$)", re.IGNORECASE)
# A Hub token, or a URL that holds a password.
_SECRET_VALUE = re.compile(r"hf_[A-Za-z0-9]{30}|://[^/@\s]+:[^/@\s]+@")
# Settings that the plan decides.
_PLANNED = (
    *("model", "adapter", "adapters", "pins", "task", "precision", "quantization", "trust_remote_code"),
    *("hooks", "device", "host", "port", "health_route", "predict_route", "test_instance"),
)


def parse_variables(pairs: list[str]) -> dict[str, str]:
    """No message here repeats a value, since it may be a secret."""
    settings = {variable: name for name in Settings.model_fields for variable in variables_of(name)}
    variables = {}
    for pair in pairs:
        name, separator, value = pair.partition("=")
        if not (separator and _NAME.fullmatch(name)):
            raise UsageError("--env takes NAME=VALUE")
        if _SECRET_NAME.search(name) or _SECRET_VALUE.search(value):
            raise UsageError(
                f"--env {name} looks like a secret, which anyone who can view the model could read. Leave it "
                "out: gated models are staged in Cloud Storage, and IAM guards the endpoint"
            )
        if name.startswith("AIP_") or settings.get(name) in _PLANNED:
            raise UsageError(f"--env cannot set {name}: Vertex AI or an option of `marula deploy` does")
        if name.upper().startswith("MARULA_") and name not in (
            *settings,
            "MARULA_RETRY_SECONDS",
            BILLING_VARIABLE,
        ):
            raise UsageError(f"--env {name}: Marula has no such setting")
        variables[name] = value
    return variables
