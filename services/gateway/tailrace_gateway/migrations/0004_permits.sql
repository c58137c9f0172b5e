-- What the run's permits reach, as JSON: see Bounds in tailrace/bus/seals.py.
ALTER TABLE runs ADD COLUMN bounds text DEFAULT '[]';
