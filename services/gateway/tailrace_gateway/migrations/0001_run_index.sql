-- The run index is derived from the journal: it can always be rebuilt by following it again.

CREATE TABLE cursors (
    partition int PRIMARY KEY,
    position  bigint NOT NULL
);

-- Columns are nullable because one statement inserts new runs and updates part of old ones.
CREATE TABLE runs (
    id            text COLLATE "C" PRIMARY KEY,
    tenant        text COLLATE "C" NOT NULL,
    pool          text COLLATE "C",
    agent         text,
    agent_version text,
    user_id       text,
    task_id       text,
    accepted_at   timestamptz,
    deadline      timestamptz,
    status        text,
    -- What the gateway owes the run: see Stage in index.py.
    stage         text COLLATE "C",
    wake_ordinal  int,
    due_at        timestamptz,
    step_seconds  float8,
    finished_at   timestamptz,
    cost          bigint,
    error_code    text,
    last_position bigint,
    parent        text COLLATE "C",
    -- Null for a child, which takes no turn of its own.
    session       text,
    joined_at     timestamptz,
    -- It may end out of turn, and the session has yet to hear how.
    untold        boolean
);

CREATE INDEX runs_open ON runs (stage, tenant, pool, (parent IS NULL), accepted_at)
    WHERE stage <> 'done';
CREATE INDEX runs_timers ON runs (due_at) WHERE stage = 'timer';
CREATE INDEX runs_deadlines ON runs (deadline)
    WHERE deadline IS NOT NULL AND stage NOT IN ('undelivered', 'done');
CREATE INDEX runs_done ON runs (finished_at) WHERE stage = 'done';
CREATE INDEX runs_children ON runs (parent) WHERE parent IS NOT NULL;

-- However long a session is, giving it a turn reads a few rows. Other runs are in none of these.
CREATE INDEX sessions_newest ON runs (tenant, accepted_at, id) WHERE session IS NOT NULL;
CREATE INDEX session_runs ON runs (tenant, user_id, session, accepted_at, id)
    WHERE session IS NOT NULL;
CREATE INDEX session_open ON runs (tenant, user_id, session, stage, accepted_at, id)
    WHERE session IS NOT NULL AND stage <> 'done';
CREATE INDEX session_turns ON runs (tenant, user_id, session, joined_at)
    WHERE session IS NOT NULL AND joined_at IS NOT NULL;
CREATE INDEX session_untold ON runs (tenant, user_id, session) WHERE session IS NOT NULL AND untold;

-- When each rate-limited tenant's allowance will be whole again.
CREATE TABLE rates (
    tenant   text PRIMARY KEY,
    whole_at timestamptz NOT NULL
);
