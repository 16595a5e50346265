"""Every job on a dataset holds out the same units, and no unit's place depends on another."""

import numpy as np
import pytest
import safetensors.numpy

import blindsum
from blindsum_client.executors import holdout
from blindsum_common.algorithms.training.queries import FINAL_EVALUATION, STATISTICS
from support.rig import PERSON, PLAIN, RECORD, TABLE_TASK, line
from support.studies import table_study

KEY = bytes(16)


def table(rows):
    return "who,x,z,y\n" + "".join(rows)


def held_out(site):
    """The values of x in the validation part."""
    rows = site.executor.table
    return {*rows.read(rows.units(site.queries[FINAL_EVALUATION]).examples).values[:, 0].tolist()}


def test_a_row_is_held_out_whatever_the_job_the_order_and_the_other_rows(rig):
    rows = [f"p{n},{n},{n % 7},{n % 2 if n % 5 else 2}\n" for n in range(600)]
    first = held_out(rig.table(table(rows), RECORD, validation=0.2))
    assert len(first) == pytest.approx(480 * 0.2, abs=30)

    columns = TABLE_TASK["columns"] | {"z": {"min": 0, "max": 9}}
    other = TABLE_TASK | {"classes": [0, 1, 2], "columns": columns}
    changed = table(["new,1000,0,1\n", *rows[::-1]])
    second = held_out(rig.table(changed, PLAIN, other, validation=0.2))
    assert {x for x in second if x % 5 and x < 1000} == first
    assert first < held_out(rig.table(table(rows), RECORD, validation=0.3))


def test_a_person_is_held_out_whole_by_their_id_alone(rig):
    rows = [f"p{n % 200},{n},0,{n % 2}\n" for n in range(600)]
    first = held_out(rig.table(table(rows), PERSON, validation=0.2))
    people = {x % 200 for x in first}
    assert len(first) == 3 * len(people) == pytest.approx(120, abs=50)
    later = held_out(rig.table(table(rows[:399:-1]), PERSON, validation=0.2))
    assert {x % 200 for x in later} == people


def test_statistics_leave_out_the_held_out_people_even_on_rows_without_a_target(rig):
    rows = [f"p{n % 200},{n},0,{n % 2 if n >= 200 else ''}\n" for n in range(600)]
    site = rig.table(table(rows), PERSON, validation=0.2)
    counted = site.executor.table.units(site.queries[STATISTICS]).examples
    assert {*(counted % 200).tolist()} == {*range(200)} - {x % 200 for x in held_out(site)}
    assert counted.min() >= 200  # Rows without a target would dilute their person's mean.


@pytest.mark.parametrize("kind", ["uuid.UUID(int=n)", "decimal.Decimal(n)", "frozenset([n])"])
def test_persons_of_any_type_get_a_coin_each(rig, kind):
    body = f"""
        def persons(self, dataset, column):
            import decimal, uuid
            return [{kind} for n in range(len(dataset))]
    """
    assert 200 < rig.site(line(300), body, PERSON, validation=0.2).prepared.units < 280


def test_equal_records_are_parted_too_and_one_more_changes_one_coin():
    hashes = np.arange(3000, dtype=np.uint64) % 3
    coins = holdout.coins_by_content(KEY, hashes)
    assert [(coins[hashes == it] < 0.2).mean() for it in range(3)] == pytest.approx(
        [0.2] * 3, abs=0.04
    )
    more = holdout.coins_by_content(KEY, np.insert(hashes, 5, 1))
    assert len(np.setdiff1d(more, coins)) == 1
    assert not np.intersect1d(coins, holdout.coins_by_content(b"another key", hashes)).size


def test_a_python_tasks_tensors_are_held_out_by_their_content(rig):
    body = """
        def data(self, path):
            return torch.utils.data.TensorDataset(*map(torch.stack, zip(*torch.load(path))))
    """

    def targets(rows, more=""):
        parts = rig.site(rows, body + more, RECORD, validation=0.2).executor.opened.parts
        return {rows[at][1].item() for at in parts.validation.examples}

    rows = line(300)
    assert 30 < len(targets(rows)) < 90
    assert targets(rows) == targets(rows[::-1], "    # Other code.")


@pytest.mark.slow
def test_two_simulations_without_privacy_and_with_one_seed_give_one_model(tmp_path):
    study, found = table_study(tmp_path), []
    for out in tmp_path / "one", tmp_path / "two":
        summary = blindsum.simulate(*study, out, overrides={"privacy.unit": "none"}, quiet=True)
        tensors = safetensors.numpy.load_file(out / "model/model.safetensors")
        found.append((summary.metrics, [it.tolist() for it in tensors.values()]))
    assert found[0] == found[1]
