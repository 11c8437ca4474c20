"""Fits the usual bursts and repairs: `python scripts/fit_failures.py FOLDER > conf/failures.yaml`.

The folder has InfiniteHBD's fault trace, Llama 3's interruptions and Acme's summary of clusters.
"""

import argparse
import csv
from pathlib import Path

import numpy as np
import yaml

from seatrial.files.failures import read_faults
from seatrial.health.failure_model import Constants, Floats, count_variation

TRACE_NODES, TRACE_DAYS, TRACE_DEVICES_PER_NODE = 400, 349, 8
LLAMA_3_DEVICE_DAYS = 16_384 * 54
# The usual restart. Two faults of this trace fall so close by chance under 2% of the time.
BURST_GAP_DAYS = 15 / 1440
HEADING = "# Fitted by scripts/fit_failures.py. docs/goodput.md gives the sources.\n"


def bin_means(values: Floats, bins: int) -> list[float]:
    # Repeated, so that the bins are of exactly one size.
    return np.repeat(np.sort(values), bins).reshape(bins, -1).mean(axis=1).tolist()


def rows_of(path: Path) -> list[dict[str, str]]:
    return list(csv.DictReader(path.read_text("utf-8").splitlines()))


def cluster_spread(folder: Path, faults: int) -> float:
    """The wider of two spreads. Acme counts failed jobs, not faults, so its level is not used."""
    llama = sum(int(row["count"]) for row in rows_of(folder / "llama3_interruptions.csv"))
    device_days = TRACE_NODES * TRACE_DEVICES_PER_NODE * TRACE_DAYS
    rates = [llama / LLAMA_3_DEVICE_DAYS, faults / device_days]
    acme = [row["fail_rate_gpu_time"] for row in rows_of(folder / "acme_cluster_summary.csv")]
    shares = [float(share) for share in acme if share]
    return max(float(np.log(one).std(ddof=1)) for one in (rates, shares))


def fit(folder: Path) -> Constants:
    log = read_faults(folder / "infinitehbd_fault_trace.json")
    gaps = np.diff(log.start_days, prepend=-np.inf)
    follows = gaps < BURST_GAP_DAYS
    firsts = np.flatnonzero(~follows)
    sizes = np.diff(firsts, append=len(gaps))
    # If a repair is a copy of another with some chance, that chance is their correlation.
    ranks = log.repair_days.argsort().argsort()
    alike = np.corrcoef(ranks[follows], ranks[np.repeat(firsts, sizes)][follows])[0, 1]
    return Constants(
        bursts_a_day=len(sizes) / TRACE_DAYS,
        burst_sizes=(np.bincount(sizes)[1:] / len(sizes)).tolist(),
        burst_gap_minutes=bin_means(gaps[follows] * 1440, 5),
        repair_hours=bin_means(log.repair_days * 24, 40),
        shared_repair=max(0.0, alike),
        drift=count_variation(log.start_days, TRACE_DAYS)[1],
        cluster_spread=cluster_spread(folder, len(gaps)),
    )


def as_yaml(found: Constants) -> str:
    rounded = np.vectorize(lambda value: float(f"{value:.3g}"))
    fields = {name: rounded(value).tolist() for name, value in found}
    return HEADING + yaml.safe_dump(fields, sort_keys=False, default_flow_style=None, width=96)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    print(as_yaml(fit(parser.parse_args().folder)), end="")
