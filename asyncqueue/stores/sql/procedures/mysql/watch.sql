-- Records that unfinished jobs are watched. The queue's lock keeps an exchange from missing that.
-- Each id is followed by a newline. It answers a row unless it declines.
(in_key BIGINT, in_ids LONGBLOB, in_level BIGINT)
SQL SECURITY INVOKER
BEGIN
    DECLARE v_queues, v_seq, v_end BIGINT;
    DECLARE v_at BIGINT DEFAULT 1;
    DECLARE v_id VARCHAR(255) {EXACT};
    DECLARE EXIT HANDLER FOR SQLEXCEPTION BEGIN ROLLBACK; RESIGNAL; END;

    START TRANSACTION;
    SELECT COUNT(*) INTO v_queues FROM {queuestate} WHERE queue_key = in_key FOR UPDATE;
    WHILE v_queues AND v_at < LENGTH(in_ids) DO
        SET v_end = LOCATE(0x0A, in_ids, v_at),
            v_id = CONVERT(SUBSTRING(in_ids, v_at, v_end - v_at) USING utf8mb4), v_at = v_end + 1;
        -- An update by id would wait for a transaction that has met that id as a duplicate.
        SELECT MAX(seq) INTO v_seq FROM {jobs@id} WHERE id = v_id AND queue_key = in_key
            AND COALESCE(watched, 0) < in_level
            AND state NOT IN ('completed', 'failed', 'cancelled');
        UPDATE {jobs@seq} SET watched = in_level WHERE seq = v_seq;
    END WHILE;
    COMMIT;
    SELECT 1 FROM DUAL WHERE v_queues;
END
