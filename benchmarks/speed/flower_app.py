"""Flower's side: `start_server`, its fastest way to run FedAvg, and SecAgg+ as a Flower app."""

import functools
import os
import sys
import time
from typing import Any

import flwr
import workload
from flwr.client.mod import secaggplus_mod
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow
from workload import setting


class Site(flwr.client.NumPyClient):
    @functools.cached_property
    def step(self) -> workload.Vector:
        return workload.step_of(int(os.environ["SPEED_SITE"]), setting("size"))

    def fit(self, parameters: list[Any], config: Any) -> tuple[list[Any], int, dict[str, Any]]:
        # SecAgg+ is most precise when a site claims its largest weight, which is 1,000.
        return [parameters[0].astype("float32", copy=False) + self.step], 1000, {}


def closed(round: int, model: list[Any], _: Any) -> None:
    if round:
        workload.round_closed()
    if round == setting("rounds"):
        workload.keep_model(model[0], round)


def fedavg() -> dict[str, Any]:
    strategy = flwr.server.strategy.FedAvg(
        initial_parameters=flwr.common.ndarrays_to_parameters([workload.first_model()]),
        min_available_clients=setting("sites"),
        min_fit_clients=setting("sites"),
        fraction_evaluate=0.0,
        evaluate_fn=closed,
    )
    return {"strategy": strategy, "config": flwr.server.ServerConfig(setting("rounds"))}


site_app = flwr.client.ClientApp(
    client_fn=lambda context: Site().to_client(), mods=[secaggplus_mod]
)
server_app = flwr.server.ServerApp()


@server_app.main()
def secure_rounds(grid: Any, context: Any) -> None:
    while len([*grid.get_node_ids()]) < setting("sites"):
        time.sleep(0.25)
    workflow = SecAggPlusWorkflow(1.0, setting("sites") // 2 + 1)
    DefaultWorkflow(workflow)(grid, flwr.server.LegacyContext(context, **fedavg()))


if __name__ == "__main__":
    address = f"127.0.0.1:{setting('port')}"
    names = "authority.crt", "server.crt", "server.key"
    pems = tuple((workload.folder() / name).read_bytes() for name in names)
    if sys.argv[1] == "server":
        flwr.server.start_server(server_address=address, certificates=pems, **fedavg())
    else:
        client = Site().to_client()
        flwr.client.start_client(server_address=address, client=client, root_certificates=pems[0])
