-- Reads a page for each of the `reads`, once their jobs are watched if `watch` is set.
--
-- `answer` has the time, and for each page [total, first, state, how many entries]. The other
-- results are the columns of all pages' entries.
CREATE PROCEDURE @read_journal(
    {VERB}, INOUT out_ids text[] DEFAULT NULL, INOUT out_data bytea[] DEFAULT NULL,
    INOUT out_times int8[] DEFAULT NULL, INOUT out_orders int8[] DEFAULT NULL
) LANGUAGE plpgsql AS $$
DECLARE
    ids text[] := @texts_in(request -> 'ids');
    q @queue;
BEGIN
    CALL @begin();
    IF EXISTS (SELECT FROM {staged} WHERE queue_key = in_key) OR (request ? 'watch' AND EXISTS (
        SELECT FROM {jobs} WHERE id = ANY(ids) AND queue_key = in_key
            AND COALESCE(watched, 0) < 2 AND state NOT IN ({FINISHED})
    )) THEN
        q := @apply_staged(@lock_queue(in_key, in_name, in_floor, true), true);
        IF request ? 'watch' THEN
            PERFORM @mark_watched(in_key, ids, 2);
        END IF;
        CALL @commit(NULL, q, notices);
        CALL @begin();
    END IF;
    SELECT * INTO answer, out_ids, out_data, out_times, out_orders
    FROM @read_pages(in_key, request -> 'reads', {now});
    COMMIT;
END $$;

-- Being STABLE, it reads everything in one snapshot.
CREATE FUNCTION @read_pages(
    in_key int8, reads jsonb, clock int8,
    OUT answer jsonb, OUT ids text[], OUT contents bytea[], OUT times int8[], OUT orders int8[]
) LANGUAGE plpgsql STABLE AS $$
DECLARE
    page record;
    entry record;
    pages jsonb[] := '{}';
    size int;
    room int8 := {BATCH_BYTES};
BEGIN
    FOR page IN
        SELECT t.*, GREATEST(t.base + given.start, t.trimmed) AS after,
            CASE WHEN j.state <> 'new' THEN j.state WHEN j.ready_at > j.enqueued_at THEN 'scheduled'
                WHEN j.state = 'new' THEN 'waiting' END AS state
        FROM jsonb_to_recordset(reads) AS given (job text, topic text, start int8)
        LEFT JOIN LATERAL (
            SELECT seq, state, ready_at, enqueued_at FROM {jobs}
            WHERE id = given.job AND queue_key = in_key LIMIT 1
        ) AS j ON true
        LEFT JOIN LATERAL (
            SELECT * FROM {topics} WHERE job_seq = j.seq AND topic = given.topic LIMIT 1
        ) AS t ON true
    LOOP
        size := 0;
        IF page.last_number > page.after AND room > 0 THEN
            FOR entry IN
                SELECT id, data, added_at, ordinal FROM {entries}
                WHERE job_seq = page.job_seq AND topic = page.topic AND number > page.after
                ORDER BY number LIMIT {BATCH}
            LOOP
                ids := array_append(ids, entry.id);
                contents := array_append(contents, COALESCE(entry.data, ''));
                times := array_append(times, entry.added_at);
                orders := array_append(orders, entry.ordinal);
                size := size + 1;
                room := room - COALESCE(octet_length(entry.data), 0);
                EXIT WHEN room <= 0;
            END LOOP;
        END IF;
        pages := array_append(pages, jsonb_build_array(
            COALESCE(page.last_number - page.base, 0), COALESCE(page.trimmed - page.base, 0),
            page.state, size
        ));
    END LOOP;
    answer := jsonb_build_object('now', clock, 'pages', pages);
END $$;
