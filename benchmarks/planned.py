"""The interval widths that `job plan` predicts, over those that the jobs of study.py then have.

The jobs run in memory on the stroke trial's eight largest countries. One plan has made-up rows, and
another has a sample of 2,000 patients from the other countries.

    python benchmarks/planned.py ~/Downloads
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from study import COUNTRIES, TASKS, chosen, read_trial, study_of

from blindsum.planning.figures import main_figures
from blindsum.planning.rows import Assumed, StandIns, stand_ins
from blindsum.planning.widths import forecast
from blindsum_common.tabular.settling.settle import load_rows

EVENT_RATES = {"regression": 0.6, "survival": 0.2, "describe": None}


def median_widths(found):
    keys = {key for run in found.widths for key in run}
    return {key: np.median([run[key] for run in found.widths if key in run]) for key in keys}


def compare(kind, whole, sample, countries):
    job = study_of(kind, {}).job
    table = load_rows(whole, job.schema_at(""))
    tables = {name: chosen(table, np.flatnonzero(countries == name)) for name in COUNTRIES}
    sizes = {name: len(rows) for name, rows in tables.items()}
    real = StandIns(tables, {name: {name: size} for name, size in sizes.items()}, "")
    figures = main_figures(job, forecast(job, None, real).runs[0].files)
    plans = {"made up": Assumed(event_rate=EVENT_RATES[kind]), "sample": Assumed(sample)}
    for epsilon in 1.0, 3.0:
        actual = median_widths(forecast(job, epsilon, real))
        for name, assumed in plans.items():
            planned = median_widths(forecast(job, epsilon, stand_ins(job, sizes, assumed)))
            ratios = {
                label: planned[key] / actual[key]
                for key, label in figures.items()
                if key in planned and key in actual
            }
            low, high = min(ratios, key=ratios.get), max(ratios, key=ratios.get)
            print(
                f"{kind}, epsilon {epsilon:g}, {name}: median {np.median([*ratios.values()]):.2f}, "
                f"from {ratios[low]:.2f} ({low}) to {ratios[high]:.2f} ({high}); of {len(figures)}"
                f", {len(figures.keys() - planned.keys())} withheld in the plan and "
                f"{len(figures.keys() - actual.keys())} in the job",
                flush=True,
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("source", type=Path, help="the folder of IST_corrected.csv")
    frame = read_trial(parser.parse_args().source)
    inside = frame.COUNTRY.isin(COUNTRIES)
    with tempfile.TemporaryDirectory() as folder:
        frame[inside].to_csv(whole := Path(folder, "whole.csv"), index=False)
        others = frame[~inside].sample(2000, random_state=0)
        others.to_csv(sample := Path(folder, "sample.csv"), index=False)
        for kind in TASKS:
            compare(kind, whole, sample, frame.COUNTRY[inside].to_numpy())


if __name__ == "__main__":
    main()
