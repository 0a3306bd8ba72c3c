import subprocess
import sys

import pytest

from tests.servers import serve
from tests.tiny_classifiers import classifier, classifier_lora, reference_scores


@pytest.mark.torchserve
def test_an_archive_answers_on_torchserve_in_both_dialects(tmp_path):
    base, archive = classifier(tmp_path / "base"), tmp_path / "classifier.mar"
    packed = classifier_lora(base, tmp_path / "packed", 1, num_labels=4)
    subprocess.run([sys.executable, "-m", "marula", "pack", tmp_path / "packed", "-o", archive], check=True)
    (tmp_path / "root").mkdir()
    instances = [{"prompt": "The fruit is ripe."}, {"prompt": "Elephants walk a long way to eat it."}]
    options = ("--backend", "torchserve", "--precision", "float32", "--adapter-root", tmp_path / "root")

    with serve(archive, *options) as server:
        late = classifier_lora(base, tmp_path / "root" / "late", 2, num_labels=7)
        for adapter, model in [("default", packed), ("base", None), ("late", late)]:
            expected = reference_scores(base, instances, model)
            results = server.predict(instances, adapter=adapter)
            assert [each["scores"] for each in results] == [
                pytest.approx(each, abs=2e-4) for each in expected
            ]

        asked = [each | {"dynamic-lora": str(tmp_path / "root" / "late"), "ignored": 1} for each in instances]
        reply = server.post({"instances": asked}, "/predictions/peft_serving")
        assert reply.json()["predictions"] == [each["index"] for each in results]
        refusal = server.post({"instances": [{"prompt": "x", "adapter": "../packed"}]})
        assert (refusal.status_code, "instances[0].adapter" in refusal.text) == (400, True)
