"""The coordinator's step from the sites' mean update (Reddi et al. 2021)."""

import numpy as np

from blindsum_common.arrays import Array, Floats, Singles
from blindsum_common.settings.training import Training


def step(
    training: Training, round: int, weights: Singles, update: Floats, state: dict[str, Array]
) -> tuple[Floats, dict[str, Array]]:
    """The new weights and optimiser state. `update` points downhill. Nothing given is changed."""
    name, beta = training.server_optimizer, training.server_momentum
    if name == "sgd":
        direction, state = update, {}
    elif name == "momentum":
        direction = beta * state.get("first", 0.0) + update
        state = {"first": direction}
    else:
        # Updates from local steps are few and unlike each other: a shorter memory, a higher floor.
        decay, floor = (0.99, 1e-3) if training.is_local else (0.999, 1e-8)
        first = beta * state.get("first", 0.0) + (1 - beta) * update
        second, squared = state.get("second", 0.0), np.square(update)
        if name == "adam":
            second = decay * second + (1 - decay) * squared
        else:
            second = second + (1 - decay) * squared * np.sign(squared - second)
        direction = first / (1 - beta**round) / (np.sqrt(second / (1 - decay**round)) + floor)
        state = {"first": first, "second": np.asarray(second)}
    return weights + training.server_learning_rate * direction, state
