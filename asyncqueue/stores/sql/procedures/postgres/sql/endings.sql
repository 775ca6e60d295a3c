-- Answers the columns of the oldest endings.
CREATE PROCEDURE @endings(
    {VERB}, INOUT out_ids text[] DEFAULT NULL, INOUT out_callbacks bytea[] DEFAULT NULL,
    INOUT out_jobs text[] DEFAULT NULL, INOUT out_states text[] DEFAULT NULL,
    INOUT out_results bytea[] DEFAULT NULL, INOUT out_errors bytea[] DEFAULT NULL
) LANGUAGE plpgsql AS $$
BEGIN
    CALL @begin();
    SELECT array_agg(id), array_agg(callback), array_agg(job), array_agg(state), array_agg(result),
        array_agg(error)
    INTO out_ids, out_callbacks, out_jobs, out_states, out_results, out_errors
    FROM (
        SELECT *, sum(octet_length(result) + octet_length(callback)
            + COALESCE(octet_length(error), 0)
        ) OVER (ORDER BY id ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING) AS bytes_before
        FROM {outbox} WHERE queue_key = in_key ORDER BY id LIMIT {BATCH}
    ) AS oldest
    WHERE COALESCE(bytes_before, 0) < {BATCH_BYTES};
    COMMIT;
END $$;
