import subprocess
import sys


def test_a_worker_imports_no_cloud_client_until_it_needs_one():
    """They would add a quarter of a second and 30 MB to every start."""
    listing = "import sys, marula.worker.startup; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", listing], text=True).split()
    assert "marula.runtime" in modules
    assert not {"google.api_core", "google.cloud.storage", "grpc"} & set(modules)
