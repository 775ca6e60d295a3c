CREATE TABLE ${prefix}_format (
    version BIGINT NOT NULL,
    PRIMARY KEY (version)
);

CREATE TABLE ${prefix}_jobs (
    seq BIGINT IDENTITY(1, 1) PRIMARY KEY,
    queue_key BIGINT NOT NULL,
    state NVARCHAR(64) COLLATE Latin1_General_100_BIN2,
    tier BIGINT,
    pos BIGINT,
    state_at BIGINT,
    locked_until BIGINT,
    expires_at BIGINT,
    attempts BIGINT,
    enqueued_at BIGINT,
    ready_at BIGINT,
    started_at BIGINT,
    requeue_offset BIGINT,
    passed_at BIGINT,
    requeued_by NVARCHAR(64) COLLATE Latin1_General_100_BIN2,
    token NVARCHAR(64) COLLATE Latin1_General_100_BIN2,
    grp NVARCHAR(511) COLLATE Latin1_General_100_BIN2,
    id NVARCHAR(511) COLLATE Latin1_General_100_BIN2 NOT NULL,
    queue NVARCHAR(511) COLLATE Latin1_General_100_BIN2,
    task NVARCHAR(511) COLLATE Latin1_General_100_BIN2,
    note VARBINARY(MAX),
    meta VARBINARY(MAX),
    progress VARBINARY(MAX),
    errors VARBINARY(MAX),
    result VARBINARY(MAX),
    payload VARBINARY(MAX),
    UNIQUE (id, queue_key)
);

CREATE INDEX ${prefix}_inbox ON ${prefix}_jobs (queue_key, seq) WHERE state = 'new';

CREATE INDEX ${prefix}_waiting ON ${prefix}_jobs (queue_key, tier, grp, pos) WHERE state = 'waiting';

CREATE INDEX ${prefix}_timeline ON ${prefix}_jobs (queue_key, state, state_at, pos) WHERE state_at IS NOT NULL;

CREATE INDEX ${prefix}_locks ON ${prefix}_jobs (queue_key, locked_until) WHERE locked_until IS NOT NULL;

CREATE INDEX ${prefix}_busy ON ${prefix}_jobs (grp, queue_key) WHERE state = 'active' AND grp <> '';

CREATE INDEX ${prefix}_expiry ON ${prefix}_jobs (queue_key, expires_at) WHERE expires_at IS NOT NULL;

CREATE TABLE ${prefix}_queues (
    queue_key BIGINT NOT NULL,
    paused BIGINT,
    tick BIGINT,
    next_due BIGINT,
    next_expiry BIGINT,
    next_reopening BIGINT,
    scheduled BIGINT,
    waiting BIGINT,
    active BIGINT,
    completed BIGINT,
    failed BIGINT,
    cancelled BIGINT,
    added BIGINT,
    revoked BIGINT,
    changed BIGINT,
    tally VARBINARY(MAX),
    starts VARBINARY(MAX),
    declared_limits VARBINARY(MAX),
    override_limits VARBINARY(MAX),
    name NVARCHAR(511) COLLATE Latin1_General_100_BIN2,
    PRIMARY KEY (queue_key)
);

CREATE TABLE ${prefix}_lanes (
    grp NVARCHAR(511) COLLATE Latin1_General_100_BIN2 NOT NULL,
    queue_key BIGINT NOT NULL,
    tier BIGINT NOT NULL,
    size BIGINT,
    head BIGINT,
    turn BIGINT,
    blocked_until BIGINT,
    PRIMARY KEY (grp, queue_key, tier)
);

CREATE INDEX ${prefix}_rotation ON ${prefix}_lanes (queue_key, tier, turn) WHERE blocked_until IS NULL;

CREATE INDEX ${prefix}_blocked ON ${prefix}_lanes (queue_key, blocked_until) WHERE blocked_until IS NOT NULL;

CREATE TABLE ${prefix}_rates (
    grp NVARCHAR(511) COLLATE Latin1_General_100_BIN2 NOT NULL,
    queue_key BIGINT NOT NULL,
    spent_at BIGINT,
    starts VARBINARY(MAX),
    PRIMARY KEY (grp, queue_key)
);

CREATE INDEX ${prefix}_spent ON ${prefix}_rates (queue_key, spent_at) WHERE spent_at IS NOT NULL;

CREATE TABLE ${prefix}_workers (
    queue_key BIGINT NOT NULL,
    id NVARCHAR(64) COLLATE Latin1_General_100_BIN2 NOT NULL,
    seen_at BIGINT,
    live_until BIGINT,
    keep_until BIGINT,
    joined_in BIGINT,
    last_exchange BIGINT,
    receipt VARBINARY(MAX),
    info VARBINARY(MAX),
    PRIMARY KEY (queue_key, id)
);

CREATE TABLE ${prefix}_schedules (
    queue_key BIGINT NOT NULL,
    id NVARCHAR(511) COLLATE Latin1_General_100_BIN2 NOT NULL,
    revision NVARCHAR(64) COLLATE Latin1_General_100_BIN2,
    due_at BIGINT,
    data VARBINARY(MAX),
    PRIMARY KEY (queue_key, id)
);

CREATE INDEX ${prefix}_due ON ${prefix}_schedules (queue_key, due_at) WHERE due_at IS NOT NULL;

CREATE TABLE ${prefix}_history (
    queue_key BIGINT NOT NULL,
    at_minute BIGINT NOT NULL,
    tally VARBINARY(MAX),
    PRIMARY KEY (queue_key, at_minute)
);
