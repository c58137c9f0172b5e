-- Amounts are nanodollars and days are UTC. A sum is numeric, so that no charge can overflow it.
-- Text sorts by bytes, which is the cheapest order for an index to keep.
-- Rows that are rewritten all the time leave half of each page free and index no changing column,
-- so Postgres reclaims their old versions in place, without a vacuum.

CREATE TABLE cursors (partition int PRIMARY KEY, position bigint NOT NULL) WITH (fillfactor = 50);

CREATE TABLE budgets (
    tenant text COLLATE "C",
    scope text COLLATE "C" CHECK (scope IN ('tenant', 'agent', 'user', 'run')),
    name text COLLATE "C",  -- Empty for the tenant itself, and for "each user".
    source text COLLATE "C" CHECK (source IN ('api', 'config')),
    ceiling bigint NOT NULL,
    per text CHECK (per IN ('day', 'month')),  -- Null for a run.
    alerts int[] NOT NULL,
    PRIMARY KEY (tenant, scope, name, source)
);

-- Open holds only: ending one deletes it. Truncating the table would lock out reservations.
CREATE TABLE holds (
    id text COLLATE "C" PRIMARY KEY,
    tenant text COLLATE "C" NOT NULL,
    user_id text COLLATE "C" NOT NULL,
    agent text COLLATE "C" NOT NULL,
    run text NOT NULL,
    writer text NOT NULL,
    after bigint NOT NULL,
    amount bigint NOT NULL,
    day date NOT NULL,
    held_at timestamptz NOT NULL,
    examined_at timestamptz NOT NULL,  -- Infinity once the journal is known to name the hold.
    shares text[]  -- Null unless the run is a child.
) WITH (vacuum_truncate = false);

-- What all the runs below a waiting parent have used. Each hold brings the ceiling with it.
CREATE TABLE shares (
    tenant text COLLATE "C",
    id text COLLATE "C",
    spent numeric NOT NULL DEFAULT 0,
    held numeric NOT NULL DEFAULT 0,
    parent text,
    made_at timestamptz NOT NULL,
    examined_at timestamptz NOT NULL,
    PRIMARY KEY (tenant, id)
) WITH (fillfactor = 50);

-- One row for each charge in the journal, with the place where it was read.
CREATE TABLE entries (
    hold text COLLATE "C" PRIMARY KEY,
    tenant text COLLATE "C" NOT NULL,
    user_id text COLLATE "C" NOT NULL,
    agent text COLLATE "C" NOT NULL,
    version text COLLATE "C" NOT NULL,
    run text NOT NULL,
    kind text COLLATE "C" NOT NULL,
    item text COLLATE "C" NOT NULL,
    estimated boolean NOT NULL,
    cost bigint NOT NULL,
    input_tokens bigint NOT NULL,
    output_tokens bigint NOT NULL,
    cache_read_tokens bigint NOT NULL,
    cache_write_tokens bigint NOT NULL,
    time timestamptz NOT NULL,
    position bigint NOT NULL,
    partition int NOT NULL,
    day date  -- When the money was held, which decides its period. `settle` fills it in.
);

-- The entries, summed. Reports read this.
CREATE TABLE daily (
    tenant text COLLATE "C",
    day date,
    user_id text COLLATE "C",
    agent text COLLATE "C",
    version text COLLATE "C",
    kind text COLLATE "C",
    item text COLLATE "C",
    calls bigint NOT NULL,
    cost numeric NOT NULL,
    estimated numeric NOT NULL,
    input_tokens numeric NOT NULL,
    output_tokens numeric NOT NULL,
    cache_read_tokens numeric NOT NULL,
    cache_write_tokens numeric NOT NULL,
    PRIMARY KEY (tenant, day, user_id, agent, version, kind, item)
) WITH (fillfactor = 70);

-- What each budget has used in a period. Whoever has no budget has no row, and costs no write;
-- a change of budget recounts its rows, so a missing row under a budget means zero.
CREATE TABLE balances (
    tenant text COLLATE "C",
    scope text COLLATE "C",
    name text COLLATE "C",
    starts date,
    spent numeric NOT NULL,
    held numeric NOT NULL,
    PRIMARY KEY (tenant, scope, name, starts)
) WITH (fillfactor = 50);

-- The outbox. Publishing empties `data`; the id stays, so that the alert is never raised again.
CREATE TABLE alerts (
    id uuid PRIMARY KEY,
    tenant text COLLATE "C" NOT NULL,
    raised_at timestamptz NOT NULL,
    percent int NOT NULL,
    data jsonb
);
CREATE INDEX unpublished_alerts ON alerts (tenant, raised_at, percent) WHERE data IS NOT NULL;
