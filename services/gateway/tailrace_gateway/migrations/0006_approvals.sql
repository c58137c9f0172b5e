-- The top of a child's tree.
ALTER TABLE runs ADD COLUMN root text COLLATE "C";

-- A run has at most one pending approval, which is its last event. No text of it is kept here.
CREATE INDEX runs_asking ON runs (tenant, accepted_at, id) WHERE stage = 'asking';
CREATE INDEX runs_notices ON runs (due_at) WHERE stage = 'asking';
CREATE INDEX runs_parked_below ON runs (root)
    WHERE root IS NOT NULL AND stage IN ('parked', 'asking');
