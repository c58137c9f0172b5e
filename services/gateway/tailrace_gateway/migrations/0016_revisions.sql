-- Digests of the other people who have said something in the run: see voices.py.
ALTER TABLE runs ADD COLUMN voices text[];
ALTER TABLE runs ALTER voices SET STATISTICS 0;
CREATE INDEX runs_voiced ON runs USING gin (voices) WHERE voices IS NOT NULL;

-- The run whose past this one copies.
ALTER TABLE runs ADD COLUMN origin text COLLATE "C";
CREATE INDEX runs_copies ON runs (origin) WHERE origin IS NOT NULL;

-- While an erasure lasts: the runs of other users that may hold its user's words.
CREATE TABLE erasure_runs (
    run     text COLLATE "C",
    erasure text COLLATE "C",
    PRIMARY KEY (run, erasure)
);

-- And digests of those words, by which their copies are found once the originals have gone.
CREATE TABLE erasure_marks (
    erasure text COLLATE "C",
    mark    bigint,
    PRIMARY KEY (erasure, mark)
);
ALTER TABLE erasure_marks ALTER mark SET STATISTICS 0;
