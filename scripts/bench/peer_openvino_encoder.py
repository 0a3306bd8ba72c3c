"""An encoder on OpenVINO, in its own virtual environment. It answers each line of its input with a line.

It tokenizes, sorts and runs the texts, and pools or takes the likeliest tags. It groups no entities.
"""

import json
import sys

import numpy as np
import openvino
from tokenizers import Tokenizer


def main(folder: str, workload: str, precision: str) -> None:
    tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")
    tokenizer.no_padding()
    # Left alone, it would compute in bfloat16 on a CPU that can.
    hint = {"INFERENCE_PRECISION_HINT": {"float32": "f32", "bfloat16": "bf16"}[precision]}
    model = openvino.Core().compile_model(f"{folder}/openvino_model.xml", "CPU", hint)
    names, request = [each.any_name for each in model.inputs], model.create_infer_request()
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    for line in sys.stdin:
        texts, batch = json.loads(line)
        encodings = tokenizer.encode_batch([each if isinstance(each, str) else tuple(each) for each in texts])
        encodings.sort(key=len)
        for first in range(0, len(encodings), batch):
            rows = encodings[first : first + batch]
            for row in rows:
                row.pad(len(rows[-1]))
            inputs = {name: np.array([getattr(row, fields[name]) for row in rows]) for name in names}
            output = request.infer(inputs, share_inputs=True, share_outputs=True)[0]
            if workload == "embed":
                sums = np.einsum("bt,btd->bd", inputs["attention_mask"].astype(np.float32), output)
                sums /= np.linalg.norm(sums, axis=1, keepdims=True)
            else:
                output.argmax(-1)
        print(flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
