"""Stands in for a shop's order database and its payment provider, in one SQLite file."""

import sqlite3
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path

from pydantic import BaseModel

_DATABASE = Path(__file__).with_name("shop.db")
_SCHEMA = """
CREATE TABLE IF NOT EXISTS orders (id PRIMARY KEY, customer, item, total_usd, delivery);
CREATE TABLE IF NOT EXISTS refunds (number INTEGER PRIMARY KEY, key UNIQUE, order_id, amount_usd);
INSERT OR IGNORE INTO orders VALUES
    ('A-1001', 'ada', 'Glass teapot', '42.00', 'Delivered. The courier noted a crushed box.'),
    ('A-1002', 'ada', 'Espresso machine', '899.00', 'Delivered.'),
    ('A-1003', 'bob', 'Coffee grinder', '65.00', 'In transit.');
"""


class Order(BaseModel):
    id: str
    item: str
    total_usd: Decimal
    delivery: str


class Receipt(BaseModel):
    number: int
    order_id: str
    amount_usd: Decimal


class Declined(Exception):
    """The provider refused, and paid nothing."""


class Shop:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    def order(self, customer: str | None, order_id: str) -> Order | None:
        query = "SELECT * FROM orders WHERE id = ? AND customer = ?"
        row = self._database.execute(query, (order_id, customer)).fetchone()
        return Order(**row) if row else None

    def refund(self, order_id: str, *, token: str, key: str, deadline: datetime) -> Receipt:
        """Pay back an order. As a real provider must, it pays a key once, and never late."""
        if not token.startswith("test-"):
            raise Declined("The payment provider does not know this token.")
        with self._database:
            # The lock comes first, so that nobody can look between the check and the payment.
            self._database.execute("BEGIN IMMEDIATE")
            if datetime.now(UTC) < deadline:
                self._database.execute(
                    "INSERT OR IGNORE INTO refunds (key, order_id, amount_usd) "
                    "SELECT ?, id, total_usd FROM orders WHERE id = ?",
                    (key, order_id),
                )
        if receipt := self.receipt(key):
            return receipt
        raise Declined("The request came too late, or for no order.")

    def receipt(self, key: str) -> Receipt | None:
        with self._database:
            self._database.execute("BEGIN IMMEDIATE")  # Waits for a payment that is under way.
            row = self._database.execute("SELECT * FROM refunds WHERE key = ?", (key,)).fetchone()
        return Receipt(**row) if row else None


@asynccontextmanager
async def open_shop() -> AsyncIterator[Shop]:
    with closing(sqlite3.connect(_DATABASE)) as database:
        database.row_factory = sqlite3.Row
        database.executescript(_SCHEMA)
        yield Shop(database)
