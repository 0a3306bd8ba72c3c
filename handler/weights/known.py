"""What the installed transformers can load. Its tables are read as text: importing them takes seconds."""

import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path


def knows_model_type(model_type: str) -> bool:
    tables = _source("models/auto/auto_mappings.py") + _source("models/auto/configuration_auto.py")
    return not tables or f'"{model_type}"' in tables


def knows_quantization(method: str) -> bool:
    tables = _source("quantizers/auto.py")
    return not tables or f'"{method}":' in tables


def has_class(auto_class: str, model_type: str) -> bool:
    """Whether, for example, `AutoModelForCausalLM` takes this type. In doubt it does: loading will tell."""
    source = _source("models/auto/modeling_auto.py")
    name = re.search(rf"^class {auto_class}\(.*\n\s+_model_mapping = (\w+)", source, re.MULTILINE)
    table = name and re.search(rf"^{name[1]}_NAMES = (.*?)^\)", source, re.MULTILINE | re.DOTALL)
    return not table or "*" in table[1] or f'"{model_type}",' in table[1]


@cache
def _source(name: str) -> str:
    package = find_spec("transformers")
    path = Path(package.origin).parent / name if package and package.origin else None
    return path.read_text("utf-8") if path and path.is_file() else ""
