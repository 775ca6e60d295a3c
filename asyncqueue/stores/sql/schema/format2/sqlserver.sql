-- Adds layout
CREATE TABLE ${prefix}_layout (
    version BIGINT NOT NULL,
    PRIMARY KEY (version)
);

-- Adds keys
CREATE TABLE ${prefix}_keys (
    name NVARCHAR(511) COLLATE Latin1_General_100_BIN2 NOT NULL,
    queue_key BIGINT NOT NULL,
    task NVARCHAR(511) COLLATE Latin1_General_100_BIN2 NOT NULL,
    pending NVARCHAR(511) COLLATE Latin1_General_100_BIN2,
    running NVARCHAR(511) COLLATE Latin1_General_100_BIN2,
    started_at BIGINT,
    keep_until BIGINT,
    PRIMARY KEY (name, queue_key, task)
);

CREATE INDEX ${prefix}_vacant ON ${prefix}_keys (queue_key, keep_until) WHERE keep_until IS NOT NULL;

-- Adds receipts
CREATE TABLE ${prefix}_receipts (
    id NVARCHAR(511) COLLATE Latin1_General_100_BIN2 NOT NULL,
    queue_key BIGINT NOT NULL,
    kind NVARCHAR(64) COLLATE Latin1_General_100_BIN2 NOT NULL,
    answer NVARCHAR(511) COLLATE Latin1_General_100_BIN2,
    keep_until BIGINT,
    PRIMARY KEY (id, queue_key, kind)
);

CREATE INDEX ${prefix}_outdated ON ${prefix}_receipts (queue_key, keep_until) WHERE keep_until IS NOT NULL;

-- Adds holds
CREATE TABLE ${prefix}_holds (
    grp NVARCHAR(511) COLLATE Latin1_General_100_BIN2 NOT NULL,
    queue_key BIGINT NOT NULL,
    held_until BIGINT,
    PRIMARY KEY (grp, queue_key)
);

CREATE INDEX ${prefix}_held ON ${prefix}_holds (queue_key, held_until) WHERE held_until IS NOT NULL;

-- Adds entries
CREATE TABLE ${prefix}_entries (
    seq BIGINT IDENTITY(1, 1) PRIMARY KEY,
    job_seq BIGINT NOT NULL,
    number BIGINT,
    added_at BIGINT,
    topic NVARCHAR(511) COLLATE Latin1_General_100_BIN2 NOT NULL,
    id NVARCHAR(511) COLLATE Latin1_General_100_BIN2 NOT NULL,
    data VARBINARY(MAX),
    UNIQUE (id, job_seq, topic)
);

CREATE INDEX ${prefix}_journal ON ${prefix}_entries (job_seq, topic, number) WHERE number IS NOT NULL;

-- Adds outbox
CREATE TABLE ${prefix}_outbox (
    queue_key BIGINT NOT NULL,
    receipt NVARCHAR(64) COLLATE Latin1_General_100_BIN2 NOT NULL,
    state NVARCHAR(64) COLLATE Latin1_General_100_BIN2,
    job NVARCHAR(511) COLLATE Latin1_General_100_BIN2,
    error VARBINARY(MAX),
    follower VARBINARY(MAX),
    result VARBINARY(MAX),
    PRIMARY KEY (queue_key, receipt)
);

-- Adds registers
CREATE TABLE ${prefix}_registers (
    name NVARCHAR(511) COLLATE Latin1_General_100_BIN2 NOT NULL,
    grp NVARCHAR(511) COLLATE Latin1_General_100_BIN2 NOT NULL,
    revision NVARCHAR(64) COLLATE Latin1_General_100_BIN2,
    written_at BIGINT,
    keep_until BIGINT,
    data VARBINARY(MAX),
    PRIMARY KEY (name, grp)
);

CREATE INDEX ${prefix}_lapse ON ${prefix}_registers (keep_until) WHERE keep_until IS NOT NULL;

-- Adds tallies
CREATE TABLE ${prefix}_tallies (
    queue_key BIGINT NOT NULL,
    at_minute BIGINT NOT NULL,
    task NVARCHAR(511) COLLATE Latin1_General_100_BIN2 NOT NULL,
    completed BIGINT NOT NULL DEFAULT 0,
    failed BIGINT NOT NULL DEFAULT 0,
    retried BIGINT NOT NULL DEFAULT 0,
    ran BIGINT NOT NULL DEFAULT 0,
    longest BIGINT NOT NULL DEFAULT 0,
    PRIMARY KEY (queue_key, at_minute, task)
);

-- Adds changes
CREATE TABLE ${prefix}_changes (
    seq BIGINT IDENTITY(1, 1) PRIMARY KEY,
    queue_key BIGINT,
    noted_at BIGINT,
    names VARBINARY(MAX)
);

-- Adds queues.lookahead
ALTER TABLE ${prefix}_queues ADD
    paused_until BIGINT NOT NULL DEFAULT 0,
    held_until BIGINT NOT NULL DEFAULT 0,
    groups_held_until BIGINT NOT NULL DEFAULT 0,
    riders BIGINT NOT NULL DEFAULT 0,
    suspended BIGINT NOT NULL DEFAULT 0,
    behind_key BIGINT NOT NULL DEFAULT 0,
    followed BIGINT NOT NULL DEFAULT 0,
    outbox BIGINT NOT NULL DEFAULT 0,
    lookahead VARBINARY(MAX);

-- Adds workers.idle_since
ALTER TABLE ${prefix}_workers ADD
    idle_since BIGINT;

-- Adds jobs.watched
ALTER TABLE ${prefix}_jobs ADD
    extras VARBINARY(MAX),
    rider BIGINT,
    watched BIGINT;
