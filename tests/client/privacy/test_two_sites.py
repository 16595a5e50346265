"""A study of two sites: each opts in, each adds the whole noise, and everyone is told so."""

import asyncio
from collections import defaultdict

import numpy as np
import pytest

from blindsum.jobs.planning import Conditions, plan_lines
from blindsum.jobs.unconfirmed import federation_lines, job_warnings
from blindsum.reporting import facts
from blindsum_client.policy.rules import DEFAULT_POLICY
from blindsum_client.privacy.gate import Gate
from blindsum_client.privacy.ledger import Ledger
from blindsum_common.errors import InputError
from blindsum_common.job.load import load_job
from blindsum_common.secagg import fixed_point, layout
from blindsum_server.aggregation import secagg_round
from support.in_process import Federation
from support.studies import table_study

TWO = {"sites": ["a", "b"], "training.rounds": 1}
OPTED_IN = DEFAULT_POLICY.replace("min_sites = 3", "min_sites = 2")
WIDE = {"task.model": "mlp", "task.hidden": [1024]}
DESCRIBE = {
    "task": {"kind": "describe", "columns": {"sex": {"categories": [*map(str, range(3000))]}}}
}
HOW = "aggregation.min_sites=2 in the job, and have both administrators set min_sites = 2"


def federation_of(folder, overrides, policy=OPTED_IN, names="ab"):
    federation = Federation(*table_study(folder, names), overrides)
    for site in federation.folders.values():
        site.policy.write_text(policy)
    return federation


@pytest.mark.parametrize(
    "overrides",
    [
        TWO | WIDE,
        TWO | DESCRIBE,
        TWO | WIDE | {"privacy.colluders": 0},
        TWO | WIDE | {"privacy.colluders": 0, "aggregation.protocol": "sharing"},
    ],
)
def test_all_the_noise_that_was_charged_leaves_each_site(tmp_path, monkeypatch, overrides):
    """The sites have confirmed each other, so in a larger sum they would share their noise."""
    noise, release = defaultdict(list), Gate.release

    def spy(gate, plan, vector):
        exact, sent = (
            vector.copy(),
            np.concatenate([it.copy() for it in release(gate, plan, vector)]),
        )
        spans = iter(fixed_point.spans(plan))
        for query, sigma in zip(
            layout.queries_in(gate._study, plan), plan.noise_multipliers, strict=True
        ):
            for segment in query.segments(layout.parameters(gate._job, plan, query)):
                _, span = next(spans)
                whole = sigma * segment.l2_sensitivity / segment.share**0.5
                noise[gate._site] += [*(fixed_point.reals(sent, plan, span) - exact[span]) / whole]
            multipliers[gate._site].append(sigma)
        return iter([sent])

    multipliers = defaultdict(list)
    monkeypatch.setattr(Gate, "release", spy)
    policy = OPTED_IN
    if "privacy.colluders" in overrides:
        policy = policy.replace("min_colluders = 1", "min_colluders = 0")
    federation = federation_of(tmp_path, overrides, policy)
    summary = federation.run()
    assert (summary.state, summary.sites) == ("finished", ["a", "b"])
    for site in "ab":
        assert len(noise[site]) > 3000
        assert np.std(noise[site]) == pytest.approx(1, abs=0.07)  # Half the variance gives 0.71.
        _, *charged = Ledger(federation.folders[site].ledger).audit.entries(event="release")
        assert {it["cost"]["noise_multiplier"] for it in charged} == {*multipliers[site]}
    job = federation.simulated.submission.job
    for text in ("\n".join(summary.lines()), facts.guarantee(job, summary)):
        assert "each adds the whole noise" in text
        assert "shared the noise" not in text
    assert "either could subtract" in " ".join(facts.risks(job, summary))


def test_a_site_refuses_a_coordinator_that_divides_the_noise_between_two(tmp_path, monkeypatch):
    class Dividing:
        def __getattr__(self, name):
            return getattr(layout, name)

        def complete(self, terms, draft):
            with monkeypatch.context() as patch:
                patch.setattr(layout, "honest_sites", lambda *_, **__: 2)
                return layout.complete(terms, draft)

    monkeypatch.setattr(secagg_round, "layout", Dividing())
    overrides = TWO | {"privacy.colluders": 0}
    federation = federation_of(tmp_path, overrides, "min_sites = 2\nmin_colluders = 0")

    async def scenario():
        async with federation.running(), asyncio.timeout(120):
            await federation.submit()
            while "is not what follows from the job" not in federation.log("a"):
                assert not federation.uploads("a")
                await asyncio.sleep(0.01)

    asyncio.run(scenario())
    assert not federation.uploads("a")


def test_a_job_for_any_sites_shares_noise_only_in_sums_of_three_or_more(tmp_path):
    overrides = {"aggregation.min_sites": 2, "privacy.colluders": 0}
    job = load_job(table_study(tmp_path)[0], overrides)
    for form in (False, True):
        assert [layout.honest_sites(job, n, all_or_nothing=form) for n in (2, 3)] == [1, 3]


@pytest.mark.parametrize(
    ("overrides", "policy", "remedy"),
    [
        ({}, DEFAULT_POLICY, "sets min_sites = 2 in policy.toml"),
        ({"privacy.unit": "none"}, OPTED_IN, "allow_no_privacy = true in policy.toml"),
    ],
)
def test_a_site_that_has_not_consented_says_what_to_set(tmp_path, overrides, policy, remedy):
    federation = federation_of(tmp_path, TWO | overrides, policy)
    summary = federation.run()
    assert summary.state == "failed"
    assert remedy in summary.detail
    assert remedy in federation.log("a")
    assert not federation.budget("a").accounts


def test_each_refusal_of_the_lead_says_what_to_set(tmp_path):
    path, sites = table_study(tmp_path, "ab")
    job, sizes = load_job(path), Conditions([1000, 1000], 100, 30, None)
    with pytest.raises(InputError, match=HOW):
        load_job(path, TWO | {"aggregation.min_sites": 3})
    with pytest.raises(InputError, match=r"and privacy\.colluders=1"):
        load_job(path, TWO | {"privacy.colluders": 2})
    with pytest.raises(InputError, match=HOW):
        Federation(path, sites)
    with pytest.raises(InputError, match=HOW):
        plan_lines(job, tmp_path, sizes)
    assert HOW in job_warnings(job, [{"name": name} for name in sites])[0]

    federation = federation_of(tmp_path, TWO)
    federation.simulated.submission.package.job = load_job(path, {"wait": 0}).model_dump_json()
    assert HOW in federation.run().detail


@pytest.mark.parametrize("overrides", [{"sites": ["a", "b"]}, {"aggregation.min_sites": 2}])
def test_the_plan_says_that_each_adds_the_whole_noise(tmp_path, overrides):
    job = load_job(table_study(tmp_path)[0], overrides | {"privacy.unit": "site"})
    text = "\n".join(plan_lines(job, tmp_path, Conditions([1000, 1000], 100, 30, None))[0])
    assert "full noise at each site" in text
    assert "min_sites = 2 in its policy.toml" in text
    assert "confirmed" not in text


def test_a_list_of_two_sites_puts_no_price_on_unconfirmed_peers():
    listed = [{"name": name, "unconfirmed_peers": 1} for name in "abc"]
    assert "times the noise" in federation_lines(listed)[0]
    assert federation_lines(listed[:2]) == []
