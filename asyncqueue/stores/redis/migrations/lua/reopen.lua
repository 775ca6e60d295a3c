#!lua flags=allow-oom
-- Lets the current release work on a queue that has been converted.

if queue.format == CLOSED then redis.call('HSET', K.meta, 'format', Build.FORMAT) end
