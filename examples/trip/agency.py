"""Stands in for an airline, a hotel and a payment provider, in one SQLite file."""

import sqlite3
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from datetime import UTC, datetime
from pathlib import Path

from pydantic import BaseModel

_DATABASE = Path(".tailrace/agency.db")
_SCHEMA = """
CREATE TABLE IF NOT EXISTS reservations (key PRIMARY KEY, what, price_usd, status);
CREATE TABLE IF NOT EXISTS payments (number INTEGER PRIMARY KEY, key UNIQUE, amount_usd);
"""
_PRICES = {"flight": 240, "hotel": 360}


class Reservation(BaseModel):
    reference: str
    what: str
    price_usd: int


class Payment(BaseModel):
    number: int
    amount_usd: int


class Refused(Exception):
    """Nothing was reserved or paid."""


class Agency:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    def reserve(self, kind: str, city: str, *, key: str) -> Reservation:
        """The same key gives the same reservation."""
        made = Reservation(reference=key, what=f"{kind}, {city}", price_usd=_PRICES[kind])
        with self._database:
            self._database.execute(
                "INSERT OR IGNORE INTO reservations VALUES (?, ?, ?, 'held')",
                (key, made.what, made.price_usd),
            )
        return made

    def cancel(self, reference: str) -> None:
        with self._database:
            self._database.execute(
                "UPDATE reservations SET status = 'cancelled' WHERE key = ?", (reference,)
            )

    def charge(self, amount_usd: int, *, key: str, deadline: datetime) -> Payment:
        """As a real provider must, it charges a key once, and never late."""
        with self._database:
            # The lock comes first, so that nobody can look between the check and the payment.
            self._database.execute("BEGIN IMMEDIATE")
            if datetime.now(UTC) < deadline:
                self._database.execute(
                    "INSERT OR IGNORE INTO payments (key, amount_usd) VALUES (?, ?)",
                    (key, amount_usd),
                )
        if payment := self.payment(key):
            return payment
        raise Refused("The request came too late.")

    def payment(self, key: str) -> Payment | None:
        with self._database:
            self._database.execute("BEGIN IMMEDIATE")  # Waits for a payment that is under way.
            row = self._database.execute("SELECT * FROM payments WHERE key = ?", (key,)).fetchone()
        return Payment(**row) if row else None


@asynccontextmanager
async def open_agency() -> AsyncIterator[Agency]:
    _DATABASE.parent.mkdir(mode=0o700, exist_ok=True)
    with closing(sqlite3.connect(_DATABASE)) as database:
        database.row_factory = sqlite3.Row
        database.executescript(_SCHEMA)
        yield Agency(database)
