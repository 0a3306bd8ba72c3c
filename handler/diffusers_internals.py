"""The private parts of diffusers that Marula uses. They have no public equal."""

from typing import Any

from diffusers.pipelines.auto_pipeline import AUTO_TEXT2IMAGE_PIPELINES_MAPPING, _get_task_class


def text_to_image_class(class_name: Any) -> Any:
    """The text-to-image pipeline of the named one's family, or None."""
    return _get_task_class(AUTO_TEXT2IMAGE_PIPELINES_MAPPING, class_name, throw_error_if_not_exist=False)


def loads_connected_pipelines(pipeline_class: Any) -> bool:
    """Whether its `from_pretrained` also downloads the pipelines that the model card names."""
    return bool(pipeline_class._load_connected_pipes)
