-- Times are nanoseconds since 1970. `what` is the event's JSON without the fields that have a column.
CREATE TABLE events (
    id INTEGER PRIMARY KEY,
    time INTEGER NOT NULL,
    job TEXT NOT NULL,
    run TEXT NOT NULL,
    class TEXT NOT NULL,
    slot INTEGER,
    trigger TEXT NOT NULL,
    host TEXT NOT NULL,
    what TEXT NOT NULL
);
-- Being unique, this index also makes it harmless to read a line of the log twice.
CREATE UNIQUE INDEX by_run ON events (run, time, class);
CREATE INDEX by_time ON events (class, time);
CREATE INDEX by_job ON events (job, class, time);
CREATE INDEX by_slot ON events (job, slot) WHERE slot IS NOT NULL AND class != 'success';

-- Runs that have started or are owed, and have no last event.
CREATE TABLE open (run TEXT PRIMARY KEY) WITHOUT ROWID;

CREATE TABLE notices (
    time INTEGER NOT NULL,
    milestone TEXT NOT NULL,
    notice TEXT NOT NULL,
    PRIMARY KEY (milestone, time, notice)
) WITHOUT ROWID;

-- How far the logs have been read.
CREATE TABLE place (only INTEGER PRIMARY KEY CHECK (only = 1), place TEXT NOT NULL);
