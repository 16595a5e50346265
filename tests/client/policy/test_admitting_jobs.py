"""Which jobs a site takes, what it tells the submitter, and what that costs."""

import asyncio
import dataclasses
import tomllib

import pytest

from blindsum_client.policy.approvals import Approvals
from blindsum_client.policy.rules import DEFAULT_POLICY, Policy
from blindsum_client.privacy.ledger import Dataset, Ledger
from support.in_process import Federation
from support.studies import table_study, vector_study, write_table


def with_default_policy(federation, site, person=None, epsilon=100.0, policy=DEFAULT_POLICY):
    """As `client join` and `client add` would leave it, but with a table that cannot be read."""
    folder, dataset = federation.folders[site], federation.budget(site).dataset
    folder.policy.write_text(policy)
    for file in (folder.ledger, folder.spending):
        file.unlink()
    ledger = Ledger(folder.ledger)
    ledger.add(dataclasses.replace(dataset, person=person, epsilon=epsilon, path=str(folder.path)))
    ledger.close()


def test_the_commented_policy_file_holds_the_defaults():
    assert Policy.model_validate(tomllib.loads(DEFAULT_POLICY)) == Policy()


@pytest.mark.parametrize(
    ("overrides", "site", "rule"),
    [
        ({"privacy.unit": "none"}, {}, "allow_no_privacy"),
        pytest.param({}, {"person": "patient"}, "allow_no_privacy", marks=pytest.mark.slow),
        pytest.param({"privacy.person": "patient"}, {}, "unit", marks=pytest.mark.slow),
        pytest.param({"privacy.unit": "site"}, {}, "allow_site_unit", marks=pytest.mark.slow),
        pytest.param(
            {"aggregation.protocol": "none"}, {}, "allow_unmasked", marks=pytest.mark.slow
        ),
        pytest.param({"aggregation.min_sites": 2}, {}, "min_sites", marks=pytest.mark.slow),
        pytest.param({"privacy.colluders": 0}, {}, "min_colluders", marks=pytest.mark.slow),
        ({"privacy.epsilon": 11}, {}, "max_job_epsilon"),
        pytest.param({}, {"epsilon": 2.9}, "budget", marks=pytest.mark.slow),
        pytest.param(
            {}, {"policy": 'analysts = ["someone else"]'}, "analysts", marks=pytest.mark.slow
        ),
        pytest.param({}, {"policy": "min_sites = [oops"}, "policy", marks=pytest.mark.slow),
    ],
)
def test_a_refusal_names_its_rule_reads_no_row_and_the_rest_go_on(tmp_path, overrides, site, rule):
    federation = Federation(*table_study(tmp_path, "abcd"), overrides | {"training.rounds": 1})
    with_default_policy(federation, "d", **site)
    summary = federation.run()
    assert (summary.state, summary.sites) == ("finished", ["a", "b", "c"])
    assert summary.refusals["d"].startswith(f"{rule}: ")
    assert not federation.budget("d").accounts
    log = federation.log("coordinator")
    assert log.index("d refused") < log.index("round 1/")


def test_a_missing_column_is_named_and_costs_nobody_anything(tmp_path):
    job, sites = table_study(tmp_path)
    write_table(sites["b"], without="marker")
    federation = Federation(job, sites)
    summary = federation.run()
    assert (summary.state, summary.rounds, summary.epsilon) == ("failed", 0, 0)
    assert "needs 3 sites" in summary.detail
    assert "b refused (columns: the table has no 'marker')" in summary.detail
    assert "client update" in federation.log("b")
    assert "client update" not in federation.log("coordinator")
    assert [federation.budget(site).epsilon_left for site in "abc"] == [3.0] * 3


def test_a_hidden_budget_stays_hidden_in_a_refusal(tmp_path):
    federation = Federation(*table_study(tmp_path))
    with_default_policy(federation, "a", epsilon=1.234, policy="show_budgets = false")
    summary = federation.run()
    assert summary.refusals["a"].startswith("budget")
    assert "1.234" not in str(federation.received["a"])


@pytest.mark.slow
def test_a_spent_budget_is_still_spent_after_a_restart(tmp_path):
    federation = Federation(*table_study(tmp_path))
    assert federation.run().state == "finished"
    again = federation.run()
    assert again.state == "failed"
    assert "budget: the job needs epsilon 3" in again.refusals["a"]


def test_a_job_without_privacy_marks_the_ledger(tmp_path):
    federation = Federation(*table_study(tmp_path), {"privacy.unit": "none"})
    assert federation.budget("a").guaranteed
    assert federation.run().epsilon is None
    assert not federation.budget("a").guaranteed


def test_a_site_job_costs_a_record_more_than_its_own_epsilon(tmp_path):
    federation = Federation(*table_study(tmp_path), {"privacy.unit": "site"})
    assert federation.run().epsilon <= 3.0
    assert federation.budget("a").accounts[0].epsilon == pytest.approx(6.64, abs=0.01)


@pytest.mark.slow
def test_cancelling_refunds_what_a_job_has_not_released(tmp_path):
    federation = Federation(*table_study(tmp_path), {"training.rounds": 5000})

    async def scenario():
        async with federation.running():
            await federation.stop_site("c")
            job_id = await federation.submit()
            await federation.until(job_id, lambda s: s.detail == "waiting for c (offline)")
            assert federation.budget("a").epsilon_left == 0
            await federation.coordinator.cancel(job_id, "lead")
            await asyncio.sleep(0.2)
            assert federation.budget("a").epsilon_left == 3

            federation.start_site("c")
            job_id = await federation.submit()
            await federation.until(job_id, lambda s: s.rounds >= 2)
            await federation.coordinator.cancel(job_id, "lead")
            return await federation.until_ended(job_id)

    assert asyncio.run(scenario()).state == "cancelled"
    assert 2 < federation.budget("a").epsilon_left < 2.9
    assert federation.model


@pytest.mark.slow
def test_a_job_starts_after_its_wait_without_a_site_that_is_offline(tmp_path):
    federation = Federation(*table_study(tmp_path, "abcd"), {"wait": 1.0})
    package = federation.simulated.submission.package
    package.job = package.job.replace('["a","b","c","d"]', "null")

    async def scenario():
        async with federation.running():
            await federation.stop_site("d")
            return await federation.until_ended(await federation.submit())

    assert asyncio.run(scenario()).sites == ["a", "b", "c"]
    assert "d (offline)" in federation.log("coordinator")


def test_a_job_for_a_dataset_that_nobody_has_fails_and_says_so(tmp_path):
    federation = Federation(*table_study(tmp_path))
    package = federation.simulated.submission.package
    package.job = package.job.replace('"clinic"', '"klinik"')
    assert 'it has no dataset "klinik"' in federation.run().detail


@pytest.mark.slow
@pytest.mark.parametrize("every_job", [False, True])
def test_nothing_of_a_bundle_runs_until_it_is_approved(tmp_path, every_job):
    federation = Federation(*vector_study(tmp_path, {name: [[1.0]] for name in "abc"}))
    folder = federation.folders["c"]
    if every_job:  # Its code is approved already, and that is not enough.
        folder.policy.write_text("approve_every_job = true")
    else:
        next(folder.approvals.glob("*.approved")).unlink()

    async def scenario():
        async with federation.running():
            job_id = await federation.submit()
            waiting = "waiting for c (needs its administrator's approval)"
            await federation.until(job_id, lambda summary: summary.detail == waiting)
            assert not folder.jobs.exists()
            assert not federation.budget("c").accounts

            approvals = Approvals(folder.approvals)
            (request,) = approvals.requests()
            assert b"class Mine(blindsum.Task):" in approvals.files(request)["task.py"]
            approvals.approve(job_id if every_job else request.hash[:32])
            return await federation.until_ended(job_id)

    assert asyncio.run(scenario()).state == "finished"


def test_a_ledgers_budget_is_fixed(tmp_path):
    ledger, dataset = Ledger(tmp_path / "ledger.db"), Dataset("d", "/one", None, None, 5.0, 1e-4)
    ledger.add(dataset)
    for change in ({"epsilon": 50.0}, {"delta": 1e-3}):
        with pytest.raises(Exception, match=r"fixed: --epsilon 5 --delta 0\.0001"):
            ledger.add(dataclasses.replace(dataset, **change))
    ledger.add(moved := dataclasses.replace(dataset, path="/two"))
    assert ledger.budget("d").dataset == moved
