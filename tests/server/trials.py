"""The long trials: mixed load, ten times capacity, every fault and every limit, on tiny models."""

import argparse
import os
import resource
import sys
import tempfile
import traceback
from pathlib import Path

from tests import conftest, tiny  # noqa: F401 (conftest keeps every client on this machine)
from tests.server import fault_trial, limit_trial, load_trial, paced
from tests.servers import serve

MAX_BATCH, MAX_QUEUE = 32, 96
# Too small for a full batch, so that requests wait for blocks and are preempted.
KV_CACHE_SIZE = "1MiB"
MUST_BE_ZERO = ("lost", "wrong", "unhealthy", "starved", "kv_blocks_held", "failed")


def load_trials(backend, model, adapters, cases, requests, clients):
    env = {
        "MARULA_MAX_BATCH": MAX_BATCH,
        "MARULA_MAX_QUEUE": MAX_QUEUE,
        "MARULA_KV_CACHE_SIZE": KV_CACHE_SIZE,
    }
    flags = [f"--adapter={name}={folder}" for name, folder in adapters.items()]
    with serve(model, "--backend", backend, "--precision", "float32", *flags, env=env) as server:
        yield "load", load_trial.mixed_load(server, cases, requests, clients)
        yield "overload", load_trial.overload(server, cases, 10 * (MAX_BATCH + MAX_QUEUE))
        yield "fairness", load_trial.small_beside_huge(server, cases)


def fault_trials(backend, env, adapter):
    kills = [fault_trial.kill_worker, fault_trial.terminate_worker, fault_trial.kill_idle_worker]
    kills += [fault_trial.ruin_the_model, fault_trial.hang_a_step]
    kills += [fault_trial.kill_jvm, fault_trial.terminate_jvm] if backend == "torchserve" else []
    # The gateway's end is each server's last fault.
    lives = [
        [*fault_trial.SURVIVABLE, fault_trial.fill_the_disk, fault_trial.terminate_gateway],
        [*kills, fault_trial.kill_gateway],
    ]
    survived, failed = [], []
    for faults in lives:
        with fault_trial.faulty_server(backend, env | {"MARULA_STEP_TIMEOUT": 10}, adapter) as server:
            for fault in faults:
                try:
                    fault(server)
                    survived.append(fault.__name__)
                except Exception:
                    traceback.print_exc()
                    failed.append(fault.__name__)
    yield (
        "faults",
        {"tried": len(survived + failed), "failed": " ".join(failed) or 0, "survived": " ".join(survived)},
    )


def main():
    parser = argparse.ArgumentParser(prog="scripts/trials", description=__doc__)
    parser.add_argument("--requests", type=int, default=10_000, help="in the mixed load (default: 10000)")
    parser.add_argument("--clients", type=int, default=64, help="in the mixed load (default: 64)")
    parser.add_argument("--backend", choices=["torchserve", "embedded"], help="default: both")
    parser.add_argument("--only", choices=["load", "faults", "limits"])
    parser.add_argument("--model", choices=limit_trial.CASES, help="for the limits (default: all)")
    options = parser.parse_args()
    # The overload opens more sockets than a shell allows by default.
    resource.setrlimit(resource.RLIMIT_NOFILE, (4096, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    held, kinds = True, [options.model] if options.model else limit_trial.CASES
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        os.environ["MARULA_CACHE_DIR"] = str(folder / "cache")
        model = tiny.causal_lm(folder / "model")
        adapters = {name: tiny.lora(model, folder / name, seed) for seed, name in enumerate(["one", "two"])}
        cases = load_trial.reference_cases(model, adapters, max_tokens=16)
        for backend in [options.backend] if options.backend else ["torchserve", "embedded"]:
            trials = {
                "load": load_trials(backend, model, adapters, cases, options.requests, options.clients),
                "faults": fault_trials(backend, paced.environment(folder, model), adapters["one"]),
                "limits": limit_trial.sweep(backend, folder / backend, kinds),
            }
            for kind in [options.only] if options.only else trials:
                for name, figures in trials[kind]:
                    print(
                        f"{backend} {name}:",
                        ", ".join(f"{key} {value}" for key, value in figures.items()),
                        flush=True,
                    )
                    held &= not any(map(figures.get, MUST_BE_ZERO))
    sys.exit(0 if held else "A trial failed.")


if __name__ == "__main__":
    main()
