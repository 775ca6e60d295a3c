-- Adds layout
CREATE TABLE ${prefix}_layout (
    version bigint NOT NULL,
    PRIMARY KEY (version)
) WITH (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 1000);

-- Adds keys
CREATE TABLE ${prefix}_keys (
    name text COLLATE "C" NOT NULL,
    queue_key bigint NOT NULL,
    task text COLLATE "C" NOT NULL,
    pending text COLLATE "C",
    running text COLLATE "C",
    started_at bigint,
    keep_until bigint,
    PRIMARY KEY (name, queue_key, task)
) WITH (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 1000);

CREATE INDEX ${prefix}_vacant ON ${prefix}_keys (queue_key, keep_until) WHERE keep_until IS NOT NULL;

-- Adds receipts
CREATE TABLE ${prefix}_receipts (
    id text COLLATE "C" NOT NULL,
    queue_key bigint NOT NULL,
    kind text COLLATE "C" NOT NULL,
    answer text COLLATE "C",
    keep_until bigint,
    PRIMARY KEY (id, queue_key, kind)
) WITH (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 1000);

CREATE INDEX ${prefix}_outdated ON ${prefix}_receipts (queue_key, keep_until) WHERE keep_until IS NOT NULL;

-- Adds holds
CREATE TABLE ${prefix}_holds (
    grp text COLLATE "C" NOT NULL,
    queue_key bigint NOT NULL,
    held_until bigint,
    PRIMARY KEY (grp, queue_key)
) WITH (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 1000);

CREATE INDEX ${prefix}_held ON ${prefix}_holds (queue_key, held_until) WHERE held_until IS NOT NULL;

-- Adds entries
CREATE TABLE ${prefix}_entries (
    seq bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    job_seq bigint NOT NULL,
    number bigint,
    added_at bigint,
    topic text COLLATE "C" NOT NULL,
    id text COLLATE "C" NOT NULL,
    data bytea,
    UNIQUE (id, job_seq, topic)
) WITH (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 1000);

CREATE INDEX ${prefix}_journal ON ${prefix}_entries (job_seq, topic, number) WHERE number IS NOT NULL;

-- Adds outbox
CREATE TABLE ${prefix}_outbox (
    queue_key bigint NOT NULL,
    receipt text COLLATE "C" NOT NULL,
    state text COLLATE "C",
    job text COLLATE "C",
    error bytea,
    follower bytea,
    result bytea,
    PRIMARY KEY (queue_key, receipt)
) WITH (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 1000);

-- Adds registers
CREATE TABLE ${prefix}_registers (
    name text COLLATE "C" NOT NULL,
    grp text COLLATE "C" NOT NULL,
    revision text COLLATE "C",
    written_at bigint,
    keep_until bigint,
    data bytea,
    PRIMARY KEY (name, grp)
) WITH (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 1000);

CREATE INDEX ${prefix}_lapse ON ${prefix}_registers (keep_until) WHERE keep_until IS NOT NULL;

-- Adds tallies
CREATE TABLE ${prefix}_tallies (
    queue_key bigint NOT NULL,
    at_minute bigint NOT NULL,
    task text COLLATE "C" NOT NULL,
    completed bigint NOT NULL DEFAULT 0,
    failed bigint NOT NULL DEFAULT 0,
    retried bigint NOT NULL DEFAULT 0,
    ran bigint NOT NULL DEFAULT 0,
    longest bigint NOT NULL DEFAULT 0,
    PRIMARY KEY (queue_key, at_minute, task)
) WITH (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 1000);

-- Adds changes
CREATE TABLE ${prefix}_changes (
    seq bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    queue_key bigint,
    noted_at bigint,
    names bytea
) WITH (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 1000);

-- Adds queues.lookahead
ALTER TABLE ${prefix}_queues
    ADD COLUMN paused_until bigint NOT NULL DEFAULT 0,
    ADD COLUMN held_until bigint NOT NULL DEFAULT 0,
    ADD COLUMN groups_held_until bigint NOT NULL DEFAULT 0,
    ADD COLUMN riders bigint NOT NULL DEFAULT 0,
    ADD COLUMN suspended bigint NOT NULL DEFAULT 0,
    ADD COLUMN behind_key bigint NOT NULL DEFAULT 0,
    ADD COLUMN followed bigint NOT NULL DEFAULT 0,
    ADD COLUMN outbox bigint NOT NULL DEFAULT 0,
    ADD COLUMN lookahead bytea;

-- Adds workers.idle_since
ALTER TABLE ${prefix}_workers
    ADD COLUMN idle_since bigint;

-- Adds jobs.watched
ALTER TABLE ${prefix}_jobs
    ADD COLUMN extras bytea,
    ADD COLUMN rider bigint,
    ADD COLUMN watched bigint;
