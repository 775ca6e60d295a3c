-- A worker's round trip: settle, promote, claim, and say when to come back.
--
-- `request` has those fields of `Exchange` that are set, and lib/settle.sql explains the outcomes.
-- `answer` has the fields of `ExchangeResult`, and the other results are the claimed jobs' columns.
CREATE PROCEDURE @exchange(
    level text, in_key int8, in_name text, in_floor int8, request jsonb, blobs bytea[],
    ids text[], tokens text[], results bytea[], keeps int8[], waits int8[],
    INOUT answer jsonb DEFAULT NULL, INOUT notices jsonb DEFAULT NULL,
    INOUT out_ids text[] DEFAULT NULL, INOUT out_tasks text[] DEFAULT NULL,
    INOUT out_payloads bytea[] DEFAULT NULL, INOUT out_metas bytea[] DEFAULT NULL,
    INOUT out_attempts int8[] DEFAULT NULL, INOUT out_priorities int8[] DEFAULT NULL,
    INOUT out_groups text[] DEFAULT NULL, INOUT out_enqueued int8[] DEFAULT NULL,
    INOUT out_ready int8[] DEFAULT NULL, INOUT out_notes bytea[] DEFAULT NULL,
    INOUT out_in_batch int8[] DEFAULT NULL
) LANGUAGE plpgsql AS $$
DECLARE
    done record;
    q @queue;
    arrived_at int8 := {now};
BEGIN
    CALL @begin();
    done := @exchange_locked(
        @lock_queue(in_key, in_name, in_floor, true), request, blobs,
        ids, tokens, results, keeps, waits
    );
    q := done.q;
    -- The clock may tick once even if there is no wait.
    answer := done.answer || jsonb_build_object('contention', GREATEST(0, q.now - arrived_at - 1));
    IF cardinality(q.claimed_seqs) > 0 THEN
        SELECT array_agg(id), array_agg(COALESCE(task, '')), array_agg(COALESCE(payload, '')),
            array_agg(COALESCE(meta, '')), array_agg(attempts), array_agg(-tier), array_agg(grp),
            array_agg(enqueued_at), array_agg(ready_at), array_agg(note), array_agg(in_batch)
        INTO out_ids, out_tasks, out_payloads, out_metas, out_attempts, out_priorities, out_groups,
            out_enqueued, out_ready, out_notes, out_in_batch
        FROM unnest(q.claimed_seqs) AS claimed,
            LATERAL (SELECT * FROM {jobs} WHERE seq = claimed LIMIT 1) AS stored;
    END IF;
    CALL @commit(CASE WHEN done.must_last THEN level END, q, notices);
END $$;

CREATE FUNCTION @exchange_locked(
    INOUT q @queue, request jsonb, blobs bytea[],
    ids text[], tokens text[], results bytea[], keeps int8[], waits int8[],
    OUT answer jsonb, OUT must_last bool
) LANGUAGE plpgsql AS $$
DECLARE
    number int8 := request ->> 'number';
    wanted int8 := request ->> 'count';
    ttl int8 := request ->> 'ttl';
    leaving bool := request ? 'leaving';
    seen record;
    settled record;
    promoted record;
    picked record;
    is_repeat bool;
    rejected jsonb := '[]';
    more_expired bool := false;
    resumes_at int8;
    deadline int8;
    joined bool;
    idle int8;
BEGIN
    q.worker := request ->> 'worker';
    q.token := q.worker || ':' || number;
    q.lease := request ->> 'lease';
    q.claimed_seqs := '{}';
    q.claimed_bytes := 0;
    q.expired_in_claim := 0;
    q.more := false;
    answer := jsonb_build_object('now', q.now);
    SELECT last_exchange, live_until, joined_in, idle_since, (
        SELECT due_at FROM {schedules} WHERE queue_key = q.queue_key AND due_at IS NOT NULL
        ORDER BY due_at LIMIT 1
    ) AS next_schedule, (
        SELECT MAX(idle_since) FROM {workers}
        WHERE queue_key = q.queue_key AND live_until > q.now AND id <> q.worker
    ) AS idlest
    INTO seen FROM (SELECT) AS one LEFT JOIN {workers} ON queue_key = q.queue_key AND id = q.worker;
    q.idlest := seen.idlest;
    is_repeat := COALESCE(number <= seen.last_exchange, false);

    IF number = seen.last_exchange THEN
        picked := @take_again(q);
        q := picked.q;
        rejected := picked.rejected;
    ELSIF cardinality(ids) > 0 AND NOT is_repeat THEN
        settled := @settle(
            q, ids, tokens, results, keeps, waits, COALESCE(request -> 'outcomes', '{}'), blobs
        );
        q := settled.q;
        rejected := COALESCE(to_jsonb(settled.rejected), '[]');
    END IF;
    -- A job that gets its turn by an outcome comes before those that fall due.
    IF q.released_ids IS NOT NULL OR q.freed_groups IS NOT NULL THEN
        q := @follow_through(q);
    END IF;
    IF LEAST(q.next_expiry, q.next_due, q.next_reopening) <= q.now THEN
        promoted := @promote(q);
        q := promoted.q;
        more_expired := promoted.more_expired IS TRUE;
    END IF;
    q := @refresh_deadlines(q);
    IF seen.next_schedule <= q.now THEN
        answer := answer || '{"schedules_due": true}';
        SELECT MIN(due_at) INTO seen.next_schedule
        FROM {schedules} WHERE queue_key = q.queue_key AND due_at > q.now;
    END IF;

    resumes_at := CASE WHEN q.paused <> 0 THEN {NEVER}
        ELSE GREATEST(q.paused_until, q.held_until) END;
    IF q.waiting > 0 AND resumes_at <= q.now THEN
        IF request ? 'fills' AND NOT is_repeat THEN
            q := @fill_batches(q, request -> 'fills');
        END IF;
        IF request ? 'wanted' AND NOT is_repeat THEN
            DECLARE
                taken record := @take_wanted(q, @texts_in(request -> 'wanted'));
            BEGIN
                q := taken.q;
                answer := answer || jsonb_build_object('held_back', taken.held_back);
            END;
        END IF;
        q := @claim(q, CASE WHEN is_repeat THEN 0 ELSE wanted END);
        IF q.released_ids IS NOT NULL THEN
            q := @follow_through(q);
            q.more := true;
        END IF;
        deadline := LEAST(q.look_again_at, q.next_reopening);
    END IF;

    deadline := LEAST(
        deadline, seen.next_schedule, q.next_due, CASE WHEN resumes_at > q.now THEN resumes_at END,
        -- A lock doesn't expire while another transaction has its row, so don't return at once.
        CASE WHEN q.next_expiry <= q.now AND NOT more_expired THEN q.now + {LOCKED_ROW_RETRY}
            ELSE q.next_expiry END
    );
    q.more := q.more OR (resumes_at <= q.now AND (q.inbox_pending OR deadline <= q.now));
    IF q.outbox <> 0 THEN
        q.outbox := (EXISTS (SELECT FROM {outbox} WHERE queue_key = q.queue_key))::int;
    END IF;
    answer := answer || jsonb_build_object(
        'rejected', rejected, 'more', q.more, 'backlog', q.waiting > 0 AND resumes_at <= q.now,
        'wait', CASE WHEN deadline < {NEVER} THEN GREATEST(0, deadline - q.now) END,
        'outbox', q.outbox <> 0
    );
    IF ttl IS NOT NULL THEN
        joined := COALESCE(seen.live_until, 0) <= q.now
            OR seen.joined_in IS NOT DISTINCT FROM number;
        answer := answer || jsonb_build_object(
            'joined', joined, 'prunable', @needs_pruning(q), 'peers', (NOT leaving)::int + (
                SELECT count(*) FROM {workers}
                WHERE queue_key = q.queue_key AND live_until > q.now AND id <> q.worker
            )
        );
        IF joined THEN
            PERFORM @forget_workers(q);
        END IF;
    END IF;

    -- An exchange that changes nothing needs no receipt. A replay does, since its original may yet
    -- arrive, and claim jobs that nobody would run.
    must_last := cardinality(ids) + cardinality(q.claimed_seqs) > 0 OR request ? 'replay';
    idle := CASE WHEN q.more THEN {BUSY}
        WHEN cardinality(q.claimed_seqs) < wanted THEN q.now ELSE {FULL} END;
    IF must_last OR ttl IS NOT NULL OR leaving THEN
        PERFORM @record_worker(
            q, CASE WHEN NOT is_repeat THEN number END, jsonb_build_array(rejected, q.claimed_seqs),
            idle, blobs[(request ->> 'info')::int], ttl, CASE WHEN joined THEN number END, leaving
        );
    ELSIF LEAST(COALESCE(seen.idle_since, -1), 2) <> LEAST(idle, 2) THEN
        -- One time is as good as another, so a worker that stays idle writes nothing.
        UPDATE {workers} SET idle_since = idle WHERE queue_key = q.queue_key AND id = q.worker;
    END IF;
    q.wake := q.wake OR leaving;
END $$;

-- Answers a replay: renews the leases of those of the same jobs that the token still holds.
CREATE FUNCTION @take_again(INOUT q @queue, OUT rejected jsonb) LANGUAGE plpgsql AS $$
DECLARE
    earlier jsonb := (
        SELECT convert_from(receipt, 'UTF8') FROM {workers}
        WHERE queue_key = q.queue_key AND id = q.worker
    );
    seqs int8[] := @texts_in(earlier -> 1);
BEGIN
    rejected := earlier -> 0;
    WITH renewed AS (
        UPDATE {jobs} SET locked_until = q.now + q.lease
        WHERE seq = ANY(seqs) AND locked_by = q.token RETURNING seq
    )
    SELECT ARRAY(SELECT seq FROM renewed ORDER BY array_position(seqs, seq)) INTO q.claimed_seqs;
    q.next_expiry := LEAST(q.next_expiry, q.now + q.lease);
END $$;

-- The deadlines only ever err on the early side, so the searches start from them.
CREATE FUNCTION @refresh_deadlines(q @queue) RETURNS @queue LANGUAGE plpgsql AS $$
BEGIN
    IF q.next_due < {NEVER} THEN
        q.next_due := COALESCE((
            SELECT state_at FROM {jobs} WHERE queue_key = q.queue_key AND state = 'scheduled'
                AND state_at >= q.next_due AND state_at < {FAR_FUTURE} ORDER BY state_at LIMIT 1
        ), {NEVER});
    END IF;
    IF q.next_reopening < {NEVER} THEN
        q.next_reopening := COALESCE((
            SELECT blocked_until FROM {lanes} WHERE queue_key = q.queue_key
                AND blocked_until >= q.next_reopening ORDER BY blocked_until LIMIT 1
        ), {NEVER});
    END IF;
    IF q.next_expiry < {NEVER} THEN
        q.next_expiry := COALESCE((
            SELECT locked_until FROM {jobs} WHERE queue_key = q.queue_key
                AND locked_until >= q.next_expiry ORDER BY locked_until LIMIT 1
        ), {NEVER});
    END IF;
    IF q.next_expiry = {NEVER} THEN
        -- No slot may leak, even if somebody has deleted an active job's row.
        q.active := 0;
        q.batch_items := 0;
    END IF;
    IF q.revoked_locks > 0 THEN
        q.next_expiry := LEAST(
            q.next_expiry, (SELECT MIN(locked_until) FROM {revoked} WHERE queue_key = q.queue_key)
        );
    END IF;
    RETURN q;
END $$;
