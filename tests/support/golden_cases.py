"""Jobs whose noise, plans and models are recorded in golden.json, and the code that computes them.

After a change that is meant to alter these numbers, record them again:

    PYTHONPATH=tests python tests/support/golden_cases.py
"""

import json
import math
import tempfile
from pathlib import Path

import numpy as np

from blindsum_common.job.cost import calibration_of
from support.in_memory_sum import TABLE, Consortium, make_study
from support.in_process import Federation
from support.studies import classifier_study, table_study

GOLDEN = Path(__file__).with_name("golden.json")

NUMBER = {"target": "y", "min": 0, "max": 9, "columns": {"x": {"categories": ["a", "b"]}}}
NO_DP = {"unit": "none"}
PLANNED = {
    "default": {},
    "numeric target": {"task": NUMBER, "privacy": {"epsilon": 1.0}},
    "three classes": {"task": TABLE | {"classes": [0, 1, 2]}},
    "no validation": {"training": {"validation": 0.0}, "assess": "never"},
    "one round": {"training": {"rounds": 1}},
    "assessment alone": {"assess": "only"},
    "given sigma": {"privacy": {"noise_multiplier": 1.1, "sample_rate": 0.0231}},
    "full noise": {"privacy": {"noise_mode": "full"}},
    "sampled sites": {"training": {"participation": 0.5}},
    "person": {"privacy": {"person": "id"}},
    "local steps by batch": {"training": {"algorithm": "fedavg"}},
    "local steps by rate": {"training": {"algorithm": "fedprox"}, "privacy": {"sample_rate": 0.05}},
    "site": {"privacy": {"unit": "site"}},
    "adaptive clip": {"privacy": {"unit": "site", "clip_quantile": 0.5}},
    "no DP": {"privacy": NO_DP},
    "no DP, clipped": {"privacy": NO_DP | {"clip": 2.0}},
    "unmasked": {"aggregation": {"protocol": "none"}},
    "quantize": {"compression": {"method": "quantize"}},
    "quantize, no DP": {"compression": {"method": "quantize"}, "privacy": NO_DP},
    "quantize, unmasked": {"compression": {"bits": 4}, "aggregation": {"protocol": "none"}},
    "topk": {"compression": {"method": "topk"}},
    "topk, unmasked": {"compression": {"method": "topk"}, "aggregation": {"protocol": "none"}},
    "sign": {"compression": {"method": "sign"}, "privacy": {"noise_mode": "full"}},
}

_MLP = {"task.model": "mlp", "task.hidden": [4]}
_WHOLE_BATCH = {"training.batch_size": 1000, "training.local_steps": 3}
_NUMERIC = {
    "task": {
        "target": "marker",
        "min": -2.0,
        "max": 2.0,
        "columns": {"age": {"min": 0, "max": 100}, "outcome": {"categories": ["well", "ill"]}},
    }
}
_THREE = {"task.classes": ["well", "ill", "gone"]}
_LOCAL = {"training.algorithm": "fedavg"}
TRAINED = {
    "table": (table_study, {}),
    "table, mlp": (table_study, _MLP),
    "table, three classes": (table_study, _THREE | _MLP),
    "table, numeric": (table_study, _NUMERIC),
    "table, fedavg": (table_study, _LOCAL | _WHOLE_BATCH | _MLP),
    "table, fedprox": (
        table_study,
        _WHOLE_BATCH | {"training.algorithm": "fedprox", "training.mu": 1.0},
    ),
    "table, submodel": (table_study, _MLP | {"compression.method": "submodel"}),
    "table, median": (table_study, {"aggregation.protocol": "none", "aggregation.rule": "median"}),
    "python": (classifier_study, {}),
    "python, fedavg": (classifier_study, _LOCAL),
    "python, topk": (classifier_study, _LOCAL | {"compression.method": "topk"}),
    "python, lowrank": (classifier_study, _LOCAL | {"compression.method": "lowrank"}),
    "python, submodel": (classifier_study, _LOCAL | {"compression.method": "submodel"}),
}


def noise(case):
    study = make_study(weights=1000, **PLANNED[case])
    if not study.job.privacy.enabled:
        return None
    found = calibration_of(study.job)
    return {
        "epsilon": found.epsilon,
        "order": found.order,
        "rdp_budget": found.rdp_budget,
        "training_epsilon": found.main_epsilon if study.job.trains else None,
        "ledger_epsilon": found.ledger_epsilon,
        "count": found.count_noise,
        "queries": found.noise,
    }


def plans(case):
    study = make_study(weights=1000, **PLANNED[case])
    consortium = Consortium(study, [100, 2000, 30_000, 400, 50])
    return {
        name: _described(consortium.plan(name, clip=0.5, expected_norm=3.0))
        for name in study.queries
    }


def _described(plan):
    return {
        "ring": [plan.threshold, plan.noise_shares, plan.bits, plan.packing, plan.packed_bits],
        "inputs": [item.name for item in plan.inputs],
        "segments": [
            [it.length, _finite(it.l2_sensitivity), it.noise, it.step, it.limit]
            for it in plan.segments
        ],
    }


def _finite(value):
    return value if value < math.inf else None


def model(case, folder):
    """Some evenly spaced weights of the final model, and the norm of them all."""
    study, overrides = TRAINED[case]
    settings = {"privacy.unit": "none", "training.rounds": 4, "training.validation": 0.0}
    federation = Federation(*study(folder), settings | overrides)
    summary = federation.run()
    assert summary.state == "finished", summary.detail
    tensors = federation.model
    weights = np.concatenate([tensors[name].ravel() for name in sorted(tensors)]).astype(float)
    return [*weights[:: len(weights) // 24 + 1].tolist(), float(np.linalg.norm(weights))]


def record():
    models = {}
    for case in TRAINED:
        with tempfile.TemporaryDirectory() as folder:
            models[case] = model(case, Path(folder))
    parts = {
        "noise": {case: noise(case) for case in PLANNED},
        "plans": {case: plans(case) for case in PLANNED},
        "models": models,
    }
    lines = [
        f"{json.dumps(f'{part}: {case}')}: {json.dumps(value)}"
        for part, cases in parts.items()
        for case, value in cases.items()
    ]
    GOLDEN.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    record()
