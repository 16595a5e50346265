"""The stroke trial with each hospital as a site: all of them sampled, and the largest with DP."""

import argparse
import time
from collections import Counter

from harness import EXAMPLES, existing, header, module, row, scratch, write_rows

import blindsum
from blindsum.models.scoring import evaluate

JOB = EXAMPLES / "stroke" / "job.toml"
# Fewer, larger steps than the default 300, and small groups where there is no noise to share.
COMMON = {"training.rounds": 60, "training.server_learning_rate": 0.1, "training.validation": 0}
SAMPLED = {"privacy.unit": "none", "training.participation": 0.1, "aggregation.max_roster": 16}
PRIVATE = {"privacy.sample_rate": 0.5}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=existing, help="the folder of IST_corrected.csv")
    names, rows = module(JOB.parent / "prepare.py").read(parser.parse_args().source)
    training, at = [it for n, it in enumerate(rows) if n % 5 != 4], names.index("HOSPNUM")
    largest = dict(Counter(it[at] for it in training).most_common(71))
    studies = (training, SAMPLED), ([it for it in training if it[at] in largest], PRIVATE)
    header("Hospitals", "Patients", "Privacy", "Test AUC", "Processor seconds")
    with scratch() as folder:
        test = write_rows(folder / "test.csv", [names, *rows[4::5]])
        for chosen, settings in studies:
            data, began = write_rows(folder / "all.csv", [names, *chosen]), time.process_time()
            given = {"overrides": COMMON | settings, "split": "column:HOSPNUM", "quiet": True}
            summary = blindsum.simulate(JOB, data, folder / "out", **given)
            auc, seconds = evaluate(folder / "out", test).metrics["auc"], time.process_time()
            facts = len(summary.sites), f"{len(chosen):,}", summary.privacy_text()
            row(*facts, f"{auc:.3f}", f"{seconds - began:.0f}")


if __name__ == "__main__":
    main()
