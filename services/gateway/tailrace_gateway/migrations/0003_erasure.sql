CREATE TABLE erasures (
    id          text COLLATE "C" PRIMARY KEY,
    tenant      text COLLATE "C" NOT NULL,
    -- Empty for the whole tenant, and null once it has finished.
    user_id     text,
    began_at    timestamptz NOT NULL DEFAULT now(),
    finished_at timestamptz,
    -- How many requests it answers.
    asked       int NOT NULL DEFAULT 1,
    removed     jsonb NOT NULL DEFAULT '{}',
    trouble     text
);
ALTER TABLE erasures ALTER user_id SET STATISTICS 0;

CREATE UNIQUE INDEX erasures_open ON erasures (tenant, user_id) WHERE finished_at IS NULL;

-- The journals that hold only a tombstone, so that it can be removed in its turn.
CREATE TABLE tombstones (
    run     text COLLATE "C" PRIMARY KEY,
    tenant  text COLLATE "C" NOT NULL,
    laid_at timestamptz NOT NULL DEFAULT now()
);

CREATE INDEX tombstones_oldest ON tombstones (laid_at);

-- The audit log's one change: an erasure takes a person out of it. Who acted, how and when stay.
DROP TRIGGER append_only ON audit;
DROP TRIGGER append_only ON audit_outcomes;

CREATE TRIGGER append_only
    BEFORE UPDATE OF id, time, tenant, principal, act, times OR DELETE OR TRUNCATE ON audit
    EXECUTE FUNCTION refuse_change();
CREATE TRIGGER append_only BEFORE UPDATE OF id, outcome OR DELETE OR TRUNCATE ON audit_outcomes
    EXECUTE FUNCTION refuse_change();

CREATE TRIGGER only_erasure BEFORE UPDATE ON audit
    WHEN (current_setting('tailrace.erasing', true) IS DISTINCT FROM 'on')
    EXECUTE FUNCTION refuse_change();
CREATE TRIGGER only_erasure BEFORE UPDATE ON audit_outcomes
    WHEN (current_setting('tailrace.erasing', true) IS DISTINCT FROM 'on')
    EXECUTE FUNCTION refuse_change();
