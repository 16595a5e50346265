"""How often a study's intervals cover the pooled values, and how wide they are beside pooled ones.

The stroke trial's eight largest countries are the population. Each repeat draws every country's
patients again with replacement, and runs the jobs in memory with their real noise. The truth is
what statsmodels, lifelines and pandas find in the whole population, and a pooled interval is theirs
for as many rows as the repeat has.

    python benchmarks/study.py ~/Downloads
"""

import argparse
import csv
import io
import math
import tempfile
import tomllib
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import statsmodels.api as sm
from harness import EXAMPLES, module
from lifelines import CoxPHFitter, KaplanMeierFitter

from blindsum.jobs.submission import Submission
from blindsum.simulation.in_memory import run_in_memory
from blindsum_common.job.spec import Job
from blindsum_common.job.study import Study
from blindsum_common.tabular.settling.settle import load_rows

COUNTRIES = ["UK", "ITAL", "SWIT", "POLA", "NETH", "SWED", "AUSL", "NORW"]
COLUMNS = """
columns.AGE = { min = 16, max = 100 }
columns.RSBP = { min = 60, max = 300 }
columns.RDELAY = { min = 0, max = 48 }
columns.SEX = { categories = ["F", "M"] }
columns.RCONSC = { categories = ["F", "D", "U"] }
columns.RXASP = { categories = ["N", "Y"] }
[columns.STYPE]
categories = { LACS = ["LACS"], PACS = ["PACS"], POCS = ["POCS", "OTH"], TACS = ["TACS"] }
"""
TASKS = {
    "regression": """
        target = "OCCODE"
        classes = { good = [3, 4], poor = [1, 2] }
        missing = [0, 8, 9]
    """,
    "survival": """
        time = { column = "TD", max = 180 }
        event = { column = "DIED", values = [1] }
        by = "RXASP"
    """,
    "describe": "",
}
MEANS = ["AGE", "RSBP", "RDELAY"]
TIMES = [10, 30, 90, 180]
# Epsilon, and the number of rows if it is not all of them.
SETTINGS = [(3.0, None), (1.0, None), (3.0, 3000), (3.0, 1000), (1.0, 1000)]


def study_of(kind, privacy):
    task = tomllib.loads(TASKS[kind] + COLUMNS) | {"kind": kind}
    job = Job.model_validate({"name": kind, "dataset": "stroke", "task": task, "privacy": privacy})
    return Study.parse(kind, Submission.build(job, Path()).package)


def design(frame):
    terms = frame[MEANS].astype(float)
    frame = frame.assign(STYPE=frame.STYPE.replace("OTH", "POCS"))
    for term in [
        "SEX=M",
        "RCONSC=D",
        "RCONSC=U",
        "RXASP=Y",
        "STYPE=PACS",
        "STYPE=POCS",
        "STYPE=TACS",
    ]:
        column, label = term.split("=")
        terms[term] = (frame[column] == label).astype(float)
    return terms


def pooled(kind, frame):
    """Each figure's value and the width of its interval, by its family and its name."""
    if kind == "describe":
        return {("means", it): (frame[it].mean(), 3.92 * frame[it].sem()) for it in MEANS}
    if kind == "regression":
        known = frame[frame.OCCODE.isin([1, 2, 3, 4])]
        fit = sm.Logit(known.OCCODE <= 2, sm.add_constant(design(known))).fit(disp=0)
        return {
            ("odds ratios", k): (fit.params[k], 3.92 * fit.bse[k]) for k in fit.params.index[1:]
        }
    known = frame[frame.TD.ge(0) & frame.DIED.notna()]
    table = design(known).assign(
        time=known.TD.clip(upper=180), died=(known.DIED == 1) & (known.TD <= 180)
    )
    fit = CoxPHFitter().fit(table, "time", "died")
    found = {
        ("hazard ratios", k): (fit.params_[k], 3.92 * fit.standard_errors_[k])
        for k in fit.params_.index
    }
    for label, arm in table.groupby(known.RXASP):
        curve = KaplanMeierFitter().fit(arm.time, arm.died, timeline=TIMES)
        for time, (low, high) in zip(TIMES, curve.confidence_interval_.to_numpy(), strict=True):
            found["survival", f"{label} at {time}"] = curve.predict(time), high - low
    return found


def reported(kind, files):
    """Each figure that a job reported, with its interval."""

    def rows(name):
        lines = csv.DictReader(io.StringIO(files.get(name, b"").decode()))
        return [line for line in lines if line["low"]]

    def figures(row, key):
        return float(row[key]), float(row["low"]), float(row["high"])

    ratios = "odds ratios" if kind == "regression" else "hazard ratios"
    found = {(ratios, it["term"]): figures(it, "coefficient") for it in rows("estimates.csv")}
    for it in rows("curves.csv"):
        found["survival", f"{it['group']} at {it['time']}"] = figures(it, "survival")
    for it in rows("description.csv"):
        if (it["group"], it["statistic"]) == ("all", "mean"):
            found["means", it["column"]] = figures(it, "value")
    return found


def chosen(rows, places):
    return replace(
        rows, values=rows.values[places], target=rows.target[places], unknown=rows.unknown[places]
    )


def repeat(kind, table, countries, truth, setting, repeats, random):
    """For each figure: whether each reported interval covered it, and its relative width."""
    epsilon, size = setting
    study, results = study_of(kind, {"epsilon": epsilon}), defaultdict(list)
    share = (size or len(countries)) / len(countries)
    places = {name: np.flatnonzero(countries == name) for name in COUNTRIES}
    for _ in range(repeats):
        # Drawn from all countries at once, as the pooled intervals assume.
        sizes = random.multinomial(
            round(share * len(countries)), [len(it) / len(countries) for it in places.values()]
        )
        tables = {
            name: chosen(table, random.choice(own, count))
            for (name, own), count in zip(places.items(), sizes, strict=True)
        }
        for key, (_, low, high) in reported(
            kind, run_in_memory(study, tables, random).files
        ).items():
            if key in truth:
                value, width = truth[key]
                results[key].append((low <= value <= high, (high - low) / width * math.sqrt(share)))
    return results


def show(results, truth, repeats, detail):
    for family in dict.fromkeys(family for family, _ in truth):
        own = {
            name: np.array(results[kind, name]).reshape(-1, 2)
            for kind, name in truth
            if kind == family
        }
        every = np.vstack([*own.values()])
        line = f"  {family:14} reported {len(every) / len(own) / repeats:4.0%}"
        if len(every):
            name, worst = min(
                ((k, v) for k, v in own.items() if len(v)), key=lambda it: it[1][:, 0].mean()
            )
            line += f", covered {every[:, 0].mean():.1%}, median width {np.median(every[:, 1]):.2f}"
            line += f"; worst {name}, {worst[:, 0].sum():.0f} of {len(worst)}"
        print(line, flush=True)
        for name, runs in own.items() if detail else ():
            if len(runs):
                covered, width = runs[:, 0].mean(), np.median(runs[:, 1])
                print(f"      {name:12} {covered:4.0%} of {len(runs):3}, width {width:.2f}")


def read_trial(source):
    """Read the trial's table from the folder that it was downloaded to."""
    names = module(EXAMPLES / "stroke" / "prepare.py").FILES
    path = next((source / name for name in names if (source / name).exists()), source / names[0])
    return pd.read_csv(path, low_memory=False, encoding_errors="replace")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("source", type=Path, help="the folder of IST_corrected.csv")
    parser.add_argument("--repeats", type=int, default=200)
    parser.add_argument("--kinds", nargs="+", default=[*TASKS], choices=TASKS)
    parser.add_argument("--settings", nargs="+", type=int, default=range(len(SETTINGS)))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--detail", action="store_true", help="print each figure")
    arguments = parser.parse_args()
    frame = read_trial(arguments.source)
    frame = frame[frame.COUNTRY.isin(COUNTRIES)].reset_index(drop=True)
    names = [*MEANS, "SEX", "RCONSC", "RXASP", "STYPE", "OCCODE", "TD", "DIED"]
    countries = frame.COUNTRY.to_numpy()
    for kind in arguments.kinds:
        exact, truth = study_of(kind, {"unit": "none"}), pooled(kind, frame)
        with tempfile.TemporaryDirectory() as folder:
            frame[names].to_csv(path := Path(folder, "rows.csv"), index=False)
            table = load_rows(path, exact.job.task.schema_at(""))
        random = np.random.default_rng([arguments.seed, [*TASKS].index(kind)])
        whole = {name: chosen(table, np.flatnonzero(countries == name)) for name in COUNTRIES}
        run = run_in_memory(exact, whole, random)
        found = reported(kind, run.files)
        gap = max(
            abs(found[key][0] - value) / width * 3.92 for key, (value, width) in truth.items()
        )
        print(
            f"{kind}, without noise: {run.summary.rounds} sums, at most {gap:.3f} standard errors"
        )
        for setting in (SETTINGS[index] for index in arguments.settings):
            print(f"epsilon {setting[0]:g}, {setting[1] or len(frame):,} rows")
            results = repeat(kind, table, countries, truth, setting, arguments.repeats, random)
            show(results, truth, arguments.repeats, arguments.detail)


if __name__ == "__main__":
    main()
