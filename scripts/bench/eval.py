"""`marula eval` on five LoRA checkpoints and their base, beside a loop with PEFT and `generate`.

Both find the loss and the greedy answer of each row, and both are timed from launch to exit.
A row is a system prompt, a passage of 30 to 90 words and an answer of 8 to 24.
"""

import json
import random
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import prepare
from harness import MARULA, parser, report, take_turns, timed

from marula.bench.figures import Figures
from marula.bench.prose import passage

CHECKPOINTS, RANK, ROWS = 5, 16, 6
SYSTEM = "You read notes from the field, and say in one plain sentence what each is about."


def write_inputs(model: str, rows: int, run: Path, data: Path) -> None:
    for number, adapter in enumerate(prepare.adapters(model, CHECKPOINTS, RANK, "all-linear"), 1):
        checkpoint = shutil.copytree(adapter, run / f"checkpoint-{100 * number}")
        (checkpoint / "trainer_state.json").write_text("{}")
        # The Trainer saves the tokenizer in each checkpoint.
        for file in prepare.folder(model).glob("tokenizer*"):
            shutil.copy(file, checkpoint)
    draw = random.Random(0)
    with data.open("w") as lines:
        for _ in range(rows):
            texts = (SYSTEM, passage(draw, draw.randint(30, 90)), passage(draw, draw.randint(8, 24)))
            turns = zip(("system", "user", "assistant"), texts, strict=True)
            print(
                json.dumps({"messages": [{"role": who, "content": text} for who, text in turns]}), file=lines
            )


def measure(command: list[Any], losses: dict[str, float], number: int) -> Figures:
    """The first contender fills `losses`, and the other must agree with them."""
    with tempfile.TemporaryFile() as printed:
        figures = timed(command, stdout=printed)
        printed.seek(0)
        for each in json.load(printed)["candidates"]:
            if abs(each["loss"] - (first := losses.setdefault(each["name"], each["loss"]))) > 0.05:
                sys.exit(f"the losses of {each['name']} differ: {first} and {each['loss']}")
    return figures


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a chat model")
    options.add_argument("--precision", default="float32")
    options.set_defaults(rounds=1)
    arguments = options.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        run, data, precision = Path(folder, "run"), Path(folder, "rows.jsonl"), arguments.precision
        write_inputs(arguments.model, max(1, round(ROWS * arguments.scale)), run, data)
        commands: dict[str, list[Any]] = {
            "marula eval": [*MARULA, "eval", run, "--data", data, "--precision", precision, "--json"],
            "PEFT loop": [sys.executable, Path(__file__).with_name("peer_eval.py"), run, data, precision],
        }
        losses: dict[str, float] = {}
        contenders = {name: partial(measure, command, losses) for name, command in commands.items()}
        report("eval", take_turns(contenders, arguments.rounds), "seconds", arguments.json)


if __name__ == "__main__":
    main()
