-- Writing to journals. The writers of a job's journal take turns by locking the job's row.
--
-- A write is a JSON object that encoding.py has made. One that has no `id` is a trim.

-- Why an append is refused, if it is, once its token has been checked. `twin` is the number of the
-- entry that has its id.
CREATE FUNCTION @refusal(
    j @journal, t @topic, twin int8, finished_too bool, is_barred bool, most int8
) RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN twin > t.trimmed THEN 'repeated'
        WHEN (j.state IN ({FINISHED}) AND finished_too IS NOT TRUE) OR is_barred THEN 'finished'
        WHEN t.last_number - t.trimmed >= most THEN 'full' END
$$;

-- Makes the writes, unless it is only a `trial`. Without the queue's lock, each needs a token.
CREATE FUNCTION @write_journals(
    in_key int8, writes jsonb, blobs bytea[], has_queue bool, trial bool,
    OUT answers text[], OUT watched_ids text[], OUT satisfied_ids text[]
) LANGUAGE plpgsql AS $$
DECLARE
    w record;
    j @journal;
    t @topic;
    barring @topic;
    jobs @journal[];
    job_ids text[];
    topics @topic[];
    topic_names text[];
    entries @entry[];
    entry_names text[];
    job_place int;
    place int;
    twin_place int;
    answer text;
    clock int8;
    room int8 := {AT_ONCE};
BEGIN
    -- The row of a job whose lock is lost is left alone, or a claim would skip it.
    WITH asked AS (
        SELECT array_agg(job) AS ids, array_agg(token) AS tokens
        FROM jsonb_to_recordset(writes) AS given (job text, token text)
    )
    SELECT array_agg(ROW(seq, id, state, locked_by, watched, wants, last_order, false)::@journal),
        array_agg(id)
    INTO jobs, job_ids
    FROM (
        SELECT seq, id, state, locked_by, watched, wants, last_order FROM {jobs}
        WHERE id = ANY((SELECT ids FROM asked)::text[]) AND queue_key = in_key
            AND (has_queue OR locked_by = ANY((SELECT tokens FROM asked)::text[]))
        FOR UPDATE
    ) AS locked;
    clock := {now};

    FOR w IN
        SELECT given.*, owner.place AS job_place,
            (SELECT ROW(
                    job_seq, topic, base, trimmed, last_number, added_at, reclaim_in, false
                )::@topic
                FROM {topics} WHERE job_seq = owner.seq AND topic = given.topic) AS stored,
            (SELECT last_number > base FROM {topics}
                WHERE job_seq = owner.seq AND topic = given.unless) AS is_barred,
            -- COALESCE keeps the planner off the index of the whole topic.
            (SELECT COALESCE(number, 0) FROM {entries}
                WHERE id = given.id AND job_seq = owner.seq AND topic = given.topic) AS twin
        FROM jsonb_to_recordset(writes) AS given (
            job text, topic text, token text, before int8, id text, blob int, finished_too bool,
            most int8, unless text, at int8, ordinal int8
        ), LATERAL (
            SELECT found_at AS place, (jobs[found_at]).seq
            FROM array_position(job_ids, given.job) AS found_at
        ) AS owner
    LOOP
        j := jobs[w.job_place];
        IF j.seq IS NULL OR w.token <> COALESCE(j.locked_by, '') THEN
            answers := array_append(answers, CASE
                WHEN EXISTS (SELECT FROM {jobs} WHERE id = w.job AND queue_key = in_key)
                THEN 'unlocked' ELSE 'missing' END);
            CONTINUE;
        END IF;
        place := array_position(topic_names, j.seq || ' ' || w.topic);
        IF place IS NULL THEN
            topic_names := array_append(topic_names, j.seq || ' ' || w.topic);
            place := cardinality(topic_names);
            topics[place] :=
                COALESCE(w.stored, ROW(j.seq, w.topic, 0, 0, 0, 0, NULL, false)::@topic);
        END IF;
        t := topics[place];

        IF w.id IS NULL THEN
            t := @trim(t, w.before);
            -- The trimmed entries go at once, unless they are many.
            IF LEAST(t.trimmed, (w.stored).last_number) - (w.stored).trimmed > room THEN
                t.reclaim_in := in_key;
            ELSIF t.trimmed > (w.stored).trimmed THEN
                room := room - (LEAST(t.trimmed, (w.stored).last_number) - (w.stored).trimmed);
                DELETE FROM {entries} WHERE job_seq = j.seq AND topic = t.topic
                    AND number > (w.stored).trimmed AND number <= t.trimmed;
            END IF;
        ELSE
            -- An earlier write of this request may have changed the topic that bars this one.
            barring := topics[array_position(topic_names, j.seq || ' ' || w.unless)];
            w.is_barred := COALESCE(barring.last_number > barring.base, w.is_barred);
            twin_place := array_position(entry_names, place || ' ' || w.id);
            answer := @refusal(
                j, t, COALESCE((entries[twin_place]).number, w.twin), w.finished_too, w.is_barred,
                w.most
            );
            IF answer IS NOT NULL OR trial THEN
                answers := array_append(answers, COALESCE(answer, 'added'));
                CONTINUE;
            ELSIF twin_place IS NOT NULL THEN
                entry_names[twin_place] := '';
            ELSIF w.twin IS NOT NULL THEN
                DELETE FROM {entries} WHERE id = w.id AND job_seq = j.seq AND topic = t.topic;
            END IF;
            w.ordinal := COALESCE(w.ordinal, COALESCE(j.last_order, 0) + 1);
            j.last_order := GREATEST(j.last_order, w.ordinal);
            t.last_number := t.last_number + 1;
            t.added_at := GREATEST(t.added_at, COALESCE(w.at, clock));
            entries := array_append(
                entries, ROW(place, t.last_number, t.added_at, w.ordinal, w.id, w.blob)::@entry
            );
            entry_names := array_append(entry_names, place || ' ' || w.id);
        END IF;

        IF j.watched = 2 AND NOT j.is_changed THEN
            watched_ids := array_append(watched_ids, j.id);
        END IF;
        IF t.last_number - t.base >= (convert_from(j.wants, 'UTF8')::jsonb ->> t.topic)::int8 THEN
            satisfied_ids := array_append(satisfied_ids, j.id);
            j.wants := NULL;
        END IF;
        j.is_changed := true;
        t.is_changed := true;
        jobs[w.job_place] := j;
        topics[place] := t;
        answers := array_append(answers, 'added');
    END LOOP;
    IF topics IS NOT NULL AND NOT trial THEN
        PERFORM @save_journals(jobs, topics, entries, blobs);
    END IF;
END $$;

CREATE FUNCTION @trim(t @topic, before int8) RETURNS @topic LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    IF before IS NULL THEN
        t.base := t.last_number;
        t.trimmed := t.last_number;
        t.added_at := 0;
    ELSE
        t.trimmed := GREATEST(t.trimmed, t.base + before);
        t.last_number := GREATEST(t.last_number, t.trimmed);
    END IF;
    RETURN t;
END $$;

CREATE FUNCTION @save_journals(jobs @journal[], topics @topic[], entries @entry[], blobs bytea[])
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    j @journal;
    t @topic;
    seqs int8[];
    orders int8[];
    kept @topic[];
BEGIN
    FOREACH j IN ARRAY jobs LOOP
        CONTINUE WHEN NOT j.is_changed;
        seqs := array_append(seqs, j.seq);
        orders := array_append(orders, COALESCE(j.last_order, 0));
    END LOOP;
    FOREACH t IN ARRAY topics LOOP
        CONTINUE WHEN NOT t.is_changed;
        IF t.last_number > t.base OR t.reclaim_in IS NOT NULL THEN
            kept := array_append(kept, t);
        ELSE
            DELETE FROM {topics} WHERE job_seq = t.job_seq AND topic = t.topic;
        END IF;
    END LOOP;
    WITH appended AS (
        INSERT INTO {entries} (job_seq, topic, number, added_at, ordinal, id, data)
        SELECT (topics[place]).job_seq, (topics[place]).topic, number, added_at, ordinal, id,
            blobs[blob]
        FROM unnest(entries) WHERE number > (topics[place]).trimmed
    ), saved AS (
        INSERT INTO {topics} (job_seq, topic, base, trimmed, last_number, added_at, reclaim_in)
        SELECT job_seq, topic, base, trimmed, last_number, added_at, reclaim_in FROM unnest(kept)
        ON CONFLICT (job_seq, topic) DO UPDATE SET base = excluded.base, trimmed = excluded.trimmed,
            last_number = excluded.last_number, added_at = excluded.added_at,
            reclaim_in = excluded.reclaim_in
    )
    UPDATE {jobs} SET last_order = orders[array_position(seqs, seq)] WHERE seq = ANY(seqs);
END $$;

-- Writes to journals, and wakes the suspended jobs that then have what they want.
CREATE FUNCTION @write_and_wake(INOUT q @queue, writes jsonb, blobs bytea[], OUT answers text[])
LANGUAGE plpgsql AS $$
DECLARE
    written record := @write_journals(q.queue_key, writes, blobs, true, false);
BEGIN
    answers := written.answers;
    q.changed_ids := q.changed_ids || written.watched_ids;
    IF written.satisfied_ids IS NOT NULL THEN
        q := @to_back(q, written.satisfied_ids, q.now);
    END IF;
END $$;
