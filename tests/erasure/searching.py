"""Looking for a marker as an outsider would: with plain clients, and in the servers' files."""

import asyncpg
import nats
from nats.js.errors import NotFoundError

MARK = "zqmarker"
ADA = f"staff/{MARK}/ada"

_TABLES = """
SELECT schemaname || '.' || tablename AS name FROM pg_tables
WHERE schemaname NOT IN ('pg_catalog', 'information_schema')
"""
_SAMPLED_COLUMNS = f"""
SELECT name, attname FROM ({_TABLES}) AS ours JOIN pg_attribute ON attrelid = name::regclass
WHERE attnum > 0 AND NOT attisdropped AND attstattarget IS DISTINCT FROM 0
"""


async def streams(server):
    client = await nats.connect(server.url)
    found = {info.config.name for info in await client.jetstream().streams_info()}
    await client.close()
    return found


async def in_nats(server, mark=MARK):
    """The streams that have a message with the marker."""
    client, found = await nats.connect(server.url), set()
    js = client.jetstream()
    for info in await js.streams_info():
        stream, sequence = info.config.name, 0
        while sequence < info.state.last_seq:
            try:
                message = await js.get_msg(stream, seq=sequence + 1, subject=">", next=True)
            except NotFoundError:
                break
            sequence = message.seq
            if mark.encode() in f"{message.subject} {message.headers}".encode() + (
                message.data or b""
            ):
                found.add(stream)
    await client.close()
    return found


async def in_postgres(url, mark=MARK):
    """The tables that have a row with the marker."""
    db = await asyncpg.connect(url)
    found = {table for (table,) in await db.fetch(_TABLES) if await _holds(db, table, "t", mark)}
    await db.close()
    return found


async def quotable_columns(url, mark=MARK):
    """The columns that have the marker, and of which the planner keeps statistics."""
    db = await asyncpg.connect(url)
    found = {
        f"{table}.{column}"
        for table, column in await db.fetch(_SAMPLED_COLUMNS)
        if await _holds(db, table, f't."{column}"', mark)
    }
    await db.close()
    return found


async def _holds(db, table, value, mark):
    holds = f"strpos({value}::text, $1) > 0 OR strpos({value}::text, $2) > 0"
    return await db.fetchval(f"SELECT true FROM {table} t WHERE {holds}", mark, mark.encode().hex())


async def tables(url):
    return await _names(url, _TABLES)


async def analyzed_since(url, time):
    query = "SELECT schemaname || '.' || relname FROM pg_stat_user_tables WHERE last_analyze > $1"
    return await _names(url, query, time)


async def _names(url, query, *arguments):
    db = await asyncpg.connect(url)
    rows = await db.fetch(query, *arguments)
    await db.close()
    return {row[0] for row in rows}


async def in_statistics(url, mark=MARK):
    """The tables of which the planner's statistics quote the marker."""
    return await _names(
        url,
        "SELECT schemaname || '.' || tablename FROM pg_stats s"
        " WHERE strpos(s::text, $1) > 0 OR strpos(s::text, $2) > 0",
        *(mark, mark.encode().hex()),
    )


async def analyze(url):
    """As autovacuum does, sooner or later."""
    db = await asyncpg.connect(url)
    await db.execute("ANALYZE")
    await db.close()


def in_files(server, mark=MARK):
    """The streams whose files hold the marker."""
    return {
        stream.name
        for stream in server.folder.glob("**/jetstream/*/streams/*")
        if any(mark.encode() in _bytes_of(file) for file in stream.rglob("*"))
    }


def _bytes_of(file):
    try:
        return file.read_bytes()
    except (FileNotFoundError, IsADirectoryError):
        return b""


def journals(streams):
    return {name for name in streams if name.startswith("JOURNAL_") or name == "OBJ_PAYLOADS"}


def overwritten(streams):
    """Those from which nothing of a live user's is dropped except by an erasure."""
    return journals(streams) | (streams & {"KV_KEYS"})
