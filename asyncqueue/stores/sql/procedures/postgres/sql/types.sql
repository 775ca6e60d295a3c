-- The records that the routines pass to each other.

-- A locked queue: its row as it will be saved, and what the transaction has done so far.
CREATE TYPE @queue AS (
    {QUEUE_FIELDS},
    now int8,
    inbox_floor int8,      -- where a search of the inbox may start; see floors.py
    inbox_pending bool,    -- the inbox, or the staged entries, held more than a batch
    offered bool,          -- a job has joined a lane, or a slot under a limit was freed
    wake bool,             -- the workers have something else to learn, such as a new deadline
    posted bool,           -- an ending has gone into the outbox
    changed_ids text[],    -- the jobs whose watchers are owed a notification
    losing_workers text[], -- the workers that have lost a lock
    freed_groups text[],   -- the groups of the jobs that have stopped running
    released_ids text[],   -- the jobs that no longer have to wait behind another
    -- The limits in force, or nulls. A period is in milliseconds.
    max_active int8, rate_count int8, rate_period int8,
    group_max_active int8, group_rate_count int8, group_rate_period int8,
    -- The rest is set only in an exchange.
    worker text, token text, lease int8,
    claimed_seqs int8[],
    claimed_bytes int8,
    expired_in_claim int8,
    more bool,             -- another claim right now might get a job
    look_again_at int8,
    idlest int8            -- the highest `idle_since` of the other live workers
);

-- A job on its way to another state. Routines change the fields, and `save` writes them.
CREATE TYPE @job AS (
    seq int8, id text, task text, grp text, enqueued_at int8, key_name text, sequence_name text,
    sequence_id text, debounce int8, max_wait int8, throttle int8, owner text, callbacks bytea,
    locked_by text, locked_until int8, in_batch int8, tx_lock int8, arrival int8, since int8,
    -- Where the job is now.
    old_state text, old_tier int8, old_pos int8, old_behind text, was_suspended bool,
    -- These start as they are stored.
    state text, tier int8, attempts int8, ready_at int8, watched int8, start_by int8,
    key_started_at int8, keep_later int8, turn int8, superseded_by text, note bytea,
    requeued_by text, requeue_offset int8, passed_at int8,
    -- These start as null.
    pos int8,              -- a place in the lane, other than the back
    behind text,
    wants bytea, waiting_for bytea,
    keep int8,             -- the retention of a job that finishes
    result bytea,
    new_errors bytea,
    still_running bool     -- the job's lock is to stay as a revoked one
);

-- A job that leaves its sequence or key.
CREATE TYPE @member AS (
    sequence_id text, turn int8, key_started_at int8, throttle int8,
    was_behind bool
);

-- What a limit allows right now.
CREATE TYPE @room AS (
    size int8,             -- how many more jobs may start
    slots int8,            -- the same, by concurrency alone
    is_held bool,
    reopens_at int8        -- if there is no room: when there may be, or never until a slot is freed
);

-- A lane that a claim is about to serve.
CREATE TYPE @ring_lane AS (
    tier int8, grp text, size int8, head int8,
    room int8,             -- how many jobs it can give
    slots int8             -- how many more its group's concurrency allows
);

-- A job that a write to a journal concerns.
CREATE TYPE @journal AS (
    seq int8, id text, state text, locked_by text, watched int8, wants bytea, last_order int8,
    is_changed bool
);

-- A row of the table of topics, which rows.TopicRow explains.
CREATE TYPE @topic AS (
    job_seq int8, topic text, base int8, trimmed int8, last_number int8, added_at int8,
    reclaim_in int8, is_changed bool
);

CREATE TYPE @entry AS (
    place int,             -- its topic's, among those that are being written
    number int8, added_at int8, ordinal int8, id text,
    blob int               -- its data's, among the request's blobs
);
