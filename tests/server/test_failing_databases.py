"""Databases that are lost, damaged, old, read-only, or not the user's own."""

import psycopg
import pytest
import sqlalchemy as sa

from blindsum.simulation.federation import enrol
from blindsum_client.privacy.ledger import Dataset, Ledger
from blindsum_common.errors import InputError, StorageError
from blindsum_server.folder import ServerFolder
from blindsum_server.membership.registry import Registry
from blindsum_server.storage.store import open_store

pytestmark = pytest.mark.xdist_group("failing databases")


def new_server(path, database=None):
    (server := ServerFolder(path / "coordinator")).create(["127.0.0.1"], 8443, None, database)
    return server


def with_a_site(server):
    site = enrol(
        Registry(server, engine := open_store(server)), server.path.parent / "a", "a", "site"
    )
    engine.dispose()
    return site


def test_enrolling_needs_no_returning_clause(tmp_path):
    statements, engine = [], open_store(server := new_server(tmp_path))
    sa.event.listen(engine, "before_cursor_execute", lambda *given: statements.append(given[2]))
    enrol(Registry(server, engine), tmp_path / "a", "a", "site")
    assert any("SET used_by" in statement for statement in statements)
    assert not any("RETURNING" in statement for statement in statements)


@pytest.mark.parametrize("emptied", [False, True])
def test_a_lost_database_is_not_replaced_by_an_empty_one(tmp_path, emptied):
    with_a_site(server := new_server(tmp_path))
    whole = server.database.read_bytes()
    server.database.write_bytes(b"") if emptied else server.database.unlink()
    for _ in range(2):
        with pytest.raises(InputError, match=r"coordinator\.db is missing or empty.*restore"):
            open_store(server)
    server.database.write_bytes(whole)
    assert [site.name for site in Registry(server, open_store(server)).sites()] == ["a"]


def test_an_earlier_releases_jobs_show_that_it_had_a_database(tmp_path):
    server = new_server(tmp_path)
    (server.jobs / "old").mkdir(parents=True)
    (server.jobs / "old" / "round-3.safetensors").touch()
    with pytest.raises(InputError, match="missing or empty"):
        open_store(server)


@pytest.mark.parametrize("length", [10, 5000])
def test_a_truncated_ledger_is_called_damaged_and_its_remedy_keeps_the_budget(tmp_path, length):
    site = with_a_site(new_server(tmp_path))
    (ledger := Ledger(site.ledger)).add(Dataset("clinic", None, None, None, 7, 1e-4))
    ledger.close()
    site.ledger.write_bytes(site.ledger.read_bytes()[:length])
    with pytest.raises(StorageError, match=r"is damaged.*client reconcile") as raised:
        Ledger(site.ledger)
    assert "full" not in str(raised.value)
    for path in site.path.glob("ledger.db*"):
        path.unlink()
    budget = Ledger(site.ledger).budget("clinic")
    assert (budget.dataset.epsilon, budget.on_hold) == (7, True)


def run(url, statement):
    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute(statement)


@pytest.mark.slow
def test_an_emptied_postgresql_database_is_refused(tmp_path, new_database):
    with_a_site(server := new_server(tmp_path, url := new_database()))
    run(url, "DROP SCHEMA public CASCADE; CREATE SCHEMA public")
    with pytest.raises(InputError, match=r"server\.toml names is empty"):
        open_store(server, lead=True)


@pytest.mark.slow
def test_a_read_only_database_is_never_led(tmp_path, new_database):
    with_a_site(server := new_server(tmp_path, url := new_database()))
    run(url, f"ALTER DATABASE {url.rpartition('/')[2]} SET default_transaction_read_only = on")
    with pytest.raises(StorageError, match=r"read-only.*primary"):
        open_store(server, lead=True)
    with pytest.raises(StorageError, match=r"read-only.*primary"):
        Registry(server, open_store(server)).revoke("a")


@pytest.mark.slow
def test_a_user_who_may_not_create_tables_is_told_how_to_get_the_right(tmp_path, new_database):
    run(url := new_database(), "CREATE USER guest")
    server = new_server(tmp_path, url.replace("test@", "guest@"))
    with pytest.raises(StorageError, match=r"permission denied.*OWNER TO"):
        open_store(server)
    run(url, f"ALTER DATABASE {url.rpartition('/')[2]} OWNER TO guest")
    assert with_a_site(server).membership.name == "a"
