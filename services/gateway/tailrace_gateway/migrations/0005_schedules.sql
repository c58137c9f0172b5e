-- Unlike the run index, none of this can be rebuilt from the journal.

CREATE TABLE schedules (
    -- Random, and kept when the schedule is replaced. Its runs' ids are made from it.
    id          text COLLATE "C" PRIMARY KEY,
    tenant      text COLLATE "C" NOT NULL,
    -- Empty for no user.
    user_id     text COLLATE "C" NOT NULL,
    name        text COLLATE "C" NOT NULL,
    agent       text NOT NULL,
    -- JSON, after redaction.
    task        bytea NOT NULL,
    redacted    text[] NOT NULL,
    cron        text,
    at          timestamptz,
    timezone    text NOT NULL,
    overlap     text NOT NULL,
    missed      text NOT NULL,
    grace       float8 NOT NULL,
    -- JSON: see schedule_rights.py.
    maker       bytea NOT NULL,
    created_at  timestamptz NOT NULL DEFAULT now(),
    -- Rises when a person changes it, so that the leader overwrites no such change.
    revision    bigint NOT NULL DEFAULT 0,
    paused      boolean NOT NULL DEFAULT false,
    stopped     boolean NOT NULL DEFAULT false,
    reason      text NOT NULL DEFAULT '',
    -- The first time that has not been dealt with. Null once there is none.
    next_at     timestamptz,
    finished_at timestamptz,
    last_run    text COLLATE "C",
    UNIQUE (tenant, user_id, name),
    CHECK ((cron IS NULL) <> (at IS NULL)),
    CHECK ((next_at IS NULL) <> (finished_at IS NULL))
);
-- Or the planner's statistics would quote what an erasure has removed.
ALTER TABLE schedules
    ALTER user_id SET STATISTICS 0, ALTER name SET STATISTICS 0, ALTER task SET STATISTICS 0;

CREATE INDEX schedules_in_order ON schedules (tenant, name, id);
CREATE INDEX schedules_open ON schedules (tenant, user_id) WHERE finished_at IS NULL;
CREATE INDEX schedules_finished ON schedules (finished_at) WHERE finished_at IS NOT NULL;

CREATE TABLE firings (
    schedule text COLLATE "C" REFERENCES schedules ON DELETE CASCADE,
    time     timestamptz,
    outcome  text NOT NULL,
    reason   text NOT NULL,
    code     text,
    run      text COLLATE "C",
    PRIMARY KEY (schedule, time)
);
ALTER TABLE firings ALTER reason SET STATISTICS 0;

-- The leader listens on the connection that holds its lock. So it hears of every change in its
-- term, and has no need to poll.
CREATE FUNCTION announce_schedule() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE
    changed schedules := coalesce(NEW, OLD);
BEGIN
    PERFORM pg_notify('tailrace_schedules', changed.tenant || ' ' || changed.id);
    RETURN NULL;
END
$$;

CREATE TRIGGER announce AFTER INSERT OR DELETE OR UPDATE OF revision, paused ON schedules
    FOR EACH ROW EXECUTE FUNCTION announce_schedule();
