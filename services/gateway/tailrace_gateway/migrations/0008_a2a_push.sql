-- Where A2A clients want to hear of a run. A row goes once its run's end is queued for delivery.

CREATE TABLE a2a_push (
    run        text COLLATE "C" NOT NULL,
    id         text COLLATE "C" NOT NULL,
    tenant     text COLLATE "C" NOT NULL,
    -- The run's. Empty for no user.
    user_id    text COLLATE "C" NOT NULL,
    -- MessagePack: the credential that asked, which must still be good. It names no person.
    maker      bytea NOT NULL,
    url        text NOT NULL,
    -- MessagePack. They may hold a credential.
    headers    bytea NOT NULL,
    -- What the index said of the run when it was last looked at: see a2a_push.py.
    seen       text NOT NULL DEFAULT '',
    created_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (run, id)
);
-- Or the planner's statistics would quote what an erasure has removed.
ALTER TABLE a2a_push
    ALTER id SET STATISTICS 0, ALTER user_id SET STATISTICS 0,
    ALTER url SET STATISTICS 0, ALTER headers SET STATISTICS 0;
