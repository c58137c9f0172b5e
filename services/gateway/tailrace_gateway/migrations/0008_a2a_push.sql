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
    created_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (run, id)
);
-- Or the planner's statistics would quote what an erasure has removed.
ALTER TABLE a2a_push
    ALTER id SET STATISTICS 0, ALTER user_id SET STATISTICS 0,
    ALTER url SET STATISTICS 0, ALTER headers SET STATISTICS 0;

-- The leader listens on the connection that holds its lock, and so has no need to poll.
CREATE FUNCTION announce_push() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_notify('tailrace_a2a_push', NEW.tenant || ' ' || NEW.run);
    RETURN NULL;
END
$$;

CREATE TRIGGER announce AFTER INSERT OR UPDATE ON a2a_push
    FOR EACH ROW EXECUTE FUNCTION announce_push();

-- A row of a2a_push that is not yet committed is not seen here. The look that it brings finds an
-- end in the journal, but a child's question only in this index, so that is always announced.
CREATE FUNCTION announce_halt() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE
    task text := coalesce(NEW.root, NEW.id);
BEGIN
    IF NEW.stage = 'asking' OR EXISTS (SELECT FROM a2a_push WHERE run = task) THEN
        PERFORM pg_notify('tailrace_a2a_push', NEW.tenant || ' ' || task);
    END IF;
    RETURN NULL;
END
$$;

CREATE TRIGGER announce_halt AFTER INSERT OR UPDATE ON runs FOR EACH ROW
    WHEN (NEW.stage = 'asking' OR NEW.root IS NULL AND NEW.stage IN ('children', 'undelivered', 'done'))
    EXECUTE FUNCTION announce_halt();
-- Another run of the tree may now be the first that asks.
CREATE TRIGGER announce_answer AFTER UPDATE ON runs FOR EACH ROW
    WHEN (OLD.stage = 'asking' AND NEW.root IS NOT NULL) EXECUTE FUNCTION announce_halt();
