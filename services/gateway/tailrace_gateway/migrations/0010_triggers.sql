-- Webhooks that start a run. A row is the sender's receipt, and says where replies go.

CREATE TABLE triggers (
    -- Made from the sender and the event, so a redelivery finds this row.
    run         text COLLATE "C" PRIMARY KEY,
    number      bigint GENERATED ALWAYS AS IDENTITY,
    tenant      text COLLATE "C" NOT NULL,
    sender      text COLLATE "C" NOT NULL,
    -- Empty for no user.
    user_id     text COLLATE "C" NOT NULL,
    -- JSON: see webhooks/triggers.py.
    origin      bytea NOT NULL,
    -- JSON, without secrets. Null once intake has taken it.
    task        bytea,
    received_at timestamptz NOT NULL DEFAULT now()
);
-- Or the planner's statistics would quote what an erasure has removed.
ALTER TABLE triggers
    ALTER user_id SET STATISTICS 0, ALTER origin SET STATISTICS 0, ALTER task SET STATISTICS 0;

CREATE INDEX triggers_waiting ON triggers (tenant, sender, number) WHERE task IS NOT NULL;
CREATE INDEX triggers_by_age ON triggers (received_at);

CREATE FUNCTION announce_trigger() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_notify('tailrace_triggers', NEW.tenant || ' ' || NEW.sender);
    RETURN NULL;
END
$$;

CREATE TRIGGER announce AFTER INSERT ON triggers FOR EACH ROW EXECUTE FUNCTION announce_trigger();
