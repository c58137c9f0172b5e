-- Records that seem to lie outside any run, until they have been judged and removed.
CREATE TABLE strays (
    partition int,
    position  bigint,
    PRIMARY KEY (partition, position)
);

-- Runs that were reaped or erased while their acceptance could still pass for a new one.
CREATE TABLE removed_runs (
    id            text COLLATE "C",
    accepted_at   timestamptz,
    last_position bigint NOT NULL,
    PRIMARY KEY (id, accepted_at)
);

CREATE INDEX removed_runs_oldest ON removed_runs (accepted_at);

CREATE FUNCTION note_removal() RETURNS trigger LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    INSERT INTO removed_runs VALUES (OLD.id, OLD.accepted_at, OLD.last_position)
    ON CONFLICT DO NOTHING;
    RETURN NULL;
END $$;

-- An acceptance passes for one day. The second allows for clocks that differ.
CREATE TRIGGER note_removal AFTER DELETE ON runs FOR EACH ROW
WHEN (OLD.last_position IS NOT NULL AND OLD.accepted_at > now() - interval '2 days')
EXECUTE FUNCTION note_removal();
