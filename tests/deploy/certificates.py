"""A private authority, and a Postgres that takes nothing but TLS."""

import shutil

import trustme

from tailrace_cli.dev.ports import LOOPBACK, free_port
from tailrace_cli.dev.postgres_server import PostgresServer


def issue(folder):
    """The PEM files of a new authority, and of a certificate for loopback, server or client."""
    folder.mkdir(parents=True, exist_ok=True)
    authority = trustme.CA()
    leaf = authority.issue_cert(LOOPBACK)
    pems = {"ca": authority.cert_pem, "cert": leaf.cert_chain_pems[0], "key": leaf.private_key_pem}
    for name, pem in pems.items():
        (folder / f"{name}.pem").write_bytes(pem.bytes())
    return {name: str(folder / f"{name}.pem") for name in pems}


def postgres_with_tls(folder, files):
    server = PostgresServer(folder, port=free_port(), password="owner", durable=False)
    with server:
        pass  # That makes its data folder.
    data = folder / "data"
    for name, part in ("server.crt", "cert"), ("server.key", "key"):
        shutil.copy(files[part], data / name)
        (data / name).chmod(0o600)
    (data / "postgresql.auto.conf").write_text("ssl = on\n")
    (data / "pg_hba.conf").write_text("hostssl all all all scram-sha-256\n")
    return server
