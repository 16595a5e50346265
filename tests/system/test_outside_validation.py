"""Training, training further, comparing and validating at another site, on real daemons."""

import json

import pytest

from blindsum.jobs.remote import CoordinatorClient
from blindsum.models.scoring import evaluate
from blindsum_common.errors import BlindsumError
from support.known_model import figures_in
from support.real import RealFederation
from support.site_commands import attempt
from support.studies import table_study

EVALUATE = """
name = "validation"
sites = ["a", "b", "d"]
task = { kind = "evaluate", model = "" }
privacy = { epsilon = 3 }
"""


@pytest.mark.slow
def test_a_model_is_fetched_and_validated_at_a_site_that_did_not_train_it(tmp_path):
    job, sites = table_study(tmp_path, "abcd", rows=1000)
    (validation := tmp_path / "validation.toml").write_text(EVALUATE)
    with RealFederation(tmp_path) as federation:
        federation.populate(sites)
        federation.enrol("unnamed")
        federation.start_all(*sites)

        def as_member(name, *words):
            return attempt("job", *words, "--as", tmp_path / name)

        def finished(file, *settings):
            done = as_member("lead", "submit", file, *(f"--set={it}" for it in settings))
            assert done.status == 0, done.err
            summary = federation.until(done.out.strip())
            assert summary.state == "finished", summary
            return summary.id

        training = 'sites=["a", "b", "c"]', "training.rounds=2", "assess=never"
        first = finished(job, *training, 'fetchers=["d"]')
        assert as_member("d", "fetch", first, "--out", tmp_path / "at-d").status == 0
        local = evaluate(tmp_path / "at-d", sites["d"]).metrics
        invented = first[:-1] + "01"[first.endswith("0")]
        unnamed, answers = CoordinatorClient(tmp_path / "unnamed"), set()
        for job_id in (first, invented):
            for ask in (lambda it: [*unnamed.fetch(it)], unnamed.status, unnamed.evidence):
                with pytest.raises(BlindsumError) as refusal:
                    ask(job_id)
                answers.add((refusal.type, str(refusal.value).replace(job_id, "ID")))
        assert len(answers) == 1
        assert first not in as_member("unnamed", "list").out

        second = finished(job, *training, f'task.start="{first}"')
        compared = json.loads(as_member("lead", "compare", first, second, "--json").out)
        assert compared["comparable"]
        assert compared["best"] in (first, second)

        third = finished(validation, f'task.model="{first}"')
        assert as_member("lead", "fetch", third, "--out", tmp_path / "out").status == 0
        found = figures_in((tmp_path / "out" / "evaluation.csv").read_text())
        assert found["external"]["count"]["value"] == pytest.approx(1000, abs=15)
        assert found["external"]["auc"]["value"] == pytest.approx(local["auc"], abs=0.05)
        assert found["held-out"]["count"]["value"] == pytest.approx(400, abs=100)
        federation.enrol("viewer", "viewer")
        lead, viewer = (CoordinatorClient(tmp_path / name) for name in ("lead", "viewer"))
        assert lead.status(third).headlines
        for summary in viewer.status(third), [*viewer.watch(third)][-1][1], *viewer.jobs():
            assert (summary.headlines, summary.figures) == ([], {})
        for site in "ad":
            (account,) = (it for it in federation.budget(site).accounts if it.job_id == third)
            assert account.training == pytest.approx(account.rdp_budget, rel=0.01)
            assert account.validation == pytest.approx(account.rdp_budget, rel=0.02)
