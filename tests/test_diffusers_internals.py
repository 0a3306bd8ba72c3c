"""Each private part of diffusers still means what Marula takes it to mean."""

import diffusers

from marula import diffusers_internals as internals
from tests.sources import modules_matching


def test_a_family_has_its_text_to_image_pipeline():
    found = internals.text_to_image_class("StableDiffusionXLImg2ImgPipeline")
    assert found is diffusers.StableDiffusionXLPipeline
    assert internals.text_to_image_class("DDPMPipeline") is None


def test_which_pipelines_load_others():
    assert internals.loads_connected_pipelines(diffusers.KandinskyV22CombinedPipeline)
    assert not internals.loads_connected_pipelines(diffusers.StableDiffusionPipeline)


def test_no_other_module_uses_them():
    private = r"from diffusers\S* import .*\b_[a-z]|\bdiffusers(\.\w+)*\._[a-z]|\._load_connected_pipes"
    assert modules_matching(private) == {"diffusers_internals.py"}
