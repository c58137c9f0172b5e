-- Requests that the gateway owes to other people's servers.

CREATE TABLE deliveries (
    tenant      text COLLATE "C" NOT NULL,
    id          text COLLATE "C" NOT NULL,
    number      bigint GENERATED ALWAYS AS IDENTITY,
    kind        text NOT NULL,
    -- Empty for no user.
    user_id     text COLLATE "C" NOT NULL,
    run         text COLLATE "C",
    -- A digest of the URL without its query. Each has its own share of connections.
    lane        text COLLATE "C" NOT NULL,
    -- A digest. Those that share one are sent one at a time, in order.
    series      text COLLATE "C",
    -- What a listing may show of the URL.
    destination text NOT NULL,
    -- MessagePack: see deliveries.py. Null once delivered, as it may hold a credential.
    request     bytea,
    status      text NOT NULL DEFAULT 'pending' CHECK (status IN ('pending', 'delivered', 'failed')),
    attempts    int NOT NULL DEFAULT 0,
    -- An attempt may have been posted, and the receiver would post a repeat too.
    in_doubt    boolean NOT NULL DEFAULT false,
    error       text,
    created_at  timestamptz NOT NULL DEFAULT now(),
    next_at     timestamptz,
    finished_at timestamptz,
    PRIMARY KEY (tenant, id),
    CHECK ((status = 'pending') = (next_at IS NOT NULL)),
    CHECK ((status = 'pending') = (finished_at IS NULL))
);
-- Or the planner's statistics would quote what an erasure has removed.
ALTER TABLE deliveries
    ALTER user_id SET STATISTICS 0, ALTER request SET STATISTICS 0,
    ALTER destination SET STATISTICS 0, ALTER error SET STATISTICS 0;

CREATE INDEX deliveries_due ON deliveries (tenant, lane, next_at, number) WHERE status = 'pending';
CREATE INDEX deliveries_in_series ON deliveries (tenant, lane, series, number)
    WHERE status = 'pending' AND series IS NOT NULL;
CREATE INDEX deliveries_listed ON deliveries (tenant, status, number);
CREATE INDEX deliveries_finished ON deliveries (finished_at) WHERE finished_at IS NOT NULL;

-- The leader listens on the connection that holds its lock, and so has no need to poll.
CREATE FUNCTION announce_delivery() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_notify('tailrace_deliveries', NEW.tenant || ' ' || NEW.lane);
    RETURN NULL;
END
$$;

CREATE TRIGGER announce AFTER INSERT OR UPDATE OF attempts ON deliveries
    FOR EACH ROW WHEN (NEW.attempts = 0) EXECUTE FUNCTION announce_delivery();
