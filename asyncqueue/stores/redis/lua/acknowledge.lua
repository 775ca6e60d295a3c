#!lua flags=allow-oom
-- Removes endings from the outbox.
--
-- In:  their ids

Util.bulk('ZREM', K.outbox, ARGV)
Util.bulk('HDEL', K.endings, ARGV)
