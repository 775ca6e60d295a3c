-- Reading jobs, and the one place where they leave a state for any other than `active`.
--
-- An array's item is found by its position, since the plan of a join would depend on statistics.

-- The jobs with these ids, in the same order. A missing one is null.
CREATE FUNCTION @find_jobs(in_key int8, ids text[]) RETURNS @job[] LANGUAGE plpgsql AS $$
BEGIN
    RETURN ARRAY(
        SELECT (
            SELECT ROW(
                seq, id, task, grp, enqueued_at, key_name, sequence_name,
                @sequence_id(task, grp, key_name, sequence_name),
                debounce, max_wait, throttle, owner, callbacks,
                locked_by, locked_until, in_batch, tx_lock, arrival,
                GREATEST(
                    COALESCE(entered_at, enqueued_at),
                    CASE WHEN state <> 'scheduled' THEN state_at END
                ),
                state, tier, pos, behind, wants IS NOT NULL,
                state, tier, attempts, ready_at, watched, start_by,
                key_started_at, keep_later, turn, superseded_by, note,
                requeued_by, requeue_offset, passed_at,
                NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL
            )::@job
            FROM {jobs} WHERE id = wanted AND queue_key = in_key
        )
        FROM unnest(ids) AS wanted
    );
END $$;

CREATE FUNCTION @find_job(in_key int8, wanted text) RETURNS @job LANGUAGE sql AS $$
    SELECT (@find_jobs(in_key, ARRAY[wanted]))[1]
$$;

-- Puts each job in its `state`, in this order, or deletes it if that is 'deleted'. Counts, lanes,
-- keys, sequences, callbacks and watchers all follow from the change.
CREATE FUNCTION @save(q @queue, jobs @job[]) RETURNS @queue LANGUAGE plpgsql AS $$
DECLARE
    j @job;
    has_ended bool;
    kept @job[];
    kept_seqs int8[];
    deleted_seqs int8[];
    leaving @member[];
    with_callbacks @job[];
    joining @job[];
    withdrawn @job[];
BEGIN
    FOREACH j IN ARRAY COALESCE(jobs, '{}') LOOP
        q.tick := q.tick + {STRIDE};
        has_ended := j.state NOT IN ('scheduled', 'waiting');

        CASE j.old_state
        WHEN 'active' THEN
            q.active := GREATEST(0, q.active - 1);
            q.batch_items := GREATEST(0, q.batch_items - COALESCE(j.in_batch, 0));
            IF j.still_running THEN
                q := @revoke_lock(q, j);
            ELSIF COALESCE(q.max_active, q.group_max_active) IS NOT NULL THEN
                q.freed_groups := array_append(q.freed_groups, j.grp);
            END IF;
        WHEN 'scheduled' THEN
            q.scheduled := GREATEST(0, q.scheduled - 1);
            IF j.was_suspended THEN
                q.suspended := GREATEST(0, q.suspended - 1);
            ELSIF j.old_behind = 'key' THEN
                q.behind_key := GREATEST(0, q.behind_key - 1);
            ELSIF j.old_behind = 'sequence' THEN
                q.behind_sequence := GREATEST(0, q.behind_sequence - 1);
            END IF;
        WHEN 'waiting' THEN
            q.waiting := GREATEST(0, q.waiting - 1);
            withdrawn := array_append(withdrawn, j);
        WHEN 'new' THEN
            NULL;
        WHEN 'completed' THEN
            q.completed := GREATEST(0, q.completed - 1);
        WHEN 'cancelled' THEN
            q.cancelled := GREATEST(0, q.cancelled - 1);
        WHEN 'failed' THEN
            q.failed := GREATEST(0, q.failed - 1);
            IF j.turn IS NOT NULL THEN
                q := @set_blocked(q, j, NULL);
            END IF;
        END CASE;

        CASE j.state
        WHEN 'waiting' THEN
            q.waiting := q.waiting + 1;
            j.pos := COALESCE(j.pos, q.tick);
            joining := array_append(joining, j);
        WHEN 'completed' THEN
            q.completed := q.completed + 1;
        WHEN 'scheduled' THEN
            q.scheduled := q.scheduled + 1;
            q.suspended := q.suspended + (j.wants IS NOT NULL)::int;
            IF j.behind IS NOT NULL THEN
                q.behind_key := q.behind_key + (j.behind = 'key')::int;
                q.behind_sequence := q.behind_sequence + (j.behind = 'sequence')::int;
                j.pos := CASE WHEN j.old_behind IS NOT NULL THEN j.old_pos END;
            ELSIF j.ready_at < LEAST(q.next_due, {FAR_FUTURE}) THEN
                q.next_due := j.ready_at;
                q.wake := true;
            END IF;
        WHEN 'cancelled' THEN
            q.cancelled := q.cancelled + 1;
        WHEN 'failed' THEN
            q.failed := q.failed + 1;
        WHEN 'deleted' THEN
            deleted_seqs := array_append(deleted_seqs, j.seq);
        END CASE;
        j.pos := COALESCE(j.pos, q.tick);

        -- Users already see a job in the inbox as waiting or scheduled.
        IF j.watched IS NOT NULL AND (has_ended OR (j.watched = 2 AND j.old_state <> 'new')) THEN
            q.changed_ids := array_append(q.changed_ids, j.id);
            j.watched := CASE WHEN NOT has_ended THEN j.watched END;
        END IF;
        IF NOT has_ended THEN
            q.next_expiry := LEAST(q.next_expiry, j.start_by);
        ELSIF j.state = 'failed' AND j.turn IS NOT NULL AND j.key_name IS NULL THEN
            -- It keeps its sequence's turn, and its retention begins only when it is skipped.
            q := @set_blocked(q, j, q.now);
            j.keep_later := COALESCE(j.keep, {NEVER});
            j.keep := NULL;
        ELSIF j.turn IS NOT NULL THEN
            leaving := array_append(leaving, @member_of(j));
            j.turn := NULL;
            j.key_started_at := NULL;
            j.keep_later := NULL;
        END IF;
        IF has_ended AND j.callbacks IS NOT NULL THEN
            with_callbacks := array_append(with_callbacks, j);
        END IF;
        IF j.state <> 'deleted' THEN
            kept := array_append(kept, j);
            kept_seqs := array_append(kept_seqs, j.seq);
        END IF;
    END LOOP;

    IF kept_seqs IS NOT NULL THEN
        PERFORM @write_jobs(q.now, kept_seqs, kept);
    END IF;
    IF deleted_seqs IS NOT NULL THEN
        q := @erase(q, deleted_seqs);
    END IF;
    IF withdrawn IS NOT NULL THEN
        PERFORM @leave_lanes(q.queue_key, withdrawn);
    END IF;
    IF joining IS NOT NULL THEN
        q := @join_lanes(q, joining);
    END IF;
    IF leaving IS NOT NULL THEN
        q := @leave_sequences(q, leaving);
    END IF;
    IF with_callbacks IS NOT NULL THEN
        q := @post_endings_of(q, with_callbacks);
    END IF;
    RETURN q;
END $$;

CREATE FUNCTION @write_jobs(clock int8, seqs int8[], jobs @job[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    UPDATE {jobs} AS stored SET locked_by = NULL, in_batch = NULL, arrival = NULL, (
        state, tier, pos, attempts, ready_at, watched, start_by, key_started_at, keep_later, turn,
        superseded_by, note, requeued_by, requeue_offset, passed_at, behind, wants, waiting_for,
        state_at, locked_until, keep_until, entered_at, result, errors
    ) = (
        SELECT j.state, j.tier, j.pos, j.attempts, j.ready_at, j.watched, j.start_by,
            j.key_started_at, j.keep_later, j.turn, j.superseded_by, j.note, j.requeued_by,
            j.requeue_offset, j.passed_at, j.behind, j.wants, j.waiting_for,
            CASE WHEN j.behind IS NOT NULL THEN {FAR_FUTURE}
                WHEN j.state = 'scheduled' THEN j.ready_at
                WHEN j.state <> 'waiting' THEN clock END,
            CASE WHEN j.state IN ('scheduled', 'waiting') THEN j.start_by END,
            CASE WHEN j.state NOT IN ('scheduled', 'waiting') THEN clock + j.keep END,
            CASE WHEN j.arrival = {FROM_CALLER} OR j.tier <> j.old_tier
                OR (j.state IN ('scheduled', 'waiting') AND j.old_state NOT IN ('new', j.state))
                THEN clock ELSE stored.entered_at END,
            COALESCE(j.result, stored.result),
            CASE WHEN j.new_errors IS NULL THEN stored.errors
                ELSE @append_errors(stored.errors, j.new_errors) END
        FROM unnest(ARRAY[jobs[array_position(seqs, stored.seq)]]) AS j
    )
    WHERE seq = ANY(seqs);
END $$;
