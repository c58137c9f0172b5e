-- Unlike the run index, none of this can be rebuilt from the journal.

CREATE TABLE keys (
    id         text COLLATE "C" PRIMARY KEY,
    tenant     text COLLATE "C" NOT NULL,
    -- SHA-256. A token is 256 random bits, so a slow hash would add nothing.
    digest     bytea NOT NULL UNIQUE,
    name       text NOT NULL,
    roles      text[] NOT NULL,
    scopes     text[] NOT NULL,
    -- Its maker's scopes.
    ceiling    text[] NOT NULL,
    user_id    text,
    created_at timestamptz NOT NULL DEFAULT now(),
    created_by text NOT NULL,
    expires_at timestamptz,
    revoked_at timestamptz,
    -- Rises with each change, so that a gateway reads only what is new to it.
    revision   bigint NOT NULL UNIQUE
);

CREATE INDEX keys_newest ON keys (tenant, created_at, id);

-- Written before the act. Ids sort by time.
CREATE TABLE audit (
    id        text COLLATE "C" PRIMARY KEY,
    time      timestamptz NOT NULL,
    tenant    text COLLATE "C",
    principal text COLLATE "C" NOT NULL,
    person    text,
    act       text NOT NULL,
    details   text NOT NULL,
    times     bigint NOT NULL
);

CREATE INDEX audit_of_tenant ON audit (tenant, id);

-- Written after it, with whatever the act added to its details.
CREATE TABLE audit_outcomes (
    id      text COLLATE "C" PRIMARY KEY,
    outcome text NOT NULL,
    details text NOT NULL
);

CREATE FUNCTION refuse_change() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    RAISE EXCEPTION 'The audit log is append-only.';
END
$$;

CREATE TRIGGER append_only BEFORE UPDATE OR DELETE OR TRUNCATE ON audit
    EXECUTE FUNCTION refuse_change();
CREATE TRIGGER append_only BEFORE UPDATE OR DELETE OR TRUNCATE ON audit_outcomes
    EXECUTE FUNCTION refuse_change();
