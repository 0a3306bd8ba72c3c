"""`marula shard` beside `cp`, on 2 GiB of weights in one file. `--scale 5` makes that 10 GiB."""

from functools import partial

from harness import parser, programs, report, take_turns
from random_weights import random_model, timed_in_new_folder

if __name__ == "__main__":
    arguments = parser(__doc__).parse_args()
    model = random_model(2 * arguments.scale)
    shard = ["shard", "--max-shard-size", "500MB", model, "out"]
    commands = {name: [*program, *shard] for name, program in programs(arguments.release).items()}
    commands["cp"] = ["cp", "-r", model, "out"]
    contenders = {name: partial(timed_in_new_folder, command) for name, command in commands.items()}
    report("shard", take_turns(contenders, arguments.rounds), "seconds", arguments.json)
