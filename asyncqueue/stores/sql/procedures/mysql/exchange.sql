-- Admits the inbox, completes jobs and claims more. It answers a row of summary, and then one for
-- each claimed job; or nothing if it declines.
(
    in_key BIGINT, in_worker VARCHAR(64) {EXACT}, in_number BIGINT, in_token VARCHAR(64) {EXACT},
    in_count BIGINT, in_lease BIGINT,
    -- For each outcome, the lengths of its id, token and result in 4, 4 and 8 digits, its `keep` in
    -- 20 (-1 for none), and then those three. And how long the attempts waited in all.
    in_outcomes LONGBLOB, in_waited BIGINT,
    -- The presence, or nulls.
    in_info LONGBLOB, in_ttl BIGINT
)
SQL SECURITY INVOKER
BEGIN
    -- The queue's row, as it will be saved.
    DECLARE q_tick, q_next_due, q_next_expiry, q_next_reopening, q_waiting, q_active BIGINT;
    DECLARE q_stopped_until BIGINT;
    DECLARE q_stats, q_limits VARCHAR(1000) CHARACTER SET utf8mb4;
    -- The job and the lane at hand.
    DECLARE j_seq, j_pos, j_watched, j_bytes, j_keep, l_tier, l_size, l_head BIGINT;
    DECLARE j_id, l_group VARCHAR(255) {EXACT};
    DECLARE j_token VARCHAR(64) {EXACT};
    DECLARE j_special BOOL;

    DECLARE clock, v_format, v_next_schedule, v_first_new, v_last_exchange, v_live_until BIGINT;
    DECLARE v_queue_limit, v_group_limit, v_slots, v_run, v_id_size, v_token_size BIGINT;
    DECLARE v_admitted, v_settled, v_claimed, v_bytes, v_blocked, v_peers BIGINT DEFAULT 0;
    DECLARE v_at BIGINT DEFAULT 1;
    DECLARE v_done, v_more, v_prunable, v_freed, v_missing, v_shared_turns BOOL DEFAULT FALSE;
    DECLARE v_seqs, v_changed LONGBLOB;

    DECLARE inbox CURSOR FOR
        SELECT seq, tier, grp, arrival IS NOT NULL OR ready_at > enqueued_at FROM {jobs@inbox}
        WHERE state = 'new' AND queue_key = in_key ORDER BY seq LIMIT {MOST_JOBS};
    DECLARE CONTINUE HANDLER FOR NOT FOUND SET v_missing = TRUE;
    DECLARE EXIT HANDLER FOR SQLEXCEPTION BEGIN ROLLBACK; RESIGNAL; END;

    START TRANSACTION;
    SELECT tick, next_due, next_expiry, next_reopening, waiting, active, stats,
        COALESCE(override_limits, declared_limits),
        IF(paused OR batch_items OR outbox OR revoked_locks, {NEVER},
            GREATEST(paused_until, held_until, groups_held_until))
    INTO q_tick, q_next_due, q_next_expiry, q_next_reopening, q_waiting, q_active, q_stats,
        q_limits,
        q_stopped_until
    FROM {queuestate} WHERE queue_key = in_key FOR UPDATE;

    common: BEGIN
        SELECT {now}, (SELECT MAX(version) FROM {format}),
            (SELECT COALESCE(MIN(due_at), {NEVER}) FROM {schedules@due} WHERE queue_key = in_key),
            (SELECT MIN(seq) FROM {jobs@inbox} WHERE state = 'new' AND queue_key = in_key),
            last_exchange, live_until
        INTO clock, v_format, v_next_schedule, v_first_new, v_last_exchange, v_live_until
        FROM (SELECT 1) AS one LEFT JOIN {workers} ON queue_key = in_key AND id = in_worker;
        IF v_missing OR v_format > {FORMAT} OR v_last_exchange >= in_number
            OR (in_ttl IS NOT NULL AND COALESCE(v_live_until, 0) <= clock)
            OR q_stopped_until > clock
            OR LEAST(q_next_due, q_next_expiry, q_next_reopening, v_next_schedule) <= clock
            OR LEAST(in_count, q_waiting) > {MOST_JOBS}
            OR EXISTS (SELECT 1 FROM {staged@unapplied} WHERE queue_key = in_key)
        THEN
            LEAVE common;
        END IF;
        IF q_limits IS NOT NULL THEN
            -- The limits are [[concurrency, rate], [concurrency, rate]]: the queue's, then groups'.
            IF JSON_TYPE(JSON_EXTRACT(q_limits, '$[0][1]')) <> 'NULL'
                OR JSON_TYPE(JSON_EXTRACT(q_limits, '$[1][1]')) <> 'NULL'
            THEN
                LEAVE common;
            END IF;
            SET v_queue_limit = NULLIF(JSON_UNQUOTE(JSON_EXTRACT(q_limits, '$[0][0]')), 'null'),
                v_group_limit = NULLIF(JSON_UNQUOTE(JSON_EXTRACT(q_limits, '$[1][0]')), 'null');
        END IF;

        -- Admit: each new job goes to the back of its lane, and a new lane to the back of the ring.
        IF v_first_new IS NOT NULL THEN
            OPEN inbox;
            FETCH inbox INTO j_seq, l_tier, l_group, j_special;
            WHILE NOT v_missing DO
                SET v_admitted = v_admitted + 1, q_tick = q_tick + {STRIDE};
                IF j_special OR v_admitted = {MOST_JOBS} THEN
                    LEAVE common;
                END IF;
                UPDATE {jobs@seq} SET state = 'waiting', pos = q_tick WHERE seq = j_seq;
                INSERT INTO {lanes} (grp, queue_key, tier, size, head, turn)
                VALUES (l_group, in_key, l_tier, 1, q_tick, q_tick)
                ON DUPLICATE KEY UPDATE size = size + 1;
                FETCH inbox INTO j_seq, l_tier, l_group, j_special;
            END WHILE;
            SET v_missing = FALSE, q_waiting = q_waiting + v_admitted;
        END IF;

        -- Settle. The stats are [minute, completed, failed, retried, waited].
        IF LENGTH(in_outcomes) > 0 THEN
            SET q_stats = COALESCE(q_stats, JSON_ARRAY(clock DIV 60000, 0, 0, 0, 0));
            IF CAST(JSON_EXTRACT(q_stats, '$[0]') AS SIGNED) < clock DIV 60000 THEN
                LEAVE common;
            END IF;
            REPEAT
                SET v_id_size = SUBSTRING(in_outcomes, v_at, 4),
                    v_token_size = SUBSTRING(in_outcomes, v_at + 4, 4),
                    j_bytes = SUBSTRING(in_outcomes, v_at + 8, 8),
                    j_keep = SUBSTRING(in_outcomes, v_at + 16, 20),
                    j_id = CONVERT(SUBSTRING(in_outcomes, v_at + 36, v_id_size) USING utf8mb4),
                    j_token = SUBSTRING(in_outcomes, v_at + 36 + v_id_size, v_token_size),
                    v_at = v_at + 36 + v_id_size + v_token_size + j_bytes,
                    v_settled = v_settled + 1, q_tick = q_tick + {STRIDE};
                -- An update by id would wait for a transaction that has met that id as a duplicate.
                SELECT seq, grp, watched INTO j_seq, l_group, j_watched FROM {jobs@id}
                WHERE id = j_id AND queue_key = in_key AND locked_by = j_token
                    AND callbacks IS NULL AND COALESCE(turn, tx_lock) IS NULL;
                IF v_missing THEN
                    LEAVE common;
                END IF;
                UPDATE {jobs@seq} SET state = 'completed', state_at = clock, pos = q_tick,
                    locked_by = NULL, locked_until = NULL, watched = NULL, note = '',
                    result = SUBSTRING(in_outcomes, v_at - j_bytes, j_bytes),
                    keep_until = clock + NULLIF(j_keep, -1)
                WHERE seq = j_seq;
                IF j_watched IS NOT NULL THEN
                    SET v_changed = CONCAT_WS('\n', v_changed, j_id);
                END IF;
                IF v_group_limit IS NOT NULL AND l_group <> '' THEN
                    UPDATE {lanes} FORCE INDEX (PRIMARY) SET blocked_until = NULL
                    WHERE grp = l_group AND queue_key = in_key AND blocked_until = {NEVER};
                END IF;
            UNTIL v_at > LENGTH(in_outcomes) END REPEAT;
            SET q_active = GREATEST(0, q_active - v_settled), q_stats = JSON_SET(q_stats,
                '$[1]', CAST(JSON_EXTRACT(q_stats, '$[1]') AS SIGNED) + v_settled,
                '$[4]', CAST(JSON_EXTRACT(q_stats, '$[4]') AS SIGNED) + in_waited);
        END IF;

        -- The deadlines only ever err on the early side, so the searches start from them.
        IF q_next_expiry < {NEVER} THEN
            SELECT COALESCE(MIN(locked_until), {NEVER}) INTO q_next_expiry FROM {jobs@locks}
            WHERE queue_key = in_key AND locked_until >= q_next_expiry;
        END IF;
        IF q_next_due < {NEVER} THEN
            SELECT COALESCE(MIN(state_at), {NEVER}) INTO q_next_due FROM {jobs@timeline}
            WHERE queue_key = in_key AND state = 'scheduled' AND state_at >= q_next_due
                AND state_at < {FAR_FUTURE};
        END IF;
        IF q_next_expiry = {NEVER} AND q_active > 0 THEN  -- somebody deleted a job's row
            LEAVE common;
        END IF;

        -- Claim, a lane's turn at a time. The last pass wants nothing, and finds whether there is
        -- more.
        claim: WHILE q_waiting > 0 AND (v_queue_limit IS NULL OR q_active < v_queue_limit) DO
            SELECT tier, grp, size, head INTO l_tier, l_group, l_size, l_head FROM {lanes@rotation}
            WHERE queue_key = in_key AND blocked_until IS NULL ORDER BY tier, turn LIMIT 1;
            IF v_missing THEN
                LEAVE claim;
            END IF;
            SET v_slots = {NEVER};
            IF v_group_limit IS NOT NULL AND l_group <> '' THEN
                SELECT v_group_limit - COUNT(*) INTO v_slots FROM {jobs@busy}
                WHERE queue_key = in_key AND state = 'active' AND grp = l_group;
            END IF;
            IF v_slots <= 0 THEN
                SET v_blocked = v_blocked + 1;
                IF v_blocked > {MOST_BLOCKED} THEN
                    LEAVE common;
                END IF;
            ELSEIF v_claimed >= in_count OR v_bytes >= {CLAIM_BYTES} THEN
                SET v_more = TRUE;
                LEAVE claim;
            ELSE
                -- A lane that is alone at its priority takes all its turns at once. One at a time
                -- is always right, so once a lane has had company that isn't asked again.
                SET v_run = LEAST(in_count - v_claimed, l_size, v_slots,
                    COALESCE(v_queue_limit - q_active, {NEVER}));
                IF v_run > 1 AND l_size < q_waiting AND NOT v_shared_turns THEN
                    SELECT (SELECT turn FROM {lanes@rotation} WHERE queue_key = in_key
                        AND blocked_until IS NULL AND tier = l_tier ORDER BY turn LIMIT 1 OFFSET 1)
                        IS NOT NULL
                    INTO v_shared_turns;
                END IF;
                REPEAT
                    -- The job isn't the lane's first if somebody else has locked that one's row.
                    SELECT seq, id, pos, watched, LENGTH(payload),
                        start_by IS NOT NULL OR key_name IS NOT NULL OR requeued_by IS NOT NULL
                        OR pos > (
                            SELECT MIN(pos) FROM {jobs@waiting} WHERE queue_key = in_key
                                AND state = 'waiting' AND tier = l_tier AND grp = l_group
                                AND pos >= l_head)
                    INTO j_seq, j_id, j_pos, j_watched, j_bytes, j_special
                    FROM {jobs@waiting} WHERE queue_key = in_key AND state = 'waiting'
                        AND tier = l_tier AND grp = l_group AND pos >= l_head
                    ORDER BY pos LIMIT 1 FOR UPDATE SKIP LOCKED;
                    IF v_missing OR j_special THEN
                        LEAVE common;
                    END IF;
                    SET q_tick = q_tick + {STRIDE}, l_head = j_pos + 1, l_size = l_size - 1,
                        v_slots = v_slots - 1, v_run = v_run - 1, v_claimed = v_claimed + 1,
                        v_bytes = v_bytes + COALESCE(j_bytes, 0),
                        v_seqs = CONCAT_WS(',', v_seqs, j_seq),
                        q_waiting = q_waiting - 1, q_active = q_active + 1;
                    UPDATE {jobs@seq} SET state = 'active', state_at = clock, started_at = clock,
                        pos = q_tick, attempts = attempts + 1, locked_by = in_token,
                        locked_until = clock + in_lease
                    WHERE seq = j_seq;
                    IF j_watched = 2 THEN
                        SET v_changed = CONCAT_WS('\n', v_changed, j_id);
                    END IF;
                UNTIL v_shared_turns OR v_run <= 0 OR v_bytes >= {CLAIM_BYTES} END REPEAT;
                SET q_next_expiry = LEAST(q_next_expiry, clock + in_lease);
            END IF;
            IF l_size <= 0 THEN
                DELETE FROM {lanes} WHERE grp = l_group AND queue_key = in_key AND tier = l_tier;
            ELSE
                -- A lane keeps its turn if it gave no job, or has no other to take turns with.
                UPDATE {lanes} FORCE INDEX (PRIMARY)
                SET turn = IF(size = l_size OR l_size = q_waiting, turn, q_tick), size = l_size,
                    head = l_head, blocked_until = IF(v_slots <= 0, {NEVER}, NULL)
                WHERE grp = l_group AND queue_key = in_key AND tier = l_tier;
            END IF;
        END WHILE;

        IF in_ttl IS NOT NULL THEN
            SELECT COUNT(*), {PRUNABLE} INTO v_peers, v_prunable
            FROM {workers} WHERE queue_key = in_key AND live_until > clock;
        END IF;
        IF v_claimed OR v_settled OR in_ttl IS NOT NULL THEN
            SET v_seqs = CONCAT('[[],[', COALESCE(v_seqs, ''), ']]');
            INSERT INTO {workers} (queue_key, id, keep_until, last_exchange, receipt)
            VALUES (in_key, in_worker, clock + {RECEIPT_TIME}, in_number, v_seqs)
            ON DUPLICATE KEY UPDATE keep_until = clock + {RECEIPT_TIME}, last_exchange = in_number,
                receipt = v_seqs, seen_at = IF(in_ttl IS NULL, seen_at, clock),
                live_until = COALESCE(clock + in_ttl, live_until), info = COALESCE(in_info, info);
        END IF;
        IF v_changed IS NOT NULL THEN
            INSERT INTO {changes} (queue_key, noted_at, names) VALUES (in_key, clock, v_changed);
        END IF;
        SET v_freed = v_more AND v_settled AND COALESCE(v_queue_limit, v_group_limit) IS NOT NULL;
        UPDATE {queuestate} SET tick = q_tick, next_due = q_next_due, next_expiry = q_next_expiry,
            waiting = q_waiting, active = q_active, completed = completed + v_settled,
            stats = q_stats,
            added = added + (v_admitted OR v_freed)
        WHERE queue_key = in_key;
        SET v_done = TRUE;
    END common;

    IF v_done THEN
        COMMIT;
        SELECT clock, v_more, q_waiting > 0,
            NULLIF(LEAST(v_next_schedule, q_next_due, q_next_expiry,
            IF(q_waiting > 0, q_next_reopening, {NEVER})), {NEVER}) - clock,
            v_prunable, v_peers, v_freed, v_changed;
        IF v_claimed THEN
            -- The bodies are sent once the queue is free.
            SELECT id, task, payload, meta, attempts, tier, grp, enqueued_at, ready_at, note
            FROM {jobs@timeline} WHERE queue_key = in_key AND state = 'active' AND state_at = clock
                AND locked_by = in_token
            ORDER BY pos;
            -- A job that was cancelled or deleted since is sent as one whose record is lost, so
            -- that its worker ends the revoked lock. A UNION would need a table on disk.
            IF EXISTS (SELECT 1 FROM {revoked} WHERE queue_key = in_key AND locked_by = in_token)
            THEN
                SELECT id, NULL, NULL, NULL, 1, 0, grp, clock, clock, NULL FROM {revoked}
                WHERE queue_key = in_key AND locked_by = in_token;
            END IF;
        END IF;
    ELSE
        ROLLBACK;
    END IF;
END
