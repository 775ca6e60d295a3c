-- Adds layout
CREATE TABLE IF NOT EXISTS ${prefix}_layout (
    version BIGINT NOT NULL,
    PRIMARY KEY (version)
) ENGINE = InnoDB ROW_FORMAT = DYNAMIC CHARACTER SET utf8mb4 /*M! COLLATE utf8mb4_nopad_bin */ /*!80017 COLLATE utf8mb4_0900_bin */;

-- Adds keys
CREATE TABLE IF NOT EXISTS ${prefix}_keys (
    name VARCHAR(255) NOT NULL,
    queue_key BIGINT NOT NULL,
    task VARCHAR(255) NOT NULL,
    pending VARCHAR(255),
    running VARCHAR(255),
    started_at BIGINT,
    keep_until BIGINT,
    PRIMARY KEY (name, queue_key, task),
    KEY ${prefix}_vacant (queue_key, keep_until)
) ENGINE = InnoDB ROW_FORMAT = DYNAMIC CHARACTER SET utf8mb4 /*M! COLLATE utf8mb4_nopad_bin */ /*!80017 COLLATE utf8mb4_0900_bin */;

-- Adds receipts
CREATE TABLE IF NOT EXISTS ${prefix}_receipts (
    id VARCHAR(255) NOT NULL,
    queue_key BIGINT NOT NULL,
    kind VARCHAR(64) NOT NULL,
    answer VARCHAR(255),
    keep_until BIGINT,
    PRIMARY KEY (id, queue_key, kind),
    KEY ${prefix}_outdated (queue_key, keep_until)
) ENGINE = InnoDB ROW_FORMAT = DYNAMIC CHARACTER SET utf8mb4 /*M! COLLATE utf8mb4_nopad_bin */ /*!80017 COLLATE utf8mb4_0900_bin */;

-- Adds holds
CREATE TABLE IF NOT EXISTS ${prefix}_holds (
    grp VARCHAR(255) NOT NULL,
    queue_key BIGINT NOT NULL,
    held_until BIGINT,
    PRIMARY KEY (grp, queue_key),
    KEY ${prefix}_held (queue_key, held_until)
) ENGINE = InnoDB ROW_FORMAT = DYNAMIC CHARACTER SET utf8mb4 /*M! COLLATE utf8mb4_nopad_bin */ /*!80017 COLLATE utf8mb4_0900_bin */;

-- Adds entries
CREATE TABLE IF NOT EXISTS ${prefix}_entries (
    seq BIGINT AUTO_INCREMENT PRIMARY KEY,
    job_seq BIGINT NOT NULL,
    number BIGINT,
    added_at BIGINT,
    topic VARCHAR(255) NOT NULL,
    id VARCHAR(255) NOT NULL,
    data LONGBLOB,
    UNIQUE (id, job_seq, topic),
    KEY ${prefix}_journal (job_seq, topic, number)
) ENGINE = InnoDB ROW_FORMAT = DYNAMIC CHARACTER SET utf8mb4 /*M! COLLATE utf8mb4_nopad_bin */ /*!80017 COLLATE utf8mb4_0900_bin */;

-- Adds outbox
CREATE TABLE IF NOT EXISTS ${prefix}_outbox (
    queue_key BIGINT NOT NULL,
    receipt VARCHAR(64) NOT NULL,
    state VARCHAR(64),
    job VARCHAR(255),
    error LONGBLOB,
    follower LONGBLOB,
    result LONGBLOB,
    PRIMARY KEY (queue_key, receipt)
) ENGINE = InnoDB ROW_FORMAT = DYNAMIC CHARACTER SET utf8mb4 /*M! COLLATE utf8mb4_nopad_bin */ /*!80017 COLLATE utf8mb4_0900_bin */;

-- Adds registers
CREATE TABLE IF NOT EXISTS ${prefix}_registers (
    name VARCHAR(255) NOT NULL,
    grp VARCHAR(255) NOT NULL,
    revision VARCHAR(64),
    written_at BIGINT,
    keep_until BIGINT,
    data LONGBLOB,
    PRIMARY KEY (name, grp),
    KEY ${prefix}_lapse (keep_until)
) ENGINE = InnoDB ROW_FORMAT = DYNAMIC CHARACTER SET utf8mb4 /*M! COLLATE utf8mb4_nopad_bin */ /*!80017 COLLATE utf8mb4_0900_bin */;

-- Adds tallies
CREATE TABLE IF NOT EXISTS ${prefix}_tallies (
    queue_key BIGINT NOT NULL,
    at_minute BIGINT NOT NULL,
    task VARCHAR(255) NOT NULL,
    completed BIGINT NOT NULL DEFAULT 0,
    failed BIGINT NOT NULL DEFAULT 0,
    retried BIGINT NOT NULL DEFAULT 0,
    ran BIGINT NOT NULL DEFAULT 0,
    longest BIGINT NOT NULL DEFAULT 0,
    PRIMARY KEY (queue_key, at_minute, task)
) ENGINE = InnoDB ROW_FORMAT = DYNAMIC CHARACTER SET utf8mb4 /*M! COLLATE utf8mb4_nopad_bin */ /*!80017 COLLATE utf8mb4_0900_bin */;

-- Adds changes
CREATE TABLE IF NOT EXISTS ${prefix}_changes (
    seq BIGINT AUTO_INCREMENT PRIMARY KEY,
    queue_key BIGINT,
    noted_at BIGINT,
    names LONGBLOB
) ENGINE = InnoDB ROW_FORMAT = DYNAMIC CHARACTER SET utf8mb4 /*M! COLLATE utf8mb4_nopad_bin */ /*!80017 COLLATE utf8mb4_0900_bin */;

-- Adds queues.lookahead
ALTER TABLE ${prefix}_queues
    ADD COLUMN paused_until BIGINT NOT NULL DEFAULT 0,
    ADD COLUMN held_until BIGINT NOT NULL DEFAULT 0,
    ADD COLUMN groups_held_until BIGINT NOT NULL DEFAULT 0,
    ADD COLUMN riders BIGINT NOT NULL DEFAULT 0,
    ADD COLUMN suspended BIGINT NOT NULL DEFAULT 0,
    ADD COLUMN behind_key BIGINT NOT NULL DEFAULT 0,
    ADD COLUMN followed BIGINT NOT NULL DEFAULT 0,
    ADD COLUMN outbox BIGINT NOT NULL DEFAULT 0,
    ADD COLUMN lookahead LONGBLOB;

-- Adds workers.idle_since
ALTER TABLE ${prefix}_workers
    ADD COLUMN idle_since BIGINT;

-- Adds jobs.watched
ALTER TABLE ${prefix}_jobs
    ADD COLUMN extras LONGBLOB,
    ADD COLUMN rider BIGINT,
    ADD COLUMN watched BIGINT;
