-- Adds layout
CREATE TABLE ${prefix}_layout (
    version INTEGER NOT NULL,
    PRIMARY KEY (version)
) WITHOUT ROWID;

-- Adds keys
CREATE TABLE ${prefix}_keys (
    name TEXT NOT NULL,
    queue_key INTEGER NOT NULL,
    task TEXT NOT NULL,
    pending TEXT,
    running TEXT,
    started_at INTEGER,
    keep_until INTEGER,
    PRIMARY KEY (name, queue_key, task)
) WITHOUT ROWID;

CREATE INDEX ${prefix}_vacant ON ${prefix}_keys (queue_key, keep_until) WHERE keep_until IS NOT NULL;

-- Adds receipts
CREATE TABLE ${prefix}_receipts (
    id TEXT NOT NULL,
    queue_key INTEGER NOT NULL,
    kind TEXT NOT NULL,
    answer TEXT,
    keep_until INTEGER,
    PRIMARY KEY (id, queue_key, kind)
) WITHOUT ROWID;

CREATE INDEX ${prefix}_outdated ON ${prefix}_receipts (queue_key, keep_until) WHERE keep_until IS NOT NULL;

-- Adds holds
CREATE TABLE ${prefix}_holds (
    grp TEXT NOT NULL,
    queue_key INTEGER NOT NULL,
    held_until INTEGER,
    PRIMARY KEY (grp, queue_key)
) WITHOUT ROWID;

CREATE INDEX ${prefix}_held ON ${prefix}_holds (queue_key, held_until) WHERE held_until IS NOT NULL;

-- Adds entries
CREATE TABLE ${prefix}_entries (
    seq INTEGER PRIMARY KEY,
    job_seq INTEGER NOT NULL,
    number INTEGER,
    added_at INTEGER,
    topic TEXT NOT NULL,
    id TEXT NOT NULL,
    data BLOB,
    UNIQUE (id, job_seq, topic)
);

CREATE INDEX ${prefix}_journal ON ${prefix}_entries (job_seq, topic, number) WHERE number IS NOT NULL;

-- Adds outbox
CREATE TABLE ${prefix}_outbox (
    queue_key INTEGER NOT NULL,
    receipt TEXT NOT NULL,
    state TEXT,
    job TEXT,
    error BLOB,
    follower BLOB,
    result BLOB,
    PRIMARY KEY (queue_key, receipt)
) WITHOUT ROWID;

-- Adds registers
CREATE TABLE ${prefix}_registers (
    name TEXT NOT NULL,
    grp TEXT NOT NULL,
    revision TEXT,
    written_at INTEGER,
    keep_until INTEGER,
    data BLOB,
    PRIMARY KEY (name, grp)
) WITHOUT ROWID;

CREATE INDEX ${prefix}_lapse ON ${prefix}_registers (keep_until) WHERE keep_until IS NOT NULL;

-- Adds tallies
CREATE TABLE ${prefix}_tallies (
    queue_key INTEGER NOT NULL,
    at_minute INTEGER NOT NULL,
    task TEXT NOT NULL,
    completed INTEGER NOT NULL DEFAULT 0,
    failed INTEGER NOT NULL DEFAULT 0,
    retried INTEGER NOT NULL DEFAULT 0,
    ran INTEGER NOT NULL DEFAULT 0,
    longest INTEGER NOT NULL DEFAULT 0,
    PRIMARY KEY (queue_key, at_minute, task)
) WITHOUT ROWID;

-- Adds changes
CREATE TABLE ${prefix}_changes (
    seq INTEGER PRIMARY KEY,
    queue_key INTEGER,
    noted_at INTEGER,
    names BLOB
);

-- Adds queues.lookahead
ALTER TABLE ${prefix}_queues ADD COLUMN paused_until INTEGER NOT NULL DEFAULT 0;

ALTER TABLE ${prefix}_queues ADD COLUMN held_until INTEGER NOT NULL DEFAULT 0;

ALTER TABLE ${prefix}_queues ADD COLUMN groups_held_until INTEGER NOT NULL DEFAULT 0;

ALTER TABLE ${prefix}_queues ADD COLUMN riders INTEGER NOT NULL DEFAULT 0;

ALTER TABLE ${prefix}_queues ADD COLUMN suspended INTEGER NOT NULL DEFAULT 0;

ALTER TABLE ${prefix}_queues ADD COLUMN behind_key INTEGER NOT NULL DEFAULT 0;

ALTER TABLE ${prefix}_queues ADD COLUMN followed INTEGER NOT NULL DEFAULT 0;

ALTER TABLE ${prefix}_queues ADD COLUMN outbox INTEGER NOT NULL DEFAULT 0;

ALTER TABLE ${prefix}_queues ADD COLUMN lookahead BLOB;

-- Adds workers.idle_since
ALTER TABLE ${prefix}_workers ADD COLUMN idle_since INTEGER;

-- Adds jobs.watched
ALTER TABLE ${prefix}_jobs ADD COLUMN extras BLOB;

ALTER TABLE ${prefix}_jobs ADD COLUMN rider INTEGER;

ALTER TABLE ${prefix}_jobs ADD COLUMN watched INTEGER;
