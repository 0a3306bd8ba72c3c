"""`marula shard` beside `cp`, on 2 GiB of weights in one file. `--scale 5` makes that 10 GiB."""

from functools import partial

from harness import MARULA, parser, report, take_turns
from random_weights import random_model, timed_in_new_folder

if __name__ == "__main__":
    arguments = parser(__doc__).parse_args()
    model = random_model(2 * arguments.scale)
    contenders = {
        "marula shard": partial(
            timed_in_new_folder, [*MARULA, "shard", "--max-shard-size", "500MB", model, "out"]
        ),
        "cp": partial(timed_in_new_folder, ["cp", "-r", model, "out"]),
    }
    report("shard", take_turns(contenders, arguments.rounds), "seconds", arguments.json)
