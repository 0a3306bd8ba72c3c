import re
from pathlib import Path

import marula


def modules_matching(pattern):
    """The names of the package's files whose source holds the pattern."""
    sources = Path(marula.__file__).parent.rglob("*.py")
    return {path.name for path in sources if re.search(pattern, path.read_text())}
