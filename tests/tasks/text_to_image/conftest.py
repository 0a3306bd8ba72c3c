import pytest

from tests import tiny_diffusion


@pytest.fixture(scope="package")
def bases(tmp_path_factory):
    root = tmp_path_factory.mktemp("pipelines é")
    return {
        "sd": tiny_diffusion.stable_diffusion(root / "sd"),
        "xl": tiny_diffusion.stable_diffusion_xl(root / "xl"),
        "flux": tiny_diffusion.flux(root / "flux"),
    }
