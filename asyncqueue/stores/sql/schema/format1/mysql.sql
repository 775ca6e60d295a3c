CREATE TABLE IF NOT EXISTS ${prefix}_format (
    version BIGINT NOT NULL,
    PRIMARY KEY (version)
) ENGINE = InnoDB ROW_FORMAT = DYNAMIC CHARACTER SET utf8mb4 /*M! COLLATE utf8mb4_nopad_bin */ /*!80017 COLLATE utf8mb4_0900_bin */;

CREATE TABLE IF NOT EXISTS ${prefix}_jobs (
    seq BIGINT AUTO_INCREMENT PRIMARY KEY,
    queue_key BIGINT NOT NULL,
    state VARCHAR(64),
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
    requeued_by VARCHAR(64),
    token VARCHAR(64),
    grp VARCHAR(255),
    id VARCHAR(255) NOT NULL,
    queue VARCHAR(255),
    task VARCHAR(255),
    note LONGBLOB,
    meta LONGBLOB,
    progress LONGBLOB,
    errors LONGBLOB,
    result LONGBLOB,
    payload LONGBLOB,
    UNIQUE (id, queue_key),
    KEY ${prefix}_inbox (state, queue_key, seq),
    KEY ${prefix}_waiting (queue_key, state, tier, grp, pos),
    KEY ${prefix}_timeline (queue_key, state, state_at, pos),
    KEY ${prefix}_locks (queue_key, locked_until),
    KEY ${prefix}_busy (queue_key, state, grp),
    KEY ${prefix}_expiry (queue_key, expires_at)
) ENGINE = InnoDB ROW_FORMAT = DYNAMIC CHARACTER SET utf8mb4 /*M! COLLATE utf8mb4_nopad_bin */ /*!80017 COLLATE utf8mb4_0900_bin */;

CREATE TABLE IF NOT EXISTS ${prefix}_queues (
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
    tally LONGBLOB,
    starts LONGBLOB,
    declared_limits LONGBLOB,
    override_limits LONGBLOB,
    name VARCHAR(255),
    PRIMARY KEY (queue_key)
) ENGINE = InnoDB ROW_FORMAT = DYNAMIC CHARACTER SET utf8mb4 /*M! COLLATE utf8mb4_nopad_bin */ /*!80017 COLLATE utf8mb4_0900_bin */;

CREATE TABLE IF NOT EXISTS ${prefix}_lanes (
    grp VARCHAR(255) NOT NULL,
    queue_key BIGINT NOT NULL,
    tier BIGINT NOT NULL,
    size BIGINT,
    head BIGINT,
    turn BIGINT,
    blocked_until BIGINT,
    PRIMARY KEY (grp, queue_key, tier),
    KEY ${prefix}_rotation (queue_key, blocked_until, tier, turn),
    KEY ${prefix}_blocked (queue_key, blocked_until)
) ENGINE = InnoDB ROW_FORMAT = DYNAMIC CHARACTER SET utf8mb4 /*M! COLLATE utf8mb4_nopad_bin */ /*!80017 COLLATE utf8mb4_0900_bin */;

CREATE TABLE IF NOT EXISTS ${prefix}_rates (
    grp VARCHAR(255) NOT NULL,
    queue_key BIGINT NOT NULL,
    spent_at BIGINT,
    starts LONGBLOB,
    PRIMARY KEY (grp, queue_key),
    KEY ${prefix}_spent (queue_key, spent_at)
) ENGINE = InnoDB ROW_FORMAT = DYNAMIC CHARACTER SET utf8mb4 /*M! COLLATE utf8mb4_nopad_bin */ /*!80017 COLLATE utf8mb4_0900_bin */;

CREATE TABLE IF NOT EXISTS ${prefix}_workers (
    queue_key BIGINT NOT NULL,
    id VARCHAR(64) NOT NULL,
    seen_at BIGINT,
    live_until BIGINT,
    keep_until BIGINT,
    joined_in BIGINT,
    last_exchange BIGINT,
    receipt LONGBLOB,
    info LONGBLOB,
    PRIMARY KEY (queue_key, id)
) ENGINE = InnoDB ROW_FORMAT = DYNAMIC CHARACTER SET utf8mb4 /*M! COLLATE utf8mb4_nopad_bin */ /*!80017 COLLATE utf8mb4_0900_bin */;

CREATE TABLE IF NOT EXISTS ${prefix}_schedules (
    queue_key BIGINT NOT NULL,
    id VARCHAR(255) NOT NULL,
    revision VARCHAR(64),
    due_at BIGINT,
    data LONGBLOB,
    PRIMARY KEY (queue_key, id),
    KEY ${prefix}_due (queue_key, due_at)
) ENGINE = InnoDB ROW_FORMAT = DYNAMIC CHARACTER SET utf8mb4 /*M! COLLATE utf8mb4_nopad_bin */ /*!80017 COLLATE utf8mb4_0900_bin */;

CREATE TABLE IF NOT EXISTS ${prefix}_history (
    queue_key BIGINT NOT NULL,
    at_minute BIGINT NOT NULL,
    tally LONGBLOB,
    PRIMARY KEY (queue_key, at_minute)
) ENGINE = InnoDB ROW_FORMAT = DYNAMIC CHARACTER SET utf8mb4 /*M! COLLATE utf8mb4_nopad_bin */ /*!80017 COLLATE utf8mb4_0900_bin */;
