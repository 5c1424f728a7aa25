"""Compares the libfabric provider with libfabric's own, under Open MPI."""

import argparse
import os
import re
import statistics
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Contender:
    provider: str
    profile: str = "{}"  # For Neap.


PAIRS = {
    "tcp": (Contender("neap", "transports: tcp"), Contender("tcp;ofi_rxm")),
    "tcp-no-checksums": (Contender("neap", "{transports: tcp, checksums: false}"),
                         Contender("tcp;ofi_rxm")),
    "shm": (Contender("neap", "transports: shm"), Contender("shm")),
}
SMALLEST, LARGEST = 64, 4 << 20
BURST_RANKS = 8
# Libfabric's `shm` stops for good once a rank has 1,024 unexpected messages.
BURST_COUNT = 20


def run_job(contender: Contender, ranks: int, command: list[str], work: Path) -> str:
    """Returns the job's output. No other way than the one provider is open to it."""
    profile = work / "profile.yaml"
    profile.write_text(contender.profile)
    environment = os.environ | {
        "FI_PROVIDER": contender.provider,
        "FI_PROVIDER_PATH": str(Path("bindings/libfabric").absolute()),
        "FI_NEAP_PROFILE": str(profile),
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        "TMPDIR": str(work),
    }
    if contender.provider == "shm":
        environment["LD_PRELOAD"] = str(Path("tools/bench/fabric/local_only.so").absolute())
    settings = {"plm_rsh_agent": "false", "pml": "cm", "mtl": "ofi", "btl": "self",
                "mtl_ofi_provider_include": contender.provider}
    launcher = ["mpirun.openmpi", "-n", str(ranks), "--oversubscribe", "--timeout", "120",
                "--bind-to", "core" if ranks == 2 else "none"]
    for name, value in settings.items():
        launcher += ["--mca", name, value]
    job = subprocess.run(launcher + command, env=environment, cwd=work, stdin=subprocess.DEVNULL,
                         capture_output=True, text=True)
    if job.returncode != 0:
        raise SystemExit(f"{command[0]} failed on {contender.provider}:\n{job.stdout}{job.stderr}")
    return job.stdout


def netpipe(contender: Contender, work: Path) -> dict[str, float]:
    """Microseconds for half a round trip, by size."""
    command = ["NPopenmpi", "-l", str(SMALLEST), "-u", str(LARGEST), "-p", "0", "-o", "np.out"]
    run_job(contender, 2, command, work)
    # The time is printed too coarsely, so it is worked out from the rate, which is in 2^20 bit/s.
    rows = [line.split() for line in (work / "np.out").read_text().splitlines()]
    return {row[0]: int(row[0]) * 8 / float(row[1]) / 1.048576 for row in rows}


def burst(contender: Contender, work: Path) -> dict[str, float]:
    """A rank's resident MiB."""
    program = str(Path("bindings/libfabric/tests/mpi_cases").absolute())
    output = run_job(contender, BURST_RANKS, [program, "burst", str(BURST_COUNT)], work)
    before, after = (int(kib) / 1024 for kib in re.findall(r"\d+", output))
    return {"before": before, "after": after}


def compare(name: str, measure: Callable[[Contender, Path], dict[str, float]], runs: int,
            unit: str, target: float) -> None:
    """The two take turns, so that a change in the machine's speed hits both."""
    ours: list[dict[str, float]] = []
    theirs: list[dict[str, float]] = []
    for _ in range(runs):
        for contender, results in zip(PAIRS[name], (ours, theirs)):
            with tempfile.TemporaryDirectory() as work:
                results.append(measure(contender, Path(work)))
    print(f"\n| {name}, {measure.__name__} | Neap, {unit} | `{PAIRS[name][1].provider}` | Ratio "
          f"| At most {target} |\n|---|---|---|---|---|")
    for case in ours[0]:
        samples = [[run[case] for run in results] for results in (ours, theirs)]
        cells = [f"{statistics.median(each):.4g} ({min(each):.4g} to {max(each):.4g})"
                 for each in samples]
        ratio = statistics.median(samples[0]) / statistics.median(samples[1])
        verdict = "met" if ratio <= target else "**missed**"
        print(f"| {case} | {' | '.join(cells)} | {ratio:.2f} | {verdict} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5, help="of each contender")
    parser.add_argument("--transport", choices=PAIRS, help="measure only this one")
    parser.add_argument("--only", choices=["netpipe", "burst"])
    options = parser.parse_args()
    if options.runs < 1:
        parser.error("--runs must be 1 or more")
    for name in [options.transport] if options.transport else PAIRS:
        if options.only != "burst":
            compare(name, netpipe, options.runs, "us", target=1.0)
        if options.only != "netpipe" and name != "tcp-no-checksums":
            compare(name, burst, options.runs, "MiB", target=1.0)


if __name__ == "__main__":
    main()
