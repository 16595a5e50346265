"""The manual's table of pairings, from the code that enforces them. Run this file to print it."""

from blindsum_common.errors import InputError
from blindsum_common.job.spec import Job
from blindsum_common.settings.toml import validate

METHODS = ("quantize", "topk", "lowrank", "sign", "submodel", "distill")
PLAIN = {"training.algorithm": "fedavg", "training.local_steps": 2, "privacy.unit": "none"}
TABLE = {"target": "y", "classes": [0, 1], "columns": {"age": {"min": 0, "max": 100}}}
# Each row changes these in a masked FedAvg job of a Python task, without DP.
ROWS = {
    "Masks, no DP": {},
    "With `bits = 8`": {"compression.bits": 8},
    "With `bits = 2`": {"compression.bits": 2},
    "Record DP, `fedsgd`": {"privacy.unit": "record", "training.algorithm": "fedsgd"},
    "The same, with `bits = 4`": {
        "privacy.unit": "record",
        "training.algorithm": "fedsgd",
        "compression.bits": 4,
    },
    "The same, with full noise and no `bits`": {
        "privacy.unit": "record",
        "training.algorithm": "fedsgd",
        "privacy.noise_mode": "full",
    },
    "Record DP, local steps": {"privacy.unit": "record"},
    "Person DP, local steps": {"privacy.unit": "person", "privacy.person": "id"},
    "Site DP": {"privacy.unit": "site"},
    "Site DP, full noise": {"privacy.unit": "site", "privacy.noise_mode": "full"},
    "`sharing`": {"aggregation.protocol": "sharing"},
    "`homomorphic`": {"aggregation.protocol": "homomorphic"},
    "Unmasked": {"aggregation.protocol": "none"},
    "Unmasked, site DP, `bits = 2`": {
        "aggregation.protocol": "none",
        "privacy.unit": "site",
        "compression.bits": 2,
    },
    "A robust rule, masked": {"aggregation.rule": "median"},
    "A robust rule, unmasked": {"aggregation.rule": "rffl", "aggregation.protocol": "none"},
    "`foolsgold`, unmasked": {"aggregation.rule": "foolsgold", "aggregation.protocol": "none"},
    "`keep_optimizer_state`": {"training.keep_optimizer_state": True},
    "A table's MLP": {"task": TABLE | {"model": "mlp"}},
}


def overrides(row, method):
    return PLAIN | ROWS[row] | {"compression.method": method, "compression.public": "public"}


def refusal(row, method):
    raw = {"name": "job", "dataset": "data", "task": {"kind": "python", "entry": "task.py:Mine"}}
    for key, value in overrides(row, method).items():
        section, _, name = key.partition(".")
        raw[section] = raw.get(section, {}) | {name: value} if name else value
    try:
        validate(Job, raw, "The job")
    except InputError as error:
        return str(error)
    return None


def table():
    lines = [["Three sites in a sum", *(f"`{method}`" for method in METHODS)]]
    lines += [[row, *("no" if refusal(row, m) else "yes" for m in METHODS)] for row in ROWS]
    text = [f"| {' | '.join(line)} |" for line in lines]
    return "\n".join([text[0], "|---" * len(lines[0]) + "|", *text[1:]])


if __name__ == "__main__":
    print(table())
