CREATE TABLE asyncqueue_format (
    version bigint NOT NULL,
    PRIMARY KEY (version)
) WITH (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 1000);

CREATE TABLE asyncqueue_jobs (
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

CREATE INDEX asyncqueue_inbox ON asyncqueue_jobs (queue_key, (seq / 128)) WHERE state = 'new';

CREATE INDEX asyncqueue_waiting ON asyncqueue_jobs (queue_key, tier, grp, pos) WHERE state = 'waiting';

CREATE INDEX asyncqueue_timeline ON asyncqueue_jobs (queue_key, state, state_at, pos) WHERE state_at IS NOT NULL;

CREATE INDEX asyncqueue_locks ON asyncqueue_jobs (queue_key, locked_until) WHERE locked_until IS NOT NULL;

CREATE INDEX asyncqueue_busy ON asyncqueue_jobs (grp, queue_key) WHERE state = 'active' AND grp <> '';

CREATE INDEX asyncqueue_expiry ON asyncqueue_jobs (queue_key, expires_at) WHERE expires_at IS NOT NULL;

CREATE TABLE asyncqueue_queues (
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

CREATE TABLE asyncqueue_lanes (
    grp text COLLATE "C" NOT NULL,
    queue_key bigint NOT NULL,
    tier bigint NOT NULL,
    size bigint,
    head bigint,
    turn bigint,
    blocked_until bigint,
    PRIMARY KEY (grp, queue_key, tier)
) WITH (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 1000);

CREATE INDEX asyncqueue_rotation ON asyncqueue_lanes (queue_key, tier, turn) WHERE blocked_until IS NULL;

CREATE INDEX asyncqueue_blocked ON asyncqueue_lanes (queue_key, blocked_until) WHERE blocked_until IS NOT NULL;

CREATE TABLE asyncqueue_rates (
    grp text COLLATE "C" NOT NULL,
    queue_key bigint NOT NULL,
    spent_at bigint,
    starts bytea,
    PRIMARY KEY (grp, queue_key)
) WITH (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 1000);

CREATE INDEX asyncqueue_spent ON asyncqueue_rates (queue_key, spent_at) WHERE spent_at IS NOT NULL;

CREATE TABLE asyncqueue_workers (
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

CREATE TABLE asyncqueue_schedules (
    queue_key bigint NOT NULL,
    id text COLLATE "C" NOT NULL,
    revision text COLLATE "C",
    due_at bigint,
    data bytea,
    PRIMARY KEY (queue_key, id)
) WITH (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 1000);

CREATE INDEX asyncqueue_due ON asyncqueue_schedules (queue_key, due_at) WHERE due_at IS NOT NULL;

CREATE TABLE asyncqueue_history (
    queue_key bigint NOT NULL,
    at_minute bigint NOT NULL,
    tally bytea,
    PRIMARY KEY (queue_key, at_minute)
) WITH (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 1000);

INSERT INTO asyncqueue_format (version) VALUES (1);

DELETE FROM asyncqueue_format;

INSERT INTO asyncqueue_format OVERRIDING SYSTEM VALUE VALUES (1);

DELETE FROM asyncqueue_history;

DELETE FROM asyncqueue_jobs;

INSERT INTO asyncqueue_jobs OVERRIDING SYSTEM VALUE VALUES (1, 8417288002389942743, 'completed', 0, 8192, 1798207604746, NULL, 4390207604746, 1, 1798207604637, 1798207604637, 1798207604727, NULL, NULL, NULL, NULL, '', 'completed', 'a {queue}', 'echo', '\x', '\x7b226e6f6e6365223a22666450423146344f587a4370397a222c226b656570223a323539323030303030302e307d', '\x7b226672616374696f6e223a302e352c226d657373616765223a2268616c66227d', NULL, '\x22646f6e6522', '\x7b2274657874223a22646f6e65227d');

INSERT INTO asyncqueue_jobs OVERRIDING SYSTEM VALUE VALUES (2, 8417288002389942743, 'failed', 0, 9216, 1798207604791, NULL, NULL, 1, 1798207604639, 1798207604639, 1798207604727, NULL, NULL, NULL, NULL, '', 'failed', 'a {queue}', 'echo', '\x', '\x7b226e6f6e6365223a22303770306c4a4944315271355474222c226b656570223a323539323030303030302e307d', '\x7b226672616374696f6e223a302e352c226d657373616765223a2268616c66227d', '\x5b312c313739383230373630343739312c224661696c222c226f6e20707572706f7365222c2254726163656261636b20286d6f737420726563656e742063616c6c206c617374293a5c6e202046696c65205c227461736b732e70795c222c206c696e652032392c20696e206563686f5c6e6173796e6371756575652e6572726f72732e4661696c3a206f6e20707572706f73655c6e225d', NULL, '\x7b2274657874223a226661696c227d');

INSERT INTO asyncqueue_jobs OVERRIDING SYSTEM VALUE VALUES (3, 8417288002389942743, 'active', 0, 12288, 1798207605419, 1798207605519, NULL, 1, 1798207604813, 1798207604813, 1798207605419, NULL, NULL, NULL, 'vKJmzfvbnyxu:2', 'g', 'active', 'a {queue}', 'echo', NULL, '\x7b226e6f6e6365223a227a30336c35444c5a33386f5a6435222c226b656570223a323539323030303030302e307d', NULL, NULL, NULL, '\x7b2274657874223a2268656c64227d');

INSERT INTO asyncqueue_jobs OVERRIDING SYSTEM VALUE VALUES (4, 8417288002389942743, 'waiting', -5, 15360, NULL, NULL, NULL, 0, 1798207605431, 1798207605431, NULL, NULL, NULL, NULL, NULL, 'g', 'waiting', 'a {queue}', 'echo', NULL, '\x7b226e6f6e6365223a22386131394c517a49597379334631222c2274696d656f7574223a36302e302c226b656570223a323539323030303030302e307d', NULL, NULL, NULL, '\x7b2274657874223a22c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9c3a9227d');

INSERT INTO asyncqueue_jobs OVERRIDING SYSTEM VALUE VALUES (5, 8417288002389942743, 'scheduled', 0, 16384, 4733510400000, NULL, NULL, 0, 1798207605433, 4733510400000, NULL, NULL, NULL, NULL, NULL, '', 'scheduled', 'a {queue}', 'echo', NULL, '\x7b226e6f6e6365223a2279694f6c4a506f4f6555494f6476222c226b656570223a323539323030303030302e307d', NULL, NULL, NULL, '\x7b2274657874223a226c61746572227d');

INSERT INTO asyncqueue_jobs OVERRIDING SYSTEM VALUE VALUES (6, 8417288002389942743, 'cancelled', 0, 19456, 1798207605438, NULL, 4390207605438, 0, 1798207605434, 1798207605434, NULL, NULL, NULL, NULL, NULL, '', 'cancelled', 'a {queue}', 'echo', NULL, '\x7b226e6f6e6365223a227a7338643249785367544c664950222c226b656570223a323539323030303030302e307d', NULL, NULL, NULL, '\x7b2274657874223a226e65766572227d');

DELETE FROM asyncqueue_lanes;

INSERT INTO asyncqueue_lanes OVERRIDING SYSTEM VALUE VALUES ('g', 8417288002389942743, -5, 1, 14336, 14336, NULL);

DELETE FROM asyncqueue_queues;

INSERT INTO asyncqueue_queues OVERRIDING SYSTEM VALUE VALUES (8417288002389942743, 1, 19456, 4733510400000, 1798207605519, 4611686018427387904, 1, 1, 1, 1, 1, 1, 7, 0, 7, '\x5b32393937303132362c312c312c302c3137385d', NULL, NULL, '\x5b5b6e756c6c2c223130302f73225d2c5b312c6e756c6c5d5d', 'a {queue}');

DELETE FROM asyncqueue_rates;

DELETE FROM asyncqueue_schedules;

INSERT INTO asyncqueue_schedules OVERRIDING SYSTEM VALUE VALUES (8417288002389942743, 'nightly', 'ZZynCr3rPfhX0b', 1798250400000, '\x7b2265787072657373696f6e223a22302033202a202a202a222c226576657279223a6e756c6c2c22747a223a224575726f70652f5061726973222c2263617463685f7570223a226f6e6365222c226f7665726c6170223a747275652c227461736b223a226563686f222c227061796c6f6164223a227b5c22746578745c223a5c227469636b5c227d222c227072696f72697479223a302c2267726f7570223a22222c2274696d656f7574223a6e756c6c2c226b656570223a323539323030303030302e302c226f776e6572223a22222c22637572736f72223a313739383235303430303030302c226c6173745f6a6f62223a6e756c6c7d');

DELETE FROM asyncqueue_workers;

INSERT INTO asyncqueue_workers OVERRIDING SYSTEM VALUE VALUES (8417288002389942743, 'XI3ksXAVzRrr', 1798207604727, 0, 1798211204794, 1, 6, '\x5b5b5d2c5b5d5d', '\x7b22686f7374223a22766d222c22706964223a32393832352c22717565756573223a5b2261207b71756575657d225d2c22636f6e63757272656e6379223a35302c22737461727465645f6174223a313739383230373630343634312c226c696d69746564223a66616c73652c2263726f6e73223a22227d');

INSERT INTO asyncqueue_workers OVERRIDING SYSTEM VALUE VALUES (8417288002389942743, 'vKJmzfvbnyxu', 1798207605419, 1798207620419, 1798211205419, 1, 2, '\x5b5b5d2c5b335d5d', '\x7b22686f7374223a22686f7374222c22706964223a32393833352c22717565756573223a5b2261207b71756575657d225d2c22636f6e63757272656e6379223a35302c22737461727465645f6174223a313739383230373630353334392c226c696d69746564223a66616c73652c2263726f6e73223a22227d');

SELECT setval('asyncqueue_jobs_seq_seq', 6);
