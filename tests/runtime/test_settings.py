import pytest

from marula.errors import UsageError
from marula.settings import load_settings


def test_the_defaults_are_safe():
    settings = load_settings(environ={})
    assert (settings.host, settings.trust_remote_code, settings.adapter_root) == ("127.0.0.1", False, None)


def test_flags_win_over_the_environment_which_wins_over_an_archive():
    archive, environ = {"precision": "float16"}, {"PRECISION_LOADING_MODE": "bfloat16"}
    assert load_settings({}, archive, {}).precision == "float16"
    assert load_settings({"precision": None}, archive, environ).precision == "bfloat16"
    assert load_settings({"precision": "float32"}, archive, environ).precision == "float32"


def test_the_model_is_the_first_variable_that_is_not_empty():
    environ = {"AIP_STORAGE_DIR": "dir", "AIP_STORAGE_URI": "uri", "MODEL_ID": "id", "BASE_MODEL_ID": "base"}
    for variable, value in dict(environ).items():
        assert load_settings(environ=environ).model == value
        environ[variable] = ""
    assert load_settings(environ=environ).model is None


@pytest.mark.parametrize(
    ("environ", "expected"),
    [
        ({"PRECISION_LOADING_MODE": "bf16"}, {"precision": "bfloat16"}),
        ({"PRECISION_LOADING_MODE": " FP16\r\n"}, {"precision": "float16"}),
        ({"PRECISION_LOADING_MODE": "4BIT"}, {"precision": "auto", "quantization": "4bit"}),
        ({"TRUST_REMOTE_CODE": "False"}, {"trust_remote_code": False}),
        ({"TRUST_REMOTE_CODE": "TRUE"}, {"trust_remote_code": True}),
        ({"TASK": "Instruct-LoRA"}, {"task_name": "text-generation", "precision": "bfloat16"}),
        ({"LOG_LEVEL": "DEBUG"}, {"log_level": "debug"}),
        ({"AIP_HTTP_PORT": "7080", "MARULA_PORT": "9"}, {"port": 9}),
        ({"MARULA_KV_CACHE_SIZE": "2GiB"}, {"kv_cache_size": 2**31}),
        (
            {"MARULA_ADAPTERS": '{"a": "x"}', "FINETUNED_LORA_MODEL_PATH": "y"},
            {"named_adapters": {"default": "y", "a": "x"}},
        ),
    ],
    ids=str,
)
def test_variables_as_people_write_them(environ, expected):
    settings = load_settings(environ=environ)
    assert {name: getattr(settings, name) for name in expected} == expected


@pytest.mark.parametrize(
    ("flags", "environ", "message"),
    [
        ({}, {"PRECISION_LOADING_MODE": "3bit"}, "'3bit'; choose from: auto, float32, bfloat16"),
        ({}, {"TASK": "poetry"}, "TASK: .*choose from: .*text-generation"),
        ({"quantization": "gguf"}, {}, "--quantization: .*choose from: .*awq"),
        ({}, {"TRUST_REMOTE_CODE": "maybe"}, "TRUST_REMOTE_CODE: "),
        ({"precision": "8bit"}, {"QUANTIZATION": "awq"}, "contradicts"),
        ({"max_batch": 0}, {}, "--max-batch: "),
        ({"adapters": {"base": "x"}}, {}, "reserved"),
        ({"adapters": {"a/b": "x"}}, {}, "only letters"),
        ({}, {"MARULA_ADAPTERS": "a=x"}, "MARULA_ADAPTERS: "),
    ],
    ids=str,
)
def test_a_bad_value_is_refused_with_its_origin_or_the_choices(flags, environ, message):
    with pytest.raises(UsageError, match=message):
        load_settings(flags, environ=environ)


def test_an_archive_owns_its_model_unless_it_has_none():
    environ = {"MODEL_ID": "other", "TASK": "seq2seq", "FINETUNED_LORA_MODEL_PATH": "lora"}
    owned = load_settings({"model": "it.mar"}, {"model": "/packed"}, environ)
    assert (owned.model, owned.task, owned.adapter) == ("/packed", None, None)
    empty = load_settings({"model": "it.mar"}, {}, environ)
    assert (empty.model, empty.task, empty.adapter) == ("other", "seq2seq", "lora")


def test_an_archive_cannot_loosen_the_defaults():
    archive = {"model": "/packed", "trust_remote_code": True, "host": "0.0.0.0", "adapter_root": "/"}
    assert load_settings({}, archive, {}) == load_settings({"model": "/packed"}, environ={})


def test_secrets_do_not_show():
    settings = load_settings(environ={"HF_TOKEN": "hf_hidden", "MARULA_API_KEY": "hidden"})
    assert "hidden" not in repr(settings) + repr(settings.fetcher()) + settings.model_dump_json()
    assert settings.fetcher().hf_token == "hf_hidden"
