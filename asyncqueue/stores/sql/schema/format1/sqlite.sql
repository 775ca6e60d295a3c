CREATE TABLE ${prefix}_format (
    version INTEGER NOT NULL,
    PRIMARY KEY (version)
) WITHOUT ROWID;

CREATE TABLE ${prefix}_jobs (
    seq INTEGER PRIMARY KEY,
    queue_key INTEGER NOT NULL,
    state TEXT,
    tier INTEGER,
    pos INTEGER,
    state_at INTEGER,
    locked_until INTEGER,
    expires_at INTEGER,
    attempts INTEGER,
    enqueued_at INTEGER,
    ready_at INTEGER,
    started_at INTEGER,
    requeue_offset INTEGER,
    passed_at INTEGER,
    requeued_by TEXT,
    token TEXT,
    grp TEXT,
    id TEXT NOT NULL,
    queue TEXT,
    task TEXT,
    note BLOB,
    meta BLOB,
    progress BLOB,
    errors BLOB,
    result BLOB,
    payload BLOB,
    UNIQUE (id, queue_key)
);

CREATE INDEX ${prefix}_inbox ON ${prefix}_jobs (queue_key, seq) WHERE state = 'new';

CREATE INDEX ${prefix}_waiting ON ${prefix}_jobs (queue_key, tier, grp, pos) WHERE state = 'waiting';

CREATE INDEX ${prefix}_timeline ON ${prefix}_jobs (queue_key, state, state_at, pos) WHERE state_at IS NOT NULL;

CREATE INDEX ${prefix}_locks ON ${prefix}_jobs (queue_key, locked_until) WHERE locked_until IS NOT NULL;

CREATE INDEX ${prefix}_busy ON ${prefix}_jobs (grp, queue_key) WHERE state = 'active' AND grp <> '';

CREATE INDEX ${prefix}_expiry ON ${prefix}_jobs (queue_key, expires_at) WHERE expires_at IS NOT NULL;

CREATE TABLE ${prefix}_queues (
    queue_key INTEGER NOT NULL,
    paused INTEGER,
    tick INTEGER,
    next_due INTEGER,
    next_expiry INTEGER,
    next_reopening INTEGER,
    scheduled INTEGER,
    waiting INTEGER,
    active INTEGER,
    completed INTEGER,
    failed INTEGER,
    cancelled INTEGER,
    added INTEGER,
    revoked INTEGER,
    changed INTEGER,
    tally BLOB,
    starts BLOB,
    declared_limits BLOB,
    override_limits BLOB,
    name TEXT,
    PRIMARY KEY (queue_key)
) WITHOUT ROWID;

CREATE TABLE ${prefix}_lanes (
    grp TEXT NOT NULL,
    queue_key INTEGER NOT NULL,
    tier INTEGER NOT NULL,
    size INTEGER,
    head INTEGER,
    turn INTEGER,
    blocked_until INTEGER,
    PRIMARY KEY (grp, queue_key, tier)
) WITHOUT ROWID;

CREATE INDEX ${prefix}_rotation ON ${prefix}_lanes (queue_key, tier, turn) WHERE blocked_until IS NULL;

CREATE INDEX ${prefix}_blocked ON ${prefix}_lanes (queue_key, blocked_until) WHERE blocked_until IS NOT NULL;

CREATE TABLE ${prefix}_rates (
    grp TEXT NOT NULL,
    queue_key INTEGER NOT NULL,
    spent_at INTEGER,
    starts BLOB,
    PRIMARY KEY (grp, queue_key)
) WITHOUT ROWID;

CREATE INDEX ${prefix}_spent ON ${prefix}_rates (queue_key, spent_at) WHERE spent_at IS NOT NULL;

CREATE TABLE ${prefix}_workers (
    queue_key INTEGER NOT NULL,
    id TEXT NOT NULL,
    seen_at INTEGER,
    live_until INTEGER,
    keep_until INTEGER,
    joined_in INTEGER,
    last_exchange INTEGER,
    receipt BLOB,
    info BLOB,
    PRIMARY KEY (queue_key, id)
) WITHOUT ROWID;

CREATE TABLE ${prefix}_schedules (
    queue_key INTEGER NOT NULL,
    id TEXT NOT NULL,
    revision TEXT,
    due_at INTEGER,
    data BLOB,
    PRIMARY KEY (queue_key, id)
) WITHOUT ROWID;

CREATE INDEX ${prefix}_due ON ${prefix}_schedules (queue_key, due_at) WHERE due_at IS NOT NULL;

CREATE TABLE ${prefix}_history (
    queue_key INTEGER NOT NULL,
    at_minute INTEGER NOT NULL,
    tally BLOB,
    PRIMARY KEY (queue_key, at_minute)
) WITHOUT ROWID;
