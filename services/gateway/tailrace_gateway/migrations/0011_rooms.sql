-- Whatever changes a room first locks its row, so entries are committed in the order of their seq.
CREATE TABLE rooms (
    id           text COLLATE "C" PRIMARY KEY,
    tenant       text COLLATE "C" NOT NULL,
    title        text,
    titled_by    text,
    agents       text[] NOT NULL,
    lead         text,
    max_handoffs int NOT NULL,
    -- The credential whose right to decide approvals the seats borrow: see schedule_rights.py.
    sponsor      bytea,
    origin       text COLLATE "C",
    -- In a fork: the model and instructions that replace an agent's own.
    recast       text NOT NULL DEFAULT '{}',
    last_seq     int NOT NULL DEFAULT 0,
    created_at   timestamptz NOT NULL DEFAULT now(),
    active_at    timestamptz NOT NULL DEFAULT now(),
    deleted      boolean NOT NULL DEFAULT false
);
CREATE INDEX rooms_listed ON rooms (tenant, id);
CREATE INDEX rooms_idle ON rooms (active_at);

CREATE TABLE room_seats (
    room    text COLLATE "C" REFERENCES rooms ON DELETE CASCADE,
    user_id text,
    seat    text NOT NULL,
    PRIMARY KEY (room, user_id)
);
CREATE INDEX room_seats_of_user ON room_seats (user_id, room);

CREATE TABLE room_entries (
    room     text COLLATE "C" REFERENCES rooms ON DELETE CASCADE,
    seq      int,
    kind     text NOT NULL,
    time     timestamptz NOT NULL DEFAULT now(),
    user_id  text,
    agent    text,
    text     text NOT NULL DEFAULT '',
    "to"     text[] NOT NULL DEFAULT '{}',
    mentions text[] NOT NULL DEFAULT '{}',
    run      text COLLATE "C",
    answers  int[] NOT NULL DEFAULT '{}',
    error    text,
    approval text,
    seat     text,
    -- A digest of the rights behind its text. Null if anyone else had a part in that text.
    rights   text,
    -- A digest by which a repeat is known.
    key      text COLLATE "C",
    PRIMARY KEY (room, seq)
);
CREATE UNIQUE INDEX room_entries_once ON room_entries (room, key) WHERE key IS NOT NULL;
CREATE INDEX room_entries_of_run ON room_entries (room, run) WHERE run IS NOT NULL;

-- An entry that addresses an agent, until a turn that has read it ends. With `run` it is a turn.
CREATE TABLE room_requests (
    room      text COLLATE "C" REFERENCES rooms ON DELETE CASCADE,
    agent     text,
    seq       int,
    user_id   text NOT NULL,
    -- JSON: see Mandate in rooms/record.py.
    mandate   bytea NOT NULL,
    steers    boolean NOT NULL,
    handoffs  int NOT NULL,
    run       text COLLATE "C" UNIQUE,
    -- Random, so that nobody can take the run's id with a task of their own.
    task_id   text,
    began_seq int,
    accepted  boolean NOT NULL DEFAULT false,
    PRIMARY KEY (room, agent, seq)
);
CREATE UNIQUE INDEX room_one_turn_each ON room_requests (room, agent) WHERE run IS NOT NULL;

-- From which entry on the room's runs may hold a person's words. It outlives the room's deletion.
CREATE TABLE room_voices (
    room    text COLLATE "C" REFERENCES rooms ON DELETE CASCADE,
    user_id text,
    since   int NOT NULL,
    -- No turn begins in the room meanwhile.
    erasing boolean NOT NULL DEFAULT false,
    PRIMARY KEY (room, user_id)
);
CREATE INDEX room_voices_of_user ON room_voices (user_id);

-- Digests of the writes that turns made. At seq 0, those of an origin that a fork must not repeat.
CREATE TABLE room_writes (
    room    text COLLATE "C" REFERENCES rooms ON DELETE CASCADE,
    seq     int,
    user_id text,
    call    text COLLATE "C",
    PRIMARY KEY (room, seq, user_id, call)
);

-- Or the planner's statistics would quote what an erasure has removed.
ALTER TABLE rooms ALTER title SET STATISTICS 0, ALTER titled_by SET STATISTICS 0;
ALTER TABLE room_seats ALTER user_id SET STATISTICS 0;
ALTER TABLE room_entries
    ALTER user_id SET STATISTICS 0, ALTER text SET STATISTICS 0, ALTER mentions SET STATISTICS 0;
ALTER TABLE room_requests ALTER user_id SET STATISTICS 0;
ALTER TABLE room_voices ALTER user_id SET STATISTICS 0;
ALTER TABLE room_writes ALTER user_id SET STATISTICS 0;

-- Of a turn, its children and its copies.
ALTER TABLE runs ADD COLUMN room text COLLATE "C";
CREATE INDEX runs_of_room ON runs (room, stage) WHERE room IS NOT NULL;

-- The leader listens on the connection that holds its lock, and so has no need to poll.
CREATE FUNCTION announce_room() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_notify('tailrace_rooms', NEW.tenant || ' ' || NEW.room);
    RETURN NULL;
END
$$;

CREATE TRIGGER announce_room AFTER INSERT OR UPDATE ON runs FOR EACH ROW
    WHEN (NEW.room IS NOT NULL AND NEW.stage IN ('asking', 'undelivered', 'done'))
    EXECUTE FUNCTION announce_room();
