-- Applying the outcomes of attempts. The arrays have an item for each outcome. `details` has, by
-- job id, the other fields of each outcome that does more than complete its job.

CREATE FUNCTION @settle(
    INOUT q @queue, ids text[], tokens text[], results bytea[], keeps int8[], waits int8[],
    details jsonb, blobs bytea[], OUT rejected text[]
) LANGUAGE plpgsql AS $$
DECLARE
    done record;
    rest record;
BEGIN
    -- What `save` would do, for jobs that just complete. A row that is renewed meanwhile may be
    -- missed, and is then left to `settle_rest`.
    WITH completed AS (
        UPDATE {jobs} AS stored SET state = 'completed', state_at = q.now, locked_by = NULL,
            locked_until = NULL, note = '', pos = q.tick + place * {STRIDE},
            result = outcome.result, keep_until = q.now + keep,
            watched = NULL, turn = NULL, key_started_at = NULL
        FROM unnest(ids, tokens, results, keeps, waits)
            WITH ORDINALITY AS outcome (id, token, result, keep, waited, place),
            LATERAL (
                SELECT ctid AS tid, watched, turn, key_started_at FROM {jobs}
                WHERE id = outcome.id AND queue_key = q.queue_key LIMIT 1
            ) AS earlier
        WHERE stored.ctid = earlier.tid AND locked_by IS NOT DISTINCT FROM token
            AND NOT details ? outcome.id AND num_nonnulls(callbacks, in_batch, tx_lock) = 0
        RETURNING outcome.id, place, waited, grp, task, key_name, sequence_name, throttle, earlier.*
    )
    SELECT count(*) AS jobs, array_agg(place) AS places, sum(waited)::int8 AS waited,
        array_agg(grp) FILTER (WHERE COALESCE(q.max_active, q.group_max_active) > 0) AS groups,
        array_agg(id) FILTER (WHERE watched IS NOT NULL) AS watched,
        array_agg(ROW(
            @sequence_id(task, grp, key_name, sequence_name), turn, key_started_at, throttle, false
        )::@member) FILTER (WHERE turn IS NOT NULL) AS leaving
    INTO done FROM completed;
    IF done.jobs > 0 THEN
        q.tick := q.tick + cardinality(ids) * {STRIDE};
        q.active := GREATEST(0, q.active - done.jobs);
        q.completed := q.completed + done.jobs;
        q.freed_groups := q.freed_groups || done.groups;
        q.changed_ids := q.changed_ids || done.watched;
        q := @count_attempts(q, done.jobs, 0, 0, done.waited);
    END IF;
    IF done.leaving IS NOT NULL THEN
        q := @leave_sequences(q, done.leaving);
    END IF;
    IF done.jobs < cardinality(ids) THEN
        FOR n IN 1 .. done.jobs LOOP
            ids[done.places[n]] := NULL;
        END LOOP;
        rest := @settle_rest(q, ids, tokens, results, keeps, waits, details, blobs);
        q := rest.q;
        rejected := rest.rejected;
    END IF;
END $$;

-- An outcome whose id is null has been applied already.
CREATE FUNCTION @settle_rest(
    INOUT q @queue, ids text[], tokens text[], results bytea[], keeps int8[], waits int8[],
    details jsonb, blobs bytea[], OUT rejected text[]
) LANGUAGE plpgsql AS $$
DECLARE
    jobs @job[] := @find_jobs(q.queue_key, ids);
    j @job;
    outcome jsonb;
    verdict text;
    concluded record;
    unsaved @job[];
    released @job[];
    followups jsonb := '[]';
    counts int8[] := '{0,0,0}';  -- completed, failed, retried
    counted_as int;
    waited int8 := 0;
BEGIN
    FOR n IN 1 .. cardinality(ids) LOOP
        CONTINUE WHEN ids[n] IS NULL;
        j := jobs[n];
        outcome := details -> ids[n];
        IF j.locked_by IS DISTINCT FROM tokens[n] THEN
            rejected := array_append(rejected, ids[n]);
            IF q.revoked_locks > 0 AND outcome -> 'still_running' IS NULL THEN
                q := @end_revoked_lock(q, ids[n], tokens[n]);
            END IF;
            CONTINUE;
        END IF;
        j.still_running := outcome ? 'still_running';
        IF j.tx_lock IS NOT NULL THEN
            concluded := @conclude(q, j);
            q := concluded.q;
            IF concluded.verdict = 'open' THEN
                rejected := array_append(rejected, j.id);
            END IF;
            CONTINUE WHEN concluded.verdict IS NOT NULL;
        END IF;

        j.keep := keeps[n];
        IF outcome IS NULL THEN
            j.state := 'completed';
            j.result := results[n];
            j.note := '';
            counted_as := 1;
            unsaved := array_append(unsaved, j);
        ELSE
            verdict := outcome ->> 'verdict';
            j.result := CASE WHEN verdict = 'complete' THEN results[n] END;
            j := @apply_outcome(q, j, outcome);
            counted_as := CASE WHEN verdict = 'complete' THEN 1 WHEN verdict = 'fail' THEN 2
                WHEN verdict IN ('retry', 'requeue') AND NOT outcome ? 'refund' THEN 3 END;
            followups := followups || COALESCE(outcome -> 'followups', '[]');
            IF outcome ? 'hold' THEN
                q := @start_hold(q, outcome ->> 'hold', j.grp, q.now + (outcome ->> 'delay')::int8);
            END IF;
            IF verdict = 'release' THEN
                released := array_prepend(j, released);
            ELSIF verdict = 'requeue' AND j.state = 'waiting' AND j.requeue_offset > 0 THEN
                q := @requeue(@save(q, unsaved), j);
                unsaved := NULL;
            ELSE
                unsaved := array_append(unsaved, j);
            END IF;
        END IF;
        IF counted_as IS NOT NULL THEN
            counts[counted_as] := counts[counted_as] + 1;
            waited := waited + waits[n];
        END IF;
    END LOOP;
    q := @count_attempts(@save(q, unsaved), counts[1], counts[2], counts[3], waited);
    IF released IS NOT NULL THEN
        q := @to_front(q, released);
    END IF;
    IF followups <> '[]' THEN
        q := (@add_locked(q, followups, blobs)).q;
    END IF;
END $$;

-- The job as its outcome leaves it.
CREATE FUNCTION @apply_outcome(q @queue, j @job, outcome jsonb) RETURNS @job
LANGUAGE plpgsql AS $$
DECLARE
    verdict text := outcome ->> 'verdict';
    successor text;
BEGIN
    j.note := convert_to(COALESCE(outcome ->> 'note', ''), 'UTF8');
    j.start_by := CASE WHEN outcome ? 'unstarted' THEN j.start_by END;
    IF outcome ? 'error' THEN
        j := @add_error(j, q.now, outcome ->> 'error');
    END IF;
    IF outcome ? 'refund' THEN
        j.attempts := GREATEST(0, j.attempts - 1);
    ELSIF j.key_name IS NOT NULL AND verdict IN ('retry', 'requeue')
        AND NOT outcome ? 'resumes' THEN
        -- The key's pending job takes the place of this retry, now or whenever it comes.
        j.keep_later := COALESCE(j.keep, {NEVER});
        SELECT job INTO successor FROM {turns}
        WHERE sequence_id = j.sequence_id AND queue_key = q.queue_key AND turn > j.turn
        ORDER BY turn LIMIT 1;
        IF FOUND THEN
            RETURN @supersede(q, j, successor);
        END IF;
    END IF;

    j.state := CASE verdict WHEN 'complete' THEN 'completed' WHEN 'fail' THEN 'failed'
        WHEN 'cancel' THEN 'cancelled' ELSE 'waiting' END;
    IF j.state <> 'waiting' OR verdict = 'release' THEN
        RETURN j;
    END IF;
    j.ready_at := q.now;
    IF verdict = 'requeue' THEN
        j.requeued_by := q.worker;
        j.requeue_offset := COALESCE((outcome ->> 'offset')::int8, 0);
        j.passed_at := NULL;
    ELSIF verdict = 'retry' AND outcome ? 'delay' THEN
        j.state := 'scheduled';
        j.ready_at := q.now + (outcome ->> 'delay')::int8;
    ELSIF outcome ? 'wants' AND NOT @is_satisfied(j.seq, outcome, q.now) THEN
        j.state := 'scheduled';
        j.ready_at := COALESCE((outcome ->> 'until')::int8, {FAR_FUTURE});
        j.wants := convert_to(outcome ->> 'wants', 'UTF8');
        j.waiting_for := decode(outcome ->> 'reason', 'base64');
    END IF;
    RETURN j;
END $$;

-- Whether a job already has what it asks to be suspended for.
CREATE FUNCTION @is_satisfied(in_seq int8, outcome jsonb, clock int8) RETURNS bool
LANGUAGE plpgsql AS $$
BEGIN
    RETURN COALESCE((outcome ->> 'until')::int8 <= clock, false) OR EXISTS (
        SELECT FROM json_each_text((outcome ->> 'wants')::json) AS wanted (name, length)
        WHERE length::int8 <= COALESCE(
            (SELECT last_number - base FROM {topics} WHERE job_seq = in_seq AND topic = name), 0
        )
    );
END $$;

-- No hold is shortened.
CREATE FUNCTION @start_hold(q @queue, scope text, in_group text, until int8) RETURNS @queue
LANGUAGE plpgsql AS $$
BEGIN
    IF scope = 'queue' THEN
        q.held_until := GREATEST(q.held_until, until);
    ELSE
        INSERT INTO {groups} AS stored (grp, queue_key, keep_until, held_until)
        VALUES (in_group, q.queue_key, until, until)
        ON CONFLICT (grp, queue_key) DO UPDATE SET held_until = GREATEST(stored.held_until, until),
            keep_until = GREATEST(stored.keep_until, until);
        q.groups_held_until := GREATEST(q.groups_held_until, until);
    END IF;
    RETURN q;
END $$;
