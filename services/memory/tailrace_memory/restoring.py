"""What a restore changes in memory's schema."""

import secrets

from tailrace.postgres import Connection


async def leave_old_indexes(db: Connection) -> str:
    """Take a new name on Qdrant and Redis, and return the old one.

    They may hold what came after the backup, under ids that will now be given to other texts.
    """
    old: str = await db.fetchval("SELECT id FROM deployment")
    await db.execute("UPDATE deployment SET id = $1", secrets.token_hex(6))
    return old
