"""How the time that `marula prune --dry-run` takes grows with the number of checkpoints."""

import sys
import tempfile
from pathlib import Path

from harness import parser, programs, report, take_turns, timed

sys.path.append(str(Path(__file__).parents[2]))
from tests.folders import safetensors, write

FILES = {"model.safetensors": safetensors()} | dict.fromkeys(
    ("config.json", "trainer_state.json", "optimizer.pt", "scheduler.pt", "rng_state.pth"), b"{}"
)


def main() -> None:
    arguments = parser(__doc__).parse_args()
    with tempfile.TemporaryDirectory(prefix="marula-bench-") as scratch:
        turns = {}
        for count in (int(each * arguments.scale) for each in (1_000, 10_000)):
            run = Path(scratch, str(count))
            for step in range(count):
                write(run / f"checkpoint-{step * 10}", FILES)
            for name, program in programs(arguments.release).items():
                command = [*program, "prune", run, "--keep-every", "1000", "--dry-run"]
                turns[f"{name}, {count:,} checkpoints"] = lambda _, command=command: timed(command)
        report("prune", take_turns(turns, arguments.rounds), "seconds", arguments.json)


if __name__ == "__main__":
    main()
