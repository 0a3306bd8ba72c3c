import json

import jsonschema

from marula.messages import Request
from marula.runtime import Runtime
from marula.settings import Settings
from tests import tiny


def test_thousands_of_optional_properties_are_enforced_for_a_few_answers_at_a_time(tiny_llama):
    runtime = Runtime(Settings(model=str(tiny_llama), precision="float32"))
    properties = {f"p{n}": {"const": n} for n in range(5000)}
    schema = {"type": "object", "properties": properties, "additionalProperties": False}
    instance = {"prompt": "a", "json_schema": schema, "temperature": 0}
    runtime.submit(Request("wide", [instance] * 16))
    runtime.step()
    assert runtime.stats()["running"] <= 3
    runtime.abort("wide")
    close, quote = map(tiny.tokenizer().convert_tokens_to_ids, '}"')
    [result] = runtime.predict([instance | {"logit_bias": {str(close): 50, str(quote): 100}}])
    runtime.close()
    answer = json.loads(result["text"])
    assert (result["finish_reason"], len(answer)) == ("stop", 1)
    jsonschema.validate(answer, schema)
