"""NVIDIA FLARE's side: a job's components, and as a script the submission of that job."""

import sys
from typing import Any

import numpy as np
import workload
from nvflare.apis.dxo import DXO, DataKind, MetaKey, from_shareable
from nvflare.apis.executor import Executor
from nvflare.app_common.abstract.model import make_model_learnable
from nvflare.app_common.abstract.model_persistor import ModelPersistor
from nvflare.app_common.app_constant import AppConstants
from nvflare.fuel.flare_api.flare_api import new_secure_session
from workload import setting


class Clock(ModelPersistor):
    """It saves no checkpoint, where Blindsum does."""

    def load_model(self, fl_ctx: Any) -> Any:
        return make_model_learnable({"vector": workload.first_model()}, {})

    def save_model(self, model: Any, fl_ctx: Any) -> None:
        workload.round_closed()


class Site(Executor):
    step = None

    def execute(self, task_name: str, shareable: Any, fl_ctx: Any, abort_signal: Any) -> Any:
        site = int(fl_ctx.get_identity_name().removeprefix("site"))
        if self.step is None:
            self.step = workload.step_of(site, setting("size"))
        model = np.asarray(from_shareable(shareable).data["vector"], np.float32)
        # Under encryption only sites see the model, so one more round brings them the last one.
        if site == 0 and shareable.get_header(AppConstants.CURRENT_ROUND) == setting("rounds"):
            workload.keep_model(model, setting("rounds"))
        weight = {MetaKey.NUM_STEPS_CURRENT_ROUND: 1}
        return DXO(DataKind.WEIGHTS, {"vector": model + self.step}, weight).to_shareable()


if __name__ == "__main__":
    admin, kit, job = sys.argv[1:]
    session = new_secure_session(admin, kit, timeout=60)
    session.submit_job(job)
    session.close()
