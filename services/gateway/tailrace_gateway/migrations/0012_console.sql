-- Lists are merged from shelves, one for each status and for children: see listing.py. Each set of
-- filters is one key, which fits only its own index. Given columns, or an index by time alone, a
-- plan from stale statistics could choose a wider index and then filter for a long way.
CREATE INDEX runs_listed ON runs (tenant, status, num_nonnulls(parent), accepted_at, id);
CREATE INDEX runs_of_agent
    ON runs ((ARRAY[tenant, agent]), status, num_nonnulls(parent), accepted_at, id);
CREATE INDEX runs_of_user
    ON runs ((ARRAY[tenant, user_id]), status, num_nonnulls(parent), accepted_at, id)
    WHERE user_id <> '';
CREATE INDEX runs_of_agent_and_user
    ON runs ((ARRAY[tenant, agent, user_id]), status, num_nonnulls(parent), accepted_at, id)
    WHERE user_id <> '';
-- The planner reads no statistics of a partial index, and these would quote an erased user.
ALTER INDEX runs_of_user ALTER 1 SET STATISTICS 0;
ALTER INDEX runs_of_agent_and_user ALTER 1 SET STATISTICS 0;

CREATE TABLE verdicts (
    -- Null for a task that was blocked at the door.
    run     text COLLATE "C" REFERENCES runs ON DELETE CASCADE,
    ordinal bigint,
    seq     bigint GENERATED ALWAYS AS IDENTITY,
    tenant  text COLLATE "C" NOT NULL,
    agent   text NOT NULL,
    action  text NOT NULL,
    -- JSON: see Ruling in tailrace_schemas/oversight.py.
    ruling  bytea NOT NULL,
    UNIQUE (run, ordinal)
);

CREATE INDEX verdicts_listed ON verdicts (tenant, action, seq);
CREATE INDEX verdicts_of_agent ON verdicts ((ARRAY[tenant, agent]), action, seq);
CREATE INDEX verdicts_without_run ON verdicts (tenant, seq) WHERE run IS NULL;

-- Links and sessions. Each holds a credential, under a key that only its browser has.
CREATE TABLE console_passes (
    id         text COLLATE "C" PRIMARY KEY,
    -- A digest of the credential, to bound how many it has.
    holder     text COLLATE "C" NOT NULL,
    sealed     bytea NOT NULL,
    expires_at timestamptz NOT NULL
);

CREATE INDEX console_passes_of_holder ON console_passes (holder, expires_at);
CREATE INDEX console_passes_expiry ON console_passes (expires_at);
