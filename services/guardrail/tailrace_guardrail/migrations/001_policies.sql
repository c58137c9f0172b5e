-- The tenant is '' for the operator's policy over every tenant.
CREATE TABLE policy_versions (
    tenant     text NOT NULL,
    owner      text NOT NULL CHECK (owner IN ('operator', 'tenant')),
    version    integer NOT NULL CHECK (version > 0),
    document   text NOT NULL,  -- JSON. Not jsonb, which cannot hold every string.
    author     text NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (tenant, owner, version)
);

-- The version in force, so that a replica's look for changes does not grow with the history.
CREATE TABLE policies (
    tenant  text NOT NULL,
    owner   text NOT NULL,
    version integer NOT NULL,
    PRIMARY KEY (tenant, owner),
    FOREIGN KEY (tenant, owner, version) REFERENCES policy_versions
);
