#!lua flags=allow-oom
-- Removes endings from the outbox.
--
-- In:  receipts

Util.bulk('ZREM', K.outbox, ARGV)
Util.bulk('HDEL', K.endings, ARGV)
