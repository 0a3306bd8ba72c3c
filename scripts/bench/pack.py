"""`marula pack` beside torch-model-archiver at its fastest, on 2 GiB of weights. `--scale 5` is 10 GiB."""

import sys
from functools import partial
from pathlib import Path

from harness import parser, programs, report, take_turns
from random_weights import random_model, timed_in_new_folder

if __name__ == "__main__":
    arguments = parser(__doc__).parse_args()
    model = random_model(2 * arguments.scale)
    archiver = [Path(sys.executable).with_name("torch-model-archiver"), "--model-name", "m", "--version", "1"]
    archiver += ["--handler", "text_classifier", "--extra-files", model, "--archive-format", "zip-store"]
    pack = ["pack", model, "-o", "m.mar", "--max-shard-size", "500MB"]
    commands = {name: [*program, *pack] for name, program in programs(arguments.release).items()}
    commands["torch-model-archiver, zip-store"] = archiver
    contenders = {name: partial(timed_in_new_folder, command) for name, command in commands.items()}
    report("pack", take_turns(contenders, arguments.rounds), "seconds", arguments.json)
