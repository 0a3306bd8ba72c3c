"""Archives as someone might alter them, and a model that is small enough to write by hand."""

import hashlib
import json
import zipfile

from tests.folders import marula, safetensors, write

CONFIG = b'{"architectures": ["LlamaForCausalLM"], "model_type": "llama"}'


def stub_model(folder, fill=0):
    return write(
        folder, {"config.json": CONFIG, "tokenizer.json": b"{}", "model.safetensors": safetensors(64, fill)}
    )


def entries(mar):
    with zipfile.ZipFile(mar) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def manifest_of(mar):
    return json.loads(entries(mar)["marula.json"])


def zipped(path, files, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return path


def altered(mar, target, files=None, compression=zipfile.ZIP_STORED, **settings):
    """A copy with other files (None removes one) and settings, and a manifest whose hashes match them."""
    held = {name: content for name, content in (entries(mar) | (files or {})).items() if content is not None}
    manifest = json.loads(held.pop("marula.json"))
    manifest["settings"] |= settings
    manifest["files"] = {
        name: {"size": len(content), "sha256": hashlib.sha256(content).hexdigest()}
        for name, content in held.items()
        if name != "MAR-INF/MANIFEST.json"
    }
    return zipped(target, held | {"marula.json": json.dumps(manifest)}, compression)


def leaves_a_mark(path):
    """Python code that shows whether it ever ran."""
    return f"open({str(path)!r}, 'w').close()\n".encode()


def pack(folder, *arguments):
    assert marula("pack", *arguments, "-o", folder / "packed.mar") == 0
    return folder / "packed.mar"


def having(checks, status):
    return {subject for subject, check in checks.items() if check["status"] == status}
