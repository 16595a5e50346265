"""What must hold once the faults have stopped: the job ends, as it should, and leaves nothing."""

import asyncio
import traceback

from blindsum_common.results.summary import ENDED, EVIDENCE_FILE, ROUNDS_FILE, SUMMARY_FILE
from deterministic.invariants import COORDINATOR
from deterministic.loop import Killed

_PATIENCE = 120  # In virtual seconds, after the last fault has healed.
_NEVER_LOGGED = (
    "Traceback",
    "broke the protocol",
    "out of turn",
    "(protocol",
    "may have forgotten",
)


def has_ended(summary):
    return bool(summary) and summary["state"] in ENDED


def described(context, error):
    return "".join(traceback.format_exception(error)) if error else context["message"]


async def judge(world):
    checker, faults, loop = world.checker, world.faults, world.loop

    def failed_tasks():
        ended = (it for it in loop.tasks if it.done() and not it.cancelled() and it._log_traceback)
        return [it for task in ended if not isinstance(it := task.exception(), Killed)]

    def is_tidy():
        folders = world.scenario.sites
        server = world.processes[COORDINATOR]
        left = any(
            checker.open_accounts(name) or any(it.jobs.glob("*")) for name, it in folders.items()
        )
        return not left and server.coordinator and not (server.dead or server.frozen)

    async def until(condition, rule):
        while not (checker.violations or condition()):
            checker.require(loop.now < faults.healed_at + _PATIENCE, rule, checker.summary)
            await asyncio.sleep(0.1)

    await until(lambda: has_ended(checker.summary), "the job did not end")
    faults.stopped = True
    await until(is_tidy, "a site kept the job's account open, or its files")
    for error in failed_tasks():
        checker.require(False, "a task failed unnoticed", described({}, error))
    for words in _NEVER_LOGGED:
        checker.require(words not in world.output.getvalue(), f"a log says {words!r}")
    if not checker.violations:
        _check_results(world)


def _check_results(world):
    checker, scenario, summary = world.checker, world.scenario, world.checker.summary
    private, state = scenario.job.privacy.enabled, summary["state"]
    checker.seen[f"jobs {state}"] += 1
    # A site replaces a worker that dies while reading the data once, and then refuses the job.
    crashes = [it for it in summary["refusals"].values() if it.startswith("crash")]
    gave_up = len(crashes) if world.faults.struck["crash_worker"] >= 2 * len(crashes) else 0
    if state == "failed":
        # A study's budget has room to repeat only so many sums.
        spent = private and ("does not cover" in summary["detail"] or "budget" in summary["detail"])
        # A robust rule skips a round that lost a group, and these jobs have only two rounds.
        skipped = scenario.job.aggregation.grouped and "nothing was learnt" in summary["detail"]
        too_few = gave_up and "refused (crash" in summary["detail"]
        is_explained = (spent or skipped or too_few) and world.faults.struck
        checker.require(is_explained, "the job failed", summary["detail"])
    if state == "cancelled":
        checker.require(world.faults.struck["cancel"], "nobody cancelled the job")
    refusals = summary["refusals"]
    checker.require(len(refusals) == gave_up, "a site refused the job", refusals)
    if private:
        checker.require(summary["epsilon"] <= scenario.job.privacy.epsilon, "a job overspent")
    world.files = files = dict(
        world.processes[COORDINATOR].coordinator.export(summary["id"]).files()
    )
    world.results = {
        name: files[name] for name in files.keys() - {SUMMARY_FILE, ROUNDS_FILE, EVIDENCE_FILE}
    }
    if state == "finished" and not private and scenario.job.task.has_model:
        checker.require(summary["rounds"] == summary["rounds_planned"], "rounds are missing")
    if state == "finished" and scenario.is_exact and scenario.calm:
        same = world.results == scenario.calm.results
        checker.require(same, "the results differ from an undisturbed run's")
