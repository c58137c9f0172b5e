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
    last_position bigint
);

CREATE INDEX runs_newest ON runs (tenant, accepted_at, id);
CREATE INDEX runs_open ON runs (stage, tenant, pool, accepted_at) WHERE stage <> 'done';
CREATE INDEX runs_timers ON runs (due_at) WHERE stage = 'timer';
CREATE INDEX runs_deadlines ON runs (deadline)
    WHERE deadline IS NOT NULL AND stage IN ('ready', 'stopped', 'admitted', 'timer', 'parked');
CREATE INDEX runs_done ON runs (finished_at) WHERE stage = 'done';

-- When each rate-limited tenant's allowance will be whole again.
CREATE TABLE rates (
    tenant   text PRIMARY KEY,
    whole_at timestamptz NOT NULL
);
