-- One for each filter of the list of runs. The last columns let a second filter be judged in the
-- index, with no visit to the table.
CREATE INDEX runs_of_status ON runs (tenant, status, accepted_at, id, agent, user_id);
CREATE INDEX runs_of_agent ON runs (tenant, agent, accepted_at, id, status, user_id);
CREATE INDEX runs_of_user ON runs (tenant, user_id, accepted_at, id, status, agent)
    WHERE user_id <> '';

CREATE TABLE verdicts (
    run     text COLLATE "C" REFERENCES runs ON DELETE CASCADE,
    ordinal bigint,
    seq     bigint GENERATED ALWAYS AS IDENTITY,
    tenant  text COLLATE "C" NOT NULL,
    agent   text NOT NULL,
    action  text NOT NULL,
    -- JSON: see Ruling in tailrace_schemas/oversight.py.
    ruling  bytea NOT NULL,
    PRIMARY KEY (run, ordinal)
);

CREATE INDEX verdicts_newest ON verdicts (tenant, seq);
CREATE INDEX verdicts_of_action ON verdicts (tenant, action, seq);
CREATE INDEX verdicts_of_agent ON verdicts (tenant, agent, seq);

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
