CREATE TABLE ${prefix}_format (
    version bigint NOT NULL,
    PRIMARY KEY (version)
) WITH (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 1000);

CREATE TABLE ${prefix}_jobs (
    seq bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    queue_key bigint NOT NULL,
    state text COLLATE "C",
    tier bigint,
    pos bigint,
    state_at bigint,
    locked_until bigint,
    expires_at bigint,
    attempts bigint,
    enqueued_at bigint,
    ready_at bigint,
    started_at bigint,
    requeue_offset bigint,
    passed_at bigint,
    requeued_by text COLLATE "C",
    token text COLLATE "C",
    grp text COLLATE "C",
    id text COLLATE "C" NOT NULL,
    queue text COLLATE "C",
    task text COLLATE "C",
    note bytea,
    meta bytea,
    progress bytea,
    errors bytea,
    result bytea,
    payload bytea,
    UNIQUE (id, queue_key)
) WITH (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 1000);

CREATE INDEX ${prefix}_inbox ON ${prefix}_jobs (queue_key, (seq / 128)) WHERE state = 'new';

CREATE INDEX ${prefix}_waiting ON ${prefix}_jobs (queue_key, tier, grp, pos) WHERE state = 'waiting';

CREATE INDEX ${prefix}_timeline ON ${prefix}_jobs (queue_key, state, state_at, pos) WHERE state_at IS NOT NULL;

CREATE INDEX ${prefix}_locks ON ${prefix}_jobs (queue_key, locked_until) WHERE locked_until IS NOT NULL;

CREATE INDEX ${prefix}_busy ON ${prefix}_jobs (grp, queue_key) WHERE state = 'active' AND grp <> '';

CREATE INDEX ${prefix}_expiry ON ${prefix}_jobs (queue_key, expires_at) WHERE expires_at IS NOT NULL;

CREATE TABLE ${prefix}_queues (
    queue_key bigint NOT NULL,
    paused bigint,
    tick bigint,
    next_due bigint,
    next_expiry bigint,
    next_reopening bigint,
    scheduled bigint,
    waiting bigint,
    active bigint,
    completed bigint,
    failed bigint,
    cancelled bigint,
    added bigint,
    revoked bigint,
    changed bigint,
    tally bytea,
    starts bytea,
    declared_limits bytea,
    override_limits bytea,
    name text COLLATE "C",
    PRIMARY KEY (queue_key)
) WITH (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 1000);

CREATE TABLE ${prefix}_lanes (
    grp text COLLATE "C" NOT NULL,
    queue_key bigint NOT NULL,
    tier bigint NOT NULL,
    size bigint,
    head bigint,
    turn bigint,
    blocked_until bigint,
    PRIMARY KEY (grp, queue_key, tier)
) WITH (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 1000);

CREATE INDEX ${prefix}_rotation ON ${prefix}_lanes (queue_key, tier, turn) WHERE blocked_until IS NULL;

CREATE INDEX ${prefix}_blocked ON ${prefix}_lanes (queue_key, blocked_until) WHERE blocked_until IS NOT NULL;

CREATE TABLE ${prefix}_rates (
    grp text COLLATE "C" NOT NULL,
    queue_key bigint NOT NULL,
    spent_at bigint,
    starts bytea,
    PRIMARY KEY (grp, queue_key)
) WITH (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 1000);

CREATE INDEX ${prefix}_spent ON ${prefix}_rates (queue_key, spent_at) WHERE spent_at IS NOT NULL;

CREATE TABLE ${prefix}_workers (
    queue_key bigint NOT NULL,
    id text COLLATE "C" NOT NULL,
    seen_at bigint,
    live_until bigint,
    keep_until bigint,
    joined_in bigint,
    last_exchange bigint,
    receipt bytea,
    info bytea,
    PRIMARY KEY (queue_key, id)
) WITH (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 1000);

CREATE TABLE ${prefix}_schedules (
    queue_key bigint NOT NULL,
    id text COLLATE "C" NOT NULL,
    revision text COLLATE "C",
    due_at bigint,
    data bytea,
    PRIMARY KEY (queue_key, id)
) WITH (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 1000);

CREATE INDEX ${prefix}_due ON ${prefix}_schedules (queue_key, due_at) WHERE due_at IS NOT NULL;

CREATE TABLE ${prefix}_history (
    queue_key bigint NOT NULL,
    at_minute bigint NOT NULL,
    tally bytea,
    PRIMARY KEY (queue_key, at_minute)
) WITH (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 1000);
