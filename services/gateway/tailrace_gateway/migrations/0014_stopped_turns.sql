-- A turn that was stopped before intake took it has no run to cancel.
ALTER TABLE room_requests ADD COLUMN stopped boolean DEFAULT false;
