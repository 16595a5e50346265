import itertools
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import psycopg
import pytest

from blindsum.simulation.federation import free_port


def server():
    """Starts Debian's PostgreSQL, and gives a function that makes an empty database in it."""
    found = [shutil.which("initdb"), *Path("/usr/lib/postgresql").glob("*/bin/initdb")]
    if not (initdb := next(filter(None, found), None)):
        pytest.skip("needs PostgreSQL's server")
    user = "postgres" if os.geteuid() == 0 else None  # It refuses to run as root.
    port, numbers = free_port(), itertools.count()
    with tempfile.TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, user)

        def control(*words):
            command = [Path(initdb).with_name("pg_ctl"), "-D", f"{folder}/data", "-s", *words]
            subprocess.run(command, check=True, user=user, cwd=folder)

        def make():
            name, server = f"d{next(numbers)}", f"postgresql://test@127.0.0.1:{port}"
            with psycopg.connect(f"{server}/postgres", autocommit=True) as connection:
                connection.execute(f"CREATE DATABASE {name}")
            return f"{server}/{name}"

        control("init", "-o", "-U test -A trust -E UTF8 --no-sync")
        listening = f"-p {port} -k {folder} -h 127.0.0.1"
        control("start", "-l", f"{folder}/log", "-o", listening)
        make.restart = lambda: control("restart", "-l", f"{folder}/log", "-m", "immediate")
        make.stop = lambda: control("stop", "-m", "immediate")
        make.start = lambda: control("start", "-l", f"{folder}/log", "-o", listening)
        try:
            yield make
        finally:
            control("stop", "-m", "immediate")
