"""The peak memory of a simulation, by the size of its population and of its cohort."""

import multiprocessing
import resource
import time

from harness import JOBS, header, row, scratch

import blindsum

ROUNDS = 2


def run(population: int, cohort: int) -> None:
    settings = {"training.rounds": ROUNDS, "training.participation": cohort / population}
    with scratch() as folder:
        (data := folder / "count").write_text(str(4 * population))
        given = {"overrides": settings, "split": f"even:{population}", "quiet": True}
        summary = blindsum.simulate(JOBS / "devices" / "job.toml", data, folder / "out", **given)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    facts = population, cohort, len(summary.sites), peak, time.process_time()
    row(*(f"{fact:,.0f}" for fact in facts))


if __name__ == "__main__":
    header("Population", "Cohort", "Sites that trained", "Peak MB", "Processor seconds")
    for shape in (10**6, 100), (10**4, 1000), (10**6, 1000):
        process = multiprocessing.get_context("spawn").Process(target=run, args=shape)
        process.start()
        process.join()
